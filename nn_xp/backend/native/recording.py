"""A `Pass` as native code, for any arrays of the caller's and any number of rows.

It is recorded on stand-ins for those arrays. Before each replay, `transfers.binder` writes their
addresses, and every size that depends on the rows, into the table of calls.
"""

import ctypes
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..device import Array, Device
from ..engine import Unrecordable
from ..workspace import Workspace
from . import transfers
from .calls import MARGIN, Call, Operand
from .compiler import this_processor
from .engine import _primitive
from .memory import allocate
from .passes import PassEngine

if TYPE_CHECKING:
    from ..passes import Pass

_BINDER = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object, ctypes.c_int64)
_OPERAND_WORDS = Operand._fields[1:]
_BLOCKS_PER_CONVERSION = 8


class StandIns(NamedTuple):
    """A Python float has a buffer, and None stays None.

    The binder's arguments are these in order, but with the shared ones twice. What reads near the
    end of one takes it from the second, which may be a copy of that end with a margin after it.
    """

    shared: list[Array]
    by_row: list[Array]
    sums: list[Array]
    rows: list[Array]


class Recording:
    """For blocks of up to `rows` rows, and one thread at a time. With `adds` there may be many."""

    def __init__(
        self,
        source: "Pass",
        device: Device,
        rows: int,
        adds: bool,
        shared: Sequence[Any],
        by_row: Sequence[Array],
    ) -> None:
        stack = shared[0].shape[:-1]
        self._source, self._stack, self._rows, self._adds = source, stack, rows, adds
        self._dtype, engine = np.dtype(device.dtype), PassEngine(device, stack, rows)
        self.work, new = Workspace(device, stack, rows, engine), engine.stand_in
        arrays = StandIns(
            [engine.buffer((1, 1)) if type(a) is float else new(a.shape) for a in shared],
            [a if a is None else new((*a.shape[:-2], rows, a.shape[-1]), -2) for a in by_row],
            [new((*stack, *shape)) for shape in source.sums],
            [new((*stack, rows, *shape), len(stack)) for shape in source.rows],
        )
        self._numbers = {i: arrays.shared[i] for i, a in enumerate(shared) if type(a) is float}
        self._ends = [a.size for a in arrays.shared]  # Where each one's end starts.
        self._sums = [(a.shape, a.nbytes + MARGIN) for a in arrays.sums]

        # Rows are copied in, so that kernels find them aligned and followed by a margin.
        padded, x = engine.padded_buffer(arrays.by_row[0].shape)
        copies = [a if a is None else engine.buffer(a.shape) for a in arrays.by_row[1:]]

        def block(count: int) -> None:
            cut = partial(map, lambda a: a if a is None else a[..., :count, :])
            list(map(engine.assign, cut([x, *copies]), cut(arrays.by_row)))
            results = arrays.sums + [a[:, :count] if stack else a[:count] for a in arrays.rows]
            given = list(cut([padded, *copies]))
            source.over_block(self.work.first(count), results, arrays.shared, given, adds)

        calls = engine.calls_of(partial(block, rows))
        self.bytes, self._is_not_finite = engine.bytes, engine.flag.data
        shorter = engine.calls_of(partial(block, rows - 1)) if rows > 1 else calls
        if not source.is_built_in and _addresses(calls) != _addresses(shorter):
            raise Unrecordable("its operations depend on the number of rows")
        self._program = engine.program(calls)
        self._write_tables(arrays, calls, shorter)

    def _write_tables(self, arrays: StandIns, calls: list[Call], shorter: list[Call]) -> None:
        ends = [(i, a.nbytes) for i, a in enumerate(arrays.shared) if i not in self._numbers]
        words = [0]
        for table in list(self._sizes(calls, shorter)), list(self._fields(arrays, calls)), ends:
            words += [sum(map(len, table)), *(word for entry in table for word in entry)]
        self._tables = np.array(words, np.int64)
        self._binder = _primitive(this_processor(), transfers.binder)
        self._bind = partial(
            _BINDER(self._binder.address), ctypes.c_void_p(self._tables.ctypes.data)
        )
        self._lacks_margin = self._tables.data

    def _sizes(self, calls: list[Call], shorter: list[Call]) -> Iterator[tuple[int, int]]:
        """Each word that is a multiple of the rows, as one row less shows, and its factor."""
        for call, other, place in zip(calls, shorter, self._program.addresses, strict=True):
            sizes = call.words()[: -len(call.operands) * len(_OPERAND_WORDS)]
            for i, (size, less) in enumerate(zip(sizes, other.words(), strict=False)):
                if size != less and size == (size - less) * self._rows:
                    yield place + 8 * i, size - less

    def _fields(self, arrays: StandIns, calls: list[Call]) -> Iterator[tuple[int, ...]]:
        """Each word that comes from a caller's array: its argument, axis, factor and offset."""
        every, shared = (each for group in arrays for each in group), len(arrays.shared)
        numbered = {
            id(a.base): (i, a)
            for i, a in enumerate(every)
            if a is not None and i not in self._numbers
        }
        for call, place in zip(calls, self._program.addresses, strict=True):
            end = place + 8 * len(call.words())
            for k, operand in enumerate(call.operands, -len(call.operands)):
                if id(operand.array.base) not in numbered:
                    continue
                i, a = numbered[id(operand.array.base)]
                offset = operand.address - a.ctypes.data
                fields = {"address": (-1, 1, offset)}
                if i >= shared:
                    i += shared
                elif byte_bounds(operand.array)[1] + MARGIN > a.ctypes.data + a.nbytes:
                    self._ends[i], i = min(self._ends[i], offset // a.itemsize), i + shared
                if any(a is each for each in arrays.by_row):  # These may have any strides.
                    fields["per_step"] = a.ndim - 2, self._rows, 0
                    fields["per_row"], fields["per_column"] = (a.ndim - 2, 1, 0), (a.ndim - 1, 1, 0)
                if self._stack and a.ndim > 2 and operand.per_step:
                    fields["per_member"] = 0, 1, 0
                for name, source in fields.items():
                    word = k * len(_OPERAND_WORDS) + _OPERAND_WORDS.index(name)
                    yield end + 8 * word, i, *source

    def run(self, shared: tuple[Any, ...], by_row: tuple[Array, ...]) -> list[Array] | None:
        """The results, or None if what had to be finite was not. Every line counts for one row."""
        dtype, count, results = self._dtype, by_row[0].shape[-2], list[Array]()
        for shape, size in self._sums:
            results.append(
                np.ndarray(shape, dtype, (np.zeros if self._adds else np.empty)(size, "B"))
            )
        for shape in self._source.rows:
            results.append(np.empty((*self._stack, count, *shape), dtype))
        self._is_not_finite[0] = 0

        self._bind(arguments := (*shared, *shared, *by_row, *results), count)
        is_ready = not self._lacks_margin[0]
        for i, a in enumerate(shared):
            if type(a) is float:
                self._numbers[i][0, 0] = a
            elif not a.flags.c_contiguous:
                is_ready = False
        shared = shared * 2 if is_ready else self._with_margins(shared)
        for a in by_row:
            if a is not None and a.dtype != dtype:
                self._convert_and_play(shared, by_row, results)
                break
        else:
            if is_ready and count <= self._rows:
                self._program(0, 1, count / self._rows, arguments)
            else:
                self._play((*shared, *by_row, *results), count)
        return None if self._is_not_finite[0] else results

    def _with_margins(self, shared: tuple[Any, ...]) -> tuple[Any, ...]:
        arrays, copies = [np.ascontiguousarray(a) for a in shared], []
        for a, start in zip(arrays, self._ends, strict=True):
            copies.append(allocate(a.shape, a.dtype))
            copies[-1].reshape(-1)[start:] = a.reshape(-1)[start:]
        return *arrays, *copies

    def _play(self, arguments: tuple[Any, ...], count: int) -> None:
        blocks, rest = divmod(count, self._rows)
        for first, steps, rows in (0, blocks, self._rows), (blocks, 1, rest):
            if steps and rows:
                self._bind(arguments, rows)
                self._program(first, steps, rows / self._rows, arguments)

    def _convert_and_play(self, shared: Any, by_row: Sequence[Array], results: list[Array]) -> None:
        """Rows of another type are converted a few blocks at a time, which changes no bit."""
        step, sums = _BLOCKS_PER_CONVERSION * self._rows, len(self._sums)
        for start in range(0, by_row[0].shape[-2], step):
            rows = slice(start, start + step)
            with np.errstate(over="ignore"):
                given = [
                    a if a is None else np.asarray(a[..., rows, :], self._dtype) for a in by_row
                ]
            outs = [a[:, rows] if self._stack else a[rows] for a in results[sums:]]
            self._play(
                (*shared, *given, *results[:sums], *outs), min(step, by_row[0].shape[-2] - start)
            )


def _addresses(calls: list[Call]) -> list[int]:
    return [call.kernel.address for call in calls]
