"""Whether the stored parts of a predictor fit each other.

Every count is compared with the shape of a tensor before anything is made of that size.
"""

import numpy as np

from ..backend import Array
from ..checks import require_params, unexpected
from ..files.faults import require_tensor
from .classes import ClassPredictor
from .encoding import KINDS, Encoding
from .parsing.schema import Schema
from .spread import CUTS, KNOTS, ConstantSpread, Helper, Spread
from .values import ValuePredictor


def require_consistent(predictor: ClassPredictor | ValuePredictor) -> None:
    encoding, line, result = predictor.encoding, predictor.line, predictor.result
    (inputs, outputs), members = result.net.ends, len(result.params)
    require_tensor("params", result.params, members, None)
    numbers = _require_numbers(encoding)
    _require_columns(predictor.schema, numbers + len(encoding.sparse_column))
    _require_terms(encoding, predictor.schema, inputs)
    plain = int(encoding.is_plain.sum())
    if line:
        own = 1 if len(line.weights) == 1 else members
        require_tensor("the line", line.weights, own, 1 + numbers + plain, outputs)
        _require_vectors(line, numbers, "low", "high")
    if isinstance(predictor, ClassPredictor):
        count, is_multilabel = len(predictor.head.labels), predictor.head.is_multilabel
        require_tensor("labels", predictor.head.labels, count, kinds="fiubmMUO")
        wanted = (count, "softmax") if count > 2 else (count - 1, "sigmoid")
        wanted = (count, "sigmoid") if is_multilabel else wanted
        _require_equal("the outputs", wanted, (outputs, result.net.output.name))
        return

    _require_vectors(predictor.head, outputs, "centre", "scale")
    if predictor.head.is_vector:
        _require_equal("the outputs", 1, outputs)
    if isinstance(predictor.spread, Spread):
        _require_spread(predictor.spread, numbers, plain, outputs)
    elif isinstance(predictor.spread, ConstantSpread):
        _require_vectors(predictor.spread, outputs, "noise")
    if predictor.gap_variance is not None:
        unknowns = numbers + 2 * len(encoding.flags)
        require_tensor("gap_variance", predictor.gap_variance, unknowns, outputs)


def _require_equal(name: str, expected: object, found: object) -> None:
    if expected != found:
        raise unexpected(name, str(expected), found)


def _require_vectors(part: object, size: int, *names: str, kinds: str = "f") -> None:
    for name in names:
        require_tensor(name, getattr(part, name), size, kinds=kinds)


def _require_places(name: str, places: Array, below: int, may_repeat: bool = False) -> None:
    require_tensor(name, places, None, kinds="i")
    is_sound = places.dtype.kind == "i" and ((places >= 0) & (places < below)).all()
    if not is_sound or (not may_repeat and len(np.unique(places)) < len(places)):
        raise unexpected(name, f"places below {below}", "others, or one twice")


def _require_numbers(encoding: Encoding) -> int:
    """How many are scaled, and so not in the sparse block."""
    scaling, sparse = encoding.scaling, len(encoding.sparse_column)
    numbers, pieces = len(scaling.centre), len(scaling.piece_column)
    if encoding.kind not in KINDS:
        raise unexpected("the encoding", f"one of {KINDS}", repr(encoding.kind))
    _require_vectors(scaling, numbers, "centre", "scale", "low", "high")
    _require_vectors(scaling, numbers, "constant", kinds="b")
    _require_vectors(scaling, pieces, "piece_start", "piece_width")
    _require_vectors(encoding, sparse, "sparse_scale")
    _require_places("piece_column", scaling.piece_column, numbers, may_repeat=True)
    _require_places("gap_column", scaling.gap_column, numbers)
    _require_places("sparse_column", encoding.sparse_column, numbers + sparse)
    return numbers


def _require_columns(schema: Schema, numbers: int) -> None:
    if not 0 < schema.width <= numbers + len(schema.special):
        raise unexpected("width", f"at most {numbers + len(schema.special)}", schema.width)
    if schema.names is not None:
        _require_equal("the names of columns", schema.width, len(schema.names))
    _require_places("special_index", np.array(schema.special_index, np.int64), schema.width)
    _require_equal("the columns' numbers", numbers, len(schema.layout.number_column))


def _require_terms(encoding: Encoding, schema: Schema, inputs: int) -> None:
    sizes, sparse = schema.layout.term_sizes, len(encoding.sparse_column)
    if len(encoding.flags) != len(sizes) or any(map(int.__gt__, encoding.flags, sizes)):
        raise unexpected("flags", f"at most {sizes}", encoding.flags)
    sizes = sizes + [sparse] * bool(sparse and encoding.kind)
    _require_equal("the tables of effects", len(sizes), len(encoding.effects))
    for table, size in zip(encoding.effects, sizes, strict=True):
        require_tensor("effects", table, size, None)
    _require_equal("the inputs", inputs, sum(encoding.role_counts))


def _require_spread(spread: Spread, numbers: int, plain: int, outputs: int) -> None:
    for name, table in ("anchors", spread.sizes.anchors), ("factor", spread.factor):
        require_tensor(name, table, outputs, max(2, table.shape[-1]))
    _require_vectors(spread.sizes, outputs, "zero")
    _require_vectors(spread, outputs, "disagreement")
    _require_vectors(spread, numbers, "is_trend", kinds="b")
    require_tensor("errors", spread.errors, outputs, len(KNOTS))
    require_tensor("curvature", spread.curvature, len(spread.curvature) and numbers, outputs)
    _require_helper(spread.log_variance, 3 * outputs, plain, outputs)
    _require_helper(spread.shape, 3 * outputs, plain, outputs * len(CUTS))


def _require_helper(helper: Helper, sizes: int, plain: int, outputs: int) -> None:
    require_tensor("a line", helper.line, 1 if len(helper.line) == 1 else 1 + sizes, outputs)
    if net := helper.net:
        _require_equal("a helper's ends", (sizes + plain, outputs), (net.n_inputs, net.n_outputs))
        require_tensor("params", helper.params, None, net.n_params)
        require_params(helper.params, net.n_params)
