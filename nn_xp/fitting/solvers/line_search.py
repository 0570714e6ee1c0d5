"""A line search for a step that meets the strong Wolfe conditions."""

import math
from typing import NamedTuple

from ...backend import Array
from .base import Point, Problem

_DECREASE = 1e-4
_MAX_TRIALS = 40


class _Trial(NamedTuple):
    step: float
    point: Point
    slope: float


def _cubic_minimum(a: _Trial, b: _Trial) -> float:
    """Where the cubic with both trials' losses and slopes is least; NaN if it is nowhere."""
    theta = a.slope + b.slope - 3 * (a.point.loss - b.point.loss) / (a.step - b.step)
    square = theta * theta - a.slope * b.slope
    if not 0 <= square < math.inf:
        return math.nan
    root = math.copysign(math.sqrt(square), b.step - a.step)
    divisor = b.slope - a.slope + 2 * root
    return b.step - (b.step - a.step) * (b.slope + root - theta) / divisor if divisor else math.nan


def _along(problem: Problem, start: Point, direction: Array, step: float) -> Point:
    if step == 1 and problem.is_numpy:
        return problem.at(start.params + direction, direction)
    params = problem.device.add_scaled(start.params, step, direction)
    return problem.at(params, direction, start.gradient)


def line_search(
    problem: Problem, start: Point, direction: Array, step: float, flatness: float
) -> tuple[Point, float] | None:
    """A lower point along `direction`, and the step to it; None if none can be told from `start`.

    The search ends where the slope has shrunk to `flatness` times that at the start.
    """
    # The slope at the start comes with the first trial's numbers, which saves a GPU a wait.
    ahead = None if problem.is_numpy else _along(problem, start, direction, step)
    slope = ahead.slopes[1] if ahead else problem.dot(start.gradient, direction)
    best = origin = _Trial(0.0, start, slope)
    if not -math.inf < origin.slope < 0:
        return None
    other = None  # Once it is known, a minimum lies between it and `best`.
    for _ in range(_MAX_TRIALS):
        point, ahead = ahead or _along(problem, start, direction, step), None
        slope = point.slopes[0] if point.loss < math.inf else math.nan
        trial, previous = _Trial(step, point, slope), best
        enough = start.loss + _DECREASE * step * origin.slope
        if point.loss > enough or point.loss >= best.point.loss:
            other = trial
        elif abs(slope) <= -flatness * origin.slope:
            return point, step
        else:
            other = best if slope * (step - best.step) > 0 else other
            best = trial

        if other is None:
            guess = _cubic_minimum(previous, best)
            step = min(max(guess, 1.1 * step), 10 * step) if guess > step else 4 * step
            continue
        width = other.step - best.step
        if abs(width * origin.slope) <= problem.resolution(start.loss):
            break
        share = (_cubic_minimum(best, other) - best.step) / width
        fallback = 0.5 if other.point.loss < math.inf else 0.1
        step = best.step + width * (fallback if math.isnan(share) else min(max(share, 0.1), 0.9))
        if step in (best.step, other.step):
            break
    return None if best is origin else (best.point, best.step)


def steepest_descent(problem: Problem, point: Point, flatness: float) -> tuple[Point, float] | None:
    """A search down the gradient, for when nothing is known of the curvature."""
    if not point.steepest:
        return None
    direction = point.gradient / -point.steepest  # So that its square cannot overflow.
    step = problem.dot(direction, direction) ** -0.5
    return line_search(problem, point, direction, step, flatness)
