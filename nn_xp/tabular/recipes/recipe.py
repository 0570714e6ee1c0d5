"""What all recipes share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...backend import Array
from ...checks import whole_number
from ...network import MLP
from ...objective import Objective
from ...result import Result
from ..deadline import Deadline
from ..encoders.encoding import Encoding, Role
from ..monotonic import require_monotonic
from ..parsing.schema import Table
from ..targets import Targets
from .settings import Settings, chosen

LARGE = 30_000  # Rows, from which a wider network pays, and fewer of them do.
_MAX_PARAMETERS = 2_000_000  # Of a network, for there to be several.
_MAX_OUTPUTS, _MAX_OFFSETS = 64, 2**26  # For a linear skip connection.


class Run(NamedTuple):
    """One training of a stack."""

    objective: Objective
    params: Array
    validation: Objective | None
    is_warm: bool
    on_gpu: bool  # There a few thousand rows cost little more than a few.
    deadline: Deadline
    options: dict[str, Any]  # For `train` or `minimize`.
    noises: Array  # Each output's deviation, or None if it is not known.
    kept: dict[str, Any]  # What an earlier Bayesian fit left for a warm start.


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC):
    """`benchmarks/ablations.py` switches off each of the parts, which are the booleans."""

    piecewise_linear: bool = True
    differences: bool = False
    target_encoding: bool = True
    linear_skip: bool = True
    finds_groups: bool = True
    recurring_rows: bool = True
    log_link: bool = True
    members: int = 8
    few_members: int = 3
    gain_of_bins: float = 1.4  # Of their initial weights.
    l2: float = 0.0
    encoding: str = "robust"
    rows_to_hold_out: float = 5  # Above which it does so by default.

    honours: ClassVar[tuple[str, ...]]  # Those settings that only some solvers can.
    losses: ClassVar[tuple[str, ...] | None] = None  # If it cannot take all.
    needs_dense_rows: ClassVar[bool] = False
    uses_evidence: ClassVar[bool] = False  # Then the size of a weight or a count matters.

    @abstractmethod
    def hidden_sizes(self, rows: int, encoding: Encoding, outputs: int) -> tuple[int, ...]: ...

    @abstractmethod
    def activations(self, depth: int, must_rise: bool) -> list[str]: ...

    @abstractmethod
    def precision(self, table: Table) -> str: ...

    @abstractmethod
    def train(self, settings: Settings, encoding: Encoding, run: Run) -> Result: ...

    def variants(self) -> list["Recipe"]:
        """The recipes that more than `members` networks try and choose among, if there are any."""
        return []

    def kind(self, settings: Settings) -> str | None:
        return self.encoding if settings.encoding == "auto" else settings.encoding

    def holds_out(self, settings: Settings, rows: float) -> bool:
        return chosen(settings.early_stopping, rows > self.rows_to_hold_out)

    def has_skip(self, encoding: Encoding, targets: Targets, members: int) -> bool:
        is_wanted = self.linear_skip and encoding.kind == "robust"
        return is_wanted and has_linear_model(encoding, targets, members)

    def network(self, settings: Settings, encoding: Encoding, targets: Targets) -> MLP:
        default = self.hidden_sizes(len(targets.used), encoding, targets.outputs)
        sizes = default if settings.hidden_layer_sizes is None else settings.hidden_layer_sizes
        listed = sizes if isinstance(sizes, Iterable) else [sizes]
        hidden = [whole_number("hidden_layer_sizes", size) for size in listed]
        must_rise = encoding.directions is not None
        activation: Any = chosen(settings.activation, self.activations(len(hidden), must_rise))
        activation = "sigmoid" if activation == "logistic" else activation
        net = MLP((len(encoding.roles), *hidden, targets.outputs), activation, targets.output)
        if must_rise:
            require_monotonic(net, targets)
        return net

    def stack_size(self, net: MLP, encoding: Encoding, targets: Targets, on_gpu: bool) -> int:
        if net.n_params > _MAX_PARAMETERS or encoding.sparse:
            return 1
        return self.members if len(targets.used) < LARGE else self.few_members

    def initial_params(
        self, net: MLP, encoding: Encoding, members: int, bias: Array, seed: int
    ) -> Array:
        """`bias` is for the last layer, where a recipe starts from the best constant."""
        params, roles = net.init(seed, members=members), encoding.roles
        # An input that never varied must not sway predictions later, nor an effect of 0.
        is_live = np.isin(roles, (Role.NUMBER, Role.ONE_HOT, Role.SPARSE))
        is_live[roles == Role.NUMBER] = ~encoding.scaling.constant
        gains = is_live * math.sqrt(len(roles) / max(is_live.sum(), 1))
        gains = np.where(roles == Role.BIN, self.gain_of_bins, gains)
        net.layers(params)[0][:, 1:] *= gains[:, None]
        return params if is_live.any() else with_random_biases(net, params, seed)


def has_linear_model(encoding: Encoding, targets: Targets, members: int) -> bool:
    """Whether one is fitted where it is needed: for a skip connection, or for the report."""
    offsets = members * len(targets.y) * targets.outputs
    return bool(encoding.kind) and targets.outputs <= _MAX_OUTPUTS and offsets <= _MAX_OFFSETS


def with_random_biases(net: MLP, params: Array, seed: int) -> Array:
    """They spread the kinks of the first layer's units over the inputs."""
    biases = net.layers(params)[0][:, 0]
    biases[...] = np.random.default_rng([seed, 1]).normal(0, 0.5, biases.shape)
    return params
