"""Full-batch training."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ..backend import Array, Device
from ..checks import number, unexpected, whole_number
from ..files import Checkpoint
from ..objective import Function, Objective, ValueAndGradient, as_objective
from ..posterior import Posterior
from ..result import Result, Stop
from .checkpointing import Callback
from .driver import Run, Validation, resumed_state
from .history import Iteration, Validate, eager_validation
from .solvers.base import Problem, Solver
from .solvers.rescaling import Rescaling
from .states import as_tree
from .trainable import Trainable


def minimize(
    objective: Objective | ValueAndGradient,
    params: Array | Result,
    solver: Solver,
    *,
    max_steps: int = 1000,
    tol: float = 1e-10,
    trainable: Array = None,
    seed: int = 0,
    validation: Validation = None,
    patience: int | None = None,
    callback: Callback | None = None,
    checkpoint: Checkpoint | None = None,
    progress: bool | None = None,
) -> Result:
    """Minimize over all the rows at once, which is far more precise than `train`.

    Args:
        objective: An `Objective`, or any `function(params)` that returns `(value, gradient)`. A
            function gets a copy of one member's vector, and has no `validation` or `checkpoint`.
        params: The start, `(n_params,)`, or `(members, n_params)` for independent restarts. Or a
            `Result` to go on from.
        solver: `LevenbergMarquardt()`, `LBFGS()`, `ConjugateGradient()` or `Rprop()`.
        max_steps: The most steps in this call. It also ends where no step lowers the loss.
        tol: It ends once no entry of the gradient exceeds this.
        trainable: Booleans, `(n_params,)`. Where they are false, parameters keep their bits.
        seed: Fixes the validation split.
        validation: As in `train`, with steps for epochs.
        patience: Stop after this many steps without a lower validation cost.
        callback: Called with the `Result` after each step. To stop, it returns True or a `Stop`.
        checkpoint: A `Checkpoint`, to keep the run in a file.
        progress: Whether to show a bar. None shows one on a terminal when the run is long.

    Returns:
        The run. An exception that ends it, Ctrl-C included, has the finished steps as `result`.

    Examples:
        >>> objective = nn.Objective(nn.MLP((1, 1)), [[0.0], [1.0]], [1.0, 3.0])
        >>> nn.minimize(objective, [0.0, 0.0], nn.LBFGS()).params.round(6)
        array([1., 2.])
    """
    run = Run(
        as_objective(objective),
        start=params,
        iterations=whole_number("max_steps", max_steps, least=0),
        unit="steps",
        trainable=trainable,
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
    return run.go({"solver": solver}, partial(_Steps, solver, tol), limits={"tol": tol})


class _Steps:
    """The members step in turn, since each has its own line search and its own end."""

    def __init__(
        self,
        solver: Solver,
        tol: float,
        objective: Objective | Function,
        device: Device,
        start: Result,
        trainable: Trainable,
    ) -> None:
        self.device, self.stack = device, tuple(start.params.shape[:-1])
        state = resumed_state(start, solver.name)
        starts = self._unstack(
            trainable.with_frozen(state.get("params", start.params), start.params)
        )
        # A solver's state is of the trainable parameters alone.
        self.state = {"method": solver.name, "trainable": trainable.digest}
        is_same = state.get("trainable") == trainable.digest
        saved = state.get("memories", [{}] * len(starts)) if is_same else [{}] * len(starts)
        if not isinstance(saved, list) or len(saved) != len(starts):
            raise unexpected("state['memories']", f"a list of {len(starts)}", "otherwise")

        if isinstance(objective, Objective) and (objective.data.members or np.ndim(objective.l2)):
            problems = [
                Problem(objective.member(i), device, trainable, own) for i, own in enumerate(starts)
            ]
        else:
            problems = list(map(Problem(objective, device, trainable, None).starting_at, starts))
        solver.require_suitable(problems[0])
        begin = partial(Rescaling, solver) if isinstance(objective, Function) else solver.begin
        self.members = [begin(*each, tol) for each in zip(problems, saved, strict=True)]
        if any(member.point.loss == math.inf for member in self.members):
            message = f"the objective or its gradient overflows {device.precision} at the start. "
            if isinstance(objective, Objective) and objective.has_equations:
                message += (
                    "A residual may be undefined for the starting outputs, as sqrt(u) is below 0. "
                )
            raise FloatingPointError(message + "Scale x and y to about unit size")
        self.ended: list[Stop | None] = [None] * len(starts)

    def _unstack(self, params: Array) -> list[Array]:
        return [params[i, :] for i in range(params.shape[0])] if self.stack else [params]

    def _stack(self, arrays: list[Array]) -> Array:
        return self.device.xp.stack(arrays) if self.stack else arrays[0]

    def validator(self, validation: Objective) -> Validate:
        return eager_validation(validation, self.device, self.stack)

    def iterate(self, done: int, report: Callable[[float], None]) -> Iteration | Stop:
        ended, whole, losses, states = self.ended, [], [], []
        for i, member in enumerate(self.members):
            ended[i] = ended[i] or member.step()
            whole.append(member.params)
            losses.append(member.point.loss)
            states.append(member.state)
        if all(ended):
            return Stop.PRECISION if Stop.PRECISION in ended else Stop.CONVERGED
        params = self._stack(whole)
        return Iteration(
            params,
            losses if self.stack else losses[0],
            lambda: self.state | {"params": params, "memories": list(map(as_tree, states))},
        )

    def finish(self, result: Result) -> Result:
        pairs = zip(self.members, self._unstack(result.params), strict=True)
        parts = [member.posterior(params) for member, params in pairs]
        if not parts[0]:
            return result
        arrays = {name: self._stack([part[name] for part in parts]) for name in parts[0]}
        return replace(result, posterior=Posterior(result.net, **arrays))
