"""A predictor as an ONNX model. Importing this module imports ndonnx.

Only the reading of cells is written here. From the `Table` on, the graph is a trace of the code
that predicts.
"""

import json
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, helper

from ...backend import Array
from ...backend.onnx import TRACER, Port, argument, looked_up, model_of, narrowed
from ...checks import unexpected
from ..classification import ClassPredictor
from ..encoders.categorical import Key
from ..encoders.encoding import Encoding
from ..encoders.inputs import Block, Inputs
from ..parsing.schema import Table
from ..predictor import Predictor
from ..values import ValuePredictor
from .columns import TracedLevels, traced_table
from .float32 import parts_of
from .ports import MATRIX

xp = TRACER.xp
Answer = Callable[[Callable[..., Array]], Array]


class Traced(NamedTuple):
    """A graph's inputs, as they are read."""

    ports: dict[str, Port]
    block: Callable[[Encoding], Block]
    recurring: list[Array]  # Each row's place among the known ones, for each stack that has some.
    is_refused: Array  # For each row, or None.


def _from_cells(predictor: Predictor) -> Traced:
    (ports, table), encoding = traced_table(predictor.schema), predictor.encoding
    keys: list[Any] = [
        TracedLevels(_levels(key, table, encoding.term_sizes)) for key in encoding.keys
    ]
    keyed, is_refused = table._replace(terms=table.terms + keys), None
    recurring = [
        _levels(each.recurring.key, table, encoding.term_sizes)
        for each in predictor.stacks
        if each.recurring
    ]
    if encoding.kind != "robust":
        is_bad = xp.isinf(table.numbers) if encoding.kind else ~xp.isfinite(table.numbers)
        is_refused = xp.any(is_bad, axis=1)
    return Traced(
        ports, lambda own: Inputs(own, keyed, "float64").block(slice(None)), recurring, is_refused
    )


def _from_numbers(predictor: Predictor) -> Traced:
    """As `float32_feed` gives them."""
    *ends, width = np.cumsum([0, *map(len, parts_of(predictor).values())]).tolist()
    x, count = argument("float64", width), len(predictor.encoding.one_hot.counts)
    z, missing, wide = (x[:, start:stop] for start, stop in pairwise(ends[:4]))
    levels = [xp.astype(x[:, i], xp.int64) for i in range(ends[3], width)]
    terms: list[Any] = list(map(TracedLevels, levels[:count]))

    def block(encoding: Encoding) -> Block:
        inputs, own = (
            Inputs(encoding, Table(z, terms, TRACER), "float64"),
            wide if encoding.sparse else None,
        )
        return Block(inputs, TRACER, slice(None), z, missing > 0.5, terms, None, own)

    meaning = "The rows as `onnx_inputs` gives them. The metadata's `inputs` lists its columns"
    return Traced({MATRIX: Port(x, (None, width), meaning)}, block, levels[count:], None)


def exported(
    predictor: ClassPredictor | ValuePredictor, levels: Any, in_float32: bool
) -> ModelProto:
    traced, passes = (_from_numbers if in_float32 else _from_cells)(predictor), list[Any]()
    for model in predictor.stacks:
        block = traced.block(model.encoding)
        forward = model.forward(block, TRACER.floats(model.result.params))
        if model.recurring:
            known = TracedLevels(traced.recurring.pop(0))
            forward = forward.shifted(known.times(model.recurring.effects.astype(float)))
        passes.append((model, block, forward))

    def routed(new: Array, *known: Array) -> Array:
        groups: Any = block.terms[-1] if known else None
        return xp.where(_by_row(groups.places >= 0, new), known[0], new) if known else new

    def answer(finish: Callable[..., Array]) -> Array:
        return routed(*(finish(*each) for each in passes))

    def output(values: Array, widths: tuple[int, ...], meaning: str) -> Port:
        if traced.is_refused is not None:  # A graph cannot raise.
            values = xp.where(_by_row(traced.is_refused, values), np.nan, values)
        return Port(values, (None, *widths), meaning)

    metadata: dict[str, Any] = {"inputs": parts_of(predictor)} if in_float32 else {}
    if isinstance(predictor, ValuePredictor):
        found = _values(predictor, block.inputs.table, answer, levels)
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
    graph = model_of(traced.ports, outputs)
    helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    return narrowed(graph) if in_float32 else graph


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
