"""What a solver is given, and what it has to provide."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeAlias

from ...backend import Array, Backend
from ...evaluation import Evaluator
from ...objective import Objective, backpropagation

# What a solver carries from step to step: arrays, lists of them and numbers. Never changed.
Memory: TypeAlias = dict[str, Any]


class Point(NamedTuple):
    params: Array
    loss: float  # Infinite wherever the loss or the gradient is not finite.
    gradient: Array
    steepest: float  # The size of the gradient's largest entry.


class Problem:
    """One network's objective on a back end. Vectors stay there; only scalars reach the host."""

    def __init__(self, objective: Objective, backend: Backend) -> None:
        self.objective, self.backend = objective, backend
        self.evaluator = Evaluator(objective, backend)

    def with_l2(self, l2: float) -> "Problem":
        return Problem(self.objective.replace(l2=l2), self.backend)

    def at(self, params: Array) -> Point:
        if self.objective.gradient_function is backpropagation:
            loss, gradient = self.evaluator.value_and_gradient(params)
        else:
            loss = self.evaluator.value(params)
            gradient = self.objective.gradient(params) if math.isfinite(float(loss)) else params
        xp = self.backend.xp
        loss, steepest = float(loss), float(xp.max(xp.abs(gradient)))
        is_finite = math.isfinite(loss) and math.isfinite(steepest)
        return Point(params, loss if is_finite else math.inf, gradient, steepest)

    def resolution(self, loss: float) -> float:
        """The least change of this loss that is not just rounding."""
        return self.backend.eps * abs(loss)


class Solver(ABC):
    @property
    def name(self) -> str:
        """Solvers of one name can go on from each other's memory."""
        return type(self).__name__

    def start(self, problem: Problem, params: Array, memory: Memory) -> Point:
        """The point to step from. `memory` is empty unless the run is resumed."""
        return problem.at(params)

    @abstractmethod
    def step(self, problem: Problem, point: Point, memory: Memory) -> tuple[Point, Memory] | None:
        """The next point, whose loss is finite, or None if there is no progress to be made."""

    def is_settled(self, memory: Memory) -> bool:
        """Whether a flat gradient means the end. It does not while the penalty still changes."""
        return True

    def posterior(self, problem: Problem, params: Array, memory: Memory) -> dict[str, Array]:
        """The arrays of a `Posterior` around `params`, if this solver gives one."""
        return {}
