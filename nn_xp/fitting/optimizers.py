"""Minibatch optimizers. Both follow PyTorch's step for step."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ..backend import Array, Namespace, Workspace
from ..checks import number, unexpected
from .schedules import Schedule

Moments: TypeAlias = dict[str, Array]


class Optimizer(ABC):
    """What `train` asks of an optimizer."""

    rate: float | Schedule

    def rate_at(self, epochs_done: float) -> float:
        rate = self.rate(epochs_done) if callable(self.rate) else self.rate
        if not 0 <= rate < math.inf:
            raise unexpected("rate", "a finite number of at least 0 from the schedule", rate)
        return float(rate)

    @property
    @abstractmethod
    def moments(self) -> tuple[str, ...]:
        """The arrays that it keeps between steps. They start as zeros, shaped like `params`."""

    @abstractmethod
    def scalars(self, rates: Array, counts: Array) -> list[Array]:
        """All that changes from step to step, as NumPy vectors over the steps `counts`, from 1."""

    @abstractmethod
    def step(
        self, work: Workspace, params: Array, gradient: Array, moments: Moments, *scalars: Array
    ) -> Array:
        """The parameters after a step with these scalars. It may overwrite them and `moments`."""


def _check_rate(rate: float | Schedule) -> None:
    if not callable(rate):
        number("rate", rate, positive=True)


def _descend(xp: Namespace, params: Array, gradient: Array, rate: Array) -> tuple[Array]:
    params -= rate * gradient
    return (params,)


def _descend_with_momentum(
    xp: Namespace,
    nesterov: bool,
    params: Array,
    velocity: Array,
    gradient: Array,
    momentum: float,
    rate: Array,
) -> tuple[Array, Array]:
    velocity *= momentum
    velocity += gradient
    params -= rate * (gradient + momentum * velocity if nesterov else velocity)
    return params, velocity


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent, with optional momentum. It follows PyTorch's step for step.

    Args:
        rate: A number, or a schedule: any function of the epochs so far, fractions included.
        momentum: The share of the velocity that is kept from step to step.
        nesterov: Whether a step looks ahead along the velocity.

    Examples:
        >>> nn.Stepper(nn.SGD(0.1), [1.0]).step([2.0])
        array([0.8])
    """

    rate: float | Schedule
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        _check_rate(self.rate)
        if not number("momentum", self.momentum, below=1) and self.nesterov:
            raise unexpected("momentum", "a number above 0 with nesterov=True", self.momentum)

    @property
    def moments(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def scalars(self, rates: Array, counts: Array) -> list[Array]:
        return [rates]

    def step(
        self, work: Workspace, params: Array, gradient: Array, moments: Moments, *scalars: Array
    ) -> Array:
        if not self.momentum:
            return work.fuse(_descend)(params, gradient, *scalars)[0]
        params, moments["velocity"] = work.fuse(_descend_with_momentum, self.nesterov)(
            params, moments["velocity"], gradient, float(self.momentum), *scalars
        )
        return params


def _adam(
    xp: Namespace,
    decays: bool,
    params: Array,
    first: Array,
    second: Array,
    gradient: Array,
    beta1: float,
    beta2: float,
    rate: Array,
    eps: Array,
    shrink: Array,
) -> tuple[Array, Array, Array]:
    first *= beta1
    first += gradient
    second *= beta2
    second += gradient * gradient
    change = xp.sqrt(second)
    change += eps
    change = first / change
    change *= rate
    if decays:
        params *= shrink
    params -= change
    return params, first, second


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam, with decoupled weight decay. It follows PyTorch's `AdamW` step for step.

    Args:
        rate: A number, or a schedule: any function of the epochs so far, fractions included.
        beta1: The decay of the gradient's mean, for each step.
        beta2: The decay of its mean square.
        eps: What is added to the root of that.
        weight_decay: Each step shrinks the parameters by this share, times the rate.

    Examples:
        >>> nn.Stepper(nn.Adam(0.1), [1.0]).step([50.0]).round(6)
        array([0.9])
    """

    rate: float | Schedule = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        _check_rate(self.rate)
        number("beta1", self.beta1, below=1)
        number("beta2", self.beta2, below=1)
        number("eps", self.eps, positive=True)
        number("weight_decay", self.weight_decay)

    @property
    def moments(self) -> tuple[str, ...]:
        return "first", "second"

    def scalars(self, rates: Array, counts: Array) -> list[Array]:
        # The moments are decayed sums, not means. Folding their divisors into the rate and `eps`
        # saves four passes over the parameters.
        beta1, beta2 = float(self.beta1), float(self.beta2)
        first_terms = (1 - beta1**counts) / (1 - beta1)
        root_terms = np.sqrt((1 - beta2**counts) / (1 - beta2))
        shrink = 1 - rates * float(self.weight_decay)
        return [rates * root_terms / first_terms, float(self.eps) * root_terms, shrink]

    def step(
        self, work: Workspace, params: Array, gradient: Array, moments: Moments, *scalars: Array
    ) -> Array:
        betas = float(self.beta1), float(self.beta2)
        params, moments["first"], moments["second"] = work.fuse(_adam, self.weight_decay > 0)(
            params, moments["first"], moments["second"], gradient, *betas, *scalars
        )
        return params
