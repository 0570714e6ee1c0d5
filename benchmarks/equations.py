"""Differential equations: time to a precision beside DeepXDE, and single calls beside JAX.

Each run has its own process, with one thread and in float64. Its CPU seconds include compiling.
"""

import argparse
import json
import statistics
import sys
import time
from functools import partial

import numpy as np
from common import alternate, hardware, in_process, print_table
from equation_problems import PROBLEMS

import nn_xp as nn

# The relative error to reach. The last problem was not used to tune the solver.
GOALS = {"poisson": 1e-7, "burgers": 1e-5, "helmholtz": 1e-5, "fisher": 1e-5, "kovasznay": 1e-5}
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "DDE_BACKEND": "pytorch"}
STEPS, ADAM_STEPS, LBFGS_STEPS = 200, 15_000, 15_000


def objective_of(problem):
    inside = nn.Equation(problem.points, problem.residual)
    edge = nn.Equation(
        problem.edge, lambda xp, x, u, du, d2u: u, 0, problem.edge_values, problem.edge_weight
    )
    return nn.Objective.from_equations(nn.MLP(problem.sizes, "tanh"), [inside, edge])


def ours(problem, seed):
    """The seconds and the error after each step."""
    start, seen, objective = time.process_time(), [], objective_of(problem)
    nn.minimize(
        objective,
        objective.net.init(seed),
        nn.LevenbergMarquardt(),
        max_steps=STEPS,
        callback=lambda result: seen.append((time.process_time() - start, result.params)),
    )
    return [(at, problem.error(objective.net(params, problem.test))) for at, params in seen]


class Lazy:
    """Stands for `du` or `d2u`, so that DeepXDE computes only the entries that are read."""

    def __init__(self, entry):
        self._entry = entry

    def __getitem__(self, index):
        return self._entry(*index[1:])[:, 0]


def deepxde(problem, seed):
    """The same network, points and weights. The seconds and the error after Adam and L-BFGS."""
    import deepxde as dde
    import torch

    dde.config.set_default_float("float64")
    dde.config.set_random_seed(seed)
    outputs, edge = problem.sizes[-1], problem.edge

    def residual(x, u):
        du = Lazy(lambda k, i: dde.grad.jacobian(u, x, k, i))
        d2u = Lazy(lambda k, i, j: dde.grad.hessian(u, x, component=k, i=i, j=j))
        return list(problem.residual(torch, x, u, du, d2u).reshape(len(x), -1).split(1, dim=1))

    box = dde.geometry.Rectangle(problem.points.min(axis=0), problem.points.max(axis=0))
    given = [dde.icbc.PointSetBC(edge, problem.edge_values[:, [k]], k) for k in range(outputs)]
    data = dde.data.PDE(box, residual, given, anchors=problem.points)
    model = dde.Model(data, dde.nn.FNN(list(problem.sizes), "tanh", "Glorot normal"))
    weights = [1] * outputs + [problem.edge_weight] * outputs
    # With its default tolerances, L-BFGS would stop sooner.
    dde.optimizers.set_LBFGS_options(ftol=0, gtol=0, maxiter=LBFGS_STEPS)
    start, curve = time.process_time(), []
    for optimizer, options in ("adam", {"lr": 1e-3}), ("L-BFGS", {}):
        model.compile(optimizer, loss_weights=weights, verbose=0, **options)
        model.train(iterations=ADAM_STEPS if options else None, verbose=0)
        curve.append((time.process_time() - start, problem.error(model.predict(problem.test))))
    return curve


