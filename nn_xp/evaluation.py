"""The objective and its derivatives, summed over the rows a chunk at a time."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from .backend import Array, Backend, Workspace, are_built_in
from .backprop import Tape, forward, jvp, jvp_of_gradient, vjp
from .costs import Cost
from .data import ArrayData, Batch, Data
from .losses import loss_for
from .network import MLP
from .team import Team


class Terms:
    """What an objective is made of."""

    net: MLP
    cost: Cost
    l2: float
    penalize_bias: bool
    data: Data
    team: Team

    @property
    def is_built_in(self) -> bool:
        """Whether it has no activation or cost of the user's."""
        return are_built_in([*self.net.activation, self.net.output, self.cost])

    def penalised(self) -> Array:
        """The weight of each parameter's square in the penalty, as a NumPy vector."""
        return np.concat([layer.penalised(self.penalize_bias) for layer in self.net.chain])

    def decay(self, backend: Backend) -> Array:
        """The penalty's gradient is `decay * params`: None, a float, or an array of `backend`."""
        weight = self.data.whole.weight
        if not self.l2:
            return None
        if self.penalize_bias and np.ndim(weight) == 0:
            return self.l2 / weight
        return backend.constant(self.l2 / np.asarray(weight)[..., None] * self.penalised())

    def chunk_rows(self, backend: Backend, stack: tuple[int, ...]) -> int:
        """The most rows in one pass."""
        return backend.rows_per_chunk(math.prod(stack) * sum(self.net.sizes))


class Evaluator:
    """For one thread, and for unchecked parameters of one shape, inside `backend.active()`."""

    def __init__(self, terms: Terms, backend: Backend, stack: tuple[int, ...] = ()) -> None:
        self.net, self.data, self.team = terms.net, terms.data, terms.team
        self.backend, self.stack = backend, stack
        self.loss, self.decay = loss_for(terms.net.output, terms.cost), terms.decay(backend)
        rows = min(terms.chunk_rows(backend, stack), terms.data.largest_part)
        self._work = Workspace(backend, stack, max(rows, 1))

    def passes(
        self, params: Array, rows: int | None = None
    ) -> Iterator[tuple[Workspace, Tape, Batch]]:
        """The forward pass over each chunk of this process's rows."""
        limit, data = min(rows or self._work.rows, self._work.rows), self.data
        is_one_chunk = isinstance(data, ArrayData) and data.count <= limit
        for batch in self._only_chunk if is_one_chunk else data.chunks(self.backend, limit):
            work = self._work.first(batch.inputs.shape[-2])
            yield (
                work,
                forward(work, self.net.chain, params, batch.inputs, None, batch.offset),
                batch,
            )

    @cached_property
    def _only_chunk(self) -> list[Batch]:
        """Rows that fit in one pass are made ready once, for all of a solver's evaluations."""
        return list(self.data.chunks(self.backend, self._work.rows))

    def mean(self, *sums: Array) -> list[Array]:
        """Sums over this process's rows, as means over all rows."""
        return [total / self.data.whole.rows for total in self.team.sum(self.backend, *sums)]

    def penalty(self, params: Array) -> Array:
        if self.decay is None:
            return 0.0
        return 0.5 * self.backend.row_dot(self.decay * params, params)[..., 0]

    def mean_cost(self, params: Array) -> Array:
        """The objective without its penalty."""
        total = self.backend.zeros(self.stack)
        for work, tape, (_, y, weight, _) in self.passes(params):
            total += self.backend.matrix_sum(self.loss.costs(work, tape[-1].z, y, weight))
        return self.mean(total)[0]

    def value(self, params: Array) -> Array:
        return self.mean_cost(params) + self.penalty(params)

    def value_and_gradient(self, params: Array) -> tuple[Array, Array]:
        backend, count = self.backend, self.data.whole.rows
        total = gradient = None
        for work, tape, (_, y, weight, _) in self.passes(params):
            costs, delta = self.loss.costs_and_delta(work, tape[-1].z, y, weight, 1 / count)
            pullback = vjp(work, tape, delta)
            if gradient is None:
                total = backend.matrix_sum(costs)
                gradient = pullback.by_params(backend.buffer(params.shape))
            else:
                total += backend.matrix_sum(costs)
                gradient += pullback.by_params(work.per_member("part", self.net.n_params))
        if gradient is None:  # A small shard has no rows for some steps.
            total, gradient = backend.zeros(self.stack), backend.zeros(params.shape)
        total, gradient = self.team.sum(backend, total, gradient)
        if self.decay is None:
            return total / count, gradient
        pull = self.decay * params
        gradient += pull
        return total / count + 0.5 * backend.row_dot(pull, params)[..., 0], gradient

    def hvp(self, params: Array, v: Array) -> Array:
        """The Hessian times `v`: the change of the gradient along `v`."""
        total = self.backend.zeros(params.shape)
        for work, tape, (_, y, weight, _) in self.passes(params):
            z, tangents = tape[-1].z, jvp(work, tape, v)
            d_delta = self.loss.delta_tangent(work, z, tangents[-1].z, y)
            _, delta = self.loss.costs_and_delta(work, z, y, weight, 1.0)
            d_delta = d_delta if weight is None else d_delta * weight
            total += jvp_of_gradient(vjp(work, tape, delta), tangents, d_delta)
        (product,) = self.mean(total)
        return product if self.decay is None else product + self.decay * v

    def gauss_newton(self, params: Array) -> Array:
        """The mean of `J.T @ H @ J`, with `J` a row's Jacobian and `H` its cost's curvature.

        It is for one network, and leaves out the penalty.
        """
        backend, size = self.backend, self.net.n_params
        total = backend.zeros((size, size))
        for work, tape, (_, y, weight, _) in self.passes(params, backend.rows_per_chunk(size)):
            for root in self.loss.curvature_roots(work, tape[-1].z, y, weight):
                rows = vjp(work, tape, root).by_params_of_rows()
                total += backend.matmul(rows.mT, rows)
        return self.mean(total)[0]
