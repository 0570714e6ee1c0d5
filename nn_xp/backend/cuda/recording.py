"""A `Pass` as a CUDA graph, for any arrays of the caller's.

A graph's addresses are fixed. So one kernel copies the arguments into its buffers, and another
copies the results out. A block of rows takes those three launches.
"""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import cupy

from ..device import Array, Device
from ..engine import Unrecordable, add
from ..workspace import Workspace
from .fused import FusedKernel, Operation, Place
from .graphs import Steps
from .recorder import GraphEngine

if TYPE_CHECKING:
    from ..passes import Pass

_MOST_SHAPES = 32  # Of blocks, which share one recording's buffers.
_MOST_OPERATIONS = 300  # More would take too long to compile, for a call that may come only once.
_IDLE_ROWS = 256  # A GPU takes no longer for these than for fewer.

# A buffer, and an array of the caller's.
Pairs = Sequence[tuple[Array, Array]]


class _Transfer:
    """One kernel between buffers and any arrays that lie as these do.

    Arrays that are `by_row` may have fewer rows than their buffers. With `adds`, the `whole` ones
    are added, and not copied.
    """

    def __init__(
        self, work: Workspace, whole: Pairs, by_row: Pairs, is_inward: bool, adds: bool = False
    ) -> None:
        engine, chains = GraphEngine(work.device, takes_any_array=True), list[list[Operation]]()
        for i, (buffer, array) in enumerate([*whole, *by_row]):
            is_whole = i < len(whole)
            if not is_whole:  # Or a stack's engine would take a matrix for the members' vectors.
                buffer = buffer[None] if buffer.ndim == 2 else buffer
                array = array.reshape(len(buffer), -1, buffer.shape[-1])
            pair = (buffer, array) if is_inward else (array, buffer)
            copy = partial(engine.fuse(add) if adds and is_whole else engine.assign, *pair)
            (found,) = engine.operations_of(copy, work.stack)
            # The array gets a place of its own, even if it is given twice.
            operands = list(found.operands)
            operands[is_inward] = operands[is_inward]._replace(
                place=Place(-i, found.members > 1, 0)
            )
            rows = found.rows if is_whole else buffer.shape[-2]
            chains.append([found._replace(operands=operands, rows=rows)])
        self._kernel = kernel = FusedKernel(chains, work.device.precision)
        self._places = [3 * kernel.places[each.operands[is_inward].place] for (each,) in chains]
        self._row_words = kernel.row_words[len(whole) :]

    def __call__(self, arrays: Sequence[Array], rows: int) -> None:
        words = self._kernel.words
        for i, array in zip(self._places, arrays, strict=True):
            words[i], words[i + 1] = array.data.ptr, array.strides[0]
        for i in self._row_words:
            words[i] = rows
        self._kernel()


class Recording:
    """For blocks of up to `rows` rows, on one stream and for one thread at a time."""

    def __init__(
        self, source: "Pass", device: Device, rows: int, shared: Any, by_row: Sequence[Array]
    ) -> None:
        stack, engine = shared[0].shape[:-1], GraphEngine(device)
        self._source, self._engine = source, engine
        self.work = Workspace(device, stack, rows, engine)

        def for_block(a: Array) -> tuple[int, ...]:
            return *a.shape[:-2], rows, a.shape[-1]

        self._shared = [engine.buffer(a.shape) for a in shared if type(a) is not float]
        self._by_row = [engine.padded_buffer(for_block(by_row[0]))[0]]
        self._by_row += [a if a is None else engine.buffer(for_block(a)) for a in by_row[1:]]
        self._sums = [engine.buffer((*stack, *shape)) for shape in source.sums]
        self._rows = [engine.buffer((*stack, rows, math.prod(shape))) for shape in source.rows]
        self._blocks: dict[Hashable, tuple[_Transfer, Steps, _Transfer]] = {}
        self._graphs: dict[Hashable, Steps] = {}
        graph = self._graph(shared, self._rounded(min(rows, by_row[0].shape[-2])))
        self.bytes = engine.bytes
        self.shared_bytes = {each.data.ptr: each.nbytes for each in graph.workspaces}

    def _rounded(self, count: int) -> int:
        """Where rows are not summed, a graph may run on some more, so that few serve all calls."""
        unit = max(self.work.rows // 16, min(self.work.rows, _IDLE_ROWS))
        return count if self._sums or count == 1 else -(-count // unit) * unit

    def _graph(self, shared: Any, count: int) -> Steps:
        key = count, *(a for a in shared if type(a) is float)
        if key in self._graphs:
            return self._graphs[key]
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
        return self._graphs.setdefault(key, Steps(operations, self.work.device.precision))

    def _block(
        self, shared: Any, arrays: list[Array], outs: list[Array], count: int, adds: bool
    ) -> tuple[_Transfer, Steps, _Transfer]:
        x, *others = (a[..., :count, :] for a in self._by_row if a is not None)
        ins = list(zip([*self._shared, x[..., 1:], *others], arrays, strict=True))
        results = list(zip(self._sums + [a[..., :count, :] for a in self._rows], outs, strict=True))
        whole, sums = len(self._shared), len(self._sums)
        return (
            _Transfer(self.work, ins[:whole], ins[whole:], is_inward=True),
            self._graph(shared, count),
            _Transfer(self.work, results[:sums], results[sums:], is_inward=False, adds=adds),
        )

    def run(self, shared: tuple[Any, ...], by_row: tuple[Array, ...]) -> list[Array] | None:
        """The results, or None if what had to be finite may not be. Only that check waits."""
        work, sums, flag = self.work, len(self._sums), self._engine.flag
        device, count = work.device, by_row[0].shape[-2]
        results = [
            cupy.empty(each, device.dtype) for each in self._source.shapes(work.stack, count)
        ]
        whole = [a for a in shared if type(a) is not float]
        numbers = tuple(a for a in shared if type(a) is float)
        if flag is not None:
            flag[0] = 0
        for start in range(0, count, work.rows):
            block, outs = [a for a in by_row if a is not None], results
            if count > work.rows:
                cut, members = slice(start, start + work.rows), [slice(None)] * len(work.stack)
                block = [a[..., cut, :] for a in block]
                outs = results[:sums] + [a[*members, cut] for a in results[sums:]]
            arrays = whole + [a if a.dtype == device.dtype else device.floats(a) for a in block]
            rows = min(work.rows, count - start)
            shape = self._rounded(rows), start > 0 and sums > 0
            if (key := (shape, numbers, *(a.strides[-2:] for a in arrays))) not in self._blocks:
                if len(self._blocks) == _MOST_SHAPES:
                    self._blocks, self._graphs = {}, {}
                self._blocks[key] = self._block(shared, arrays, outs, *shape)
            load, graph, store = self._blocks[key]
            load(arrays, rows)
            graph.play(1)
            store(outs, rows)
        if flag is not None:
            device.synchronize()
            if flag[0]:  # The cause may be a spare row, left from an earlier call.
                self._by_row[0].fill(1)
                return None
        return results
