"""What each rank runs for `test_mpi.py`: `mpi_ranks.py <function> [argument]`."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from helpers import extended, problem
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal

import nn_xp as nn
from nn_xp.mpi import ShardedObjective, local_device

COMM = MPI.COMM_WORLD
RANK = COMM.rank
NET, PARAMS, X, Y, WEIGHTS = problem(rows=40)
OWN = [slice(0, 2), slice(2, 15), slice(15, 40)][RANK]
WHOLE = nn.Objective(NET, X, Y, l2=0.3, sample_weight=WEIGHTS)


def sharded(comm=None, **options):
    local = nn.Objective(NET, X[OWN], Y[OWN], sample_weight=WEIGHTS[OWN], **{"l2": 0.3} | options)
    return ShardedObjective(local, comm)


def assert_identical(result):
    for other in COMM.allgather((result.params, result.history, result.stopped)):
        np.testing.assert_equal(other, (result.params, result.history, result.stopped))


def evaluations():
    objective, stack = sharded(), NET.init(0, members=2)
    assert_allclose(objective.value(stack), WHOLE.value(stack), 0, 1e-12)
    assert_allclose(objective.gradient(stack), WHOLE.gradient(stack), 0, 1e-12)
    assert_allclose(objective.hvp(PARAMS, PARAMS), WHOLE.hvp(PARAMS, PARAMS), 0, 1e-12)
    assert nn.check_gradient(objective, PARAMS).ok
    assert_allclose(nn.numerical_gradient(objective, PARAMS), WHOLE.gradient(PARAMS), 0, 1e-8)

    some_weighted = nn.Objective(NET, X[OWN], Y[OWN], sample_weight=WEIGHTS[OWN] if RANK else None)
    expected = nn.Objective(NET, X, Y, sample_weight=np.r_[1, 1, WEIGHTS[2:]]).gradient(PARAMS)
    assert_allclose(ShardedObjective(some_weighted).gradient(PARAMS), expected, 0, 1e-12)

    net, params, given = extended("slope weights", rows=40)
    own = {name: v[OWN] if np.shape(v)[:1] == (40,) else v for name, v in given.items()}
    found, expected = ShardedObjective(nn.Objective(net, **own)), nn.Objective(net, **given)
    assert_allclose(found.gradient(params), expected.gradient(params), 0, 1e-12)
    found, expected = (
        nn.minimize(each, params, nn.LevenbergMarquardt(bayesian=True), max_steps=0).posterior
        for each in (found, expected)
    )
    assert_allclose(found.std(given["x"]), expected.std(given["x"]))

    class Counting(MPI.Intracomm):
        reductions = 0

        def Iallreduce(self, *arguments):
            Counting.reductions += 1
            return super().Iallreduce(*arguments)

    sharded(Counting(COMM)).value_and_gradient(PARAMS)
    assert Counting.reductions == 1


def solvers():
    bayesian = nn.LevenbergMarquardt(bayesian=True)
    for solver in nn.LBFGS(), nn.ConjugateGradient(), nn.Rprop(), nn.LevenbergMarquardt(), bayesian:
        result = nn.minimize(sharded(), PARAMS + RANK, solver, max_steps=14)
        assert_identical(result)
        assert_allclose(
            result.params, nn.minimize(WHOLE, PARAMS, solver, max_steps=14).params, 0, 1e-7
        )

    # With fewer residuals than parameters, every rank gets the others' factors of the Jacobian.
    _, _, given = extended("slope weights", rows=40)
    own = {name: v[OWN] if np.shape(v)[:1] == (40,) else v for name, v in given.items()}
    wide = nn.MLP((3, 24, 24, 4), "tanh")
    both = ShardedObjective(nn.Objective(wide, **own)), nn.Objective(wide, **given)
    for solver, steps in (nn.LevenbergMarquardt(), 3), (bayesian, 0):
        found, expected = (nn.minimize(o, wide.init(0), solver, max_steps=steps) for o in both)
        assert_identical(found)
        assert_allclose(found.params, expected.params, 0, 1e-9)
    assert found.posterior.scale is not None
    assert_allclose(found.posterior.std(X), expected.posterior.std(X))


class Normalised(nn.Optimizer):
    per_layer = True

    def step(self, xp, block, gradient, state, rate):
        return block - rate * gradient / xp.linalg.matrix_norm(gradient)


def equations():
    def of(rows):
        inside = nn.Equation(X[rows], lambda xp, x, u, du, d2u: d2u[:, :, 0, 1] + u * x[:, :1])
        data = nn.Equation(-X[rows], lambda xp, x, u, du, d2u: u, target=Y[rows, :1], weight=3)
        return nn.Objective.from_equations(NET, [inside, data], l2=0.3)

    found, expected = (
        nn.minimize(each, PARAMS, nn.LevenbergMarquardt(), max_steps=5)
        for each in (ShardedObjective(of(OWN)), of(slice(None)))
    )
    assert_identical(found)
    assert_allclose(found.params, expected.params, 0, 1e-8)


def training():
    search = np.stack([PARAMS, -PARAMS]), Normalised([0.01, 0.02])
    own = nn.train(sharded(), *search, epochs=5)
    assert_allclose(own.params, nn.train(WHOLE, *search, epochs=5).params, 0, 1e-12)

    full = nn.train(sharded(), PARAMS + RANK, nn.Adam(0.01), epochs=5)
    assert_allclose(full.params, nn.train(WHOLE, PARAMS, nn.Adam(0.01), epochs=5).params, 0, 1e-12)

    # At a tiny rate, an epoch's steps add up to the whole gradient only if each row comes once.
    rows = range(OWN.start, OWN.stop, 5)
    batches = [tuple(a[i : min(i + 5, OWN.stop)] for a in (X, Y, WEIGHTS)) for i in rows]
    stream = ShardedObjective(nn.Objective.from_batches(NET, batches, l2=0.3))
    for objective, batch_size, steps in (sharded(), 7, 6), (stream, None, 5):
        result = nn.train(objective, PARAMS, nn.SGD(1e-7), epochs=1, batch_size=batch_size)
        assert result.state["steps"] == steps
        assert_allclose((PARAMS - result.params) / steps / 1e-7, WHOLE.gradient(PARAMS), 0, 1e-5)

    for validation in 0.3, (X[RANK::3], Y[RANK::3]):
        options = {"batch_size": 8, "dropout": 0.2, "validation": validation, "patience": 2}
        assert_identical(nn.train(sharded(), PARAMS, nn.Adam(0.05), epochs=50, **options))

    callback = (lambda result: result.iterations == 2) if RANK == 1 else None
    assert nn.train(sharded(), PARAMS, nn.Adam(), epochs=9, callback=callback).iterations == 2


def one_writer(folder):
    checkpoint = nn.Checkpoint(Path(folder) / f"rank{RANK}")
    result = nn.train(sharded(), PARAMS, nn.Adam(), epochs=3, checkpoint=checkpoint, progress=True)
    resumed = nn.train(sharded(), checkpoint.resume(NET, PARAMS), nn.Adam(), epochs=0)
    assert_array_equal(resumed.params, result.params)


def finalizing():
    nn.train(sharded(), PARAMS, nn.Adam(), epochs=1)
    MPI.Finalize()


def other_rows(folder):
    checkpoint = nn.Checkpoint(Path(folder) / "run")
    if RANK == 0:
        nn.train(WHOLE, PARAMS, nn.Adam(), epochs=1, checkpoint=checkpoint)
    for _ in range(2):
        start = checkpoint.resume(NET, PARAMS)
        nn.train(sharded(), start, nn.Adam(), epochs=1, checkpoint=checkpoint)
        print("went on", flush=True)
        Y[OWN] *= -1 if RANK == 2 else 1


def on_gpus():
    touched = watch_gpus()
    gpus = nn.devices()[1:]
    device = local_device()
    assert device == gpus[RANK % len(gpus)]
    with ThreadPoolExecutor() as loader:  # A new thread starts out on GPU 0.
        params = loader.submit(nn.to_device, PARAMS, device).result()
    result = nn.train(sharded(device=device), params, nn.SGD(0.1), epochs=3)
    assert_allclose(result.params.get(), nn.train(WHOLE, PARAMS, nn.SGD(0.1), epochs=3).params)
    assert result.engine == f"a CUDA graph on {device}"
    assert touched() == {device}


def watch_gpus():
    """A function that names the GPUs on which this process has opened a context."""
    if not find_spec("cupy_on_cpu"):
        from cuda.bindings import driver

        def is_open(name):
            return driver.cuDevicePrimaryCtxGetState(driver.cuDeviceGet(int(name[5:]))[1])[2]

        return lambda: set(filter(is_open, nn.devices()[1:]))

    from cupy_on_cpu import memory

    def note(current, name, value):  # Since CUDA 12, making a GPU current opens one.
        touched.update([value] if name == "device" else [])
        threading.local.__setattr__(current, name, value)

    touched = set()
    type(memory.current).__setattr__ = note
    return lambda: {f"cuda:{i}" for i, used in enumerate(memory.used) if used or i in touched}


def fail(how):
    def callback(result):
        if RANK == 1 and how == "exit":
            sys.exit(0)
        if RANK == 1 and how == "finalize":
            MPI.Finalize()
        if RANK == 1 and how == "caught":
            raise OSError("the disk is gone")

    if RANK == 1 and how == "bad data":
        X[OWN] = np.nan
    if RANK == 1 and how == "early exit":
        sys.exit("no such shard")
    cost = nn.quantile(0.1 + RANK / 10) if how == "other cost" else None
    objective = sharded(l2=RANK if how == "other l2" else 0.3, cost=cost)
    if how == "other params" or (RANK == 0 and how == "lone call"):
        objective.value(PARAMS + RANK)
    optimizer = nn.Adam(lambda epoch: 0.01 + RANK * (how == "other rates"))
    odd = {"dropout": RANK / 10, "shuffle": RANK > 0, "validation": 0.2 + RANK / 10, "seed": RANK}
    options = {name: value for name, value in odd.items() if how == f"other {name}"}
    with contextlib.suppress(OSError):
        epochs = 5 + RANK * (how == "other epochs")
        nn.train(objective, PARAMS, optimizer, epochs=epochs, callback=callback, **options)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("finished")
