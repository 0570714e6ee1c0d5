"""Full-batch training."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..backend import Array, Backend, to_numpy
from ..checks import number, unexpected, whole_number
from ..evaluation import Evaluator
from ..objective import Objective
from ..posterior import Posterior
from ..result import Result, Stop
from .driver import Callback, Run, Saver, Validation, resumed_state
from .record import Iteration, Judge
from .solvers.base import Problem, Solver


def minimize(
    objective: Objective,
    params: Array | Result,
    solver: Solver,
    *,
    max_steps: int = 1000,
    tol: float = 1e-10,
    seed: int = 0,
    validation: Validation = None,
    patience: int | None = None,
    callback: Callback | None = None,
    checkpoint: Saver | None = None,
    progress: bool | None = None,
) -> Result:
    """Minimize from `params`, or go on from a `Result` for up to `max_steps` more.

    It stops early once no entry of the gradient exceeds `tol`, or no step lowers the loss at this
    precision; `result.stopped` says which. The members of a stack are independent restarts. The
    other arguments, and Ctrl-C, work as in `train`, with steps for epochs.
    """
    run = Run(
        objective,
        start=params,
        iterations=whole_number("max_steps", max_steps, least=0),
        unit="steps",
        seed=seed,
        validation=validation,
        patience=patience,
        callback=callback,
        checkpoint=checkpoint,
        progress=progress,
    )
    if not isinstance(solver, Solver):
        expected = "one such as LBFGS() or LevenbergMarquardt(); SGD and Adam go to train"
        raise unexpected("solver", expected, repr(solver))
    tol = number("tol", tol)
    return run.go({"solver": solver, "tol": tol}, lambda *start: _Steps(solver, tol, *start))


class _Steps:
    """The members step in turn, since each has its own line search and its own end."""

    def __init__(
        self, solver: Solver, tol: float, objective: Objective, backend: Backend, start: Result
    ) -> None:
        self.solver, self.tol, self.backend, self.xp = solver, tol, backend, backend.xp
        self.name, self.stack = solver.name, tuple(start.params.shape[:-1])
        state = resumed_state(start, self.name)
        starts = self._unstack(state.get("params", start.params))
        self.memories = list(state.get("memories", [{}] * len(starts)))
        shared = None if objective.data.members else Problem(objective, backend)
        self.problems = [
            shared or Problem(objective.member(i), backend) for i in range(len(starts))
        ]
        self.points = list(map(solver.start, self.problems, starts, self.memories))
        if any(point.loss == math.inf for point in self.points):
            raise FloatingPointError(
                f"the objective or its gradient overflows {backend.precision} at the start. "
                "Scale x and y to about unit size"
            )
        self.ended: dict[int, Stop] = {}

    def _unstack(self, params: Array) -> list[Array]:
        return [params[i, :] for i in range(params.shape[0])] if self.stack else [params]

    def _stack(self, arrays: list[Array]) -> Array:
        return self.xp.stack(arrays) if self.stack else arrays[0]

    def judge(self, validation: Objective) -> Judge:
        evaluator = Evaluator(validation, self.backend, self.stack)
        return lambda params: to_numpy(evaluator.mean_cost(params))

    def iterate(self, done: int, report: Callable[[float], None]) -> Iteration | Stop:
        for i, problem in enumerate(self.problems):
            if i in self.ended:
                continue
            if self.points[i].steepest <= self.tol and self.solver.is_settled(self.memories[i]):
                self.ended[i] = Stop.CONVERGED
            elif found := self.solver.step(problem, self.points[i], self.memories[i]):
                self.points[i], self.memories[i] = found
            else:
                self.ended[i] = Stop.PRECISION
        if len(self.ended) == len(self.problems):
            return Stop.PRECISION if Stop.PRECISION in self.ended.values() else Stop.CONVERGED
        params = self._stack([point.params for point in self.points])
        losses = np.reshape([point.loss for point in self.points], self.stack)
        state = {"method": self.name, "params": params, "memories": list(self.memories)}
        return Iteration(params, losses, state)

    def finish(self, result: Result) -> Result:
        members = self._unstack(result.params)
        parts = list(map(self.solver.posterior, self.problems, members, self.memories))
        if not parts[0]:
            return result
        arrays = {name: self._stack([part[name] for part in parts]) for name in parts[0]}
        return replace(result, posterior=Posterior(result.net, **arrays))
