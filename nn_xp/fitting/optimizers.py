"""Minibatch optimizers: each a typed state and a step, in ordinary array operations."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backend import Array, Namespace
from ..checks import as_array, number, per_member, require_finite, unexpected
from .schedules import Rate, checked_rate

_ARRAYS = tuple, np.ndarray


class Optimizer(ABC):
    """The base of an optimizer for `train` or a `Stepper`. Define `step`, and `init` for a state.

    Both are written for one network, in the functions of the array namespace `xp`, and a stack
    runs them for each member. `train` records the step if it can, and otherwise `result.engine`
    says why not. Keep all that changes in the state: attributes of `self` are not saved with a
    run, and a step that changes them runs eagerly, and is refused for a stack or with a
    new object on resuming.

    Args:
        rate: As in `SGD`. A subclass with its own `__init__`, such as a dataclass, sets `rate`.

    Examples:
        Adagrad (Duchi, Hazan and Singer, 2011):

        >>> from dataclasses import dataclass
        >>> @dataclass
        ... class Sums:
        ...     squares: np.ndarray
        >>> class Adagrad(nn.Optimizer):
        ...     def init(self, xp, params):
        ...         return Sums(xp.zeros_like(params))
        ...
        ...     def step(self, xp, params, gradient, state, rate):
        ...         state.squares += gradient**2
        ...         return params - rate * gradient / xp.sqrt(state.squares + 1e-20)
        >>> nn.Stepper(Adagrad(0.25), [1.0]).step([8.0])
        array([0.75])
    """

    rate: Rate
    per_layer = False
    """If true, `init` and `step` get each block of `net.layers(params)` in turn, as a matrix."""

    def __init__(self, rate: Rate) -> None:
        self.rate = rate

    def init(self, xp: Namespace, params: Array) -> Any:
        """The starting state: a mutable dataclass of arrays of any shape, or None.

        Its fields become arrays in the float type of `params`, so a step count can start as 0.
        """
        return None

    @abstractmethod
    def step(self, xp: Namespace, params: Array, gradient: Array, state: Any, rate: Array) -> Array:
        """The parameters after one step. `rate` is a 0-d array.

        Assign to the fields of `state`, or change them in place. `params` and `gradient` may be
        changed in place too.
        """

    def scalars(self, rates: Array, counts: Array) -> list[Array]:
        """What `step` gets after `state`, by default the rate alone, for many steps at once.

        The arguments and results are NumPy arrays that broadcast, and `counts` start from 1.
        """
        return [rates]

    def _operands(self) -> dict[str, Array]:
        """NumPy arrays that follow the scalars: `(members,)`, or 2-D to broadcast to the stack."""
        return {}

    def _elementwise(self) -> "Optimizer | None":
        """Itself with only the settings that `step` reads, if that is one built-in kernel."""
        return None


@dataclass
class SGDState:
    velocity: Array


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent, with optional momentum. It follows PyTorch's step for step.

    Args:
        rate: A number, or a schedule: any function of the epochs so far, fractions included. Or a
            sequence of those, with one for each member of a stack.
        momentum: The share of the velocity that is kept from step to step.
        nesterov: Whether a step looks ahead along the velocity.

    Examples:
        >>> nn.Stepper(nn.SGD(0.1), [1.0]).step([2.0])
        array([0.8])
    """

    rate: Rate
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", checked_rate(self.rate))
        if not number("momentum", self.momentum, below=1) and self.nesterov:
            raise unexpected("momentum", "a number above 0 with nesterov=True", self.momentum)

    def init(self, xp: Namespace, params: Array) -> SGDState | None:
        return SGDState(xp.zeros_like(params)) if self.momentum else None

    def step(
        self, xp: Namespace, params: Array, gradient: Array, state: SGDState | None, rate: Array
    ) -> Array:
        if state is not None:
            momentum = float(self.momentum)
            state.velocity *= momentum
            state.velocity += gradient
            gradient = gradient + momentum * state.velocity if self.nesterov else state.velocity
        params -= rate * gradient
        return params

    def _elementwise(self) -> Optimizer | None:
        return SGD(1.0, self.momentum, self.nesterov) if type(self) is SGD else None


