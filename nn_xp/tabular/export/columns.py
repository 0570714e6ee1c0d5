"""How an ONNX graph reads its inputs as a `Table`. Importing this module imports ndonnx."""

import unicodedata
from collections.abc import Hashable
from dataclasses import replace
from decimal import Decimal
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...backend import Array
from ...backend.onnx import TRACER, Port, argument, looked_up, texts_looked_up, traced_together
from ..parsing.categories import Category, Ordinal
from ..parsing.cells import MISSING_WORDS, TRUTHS, exact_number, is_digest
from ..parsing.dates import Time
from ..parsing.schema import Schema, Table
from .ports import MATRIX, Input, code_of, inputs_of, takes_a_matrix

xp = TRACER.xp
Read: TypeAlias = tuple[list[Array], list[Array]]  # An input's vectors of numbers, and of levels.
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
    read = _dates(inputs, arrays) | _categories(inputs, arrays)
    for index, (each, array) in enumerate(zip(inputs, arrays, strict=True)):
        parts, places = read.get(index) or _numbers(each, array)
        numbers, terms = numbers + parts, terms + list(map(TracedLevels, places))
    matrix = xp.stack(numbers or [TRACER.floats(terms[0].places)], axis=1)
    return ports, Table(matrix if numbers else matrix[:, :0], terms, TRACER)


def _numbers(port: Input, array: Array) -> Read:
    if isinstance(port.column, Category):  # It has no levels.
        return [], []
    return [array[:, i] for i in range(*port.widths)] if port.widths else [array], []


def _dates(inputs: list[Input], arrays: list[Array]) -> dict[int, Read]:
    """By the inputs' places. Columns with the same parts share one trace of the calendar."""
    columns = {i: each.column for i, each in enumerate(inputs) if isinstance(each.column, Time)}
    kinds, walls = [], []
    plain: dict[Hashable, Time] = {}
    for index, column in columns.items():
        wall = column.without_placeholders(xp, column.wall_seconds(xp, arrays[index]))
        kinds.append((*column.parts, *column.slots))
        walls.append(wall)
        plain[kinds[-1]] = replace(column, years=[])
    found = traced_together(
        lambda kind, wall: [*chain(*plain[kind].calendar(xp, wall))], kinds, walls
    )
    counts = (len(column.number_kinds) for column in columns.values())
    return {i: (own[:n], own[n:]) for i, own, n in zip(columns, found, counts, strict=True)}


def _categories(inputs: list[Input], arrays: list[Array]) -> dict[int, Read]:
    """By the inputs' places."""
    every = ((i, each.column) for i, each in enumerate(inputs))
    columns = {i: each for i, each in every if isinstance(each, Category) and each.levels}
    tables = {i: _text_table(each) for i, each in columns.items() if not each.is_numeric}
    found = texts_looked_up([arrays[i] for i in tables], list(tables.values()))
    of_texts, read = dict(zip(tables, found, strict=True)), dict[int, Read]()
    for index, column in columns.items():
        places = _of_codes(column, arrays[index]) if column.is_numeric else of_texts[index]
        read[index] = [], [places]
        if isinstance(column, Ordinal):
            terms = [xp.where(places < column.size, places, -1)] if column.size else []
            read[index] = [xp.take(TRACER.move(column.ranks), places)], terms
    return read


def _known(column: Category) -> tuple[dict[str, Decimal], dict[str, int]]:
    """The value of each spelling of fit that is a number, and the place of each level's digest."""
    known = [*column.plain, *column.spellings]
    values = {text: value for text in known if (value := exact_number(text)) is not None}
    levels = reversed(list(enumerate(column.levels)))
    digests = {text if is_digest(text) else column.digest(text): i for i, text in levels if text}
    return values, digests


def _of_codes(column: Category, cells: Array) -> Array:
    values, digests = _known(column)
    casts = np.float32, np.float64  # The exact one comes last, and wins.
    table = {float(cast(v)): column.place(text) for cast in casts for text, v in values.items()}
    table |= {code_of(text): place for text, place in digests.items()}
    return xp.where(xp.isnan(cells), column.place(None), looked_up(cells, table))


def _text_table(column: Category) -> dict[str, int]:
    """A graph looks cells up, so it has digests, the spellings of fit, and the usual others."""
    known, (values, digests) = [*column.plain, *column.spellings], _known(column)
    words = [*known, *sorted(MISSING_WORDS), "NaN", "NaT", *TRUTHS]
    words += [unicodedata.normalize(form, text) for text in known for form in ("NFC", "NFD")]
    others = [case(text) for text in words for case in _CASES]
    numerals = [text for v in values.values() for text in (f"{float(v):.17g}", repr(float(v)))]
    texts = dict.fromkeys(("", *words, *others, *numerals))
    places = {text: column.place(text or None) for text in texts}
    return {text: place for text, place in places.items() if place >= 0} | digests
