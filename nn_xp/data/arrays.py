"""Rows held in arrays. They are never copied whole: a block of batches is gathered at a time."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ..backend import HOST, Array, Backend, backend_of, is_array, to_numpy
from ..checks import as_array, require_finite, require_inputs, stated_precision, unexpected
from ..costs import Cost
from .base import Batch, BatchSize, Data, Step
from .shuffling import random_order
from .targets import checked_targets, checked_weights


class LazyRows(ABC):
    """Finite inputs that are computed when they are asked for, such as an encoded table."""

    home: Backend
    precision: str
    shape: tuple[int, int]

    @abstractmethod
    def read(self, rows: Array | slice) -> Array:
        """These rows, as a dense matrix."""


class ArrayData(Data):
    def __init__(
        self, x: Array, y: Array, sample_weight: Array, sizes: tuple[int, ...], cost: Cost
    ) -> None:
        if isinstance(x, LazyRows):
            self.x, self.home, self.precision = x, x.home, x.precision
            require_inputs(x, sizes[0])
        else:
            self.x = as_array("x", x, backend_of(y) if is_array(y) else HOST)
            self.home, self.precision = backend_of(self.x), stated_precision(x, self.x)
            require_inputs(self.x, sizes[0])
            require_finite("x", self.x)
        self.home = self.home.at(self.home.widest)
        self.count, self.outputs, self.cost = self.x.shape[0], sizes[-1], cost
        self.weights, self.weight = None, float(self.count)
        with self.home.active():
            self.y = checked_targets(y, self.home, self.count, self.outputs, cost)
            if sample_weight is not None:
                self.weights, self.weight = checked_weights(sample_weight, self.home, self.count)
        self.mean_weight = self.weight / self.count
        self.picks: Array = None  # The rows in use, if not all: (count,) or (members, count).

    def subset(self, rows: Any) -> "ArrayData":
        rows = to_numpy(as_array("rows", rows))
        if rows.dtype.kind not in "iu" or rows.ndim not in (1, 2) or not rows.size:
            expected = (
                "row numbers (np.flatnonzero of a mask) of shape (count,) or (members, count)"
            )
            raise unexpected("rows", expected, f"{rows.dtype} of shape {rows.shape}")
        if self.members:
            raise unexpected("objective", "one set of rows to pick from", "one for each member")
        for extreme in rows.min(), rows.max():
            if not 0 <= extreme < self.count:
                raise unexpected("rows", f"numbers from 0 to {self.count - 1}", extreme)
        if self.picks is not None:
            rows = to_numpy(self.picks)[rows]
        return self._picking(rows)

    def member(self, index: int) -> "ArrayData":
        return self if self.members is None else self._picking(to_numpy(self.picks)[index])

    def _picking(self, rows: Array) -> "ArrayData":
        part = copy.copy(self)
        part.picks, part.count = self.home.move(rows.astype(np.int64)), rows.shape[-1]
        part.members = len(rows) if rows.ndim == 2 else None
        part.weight = float(part.count)
        if self.weights is not None:
            sums = to_numpy(self.weights)[rows].sum(axis=-1, dtype=np.float64)
            part.weight = sums if part.members else float(sums)
        part.mean_weight = part.weight / part.count
        return part

    def chunks(self, backend: Backend, limit: int) -> Iterator[Batch]:
        gather = self._gatherer(backend, None)
        for start in range(0, self.count, limit):
            yield gather(start, min(start + limit, self.count))

    def steps(
        self, backend: Backend, limit: int, batch_size: BatchSize, rng: np.random.Generator | None
    ) -> Iterator[Step]:
        steps = self.step_count(batch_size)
        if batch_size is None or steps == 1:
            yield self.count, self.chunks(backend, limit)
            return
        gather = self._gatherer(backend, rng)
        entries = (self.members or 1) * (self.x.shape[1] + self.outputs) * math.ceil(batch_size)
        # Rows that have to be sent to a GPU go in the host's smaller blocks.
        per_block = max(1, min(self.home.block_size, backend.block_size) // entries)
        for first in range(0, steps, per_block):
            numbers = range(first, min(first + per_block, steps) + 1)
            edges = [min(int(number * batch_size), self.count) for number in numbers]
            if batch_size > limit:
                for start, stop in pairwise(edges):
                    cuts = [*range(start, stop, limit), stop]
                    yield stop - start, map(gather, cuts, cuts[1:])
                continue
            block = gather(edges[0], edges[-1]) if edges[-1] > edges[0] else None
            for start, stop in pairwise(edge - edges[0] for edge in edges):
                yield stop - start, (block.rows(start, stop),) if block and stop > start else ()

    def _gatherer(
        self, backend: Backend, rng: np.random.Generator | None
    ) -> Callable[[int, int], Batch]:
        """A function that gives the rows `start:stop` of one epoch's order."""
        home, picks = self.home, self.picks
        order = None if rng is None else random_order(self.count, rng)
        if order and not (home.on_host and home.in_place):
            uploaded = home.move(order(0, self.count))  # Once, not for every block.
            order = lambda start, stop: uploaded[start:stop]  # noqa: E731
        divisor = self.mean_weight
        if isinstance(divisor, np.ndarray):
            divisor = home.floats(divisor[:, None, None])

        def gather(start: int, stop: int) -> Batch:
            with home.active():
                rows = slice(start, stop) if order is None else order(start, stop)
                if picks is not None:
                    rows = picks[..., rows] if order is None else home.xp.take(picks, rows, axis=-1)
                x, y = self._read(self.x, rows), self._read(self.y, rows)
                weight: Array = None if self.weights is not None or divisor == 1 else 1 / divisor
                if self.weights is not None:
                    weight = home.floats(self._read(self.weights, rows))[..., None] / divisor
            if self.weights is not None:
                weight = backend.floats(weight)
            return Batch(backend.with_ones(x), self._targets(backend, y), weight)

        return gather

    def _read(self, array: Array, rows: Array | slice) -> Array:
        xp = self.home.xp
        if not isinstance(rows, slice) and rows.ndim == 2:
            flat = self._read(array, xp.reshape(rows, (-1,)))
            return xp.reshape(flat, (*rows.shape, *flat.shape[1:]))
        if isinstance(array, LazyRows):
            return array.read(rows)
        return array[rows, ...] if isinstance(rows, slice) else self.home.take(array, rows)

    def _targets(self, backend: Backend, y: Array) -> Array:
        if self.y.ndim == 1:
            return backend.one_hot(y, self.outputs)
        y = backend.floats(y)
        # The delta `a - y` is right only for rows that sum to 1, which rounded ones do not quite.
        return y / backend.row_sum(y) if self.cost.output == "softmax" else y