def precision(names, seeds, with_peer):
    rows = []
    for name in names:
        runs = [in_process("equations.py", "--run", "ours", name, s, **ONE_THREAD) for s in seeds]
        reached = [next((at for at, e in run if e <= GOALS[name]), np.inf) for run in runs]
        errors = sorted(run[-1][1] for run in runs)
        row = [name, f"{GOALS[name]:.0e}", statistics.median(reached)]
        row += [f"{np.isfinite(reached).sum()} of {len(runs)}"]
        row += [f"{statistics.median(errors):.1e}, {errors[-1]:.1e}"]
        row += [statistics.median(run[-1][0] for run in runs)]
        if with_peer:
            at, error = in_process("equations.py", "--run", "deepxde", name, 0, **ONE_THREAD)[-1]
            matched = [next((own for own, e in run if e <= error), np.inf) for run in runs]
            row += [f"{error:.1e}", at, statistics.median(matched)]
        rows.append(row)
        print(*row, file=sys.stderr)
    header = ["", "goal", "seconds to it", "reached", "last error: median, worst", "seconds"]
    header += ["DeepXDE's error", "its seconds", "our seconds to that"] * with_peer
    print_table("Levenberg-Marquardt: relative error and CPU seconds", header, rows)


def calls():
    """JAX is jitted, and takes the faster of nested forward mode and `jax.hessian`."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)

    def forms(net):
        def u(params, x):
            for block in net.blocks:
                w = params[block.start : block.stop].reshape(block.rows, block.columns)
                x = (jnp.tanh(x) if block.start else x) @ w[1:] + w[0]
            return x

        for inner in jax.jacfwd, jax.jacrev:
            parts = u, inner(u, 1), jax.jacfwd(inner(u, 1), 1)
            yield lambda p, x, parts=parts: [jax.vmap(f, (None, 0))(p, x) for f in parts]

    def ratio(work, theirs, *given):
        given = list(map(jnp.asarray, given))
        works = [
            work,
            *(lambda f=f: jax.block_until_ready(f(*given)) for f in map(jax.jit, theirs)),
        ]
        alternate(*works, rounds=2)
        mine, *others = alternate(*works, rounds=31)
        return [1000 * mine, min(others) / mine]

    rows = []
    for name in "poisson", "burgers", "kovasznay":
        problem = PROBLEMS[name](np.random.default_rng(0))
        objective = objective_of(problem)
        params = objective.net.init(0)

        def loss(form, p, problem=problem):
            x, count = jnp.asarray(problem.points), len(problem.points)
            inside = jnp.sum(problem.residual(jnp, x, *form(p, x)) ** 2) / count
            misses = form(p, problem.edge)[0] - problem.edge_values
            return (inside + problem.edge_weight * jnp.sum(misses**2) / len(misses)) / 2

        theirs = [jax.value_and_grad(partial(loss, form)) for form in forms(objective.net)]
        assert np.allclose(theirs[0](params)[1], objective.gradient(params))
        work = partial(objective.value_and_gradient, params)
        rows.append([f"`value_and_gradient`, {name}", *ratio(work, theirs, params)])
    for sizes, count in ((2, 32, 32, 1), 32), ((3, 64, 64, 3), 10_000), ((20, 64, 64, 1), 1000):
        net, x = nn.MLP(sizes, "tanh"), np.random.default_rng(0).normal(size=(count, sizes[0]))
        name = f"`derivatives`, {'-'.join(map(str, sizes))} on {count:,} rows"
        work = partial(net.derivatives, params := net.init(0), x)
        rows.append([name, *ratio(work, forms(net), params, x)])
    print_table("Single calls, on all cores", ["", "ms", "JAX's time over ours"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="*", default=list(GOALS), choices=list(GOALS))
    parser.add_argument("--seeds", type=int, default=5, help="each draws points and a start")
    parser.add_argument("--no-peer", action="store_true", help="leave out DeepXDE, which is slow")
    parser.add_argument("--run", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        contender, name, seed = options.run
        problem = PROBLEMS[name](np.random.default_rng(int(seed)))
        print(json.dumps({"ours": ours, "deepxde": deepxde}[contender](problem, int(seed))))
        return
    print(hardware())
    precision(options.problems, range(options.seeds), not options.no_peer)
    calls()


if __name__ == "__main__":
    main()
