"""Time every public call, small and large, beside compiled JAX and ONNX Runtime.

Each contender has its own process, and they take turns on each case.
"""

import argparse
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import product
from multiprocessing import get_context
from typing import Any

import numpy as np
from call_cases import CASES, CORE, Case, Contender, Work, distance
from common import hardware, memory_mb, print_table, seconds

import nn_xp as nn

OURS, JAX, ONNX = "nn_xp", "JAX", "ONNX Runtime"
TURN_SECONDS = 0.08


class Ours(Contender):
    @cached_property
    def net(self) -> nn.Sequential:
        case, (inputs, width, *more, outputs) = self.case, self.case.sizes
        if not case.is_residual:
            return nn.MLP(case.sizes, case.activation, case.output)
        block = nn.Residual([nn.LayerNorm(), nn.Dense(width, case.activation), nn.Dense(width)])
        layers = [nn.Dense(width), *[block] * len(more), nn.LayerNorm(), nn.Dense(outputs)]
        return nn.Sequential(inputs, layers, case.output)

    def objective(self, **options: Any) -> nn.Objective:
        return nn.Objective(self.net, self.x, self.y, **options)

    def predict(self) -> list[Work]:
        return [partial(self.net, self.params, self.x)]

    def vjp(self) -> list[Work]:
        return [partial(self.net.vjp, self.params, self.x, self.cotangent)]

    def value(self) -> list[Work]:
        return [partial(self.objective().value, self.params)]

    def value_and_gradient(self, **options: Any) -> list[Work]:
        return [partial(self.objective(**options).value_and_gradient, self.params)]

    def jacobian(self) -> list[Work]:
        return [partial(self.net.jacobian, self.params, self.x)]

    def jacobian_by_params(self) -> list[Work]:
        return [partial(self.net.jacobian, self.params, self.x, "params")]

    def hvp(self) -> list[Work]:
        return [partial(self.objective().hvp, self.params, self.params.copy())]

    def numerical_gradient(self) -> list[Work]:
        return [partial(nn.numerical_gradient, self.objective(), self.params)]

    def row_cost(self) -> list[Work]:
        def slope(xp: Any, a: Any, y: Any) -> Any:
            return (a - y) / distance(xp, a, y)[:, None]

        return self.value_and_gradient(cost=nn.RowCost("distance", distance, slope))

    def dy_dx(self) -> list[Work]:
        return self.value_and_gradient(dy_dx=self.slopes)

    def _minimize(self, solver: Any) -> list[Work]:
        start = self.objective(), self.params, solver

        def run() -> None:
            self.steps = nn.minimize(*start, max_steps=self.case.steps, tol=0).iterations

        return [run]

    def lbfgs(self) -> list[Work]:
        return self._minimize(nn.LBFGS())

    def lm(self) -> list[Work]:
        return self._minimize(nn.LevenbergMarquardt())

    def own_loop(self) -> list[Work]:
        net, x, y, stepper = self.net, self.x, self.y, nn.Stepper(nn.Adam(1e-3), self.params)

        def loop() -> Any:
            params = stepper.params
            for _ in range(self.steps):
                params = stepper.step(net.vjp(params, x, (net(params, x) - y) / len(x))[0])
            return params

        return [loop]


class Onnx(Ours):
    def predict(self) -> list[Work]:
        from onnxruntime import InferenceSession

        models = nn.to_onnx(self.net, self.params), self._plain_model()
        sessions = [InferenceSession(model.SerializeToString()) for model in models]
        return [partial(session.run, ["y"], {"x": self.x}) for session in sessions]

    def _plain_model(self) -> Any:
        """The graph that other exporters write, with the operators that the runtime fuses."""
        from spox import Tensor, argument, build
        from spox.opset.ai.onnx import v21 as op

        layers = [(op.const(weights), op.const(bias)) for bias, weights in self.layers]
        a = x = argument(Tensor(self.x.dtype, (None, self.x.shape[1])))
        if self.case.is_residual:
            a = op.gemm(a, *layers[0])
            for i in range(1, len(layers) - 2, 3):
                inner = op.gemm(op.layer_normalization(a, *layers[i])[0], *layers[i + 1])
                a = op.add(a, op.gemm(op.relu(inner), *layers[i + 2]))
            a = op.layer_normalization(a, *layers[-2])[0]
        else:
            for layer in layers[:-1]:
                a = op.relu(op.gemm(a, *layer))
        return build({"x": x}, {"y": op.softmax(op.gemm(a, *layers[-1]))})


