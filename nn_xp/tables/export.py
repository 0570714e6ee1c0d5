"""A predictor as an ONNX model. Importing this module imports ndonnx.

Only the reading of cells is written here. From the `Table` on, the graph is a trace of the code
that predicts.
"""

import json
import unicodedata
from bisect import bisect
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, helper

from ..backend import Array
from ..backend.onnx import TRACER, Port, argument, looked_up, model_of
from ..checks import unexpected
from .calendar import DAY
from .cells import GAP_WORDS, TRUTHS, exact_number
from .classes import ClassPredictor
from .columns import Category, Time
from .inputs import Inputs
from .ports import MATRIX, inputs_of, takes_a_matrix
from .predictor import Rows
from .schema import Schema, Table
from .times import clock_of
from .values import ValuePredictor

xp = TRACER.xp
_CASES = str.lower, str.upper, str.title, str.capitalize
_ZONE_YEARS = 1900, 2100  # In which a graph knows when clocks change.


def exported(predictor: ClassPredictor | ValuePredictor, levels: Any) -> ModelProto:
    ports, table = _table(predictor.schema)
    inputs = Inputs(predictor.encoding, table, "float64")
    params = TRACER.floats(predictor.result.params)
    rows = predictor.forward(inputs, inputs.block(slice(None)), params)
    # A graph cannot raise, so a row that `predict` would refuse gets NaN.
    is_bad = xp.isinf(table.numbers) if predictor.encoding.kind else ~xp.isfinite(table.numbers)
    is_refused = xp.any(is_bad, axis=1)
    if isinstance(predictor, ValuePredictor):
        return model_of(ports, _values(predictor, rows, is_refused, levels))
    if levels is not None:
        raise unexpected("levels", "None for a classifier", levels)
    labels = predictor.head.labels
    labels = labels if labels.dtype.kind in "fiub" else labels.astype(str)
    model = model_of(ports, _classes(predictor, rows, is_refused, labels))
    helper.set_model_props(model, {"classes": json.dumps(labels.tolist())})
    return model


def _output(values: Array, is_refused: Array, widths: tuple[int, ...], meaning: str) -> Port:
    values = xp.where(is_refused[(..., *[None] * len(widths))], np.nan, values)
    return Port(values, (None, *widths), meaning)


def _classes(
    model: ClassPredictor, rows: Rows, is_refused: Array, labels: Array
) -> dict[str, Port]:
    logs, odds = model.logs_and_odds(rows)
    codes, widths = model.codes(xp, odds), (len(labels),)
    if model.head.is_multilabel:
        label = Port(codes, (None, *widths), "1 for each label that applies")
    else:
        label = Port(xp.take(TRACER.move(labels), codes), (None,), "The likeliest class")
    meaning = "In the order of the metadata's `classes`"
    return {"label": label, "probabilities": _output(xp.exp(logs), is_refused, widths, meaning)}


def _values(model: ValuePredictor, rows: Rows, is_refused: Array, levels: Any) -> dict[str, Port]:
    inputs, widths = rows.inputs, () if model.head.is_vector else (len(model.head.scale),)
    mean = model.in_units(inputs, model.mean(rows), shifted=True)
    ports = {"mean": _output(mean, is_refused, widths, "The prediction")}
    if model.has_intervals:
        std = model.in_units(inputs, model.std(rows, noise=True))
        ports["std"] = _output(std, is_refused, widths, "A new observation's deviation")
    if levels is not None:
        levels = model.checked_levels(levels, noise=True)
        found = model.in_units(inputs, model.quantiles(rows, levels, noise=True), shifted=True)
        meaning = f"A new observation's quantiles at {levels.tolist()}"
        ports["quantiles"] = _output(found, is_refused, (*widths, len(levels)), meaning)
    return ports


class _Levels(NamedTuple):
    """What `Inputs` asks of `Terms`, where a row has one level, or -1 for none."""

    places: Array

    def take(self, rows: slice) -> "_Levels":
        return self

    def flags(self, count: int) -> Array:
        return self.places[:, None] == np.arange(count)

    def times(self, table: Array) -> Array:
        return xp.take(TRACER.move(np.pad(table, [(1, 0), (0, 0)])), self.places + 1, axis=0)


def _table(schema: Schema) -> tuple[dict[str, Port], Table]:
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
            parts, slots = column.calendar(xp, vector + _ahead(column, vector))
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
        return xp.where(xp.isnan(cells), column.gap_place, looked_up(cells, table))
    words = [*known, *sorted(GAP_WORDS), "NaN", "NaT", *TRUTHS]
    words += [unicodedata.normalize(form, text) for text in known for form in ("NFC", "NFD")]
    others = [case(text) for text in words for case in _CASES]
    numerals = [text for v in values.values() for text in (f"{float(v):.17g}", repr(float(v)))]
    places = {text: column.place(text or None) for text in ("", *words, *others, *numerals)}
    return looked_up(cells, {text: place for text, place in places.items() if place >= 0})


def _ahead(column: Time, utc: Array) -> Array:
    """How far the clock of fit is ahead of UTC."""
    if not isinstance(column.zone, str):
        return float(column.zone[0]) if column.zone else 0.0
    zone = clock_of(column.zone)

    def offset(moment: int) -> float:
        return (datetime.fromtimestamp(moment, zone).utcoffset() or timedelta()).total_seconds()

    first, last = ((year - 1970) * 366 * DAY for year in _ZONE_YEARS)
    days = range(first, last, DAY)
    changes, offsets = [], [offset(days[0])]
    for start, stop in pairwise(days):
        if offset(stop) != offsets[-1]:
            seconds = range(start, stop)
            changes.append(start + bisect(seconds, False, key=lambda t: offset(t) != offsets[-1]))
            offsets.append(offset(stop))
    passed = xp.sum(xp.astype(utc[:, None] >= np.array(changes, float), xp.int64), axis=1)
    return xp.take(TRACER.move(np.array(offsets)), passed)
