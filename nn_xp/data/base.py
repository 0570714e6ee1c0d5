"""What objectives, loops and solvers ask of data, be it arrays, a stream or a shard."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from ..backend import Array, Backend, is_array
from ..checks import unexpected

T = TypeVar("T")
BatchSize: TypeAlias = int | Fraction | None


class Batch(NamedTuple):
    """Rows that are ready for a pass. They have an axis of members if each has its own rows."""

    inputs: Array  # [1, x]
    targets: Array
    weight: Array  # Over the data's mean weight: a column, a float, or None for 1.

    def rows(self, start: int, stop: int) -> "Batch":
        part, weight = (..., slice(start, stop), slice(None)), self.weight
        if weight is not None and type(weight) is not float:
            weight = weight[part]
        return Batch(self.inputs[part], self.targets[part], weight)


# One step's rows: the number to divide their summed cost by, and the rows in chunks.
Step: TypeAlias = tuple[float, Iterable[Batch]]


class Data(ABC):
    """Checked rows. `limit` is always the most rows that one `Batch` may hold."""

    home: Backend  # Where the rows are kept.
    precision: str | None  # The float type of x, unless it has none.
    count: int  # The rows, for each member.
    weight: Any  # The sum of their weights: a float, or a NumPy vector with one for each member.
    mean_weight: Any  # What a batch's weights are divided by.
    members: int | None = None  # The size of the stack, if each member has its own rows.

    @abstractmethod
    def chunks(self, backend: Backend, limit: int) -> Iterator[Batch]:
        """All the rows, in order."""

    def step_count(self, batch_size: BatchSize) -> int:
        return 1 if batch_size is None else math.ceil(Fraction(self.count) / batch_size)

    def steps(
        self, backend: Backend, limit: int, batch_size: BatchSize, rng: np.random.Generator | None
    ) -> Iterator[Step]:
        """One epoch, shuffled by `rng` if there is one."""
        yield self.count, self.chunks(backend, limit)

    def subset(self, rows: Any) -> "Data":
        raise unexpected(
            "objective", "one over arrays, for a subset or a validation fraction", "a stream"
        )

    def member(self, index: int) -> "Data":
        """The rows of one member of a stack."""
        return self

    def relative_to(self, mean_weight: float) -> Self:
        """The same rows as a part of data that has this mean weight."""
        part = copy.copy(self)
        part.mean_weight = mean_weight
        return part

    # The rest does nothing in one process. Data that is spread over several overrides it.

    rank = 0

    @property
    def local_count(self) -> int:
        """The rows that this process holds."""
        return self.count

    def total(self, backend: Backend, *sums: Array) -> tuple[Array, ...]:
        """These sums over the local rows, as sums over all rows."""
        return sums

    def anywhere(self, flag: bool) -> bool:
        """Whether `flag` holds in any process."""
        return flag

    def agree(self, start: T, settings: dict[str, object]) -> T:
        """The first process's `start`, once it is sure that all have the same settings."""
        return start

    def spread(self, local: "Data") -> "Data":
        """Other rows, such as a validation set, shared out in the same way as these."""
        return local

    def guarded(self, params: Array = None) -> AbstractContextManager[None]:
        """The context for work that the other processes wait for, at the same `params`."""
        return nullcontext()


class StepData(Data):
    """One step's rows, as data of their own for a user's gradient function."""

    def __init__(self, whole: Data, step: Step) -> None:
        self.whole, self.batches = whole, list(step[1])
        self.home, self.precision, self.members = whole.home, whole.precision, whole.members
        self.count, self.weight = step[0], whole.weight  # type: ignore[assignment]

    def chunks(self, backend: Backend, limit: int) -> Iterator[Batch]:
        for batch in self.batches:
            rows = batch.inputs.shape[-2]
            for start in range(0, rows, limit):
                part = batch.rows(start, min(start + limit, rows))
                yield Batch(*(backend.floats(a) if is_array(a) else a for a in part))

    def member(self, index: int) -> Data:
        if self.members is None:
            return self
        own = (Batch(*(a[index, ...] if is_array(a) else a for a in b)) for b in self.batches)
        return StepData(self.whole.member(index), (self.count, own))

    def total(self, backend: Backend, *sums: Array) -> tuple[Array, ...]:
        return self.whole.total(backend, *sums)