@dataclass
class AdamState:
    """Decayed sums of the gradients and of their squares: the moments over `1 - beta`."""

    first: Array
    second: Array


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with decoupled weight decay (Loshchilov and Hutter, 2019).

    It follows PyTorch's `AdamW` step for step.

    Args:
        rate: A number, or a schedule: any function of the epochs so far, fractions included. Or a
            sequence of those, with one for each member of a stack.
        beta1: The decay of the gradient's mean, for each step.
        beta2: The decay of its mean square.
        eps: What is added to the root of that.
        weight_decay: Each step shrinks the parameters by this share, times the rate. A sequence
            has one value for each member. A 2-D NumPy array broadcasts to `(members, n_params)`,
            so `(1, n_params)` has one for each parameter, and can spare the biases.

    Examples:
        >>> nn.Stepper(nn.Adam(0.1), [1.0]).step([50.0]).round(6)
        array([0.9])
    """

    rate: Rate = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float | Sequence[float] | Array = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", checked_rate(self.rate))
        number("beta1", self.beta1, below=1)
        number("beta2", self.beta2, below=1)
        number("eps", self.eps, positive=True)
        object.__setattr__(self, "weight_decay", _checked_decay(self.weight_decay))

    def init(self, xp: Namespace, params: Array) -> AdamState:
        return AdamState(xp.zeros_like(params), xp.zeros_like(params))

    def scalars(self, rates: Array, counts: Array) -> list[Array]:
        # Folding the moments' divisors into the rate and `eps` saves four passes over them.
        beta1, beta2, decay = float(self.beta1), float(self.beta2), self.weight_decay
        first_terms = (1 - beta1**counts) / (1 - beta1)
        root_terms = np.sqrt((1 - beta2**counts) / (1 - beta2))
        scalars = [rates * root_terms / first_terms, float(self.eps) * root_terms]
        if isinstance(decay, _ARRAYS):
            return [*scalars, rates]
        return [*scalars, 1 - rates * decay] if decay else scalars

    def step(  # type: ignore[override]
        self,
        xp: Namespace,
        params: Array,
        gradient: Array,
        state: AdamState,
        rate: Array,
        eps: Array,
        *decay: Array,
    ) -> Array:
        """`rate` and `eps` are corrected for the moments' bias.

        `decay` is empty, or a factor on `params`, or the plain rate and an array of decays.
        """
        state.first *= float(self.beta1)
        state.first += gradient
        state.second *= float(self.beta2)
        state.second += gradient * gradient
        change = xp.sqrt(state.second)
        change += eps
        change = state.first / change
        change *= rate
        if decay:
            params *= decay[0] if len(decay) == 1 else 1.0 - decay[0] * decay[1]
        params -= change
        return params

    def _operands(self) -> dict[str, Array]:
        decay = self.weight_decay
        return {"weight_decay": np.array(decay)} if isinstance(decay, _ARRAYS) else {}

    def _elementwise(self) -> Optimizer | None:
        return Adam(beta1=self.beta1, beta2=self.beta2) if type(self) is Adam else None


@dataclass(frozen=True)
class Projected(Optimizer):
    """`SGD` or `Adam`, with the parameters clipped to their bounds after each step."""

    inner: Optimizer
    bounds: Array = None  # (2, n_params): the lower and the upper ones.

    @property
    def rate(self) -> Rate:  # type: ignore[override]
        return self.inner.rate

    def init(self, xp: Namespace, params: Array) -> Any:
        return self.inner.init(xp, params)

    def scalars(self, rates: Array, counts: Array) -> list[Array]:
        return self.inner.scalars(rates, counts)

    def step(
        self, xp: Namespace, params: Array, gradient: Array, state: Any, *rest: Array
    ) -> Array:
        *own, lower, upper = rest
        params = self.inner.step(xp, params, gradient, state, *own)
        return xp.minimum(xp.maximum(params, lower), upper)

    def _operands(self) -> dict[str, Array]:
        return self.inner._operands() | {"lower": self.bounds[:1], "upper": self.bounds[1:]}

    def _elementwise(self) -> Optimizer | None:
        kernel = self.inner._elementwise()
        return kernel and Projected(kernel)


def projected(optimizer: Optimizer, bounds: Array | None) -> Optimizer:
    return optimizer if bounds is None else Projected(optimizer, bounds)


def _checked_decay(decay: Any) -> Any:
    if not (isinstance(decay, np.ndarray) and decay.ndim == 2 and decay.size):
        return per_member("weight_decay", decay)
    decay = as_array("weight_decay", decay).astype(float)
    require_finite("weight_decay", decay)
    number("weight_decay", float(decay.min()))
    return decay
