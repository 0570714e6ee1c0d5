"""The validation cost between epochs, recorded and replayed as the step is."""

from typing import Any

from ..backend import Array, Backend, Workspace, to_numpy
from ..backprop import forward
from ..losses import loss_for
from ..objective import Objective
from .batches import in_order
from .feed import Feed, Tally
from .step import Piece
from .stepping import Recordings


class Validator:
    """Called with parameters, it gives their mean cost on the host. See `Step` for `engine`."""

    def __init__(
        self,
        objective: Objective,
        stack: tuple[int, ...],
        afresh: bool,
        backend: Backend,
        engine: Backend,
    ) -> None:
        """With `afresh`, each call records a user's functions again."""
        net, data = objective.net, objective.data
        self._afresh = afresh and not objective.is_built_in
        self._objective, self._backend = objective, backend
        self._loss = loss_for(net.output, objective.cost)
        self._rows = min(data.largest_part, objective.chunk_rows(backend, stack))
        work = Workspace(engine, stack, self._rows)
        self._params = work.per_member("params", net.n_params)
        self._feed = Feed(engine, data, net.sizes, self._rows, data.largest_part // self._rows)
        self._tally = Tally(work, net.sizes[-1], backend)
        self._passes = Recordings(work, self._add_costs)
        if not objective.is_built_in:
            self._passes.try_out()

    def _add_costs(self, work: Workspace, piece: Piece, counter: Any) -> None:
        inputs, y, weight = self._feed.batch(work, counter, piece.is_weighted)
        tape = forward(work, self._objective.net.chain, self._params, inputs)
        self._tally.add(work, self._loss.costs(work, tape[-1].z, y, weight))

    def __call__(self, params: Array) -> Array:
        backend, data = self._backend, self._objective.data
        if self._afresh:
            self._passes.forget()
        self._params = backend.assign(self._params, params)
        for span in in_order(data, backend, self._rows):
            for block in span.cut(self._feed.depth):
                self._tally.note(block.steps)
                self._feed.load(block)
                self._passes[Piece(block.rows, 1, block.reader.is_weighted)](0, block.steps)
        (total,) = self._objective.team.sum(backend, self._tally.take())
        return to_numpy(total) / data.whole.rows
