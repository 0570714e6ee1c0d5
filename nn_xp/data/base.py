"""What objectives, training and solvers ask of data, be it arrays or a stream."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from ..backend import Array, Device
from ..checks import unexpected


class Batch(NamedTuple):
    """Rows that are ready for a pass. They have an axis of members if each has its own rows."""

    x: Array  # In any type of number. `SparseRows` have the column of ones already.
    targets: Array
    weight: Array  # Over the mean weight: a column, a matrix, or None if all are 1.
    offset: Array  # What is added to the logits, or None.
    slopes: Array = None  # Targets for the Jacobian: (rows, outputs * inputs), or None.
    slope_weight: Array = None  # In the same shape, with the rows' weights in it.


class Totals(NamedTuple):
    """The size of a whole data set. A weight is a float, or a vector with one for each member."""

    rows: float  # What the summed cost is divided by.
    weight: Any  # What the penalty is divided by.
    mean_weight: Any  # What a row's weight is divided by.

    @classmethod
    def of(cls, count: int, weight: Any) -> Self:
        return cls(count, weight, weight / count)


class LazyRows(ABC):
    """Finite inputs that are computed when they are asked for, such as an encoded table."""

    device: Device
    precision: str
    shape: tuple[int, int]

    @abstractmethod
    def read(self, rows: Array | slice) -> Array:
        """These rows, as a dense matrix."""


class Data(ABC):
    """The checked rows that this process holds."""

    device: Device  # Where the rows are kept.
    precision: str | None  # The float type of x, unless it has none.
    count: int  # The rows, for each member.
    weight: Any  # The sum of their weights.
    whole: Totals  # Of the data that these rows are a part of, or else their own.
    members: int | None = None  # The size of the stack, if each member has its own rows.
    target_width: int  # The columns of a batch's targets.
    weight_width = 1  # The most columns of its weights.
    has_slopes = False
    is_in_memory = False  # Whether a batch may be kept, and not read again.

    @property
    @abstractmethod
    def largest_part(self) -> int:
        """The most rows that are at hand at once."""

    @abstractmethod
    def chunks(self, device: Device, limit: int) -> Iterator[Batch]:
        """All the rows, in order, at most `limit` at a time."""

    def as_given(self, limit: int) -> Iterator[list[Array]]:
        """The same rows as they are kept: `x`, `y`, and any weights and slopes."""
        raise NotImplementedError

    def __copy__(self) -> Self:
        part = object.__new__(type(self))
        vars(part).update(vars(self))
        return part

    def within(self, whole: Totals, precision: str | None) -> Self:
        """The same rows as a part of more: a process's shard, or a step."""
        part = copy.copy(self)
        part.whole, part.precision = whole, precision
        return part

    def subset(self, rows: Any) -> "Data":
        raise unexpected(
            "objective", "one over arrays, for a subset or a validation fraction", "a stream"
        )

    def member(self, index: int) -> "Data":
        """The rows of one member of a stack."""
        return self
