"""The recipe of `adam` and `sgd`, whose rules depend on the size of the data and the device."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..backend import Array
from ..fitting.optimizers import SGD, Adam, Optimizer
from ..fitting.schedules import CosineDecay, Schedule
from ..fitting.training import train
from ..layers import BoundGatedDense, Dense, GatedDense
from ..network import Sequential
from ..objective import Objective
from ..result import Result
from ..tabular.encoding import Encoding, Role
from .recipe import LARGE, MANY_OUTPUTS
from .settings import Settings, chosen
from .stopping import train_to_the_best

_PACE_OF_PIECES = 0.4  # Their weights move more slowly than others, since they are many.
_GATE_DECAY = 0.96  # Added to the weight decay of the scales, so that those of idle inputs vanish.
_STEPS, _EPOCHS, _LEAST_STEPS = 1750, 32, 320
# The cosine is cut off before its end. The average removes the noise that annealing would, and
# overfits less.
_COSINE_LENGTH = 1.25
# From this many rows a GPU doubles the batch. Smaller tables have few steps to save.
_ROWS_TO_DOUBLE = 5000


def _batch_size(settings: Settings, rows: int, factor: int) -> int:
    size = min(96, max(16, rows // 6)) if rows < LARGE else 256 if rows < 10 * LARGE else 512
    even = math.ceil(rows / math.ceil(rows / (factor * size)))  # No small last batch.
    return int(chosen(settings.batch_size, even))


def _epochs(rows: int, batch_size: int, outputs: int) -> int:
    per_epoch = math.ceil(rows / batch_size)
    # Small tables overfit long before the usual steps are up, and large ones need more.
    usual = min(_STEPS / per_epoch, _EPOCHS) * (2 if outputs >= MANY_OUTPUTS else 1)
    return math.ceil(max(usual, _LEAST_STEPS / per_epoch, min(16, 4000 / math.sqrt(rows))))


def _gated_rate(net: Sequential, rows: int) -> float:
    rate = 0.04 if rows < 1500 else 0.02  # In a short run, scales need a high rate to fade.
    rate *= min(1.0, 128 / max((layer.fan_out for layer in net.chain[:-1]), default=1))
    return rate / 2 if net.output.name == "exp" else rate


def _optimizer(
    settings: Settings, rate: float | Schedule, weight_decay: float, beta2: float
) -> Optimizer:
    if settings.solver == "sgd":
        momentum = chosen(settings.momentum, 0.9)
        return SGD(rate, momentum, nesterov=momentum > 0)
    return Adam(rate, beta2=beta2, weight_decay=chosen(settings.weight_decay, weight_decay))


def _options(settings: Settings, rows: int, batch_factor: int = 1) -> dict[str, Any]:
    return {
        "batch_size": _batch_size(settings, rows, batch_factor),
        "shuffle": settings.shuffle,
        "dropout": chosen(settings.dropout, 0.0),
        "clip_norm": 10.0 if settings.solver == "sgd" else None,
    }


def fit(
    settings: Settings,
    encoding: Encoding,
    objective: Objective,
    params: Array,
    validation: Objective | None,
    is_warm: bool,
    fills_gpu: bool,
    **common: Any,
) -> Result:
    rows, net = objective.data.count, objective.net
    # Scales take passes over all the first layer's weights, which a sparse step mostly spares.
    is_sparse = len(encoding.sparse_column) > 0
    is_gated = settings.solver == "adam" and encoding.kind is not None and not is_sparse
    rate = _gated_rate(net, rows) if is_gated else 3e-2 if settings.solver == "sgd" else 3e-3
    # A larger batch needs more epochs and a higher rate, so a given length keeps the usual one.
    is_default = settings.batch_size in (None, "auto") and settings.max_iter is None and not is_warm
    factor = 2 if fills_gpu and is_gated and is_default and rows >= _ROWS_TO_DOUBLE else 1
    options = _options(settings, rows, factor)
    epochs = chosen(settings.max_iter, _epochs(rows, options["batch_size"], net.n_outputs))
    rate = chosen(settings.learning_rate_init, rate / 10 if is_warm else rate * math.sqrt(factor))
    schedule = CosineDecay(rate, _COSINE_LENGTH * epochs, 0.05 * epochs)
    optimizer = _optimizer(settings, schedule, weight_decay=0.04, beta2=0.97)
    options |= common | {"epochs": epochs, "average": 0.998}
    options["may_stop"] = settings.max_iter is None and settings.n_iter_no_change is None
    if not is_gated:
        return train_to_the_best(objective, params, optimizer, validation, **options)

    roles, sources = encoding.roles, encoding.sources
    groups = np.concat([[0], np.cumsum((np.diff(sources) != 0) | (np.diff(roles) != 0))])
    paces = calm_pace(sources.max() + 1) * np.where(roles == Role.PIECE, _PACE_OF_PIECES, 1.0)
    return train_with_scales(objective, params, optimizer, groups, paces, validation, **options)


def calm_pace(columns: int) -> float:
    """Adam moves each weight equally fast, so many columns together would move a unit too far."""
    return min(1.0, math.sqrt(64 / columns))


def train_with_scales(
    objective: Objective,
    params: Array,
    optimizer: Optimizer,
    groups: Array,
    paces: Array,
    validation: Objective | None,
    **options: Any,
) -> Result:
    """Train with a learnt scale for each group of inputs, which is folded in at the end."""
    net, device = objective.net, objective.checked(params)[0]
    first, *rest = net.sequence
    assert isinstance(first, Dense)
    gated = GatedDense(first.width, first.activation, groups, paces)
    scaled = Sequential(net.n_inputs, [gated, *rest], net.output)
    layer = scaled.chain[0]
    assert isinstance(layer, BoundGatedDense)
    if isinstance(optimizer, Adam):
        decays = np.full((1, scaled.n_params), optimizer.weight_decay)
        decays[:, layer.gates.start : layer.gates.stop] += _GATE_DECAY
        optimizer = replace(optimizer, weight_decay=decays)
    with device.active():
        result = train_to_the_best(
            objective.replace(net=scaled),
            layer.unfold(device, params),
            optimizer,
            validation and validation.replace(net=scaled),
            **options,
        )
        params = layer.fold(device, result.params)
        return replace(result, net=objective.net, params=params, state={})


def fit_one_epoch(settings: Settings, objective: Objective, start: Result, **common: Any) -> Result:
    optimizer = _optimizer(
        settings, chosen(settings.learning_rate_init, 1e-3), weight_decay=0.0, beta2=0.99
    )
    options = _options(settings, objective.data.count)
    return train(objective, start, optimizer, epochs=1, **options, **common)
