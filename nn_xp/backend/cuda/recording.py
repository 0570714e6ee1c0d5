"""A `Pass` as a CUDA graph, for any arrays of the caller's.

A graph's addresses are fixed. So one kernel copies the arguments into its buffers, and another
copies the results out. A block of rows takes those three launches.
"""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import cupy

from ..device import Array, Device, Shape
from ..engine import Unrecordable, add
from ..workspace import Workspace
from .fused import FusedKernel, Place
from .graphs import Steps
from .recorder import GraphEngine

if TYPE_CHECKING:
    from ..passes import Pass

_MOST_SHAPES = 64  # Of blocks, which share one recording's buffers.
_MOST_OPERATIONS = 500  # More would take too long to compile, for a call that may come only once.


class _Transfer:
    """One kernel that fills `buffers` from any arrays that lie as `arrays` do, or else the reverse.

    The first `adds` are added, and not copied.
    """

    def __init__(
        self,
        work: Workspace,
        buffers: Sequence[Array],
        arrays: Sequence[Array],
        is_inward: bool,
        adds: int = 0,
    ) -> None:
        engine, operations = GraphEngine(work.device, takes_any_array=True), []
        for i, (buffer, array) in enumerate(zip(buffers, arrays, strict=True)):
            pair = (buffer, array) if is_inward else (array.reshape(buffer.shape), buffer)
            copy = partial(engine.fuse(add) if i < adds else engine.assign, *pair)
            (operation,) = engine.operations_of(copy, work.stack)
            operands = list(operation.operands)
            # A place of its own, even if two of these arrays are one.
            place = Place(-i, operation.members > 1, 0)
            operands[is_inward] = operands[is_inward]._replace(place=place)
            operations.append((operation._replace(operands=operands), place))
        self._kernel = FusedKernel([[each] for each, _ in operations], work.device.precision)
        self._words = [3 * self._kernel.places[place] for _, place in operations]

    def __call__(self, arrays: Sequence[Array]) -> None:
        words = self._kernel.words
        for i, array in zip(self._words, arrays, strict=True):
            words[i], words[i + 1] = array.data.ptr, array.strides[0]
        self._kernel()


class Recording:
    """For blocks of up to `rows` rows, on one stream and for one thread at a time."""

    def __init__(
        self, source: "Pass", device: Device, rows: int, shared: Any, by_row: Sequence[Array]
    ) -> None:
        stack, engine = shared[0].shape[:-1], GraphEngine(device)
        self._source, self._engine = source, engine
        self.work = Workspace(device, stack, rows, engine)
        self._shared = [engine.buffer(a.shape) for a in shared if type(a) is not float]
        self._by_row = [engine.padded_buffer((*by_row[0].shape[:-2], rows, by_row[0].shape[-1]))[0]]
        for a in by_row[1:]:
            self._by_row.append(
                a if a is None else engine.buffer((*a.shape[:-2], rows, a.shape[-1]))
            )
        self._sums = [engine.buffer((*stack, *shape)) for shape in source.sums]
        self._rows = [engine.buffer((*stack, rows, math.prod(shape))) for shape in source.rows]
        self._blocks: dict[Hashable, tuple[_Transfer, Steps, _Transfer]] = {}
        self._graphs: dict[Hashable, Steps] = {}
        self._steps(shared, min(rows, by_row[0].shape[-2]))  # It may be unrecordable.
        self.bytes = engine.bytes

    def _steps(self, shared: Any, count: int) -> Steps:
        key = count, *(a for a in shared if type(a) is float)
        if key not in self._graphs:
            self._graphs[key] = self._recorded(shared, count)
        return self._graphs[key]

    def _recorded(self, shared: Any, count: int) -> Steps:
        source, stack, buffers = self._source, self.work.stack, iter(self._shared)
        given = [a if type(a) is float else next(buffers) for a in shared]
        results = self._sums + [
            a[..., :count, :].reshape(*stack, count, *shape)
            for a, shape in zip(self._rows, source.rows, strict=True)
        ]
        by_row = [a if a is None else a[..., :count, :] for a in self._by_row]
        block = partial(source.over_block, self.work.first(count), results, given, by_row, False)
        if len(operations := self._engine.operations_of(block, stack)) > _MOST_OPERATIONS:
            raise Unrecordable("it has too many operations")
        return Steps(operations, self.work.device.precision, None)

    def _block(
        self, shared: Any, arrays: list[Array], outs: list[Array], count: int, adds: bool
    ) -> tuple[_Transfer, Steps, _Transfer]:
        x, *others = (a[..., :count, :] for a in self._by_row if a is not None)
        inner = [_with_members(a, self.work.stack) for a in (x[..., 1:], *others)]
        load = _Transfer(self.work, self._shared + inner, arrays, is_inward=True)
        results = self._sums + [a[..., :count, :] for a in self._rows]
        store = _Transfer(self.work, results, outs, is_inward=False, adds=adds * len(self._sums))
        return load, self._steps(shared, count), store

    def run(self, shared: tuple[Any, ...], by_row: tuple[Array, ...]) -> tuple[list[Array], bool]:
        """The results, and whether all that had to be finite was. Only that waits for the GPU."""
        work, sums, flag = self.work, len(self._sums), self._engine.flag
        device, count, axis = work.device, by_row[0].shape[-2], (slice(None),) * len(work.stack)
        results = [
            cupy.empty(shape, device.dtype) for shape in self._source.shapes(work.stack, count)
        ]
        whole = [a for a in shared if type(a) is not float]
        numbers = tuple(a for a in shared if type(a) is float)
        if flag is not None:
            flag[0] = 0
        for start in range(0, count, work.rows):
            block, outs = [a for a in by_row if a is not None], results
            if count > work.rows:
                rows = slice(start, start + work.rows)
                block = [a[..., rows, :] for a in block]
                outs = results[:sums] + [a[*axis, rows] for a in results[sums:]]
            arrays = whole + [a if a.dtype == device.dtype else device.floats(a) for a in block]
            shape = min(work.rows, count - start), start > 0 and sums > 0
            key = shape, numbers, *(a.strides[-2:] for a in arrays)
            if key not in self._blocks:
                if len(self._blocks) == _MOST_SHAPES:
                    self._blocks, self._graphs = {}, {}
                self._blocks[key] = self._block(shared, arrays, outs, *shape)
            load, steps, store = self._blocks[key]
            load(arrays)
            steps.play(1)
            store(outs)
        if flag is not None:
            device.synchronize()
        return results, flag is None or not flag[0]


def _with_members(rows: Array, stack: Shape) -> Array:
    """In a stack, a matrix with no axis of members would be taken for the members' vectors."""
    return rows[None] if stack and rows.ndim == 2 else rows
