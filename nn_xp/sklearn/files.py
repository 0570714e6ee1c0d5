"""Saving, loading and exporting whole estimators."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..activations import Activation
from ..checks import unexpected
from ..costs import FAMILIES, Cost, constant_of
from ..files import FormatError, archive
from ..files.archive import FilePath
from ..files.custom import require_distinct_names
from ..files.export import require_traceable
from ..tabular.classification import ClassPredictor
from ..tabular.export.float32 import is_float32
from ..tabular.loading import require_estimator
from ..tabular.storage import predictor_in, tree_of
from ..tabular.values import ValuePredictor
from .classifier import MLPClassifier
from .regressor import MLPRegressor

if TYPE_CHECKING:
    from onnx import ModelProto


def save(path: FilePath, model: MLPClassifier | MLPRegressor) -> None:
    """Write a fitted estimator whole. A crash or a full disk leaves the old file as it was.

    Args:
        path: Where to write. `load` and `nn_xp.load_predictor` read it.
        model: The estimator. The file holds its settings, and its common levels and words.

    Examples:
        >>> from nn_xp.sklearn import MLPRegressor, save
        >>> save("model.safetensors", MLPRegressor().fit([[0], [1], [2]], [0, 1, 2]))
    """
    predictor = _predictor_of(model)
    require_distinct_names(predictor.result.net)
    settings = {name: _to_json(value) for name, value in model.get_params().items()}
    archive.write(path, tree_of(predictor) | {"estimator": {"settings": settings}})


def load(path: FilePath, custom: Iterable[Activation | Cost] = ()) -> MLPClassifier | MLPRegressor:
    """Read an estimator, which can predict and train on.

    Args:
        path: A file that `save` wrote, in this release or an earlier one.
        custom: Your own `Activation` and `Cost` objects, since a file holds no code.

    Raises:
        FormatError: The file is damaged, foreign or from a newer format.

    Examples:
        >>> from nn_xp.sklearn import MLPRegressor, load, save
        >>> save("model.safetensors", MLPRegressor(alpha=0.1).fit([[0], [1], [2]], [0, 1, 2]))
        >>> load("model.safetensors")
        MLPRegressor(alpha=0.1)
    """
    custom = list(custom)
    activations = [each for each in custom if isinstance(each, Activation)]
    costs = [each for each in custom if isinstance(each, Cost)]
    with archive.reading(path) as tree:
        require_estimator(path, tree)
        settings = {
            name: _from_json(value, costs if name == "loss" else activations)
            for name, value in tree["estimator"]["settings"].items()
        }
        predictor = predictor_in(tree, activations)
        kind = MLPClassifier if isinstance(predictor, ClassPredictor) else MLPRegressor
        model: Any = kind(**settings)
        model.predictor_ = predictor
    return cast(MLPClassifier | MLPRegressor, model)


def to_onnx(
    model: MLPClassifier | MLPRegressor, levels: Any = None, dtype: Any = "float64"
) -> "ModelProto":
    """An ONNX model of a whole estimator, from raw columns to answers. It needs the extra `onnx`.

    A model that was fitted on a frame has an input `(rows,)` named for each column: doubles with
    NaN if missing, or strings with "". Dates are seconds since 1970. One that was fitted on a
    matrix has the input `X`. A column that ONNX cannot express, such as free text, is refused.
    Rare levels are held as digests, which `onnx_inputs` makes.

    Args:
        model: A fitted estimator.
        levels: For a regressor, the levels of a further output, `quantiles`.
        dtype: "float32" gives a graph for browsers and accelerators, with no text and no doubles.
            Its one input is from `onnx_inputs(X, "float32")`, and it has no output `label`.

    Returns:
        A model with the outputs `label` and `probabilities`, or `mean` and, if the regressor has
            intervals, `std`. They have the shapes that the estimator's methods give.

    Examples:
        >>> import onnxruntime
        >>> from nn_xp.sklearn import MLPClassifier, to_onnx
        >>> table = {"size": [1, 2, 8, 9] * 10, "colour": ["red", "red", "red", "blue"] * 10}
        >>> model = MLPClassifier(random_state=0).fit(table, ["small", "small", "big", "big"] * 10)
        >>> session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
        >>> session.run(["label"], {"size": [8.5], "colour": ["red"]})
        [array(['big'], dtype=object)]
    """
    predictor = _predictor_of(model)
    require_traceable(predictor.result.net)
    from ..backend.onnx import trace_context
    from ..tabular.export.model import exported

    with trace_context():
        return exported(predictor, levels, is_float32(dtype))


def _predictor_of(model: MLPClassifier | MLPRegressor) -> ClassPredictor | ValuePredictor:
    if not isinstance(model, MLPClassifier | MLPRegressor):
        raise unexpected("model", "an MLPClassifier or MLPRegressor of nn_xp", type(model).__name__)
    check_is_fitted(model)
    return model.predictor_


def _to_json(value: Any) -> Any:
    if isinstance(value, Cost) and (constant := constant_of(value)) is not None:
        return {"cost": value.name, "constant": constant}
    if isinstance(value, Activation | Cost):
        return {"custom": value.name}
    if isinstance(value, dict):  # JSON would turn its keys into text.
        return {"pairs": _to_json(list(value.items()))}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(map(_to_json, value))
    if isinstance(value, np.random.RandomState):  # The seed that it gave is saved apart.
        return None
    return value.item() if isinstance(value, np.generic) else value


def _from_json(value: Any, custom: Iterable[Activation | Cost]) -> Any:
    if not isinstance(value, dict):
        return (
            tuple(_from_json(each, custom) for each in value) if isinstance(value, list) else value
        )
    if "cost" in value:
        return FAMILIES[value["cost"]](value["constant"])
    if "pairs" in value:
        return dict(value["pairs"])
    for each in custom:
        if each.name == value["custom"]:
            return each
    raise FormatError(
        f"the file uses the activation or cost {value['custom']!r}: pass it in custom="
    )
