"""How an ONNX graph reads its inputs as a `Table`. Importing this module imports ndonnx."""

import unicodedata
from typing import Any, NamedTuple

import numpy as np

from ...backend import Array
from ...backend.onnx import TRACER, Port, argument, looked_up
from ..parsing.categories import Category
from ..parsing.cells import MISSING_WORDS, TRUTHS, exact_number
from ..parsing.dates import Time
from ..parsing.schema import Schema, Table
from .ports import MATRIX, inputs_of, takes_a_matrix

xp = TRACER.xp
_CASES = str.lower, str.upper, str.title, str.capitalize


class _Levels(NamedTuple):
    """What `Inputs` asks of `Terms`, where a row has one level, or -1 for none."""

    places: Array

    def take(self, rows: slice) -> "_Levels":
        return self

    def one_hot(self, count: int) -> Array:
        return self.places[:, None] == np.arange(count)

    def times(self, table: Array) -> Array:
        return xp.take(TRACER.move(np.pad(table, [(1, 0), (0, 0)])), self.places + 1, axis=0)


def traced_table(schema: Schema) -> tuple[dict[str, Port], Table]:
    """The graph's inputs, and the table that they are read as."""
    columns, inputs = schema.columns, inputs_of(schema)
    if takes_a_matrix(schema, inputs):
        matrix = argument("float64", schema.width)
        ports = {
            MATRIX: Port(matrix, (None, schema.width), "The columns of fit, with NaN for a gap")
        }
        if not schema.special:
            return ports, Table(matrix, [], TRACER)
        vectors = [matrix[:, index] for index in range(schema.width)]
    else:
        vectors = [argument("utf8" if each.is_text else "float64") for each in inputs]
        pairs = zip(inputs, vectors, strict=True)
        ports = {each.name: Port(vector, (None,), each.meaning) for each, vector in pairs}

    numbers: list[Array] = []
    terms: list[Any] = []
    for column, vector in zip(columns, vectors, strict=True):
        if isinstance(column, Category):
            terms += [_Levels(_places(column, vector))] if column.levels else []
        elif isinstance(column, Time):
            parts, slots = column.calendar(xp, column.wall_seconds(xp, vector))
            numbers, terms = numbers + parts, terms + list(map(_Levels, slots))
        else:
            numbers.append(vector)
    matrix = xp.stack(numbers or [TRACER.floats(terms[0].places)], axis=1)
    return ports, Table(matrix if numbers else matrix[:, :0], terms, TRACER)


def _places(column: Category, cells: Array) -> Array:
    """A graph looks cells up, so it is given the spellings of fit, and the usual others."""
    known = [text for text in (*column.levels, *column.spellings) if text]
    values = {text: value for text in known if (value := exact_number(text)) is not None}
    if column.is_numeric:
        casts = np.float32, np.float64  # The exact one comes last, and wins.
        table = {float(cast(v)): column.place(text) for cast in casts for text, v in values.items()}
        return xp.where(xp.isnan(cells), column.missing_level, looked_up(cells, table))
    words = [*known, *sorted(MISSING_WORDS), "NaN", "NaT", *TRUTHS]
    words += [unicodedata.normalize(form, text) for text in known for form in ("NFC", "NFD")]
    others = [case(text) for text in words for case in _CASES]
    numerals = [text for v in values.values() for text in (f"{float(v):.17g}", repr(float(v)))]
    places = {text: column.place(text or None) for text in ("", *words, *others, *numerals)}
    return looked_up(cells, {text: place for text, place in places.items() if place >= 0})
