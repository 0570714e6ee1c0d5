"""All the columns of a table, which together read it as numbers and terms."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...backend import HOST, Array, Device, device_of, is_array, to_numpy
from ...checks import unexpected, warn
from ...tags import stored
from .categories import EMPTY, Category
from .cells import Unusable, unusable
from .columns import Column, Reading
from .dates import LEAST_INTEGER_DATE, Time
from .inference import infer_column
from .numbers import Number
from .sources import Raw, Source, is_sparse
from .terms import Terms
from .text import Text

T = TypeVar("T")
_TILE_ROWS = 2048


class Table(NamedTuple):
    numbers: Any  # With NaN if missing: a matrix of NumPy, CuPy, or SciPy in CSR form.
    terms: list[Terms]
    origin: Device  # The place and float type that results go back to.

    @property
    def length(self) -> int:
        return int(self.numbers.shape[0] or 0)  # That of an ONNX graph is not known.

    @property
    def device(self) -> Device:
        return device_of(self.numbers) if is_array(self.numbers) else HOST


class Layout(NamedTuple):
    """Where a `Table`'s numbers and terms come from."""

    number_column: Array
    is_whole: Array  # The number is its column, and not a part of a date.
    is_trend: Array
    is_binned: Array
    term_column: list[int]
    term_kinds: list[str]  # "levels", "words" or "calendar".
    term_sizes: list[int]


