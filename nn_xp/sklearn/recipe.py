"""The defaults that all solvers share: the networks' shape and number, and their start."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..backend import Array
from ..checks import whole_number
from ..fitting.solvers.levenberg_marquardt import require_small
from ..network import MLP
from ..tabular.encoding import Encoding, Role
from ..tabular.parsing.schema import Table
from . import bayesian, line
from .goal import Goal
from .settings import FULL_BATCH, Settings, chosen

LARGE = 30_000  # Rows, from which a wider network pays.
MANY_OUTPUTS = 8  # From which a wider network and a longer run do.
_GAIN_OF_PIECES = 1.4
_MEMBERS, _FEW_MEMBERS = 8, 3
_MAX_PARAMETERS_IN_ALL, _MAX_PARAMETERS_FOR_MORE = 2_000_000, 500_000
_MIN_ROWS_TO_HOLD_OUT = 6


def encoding_kind(settings: Settings) -> str | None:
    default = "standard" if settings.solver in FULL_BATCH else "robust"
    return default if settings.encoding == "auto" else settings.encoding


def network(settings: Settings, rows: int, encoding: Encoding, outputs: int, output: str) -> MLP:
    inputs, is_sparse = len(encoding.roles), len(encoding.sparse_column) > 0
    width = 128 if outputs >= MANY_OUTPUTS else 96
    default: tuple[int, ...] = (width, width, width) if rows < LARGE else (256, 128, 128)
    default = (48, 48) if is_sparse else default
    if settings.solver == "bayesian":
        default = bayesian.hidden_sizes(rows, inputs, outputs)
    elif settings.solver in FULL_BATCH:  # Levenberg-Marquardt's time grows with the size cubed.
        default = (min(20, max(2, 1000 // (inputs + outputs))) if settings.solver == "lm" else 64,)
    sizes = default if settings.hidden_layer_sizes is None else settings.hidden_layer_sizes
    listed = sizes if isinstance(sizes, Iterable) else [sizes]
    hidden = [whole_number("hidden_layer_sizes", size) for size in listed]
    # The first layer's kinks suit sharp rules, and the smooth ones after it the rest.
    mixed = ["silu" if layer else "relu" for layer in range(len(hidden))]
    usual = "tanh" if settings.solver in FULL_BATCH else mixed
    if settings.solver == "bayesian":
        usual = bayesian.activations(len(hidden))
    activation: Any = chosen(settings.activation, usual)
    activation = "sigmoid" if activation == "logistic" else activation
    net = MLP((inputs, *hidden, outputs), activation, output)
    if settings.solver in ("lm", "bayesian"):
        advice = f"with {inputs:,} encoded inputs, use solver='lbfgs'"
        require_small("hidden_layer_sizes", net.n_params, rows * outputs, advice)
    return net


def fills_a_gpu(settings: Settings, table: Table) -> bool:
    """Whether to take larger steps: on a GPU, a few thousand rows cost little more than a few."""
    return settings.solver == "adam" and not settings._device_for(table).on_host


def members(settings: Settings, net: MLP, encoding: Encoding, goal: Goal, fills_gpu: bool) -> int:
    # More members are not free if each needs target encodings, which the host fits, and its own
    # copy of the inputs. Nor may they make the linear skip connections too large to keep.
    is_small = net.n_params <= _MAX_PARAMETERS_FOR_MORE and line.suits(encoding, goal, _MEMBERS)
    is_cheap = fills_gpu and is_small and Role.EFFECT not in encoding.roles
    count = _MEMBERS if len(goal.used) < LARGE or is_cheap else _FEW_MEMBERS
    is_huge = net.n_params > _MAX_PARAMETERS_IN_ALL or len(encoding.sparse_column)
    count = bayesian.RESTARTS if settings.solver == "bayesian" else count
    return chosen(settings.n_networks, 1 if is_huge else count)


def initial_params(
    settings: Settings, net: MLP, encoding: Encoding, members: int, bias: Array, seed: int
) -> Array:
    params = net.init(seed, members=members)
    first, last = net.layers(params)[0][:, 1:], net.layers(params)[-1]
    # An input that never varied must not sway predictions later, nor an effect that a member lacks.
    roles, constant = encoding.roles, encoding.scaling.constant
    is_live = np.isin(roles, (Role.NUMBER, Role.FLAG, Role.SPARSE))
    is_live[: len(constant)] = ~constant
    gains = is_live * math.sqrt(len(roles) / max(is_live.sum(), 1))
    first *= np.where(roles == Role.PIECE, _GAIN_OF_PIECES, gains)[:, None]
    if settings.solver == "bayesian":
        return bayesian.from_the_prior(net, params, seed)
    is_minibatch = settings.solver not in FULL_BATCH
    if is_minibatch or not is_live.any():  # Biases spread the units' kinks over the inputs.
        net.layers(params)[0][:, 0] = np.random.default_rng([seed, 1]).normal(
            0, 0.5, first[:, 0].shape
        )
    if is_minibatch:
        last[:, 0], last[:, 1:] = bias, 0
    return params


def holds_out(settings: Settings, rows: float) -> bool:
    default = settings.solver != "bayesian" and rows >= _MIN_ROWS_TO_HOLD_OUT
    return chosen(settings.early_stopping, default)


def l2(settings: Settings) -> float:
    return chosen(settings.alpha, 1e-4 if settings.solver in ("lbfgs", "cg", "rprop") else 0.0)
