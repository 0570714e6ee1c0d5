"""The validation cost between epochs, recorded and replayed as the step is."""

from functools import partial
from typing import Any

from ..backend import HOST, Array, Device, Workspace, fastest_engine
from ..objective import BatchLoss, Objective
from .batches import in_order
from .feed import Feed, LossAccumulator
from .step import MicroBatch
from .stepping import Recordings


class _Scoring:
    """The first half of a step, with no dropout: a forward pass, and the sum of its costs."""

    def __init__(self, objective: Objective, work: Workspace) -> None:
        net, data = objective.net, objective.data
        self._loss = BatchLoss(net, objective.loss)
        self.params = work.per_member("params", net.n_params)
        self.feed = Feed(work.engine, data, net.ends, work.rows, data.largest_part // work.rows)
        self.accumulator = LossAccumulator(work, objective)

    def __call__(self, micro: MicroBatch, work: Workspace, counter: Any) -> None:
        batch = self.feed.batch(work, counter, micro.is_weighted)
        self._loss.costs(work, self.params, batch, partial(self.accumulator.add, work))


class Validator:
    """Called with parameters, it gives their mean cost on the host."""

    def __init__(self, objective: Objective, stack: tuple[int, ...], device: Device) -> None:
        rows = min(objective.data.largest_part, objective.chunk_rows(device, stack))
        self.objective, self.work = (
            objective,
            Workspace(device, stack, rows, fastest_engine(device)),
        )
        self._scoring = _Scoring(objective, self.work)
        self._passes = Recordings(self.work, self._scoring)

    def __call__(self, params: Array) -> Array:
        device, data, scoring = self.work.device, self.objective.data, self._scoring
        scoring.params = device.assign(scoring.params, params)
        for span in in_order(data, device, self.work.rows):
            for block in span.cut(scoring.feed.depth):
                scoring.accumulator.note(block.steps)
                scoring.feed.load(block)
                self._passes[MicroBatch(block.rows, 1, block.reader.is_weighted)](0, block.steps)
        (total,) = self.objective.comm.sum(HOST, *scoring.accumulator.take())
        return total / data.whole.rows
