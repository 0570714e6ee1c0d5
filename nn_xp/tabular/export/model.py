"""A predictor as an ONNX model. Importing this module imports ndonnx.

Only the reading of cells is written here. From the `Table` on, the graph is a trace of the code
that predicts.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, helper

from ...backend import Array
from ...backend.onnx import TRACER, Port, argument, looked_up, model_of, narrowed
from ...checks import unexpected
from ...gaussian_process import has_kernel
from ..classification import ClassPredictor
from ..encoders.categorical import Key
from ..encoders.encoding import Encoding
from ..encoders.inputs import Inputs
from ..parsing.schema import Table
from ..predictor import Predictor
from ..values import ValuePredictor
from .columns import TracedLevels, traced_table
from .float32 import parts_of
from .ports import MATRIX

xp = TRACER.xp
_MOST_ROUNDING = 2e-3
Answer = Callable[[Callable[..., Array]], Array]


class Traced(NamedTuple):
    """A graph's inputs, as they are read."""

    ports: dict[str, Port]
    table: Table  # With its keys.
    recurring: list[Array]  # Each row's place among the known ones, for each stack that has some.


def _from_cells(predictor: Predictor) -> Traced:
    (ports, table), sizes = traced_table(predictor.schema), predictor.encoding.term_sizes
    keys: list[Any] = [TracedLevels(_levels(key, table, sizes)) for key in predictor.encoding.keys]
    recurring = [_levels(m.recurring.key, table, sizes) for m in predictor.stacks if m.recurring]
    return Traced(ports, table._replace(terms=table.terms + keys), recurring)


def _from_numbers(predictor: Predictor, width: int) -> Traced:
    """As `float32_feed` gives them."""
    x, numbers = argument("float64", width), len(predictor.schema.layout.number_column)
    count = len(predictor.encoding.one_hot.counts)
    levels = [xp.astype(x[:, i], xp.int64) for i in range(numbers, width)]
    terms: list[Any] = list(map(TracedLevels, levels[:count]))
    meaning = "The rows as `onnx_inputs` gives them. The metadata's `inputs` lists its columns"
    ports = {MATRIX: Port(x, (None, width), meaning)}
    return Traced(ports, Table(x[:, :numbers], terms, TRACER), levels[count:])


def _for_scaled_numbers(encoding: Encoding) -> Encoding:
    zeros = 0 * encoding.scaling.centre
    return replace(encoding, scaling=replace(encoding.scaling, centre=zeros, scale=zeros + 1))


def exported(
    predictor: ClassPredictor | ValuePredictor, levels: Any, in_float32: bool
) -> ModelProto:
    metadata: dict[str, Any] = {}
    if in_float32:
        _require_few_digits(predictor)
        metadata["inputs"] = parts = parts_of(predictor)
        ports, table, recurring = _from_numbers(predictor, sum(map(len, parts.values())))
    else:
        ports, table, recurring = _from_cells(predictor)
    passes: list[Any] = []
    for model in predictor.stacks:
        encoding = _for_scaled_numbers(model.encoding) if in_float32 else model.encoding
        block = Inputs(encoding, table, "float64").block(slice(None))
        forward = model.forward(block, TRACER.floats(model.result.params))
        if model.recurring:
            known = TracedLevels(recurring.pop(0))
            forward = forward.shifted(known.times(model.recurring.effects.astype(float)))
        passes.append((model, block, forward))

    def routed(new: Array, *known: Array) -> Array:
        groups: Any = table.terms[-1] if known else None
        return xp.where(_by_row(groups.places >= 0, new), known[0], new) if known else new

    def answer(finish: Callable[..., Array]) -> Array:
        return routed(*(finish(*each) for each in passes))

    def output(values: Array, widths: tuple[int, ...], meaning: str) -> Port:
        if encoding.kind != "robust":  # A graph cannot raise, so a row that is refused gets NaN.
            is_bad = xp.isinf(table.numbers) if encoding.kind else ~xp.isfinite(table.numbers)
            values = xp.where(_by_row(xp.any(is_bad, axis=1), values), np.nan, values)
        return Port(values, (None, *widths), meaning)

    if isinstance(predictor, ValuePredictor):
        found = _values(predictor, table, answer, levels)
        outputs = {name: output(*each) for name, each in found.items()}
    elif levels is not None:
        raise unexpected("levels", "None for a classifier", levels)
    else:
        labels = predictor.head.labels
        labels = labels if labels.dtype.kind in "fiub" else labels.astype(str)
        metadata["classes"], meaning = labels.tolist(), "In the order of the metadata's `classes`"
        logs, odds = map(routed, *(m.logs_and_odds(*rows) for m, *rows in passes))
        outputs = {"probabilities": output(xp.exp(logs), (len(labels),), meaning)}
        if not in_float32:
            outputs = {"label": _label(predictor, labels, predictor.codes(block, odds))} | outputs
    graph = model_of(ports, outputs)
    helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    return narrowed(graph) if in_float32 else graph


def _require_few_digits(predictor: Predictor) -> None:
    """Terms cancel: a Gaussian process's on nearly exact data, and any for inputs far from 0."""
    error, advice = np.finfo(np.float32).eps, "a fit with an encoding"
    if predictor.encoding.kind is None and predictor.background:
        x = predictor.background.numbers
        x = x[:, np.ptp(x, axis=0) > 0]
        error *= np.max(np.abs(x.mean(axis=0)) / x.std(axis=0), initial=1)
    if has_kernel(net := predictor.result.net):
        _, hidden, last = net.layers(predictor.result.params)
        error *= np.max(np.linalg.norm(hidden, axis=1) * np.abs(last[:, 1:]).sum(axis=1))
        advice += " and hidden_layer_sizes"
    if error > _MOST_ROUNDING:
        found = f"'float32', which would round this fit by {error:.2g} of the targets' deviation"
        raise unexpected("dtype", f"'float64', or {advice}", found)


def _label(predictor: ClassPredictor, labels: Array, codes: Array) -> Port:
    if predictor.head.is_multilabel:
        return Port(codes, (None, len(labels)), "1 for each label that applies")
    return Port(xp.take(TRACER.move(labels), codes), (None,), "The likeliest class")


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
