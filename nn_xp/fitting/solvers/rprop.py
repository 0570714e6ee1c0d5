"""Resilient backpropagation."""

import math
from dataclasses import dataclass

from ...activations import positive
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
        device, xp = problem.device, problem.device.xp
        signs = positive(xp, point.gradient) - positive(xp, -point.gradient)
        sizes = state.sizes if state else device.zeros(signs.shape) + float(self.first_step)
        if state:
            agreement = signs * state.signs
            flips = xp.minimum(agreement, 0.0)
            # These are _SHRINK, 1 or _GROW. On so irregular a pattern, `where` is far slower.
            factors = 1 + (_GROW - 1) * agreement + (2 - _GROW - _SHRINK) * flips
            sizes, signs = xp.minimum(sizes * factors, float(self.max_step)), signs + signs * flips
        # A step below a parameter's last bit could never grow back, and gains nothing.
        last_bits = device.eps * xp.abs(point.params)
        sizes = xp.maximum(sizes, last_bits)
        useful = sizes * positive(xp, sizes - 2 * last_bits)
        if problem.dot(useful, xp.abs(point.gradient)) <= 0.01 * problem.resolution(point.loss):
            return None
        for _ in range(_MAX_RETREATS):
            new = problem.at(point.params - signs * sizes)
            if new.loss < math.inf:
                return new, State(sizes, signs)
            sizes = sizes * _SHRINK
        return None
