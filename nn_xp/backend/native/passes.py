"""The engine that records a `Pass`. It has the operations that a training step does not need."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..device import Array, Device, Shape
from ..engine import Kernel, Unrecordable
from ..phases import Access
from . import transfers
from .calls import Call
from .engine import _ROWS_PER_THREAD, NativeEngine, _primitive
from .replay import Program

_MOST_CALLS = 1500  # More would take too long to record.


class PassEngine(NativeEngine):
    """For blocks of up to `rows` rows.

    Without a stack, an axis of members is one of a Jacobian's directions, which share the weights.
    So in memory it lies inside the axis of rows, and a product takes the two as one.
    """

    def __init__(self, device: Device, stack: Shape, rows: int) -> None:
        super().__init__(device)
        self._stack, self._rows, self.bytes = stack, rows, 0
        self.flag = np.zeros(1, np.int64)  # Set where `require_finite` fails.

    def calls_of(self, function: Callable[[], object]) -> list[Call]:
        self._calls = []
        function()
        return self._calls

    def program(self, calls: list[Call]) -> Program:
        members = max(call.members for call in calls)
        most_parts = max(2, members * -(-self._rows // _ROWS_PER_THREAD))
        return Program(calls, self._processor, self._most_threads, most_parts)

    # Memory.

    def stand_in(self, shape: Shape, row_axis: int | None = None) -> Array:
        """For an array of the caller's. It is never touched, so it takes no memory."""
        array = super().buffer(shape)
        if row_axis is not None:
            self._per_step[id(array.base)] = self._rows * array.strides[row_axis]
        return array

    def buffer(self, shape: Shape, narrow: bool = False, dtype: str | None = None) -> Array:
        self.bytes += math.prod(shape) * self._real.size
        if len(shape) < 2:
            return super().buffer(shape, narrow, dtype)
        *outer, columns = shape
        # Its columns may be a batch's rows. Fewer of them would not lie together, so these do not.
        may_be_rows = outer[-1] > 1 and columns > 1 and columns in (self._rows, self._rows - 1)
        width = columns + may_be_rows * self._real.lanes
        if self._stack or len(shape) != 3:
            return super().buffer((*outer, width), narrow, dtype)[..., :columns]
        return super().buffer((*outer[::-1], width), narrow, dtype)[..., :columns].swapaxes(0, 1)

    def _has_directions(self, a: Array) -> bool:
        return not self._stack and np.ndim(a) == 3

    def _rows_first(self, *arrays: Array) -> Sequence[Array]:
        if not any(map(self._has_directions, arrays)):
            return arrays
        return [
            a[:, None] if np.ndim(a) == 2 else a.swapaxes(0, 1) if np.ndim(a) == 3 else a
            for a in arrays
        ]

    # Operations.

    def _product(self, a: Array, b: Array, out: Array, adds: bool) -> Array:
        if b.ndim > 2 or not self._has_directions(a):
            return super()._product(a, b, out, adds)
        both = self._rows_first(a, out)
        if all(len(each) == 1 or each.strides[0] == len(a) * each.strides[1] for each in both):
            both = [each.reshape(-1, each.shape[-1]) for each in both]
        super()._product(both[0], b, both[1], adds)
        return out

    def _reduce(self, name: str, *factors: Array) -> Array:
        factors = np.broadcast_arrays(*self._rows_first(*factors))
        return self._rows_first(super()._reduce(name, *factors))[0]

    def _elementwise(
        self, function: Kernel, constants: tuple[Hashable, ...], *arguments: Array
    ) -> tuple[Array, ...]:
        written = super()._elementwise(function, constants, *self._rows_first(*arguments))
        return arguments[: len(written)]

    def matrix_sum(self, a: Array) -> Array:
        a = a if a.strides[-2] == a.shape[-1] * a.itemsize else self.row_sum(a)
        return self.row_sum(a.reshape(*a.shape[:-2], 1, -1))

    def assign(self, out: Array, values: Array) -> Array:
        if values is not out:
            super().assign(*self._rows_first(out, values))
        return out

    def outer(self, left: Array, right: Array, out: Array = None) -> Array:
        kernel = _primitive(self._processor, transfers.outer, self._real)
        to, *factors = self._rows_first(out, left, self._in_rows(right))
        self._add(kernel, [left.shape[-1], right.shape[-1]], [to], factors, [])
        return out

    def require_finite(self, a: Array) -> None:
        kernel = _primitive(self._processor, transfers.flag_unless_finite, self._real)
        self._add(kernel, [a.shape[-1], self.flag.ctypes.data], [a], [], [], work=1)

    def _add(self, *arguments: Any, **options: Any) -> None:
        super()._add(*arguments, **options)
        if len(self._calls) > _MOST_CALLS:
            raise Unrecordable("it has too many operations")
        call, real = self._calls[-1], self._real
        # A short row takes as long as a whole vector, and float64 twice as long as float32.
        lanes_per_entry = max(1, real.lanes // call.operands[0].array.shape[-1])
        call = call._replace(work=call.work * lanes_per_entry * real.size // 4)
        if call.members > 1 and not self._stack:  # What a member is differs from call to call.
            whole = [Access(each.buffer, each.writes, 0, 2**62, 0) for each in call.accesses]
            call = call._replace(accesses=whole)
        self._calls[-1] = call