class Worker:
    """What a contender's process does. It holds one case at a time."""

    contender: Contender
    work: Work

    @classmethod
    def prepare(cls, name: str, case: Case, precision: str) -> tuple[float, Any]:
        """The seconds that the first call adds, and a sample of its sorted results."""
        cls.contender, tried = _contender(name)(case, precision), []
        for work in getattr(cls.contender, case.call)():
            cls.work, start, result = work, time.perf_counter(), work()
            first, values = time.perf_counter() - start, np.sort(_entries(result))
            tried.append((cls.turn(), first, values[:: len(values) // 1000 + 1], work))
        steady, first, values, cls.work = min(tried, key=lambda each: each[0])
        return first - steady * cls.contender.steps, values

    @classmethod
    def turn(cls) -> float:
        """The median seconds of a call, or of one of its steps."""
        times, end = [], time.perf_counter() + TURN_SECONDS
        while time.perf_counter() < end:
            times.append(seconds(cls.work))
        for _ in range(50):  # Idle threads spin for a while, which would slow the next contender.
            used = time.process_time()
            time.sleep(0.01)
            if time.process_time() - used < 0.002:
                break
        return statistics.median(times) / cls.contender.steps


def peak_mb(name: str, case: Case, precision: str) -> float:
    """The process's peak memory, less the rows and the result."""
    own = _contender(name)(case, precision)
    result, peak = getattr(own, case.call)()[-1](), memory_mb()
    return peak - (own.x.nbytes + own.y.nbytes + _entries(result).nbytes) / 2**20


def _contender(name: str) -> type[Contender]:
    if name == JAX:
        from jax_calls import Jax  # Only in its own process.

        return Jax
    return Onnx if name == ONNX else Ours


def _entries(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return np.concat([_entries(each) for each in result])
    return np.ravel([] if result is None else result)


def process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))


def in_new_process(function: Any, *arguments: Any) -> Any:
    with process() as own:
        return own.submit(function, *arguments).result()


def contenders(case: Case) -> list[str]:
    return [OURS, JAX, ONNX] if case.call == "predict" else [OURS, JAX]


def compare(processes: dict[str, Any], case: Case, precision: str, rounds: int) -> dict[str, Any]:
    """Each contender's seconds in each round, once their results are seen to agree."""
    names, samples = contenders(case), []
    for name in names:
        samples.append(processes[name].submit(Worker.prepare, name, case, precision).result()[1])
    if case.call not in ("lbfgs", "lm"):  # Solvers take their own paths.
        slack = (1e-3 if precision == "float32" else 1e-7) * abs(samples[0]).max()
        for name, sample in zip(names, samples, strict=True):
            np.testing.assert_allclose(samples[0], sample, 0, slack, err_msg=f"{name}, {case}")
    times = [[processes[n].submit(Worker.turn).result() for n in names] for _ in range(rounds)]
    return dict(zip(names, np.transpose(times), strict=True))


def print_ratios(cases: dict[str, list[Case]], options: argparse.Namespace) -> None:
    cells: dict[str, list[object]] = {}
    ratios: dict[str, list[float]] = {"All": [], "The core calls (*)": []}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(process()) for name in (OURS, JAX, ONNX)}
        for name, precision, size in product(cases, options.precision, (0, 1)):
            times = compare(processes, cases[name][size], precision, options.rounds)
            ours = times.pop(OURS)
            for peer, theirs in times.items():
                ratio, is_core = np.median(theirs / ours), peer == JAX and (name, size) in CORE
                for group in list(ratios.values())[: 1 + is_core]:
                    group.append(ratio)
                both = f" ({1e6 * np.median(theirs):,.0f} / {1e6 * np.median(ours):,.0f} µs)"
                cell = f"{ratio:#.3g}{'*' * is_core}{both * options.times}"
                cells.setdefault(name if peer == JAX else f"{name}: {peer}", []).append(cell)
    header = ["Call", *map(", ".join, product(options.precision, ("small", "large")))]
    print_table("JAX's time over ours", header, ([name, *row] for name, row in cells.items()))
    means = ([k, statistics.geometric_mean(v), min(v)] for k, v in ratios.items() if v)
    print_table("Of these ratios", ["", "Geometric mean", "Worst"], means)


def print_memory(precision: str) -> None:
    rows = []
    for call, count in product(("predict", "value_and_gradient"), (20_000, 200_000)):
        case = Case(call, (54, 256, 128, 7), count)
        peaks = [in_new_process(peak_mb, n, case, precision) for n in contenders(case)]
        rows.append([call, count, *peaks, ""][:5])
    header = ["Call", "Rows", OURS, JAX, ONNX]
    print_table(f"Peak MB of the process beyond the data, {precision}", header, rows)


def print_first_calls(cases: dict[str, list[Case]], precision: str) -> None:
    rows = (
        [name, in_new_process(Worker.prepare, OURS, small, precision)[0]]
        for name, (small, _) in cases.items()
    )
    print_table("Seconds that the first call of a process adds", ["Call", OURS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help='parts of the calls\' names, "memory" or "first"')
    both = ["float32", "float64"]
    parser.add_argument("--precision", nargs="+", choices=both, default=both)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--times", action="store_true", help="show both sides' times as well")
    parser.add_argument("--seed", type=int, default=0, help="draw other shapes of the same classes")
    options = parser.parse_args()

    def is_wanted(name: str) -> bool:
        return not options.only or any(part.lower() in name.lower() for part in options.only)

    print(hardware())
    cases = {name: [case.varied(options.seed) for case in pair] for name, pair in CASES.items()}
    if wanted := {name: pair for name, pair in cases.items() if is_wanted(name)}:
        print_ratios(wanted, options)
    if is_wanted("memory"):
        print_memory(options.precision[0])
    if is_wanted("first"):
        print_first_calls(wanted or cases, options.precision[0])


if __name__ == "__main__":
    main()
