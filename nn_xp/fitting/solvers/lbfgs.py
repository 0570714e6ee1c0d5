"""Limited-memory BFGS."""

from dataclasses import dataclass

from ...backend import Array
from ...checks import whole_number
from .base import Memory, Point, Problem, Solver, dot
from .line_search import line_search, steepest_descent

_FLATNESS = 0.9


@dataclass(frozen=True)
class LBFGS(Solver):
    """Quasi-Newton steps from the last `memory` changes of the gradient, with a line search.

    The first choice for a smooth network that is too large for `LevenbergMarquardt`.
    """

    memory: int = 20

    def __post_init__(self) -> None:
        whole_number("memory", self.memory)

    def step(self, problem: Problem, point: Point, memory: Memory) -> tuple[Point, Memory] | None:
        pairs, found = memory.get("pairs", []), None
        if pairs:
            found = line_search(problem, point, _direction(pairs, point.gradient), 1.0, _FLATNESS)
        if found is None:
            pairs, found = [], steepest_descent(problem, point, _FLATNESS)
        if found is None:
            return None
        new = found[0]
        move, change = new.params - point.params, new.gradient - point.gradient
        curvature, square = dot(move, change), dot(change, change)
        if square > 0 and curvature > problem.backend.eps * abs(dot(move, point.gradient)):
            pairs = [*pairs, [move, change, curvature, curvature / square]][-self.memory :]
        return new, {"pairs": pairs}


def _direction(pairs: list[list[Array]], gradient: Array) -> Array:
    """The two-loop recursion. Its scalars stay on the device."""
    direction, shares = -gradient, []
    for move, change, curvature, _ in reversed(pairs):
        shares.append((move @ direction) / curvature)
        direction -= shares[-1] * change
    direction *= pairs[-1][3]
    for move, change, curvature, _ in pairs:
        direction += (shares.pop() - (change @ direction) / curvature) * move
    return direction
