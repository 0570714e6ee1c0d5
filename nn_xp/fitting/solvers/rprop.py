"""Resilient backpropagation."""

import math
from dataclasses import dataclass
from functools import partial

from ...activations import positive
from ...backend import Array, Namespace, eager_engine
from ...checks import number
from ..states import Vector
from .base import Point, Problem, Solver

_GROW, _SHRINK = 1.2, 0.5
_MAX_RETREATS = 60


@dataclass(frozen=True)
class State:
    """Each parameter's last step."""

    sizes: Vector
    signs: Vector


def _adapt(xp: Namespace, eps: float, *arguments: Array) -> tuple[Array, Array, Array]:
    """A kernel for the new sizes and signs, and the part of a step uphill that is not rounding."""
    params, gradient, sizes, old_signs, most = arguments[3:]
    signs = positive(xp, gradient) - positive(xp, -gradient)
    agreement = signs * old_signs
    flips = xp.minimum(agreement, 0.0)
    # These are _SHRINK, 1 or _GROW. On so irregular a pattern, `where` is far slower.
    factors = 1 + (_GROW - 1) * agreement + (2 - _GROW - _SHRINK) * flips
    # A step below a parameter's last bit could never grow back, and gains nothing.
    last_bits = eps * xp.abs(params)
    sizes = xp.maximum(xp.minimum(sizes * factors, most), last_bits)
    return sizes, signs + signs * flips, signs * sizes * positive(xp, sizes - 2 * last_bits)


@dataclass(frozen=True)
class Rprop(Solver):
    """iRprop-: each parameter has a step size, which grows while its gradient keeps its sign.

    It uses signs alone, so it copes with kinks and bad scaling. Its loss may rise in a step.

    Args:
        first_step: Every parameter's step size at the start.
        max_step: The most that a step size grows to.

    Examples:
        >>> objective = nn.Objective(nn.MLP((1, 1)), [[0.0], [1.0]], [1.0, 3.0])
        >>> nn.minimize(objective, [0.0, 0.0], nn.Rprop()).params.round(4)
        array([1., 2.])
    """

    first_step: float = 0.01
    max_step: float = 50.0
    state_type = State

    def __post_init__(self) -> None:
        number("first_step", self.first_step, positive=True)
        number("max_step", self.max_step, positive=True)

    def step(
        self, problem: Problem, point: Point, state: State | None
    ) -> tuple[Point, State] | None:
        device, shape = problem.device, point.params.shape
        if state:
            old = state.sizes, state.signs, float(self.max_step)
        else:
            old = device.zeros(shape) + float(self.first_step), device.zeros(shape), math.inf
        if device.on_host:
            adapt = partial(_adapt, device.xp, device.eps, None, None, None)
        else:
            outs = map(device.empty, [shape] * 3)
            adapt = partial(eager_engine(device).fuse(_adapt, device.eps), *outs)
        sizes, signs, useful = adapt(point.params, point.gradient, *old)
        if problem.dot(useful, point.gradient) <= 0.01 * problem.resolution(point.loss):
            return None
        for _ in range(_MAX_RETREATS):
            new = problem.at(point.params - signs * sizes)
            if new.loss < math.inf:
                return new, State(sizes, signs)
            sizes = sizes * _SHRINK
        return None
