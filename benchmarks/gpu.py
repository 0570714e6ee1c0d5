"""What `speed.py --device cuda` runs. With arguments, it is one contender's process."""

import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import contenders
import numpy as np
from common import classification, in_process, print_table, seconds

WORKLOADS = ["tiny", "table", "image", "wide", "huge", "table x10"]
# The label, the function in contenders.py, and the module that it needs.
CONTENDERS = [
    ("nn_xp", "ours", "nn_xp"),
    ("PyTorch", "pytorch", "torch"),
    ("graphed PyTorch", "graphed_pytorch", "torch"),
    ("JAX", "jax", "jax"),
    ("floor", "floor", "nn_xp"),
]
# No new round of a figure starts after this long, which keeps the whole run short.
SECONDS_PER_FIGURE = 4.0
# The emulator runs a kernel's threads one at a time, so its times mean nothing.
IS_EMULATED = find_spec("cupy_on_cpu") is not None


def median_seconds(work: Callable[[], object], rounds: int) -> float:
    end, times = time.monotonic() + SECONDS_PER_FIGURE, [seconds(work)]
    while len(times) < rounds and time.monotonic() < end:
        times.append(seconds(work))
    return statistics.median(times)


def steps(function: str, device: str, rounds: int, workloads: Sequence[str]) -> dict[str, list]:
    """One process serves all workloads, since starting a GPU library takes seconds."""
    runs, timer = [], partial(median_seconds, rounds=rounds)
    for work in map(contenders.WORKLOADS.get, workloads):
        if IS_EMULATED:
            work = contenders.Workload(tuple(min(size, 6) for size in work.sizes), 4, 3, 2)
        runs.append(contenders.measure(function, work, device, timer, 3 if IS_EMULATED else 300))
    return {figure: [run[figure] for run in runs] for figure in runs[0]}


def fit_estimator(device: str) -> Callable[[], object]:
    from nn_xp.sklearn import MLPClassifier

    toy = {"hidden_layer_sizes": (4,), "max_iter": 2} if IS_EMULATED else {}
    x, y = classification(60 if IS_EMULATED else 50_000, 20, 3)
    return lambda: MLPClassifier(device=device, random_state=0, **toy).fit(x, y)


def fit_levenberg_marquardt(device: str) -> Callable[[], object]:
    import nn_xp as nn

    rows, width = (30, 3) if IS_EMULATED else (10_000, 40)
    x = np.random.default_rng(0).normal(size=(rows, 8))
    x, y = nn.to_device(x, device), nn.to_device(np.sin(x[:, 0]) * x[:, 1], device)
    net = nn.MLP((8, width, width, 1), "tanh")
    start, solver = net.init(0, like=x), nn.LevenbergMarquardt()
    return lambda: nn.minimize(nn.Objective(net, x, y), start, solver, max_steps=8, progress=False)


def fits(device: str, rounds: int) -> list[list[object]]:
    makers = {"LevenbergMarquardt: 8 steps, 2,041 parameters, 10,000 rows": fit_levenberg_marquardt}
    if find_spec("sklearn"):
        makers["MLPClassifier(): 50,000 rows of 20 columns"] = fit_estimator
    rows = []
    for label, make in makers.items():
        on_gpu = make(device)
        first, gpu = seconds(on_gpu), median_seconds(on_gpu, rounds)
        cpu = median_seconds(make("cpu"), rounds)
        rows.append([label, first, gpu, cpu, cpu / gpu])
    return rows


def has_cuda(module: str) -> bool:
    """Whether a library is installed, and in a build for the GPU."""
    check = {"torch": "assert torch.cuda.is_available()", "jax": "jax.devices('cuda')"}
    command = [sys.executable, "-c", f"import {module}; {check.get(module, '')}"]
    return subprocess.run(command, capture_output=True).returncode == 0


def main(device: str, rounds: int, workloads: Sequence[str] | None, skip: Sequence[str]) -> None:
    """This process opens no context, so a GPU that serves one process at a time will do."""
    import cupy

    index, workloads = int(device.partition(":")[2] or 0), workloads or WORKLOADS
    print(cupy.cuda.runtime.getDeviceProperties(index)["name"].decode(), "CuPy", cupy.__version__)
    if IS_EMULATED:
        print("This is an emulator: all sizes are toys, and the figures are not a GPU's.")
    wanted = [each for each in CONTENDERS if each[0] not in skip]
    usable, runs = set(filter(has_cuda, {module for *_, module in wanted})), {}
    for label, function, module in wanted:
        if module not in usable:
            print(f"{label} is left out: it has no CUDA build here.")
            continue
        try:
            runs[label] = in_process("gpu.py", function, index, rounds, *workloads)
        except subprocess.CalledProcessError:
            if module == "nn_xp":
                raise
            print(f"{label} is left out: it failed, with the error above.")

    for figure, title in contenders.TITLES.items():
        shown = [label for label in runs if label != "floor" or figure == "step"]
        if figure != "memory":
            print_table(title, ["", *workloads], [[each, *runs[each][figure]] for each in shown])
    ours = runs.pop("nn_xp", {"step": [math.nan] * len(workloads)})["step"]
    rows = [[label, *map(float, np.divide(run["step"], ours))] for label, run in runs.items()]
    print_table("Their time over that of nn_xp, which is faster above 1", ["", *workloads], rows)
    header = ["", "The first fit on the GPU", "Later ones", "On the CPU", "CPU over GPU"]
    print_table("Seconds for a whole fit", header, in_process("gpu.py", "fits", index, rounds))


def one_process(function: str, index: str, rounds: str, *workloads: str) -> object:
    if function in ("ours", "floor", "fits"):
        import cupy

        cupy.cuda.Device(int(index)).use()
    if function == "fits":
        return fits(f"cuda:{index}", int(rounds))
    return steps(function, f"cuda:{index}", int(rounds), workloads)


if __name__ == "__main__":
    print(json.dumps(one_process(*sys.argv[1:])))
