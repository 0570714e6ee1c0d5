"""`partial_fit`: one epoch over each batch of a stream."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..backend import to_numpy
from ..fitting.optimizers import projected
from ..fitting.training import checked_recipe, train, train_one_epoch
from .encoders.inputs import Inputs
from .fit import Examples, Fit
from .monotonic import weight_bounds
from .predictor import Predictor
from .recipes.minibatch import MinibatchRecipe
from .recipes.settings import chosen
from .training import Objectives, placed
from .values import ValuePredictor

_RATE = 1e-3


def one_epoch(fit: Fit, model: Predictor, data: Examples) -> Predictor:
    """The intervals, the scores, the base value and recurring rows' effects go, being stale."""
    settings, recipe, known = fit.settings, fit.recipe, model.known_groups
    assert isinstance(recipe, MinibatchRecipe)
    inputs = Inputs(model.encoding, fit.sent(model, data.table), "float32")
    objective = Objectives(settings, model, inputs, data.targets).over()
    start, params = model.result, placed(objective, model.result.params)
    start = start if params is start.params else replace(start, params=params)
    optimizer = recipe.optimizer(settings, chosen(settings.learning_rate_init, _RATE), True)
    optimizer = projected(optimizer, weight_bounds(start.net, model.encoding))
    options = recipe._options(settings, objective.data.count)
    options["seed"] = model.seed
    if type(params) is np.ndarray and not settings.verbose:
        result = train_one_epoch(objective, start, checked_recipe(objective, optimizer, **options))
    else:
        result = train(
            objective, start, optimizer, epochs=1, progress=bool(settings.verbose), **options
        ).moved(to_numpy)
    stale: dict[str, Any] = {"intervals": None} if isinstance(model, ValuePredictor) else {}
    if model.background and model.background.base_value is not None:
        stale["background"] = replace(model.background, base_value=None)
    known = known and one_epoch(fit, known, data)
    return replace(
        model, result=result, known_groups=known, recurring=None, assessment=None, **stale
    )
