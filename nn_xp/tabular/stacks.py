"""Train a predictor's networks: as one stack beside the linear skip, or as a mix of several."""

import math
from dataclasses import replace
from itertools import cycle

import numpy as np

from ..network import MLP
from ..result import Result, Stop
from .deadline import Deadline
from .encoders.encoding import Encoding
from .ensemble import choose, joined
from .linear_skip import LinearSkip
from .predictor import Predictor
from .recipes.recipe import Recipe
from .targets import Targets
from .training import Job, P, blended, share_of_linear, with_networks

_MOSTLY_LINEAR = 0.85


def untrained(
    recipe: Recipe,
    net: MLP,
    encoding: Encoding,
    targets: Targets,
    members: int,
    seed: int,
    is_stream: bool = False,
) -> Result:
    has_bias = not is_stream and not recipe.has_skip(encoding, targets, members)
    bias = targets.constant(targets.used) if has_bias else 0.0
    return Result(net, recipe.initial_params(net, encoding, members, bias, seed))


def trained_with_skip(
    model: P, recipe: Recipe, job: Job, skips: list[LinearSkip] | None, deadline: Deadline
) -> P:
    """The networks train beside the straight slopes, and the whole linear model is blended in."""
    if skips is None:
        return with_networks(model, recipe, job, deadline)
    straight, whole = skips
    fitted = with_networks(replace(model, line=straight), recipe, job, deadline)
    share = share_of_linear(fitted, whole, job.held) if job.held else 0.0
    if share < _MOSTLY_LINEAR or fitted.result.stopped is Stop.TIME:
        return blended(fitted, whole, share)
    # The linear model won on validation, so retrain the networks on its residuals.
    return with_networks(replace(model, line=whole), recipe, job, deadline)


def searched(
    model: Predictor, recipe: Recipe, job: Job, skips: list[LinearSkip] | None, deadline: Deadline
) -> Predictor:
    """A stack for each of the recipe's variants in turn, and the best mix of those."""
    net, members, size = model.result.net, len(model.result.params), recipe.members
    assert isinstance(net, MLP)
    stacks, seeds = [], range(model.seed, model.seed + math.ceil(members / size))
    for seed, variant in zip(seeds, cycle(recipe.variants())):
        result = untrained(variant, net, model.encoding, job.targets, size, seed)
        start = replace(model, result=result, seed=seed)
        stacks.append(trained_with_skip(start, variant, job, skips, deadline))
        if stacks[-1].result.stopped is Stop.TIME:
            break
    picks = choose(stacks, job.held) if job.held else np.arange(len(stacks)).repeat(size)
    return joined(stacks, picks[:members])


def in_parts(
    model: Predictor, recipe: Recipe, job: Job, size: int, deadline: Deadline
) -> Predictor:
    """A warm start of what `searched` gave. Each member keeps its fold."""
    members, stacks = np.arange(len(model.result.params)), []
    count = math.ceil(len(members) / size)
    for i, own in enumerate(np.resize(members, (count, size))):
        start = replace(model.part(own), seed=model.seed + i)
        stacks.append(with_networks(start, recipe, job, deadline.share(1 / (count - i))))
    return joined(stacks, members // size)
