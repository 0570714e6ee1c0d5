"""A batch's costs and their gradient, for an objective's sums and for the training step alike."""

from collections.abc import Callable
from typing import NamedTuple

from ..activations import IDENTITY
from ..backend import Array, Workspace, add
from ..backprop import Tape, forward, vjp
from ..costs import AnyCost
from ..data import Batch
from ..dropout import Dropout
from ..equations import EquationCost, EquationLoss
from ..losses import Loss, loss_for
from ..network import Sequential
from .derivative_targets import slope_misses


def loss_of(net: Sequential, cost: AnyCost) -> Loss:
    if isinstance(cost, EquationCost):
        return EquationLoss(cost, IDENTITY, net)
    return loss_for(net.output, cost)


class BatchLoss(NamedTuple):
    """It keeps to what can be recorded. A batch has `[1, x]`, and its slopes as matrices.

    `count` is called with each matrix of costs, which lasts until the next: that of the targets,
    and then that of each output's slopes.
    """

    net: Sequential
    loss: Loss

    def forward(
        self, work: Workspace, params: Array, batch: Batch, dropout: Dropout | None = None
    ) -> tuple[Tape, Array]:
        """The tape, and the targets of its last `a`."""
        tape = forward(work, self.net.chain, params, batch.x, dropout, batch.offset)
        return self.loss.extended(work, tape, batch.targets)

    def costs(
        self, work: Workspace, params: Array, batch: Batch, count: Callable[[Array], None]
    ) -> None:
        tape, y = self.forward(work, params, batch)
        count(self.loss.costs(work, tape[-1].a, y, batch.weight))
        for _, costs, _ in slope_misses(work, tape, self.net.output, batch, 1.0):
            count(costs)

    def gradient(
        self,
        work: Workspace,
        params: Array,
        batch: Batch,
        count: Callable[[Array], None],
        scale: float,
        out: Array,
        dropout: Dropout | None = None,
    ) -> Array:
        """That of `scale` times the sum of the costs. `out` is a buffer for it."""
        net, loss = self
        tape, y = self.forward(work, params, batch, dropout)
        costs, delta = loss.costs_and_delta(work, tape[-1].a, y, batch.weight, scale)
        count(costs)
        if batch.slopes is None:
            return vjp(work, tape, delta).grad_params(out)
        for k, (slopes, costs, dx) in enumerate(slope_misses(work, tape, net.output, batch, scale)):
            count(costs)
            if k == 0:  # The first output's backward pass carries the targets' delta too.
                gradient = slopes.grad_params(dx, out, delta)
            else:
                part = slopes.grad_params(dx, work.per_member("slopes' part", net.n_params))
                (gradient,) = work.fuse(add)(gradient, part)
        return gradient
