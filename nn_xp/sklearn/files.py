"""Saving and loading whole estimators."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..activations import Activation
from ..checks import unexpected
from ..costs import Cost
from ..files import archive
from ..files.archive import FilePath, FormatError
from ..files.networks import pack, unpack
from .classifier import MLPClassifier
from .encoding import Encoder
from .regressor import MLPRegressor, TargetScale


def save(path: FilePath, model: MLPClassifier | MLPRegressor) -> None:
    """Write a fitted estimator with its settings, encoding, classes and names, all or nothing."""
    if not isinstance(model, MLPClassifier | MLPRegressor):
        raise unexpected("model", "an MLPClassifier or MLPRegressor of nn_xp", type(model).__name__)
    check_is_fitted(model)
    estimator = {
        "settings": {name: _to_json(value) for name, value in model.get_params().items()},
        "encoder": vars(model.encoder_),
        "columns": list(map(str, getattr(model, "feature_names_in_", []))),
        "seed": model._seed,
    }
    if isinstance(model, MLPClassifier):
        classes = model.classes_
        labels = classes.astype(np.int64) if classes.dtype.kind in "mM" else classes
        estimator["classes"] = {"dtype": classes.dtype.str, "labels": _to_json(labels)}
        estimator["multilabel"] = model._multilabel
    else:
        estimator |= {"target": model._target._asdict(), "noise": model._noise}
    archive.write(path, pack(model.net_, model.result_) | {"estimator": estimator})


def load(path: FilePath, custom: Iterable[Activation | Cost] = ()) -> MLPClassifier | MLPRegressor:
    """Read an estimator. A file holds no code, so pass its `custom` activation or `Cost`."""
    custom = list(custom)
    with archive.reading(path) as tree:
        if "estimator" not in tree:
            raise FormatError(f"{path} holds a network and no estimator: open it with nn_xp.load")
        saved = tree["estimator"]
        settings = {name: _from_json(value, custom) for name, value in saved["settings"].items()}
        result = unpack(tree, [each for each in custom if isinstance(each, Activation)])
        encoder, outputs = Encoder(**saved["encoder"]), result.net.sizes[-1]
        model: MLPClassifier | MLPRegressor
        if "classes" in saved:
            model = MLPClassifier(**settings)
            model.classes_ = np.array(saved["classes"]["labels"], dtype=saved["classes"]["dtype"])
            model._multilabel = saved["multilabel"]
            targets = (
                1 if len(model.classes_) == 2 and not model._multilabel else len(model.classes_)
            )
        else:
            model = MLPRegressor(**settings)
            model._target, model._noise = TargetScale(**saved["target"]), saved["noise"]
            targets = len(model._target.scale)
        ends, expected = (len(encoder.sources), targets), (result.net.sizes[0], outputs)
        if ends != expected or result.params.ndim != 2:
            raise unexpected("the inputs and outputs", f"{expected} for a stack", ends)
        model.result_, model.encoder_ = result, encoder
        model._seed, model._fitted_on = saved["seed"], None
        model.n_features_in_ = len(encoder.centre) + len(encoder.category_column)
        if saved["columns"]:
            model.feature_names_in_ = np.array(saved["columns"], dtype=object)
    return model


def _to_json(value: Any) -> Any:
    if isinstance(value, Activation | Cost):
        return {"custom": value.name}
    if isinstance(value, dict):  # JSON would turn its keys into text.
        return {"pairs": _to_json(list(value.items()))}
    if isinstance(value, list | tuple | range | np.ndarray):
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
