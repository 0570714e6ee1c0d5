"""A predictor as the tree that files and pickles hold, and the checks of one that is read.

Every count is compared with the shape of a tensor before anything is made of that size.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ..activations import Activation
from ..backend import Array
from ..checks import require_params, unexpected
from ..files.custom import Custom
from ..files.faults import require_tensor
from ..files.parts import from_tree, to_tree
from ..files.results import pack, unpack
from .classification import ClassPredictor
from .encoders.categorical import Key
from .encoders.encoding import Encoding
from .encoders.numeric import KINDS
from .explanations.background import Background
from .intervals.interpolation import KNOTS
from .intervals.model import CUTS, ConstantNoise, IntervalModel
from .parsing.schema import Schema
from .predictor import Predictor
from .report.assessment import COVERED
from .values import ValuePredictor


def tree_of(predictor: Predictor) -> dict[str, Any]:
    parts, known = to_tree(replace(predictor, known_groups=None)), predictor.known_groups
    del parts["part"], parts["result"]  # The head tells the kind, and the run is beside it.
    if known:
        parts["known_groups"] = tree_of(known)
        del parts["known_groups"]["predictor"]["schema"], parts["known_groups"]["predictor"]["head"]
    return pack(predictor.result.net, predictor.result) | {"predictor": parts}


def predictor_in(
    tree: dict[str, Any], activations: Iterable[Activation]
) -> ClassPredictor | ValuePredictor:
    parts = tree["predictor"]
    tag = "ClassPredictor" if parts["head"]["part"] == "Classes" else "ValuePredictor"
    parts = parts | {"part": tag, "result": unpack(tree, Custom(activations))}
    if known := parts.get("known_groups"):
        shared = {"schema": parts["schema"], "head": parts["head"], "known_groups": None}
        known = known | {"predictor": known["predictor"] | shared}
        parts["known_groups"] = predictor_in(known, activations)
    predictor: ClassPredictor | ValuePredictor = from_tree(parts, Custom())
    _require_consistent(predictor)
    return predictor


def _require_consistent(predictor: ClassPredictor | ValuePredictor) -> None:
    encoding, line, result = predictor.encoding, predictor.line, predictor.result
    (inputs, outputs), members = result.net.ends, len(result.params)
    require_tensor("params", result.params, members, None)
    numbers = len(encoding.scaling.centre)
    _require_terms(encoding, predictor.schema, _require_numbers(encoding), inputs)
    plain = int(encoding.is_plain.sum())
    if line:
        own = 1 if len(line.weights) == 1 else members
        _require_shapes(line, "weights", own, 1 + numbers + plain, outputs)
        _require_shapes(line, "low high", numbers)
    width = 1 if result.net.output.name == "softmax" else outputs
    _require_shapes(
        predictor, "unknown_variance", numbers + 2 * len(encoding.one_hot.counts), width
    )
    _require_shapes(predictor, "collision_variance", width)
    if recurring := predictor.recurring:
        _require_key(recurring.key, predictor.schema)
        _require_shapes(recurring, "effects", len(recurring.key.known), outputs)
    if assessment := predictor.assessment:
        _require_shapes(assessment, "scores", len(assessment.names), 4)
        _require_shapes(assessment, "calibration", None, 3)
        _require_shapes(assessment, "coverage", len(COVERED), 2)
    if predictor.background:
        _require_background(predictor.background, predictor.schema)
        _require_shapes(predictor.background, "base_value", len(predictor.output_names or [0]))
    if known := predictor.known_groups:
        ends = [
            (e.encoding.term_sizes, e.result.net.ends, len(e.encoding.keys))
            for e in (predictor, known)
        ]
        _require_equal("the known groups' predictor", ends[0], encoding.keys and ends[1])
    if isinstance(predictor, ClassPredictor):
        count, is_multilabel = len(predictor.head.labels), predictor.head.is_multilabel
        _require_shapes(predictor.head, "labels", count, kinds="fiubmMUO")
        wanted = (count, "softmax") if count > 2 else (count - 1, "sigmoid")
        wanted = (count, "sigmoid") if is_multilabel else wanted
        _require_equal("the outputs", wanted, (outputs, result.net.output.name))
        return
    _require_shapes(predictor.head, "centre scale floor", outputs)
    _require_shapes(predictor, "outliers", None, kinds="i")
    _require_equal("the outputs", 1 if predictor.head.is_vector else outputs, outputs)
    if isinstance(predictor.intervals, IntervalModel):
        _require_intervals(predictor.intervals, numbers, plain, outputs)
    elif isinstance(predictor.intervals, ConstantNoise):
        _require_shapes(predictor.intervals, "noise", outputs)


def _require_equal(name: str, expected: object, found: object) -> None:
    if expected != found:
        raise unexpected(name, str(expected), found)


def _require_shapes(part: object, names: str, *shape: int | None, kinds: str = "f") -> None:
    """A field's type has been checked, and may allow None."""
    for name in names.split():
        if (tensor := getattr(part, name)) is not None:
            require_tensor(name, tensor, *shape, kinds=kinds)


