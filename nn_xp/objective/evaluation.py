"""The objective and its derivatives, summed over the rows a chunk at a time."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ..backend import Array, Device, Engine, Workspace, eager_engine
from ..backprop import Tape, forward, jvp, jvp_of_backward, vjp
from ..communicator import Communicator
from ..costs import AnyCost, constant_of
from ..data import Batch, Data
from ..losses import Loss, loss_for
from ..network import Sequential
from .derivative_targets import Slopes


class Terms:
    """What an objective is made of."""

    net: Sequential
    cost: AnyCost
    l2: float | tuple[float, ...]  # A tuple has one for each member.
    penalize_bias: bool
    data: Data
    comm: Communicator

    @property
    def is_built_in(self) -> bool:
        """Whether it has no layer, activation or cost of the user's."""
        return self.net.is_built_in and self.cost.is_built_in

    @property
    def terms(self) -> dict[str, object]:
        """What tells it from another objective over the same rows."""
        constant = constant_of(self.cost)
        cost = self.cost.name if constant is None else (self.cost.name, constant)
        return {"cost": cost, "l2": self.l2, "penalize_bias": self.penalize_bias}

    @property
    def loss(self) -> Loss:
        return loss_for(self.net.output, self.cost)

    def penalised(self) -> Array:
        """The weight of each parameter's square in the penalty, as a NumPy vector."""
        return np.concat([layer.penalised(self.penalize_bias) for layer in self.net.leaves])

    def decay(self, engine: Engine) -> Array:
        """The penalty's gradient is `decay * params`: None, a float, or an array of `engine`."""
        weight = self.data.whole.weight
        if not self.l2:
            return None
        if self.penalize_bias and np.ndim(weight) == 0 and not isinstance(self.l2, tuple):
            return self.l2 / weight
        return engine.constant(np.divide(self.l2, weight)[..., None] * self.penalised())

    def chunk_rows(self, device: Device, stack: tuple[int, ...]) -> int:
        """The most rows in one pass."""
        passes = 1 + self.data.has_slopes * self.net.n_outputs
        return device.rows_per_chunk(math.prod(stack) * self.net.entries_per_row * passes)


class Evaluator:
    """For one thread, and for unchecked parameters of one shape, inside `device.active()`."""

    def __init__(self, terms: Terms, device: Device, stack: tuple[int, ...] = ()) -> None:
        self.net, self.data, self.comm = terms.net, terms.data, terms.comm
        self.device, self.stack = device, stack
        self.loss, self.decay = terms.loss, terms.decay(eager_engine(device))
        rows = min(terms.chunk_rows(device, stack), terms.data.largest_part)
        self._work = Workspace(device, stack, max(rows, 1))

    def passes(
        self, params: Array, rows: int | None = None
    ) -> Iterator[tuple[Workspace, Tape, Batch]]:
        """The forward pass over each chunk of this process's rows."""
        limit, data = min(rows or self._work.rows, self._work.rows), self.data
        is_one_chunk = data.is_in_memory and data.count <= limit
        for batch in self._only_chunk if is_one_chunk else data.chunks(self.device, limit):
            work = self._work.first(batch.x.shape[-2])
            yield work, self.forward(work, params, batch), batch

    def forward(self, work: Workspace, params: Array, batch: Batch) -> Tape:
        return forward(work, self.net.chain, params, work.with_ones(batch.x), None, batch.offset)

    @cached_property
    def _only_chunk(self) -> list[Batch]:
        """Rows that fit in one pass are made ready once, for all of a solver's evaluations."""
        return list(self.data.chunks(self.device, self._work.rows))

    def mean(self, *sums: Array) -> list[Array]:
        """Sums over this process's rows, as means over all rows."""
        return [total / self.data.whole.rows for total in self.comm.sum(self.device, *sums)]

    def penalty(self, params: Array) -> Array:
        if self.decay is None:
            return 0.0
        return 0.5 * self.device.row_dot(self.decay * params, params)[..., 0]

    def costs(self, params: Array) -> Iterator[Array]:
        """For each chunk, the terms of its rows' costs: the targets', then the slopes'."""
        for work, tape, batch in self.passes(params):
            costs = self.loss.costs(work, tape[-1].a, batch.targets, batch.weight)
            for k in range(self.net.n_outputs if batch.slopes is not None else 0):
                targets = batch.slopes[..., k, :], batch.slope_weight[..., k, :]
                own, _ = Slopes(work, tape, self.net.output, k).costs(*targets, 1.0)
                costs = self.device.xp.concat([costs, own], axis=-1)
            yield costs

    def mean_cost(self, params: Array) -> Array:
        """The objective without its penalty."""
        sums = map(self.device.matrix_sum, self.costs(params))
        return self.mean(sum(sums, self.device.zeros(self.stack)))[0]

    def value(self, params: Array) -> Array:
        return self.mean_cost(params) + self.penalty(params)

    def value_and_gradient(self, params: Array) -> tuple[Array, Array]:
        device, count = self.device, self.data.whole.rows
        total = gradient = None
        for work, tape, batch in self.passes(params):
            y, weight = batch.targets, batch.weight
            costs, delta = self.loss.costs_and_delta(work, tape[-1].a, y, weight, 1 / count)
            pullback = vjp(work, tape, delta)
            if gradient is None:
                total = device.matrix_sum(costs)
                gradient = pullback.grad_params(device.empty(params.shape))
            else:
                total += device.matrix_sum(costs)
                gradient += pullback.grad_params(work.per_member("part", self.net.n_params))
            for k in range(self.net.n_outputs if batch.slopes is not None else 0):
                slopes = Slopes(work, tape, self.net.output, k)
                costs, dx = slopes.costs(
                    batch.slopes[..., k, :], batch.slope_weight[..., k, :], 1 / count
                )
                total += device.matrix_sum(costs)
                gradient += slopes.grad_params(dx)
        if gradient is None:  # A small shard has no rows for some steps.
            total, gradient = device.zeros(self.stack), device.zeros(params.shape)
        total, gradient = self.comm.sum(device, total, gradient)
        if self.decay is None:
            return total / count, gradient
        pull = self.decay * params
        gradient += pull
        return total / count + 0.5 * device.row_dot(pull, params)[..., 0], gradient

    def hvp(self, params: Array, v: Array) -> Array:
        """The Hessian times `v`: the change of the gradient along `v`."""
        total = self.device.zeros(params.shape)
        for work, tape, (_, y, weight, *_) in self.passes(params):
            z, tangents = tape[-1].a, jvp(work, tape, v)
            delta, d_delta = self.loss.deltas(work, z, tangents[-1].a, y, weight, 1.0)
            total += self.device.flatten(jvp_of_backward(work, tape, tangents, (delta, d_delta))[0])
        (product,) = self.mean(total)
        return product if self.decay is None else product + self.decay * v
