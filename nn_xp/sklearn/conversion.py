"""Convert a fitted MLP of scikit-learn's."""

from typing import Any

import numpy as np
from sklearn import neural_network
from sklearn.utils.validation import check_is_fitted

from ..checks import unexpected
from ..network import MLP
from ..result import Result, Stop
from ..tabular.classification import Classes, ClassPredictor
from ..tabular.encoders.encoding import Encoding
from ..tabular.parsing.schema import Schema
from ..tabular.values import Units, ValuePredictor
from .classifier import MLPClassifier
from .regressor import MLPRegressor


def from_sklearn(model: Any) -> MLPClassifier | MLPRegressor:
    """A fitted estimator with the same weights, which predicts the same and can train on.

    Args:
        model: A fitted `MLPClassifier` or `MLPRegressor` of scikit-learn's.

    Examples:
        >>> from sklearn import neural_network
        >>> from nn_xp.sklearn import from_sklearn
        >>> X = [[0.0], [1.0]]
        >>> theirs = neural_network.MLPRegressor(solver="lbfgs", random_state=0).fit(X, [0, 1])
        >>> np.allclose(from_sklearn(theirs).predict(X), theirs.predict(X))
        True
    """
    if not isinstance(model, neural_network.MLPClassifier | neural_network.MLPRegressor):
        raise unexpected(
            "model", "scikit-learn's MLPClassifier or MLPRegressor", type(model).__name__
        )
    check_is_fitted(model)
    sizes = (model.n_features_in_, *(len(biases) for biases in model.intercepts_))
    hidden, output = (
        name.replace("logistic", "sigmoid") for name in (model.activation, model.out_activation_)
    )
    shared = ["activation", "solver", "alpha", "max_iter", "shuffle", "random_state", "warm_start"]
    shared += ["batch_size", "learning_rate_init"] * (model.solver != "lbfgs")
    settings = {name: getattr(model, name) for name in shared}
    settings |= {"n_networks": 1, "encoding": None, "early_stopping": model.early_stopping}

    blocks = [np.vstack(pair).ravel() for pair in zip(model.intercepts_, model.coefs_, strict=True)]
    result = Result(MLP(sizes, hidden, output), np.concat(blocks)[None], stopped=Stop.LIMIT)
    names = list(map(str, getattr(model, "feature_names_in_", []))) or None
    parts = Schema(sizes[0], names, [], []), Encoding.identity(sizes[0]), None, result, 0
    outputs = sizes[-1]
    if isinstance(model, neural_network.MLPRegressor):
        regressor = MLPRegressor(sizes[1:-1], loss=model.loss, **settings)
        units = Units(np.zeros(outputs), np.ones(outputs), outputs == 1, model.loss == "poisson")
        regressor.predictor_ = ValuePredictor(*parts, units)
        return regressor
    if len(model.classes_) < 2:
        raise unexpected("model", "at least two classes", "one class")
    classifier = MLPClassifier(sizes[1:-1], **settings)
    classes = Classes(model.classes_.copy(), is_multilabel=output == "sigmoid" and outputs > 1)
    classifier.predictor_ = ClassPredictor(*parts, classes)
    return classifier
