"""Run steps: fill the tables for a block of them, and have the back end replay the step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..backend import Array, Backend, Replay, Workspace
from ..data import Totals
from ..evaluation import Evaluator
from ..objective import Objective, backpropagation
from .batches import Span
from .step import Piece, Step

_MOST_RECORDINGS = 512


class Recordings:
    """A function of `(work, piece, counter)`, recorded once for each kind of piece."""

    def __init__(self, work: Workspace, function: Callable[[Workspace, Piece, Any], None]) -> None:
        self._work, self._function = work, function
        self._replays: dict[Piece, Replay] = {}

    def __getitem__(self, piece: Piece) -> Replay:
        if piece not in self._replays:
            if len(self._replays) == _MOST_RECORDINGS:  # A stream's batches may have any size.
                self._replays.popitem()
            step = partial(self._function, self._work.first(piece.rows), piece)
            self._replays[piece] = self._work.backend.record(step, self._work.stack, piece.rows)
        return self._replays[piece]

    def try_out(self) -> None:
        """Raise `Unrecordable` now, if a function of the user's would later."""
        self[Piece(self._work.rows, self._work.rows, is_weighted=False)]


class Backpropagating:
    """Steps whose gradient is the backward pass's."""

    def __init__(self, step: Step, objective: Objective, backend: Backend) -> None:
        self.step, self._team, self._backend = step, objective.team, backend
        self._whole = Recordings(step.work, step)
        self._halves = Recordings(step.work, step.backpropagate)
        self._update = Recordings(step.work, lambda work, piece, counter: step.update(counter))
        if not objective.is_built_in:
            self._whole.try_out()

    def run(self, block: Span) -> None:
        """Take a block's steps. Their scalars are in the table."""
        step, piece = self.step, Piece(block.rows, block.divisor, block.reader.is_weighted)
        if block.rows > step.work.rows:
            self._in_chunks(block, piece)
        elif block.rows == 0:
            for counter in range(block.steps):
                self._share_and_update(self._backend.zeros(step.state.params.shape), counter)
        elif self._team.size > 1:
            self._load(block)
            for counter in range(block.steps):
                self._halves[piece](counter, 1)
                self._share_and_update(step.state.gradient, counter)
        else:
            self._load(block)
            self._whole[piece](0, block.steps)

    def _load(self, block: Span) -> None:
        step = self.step
        step.tally.note(block.steps)
        step.feed.load(block)
        if step.recipe.dropout:
            step.keys.load(block.steps)

    def _in_chunks(self, block: Span, piece: Piece) -> None:
        most = self.step.work.rows
        for counter, batch in enumerate(block.cut(1)):
            for done in range(0, batch.rows, most):
                rows = min(most, batch.rows - done)
                self._load(batch._replace(start=batch.start + done, rows=rows))
                self._halves[piece._replace(rows=rows, is_first=not done)](0, 1)
            self._share_and_update(self.step.state.gradient, counter)

    def _share_and_update(self, gradient: Array, counter: int) -> None:
        state, backend = self.step.state, self._backend
        state.gradient = backend.assign(state.gradient, self._team.sum(backend, gradient)[0])
        self._update[Piece(self.step.work.rows, 1, False)](counter, 1)


class OwnGradient:
    """Steps that call `objective.gradient` on each batch's rows. They are not recorded."""

    def __init__(self, step: Step, objective: Objective, backend: Backend) -> None:
        self.step, self._backend = step, backend
        self._objective = objective.replace(backend=backend)

    def run(self, block: Span) -> None:
        step, reader = self.step, block.reader
        whole = Totals(block.divisor, *reader.data.whole[1:])
        for counter, batch in enumerate(block.cut(1)):
            rows = reader.numbers(reader.rows(batch.start, batch.start + batch.rows))
            data = reader.data.picking(rows).within(whole, reader.data.precision)
            part, params = self._objective.replace(data=data), step.state.params
            mean_cost, step.state.gradient = self._cost_and_gradient(part, params)
            step.tally.add_sum(mean_cost * block.divisor / part.team.size)
            step.update(counter)

    def _cost_and_gradient(self, part: Objective, params: Array) -> tuple[Array, Array]:
        backend = self._backend
        evaluator = Evaluator(part, backend, self.step.work.stack)
        if part.gradient_function is backpropagation:
            value, gradient = evaluator.value_and_gradient(params)
            return value - evaluator.penalty(params), gradient
        gradient = backend.zeros(params.shape)  # After a blow-up, the epoch's end says why.
        if backend.all_finite(params):
            gradient = part.gradient(backend.floats(params, copy=True))
        return evaluator.mean_cost(params), gradient
