"""The inputs of a predictor's ONNX model, and a table as their values."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...backend import Array, to_numpy
from ..parsing.categories import Category
from ..parsing.cells import exact_number, is_digest, unusable
from ..parsing.columns import Column
from ..parsing.dates import Time
from ..parsing.durations import Duration
from ..parsing.patterns import Pattern
from ..parsing.schema import Schema
from ..parsing.sources import Raw, Source
from ..parsing.text import Text
from ..sampling import dense

MATRIX = "X"


class Input(NamedTuple):
    name: str
    meaning: str
    column: Column  # What reads it in the graph.
    values: Callable[[Raw], Array]
    dtype: str = "float64"
    widths: tuple[int, ...] = ()


def inputs_of(schema: Schema) -> list[list[Input]]:
    """Those of each column. One error names every column that can have none."""
    names = schema.names or [f"x{index}" for index in range(schema.width)]
    return schema.each(range(schema.width), lambda i: _inputs(names[i], schema.columns[i], names))


def takes_a_matrix(schema: Schema, inputs: list[list[Input]]) -> bool:
    """Whether the columns go in together, as the one input `MATRIX`."""
    if any(isinstance(column, Time) and column.years for column in schema.special):
        return False  # The matrix of fit may hold 201201, where the graph takes seconds.
    return not schema.names and all(own.dtype == "float64" and not own.widths for own, *_ in inputs)


def _inputs(name: str, column: Column, names: list[str]) -> list[Input]:
    if not name or (isinstance(column, Pattern) and f"{name} pattern" in names):
        raise unusable("a name, which an ONNX input needs", "none free; rename it and fit again")
    if isinstance(column, Text):
        advice = "drop it, or name it in categorical_features, and fit again"
        found = "a set of tags" if column.separator else "free text"
        raise unusable("a column that ONNX can express", f"{found}; {advice}")
    if isinstance(column, Category):
        return [_levels(name, column, lambda raw: raw)]
    if isinstance(column, Pattern):
        split, meaning = column.split, "The numbers in the text as `onnx_inputs` gives them, or NaN"
        own = Input(name, meaning, column, lambda raw: np.transpose(split(raw)[0]))
        patterns = _levels(f"{name} pattern", column.patterns, lambda raw: split(raw)[1])
        return [own._replace(widths=(column.count,))] + [patterns] * bool(column.patterns.levels)
    if isinstance(column, Time):
        if not isinstance(column.zone, str) and len(column.zone) > 1:
            found = "several offsets from UTC; convert it to a named zone, and fit again"
            raise unusable("dates of a zone whose rules ONNX can be given", found)
        meaning = f"Seconds since 1970-01-01 00:00 {'UTC' if column.zone else 'on the local clock'}"
        return [Input(name, f"{meaning}, or NaN", column, column.utc_seconds)]
    meaning = "Seconds" if isinstance(column, Duration) else f"A {column.describe()}"

    def numbers(raw: Raw) -> Array:
        return column.read(raw).numbers[0].astype(float)

    return [Input(name, f"{meaning}, or NaN", column, numbers)]


def _levels(name: str, column: Category, part: Callable[[Raw], Raw]) -> Input:
    def values(raw: Raw) -> Array:
        """Each cell as its stored level, which the graph is sure to know."""
        cells = (own := part(raw)).cells
        pairs = zip(cells.distinct, column.places_in(own).tolist(), strict=True)
        texts = [text if place < 0 else column.levels[place] for text, place in pairs]
        if column.is_numeric:
            return np.array(list(map(code_of, texts)))[cells.codes]
        return np.array([text or "" for text in texts], object)[cells.codes]

    meaning = "A code, or NaN" if column.is_numeric else 'A category as text, or "" if missing'
    if any(text and is_digest(text) for text in column.levels):
        form = "as a number" if column.is_numeric else 'after a "#"'
        case = "" if column.keeps_case else ", case-folded"
        meaning += (
            f". Give a rare level as its digest, {form}: the first 13 hex digits of the SHA-256 "
            f"of its text in NFKC, with single spaces{case}. Any level may be given so"
        )
    return Input(name, meaning, column, values, "float64" if column.is_numeric else "utf8")


def code_of(text: str | None) -> float:
    """A level as a double. Text that is no number is a new value, as infinity is."""
    if text is None or is_digest(text):
        return float(int(text[1:], 16)) if text else math.nan
    return math.inf if (value := exact_number(text)) is None else float(value)


def feed(schema: Schema, source: Source) -> dict[str, Array]:
    inputs, order = inputs_of(schema), schema.order_in(source)
    if takes_a_matrix(schema, inputs) and source.matrix is not None and not schema.special:
        return {MATRIX: to_numpy(dense(source.matrix)).astype(np.float64)}

    def values(index: int) -> dict[str, Array]:
        return {each.name: each.values(source.column(order[index])) for each in inputs[index]}

    found = dict(pair for own in schema.each(range(schema.width), values) for pair in own.items())
    is_matrix = takes_a_matrix(schema, inputs)
    return {MATRIX: np.stack(list(found.values()), axis=1)} if is_matrix else found
