"""Engines: how the operations of a pass are run on a device.

The ones here run each operation at once, and are the reference. `native` and `cuda` also record
a pass and replay it. Where arrays cannot be written to, a buffer is None. So `out` is always a
hint, and callers use the value returned.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from .device import Array, Device, Namespace, Shape
from .sparse import SparseRows

Kernel: TypeAlias = Callable[..., tuple[Array, ...]]
# Runs a pass with its counter at `first` and at each of the next values, `count` times in all.
Replay: TypeAlias = Callable[[int, int], None]


class Unrecordable(RuntimeError):
    """A pass cannot be recorded, and has to run eagerly."""


class NotFinite(FloatingPointError):
    """A pass has met NaN or infinity where it required finite numbers."""


def add(xp: Namespace, total: Array, part: Array) -> tuple[Array]:
    """An elementwise kernel."""
    total += part
    return (total,)


def multiply(xp: Namespace, array: Array, factor: Array) -> tuple[Array]:
    """Likewise."""
    array *= factor
    return (array,)


def are_built_in(constants: Iterable[object]) -> bool:
    """Whether none of them brings a user's code, which may read a global or keep a state."""
    return all(getattr(constant, "is_built_in", True) for constant in constants)


def write_back(function: Kernel, *arguments: Array) -> tuple[Array, ...]:
    """Call a kernel's function, and store what it returns in its leading arguments."""
    results = function(*arguments)
    for i, result in enumerate(results):
        if result is not arguments[i]:
            arguments[i][...] = result
    return arguments[: len(results)]


