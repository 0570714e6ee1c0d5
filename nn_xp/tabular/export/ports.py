"""The inputs of a predictor's ONNX model, and a table as their values."""

import math
from typing import NamedTuple

import numpy as np

from ...backend import Array, to_numpy
from ..numbers import dense
from ..parsing.categories import Category
from ..parsing.cells import exact_number, unusable
from ..parsing.columns import Column
from ..parsing.dates import Time
from ..parsing.durations import Duration
from ..parsing.schema import Schema, for_each
from ..parsing.sources import Raw, Source
from ..parsing.text import Text

MATRIX = "X"


class Input(NamedTuple):
    """That of one column."""

    name: str
    is_text: bool
    meaning: str


def inputs_of(schema: Schema) -> list[Input]:
    """One error names every column that can have none."""
    names = schema.names or [f"x{index}" for index in range(schema.width)]
    return for_each(
        range(schema.width), schema.names, lambda i: _input(names[i], schema.columns[i])
    )


def takes_a_matrix(schema: Schema, inputs: list[Input]) -> bool:
    """Whether the columns go in together, as the one input `MATRIX`."""
    return schema.names is None and not any(each.is_text for each in inputs)


def _input(name: str, column: Column) -> Input:
    if not name:
        raise unusable("a name, which an ONNX input needs", "none; rename it and fit again")
    if isinstance(column, Text):
        advice = "drop it, or name it in categorical_features, and fit again"
        raise unusable("a column that ONNX can express", f"free text; {advice}")
    if isinstance(column, Category):
        if column.is_numeric:
            return Input(name, False, "A code, or NaN")
        return Input(name, True, 'A category as text, or "" for a gap')
    if isinstance(column, Time):
        if not isinstance(column.zone, str) and len(column.zone) > 1:
            found = "several offsets from UTC; convert it to a named zone, and fit again"
            raise unusable("dates of a zone whose rules ONNX can be given", found)
        clock = "UTC" if column.zone else "on the local clock"
        return Input(name, False, f"Seconds since 1970-01-01 00:00 {clock}, or NaN")
    meaning = "Seconds" if isinstance(column, Duration) else f"A {column.describe()}"
    return Input(name, False, f"{meaning}, or NaN")


def feed(schema: Schema, source: Source) -> dict[str, Array]:
    inputs, order = inputs_of(schema), schema.order_in(source)
    if takes_a_matrix(schema, inputs) and source.matrix is not None and not schema.special:
        return {MATRIX: to_numpy(dense(source.matrix)).astype(np.float64)}
    vectors = for_each(
        range(schema.width),
        schema.names,
        lambda i: _values(schema.columns[i], source.column(order[i])),
    )
    if takes_a_matrix(schema, inputs):
        return {MATRIX: np.stack(vectors, axis=1)}
    return {each.name: vector for each, vector in zip(inputs, vectors, strict=True)}


def _values(column: Column, raw: Raw) -> Array:
    if isinstance(column, Time):
        return column.utc_seconds(raw)
    if not isinstance(column, Category):
        return column.read(raw).numbers[0].astype(np.float64)
    # Each cell gets its level's own spelling, which the graph is sure to know.
    places = map(column.place, raw.cells.distinct)
    texts = [
        text if place < 0 else column.levels[place]
        for text, place in zip(raw.cells.distinct, places, strict=True)
    ]
    if column.is_numeric:
        return np.array(list(map(_code, texts)))[raw.cells.codes]
    return np.array([text or "" for text in texts], object)[raw.cells.codes]


def _code(text: str | None) -> float:
    """Text that is no number is a new value, as infinity is."""
    if text is None:
        return math.nan
    return math.inf if (value := exact_number(text)) is None else float(value)
