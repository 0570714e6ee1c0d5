"""Rows that arrive as batches, of which one is held at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from ..backend import Backend
from ..checks import unexpected
from ..costs import Cost
from .arrays import ArrayData
from .base import Batch, BatchSize, Data, Step

Batches: TypeAlias = Iterable[Any] | Callable[[], Iterable[Any]]
_REPEATABLE = "a list, another re-iterable, or a function that returns a new iterator on each call"


class StreamData(Data):
    def __init__(self, batches: Batches, sizes: tuple[int, ...], cost: Cost) -> None:
        if isinstance(batches, Iterator):
            raise unexpected("batches", _REPEATABLE, "an iterator that can be read only once")
        if not (
            callable(batches) or hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
        ):
            raise unexpected("batches", _REPEATABLE, type(batches).__name__)
        self._batches, self._sizes, self._cost = batches, sizes, cost
        # The penalty is divided by the weight of all the rows, so they are counted before any step.
        self.batch_count, self.count, self.weight, self.precision = 0, 0, 0.0, None
        for part in self._read():
            self.batch_count += 1
            self.count += part.count
            self.weight += part.weight
            self.home = part.home
            self.precision = max(self.precision or "", part.precision or "") or None
        if not self.count:
            raise unexpected("batches", "at least one batch", "none")
        self.mean_weight = self.weight / self.count

    def _read(self) -> Iterator[ArrayData]:
        source = self._batches() if callable(self._batches) else self._batches
        for position, batch in enumerate(source):
            name = f"batch {position}"
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                size = f" of length {len(batch)}" if isinstance(batch, tuple | list) else ""
                found = f"{type(batch).__name__}{size}"
                raise unexpected(name, "(x, y) or (x, y, sample_weight)", found)
            x, y, weights = (*batch, None)[:3]
            if all(tuple(getattr(array, "shape", ()))[:1] == (0,) for array in (x, y)):
                continue  # A chunk that a filter has emptied.
            try:
                part = ArrayData(x, y, weights, self._sizes, self._cost)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            if self.count and part.home.place != self.home.place:
                raise unexpected(name, f"arrays of {self.home.place}, as before", part.home.place)
            yield part

    def _parts(self) -> Iterator[ArrayData]:
        """One more reading, which must be as long as the first."""
        batches = rows = 0
        for part in self._read():
            batches, rows = batches + 1, rows + part.count
            if batches > self.batch_count:
                break
            yield part.relative_to(self.mean_weight)
        if (batches, rows) != (self.batch_count, self.count):
            raise unexpected(
                "batches",
                f"{self.count} rows in {self.batch_count} batches at every reading",
                f"{rows} rows in {batches} batches; pass {_REPEATABLE}",
            )

    def chunks(self, backend: Backend, limit: int) -> Iterator[Batch]:
        for part in self._parts():
            yield from part.chunks(backend, limit)

    def step_count(self, batch_size: BatchSize) -> int:
        if batch_size is not None:
            raise unexpected("batch_size", "None, since a stream has its own batches", batch_size)
        return self.batch_count

    def steps(
        self, backend: Backend, limit: int, batch_size: BatchSize, rng: np.random.Generator | None
    ) -> Iterator[Step]:
        for part in self._parts():
            yield part.count, part.chunks(backend, limit)
