"""Stacks, numerical gradients, late epochs, and a million rows."""

import tracemalloc
from collections.abc import Callable

import numpy as np
from common import alternate, classification, hardware, print_table, seconds

import nn_xp as nn

TINY, IMAGE = (20, 32, 32, 3), (784, 256, 128, 10)


def objective_of(sizes: tuple[int, ...], rows: int, precision: str = "float32") -> nn.Objective:
    x, y = classification(rows, sizes[0], sizes[-1])
    return nn.Objective(nn.MLP(sizes, output="softmax"), x.astype(precision), y)


def start_of(objective: nn.Objective, members: int | None = None) -> np.ndarray:
    return objective.net.init(0, members=members).astype(objective.data.precision)


def peak_mb(work: Callable[[], object]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def stack_gain() -> float:
    objective = objective_of(TINY, 16_000)
    stack = start_of(objective, members=32)

    def fit(params: np.ndarray) -> object:
        return nn.train(objective, params, nn.Adam(), epochs=1, batch_size=32)

    in_turn, stacked = alternate(lambda: list(map(fit, stack)), lambda: fit(stack))
    return in_turn / stacked


def numerical_gain() -> float:
    objective = objective_of(TINY, 32, "float64")
    params = start_of(objective)
    shifts = 1e-5 * np.eye(params.size)
    looped, stacked = alternate(
        lambda: [objective.value(params + e) - objective.value(params - e) for e in shifts],
        lambda: nn.numerical_gradient(objective, params),
    )
    return looped / stacked


def late_over_early() -> float:
    """Half of the first layer dies after one epoch, so its moments decay for 6,000 steps."""
    objective = objective_of(IMAGE, 12_800)

    def fit(start: nn.Result, epochs: int = 1) -> nn.Result:
        return nn.train(objective, start, nn.Adam(beta2=0.98), epochs=epochs, batch_size=128)

    early = fit(nn.Result(objective.net, start_of(objective)))
    objective.net.layers(early.state["params"])[0][0, ::2] = -1e3
    late = fit(early, 60)
    early_seconds, late_seconds = alternate(lambda: fit(early), lambda: fit(late), rounds=11)
    return late_seconds / early_seconds


def main() -> None:
    print(hardware())
    small, large = objective_of((784, 30, 10), 32), objective_of((54, 128, 64, 7), 1_000_000)
    image = objective_of(IMAGE, 1000)
    figures = {
        "32 tiny networks in turn, over one stack of them": stack_gain(),
        "A loop over objective.value, over numerical_gradient": numerical_gain(),
        "Peak MB of numerical_gradient, 784-30-10": peak_mb(
            lambda: nn.numerical_gradient(small, start_of(small))
        ),
        "Seconds of check_gradient, 784-256-128-10 on 1,000 rows": seconds(
            lambda: nn.check_gradient(image, start_of(image))
        ),
        "A late epoch's time, over an early one's": late_over_early(),
        "Peak MB of a gradient over a million rows, beyond the data": peak_mb(
            lambda: large.gradient(start_of(large))
        ),
    }
    print_table("Scaling", ["", "measured"], figures.items())


if __name__ == "__main__":
    main()
