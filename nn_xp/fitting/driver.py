"""The loop that `train` and `minimize` share: history, validation, stopping and progress."""

import reprlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np

from ..backend import Array, Device, to_numpy
from ..checks import number, unexpected, whole_number
from ..costs import cost_for
from ..data import ArrayData
from ..files import Checkpoint
from ..objective import Function, Objective
from ..result import Result, Stop, map_arrays
from .checkpointing import Callback, checkpointing
from .history import History, Iteration, Validate
from .progress import Progress
from .trainable import Trainable, checked_mask

Validation: TypeAlias = Objective | tuple[Array, ...] | float | None


class Method(Protocol):
    """The epochs of an optimizer, or the steps of a solver."""

    def iterate(self, done: int, report: Callable[[float], None]) -> Iteration | Stop:
        """Run one iteration after `done` others. `report` takes the fraction that is finished."""

    def validator(self, validation: Objective) -> Validate: ...

    def finish(self, result: Result) -> Result: ...


@dataclass
class Run:
    """The settings that `train` and `minimize` have in common."""

    objective: Objective | Function
    start: Array | Result
    iterations: int
    unit: str
    trainable: Array
    seed: int
    validation: Validation
    patience: int | None
    callback: Callback | None
    checkpoint: Checkpoint | None
    progress: bool | None
    changes_state: bool = True  # The method may write to the arrays of the starting state.

    def go(
        self,
        settings: dict[str, object],
        begin: Callable[..., Method],
        limits: dict[str, object] | None = None,
    ) -> Result:
        """`begin(objective, device, start, trainable)` makes the method.

        `settings` shape its iterations, and `limits` only say when they end.
        """
        comm = self.objective.comm
        with comm.guarded(), ExitStack() as contexts:
            self._check()
            comm.agree(settings | (limits or {}) | self._shared_settings())
            device, result = self._starting_point()
            contexts.enter_context(device.active())
            *members, size = result.params.shape
            trainable = Trainable(device, checked_mask(self.trainable, size), size)
            settings = settings | {"trainable": trainable.digest}
            comm.agree({"trainable": trainable.digest})
            # A resumed run keeps its split, or it would be validated on rows that it has seen.
            split = {"split_seed": result.state.get("split_seed", int(self.seed))}
            objective, held_out = self._split(tuple(members), split["split_seed"])
            try:
                keep, self.callback = contexts.enter_context(
                    checkpointing(
                        self.checkpoint, result, objective, held_out, settings, self.callback
                    )
                )
                method = begin(objective, device, result, trainable)
                validator = method.validator(held_out) if held_out else None
            except KeyboardInterrupt as error:  # Compiling takes long enough to be caught in.
                vars(error)["result"] = replace(result, stopped=Stop.INTERRUPTED)
                raise
            history = History(device, result, validator, self.patience, split)
            return self._loop(method, history, keep, _labels(objective, held_out))

    def _shared_settings(self) -> dict[str, object]:
        is_fraction = isinstance(self.validation, float)
        return {
            self.unit: self.iterations,
            "seed": self.seed,
            "patience": self.patience,
            "validation": self.validation if is_fraction else self.validation is not None,
        }

    def _check(self) -> None:
        whole_number("seed", self.seed, least=0)
        for name in ("validation", "checkpoint") * isinstance(self.objective, Function):
            if getattr(self, name) is not None:
                raise unexpected(
                    name, "None, as the objective is a function", "one; use a callback"
                )
        if self.patience is not None:
            whole_number("patience", self.patience)
            if self.validation is None:
                raise unexpected("validation", "a validation set, which patience needs", None)
        if self.callback is not None and not callable(self.callback):
            raise unexpected("callback", "a function of the Result", repr(self.callback))
        if self.checkpoint is not None and not isinstance(self.checkpoint, Checkpoint):
            raise unexpected("checkpoint", "a Checkpoint", repr(self.checkpoint))

    def _starting_point(self) -> tuple[Device, Result]:
        objective, start = self.objective, self.start
        if not isinstance(start, Result):
            start = Result(objective.net, start)
        if start.net != objective.net:
            wanted, found = (each.net or "a function" for each in (objective, start))
            raise unexpected("params", f"a Result of {wanted}", f"one of {found}")
        device, params = objective.checked(start.params)
        objective.comm.agree({"params": (tuple(params.shape), device.precision)})
        if objective.comm.size > 1:
            start = replace(start, params=params)
            # The network stays behind, since a custom activation may not pickle.
            own = start.moved(to_numpy)
            sent = own.params, own.history, own.stopped, own.state
            start = Result(start.net, *objective.comm.from_first(sent))
            params = start.params
        state = map_arrays(partial(device.floats, copy=self.changes_state), start.state)
        return device, Result(
            start.net, device.floats(params, copy=True), start.history, state=state
        )

    def _split(
        self, stack: tuple[int, ...], seed: int
    ) -> tuple[Objective | Function, Objective | None]:
        """The objectives to train on and to validate on."""
        objective, validation = self.objective, self.validation
        if validation is None or isinstance(objective, Function):
            return objective, None
        if isinstance(validation, float):
            share = number("validation", validation, below=1, positive=True)
            count = objective.data.count
            if objective.has_equations:
                found = "a fraction, which could hold out a boundary condition"
                raise unexpected("validation", "an Objective over other points, or (x, y)", found)
            if count < 2:
                raise unexpected("x", "at least two rows, to hold some out", count)
            order = np.random.default_rng(seed).permutation(count)
            held = min(max(1, round(share * count)), count - 1)
            return objective.subset(np.sort(order[held:])), objective.subset(np.sort(order[:held]))
        if isinstance(validation, Objective):
            if validation.net != objective.net:
                raise unexpected("validation", f"an Objective of {objective.net}", validation.net)
            if (members := validation.data.members) and (members,) != stack:
                raise unexpected("validation", "as many sets of rows as members", members)
        elif isinstance(validation, tuple | list) and len(validation) in (2, 3):
            x, y, weights = (*validation, None)[:3]
            try:
                net, cost = objective.net, objective.cost
                if objective.has_equations:  # These are known values of their solution.
                    cost = cost_for(net.output, "squared_error")
                data = ArrayData(x, y, weights, net.ends, cost)
                return objective, objective.replace(cost=cost).over(data)
            except ValueError as error:
                raise ValueError(f"validation: {error}") from None
        else:
            expected = "(x, y), a fraction or an Objective, such as one from_batches"
            raise unexpected("validation", expected, reprlib.repr(validation))
        if validation.comm.size == 1:  # Each process has its own rows, to be pooled.
            validation = validation.replace(comm=objective.comm).over(validation.data)
        return objective, validation

    def _loop(
        self,
        method: Method,
        history: History,
        keep: Callable[[Result], None],
        labels: dict[str, str],
    ) -> Result:
        comm = self.objective.comm
        # One process speaks for all. Any of them may ask to stop.
        show = self.progress if comm.rank == 0 else False
        bar = Progress(show, self.iterations, self.unit, labels)
        has_callback = comm.any(self.callback is not None)
        done, stopped = 0, None

        def report(fraction: float) -> None:
            bar.advance_to(done + fraction)

        try:
            while stopped is None:
                if self.patience and history.stopping.should_stop(history.iterations):
                    stopped = Stop.PATIENCE
                elif done == self.iterations:
                    stopped = Stop.LIMIT
                elif isinstance(outcome := method.iterate(history.iterations, report), Stop):
                    stopped = outcome
                else:
                    history.add(outcome)
                    bar.advance_to(done := done + 1, history.latest)
                    if has_callback or self.checkpoint is not None:
                        keep(result := history.result)
                    if has_callback:
                        with history.device.active():  # It may leave another GPU current.
                            reason = _reason_to_stop(self.callback, result)
                        stopped = next(filter(None, comm.gather(reason)), None)
            result = method.finish(history.close(stopped))
        except BaseException as error:
            result = replace(history.result, stopped=Stop.INTERRUPTED)
            vars(error).setdefault("result", result)
            try:
                keep(result)
            except OSError as second:
                error.add_note(f"The checkpoint was not written ({second}); see `error.result`.")
            raise
        finally:
            bar.close(stopped or Stop.INTERRUPTED)
        try:
            keep(result)
        except BaseException as error:
            vars(error)["result"] = result
            raise
        return result


def _labels(objective: Objective | Function, held_out: Objective | None) -> dict[str, str]:
    """The two curves can be of different costs, which must not look comparable."""
    if held_out is None or isinstance(objective, Function) or held_out.cost == objective.cost:
        return {"loss": "loss", "validation_loss": "validation"}
    return {"loss": objective.cost.name, "validation_loss": f"validation {held_out.cost.name}"}


def _reason_to_stop(callback: Callback | None, result: Result) -> Stop | None:
    answer = callback(result) if callback else None
    if isinstance(answer, Stop):
        return None if answer is Stop.RUNNING else answer
    # Of other answers only True stops, so that a callback that ends in `file.write(...)` does not.
    is_true = bool(answer) if "bool" in str(getattr(answer, "dtype", "")) else answer is True
    return Stop.CALLBACK if is_true else None


def resumed_state(start: Result, method: str) -> dict[str, Any]:
    """The state to go on from, which is empty for a new run."""
    found = start.state.get("method", method)
    if found != method:
        raise unexpected(
            "params", f"a Result of {method}", f"one of {found}; pass its .params to start afresh"
        )
    return start.state