@stored("Schema")
@dataclass(frozen=True, eq=False)
class Schema:
    """How each column is read. `special` has those that are not plain numbers, by their index."""

    width: int
    names: list[str] | None
    special_index: list[int]
    special: list[Column]
    # Names that are not all strings, as text. With [], a column's place is its name.
    labels: list[str] | None = None

    def __post_init__(self) -> None:
        if self.labels and len(self.labels) != self.width:
            raise unexpected("labels", f"{self.width} of them", len(self.labels))

    @classmethod
    def inferred(
        cls,
        source: Source,
        rows: Array,
        declared: Collection[int],
        is_stream: bool = False,
        constrained: Collection[int] = (),
    ) -> "Schema":
        """`rows` are those to learn from, and `declared` the columns of codes."""
        width, is_all, names = source.shape[1], len(rows) == source.shape[0], _names(source)
        is_named = names and names == source.names
        blank = cls(width, names, [], []) if is_named else cls(width, None, [], [], names)

        def kind(index: int) -> Column:
            raw = source.column(index)
            column = infer_column(raw if is_all else raw.take(rows), index in declared)
            if column is EMPTY:
                return Number() if is_stream else column  # It may fill up later.
            if index not in constrained:
                return column
            # As dates, numbers that are none would be missing, and so out of order.
            ordered = Number() if raw.is_numeric and isinstance(column, Time) else column
            if number := ordered.as_one_number():
                return number
            expected = "numbers, dates or an ordered category, for monotonic_cst"
            raise unusable(expected, f"a column read as {column.describe()}")

        indices = range(width) if source.matrix is None else sorted(declared)
        if isinstance(source.matrix, np.ndarray):  # Large numbers may be dates, as 201201 is.
            large = np.flatnonzero(np.fmax.reduce(source.matrix) > LEAST_INTEGER_DATE)
            indices = sorted({*indices, *large.tolist()})
        kinds = dict(zip(indices, blank.each(indices, kind), strict=True))
        special = {index: each for index, each in kinds.items() if each != Number()}
        unused = {i: each for i, each in special.items() if not each.number_kinds + each.term_kinds}
        if is_array(source.matrix) and not is_stream:  # It stays whole, and on its device.
            suspects = np.flatnonzero(np.isnan(to_numpy(source.matrix[:1, :]))).tolist()
            unused |= {i: EMPTY for i in suspects if source.column(i).is_empty}
        if unused:
            reasons = (f"column {blank.name(i)} ({each.describe()})" for i, each in unused.items())
            warn(f"X: the model gets no input from {', '.join(reasons)}")
        return replace(blank, special_index=list(special), special=list(special.values()))

    @cached_property
    def columns(self) -> list[Column]:
        columns: list[Column] = [Number()] * self.width
        for index, column in zip(self.special_index, self.special, strict=True):
            columns[index] = column
        return columns

    @cached_property
    def layout(self) -> Layout:
        special = dict(zip(self.special_index, self.special, strict=True))
        widths = np.ones(self.width, np.int64)
        widths[self.special_index] = [len(each.number_kinds) for each in self.special]
        source, starts = np.repeat(np.arange(self.width), widths), np.cumsum(widths) - widths
        kinds = np.full(len(source), "value")
        for index, column in special.items():
            kinds[starts[index] : starts[index] + widths[index]] = column.number_kinds
        terms = [(i, *each) for i, column in special.items() for each in column.term_kinds]
        of_terms = map(list, zip(*terms, strict=True)) if terms else ([], [], [])
        return Layout(source, kinds == "value", kinds == "trend", kinds != "wave", *of_terms)

    @cached_property
    def missing_terms(self) -> list[int]:
        """For each of a table's `Terms`, the one that stands for a missing value, or -1."""
        columns = (self.columns[index] for index in self.layout.term_column)
        return [each.place(None) if isinstance(each, Category) else -1 for each in columns]

    def extended(self, source: Source, rows: Array) -> "Schema":
        """For a warm start: the same, with the new levels of `rows` after each column's own."""
        order = self.order_in(source)

        def longer(index: int) -> Column:
            old = self.columns[index]
            return old.extended(source.column(order[index]).take(rows)) if old.term_kinds else old

        special = self.each(self.special_index, longer)
        return self if special == self.special else replace(self, special=special)

    def name(self, index: int) -> str:
        labels = self.labels or range(self.width)
        return repr(self.names[index]) if self.names else str(labels[index])

    @property
    def feature_names(self) -> list[str]:
        """For display. Columns with no names are x0, x1 and so on, as in scikit-learn."""
        return list(self.names or self.labels or (f"x{index}" for index in range(self.width)))

    def read(self, source: Source) -> Table:
        """A table's columns are found by name where both it and the training table have names."""
        order = self.order_in(source)
        is_by_column = source.matrix is None or any(isinstance(c, Time) for c in self.special)
        if is_by_column:
            others: Iterable[int] = range(self.width)
        elif all(isinstance(column, Number) for column in self.special):
            return Table(source.matrix, [], source.origin)
        else:
            others = [i for i in self.special_index if not isinstance(self.columns[i], Number)]
        found = self.each(others, lambda i: _read(self.columns[i], source.column(order[i])))
        for index, reading in zip(others, found, strict=True):
            if reading.doubt:
                warn(f"X, column {self.name(index)}: {reading.doubt}")
        terms = [each for reading in found for each in reading.terms]
        if not is_by_column:  # Its other columns were codes, or empty.
            matrix = source.matrix if is_sparse(source.matrix) else to_numpy(source.matrix)
            return Table(matrix[:, self.layout.number_column], terms, source.origin)
        vectors = [each for reading in found for each in reading.numbers]
        return Table(_side_by_side(vectors, source.shape[0]), terms, source.origin)

    def order_in(self, source: Source) -> Sequence[int]:
        if self.names and source.names == self.names:
            return range(self.width)
        own, given = self.names or self.labels, _names(source)
        if own == [] and len(given) == self.width:
            own = list(map(str, range(self.width)))
        places = {name: place for place, name in enumerate(given or map(str, source.names or ()))}
        if own and all(name in places for name in own):
            return [places[name] for name in own]
        if own and given and (self.names or self.labels):
            missing = [name for name in own if name not in places]
            raise unexpected("X", "the columns that it had in fit", f"none named {missing}")
        if source.shape[1] != self.width:
            raise unexpected("X", f"{self.width} columns, as in fit", source.shape[1])
        return range(self.width)

    def each(self, indices: Iterable[int], work: Callable[[int], T]) -> list[T]:
        """One error names every column that cannot be used."""
        results, faults = [], []
        for index in indices:
            try:
                results.append(work(index))
            except Unusable as fault:
                faults.append(f"X, column {self.name(index)}: {fault}")
        if faults:
            raise Unusable("\n".join(faults))
        return results


def _side_by_side(vectors: list[Array], rows: int) -> Array:
    """A matrix of doubles. It is transposed in tiles, which stay in the cache."""
    matrix = np.empty((rows, len(vectors)))
    for start in range(0, rows if vectors else 0, _TILE_ROWS):
        tile = slice(start, start + _TILE_ROWS)
        matrix[tile] = np.array([each[tile] for each in vectors], np.float64).T
    return matrix


def _read(column: Column, raw: Raw) -> Reading:
    has_lists = not raw.is_numeric and isinstance(raw.values[0], (list, tuple))
    if has_lists and column.number_kinds + column.term_kinds and not isinstance(column, Text):
        raise unusable("single values", "a list")
    return column.read(raw)


def _names(source: Source) -> list[str]:
    """As text. The names 0, 1, 2 and so on are as good as none, as in an array."""
    names = source.names or []
    is_default = all(isinstance(name, Integral) and name == i for i, name in enumerate(names))
    texts = list(map(str, names))
    return [] if is_default or len(set(texts)) < len(texts) else texts