def _require_places(name: str, places: Array, below: int, may_repeat: bool = False) -> None:
    require_tensor(name, places, None, kinds="i")
    is_sound = places.dtype.kind == "i" and ((places >= 0) & (places < below)).all()
    if not is_sound or (not may_repeat and len(np.unique(places)) < len(places)):
        raise unexpected(name, f"places below {below}", "others, or one twice")


def _require_numbers(encoding: Encoding) -> int:
    """How many a table has."""
    scaling, sparse, numbers = encoding.scaling, encoding.sparse, len(encoding.scaling.centre)
    if encoding.kind not in KINDS:
        raise unexpected("the encoding", f"one of {KINDS}", repr(encoding.kind))
    _require_shapes(scaling, "centre scale low high", numbers)
    _require_shapes(scaling, "constant", numbers, kinds="b")
    _require_shapes(scaling, "limits", 2, numbers)
    _require_shapes(encoding, "directions", numbers, kinds="i")
    _require_shapes(encoding.bins, "start width", len(encoding.bins.column))
    binned = numbers
    if differences := encoding.differences:
        for places in differences.first, differences.second:
            _require_places("the differences' columns", places, numbers, may_repeat=True)
        _require_shapes(differences, "second", len(differences.first), kinds="i")
        _require_shapes(differences, "slope centre spread low high", len(differences.first))
        binned += len(differences.first)
    _require_places("the bins' columns", encoding.bins.column, binned, may_repeat=True)
    _require_places("the missing indicators", encoding.missing.column, numbers)
    if sparse is None:
        return numbers
    _require_shapes(sparse, "is_dense", None, kinds="b")
    _require_shapes(sparse, "scale", len(sparse.column))
    _require_places("the sparse columns", sparse.column, len(sparse.is_dense))
    _require_equal("the dense columns", numbers, sparse.is_dense.sum())
    return len(sparse.is_dense)


def _require_terms(encoding: Encoding, schema: Schema, numbers: int, inputs: int) -> None:
    if not 0 < schema.width <= numbers + len(schema.special):
        raise unexpected("width", f"at most {numbers + len(schema.special)}", schema.width)
    if schema.names is not None:
        _require_equal("the names of columns", schema.width, len(schema.names))
    _require_places("special_index", np.array(schema.special_index, np.int64), schema.width)
    _require_equal("the columns' numbers", numbers, len(schema.layout.number_column))
    sizes, counts = list(schema.layout.term_sizes), encoding.one_hot.counts
    for key in encoding.keys:
        _require_key(key, schema)
        sizes.append(len(key.known))
    if len(counts) != len(sizes) or any(map(int.__gt__, counts, sizes)):
        raise unexpected("the one-hot inputs", f"at most {sizes}", counts)
    sizes += [len(encoding.sparse.column)] if encoding.sparse and encoding.kind else []
    for table, rows, size in zip(
        encoding.target.effects, encoding.target.counts, sizes, strict=True
    ):
        require_tensor("effects", table, size, None)
        require_tensor("counts", rows, size)
    _require_shapes(encoding.target, "intercept", max(encoding.target.widths, default=0))
    _require_equal("the inputs", inputs, sum(encoding.role_counts))


def _require_key(key: Key, schema: Schema) -> None:
    layout = schema.layout
    _require_places("a key", np.array(key.numbers, np.int64), len(layout.number_column))
    _require_places("a key", np.array(key.terms, np.int64), len(layout.term_sizes))
    _require_shapes(key, "known", max(len(key.known) * bool(key.numbers + key.terms), 1))


def _require_background(background: Background, schema: Schema) -> None:
    layout, rows = schema.layout, len(background.numbers)
    _require_places("the background's numbers", background.places, len(layout.number_column))
    _require_shapes(background, "numbers", max(rows, 1), len(background.places))
    for (starts, indices, weights), size in zip(background.terms, layout.term_sizes, strict=True):
        require_tensor("starts", starts, rows + 1, kinds="i")
        require_tensor("weights", weights, len(indices))
        _require_places("the background's terms", indices, size, may_repeat=True)
        is_sound = starts[0] == 0 and starts[-1] == len(indices) and (np.diff(starts) >= 0).all()
        _require_equal("the background's starts to be in order", True, is_sound)


def _require_intervals(model: IntervalModel, numbers: int, plain: int, outputs: int) -> None:
    for name, table in ("anchors", model.sizes.anchors), ("factor", model.factor):
        require_tensor(name, table, outputs, max(2, table.shape[-1]))
    _require_shapes(model.sizes, "zero", outputs)
    _require_shapes(model, "disagreement", outputs)
    _require_shapes(model, "is_trend", numbers, kinds="b")
    _require_shapes(model, "errors", outputs, len(KNOTS))
    _require_shapes(model, "curvature", len(model.curvature) and numbers, outputs)
    parts = [(model.log_variance, outputs), (model.shape, outputs * len(CUTS))]
    if rates := model.rates:
        _require_shapes(rates, "process heterogeneity", outputs)
        _require_shapes(rates.shape, "zero events step", outputs)
        parts.append((rates.log_variance, outputs))
    for part, width in parts:
        _require_shapes(part, "line", 1 if len(part.line) == 1 else 1 + 3 * outputs, width)
        if net := part.net:
            _require_equal("an error model's ends", (3 * outputs + plain, width), net.ends)
            require_tensor("params", part.params, None, net.n_params)
            require_params(part.params, net.n_params)
