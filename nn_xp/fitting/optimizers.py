"""Minibatch optimizers. Both follow PyTorch's step for step."""

import math
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from ..backend import Array, Backend, Namespace
from ..checks import number, unexpected
from .schedules import Schedule

Moments: TypeAlias = dict[str, Array]


class Optimizer(Protocol):
    """What `train` asks of an optimizer."""

    @property
    def rate(self) -> float | Schedule: ...

    def start(self, backend: Backend, params: Array) -> Moments:
        """The arrays that it keeps between steps."""

    def step(
        self,
        backend: Backend,
        params: Array,
        gradient: Array,
        moments: Moments,
        rate: float,
        count: int,
    ) -> Array:
        """The parameters after step `count`, from 1. It may overwrite all three arrays."""


def _check_rate(rate: float | Schedule) -> None:
    if not callable(rate):
        number("rate", rate, positive=True)


def _descend(xp: Namespace, params: Array, gradient: Array, rate: float) -> tuple[Array]:
    params -= rate * gradient
    return (params,)


def _descend_with_momentum(
    xp: Namespace,
    nesterov: bool,
    params: Array,
    velocity: Array,
    gradient: Array,
    rate: float,
    momentum: float,
) -> tuple[Array, Array]:
    velocity *= momentum
    velocity += gradient
    params -= rate * (gradient + momentum * velocity if nesterov else velocity)
    return params, velocity


@dataclass(frozen=True)
class SGD:
    """Gradient descent, with optional momentum. `rate` is a number or a schedule."""

    rate: float | Schedule
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        _check_rate(self.rate)
        if not number("momentum", self.momentum, below=1) and self.nesterov:
            raise unexpected("momentum", "a number above 0 with nesterov=True", self.momentum)

    def start(self, backend: Backend, params: Array) -> Moments:
        return {"velocity": backend.zeros(params.shape)} if self.momentum else {}

    def step(
        self,
        backend: Backend,
        params: Array,
        gradient: Array,
        moments: Moments,
        rate: float,
        count: int,
    ) -> Array:
        if not self.momentum:
            return backend.fuse(_descend)(params, gradient, rate)[0]
        params, moments["velocity"] = backend.fuse(_descend_with_momentum, self.nesterov)(
            params, moments["velocity"], gradient, rate, float(self.momentum)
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
    rate: float,
    eps: float,
    shrink: float,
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
class Adam:
    """Adam, with decoupled weight decay (AdamW). `rate` is a number or a schedule."""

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

    def start(self, backend: Backend, params: Array) -> Moments:
        return {"first": backend.zeros(params.shape), "second": backend.zeros(params.shape)}

    def step(
        self,
        backend: Backend,
        params: Array,
        gradient: Array,
        moments: Moments,
        rate: float,
        count: int,
    ) -> Array:
        # The moments are decayed sums, not means. Folding their divisors into two scalars here
        # saves four passes over the parameters.
        beta1, beta2 = float(self.beta1), float(self.beta2)
        first_terms = (1 - beta1**count) / (1 - beta1)
        root_terms = math.sqrt((1 - beta2**count) / (1 - beta2))
        params, moments["first"], moments["second"] = backend.fuse(_adam, self.weight_decay > 0)(
            params,
            moments["first"],
            moments["second"],
            gradient,
            beta1,
            beta2,
            rate * root_terms / first_terms,
            float(self.eps) * root_terms,
            1 - rate * float(self.weight_decay),
        )
        return params
