"""The fixed tables that a step reads by its counter, and the one that it adds its costs to.

They are filled for a block of steps at a time. Where arrays cannot be written to, each filling
makes new ones.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..backend import Array, Device, Engine, Shape, SparseRows, Workspace, add, is_array, to_numpy
from ..data import ArrayData, Batch, Data, LazyRows
from ..objective import Objective
from .batches import Span

# Steps whose costs are added up in the run's own float type, before rounding would show.
_STEPS_PER_CARRY = 1024
# Rows that are sent to a GPU go in blocks of this size, as the host has to gather them first.
_SENT_ENTRIES = 2**22
# A step that may be used again copies inputs up to this size. More take long enough to record anew.
_COPIED_BYTES = 2**22


def _table(engine: Engine, shape: Shape, narrow: bool = False, dtype: str | None = None) -> Array:
    """A buffer that no product reads. Without padding, a GPU needs no kernel to fill it."""
    if engine.device.on_host or not engine.device.in_place:
        return engine.buffer(shape, narrow, dtype)
    return engine.buffer((math.prod(shape),), dtype=dtype).reshape(shape)


class Feed:
    """Batches of up to `rows` rows, for `depth` steps at a time.

    If `is_reusable`, it holds no address of `data`, and can `restart` on any of the same layout.
    """

    def __init__(
        self,
        engine: Engine,
        data: Data,
        ends: tuple[int, int],
        rows: int,
        steps: int,
        is_reusable: bool = False,
    ) -> None:
        device, own = engine.device, (data.members,) if data.members else ()
        # Where it can, a step gathers its own inputs, which then pass through no table.
        self._x = _gathered(data, device)
        if is_reusable and self._x is not None:
            self._x = engine.copy(self._x)
        width = data.target_width + data.weight_width + (1 if self._x is not None else ends[0])
        slopes = data.has_slopes * math.prod(ends)
        entries = math.prod(own) * rows * (width + 2 * slopes)
        is_sent = data.device.on_host and not device.on_host
        room = (_SENT_ENTRIES if is_sent else device.block_size) // entries
        self.depth = max(1, min(room, engine.block_steps, steps))
        shape = (self.depth, *own, rows)
        if self._x is None:
            self._padded, self._inputs = engine.padded_buffer((*shape, ends[0]))
        else:
            self._numbers = engine.buffer((*shape, 1), dtype="int64")
            if not isinstance(self._x, SparseRows):
                self._padded, self._inputs = engine.padded_buffer((*own, rows, ends[0]))
        self._targets = _table(engine, (*shape, data.target_width), narrow=True)
        self._weights = _table(engine, (*shape, data.weight_width), narrow=True)
        self._offsets = None
        if isinstance(data, ArrayData) and data.offsets is not None:
            self._offsets = _table(engine, (*shape, ends[1]), narrow=True)
        self._slopes = [engine.buffer((*shape, slopes)) for _ in range(2 * data.has_slopes)]
        self._held: object = None

    def restart(self, data: Data) -> None:
        if self._x is not None:
            assert isinstance(data, ArrayData)
            self._x[...] = data.x

    def release(self) -> None:
        """Let go of the data."""
        self._held = None

    def load(self, span: Span) -> None:
        """Fill the tables with a span's batches, for counters from 0."""
        reader, device = span.reader, span.reader.device
        wanted = None if reader.is_shuffled else (reader.data, *span[1:])
        if wanted and wanted == self._held:  # Such as a small validation set.
            return
        self._held, rows = wanted, reader.rows(span.start, span.start + span.steps * span.rows)
        if self._x is not None:
            _fill(span, self._numbers, reader.numbers(rows)[..., None])
        elif device.in_place:
            _fill(span, self._inputs, device.move(reader.x(rows)))
        else:
            self._padded = _fill(span, None, device.with_ones(reader.x(rows)))
        self._targets = _fill(span, self._targets, reader.targets(rows))
        if (weights := reader.weights(rows)) is not None:
            self._weights = _fill(span, self._weights, weights)
        if self._slopes:
            self._slopes = list(
                map(partial(_fill, span), self._slopes, reader.slopes(rows, weights))
            )
        if self._offsets is not None:
            _fill(span, self._offsets, reader.offsets(rows))

    def batch(self, work: Workspace, counter: Any, is_weighted: bool) -> Batch:
        """The current step's `work.rows` rows, with `x` as `[1, x]`."""
        engine, used = work.engine, (..., slice(work.rows), slice(None))
        if self._x is None:
            inputs = engine.entry(self._padded, counter)[used]
        else:
            numbers = engine.entry(self._numbers, counter)[..., : work.rows, 0]
            if isinstance(self._x, SparseRows):
                inputs = self._x.picking(numbers)
            else:
                engine.gather(self._x, numbers, self._inputs[used])
                inputs = self._padded[used]
        weight = engine.entry(self._weights, counter)[used] if is_weighted else None
        offset = None if self._offsets is None else engine.entry(self._offsets, counter)[used]
        y, *slopes = (engine.entry(each, counter)[used] for each in (self._targets, *self._slopes))
        return Batch(inputs, y, weight, offset, *slopes)


