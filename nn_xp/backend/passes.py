"""Run a function over any number of rows, a block at a time.

It is recorded, as native code with NumPy and llvmlite or as a CUDA graph with CuPy, and kept for
later calls. Otherwise it runs eagerly.
"""

import atexit
import math
import mmap
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .device import Array, Device, Shape
from .engine import Unrecordable, add
from .engines import native_code
from .forks import UNFORKED
from .host import CACHE_LINE
from .precision import allows_tf32
from .workspace import NoBuffers, Workspace

# A recorded block's activations fit a core's cache, unless that leaves too few rows for efficient
# products. The last is a limit on the memory of a wide network or a large stack.
_CACHED_ENTRIES, _EFFICIENT_ROWS, _MOST_ENTRIES = 2**17, 256, 2**21
# A user's functions are traced again in each call, to see that they have not changed. That pays
# from this many activations on.
_LEAST_TRACED_ENTRIES = 2**15
_FEW_ENTRIES = 2**14  # For these, new arrays take less time than buffers do.
_FEW_ROWS = 32  # Up to these, a call has a small recording, so that many networks can keep theirs.
# A GPU's block has this many activations, unless that leaves too few rows, or very many.
_GPU_ENTRIES, _EFFICIENT_GPU_ROWS, _MOST_GPU_ROWS = 2**24, 2**11, 2**16
_MOST_KEPT, _MOST_KEPT_BYTES = 1024, 2**28


class _Kept:
    """The recordings of one kind. A call takes one out, so no two threads or processes share it."""

    def __init__(self) -> None:
        self.idle: list[Any] = []
        self.bytes, self.is_recordable = 0, True
        self.shared_bytes: dict[int, int] = {}  # By address, of memory that others may hold too.


_kept: dict[Hashable, _Kept] = {}
atexit.register(_kept.clear)  # While the libraries that free them are still there.


