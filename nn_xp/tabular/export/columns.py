"""How an ONNX graph reads its inputs as a `Table`. Importing this module imports ndonnx."""

import unicodedata
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ...backend import Array
from ...backend.onnx import TRACER, Port, argument, looked_up
from ..parsing.categories import Category, Ordinal
from ..parsing.cells import MISSING_WORDS, TRUTHS, exact_number, is_digest
from ..parsing.dates import Time
from ..parsing.schema import Schema, Table
from .ports import MATRIX, Input, code_of, inputs_of, takes_a_matrix

xp = TRACER.xp
_CASES = str.lower, str.upper, str.title, str.capitalize


class TracedLevels(NamedTuple):
    """What `Inputs` asks of `Terms`, where a row has one level, or -1 for none."""

    places: Array

    def take(self, rows: slice) -> "TracedLevels":
        return self

    def one_hot(self, count: int) -> Array:
        return self.places[:, None] == np.arange(count)

    def times(self, table: Array) -> Array:
        return xp.take(TRACER.move(np.pad(table, [(1, 0), (0, 0)])), self.places + 1, axis=0)


def traced_table(schema: Schema) -> tuple[dict[str, Port], Table]:
    """The graph's inputs, and the table that they are read as."""
    inputs = list(chain(*(by_column := inputs_of(schema))))
    if takes_a_matrix(schema, by_column):
        matrix = argument("float64", schema.width)
        ports = {MATRIX: Port(matrix, (None, schema.width), "The columns of fit, NaN if missing")}
        if not schema.special:
            return ports, Table(matrix, [], TRACER)
        notes = [f"{each.name}: {each.meaning}" for each in inputs if "digest" in each.meaning]
        ports[MATRIX] = Port(*ports[MATRIX][:2], ". ".join([ports[MATRIX].meaning, *notes]))
        arrays = [matrix[:, index] for index in range(schema.width)]
    else:
        arrays = [argument(each.dtype, *each.widths) for each in inputs]
        pairs = zip(inputs, arrays, strict=True)
        ports = {
            each.name: Port(array, (None, *each.widths), each.meaning) for each, array in pairs
        }

    numbers: list[Array] = []
    terms: list[Any] = []
    for each, array in zip(inputs, arrays, strict=True):
        parts, places = _read(each, array)
        numbers, terms = numbers + parts, terms + list(map(TracedLevels, places))
    matrix = xp.stack(numbers or [TRACER.floats(terms[0].places)], axis=1)
    return ports, Table(matrix if numbers else matrix[:, :0], terms, TRACER)


def _read(port: Input, array: Array) -> tuple[list[Array], list[Array]]:
    """An input's vectors of numbers, and of levels."""
    column = port.column
    if isinstance(column, Time):
        return column.calendar(xp, column.wall_seconds(xp, array))
    if not isinstance(column, Category):
        return [array[:, i] for i in range(*port.widths)] if port.widths else [array], []
    if not column.levels:
        return [], []
    places = _places(column, array)
    if not isinstance(column, Ordinal):
        return [], [places]
    ranks = xp.take(TRACER.move(column.ranks), places)
    return [ranks], [xp.where(places < column.size, places, -1)] if column.size else []


def _places(column: Category, cells: Array) -> Array:
    """A graph looks cells up, so it has digests, the spellings of fit, and the usual others."""
    known = [*column.plain, *column.spellings]
    values = {text: value for text in known if (value := exact_number(text)) is not None}
    levels = reversed(list(enumerate(column.levels)))
    digests = {text if is_digest(text) else column.digest(text): i for i, text in levels if text}
    if column.is_numeric:
        casts = np.float32, np.float64  # The exact one comes last, and wins.
        table = {float(cast(v)): column.place(text) for cast in casts for text, v in values.items()}
        table |= {code_of(text): place for text, place in digests.items()}
        return xp.where(xp.isnan(cells), column.place(None), looked_up(cells, table))
    words = [*known, *sorted(MISSING_WORDS), "NaN", "NaT", *TRUTHS]
    words += [unicodedata.normalize(form, text) for text in known for form in ("NFC", "NFD")]
    others = [case(text) for text in words for case in _CASES]
    numerals = [text for v in values.values() for text in (f"{float(v):.17g}", repr(float(v)))]
    places = {text: column.place(text or None) for text in ("", *words, *others, *numerals)}
    return looked_up(cells, {text: place for text, place in places.items() if place >= 0} | digests)