def _gathered(data: Data, device: Device) -> Any:
    """The inputs if their rows can be copied as they are, or else None."""
    if not isinstance(data, ArrayData):
        return None
    x = data.x
    if isinstance(x, SparseRows):
        return x
    if isinstance(x, LazyRows) or not device.in_place or data.device.place != device.place:
        return None
    return x if x.dtype == device.dtype and x.flags.c_contiguous else None


def layout_of(data: Data, device: Device) -> Hashable:
    """What a reusable `Feed` depends on, or None if the inputs are too large to copy."""
    x = _gathered(data, device)
    if x is not None and not (is_array(x) and x.nbytes <= _COPIED_BYTES):
        return None
    has_offsets = isinstance(data, ArrayData) and data.offsets is not None
    widths = data.target_width, data.weight_width, data.has_slopes, has_offsets
    return None if x is None else x.shape, data.members, widths


def _fill(span: Span, table: Array, values: Array) -> Array:
    """Cut `values`, of shape `(*members, steps * rows, width)`, into a table's first entries."""
    device = span.reader.device
    if span.steps > 1 or type(table) is not np.ndarray:
        *members, _, width = values.shape
        values = device.xp.reshape(values, (*members, span.steps, span.rows, width))
        values = device.xp.permute_dims(values, (1, 0, 2, 3)) if members else values
    if not device.in_place:
        return values
    device.assign(table[: span.steps, ..., : span.rows, :], values)
    return table


class Series:
    """A table of what is computed on the host for each step, such as its rate."""

    def __init__(self, engine: Engine, shape: tuple[int, ...], dtype: str | None = None) -> None:
        self.table, self._in_place = _table(engine, shape, dtype=dtype), engine.device.in_place

    def start(self, device: Device, windows: Iterator[Array]) -> None:
        """Take the entries from these NumPy arrays, none shorter than the table but the last."""
        self._device, self._windows = device, map(device.send, windows)
        self._ready: Array = None

    def ready(self) -> Array:
        """The entries that come next, which it computes if it has none."""
        self._ready = next(self._windows) if self._ready is None else self._ready
        return self._ready

    def load(self, steps: int) -> None:
        """Put the next steps' entries in the table, for counters from 0."""
        ready = self.ready()
        if ready.shape[0] < steps:
            ready = self._device.xp.concat([ready, next(self._windows)])
        self._ready = ready[steps:, ...] if ready.shape[0] > steps else None
        if self._in_place:
            self._device.assign(self.table[:steps], ready[:steps])
        else:
            self.table = ready


def add_to(work: Workspace, total: Array, part: Array) -> Array:
    return work.fuse(add)(total, part)[0]


class LossAccumulator:
    """The sum of many steps' costs. A step only adds entry to entry, which needs no reduction."""

    def __init__(self, work: Workspace, objective: Objective) -> None:
        device, (inputs, outputs) = work.device, objective.net.ends
        width = max(objective.loss.terms(outputs), objective.data.has_slopes * inputs)
        self._wide, self._pending = device.at(device.widest), 0
        self._device, self._stack = device, work.stack
        self._terms = _table(work.engine, (*work.stack, work.rows, width), narrow=True)
        self._total: Array = None
        if self._terms is not None:
            self._terms[...] = 0

    def add(self, work: Workspace, costs: Array) -> None:
        """The part of it that is in a step."""
        if self._terms is None:
            self.add_sum(self._device.matrix_sum(costs))
        else:
            add_to(work, self._terms[..., : work.rows, : costs.shape[-1]], costs)

    def add_sum(self, total: Array) -> None:
        if self._total is None:
            self._total = self._wide.zeros(self._stack)
        self._total += total

    def note(self, steps: int) -> None:
        """Say that this many steps have run."""
        self._pending += steps
        if self._pending >= _STEPS_PER_CARRY and self._terms is not None:
            self.add_sum(self._device.matrix_sum(self._terms))
            self._terms[...], self._pending = 0, 0

    def take(self, dots: Sequence[Any] = (), peaks: Sequence[Array] = ()) -> list[Array]:
        """The sum for each member, fetched with these others. It then starts again from 0."""
        found = self._device.fetch([] if self._terms is None else [self._terms], dots, peaks)
        total = np.zeros(self._stack) if self._total is None else to_numpy(self._total)
        if self._terms is not None:
            total, self._terms[...] = total + found.pop(0), 0
        self._total, self._pending = None, 0
        return [total, *found]
