"""A predictor as an ONNX model. Importing this module imports ndonnx.

Only the reading of cells is written here. From the `Table` on, the graph is a trace of the code
that predicts.
"""

import json
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from ...backend import Array
from ...backend.onnx import TRACER, Port, model_of
from ...checks import unexpected
from ..classes import ClassPredictor
from ..inputs import Inputs
from ..predictor import Rows
from ..values import ValuePredictor
from .columns import traced_table

xp = TRACER.xp


def exported(predictor: ClassPredictor | ValuePredictor, levels: Any) -> ModelProto:
    ports, table = traced_table(predictor.schema)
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
