"""What a solver is given, and what it has to provide."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from ...backend import Array, Device
from ...objective import Evaluator, Function, Objective, backpropagation
from ...result import Stop
from ..states import Tree, from_tree
from ..trainable import Trainable

# BLAS gives a larger product to its threads, which then spin on the cores that the gradient needs.
_MOST_COLUMNS, _MOST_ENTRIES = 2**13, 40 * 2**13


class Point(NamedTuple):
    params: Array  # The trainable ones.
    loss: float  # Infinite wherever the loss or the gradient is not finite.
    gradient: Array
    steepest: float  # The size of the gradient's largest entry.
    slopes: Sequence[float] = ()  # Those that `Problem.at` was asked for.


class Problem:
    """One vector's objective, as a function of its trainable part. `start` has the rest.

    Vectors stay on the device; only scalars reach the host.
    """

    def __init__(
        self, objective: Objective | Function, device: Device, trainable: Trainable, start: Array
    ) -> None:
        self.objective, self.device = objective, device
        self.trainable, self.start, self._scale = trainable, start, None
        self.is_numpy = device.on_host and device.in_place
        self._backpropagates = getattr(objective, "gradient_function", None) is backpropagation
        self._most_uncut = _MOST_ENTRIES if trainable.count <= _MOST_COLUMNS else 0

    @cached_property
    def evaluator(self) -> Evaluator:
        assert isinstance(self.objective, Objective)
        return Evaluator(self.objective, self.device)

    def starting_at(self, start: Array) -> "Problem":
        """The problem of another member, which shares this one's buffers."""
        other = copy.copy(self)
        other.start = start
        if isinstance(self.objective, Objective):
            other.evaluator = self.evaluator
        return other

    def in_units_of(self, scale: Array) -> "Problem":
        """The same as a function of `params / scale`."""
        other = copy.copy(self)
        other._scale = scale
        return other

    def whole(self, params: Array) -> Array:
        return self.trainable.whole(self._scaled(params), self.start)

    def _scaled(self, vector: Array) -> Array:
        return vector if self._scale is None else vector * self._scale

    def at(self, params: Array, direction: Array = None, other: Array = None) -> Point:
        """Its `slopes` are along `direction`: the gradient's, and but for NumPy the `other`'s."""
        if self.is_numpy:
            loss, gradient = self._value_and_gradient(self.whole(params))
            gradient = self._scaled(self.trainable.part(gradient))
            steepest = self.device.peak(gradient)
            slopes = [] if direction is None else [self.dot(gradient, direction)]
        else:
            loss, gradient, (*slopes, steepest) = self._fetched(params, direction, other)
        loss, steepest = float(loss), float(steepest)
        is_finite = math.isfinite(loss) and math.isfinite(steepest)
        return Point(params, loss if is_finite else math.inf, gradient, steepest, slopes)

    def _fetched(self, params: Array, direction: Array, other: Array) -> tuple[Array, ...]:
        """The loss, the gradient, and its slopes and its peak, for one wait on a GPU."""
        whole, is_total = self.whole(params), self._backpropagates
        evaluate = self.evaluator.total_and_gradient if is_total else self._value_and_gradient
        loss, gradient = evaluate(whole)
        gradient = self._scaled(self.trainable.part(gradient))
        dots = [(a, direction) for a in (gradient, other) if not (a is None or direction is None)]
        if not is_total:
            return loss, gradient, map(float, self.device.fetch((), dots, [gradient]))
        # The host takes the mean and adds the penalty, which saves three launches.
        factor, pairs = self.evaluator.penalty_terms(whole)
        total, *found = self.device.fetch([loss], pairs + dots, [gradient])
        loss = total / self.evaluator.data.whole.rows + (factor * found.pop(0) if pairs else 0)
        return loss, gradient, map(float, found)

    def _value_and_gradient(self, params: Array) -> tuple[Array, Array]:
        objective = self.objective
        if isinstance(objective, Function):
            if self.device.all_finite(params):
                with suppress(FloatingPointError):  # As a network raises, for a step too far.
                    return objective.value_and_gradient(params)
            return math.inf, params
        if self._backpropagates:
            return self.evaluator.value_and_gradient(params)
        loss = self.evaluator.value(params)
        return loss, objective.gradient(params) if math.isfinite(float(loss)) else params

    def dot(self, vectors: Array, vector: Array) -> Any:
        """`vectors @ vector` on the host: a float for one vector, and an array for rows of them."""
        if not self.is_numpy:
            (total,) = self.device.fetch(dots=[(vectors, vector)])
        elif vectors.size > self._most_uncut:
            total = sum(vectors[..., block] @ vector[block] for block in _blocks(vectors))
        else:  # A call of NumPy's `dot` takes half as long as one of `@`.
            total = vectors.dot(vector)
        return total if vectors.ndim > 1 else float(total)

    def dots(self, first: tuple[Array, Array], second: tuple[Array, Array]) -> Sequence[Any]:
        """Two of those, for one wait on a GPU."""
        if self.is_numpy:
            return self.dot(*first), self.dot(*second)
        return [a if a.ndim else float(a) for a in self.device.fetch(dots=[first, second])]

    def mixture(self, weights: Array, vectors: Array) -> Array:
        """`weights @ vectors`, for weights on the host."""
        if not self.is_numpy:
            return self.device.matmul(self.device.send(weights[None, :]), vectors)[0, :]
        if vectors.size > self._most_uncut:
            return self.device.xp.concat([weights @ vectors[:, each] for each in _blocks(vectors)])
        return weights.dot(vectors)

    def resolution(self, loss: float) -> float:
        """The least change of this loss that is not just rounding."""
        return self.device.eps * abs(loss)


