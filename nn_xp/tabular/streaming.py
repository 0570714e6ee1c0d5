"""`partial_fit`: one epoch over each batch of a stream."""

from dataclasses import replace

from ..backend import to_numpy
from ..fitting.training import train
from .encoders.inputs import Inputs
from .fit import Examples, Fit
from .predictor import Predictor
from .recipes.minibatch import MinibatchRecipe
from .recipes.settings import chosen
from .training import Objectives, placed
from .values import ValuePredictor

_RATE = 1e-3


def one_epoch(fit: Fit, model: Predictor, data: Examples) -> Predictor:
    """The intervals would be stale, so they go."""
    settings, recipe, known = fit.settings, fit.recipe, model.known_groups
    assert isinstance(recipe, MinibatchRecipe)
    inputs = Inputs(model.encoding, fit._sent(model, data.table), "float32")
    objective = Objectives(settings, model, inputs, data.targets).over()
    start = replace(model.result, params=placed(objective, model.result.params))
    optimizer = recipe.optimizer(settings, chosen(settings.learning_rate_init, _RATE), True)
    options = recipe._options(settings, objective.data.count)
    options |= {"seed": model.seed, "progress": bool(settings.verbose)}
    result = train(objective, start, optimizer, epochs=1, **options).moved(to_numpy)
    model = replace(model, result=result, known_groups=known and one_epoch(fit, known, data))
    return replace(model, intervals=None) if isinstance(model, ValuePredictor) else model
