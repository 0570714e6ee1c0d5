"""Saving and loading whole estimators."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..activations import Activation
from ..checks import unexpected
from ..costs import Cost
from ..files import archive
from ..files.archive import FilePath, FormatError
from ..tables.classes import ClassPredictor
from ..tables.trees import predictor_in, tree_of
from .classifier import MLPClassifier
from .regressor import MLPRegressor


def save(path: FilePath, model: MLPClassifier | MLPRegressor) -> None:
    """Write a fitted estimator with its settings, encoding, classes and names, all or nothing."""
    if not isinstance(model, MLPClassifier | MLPRegressor):
        raise unexpected("model", "an MLPClassifier or MLPRegressor of nn_xp", type(model).__name__)
    check_is_fitted(model)
    settings = {name: _to_json(value) for name, value in model.get_params().items()}
    archive.write(path, tree_of(model.predictor_) | {"estimator": {"settings": settings}})


def load(path: FilePath, custom: Iterable[Activation | Cost] = ()) -> MLPClassifier | MLPRegressor:
    """Read an estimator. A file holds no code, so pass its `custom` activation or `Cost`."""
    custom = list(custom)
    with archive.reading(path) as tree:
        if "estimator" not in tree:
            raise FormatError(f"{path} holds a network and no estimator: open it with nn_xp.load")
        saved = tree["estimator"]["settings"]
        settings = {name: _from_json(value, custom) for name, value in saved.items()}
        predictor = predictor_in(tree, [each for each in custom if isinstance(each, Activation)])
        kind = MLPClassifier if isinstance(predictor, ClassPredictor) else MLPRegressor
        model: Any = kind(**settings)
        model.predictor_ = predictor
    return cast(MLPClassifier | MLPRegressor, model)


def _to_json(value: Any) -> Any:
    if isinstance(value, Activation | Cost):
        return {"custom": value.name}
    if isinstance(value, dict):  # JSON would turn its keys into text.
        return {"pairs": _to_json(list(value.items()))}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(map(_to_json, value))
    if isinstance(value, np.random.RandomState):  # The seed that it gave is saved apart.
        return None
    return value.item() if isinstance(value, np.generic) else value


def _from_json(value: Any, custom: list[Activation | Cost]) -> Any:
    if not isinstance(value, dict):
        return (
            tuple(_from_json(each, custom) for each in value) if isinstance(value, list) else value
        )
    if "pairs" in value:
        return dict(value["pairs"])
    for each in custom:
        if each.name == value["custom"]:
            return each
    raise FormatError(
        f"the file uses the activation or cost {value['custom']!r}: pass it in custom="
    )
