"""Convert a fitted MLP of scikit-learn's."""

from typing import Any

import numpy as np
from sklearn import neural_network
from sklearn.utils.validation import check_is_fitted

from ..checks import unexpected
from ..network import MLP
from ..result import Result, Stop
from .classifier import MLPClassifier
from .encoding import identity_encoder
from .regressor import MLPRegressor, TargetScale


def from_sklearn(model: Any) -> MLPClassifier | MLPRegressor:
    """A fitted estimator with the same weights, which predicts the same and can train on."""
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

    ours: MLPClassifier | MLPRegressor
    if isinstance(model, neural_network.MLPClassifier):
        if len(model.classes_) < 2:
            raise unexpected("model", "at least two classes", "one class")
        ours = MLPClassifier(sizes[1:-1], **settings)
        ours.classes_, ours._multilabel = (
            model.classes_.copy(),
            output == "sigmoid" and sizes[-1] > 1,
        )
    else:
        ours = MLPRegressor(sizes[1:-1], loss=model.loss, **settings)
        ours._target = TargetScale(np.zeros(sizes[-1]), np.ones(sizes[-1]), sizes[-1] == 1)
        ours._noise = None
    blocks = [np.vstack(pair).ravel() for pair in zip(model.intercepts_, model.coefs_, strict=True)]
    ours.result_ = Result(MLP(sizes, hidden, output), np.concat(blocks)[None], stopped=Stop.LIMIT)
    ours.encoder_, ours.n_features_in_ = identity_encoder(sizes[0]), sizes[0]
    ours._seed, ours._fitted_on = 0, None
    if hasattr(model, "feature_names_in_"):
        ours.feature_names_in_ = model.feature_names_in_.copy()
    return ours