class Engine:
    """`reason` says why it runs eagerly, where a faster engine was to be expected."""

    records = False
    defers_calls = False  # Whether it has `defer`.
    # Engines with equal keys record alike, so one may replace the other. With None, none may.
    key: Hashable = None
    allocated = 0  # The bytes of its buffers, if it has a key.

    def __init__(self, device: Device, reason: str | None = None) -> None:
        self.device, self.reason = device, reason
        self.slow_subnormals = device.on_host and not self.records
        # The most steps between two looks at a run.
        self.block_steps = 64 if self.slow_subnormals else 1024

    @property
    def name(self) -> str:
        eager = f"{self.device.place}, called from Python"
        return f"{eager}, as {self.reason}" if self.reason else eager

    def record(self, step: Callable[[Any], None], stack: Shape, rows: int) -> Replay:
        """Make ready to run `step(counter)` over batches of this shape."""

        def replay(first: int, count: int) -> None:
            for counter in range(first, first + count):
                step(counter)

        return replay

    def defer(self, kernel: Kernel, arguments: Sequence[Array], reason: str) -> None:
        """Record a call of a kernel that cannot be traced, which each replay makes from Python."""
        raise NotImplementedError

    def fall_back(self, replay: Replay, reason: str) -> Replay:
        """What to run where `record` has refused, given the eager engine's `replay`."""
        return replay

    # Memory.

    def buffer(self, shape: Shape, narrow: bool = False, dtype: str | None = None) -> Array:
        """Room for a result. A `narrow` one has few columns, and is reduced across them."""
        return self.device.empty(shape, dtype)

    def padded_buffer(self, shape: Shape) -> tuple[Array, Array]:
        """Room for `[1, a]`, and the part of it where an `a` of this shape goes."""
        padded = self.buffer((*shape[:-1], 1 + shape[-1]))
        if padded is None:
            return None, None
        padded[..., 0] = 1
        return padded, padded[..., 1:]

    def copy(self, array: Array) -> Array:
        """An array of the device, in a buffer that passes may change."""
        if not self.device.in_place:
            return self.device.floats(array, copy=True)
        return self.device.assign(self.buffer(array.shape), array)

    def constant(self, values: Array) -> Array:
        """A NumPy array for passes to read."""
        return self.device.constant(values)

    def entry(self, table: Array, counter: Any) -> Array:
        """What a table holds for the current step. This is the only use of a step's counter."""
        return table[counter, ...]

    # Operations. Only these are recorded.

    def matmul(self, a: Array, b: Array, out: Array = None) -> Array:
        return self.device.matmul(a, b, out)

    def add_product(self, total: Array, a: Array, b: Array) -> Array:
        """`total + a @ b`, written over `total`."""
        total += self.matmul(a, b)
        return total

    def outer(self, left: Array, right: Array, out: Array = None) -> Array:
        """Each row's outer product, as one row."""
        xp, factors = self.device.xp, (left[..., None], right[..., None, :])
        if out is None:
            return self.device.flatten([factors[0] * factors[1]])
        xp.multiply(*factors, out=out.reshape(*out.shape[:-1], left.shape[-1], -1))
        return out

    def assign(self, out: Array, values: Array) -> Array:
        return self.device.assign(out, values)

    def sparse_matmul(self, a: Any, b: Array, out: Array = None) -> Array:
        """`a @ b` for `SparseRows` or their transpose, in time that grows with their entries."""
        raise NotImplementedError

    def hat_rows(self, kept: Array, x: Array, knots: Array, ends: Array) -> SparseRows:
        """The columns of `kept`, and then those of `x` in the hat basis of their knots.

        An entry of `x` becomes the weights of the knots on its two sides, so a product with these
        rows interpolates in a table, and is level beyond the outermost knots. Column `i` has the
        table's rows `ends[i] : ends[i + 1]`, and as many rising `knots[i]`, at least two, followed
        by infinity. `ends` is NumPy's.
        """
        device, xp, (count, width) = self.device, self.device.xp, kept.shape
        firsts, lasts = device.move(ends[:-1]), device.move(ends[1:] - 2 - ends[:-1])
        places = xp.minimum(xp.sum(knots[:, 1:] <= x[..., None], axis=-1), lasts)
        own = xp.arange(len(knots))
        low, high = knots[own, places], knots[own, places + 1]
        shares = (xp.minimum(xp.maximum(x, low), high) - low) / (high - low)
        shape = count, width + 2 * len(knots)
        columns, values = device.empty(shape, "int64"), device.empty(shape)
        columns[:, :width], values[:, :width] = xp.arange(width), kept
        columns[:, width::2], values[:, width::2] = firsts + places, 1 - shares
        columns[:, width + 1 :: 2], values[:, width + 1 :: 2] = columns[:, width::2] + 1, shares
        return SparseRows.of_matrices(columns, values, int(ends[-1]), device.move)

    def row_max(self, a: Array) -> Array:
        return self.device.row_max(a)

    def row_sum(self, a: Array) -> Array:
        return self.device.row_sum(a)

    def row_dot(self, a: Array, b: Array) -> Array:
        return self.device.row_dot(a, b)

    def matrix_sum(self, a: Array) -> Array:
        """As a matrix of one entry."""
        return self.device.matrix_sum(a)[..., None, None]

    def require_finite(self, a: Array) -> None:
        """Or else the pass raises `NotFinite`. A recorded one is run again eagerly, to do so."""
        if not self.device.all_finite(a):
            raise NotFinite

    def gather(self, matrix: Array, rows: Array, out: Array) -> Array:
        """These rows of a matrix, into the buffer `out`. Either may be a stack."""
        return self.device.xp.take(matrix, rows, axis=matrix.ndim - 2)

    def sum_ranges(self, column: Array, ends: Array, out: Array) -> Array:
        """The sums of `column[ends[i] : ends[i + 1]]`, none empty, into the buffer `out`."""
        xp = self.device.xp
        rows = xp.arange(column.shape[-2], device=self.device.handle)
        inside = (rows >= ends[:-1, None]) & (rows < ends[1:, None])
        return self.matmul(xp.astype(inside, column.dtype), column)

    def fuse(self, function: Kernel, *constants: Hashable) -> Kernel:
        """See `Workspace.fuse`."""
        return self.unfused(function, *constants)

    def unfused(self, function: Kernel, *constants: Hashable) -> Kernel:
        """The same function with no buffers: its results are new arrays, or its own arguments."""
        return partial(function, self.device.xp, *constants)


def call_eagerly(device: Device, function: Kernel, *constants: Hashable) -> Kernel:
    """See `Workspace.call`. A built-in function is written for whole stacks."""
    bound = partial(function, device.xp, *constants)
    compute = bound if are_built_in(constants) else partial(_for_each_member, device, bound)
    return lambda *arguments: tuple(map(device.assign, arguments, compute(*arguments)))


def _for_each_member(device: Device, function: Kernel, *matrices: Array) -> tuple[Array, ...]:
    def copy(matrix: Array, index: tuple[int, ...]) -> Array:
        own = matrix.shape[:-2]
        index = tuple(i % size for i, size in zip(index[len(index) - len(own) :], own, strict=True))
        return device.floats(matrix[*index, ...], copy=True)

    def joined(*parts: Array) -> Array:
        whole = device.floats(device.xp.stack(parts) if stack else parts[0])
        return device.xp.reshape(whole, (*stack, *parts[0].shape)) if len(stack) > 1 else whole

    stack = np.broadcast_shapes(*(tuple(a.shape[:-2]) for a in matrices if a is not None))
    members = (
        [a if a is None else copy(a, index) for a in matrices] for index in np.ndindex(stack)
    )
    return tuple(map(joined, *(function(*member) for member in members)))
