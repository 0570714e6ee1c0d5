"""A predictor as an ONNX model. Importing this module imports ndonnx.

Only the reading of cells is written here. From the `Table` on, the graph is a trace of the code
that predicts.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from ...backend import Array
from ...backend.onnx import TRACER, Port, looked_up, model_of
from ...checks import unexpected
from ..classification import ClassPredictor
from ..encoders.categorical import Key
from ..encoders.inputs import Inputs
from ..parsing.schema import Table
from ..values import ValuePredictor
from .columns import TracedLevels, traced_table

xp = TRACER.xp
Answer = Callable[[Callable[..., Array]], Array]


def exported(predictor: ClassPredictor | ValuePredictor, levels: Any) -> ModelProto:
    (ports, table), encoding = traced_table(predictor.schema), predictor.encoding
    passes: list[Any] = []
    for key in encoding.keys:
        places = _levels(key, table, encoding.term_sizes)
        table = table._replace(terms=[*table.terms, TracedLevels(places)])  # type: ignore[list-item]
    for model in filter(None, (predictor, predictor.known_groups)):
        block = Inputs(model.encoding, table, "float64").block(slice(None))
        forward = model.forward(block, TRACER.floats(model.result.params))
        if rows := model.recurring:
            known = TracedLevels(_levels(rows.key, table, encoding.term_sizes))
            forward = forward.shifted(known.times(rows.effects.astype(float)))
        passes.append((model, block, forward))

    def routed(new: Array, *known: Array) -> Array:
        return xp.where(_by_row(places >= 0, new), known[0], new) if known else new

    def answer(finish: Callable[..., Array]) -> Array:
        return routed(*(finish(*each) for each in passes))

    def output(values: Array, widths: tuple[int, ...], meaning: str) -> Port:
        if encoding.kind != "robust":  # A graph cannot raise, so a row that is refused gets NaN.
            is_bad = xp.isinf(table.numbers) if encoding.kind else ~xp.isfinite(table.numbers)
            values = xp.where(_by_row(xp.any(is_bad, axis=1), values), np.nan, values)
        return Port(values, (None, *widths), meaning)

    if isinstance(predictor, ValuePredictor):
        outputs = _values(predictor, table, answer, levels)
        return model_of(ports, {name: output(*each) for name, each in outputs.items()})
    if levels is not None:
        raise unexpected("levels", "None for a classifier", levels)
    labels = predictor.head.labels
    labels = labels if labels.dtype.kind in "fiub" else labels.astype(str)
    logs, odds = map(routed, *(m.logs_and_odds(*rows) for m, *rows in passes))
    codes = predictor.codes(block, odds)
    if predictor.head.is_multilabel:
        label = Port(codes, (None, len(labels)), "1 for each label that applies")
    else:
        label = Port(xp.take(TRACER.move(labels), codes), (None,), "The likeliest class")
    chances = output(xp.exp(logs), (len(labels),), "In the order of the metadata's `classes`")
    graph = model_of(ports, {"label": label, "probabilities": chances})
    helper.set_model_props(graph, {"classes": json.dumps(labels.tolist())})
    return graph


def _levels(key: Key, table: Table, sizes: list[int]) -> Array:
    found = key.fingerprints(xp, xp.concat(key.values(table, sizes), axis=1))
    return looked_up(found, {each: place for place, each in enumerate(key.known.tolist())})


def _by_row(vector: Array, like: Array) -> Array:
    return vector[(..., *[None] * (like.ndim - 1))]


def _values(model: ValuePredictor, table: Table, answer: Answer, levels: Any) -> dict[str, Any]:
    """Each output's values, widths and meaning."""
    widths = () if model.head.is_vector else (len(model.head.scale),)
    mean = model.in_units(table, answer(ValuePredictor.mean), shifted=True)
    outputs: dict[str, Any] = {"mean": (mean, widths, "The prediction")}
    if model.has_intervals:
        std = model.in_units(table, answer(lambda m, *rows: m.std(*rows, noise=True)))
        outputs["std"] = std, widths, "A new observation's deviation"
    if levels is not None:
        levels = model.checked_levels(levels, noise=True)
        found = answer(lambda m, *rows: m.quantiles(*rows, levels, noise=True))
        meaning = f"A new observation's quantiles at {levels.tolist()}"
        outputs["quantiles"] = model.in_units(table, found, True), (*widths, len(levels)), meaning
    return outputs
