"""The validation cost between epochs, recorded and replayed as the step is."""

from typing import Any

from ..backend import Array, Backend, Workspace, to_numpy
from ..backprop import forward
from ..objective import Objective
from .batches import in_order
from .feed import Feed, Tally
from .step import Piece
from .stepping import Recordings


class _Scoring:
    """The first half of a step, with no dropout: a forward pass, and its costs into the tally."""

    def __init__(self, objective: Objective, work: Workspace, backend: Backend) -> None:
        net, data = objective.net, objective.data
        self._layers, self._loss = net.chain, objective.loss
        self.params = work.per_member("params", net.n_params)
        self.feed = Feed(work.backend, data, net.sizes, work.rows, data.largest_part // work.rows)
        self.tally = Tally(work, self._loss.terms(net.sizes[-1]), backend)

    def __call__(self, work: Workspace, piece: Piece, counter: Any) -> None:
        inputs, y, weight, offset, *_ = self.feed.batch(work, counter, piece.is_weighted)
        tape = forward(work, self._layers, self.params, inputs, None, offset)
        self.tally.add(work, self._loss.costs(work, tape[-1].z, y, weight))


class Validator:
    """Called with parameters, it gives their mean cost on the host. See `Step` for `engine`."""

    def __init__(
        self, objective: Objective, stack: tuple[int, ...], backend: Backend, engine: Backend
    ) -> None:
        self.objective, self.engine, self._backend = objective, engine, backend
        self._rows = min(objective.data.largest_part, objective.chunk_rows(backend, stack))
        work = Workspace(engine, stack, self._rows)
        self._scoring = _Scoring(objective, work, backend)
        self._passes = Recordings(work, self._scoring)
        if not objective.is_built_in:
            self._passes.try_out()

    def __call__(self, params: Array) -> Array:
        backend, data, scoring = self._backend, self.objective.data, self._scoring
        scoring.params = backend.assign(scoring.params, params)
        for span in in_order(data, backend, self._rows):
            for block in span.cut(scoring.feed.depth):
                scoring.tally.note(block.steps)
                scoring.feed.load(block)
                self._passes[Piece(block.rows, 1, block.reader.is_weighted)](0, block.steps)
        (total,) = self.objective.team.sum(backend, scoring.tally.take())
        return to_numpy(total) / data.whole.rows
