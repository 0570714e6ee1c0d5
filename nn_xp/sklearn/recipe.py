"""The defaults: one recipe, with rules that depend on the size of the data alone."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ..backend import Array
from ..checks import unexpected, whole_number
from ..fitting.minimizing import minimize
from ..fitting.optimizers import SGD, Adam
from ..fitting.schedules import CosineDecay, Schedule
from ..fitting.solvers.levenberg_marquardt import MAX_PARAMETERS
from ..fitting.training import train
from ..network import MLP
from ..objective import Objective
from ..result import Result
from ..scales import ScaledMLP
from .encoding import FLAG, JUMP, NUMBER, PIECE, Encoder
from .settings import FULL_BATCH, Settings

T = TypeVar("T")

_LARGE = 30_000  # Rows, from which a wider network pays.
_MAX_BINS, _MAX_PIECES, _ROWS_PER_BIN = 24, 768, 30
# How fast the weights of each kind of input move. Pieces are many; jumps are few and proven.
_PACE = {NUMBER: 1.0, PIECE: 0.4, JUMP: 2.4, FLAG: 1.0}
_STEPS = 2700
_MAX_HELD_OUT = 20_000
_MIN_ROWS_TO_HOLD_OUT = 10


def _or(setting: T | None, default: T) -> T:
    return default if setting is None or setting == "auto" else setting


def encoding_kind(settings: Settings) -> str | None:
    default = "standard" if settings.solver in FULL_BATCH else "robust"
    return default if settings.encoding == "auto" else settings.encoding


def bin_count(rows: int, numeric_columns: int) -> int:
    bins = min(_MAX_BINS, _MAX_PIECES // max(numeric_columns, 1), rows // _ROWS_PER_BIN)
    return bins if bins >= 4 else 0


def network(settings: Settings, rows: int, inputs: int, outputs: int, output: str) -> MLP:
    default: tuple[int, ...] = (96, 96, 96) if rows < _LARGE else (256, 128, 128)
    if settings.solver in FULL_BATCH:  # Levenberg-Marquardt's time grows with the size cubed.
        wide = settings.solver not in ("lm", "bayesian")
        default = (64,) if wide else (min(20, max(2, 1000 // (inputs + outputs))),)
    sizes = default if settings.hidden_layer_sizes is None else settings.hidden_layer_sizes
    listed = sizes if isinstance(sizes, Iterable) else [sizes]
    hidden = [whole_number("hidden_layer_sizes", size) for size in listed]
    activation = _or(settings.activation, "tanh" if settings.solver in FULL_BATCH else "relu")
    net = MLP(
        (inputs, *hidden, outputs), "sigmoid" if activation == "logistic" else activation, output
    )
    if settings.solver in ("lm", "bayesian") and net.n_params > MAX_PARAMETERS:
        expected = f"at most {MAX_PARAMETERS:,} parameters with solver={settings.solver!r}"
        found = f"{net.n_params:,} for {inputs:,} encoded inputs; use solver='lbfgs'"
        raise unexpected("hidden_layer_sizes", expected, found)
    return net


def initial_params(settings: Settings, net: MLP, encoder: Encoder, rows: int, seed: int) -> Array:
    members = 5 if rows < _LARGE else 3
    if settings.solver == "bayesian" or net.n_params > 2_000_000:
        members = 1
    params = net.init(seed, members=_or(settings.n_networks, members))
    first, last = net.layers(params)[0][:, 1:], net.layers(params)[-1]
    # An input that never varied must not sway predictions later. Pieces and jumps start out of the
    # way too, so that the first fit is smooth.
    live = np.isin(encoder.roles, (NUMBER, FLAG))
    live[: len(encoder.constant)] = ~encoder.constant
    first *= live[:, None] * math.sqrt(len(live) / max(live.sum(), 1))
    if settings.solver not in FULL_BATCH:
        last[...] = 0
    return params


def holds_out(settings: Settings, rows: float) -> bool:
    default = settings.solver != "bayesian" and rows >= _MIN_ROWS_TO_HOLD_OUT
    return _or(settings.early_stopping, default)


def folds(
    settings: Settings, rows: Array, labels: Array | None, members: int, seed: int
) -> tuple[Array, Array] | None:
    """Each member's rows to train on and to hold out, with the classes in proportion."""
    order = np.random.default_rng(seed).permutation(rows)
    spare = np.arange(len(order))
    if labels is not None:
        order = order[np.argsort(labels[order], kind="stable")]
        spare = np.flatnonzero(
            np.bincount(labels[order])[labels[order]] > 1
        )  # Not a class's only row.
    if len(spare) < 2:
        return None
    count = round(settings.validation_fraction * len(spare))
    count = min(max(count, 1), len(spare) - 1, _MAX_HELD_OUT)
    positions = np.arange(count) * len(spare) // count + np.arange(members)[:, None]
    held = spare[positions % len(spare)]
    return np.stack([np.delete(order, own) for own in held]), order[held]