def _blocks(vectors: Array) -> list[slice]:
    width = min(_MOST_COLUMNS, math.ceil(_MOST_ENTRIES * vectors.shape[-1] / vectors.size))
    return [slice(i, i + width) for i in range(0, vectors.shape[-1], width)]


class Descent(ABC):
    """One member's run."""

    problem: Problem
    point: Point
    state: Any  # None before the first step.

    @property
    def params(self) -> Array:
        """All of them, as the user has them."""
        return self.problem.whole(self.point.params)

    @abstractmethod
    def step(self) -> Stop | None:
        """Move to the next point, whose loss is finite, or say why there is none."""

    def posterior(self, params: Array) -> dict[str, Array]:
        """The arrays of a `Posterior` around `params`, if this run gives one."""
        return {}


class Solver(ABC):
    state_type: ClassVar[type]
    """A frozen dataclass of what it carries from step to step. Its fields' names are in files."""

    @property
    def name(self) -> str:
        """Solvers of one name can go on from each other's state."""
        return type(self).__name__

    def require_suitable(self, problem: Problem) -> None:  # noqa: B027
        """Raise if it cannot solve this problem."""

    def begin(self, problem: Problem, saved: Tree, tol: float) -> Descent:
        """The run from the problem's start. `saved` is its state, and empty for a new run."""
        return _UntilFlat(self, problem, saved, tol)

    @abstractmethod
    def step(self, problem: Problem, point: Point, state: Any) -> tuple[Point, Any] | None:
        """The next point, whose loss is finite, and state; or None if nothing can be gained."""


class _UntilFlat(Descent):
    def __init__(self, solver: Solver, problem: Problem, saved: Tree, tol: float) -> None:
        self._solver, self._tol, self.problem = solver, tol, problem
        self.state = from_tree(solver.state_type, saved, problem.trainable.count)
        self.point = problem.at(problem.trainable.part(problem.start))

    def step(self) -> Stop | None:
        if self.point.steepest <= self._tol:
            return Stop.CONVERGED
        found = self._solver.step(self.problem, self.point, self.state)
        if found is None:
            return Stop.PRECISION
        self.point, self.state = found
        return None
