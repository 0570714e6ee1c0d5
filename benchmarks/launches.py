"""Count what the host asks of a GPU. It needs the emulator `cupy_on_cpu`, which counts."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import cupy
import cupy_on_cpu
import numpy as np
from common import classification, print_table

import nn_xp as nn
from nn_xp.backend.cuda.device import CuPyDevice
from nn_xp.sklearn import MLPClassifier

NET, BATCH = nn.MLP((20, 32, 32, 3), "relu", "softmax"), 8
EVERYTHING = {"dropout": 0.1, "clip_norm": 1.0, "average": 0.99, "validation": 0.2}


def counted(work: Callable[[], object]) -> Any:
    """The host's launches, the kernels and products in graphs, the copies, and the waits."""
    waiting = patch.object(CuPyDevice, "synchronize")  # The emulator has nothing to wait for.
    with cupy_on_cpu.count() as counts, waiting as wait:
        work()
    issued = counts.kernels + counts.gemms + counts.graph_launches
    copies, waits = counts.to_host + counts.to_device, counts.to_host + wait.call_count
    return np.array([issued, counts.replayed, copies, waits])


def on_gpu(rows: int) -> tuple[nn.Objective, Any]:
    x, y = (nn.to_device(array, "cuda") for array in classification(rows, 20, 3))
    return nn.Objective(NET, x, y, l2=0.1), x


def train(members: int | None, settings: dict[str, Any], rows: int, epochs: int) -> None:
    objective, x = on_gpu(rows * 5 // 4 if settings else rows)
    adam = nn.Adam(nn.CosineDecay(1e-3, 2) if settings else 1e-3)
    nn.train(objective, NET.init(0, x, members), adam, epochs=epochs, batch_size=BATCH, **settings)


def estimator(rows: int, epochs: int) -> None:
    settings = {"max_iter": epochs, "batch_size": BATCH, "validation_fraction": 0.2}
    model = MLPClassifier(device="cuda", random_state=0, **settings)
    # The linear model beats so short a run, and the networks would then train a second time.
    with patch("nn_xp.tabular.stacks._MOSTLY_LINEAR", 2.0):
        model.fit(*classification(rows * 5 // 4, 20, 3))


def print_first_fits() -> None:
    """It must run first. The emulator compiles sums and extremes that a GPU has ready in CUB."""
    fits = {
        "Adam with L2": partial(train, None, {}, 84, 2),
        "Then a stack with everything": partial(train, 32, EVERYTHING, 84, 2),
        "Then MLPClassifier": partial(estimator, 84, 2),
    }
    compiler, name, rows = cupy.cuda.compiler, "_compile_module_with_cache", []
    for label, fit in fits.items():
        with patch.object(compiler, name, wraps=getattr(compiler, name)) as compiling:
            fit()
        rows.append([label, compiling.call_count])
    print_table("A process's first fits", ["", "New kernels"], rows)


def print_epochs() -> None:
    runs = {
        "Adam with L2": partial(train, None, {}),
        "The same, a stack of 32": partial(train, 32, {}),
        "With dropout, clipping, a schedule, the average and validation": partial(
            train, None, EVERYTHING
        ),
        "MLPClassifier": estimator,
    }
    rows = []
    for label, run in runs.items():
        # A second epoch, of 20 or 40 whole steps and a short one.
        short, long = (
            counted(partial(run, n * BATCH + 4, 2)) - counted(partial(run, n * BATCH + 4, 1))
            for n in (20, 40)
        )
        # Rounded, since keeping an epoch's best members takes a launch in some epochs only.
        step = np.rint((long - short) / 20).astype(int)
        epoch = short - 21 * step
        rows.append([label, step[0], step[1], step[2], epoch[0], *epoch[2:]])
    header = ["", "Launches a step", "Nodes", "Copies a step", "Launches between epochs", "Copies"]
    print_table("Training", [*header, "Waits"], rows)


def print_solvers() -> None:
    (objective, x), rows = on_gpu(200), []
    solvers = *map(nn.LBFGS, (5, 20, 80)), nn.ConjugateGradient(), nn.Rprop()
    for solver in solvers:
        run = partial(nn.minimize, objective, NET.init(0, x), solver, max_steps=100, tol=0)
        steps = run().iterations
        rows.append([solver, *counted(run)[[0, 2, 3]] / steps])
    print_table("The mean of a solver's steps", ["", "Launches", "Copies", "Waits"], rows)


def print_calls() -> None:
    objective, x = on_gpu(200)
    params = NET.init(0, x)
    stepper, outputs = nn.Stepper(nn.Adam(), params), NET(params, x)
    calls = {
        "net(params, x)": partial(NET, params, x),
        "net.vjp": partial(NET.vjp, params, x, outputs),
        "objective.value": partial(objective.value, params),
        "objective.gradient": partial(objective.gradient, params),
        "objective.value_and_gradient": partial(objective.value_and_gradient, params),
        "objective.hvp": partial(objective.hvp, params, params),
        "Stepper.step": partial(stepper.step, params),
        "A loop of gradient and step": lambda: stepper.step(objective.gradient(params)),
        "A loop of net, vjp and step": lambda: stepper.step(NET.vjp(params, x, NET(params, x))[0]),
    }
    rows = []
    for label, call in calls.items():
        for _ in range(3):  # Early calls may record.
            call()
        rows.append([label, *counted(call)[[0, 2, 3]]])
    print_table("A call", ["", "Launches", "Copies", "Waits"], rows)


def main() -> None:
    print_first_fits()
    print_epochs()
    print_solvers()
    print_calls()


if __name__ == "__main__":
    main()
