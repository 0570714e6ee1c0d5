"""What every kind of column does: it reads its cells as numbers, as terms or as both."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np

from ...backend import Array
from .cells import Cells, is_missing, quoted
from .sources import Raw
from .terms import Terms

# A "value" is the whole cell. The others are parts of one, and a "wave" is not cut into bins.
NumberKind: TypeAlias = Literal["value", "trend", "part", "wave"]
TermKind: TypeAlias = Literal["levels", "words", "calendar"]
FEW_LEVELS = 24  # Up to this many are one-hot encoded alone.
COMMON = 5  # Text that fewer training rows have may identify a person, and is stored as a digest.
_MOSTLY, _ROWS_TO_JUDGE = 0.9, 10


class Reading(NamedTuple):
    numbers: Sequence[Array] = ()  # Vectors, with NaN for missing values.
    terms: Sequence[Terms] = ()
    doubt: str | None = None  # For a warning.


class Column(ABC):
    """A frozen dataclass, whose fields are its stored form."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def read(self, raw: Raw) -> Reading: ...

    @property
    def number_kinds(self) -> list[NumberKind]:
        """One for each vector of its `Reading`."""
        return ["value"]

    @property
    def term_kinds(self) -> list[tuple[TermKind, int]]:
        """The kind and the size of each `Terms` of its `Reading`."""
        return []

    def as_one_number(self) -> Self | None:
        """For a monotonic constraint: the same, read as one number that keeps its cells' order."""
        return self if self.number_kinds == ["value"] and not self.term_kinds else None

    def extended(self, raw: Raw) -> Self:
        """For a warm start: the same, with these cells' new terms after its own."""
        return self


def doubt_of_new(cells: Cells, is_new: Array) -> str | None:
    if len(cells.codes) < _ROWS_TO_JUDGE or not is_new.any():
        return None
    counts = cells.counts * np.array([not is_missing(text) for text in cells.distinct])
    if counts.sum() < _ROWS_TO_JUDGE or counts[is_new].sum() < _MOSTLY * counts.sum():
        return None
    example = cells.distinct[np.argmax(counts * is_new)]
    return f"nearly all of its values, such as {quoted(example)}, are new"
