"""The calls that `calls.py` times, with their shapes and their arrays."""

import zlib
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

Work = Callable[[], Any]


class Case(NamedTuple):
    call: str  # The name of each contender's method.
    sizes: tuple[int, ...]
    rows: int
    activation: str = "relu"
    output: str = "softmax"
    steps: int = 1  # In one call of a solver or a loop.
    is_residual: bool = False  # Then the hidden layers are blocks with `LayerNorm`.

    def varied(self, seed: int) -> "Case":
        """Another shape of the same class. Seed 0 leaves it as it is."""
        rng = np.random.default_rng([seed, zlib.crc32(repr(self).encode())])
        counts = self.rows, *self.sizes
        rows, *sizes = (round(n * rng.uniform(0.7, 1.4)) for n in counts) if seed else counts
        if self.is_residual:
            sizes[2:-1] = [sizes[1]] * (len(sizes) - 3)
        return self._replace(sizes=tuple(sizes), rows=rows)


def _pair(call: str, small: tuple[Any, ...], large: tuple[Any, ...], **both: Any) -> list[Case]:
    return [Case(call, *small, **both), Case(call, *large, **both)]


SMALL, LARGE = ((20, 32, 32, 3), 32), ((784, 256, 128, 10), 2000)
SMOOTH = {"activation": "tanh", "output": "identity"}
CASES = {  # A small and a large one of each.
    "predict one row": _pair("predict", (SMALL[0], 1), ((256, 1024, 1024, 10), 1)),
    "predict many rows": _pair("predict", (SMALL[0], 500), ((54, 256, 128, 7), 20_000)),
    "predict, residual": _pair(
        "predict", ((54, 32, 32, 32, 7), 32), ((54, 256, 256, 256, 7), 4000), is_residual=True
    ),
    "vjp": _pair("vjp", SMALL, LARGE),
    "value": _pair("value", SMALL, LARGE),
    "value_and_gradient": _pair("value_and_gradient", SMALL, LARGE),
    "jacobian by inputs": _pair("jacobian", SMALL, ((50, 256, 256, 5), 1000), **SMOOTH),
    "jacobian, many outputs": _pair(
        "jacobian", ((3, 32, 32, 300), 16), ((4, 128, 128, 300), 500), **SMOOTH
    ),
    "jacobian by params": _pair("jacobian_by_params", SMALL, ((20, 64, 64, 3), 500), **SMOOTH),
    "hvp": _pair("hvp", SMALL, LARGE, activation="tanh"),
    "numerical_gradient": _pair(
        "numerical_gradient", ((4, 8, 3), 32), ((20, 32, 16, 3), 200), activation="tanh"
    ),
    "gradient, RowCost": _pair("row_cost", SMALL, LARGE, **SMOOTH),
    "gradient, dy_dx": _pair("dy_dx", ((3, 32, 32, 1), 32), ((12, 128, 128, 2), 2000), **SMOOTH),
    "L-BFGS step": _pair(
        "lbfgs",
        ((8, 32, 32, 1), 200, "tanh", "identity", 100),
        ((200, 256, 128, 10), 2000, "tanh", "identity", 40),
    ),
    "LM step": _pair("lm", ((3, 20, 20, 1), 300), ((12, 40, 40, 1), 300), steps=8, **SMOOTH),
    "LM step, many rows": _pair(
        "lm", ((2, 12, 12, 1), 2000), ((8, 24, 24, 2), 5000), steps=4, **SMOOTH
    ),
    "own loop": _pair("own_loop", SMALL, (LARGE[0], 256), output="identity", steps=10),
}
# The calls that most work is made of, with 0 for the small case and 1 for the large.
CORE = {("predict one row", 0), ("predict many rows", 1), ("jacobian, many outputs", 1)}
CORE |= {("own loop", 0)} | {
    (name, size)
    for name in ("value_and_gradient", "jacobian by inputs", "hvp", "L-BFGS step", "LM step")
    for size in (0, 1)
}


class Contender:
    """A method for each call gives the ways to make it, of which the fastest is timed."""

    def __init__(self, case: Case, precision: str, device: str = "cpu") -> None:
        rng, (inputs, *hidden, outputs) = np.random.default_rng(0), case.sizes

        def normal(*shape: int, scale: float = 1.0) -> Any:
            values = rng.standard_normal(shape, dtype=precision)
            return np.multiply(values, scale, out=values)

        def dense(n: int, m: int) -> tuple[Any, Any]:
            return normal(m, scale=0.1), normal(n, m, scale=n**-0.5)

        # Pairs of a bias and weights, or of a bias and a scale, in the order of the flat vector.
        self.layers = [dense(n, m) for n, m in pairwise(case.sizes)]
        if case.is_residual:
            n, (first, *_, last) = hidden[0], self.layers
            norm = normal(n, scale=0.1), 1 + normal(n, scale=0.1)
            blocks = [each for _ in hidden[1:] for each in (norm, dense(n, n), dense(n, n))]
            self.layers = [first, *blocks, norm, last]
        self.device = device
        self.case, self.steps, self.x = case, case.steps, normal(case.rows, inputs)
        self.params = np.concat([each.ravel() for layer in self.layers for each in layer])
        if case.output == "softmax":
            self.y = rng.integers(outputs, size=case.rows, dtype=np.int32)
        else:  # The noise keeps a solver from converging while it is timed.
            self.y = np.sin(self.x @ dense(inputs, outputs)[1] * 2)
            self.y += normal(case.rows, outputs, scale=0.1)
        self.cotangent = normal(case.rows, outputs) if case.call == "vjp" else None
        self.slopes = normal(case.rows, outputs, inputs) if case.call == "dy_dx" else None


def distance(xp: Any, a: Any, y: Any) -> Any:
    """A cost that joins a row's outputs: their smoothed distance from the targets."""
    return xp.sqrt(1 + xp.sum((a - y) ** 2, axis=1))
