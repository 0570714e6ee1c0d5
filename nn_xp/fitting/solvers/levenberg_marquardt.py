"""Levenberg-Marquardt."""

from dataclasses import dataclass

from ...activations import curvature_of
from ...checks import unexpected
from ...gradcheck import numerical_gradient
from ...objective import Objective, backpropagation
from ...objective.gauss_newton import residual_count
from ..states import Tree
from .base import Descent, Point, Problem, Solver
from .bayesian import BayesianFit
from .damping import damped_step

MAX_SIZE = 5000  # Of the matrix that is factored.
_CORRECTIONS = 16


def require_small(name: str, parameters: int, residuals: int, advice: str) -> None:
    if min(parameters, residuals) > MAX_SIZE:
        expected = f"at most {MAX_SIZE:,} parameters or residuals for Levenberg-Marquardt"
        found = f"{parameters:,} parameters and {residuals:,} residuals; {advice}"
        raise unexpected(name, expected, found)


@dataclass(frozen=True)
class State:
    damping: float


@dataclass(frozen=True)
class LevenbergMarquardt(Solver):
    """Damped Gauss-Newton steps: the most precise solver for a small network, or for few rows.

    A step factors a matrix with a row for each trainable parameter or for each residual, whichever
    are fewer. Of those there may be 5,000. There is a residual for each row and output, and for
    each derivative target. Equations have one for each point and miss.

    Args:
        bayesian: Whether the evidence sets a prior for each input's weights and a noise level for
            each output. The data may then be in any units, and the result has a `Posterior`.

    Examples:
        >>> objective = nn.Objective(nn.MLP((1, 1)), [[0.0], [1.0]], [1.0, 3.0])
        >>> nn.minimize(objective, [0.0, 0.0], nn.LevenbergMarquardt()).params.round(4)
        array([1., 2.])
    """

    bayesian: bool = False
    state_type = State

    @property
    def name(self) -> str:
        return f"LevenbergMarquardt(bayesian={bool(self.bayesian)})"

    def require_suitable(self, problem: Problem) -> None:
        objective, count = problem.objective, problem.trainable.count
        if not isinstance(objective, Objective):
            expected = "an Objective for LevenbergMarquardt, which needs each row's Jacobian"
            raise unexpected("objective", expected, "a function; use LBFGS()")
        if objective.gradient_function not in (backpropagation, numerical_gradient):
            expected = "backpropagation for LevenbergMarquardt, which takes its own derivatives"
            found = "another function; to freeze parameters, use trainable="
            raise unexpected("gradient", expected, found)
        if self.bayesian and objective.has_equations:
            raise unexpected("bayesian", "False for equations, which have no noise level", True)
        require_small("net", count, residual_count(problem.evaluator), "use L-BFGS, LBFGS()")
        curvature_of(objective.cost, "LevenbergMarquardt (LBFGS and Rprop do not)")

    def begin(self, problem: Problem, saved: Tree, tol: float) -> Descent:
        if self.bayesian and isinstance(problem.objective, Objective):
            return BayesianFit(problem.objective, problem, saved, tol)
        return super().begin(problem, saved, tol)

    def step(
        self, problem: Problem, point: Point, state: State | None
    ) -> tuple[Point, State] | None:
        found = damped_step(
            problem, point, state.damping if state else None, corrections=_CORRECTIONS
        )
        return found and (found[0], State(found[1]))
