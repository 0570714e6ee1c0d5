"""Run steps: fill the tables for a block of them, and have the engine replay the step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..backend import Array, Replay, Workspace
from ..data import Totals
from ..objective import Evaluator, Objective
from .batches import Span
from .step import MicroBatch, Step

_MOST_RECORDINGS = 512


class Recordings:
    """A function of `(micro, work, counter)`, recorded once for each kind of micro-batch."""

    def __init__(
        self, work: Workspace, function: Callable[[MicroBatch, Workspace, Any], None]
    ) -> None:
        self._work, self._function = work, function
        self._replays: dict[MicroBatch, Replay] = {}

    def __getitem__(self, micro: MicroBatch) -> Replay:
        if micro not in self._replays:
            if len(self._replays) == _MOST_RECORDINGS:  # A stream's batches may have any size.
                self._replays.popitem()
            step = partial(self._function, micro)
            self._replays[micro] = self._work.record(step, micro.rows)
        return self._replays[micro]


class Backpropagating:
    """Steps whose gradient is the backward pass's."""

    def __init__(self, step: Step, objective: Objective) -> None:
        self.step, self._comm, self._device = step, objective.comm, step.work.device
        self._whole = Recordings(step.work, step)
        self._halves = Recordings(step.work, step.backpropagate)
        self._update = Recordings(step.work, lambda micro, work, counter: step.update(counter))

    def run(self, block: Span) -> None:
        """Take a block's steps. Their scalars are in the table."""
        step, micro = self.step, MicroBatch(block.rows, block.divisor, block.reader.is_weighted)
        if block.rows > step.work.rows:
            self._in_chunks(block, micro)
        elif block.rows == 0:
            for counter in range(block.steps):
                self._share_and_update(self._device.zeros(step.state.params.shape), counter)
        elif self._comm.size > 1:
            self._load(block)
            for counter in range(block.steps):
                self._halves[micro](counter, 1)
                self._share_and_update(step.state.gradient, counter)
        else:
            self._load(block)
            self._whole[micro](0, block.steps)

    def _load(self, block: Span) -> None:
        step = self.step
        step.accumulator.note(block.steps)
        step.feed.load(block)
        if step.recipe.dropout:
            step.keys.load(block.steps)

    def _in_chunks(self, block: Span, micro: MicroBatch) -> None:
        most = self.step.work.rows
        for counter, batch in enumerate(block.cut(1)):
            for done in range(0, batch.rows, most):
                rows = min(most, batch.rows - done)
                self._load(batch._replace(start=batch.start + done, rows=rows))
                self._halves[micro._replace(rows=rows, is_first=not done)](0, 1)
            self._share_and_update(self.step.state.gradient, counter)

    def _share_and_update(self, gradient: Array, counter: int) -> None:
        state, device = self.step.state, self._device
        state.gradient = device.assign(state.gradient, self._comm.sum(device, gradient)[0])
        self._update[MicroBatch(self.step.work.rows, 1, False)](counter, 1)


class OwnGradient:
    """Steps that call `objective.gradient` on each batch's rows. They are not recorded."""

    def __init__(self, step: Step, objective: Objective) -> None:
        self.step, self._device = step, step.work.device
        self._objective = objective.replace(device=self._device)

    def run(self, block: Span) -> None:
        step, reader = self.step, block.reader
        whole = Totals(block.divisor, *reader.data.whole[1:])
        for counter, batch in enumerate(block.cut(1)):
            rows = reader.numbers(reader.rows(batch.start, batch.start + batch.rows))
            data = reader.data.picking(rows).within(whole, reader.data.precision)
            part, params = self._objective.replace(data=data), step.state.params
            mean_cost, step.state.gradient = self._cost_and_gradient(part, params)
            step.accumulator.add_sum(mean_cost * block.divisor / part.comm.size)
            step.update(counter)

    def _cost_and_gradient(self, part: Objective, params: Array) -> tuple[Array, Array]:
        device = self._device
        evaluator = Evaluator(part, device, self.step.work.stack)
        gradient, xp = device.zeros(params.shape), device.xp
        # After a blow-up, the epoch's end says why. The other members of a stack go on.
        is_finite = xp.all(xp.isfinite(params), axis=-1, keepdims=True)
        if bool(xp.any(is_finite)):
            gradient = part.gradient(xp.where(is_finite, params, gradient))
        return evaluator.mean_cost(params), gradient
