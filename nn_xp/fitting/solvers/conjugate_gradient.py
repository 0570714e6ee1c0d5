"""Nonlinear conjugate gradients."""

from dataclasses import dataclass

from ..states import Vector
from .base import Point, Problem, Solver
from .line_search import line_search, steepest_descent

# Directions stay conjugate only if the line searches are fairly exact.
_FLATNESS = 0.1


@dataclass(frozen=True)
class State:
    """Of the last step."""

    gradient: Vector  # At its start.
    direction: Vector
    gain: float  # The change of the loss that this gradient predicted.


@dataclass(frozen=True)
class ConjugateGradient(Solver):
    """Polak-Ribière+ directions, with a line search.

    It keeps two vectors where `LBFGS` keeps forty, and needs more evaluations.

    Examples:
        >>> objective = nn.Objective(nn.MLP((1, 1)), [[0.0], [1.0]], [1.0, 3.0])
        >>> nn.minimize(objective, [0.0, 0.0], nn.ConjugateGradient()).params.round(4)
        array([1., 2.])
    """

    state_type = State

    def step(
        self, problem: Problem, point: Point, state: State | None
    ) -> tuple[Point, State] | None:
        gradient, found, dot = point.gradient, None, problem.dot
        if state:
            old = state.gradient
            square, change = problem.dots((old, old), (gradient, gradient - old))
        if state and square:
            direction = max(0.0, change / square) * state.direction - gradient
            slope = dot(gradient, direction)
            if slope < 0:  # The first trial expects the same gain as the last step had.
                found = line_search(problem, point, direction, state.gain / slope, _FLATNESS)
        if found is None:
            direction, found = -gradient, steepest_descent(problem, point, _FLATNESS)
        if found is None:
            return None
        gain = dot(gradient, found[0].params - point.params)
        return found[0], State(gradient, direction, gain)