def _batch_size(settings: Settings, rows: int) -> int:
    size = min(128, max(16, rows // 6)) if rows < _LARGE else 256 if rows < 10 * _LARGE else 512
    even = math.ceil(rows / math.ceil(rows / size))  # No small last batch.
    return int(_or(settings.batch_size, even))


def _optimizer(settings: Settings, rate: float | Schedule, weight_decay: float) -> SGD | Adam:
    if settings.solver == "sgd":
        momentum = _or(settings.momentum, 0.9)
        return SGD(rate, momentum, nesterov=momentum > 0)
    return Adam(rate, beta2=0.99, weight_decay=_or(settings.weight_decay, weight_decay))


def _with_scales(net: MLP, encoder: Encoder) -> ScaledMLP:
    roles = encoder.roles
    groups = np.concat([[0], np.cumsum((np.diff(encoder.sources) != 0) | (np.diff(roles) != 0))])
    # Adam moves each weight equally fast, so many columns together would move a unit too far.
    calm = min(1.0, math.sqrt(64 / (encoder.sources.max() + 1)))
    return ScaledMLP(net, groups, calm * np.array([_PACE[role] for role in roles]))


def _minibatch_options(settings: Settings, rows: int) -> dict[str, Any]:
    return {
        "batch_size": _batch_size(settings, rows),
        "shuffle": settings.shuffle,
        "dropout": _or(settings.dropout, 0.0),
        "clip_norm": 10.0 if settings.solver == "sgd" else None,
    }


def fit(
    settings: Settings,
    encoder: Encoder,
    objective: Objective,
    params: Array,
    warm: bool,
    validation: Objective | None,
    **common: Any,
) -> Result:
    """A whole run. `common` are arguments that `train` and `minimize` share."""
    if settings.solver in FULL_BATCH:
        limits: dict[str, Any] = {
            "max_steps": _or(settings.max_iter, 300),
            "tol": _or(settings.tol, 1e-10),
        }
        solver = FULL_BATCH[settings.solver]
        return minimize(objective, params, solver, validation=validation, **limits, **common)

    rows, net = objective.data.count, objective.net
    options = _minibatch_options(settings, rows)
    per_epoch = math.ceil(rows / options["batch_size"])
    # Small tables overfit long before the usual steps are up, and large ones need more.
    epochs = max(min(50, _STEPS / per_epoch), 400 / per_epoch, min(20, 5000 / math.sqrt(rows)))
    epochs = _or(settings.max_iter, math.ceil(min(epochs, 400)))
    gated = settings.solver == "adam" and encoder.kind is not None
    rate = 2.5e-2 * min(1.0, 96 / max(net.sizes[1:-1], default=1)) if gated else 3e-3
    rate = 3e-2 if settings.solver == "sgd" else rate
    rate = _or(settings.learning_rate_init, rate / 10 if warm else rate)
    optimizer = _optimizer(settings, CosineDecay(rate, epochs, 0.05 * epochs), 0.04)
    options |= common | {"epochs": epochs, "average": 0.99}
    if not gated:
        return train(objective, params, optimizer, validation=validation, **options)

    scaled, backend = _with_scales(net, encoder), objective.checked(params)[0]
    with backend.active():
        result = train(
            objective.replace(net=scaled),
            scaled.unfold(backend, params),
            optimizer,
            validation=validation and validation.replace(net=scaled),
            **options,
        )
        return replace(result, net=net, params=scaled.fold(backend, result.params), state={})


def fit_one_epoch(settings: Settings, objective: Objective, start: Result, **common: Any) -> Result:
    optimizer = _optimizer(settings, _or(settings.learning_rate_init, 1e-3), 0.0)
    options = _minibatch_options(settings, objective.data.count)
    return train(objective, start, optimizer, epochs=1, **options, **common)