@dataclass(frozen=True)
class Pass:
    """`function(work, outs, *shared, inputs, *by_row)`, which keeps to what can be recorded.

    It gets the `shared` arguments whole, and a block of rows of the others, with `x` as `[1, x]`.
    It returns its terms of the sums, and then its rows of the other results. `outs` has a buffer
    for each, or None. One for rows may be written only by the engine's `assign` and `outer`.
    """

    key: Hashable  # Equal keys mean the same function, and arguments that differ only in rows.
    function: Callable[..., Sequence[Array]]
    sums: tuple[Shape, ...]  # The shapes of its results for one member; those of the sums,
    rows: tuple[Shape, ...]  # and of one row of the others.
    entries_per_row: int  # About the activations that it holds.
    is_built_in: bool
    most_rows: int = _CACHED_ENTRIES  # In a block of native code.

    def __call__(
        self, device: Device, shared: tuple[Any, ...], by_row: tuple[Array, ...]
    ) -> Sequence[Array]:
        """Its results, in new arrays.

        `shared` has the parameters first, and then arrays in their float type or Python floats.
        `by_row` has `x` first, and then matrices, stacks of them, or None.
        """
        if results := self.recorded(device, shared, by_row):
            return results
        with device.active():
            return self.eagerly(device, shared, by_row)

    def shapes(self, stack: Shape, count: int) -> list[Shape]:
        """Those of its results over this many rows."""
        of_rows = [(*stack, count, *shape) for shape in self.rows]
        return [(*stack, *shape) for shape in self.sums] + of_rows

    def over_block(
        self,
        work: Workspace,
        results: list[Array],
        shared: Sequence[Any],
        by_row: Sequence[Array],
        adds: bool,
    ) -> list[Array]:
        """Write a block's rows of the results. If it `adds`, its sums join earlier ones."""
        added = self.sums if adds else ()
        terms = [work.per_member(("term", i, shape), *shape) for i, shape in enumerate(added)]
        found = self.function(work, terms + results[len(terms) :], *shared, *by_row)
        return [
            work.fuse(add)(out, value)[0] if i < len(terms) else work.engine.assign(out, value)
            for i, (out, value) in enumerate(zip(results, found, strict=True))
        ]

    # Recorded.

    def recorded(
        self, device: Device, shared: tuple[Any, ...], by_row: tuple[Array, ...]
    ) -> Sequence[Array] | None:
        """Its results, or None if it has to run eagerly."""
        stack, x = shared[0].shape[:-1], by_row[0]
        if not (self.is_built_in or self._is_worth_tracing(stack, x)):
            return None
        if type(x) is not np.ndarray:
            is_cupy = device.in_place and not device.on_host and type(x) is type(shared[0])
            return self._as_graph(device, shared, by_row) if is_cupy else None
        count = x.shape[-2]
        block = self._block_rows(stack) if stack else self._usual_rows
        block = 1 if count == 1 else min(block, _FEW_ROWS) if count <= _FEW_ROWS else block
        key = self.key, device, stack, block, count > block and bool(self.sums)
        return self._replayed(key, shared, by_row)

    def _as_graph(self, device: Device, shared: Any, by_row: Any) -> Sequence[Array] | None:
        from .cuda import current_queue

        stack, count = shared[0].shape[:-1], by_row[0].shape[-2]
        if 4 * shared[0].nbytes > _MOST_KEPT_BYTES and count < _EFFICIENT_GPU_ROWS:
            return None  # It could not be kept, and takes less time to run than to record.
        entries = math.prod(stack) * (self.entries_per_row + sum(map(math.prod, self.rows)))
        efficient = min(_EFFICIENT_GPU_ROWS, device.rows_per_chunk(entries))
        most = min(max(_GPU_ENTRIES // entries, efficient), _MOST_GPU_ROWS)
        block = min(2 ** (most.bit_length() - 1), 2 ** (count - 1).bit_length())
        ranks = tuple(a if a is None else a.ndim for a in by_row)
        with device.active():
            key = self.key, device, stack, block, (ranks, current_queue(), allows_tf32())
            return self._replayed(key, shared, by_row)

    def _replayed(self, key: Any, shared: Any, by_row: Any) -> Sequence[Array] | None:
        kept = _kept.get(key) or _kept.setdefault(key, _Kept())
        if not (recording := kept.is_recordable and self._take(kept, key, shared, by_row)):
            return None
        try:
            results: list[Array] | None = recording.run(shared, by_row)
        except Unrecordable:  # A GPU records again for each new number of rows.
            return None
        kept.idle.append(recording)  # Not after Ctrl-C, as threads may still be at work.
        return results  # After a number that is not finite, the eager pass raises.

    def _is_worth_tracing(self, stack: Shape, x: Array) -> bool:
        return bool(math.prod(stack) * x.shape[-2] * self.entries_per_row >= _LEAST_TRACED_ENTRIES)

    def _block_rows(self, stack: Shape) -> int:
        cached = max(_CACHED_ENTRIES // self.entries_per_row, _EFFICIENT_ROWS)
        rows = min(
            cached, self.most_rows, _MOST_ENTRIES // (math.prod(stack) * self.entries_per_row)
        )
        return 2 ** (rows.bit_length() - 1) if rows >= 4 else 1

    @cached_property
    def _usual_rows(self) -> int:
        return self._block_rows(())

    def _take(self, kept: _Kept, key: Any, shared: Any, by_row: Any) -> Any:
        """An idle recording or a new one; or None if there can be none."""
        try:
            recording = kept.idle.pop()
        except IndexError:
            return self._record(kept, key, shared, by_row)
        # What has changed once may change in every call, and compiling takes far longer than one.
        if not self.is_built_in and recording.work.is_stale():
            kept.is_recordable, kept.idle = False, []
            return None
        return recording

    def _record(self, kept: _Kept, key: Any, shared: Any, by_row: Any) -> Any:
        _, device, _, block, adds = key  # A GPU has its stream and the like in place of `adds`.
        try:
            with device.active():
                if device.on_host:
                    recording = native_code().Recording(self, device, block, adds, shared, by_row)
                else:
                    from .cuda import Recording

                    recording = Recording(self, device, block, shared, by_row)
                    kept.shared_bytes = recording.shared_bytes
            kept.bytes += recording.bytes
        except Unrecordable:
            recording, kept.is_recordable = None, False
        with UNFORKED:
            # The work of one that is too large to keep dwarfs that of recording it again.
            if _bytes({key: kept}) > _MOST_KEPT_BYTES:
                _kept.pop(key, None)
            while len(held := _kept.copy()) > _MOST_KEPT or _bytes(held) > _MOST_KEPT_BYTES:
                _kept.pop(next(iter(held)), None)
        return recording

    # Eager.

    def eagerly(
        self,
        device: Device,
        shared: Sequence[Any],
        by_row: Sequence[Array],
        work: Workspace | None = None,
    ) -> Sequence[Array]:
        """Its results, inside `device.active()`. Calls that share a `work` allocate less."""
        stack, count, sums = tuple(shared[0].shape[:-1]), by_row[0].shape[-2], len(self.sums)
        entries = math.prod(stack) * self.entries_per_row
        new = NoBuffers if device.on_host else Workspace
        if device.on_host and count * entries <= _FEW_ENTRIES:
            work, step = None, count
        else:
            step = work.rows if work else device.rows_per_chunk(entries)
        if count <= step and work is None:
            each, outs = new(device, stack, count), [None] * (sums + len(self.rows))
            found = self.function(each, outs, *shared, *_as_floats(each, by_row))
            return found if self.is_built_in else list(map(device.floats, found))

        if self.sums:  # Without buffers, a kernel would not write its part of a sum into `outs`.
            new = Workspace
        results, parts = list(map(device.empty, self.shapes(stack, count))), []
        for start in range(0, count, step):
            rows = slice(start, min(start + step, count))
            each = work.first(rows.stop - start) if work else new(device, stack, rows.stop - start)
            block = by_row if count <= step else [rows_of(a, rows) for a in by_row]
            outs = results[:sums] + [rows_of(a, rows, len(stack)) for a in results[sums:]]
            found = self.over_block(each, outs, shared, _as_floats(each, block), adds=start > 0)
            results[:sums] = found[:sums]
            parts.append(found[sums:])
        if not device.in_place:
            columns = zip(*parts, strict=True)
            results[sums:] = [device.xp.concat(each, axis=len(stack)) for each in columns]
        return results


def _bytes(held: dict[Hashable, _Kept]) -> int:
    shared = {at: size for each in held.values() for at, size in each.shared_bytes.items()}
    return sum(each.bytes for each in held.values()) + sum(shared.values())


def well_placed(array: Array) -> Array:
    """A copy of a NumPy array, where native code reads it soonest as a `shared` argument.

    It starts on a cache line. It ends early in a page, so that reading past its end is harmless.
    """
    room = np.empty(array.nbytes + 2 * mmap.PAGESIZE, np.uint8)
    whole_lines = array.nbytes // CACHE_LINE * CACHE_LINE
    start = CACHE_LINE + -(room.ctypes.data + whole_lines) % mmap.PAGESIZE
    copy = np.ndarray(array.shape, array.dtype, room, start)
    copy[...] = array
    return copy


def rows_of(array: Array, rows: slice, axis: int | None = None) -> Array:
    """Some rows, which by default lie along the last axis but one. None stays None."""
    if array is None:
        return None
    return array[..., rows, :] if axis is None else array[*[slice(None)] * axis, rows, ...]


def _as_floats(work: Workspace, by_row: Sequence[Array]) -> list[Array]:
    given = [work.with_ones(by_row[0])]
    for a in by_row[1:]:
        given.append(a if a is None else work.device.floats(a))
    return given
