"""The objective and its derivatives, summed over the rows a chunk at a time."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..backend import Array, Device, Pass, SparseRows, Workspace
from ..backprop import Tape, forward
from ..communicator import Communicator
from ..costs import AnyCost, constant_of
from ..data import Batch, Data
from ..equations import EquationCost
from ..losses import Loss
from ..network import Sequential
from . import sums
from .batch_loss import loss_of
from .derivative_targets import slope_misses

_BLOCKS_PER_CHUNK = 4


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
    def has_equations(self) -> bool:
        return isinstance(self.cost, EquationCost)

    @property
    def reads_derivatives(self) -> str | None:
        """The argument that makes the cost read the network's derivatives, if one does."""
        if self.has_equations:
            return "equations"
        return "dy_dx" if self.data.has_slopes else None

    @property
    def terms(self) -> dict[str, object]:
        """What tells it from another objective over the same rows."""
        constant = (
            self.cost.digest if isinstance(self.cost, EquationCost) else constant_of(self.cost)
        )
        cost = self.cost.name if constant is None else (self.cost.name, constant)
        return {"cost": cost, "l2": self.l2, "penalize_bias": self.penalize_bias}

    @property
    def loss(self) -> Loss:
        return loss_of(self.net, self.cost)

    def penalised(self) -> Array:
        """The weight of each parameter's square in the penalty, as a NumPy vector."""
        return np.concat([layer.penalised(self.penalize_bias) for layer in self.net.leaves])

    def decay(self, place: Callable[[Array], Array]) -> Array:
        """The penalty's gradient is `decay * params`: None, a float, or what `place` returns."""
        weight = self.data.whole.weight
        if not self.l2:
            return None
        if self.penalize_bias and np.ndim(weight) == 0 and not isinstance(self.l2, tuple):
            return self.l2 / weight
        return place(np.divide(self.l2, weight)[..., None] * self.penalised())

    def chunk_rows(self, device: Device, stack: tuple[int, ...]) -> int:
        """The most rows in one pass."""
        passes = self.loss.passes + self.data.has_slopes * self.net.n_outputs
        return device.rows_per_chunk(math.prod(stack) * self.net.entries_per_row * passes)


class Evaluator:
    """For one thread, and for unchecked parameters of one shape, inside `device.active()`."""

    def __init__(self, terms: Terms, device: Device, stack: tuple[int, ...] = ()) -> None:
        self.net, self.cost, self.data, self.comm = terms.net, terms.cost, terms.data, terms.comm
        self.device, self.stack, self.decay = device, stack, terms.decay(device.send)
        self.rows = max(1, min(terms.chunk_rows(device, stack), terms.data.largest_part))
        self._only_chunk: list[Batch] = []

    @cached_property
    def loss(self) -> Loss:
        return loss_of(self.net, self.cost)

    @cached_property
    def _work(self) -> Workspace:
        return Workspace(self.device, self.stack, self.rows)

    def _chunks(self, limit: int) -> Iterable[Batch]:
        """Rows that fit in one pass are made ready once, for all of a solver's evaluations."""
        if not self.data.is_in_memory or self.data.count > min(limit, self.rows):
            return self.data.chunks(self.device, limit)
        self._only_chunk = self._only_chunk or list(self.data.chunks(self.device, limit))
        return self._only_chunk

    def passes(
        self, params: Array, rows: int | None = None
    ) -> Iterator[tuple[Workspace, Tape, Batch]]:
        """The eager forward pass over each chunk of this process's rows."""
        for batch in self._chunks(min(rows or self.rows, self.rows)):
            work = self._work.first(batch.x.shape[-2])
            inputs = work.with_ones(batch.x)
            yield work, forward(work, self.net.chain, params, inputs, None, batch.offset), batch

    def over_chunks(
        self, as_pass: Callable[[Batch], Pass], shared: tuple[Array, ...], rows: int
    ) -> Iterator[Sequence[Array]]:
        """A pass's results for each chunk of this process's rows."""
        for batch in self._chunks(rows):
            source = as_pass(batch)
            found = source.recorded(self.device, shared, batch)
            yield found or source.eagerly(self.device, shared, batch, self._work)

    def sums(self, function: Callable[..., Any], *given: Array) -> Sequence[Array]:
        """Those of a function like the ones in `sums`, over the rows of all processes."""
        totals: Sequence[Array] = ()
        # Threads wake once for each chunk, so it has several blocks. Sparse rows cannot be cut.
        is_long = self.device.on_host and not isinstance(getattr(self.data, "x", None), SparseRows)
        rows = self.rows * (_BLOCKS_PER_CHUNK if is_long else 1)
        as_pass = partial(sums.as_pass, function, self.net, self.cost)
        for found in self.over_chunks(as_pass, (*given, 1 / self.data.whole.rows), rows):
            totals = list(map(operator.iadd, totals, found)) if totals else found
        if not totals:  # A small shard has no rows for some steps.
            totals = [
                self.device.zeros((*self.stack, *each)) for each in sums.shapes(function, self.net)
            ]
        return self.comm.sum(self.device, *totals)

    def mean(self, *totals: Array) -> list[Array]:
        """Sums over this process's rows, as means over all rows."""
        return [total / self.data.whole.rows for total in self.comm.sum(self.device, *totals)]

    def penalty_terms(self, params: Array) -> tuple[float, list[tuple[Array, Array]]]:
        """The penalty is the factor times the `row_dot` of the pair, if there is one."""
        if self.decay is None:
            return 0.0, []
        if isinstance(self.decay, float):  # This needs no array like the parameters.
            return 0.5 * self.decay, [(params, params)]
        return 0.5, [(self.decay * params, params)]

    def value_of(self, total: Array, params: Array) -> Array:
        """The objective, from the sum of the costs as a matrix of one entry."""
        mean = total[..., 0, 0] / self.data.whole.rows
        factor, pairs = self.penalty_terms(params)
        for a, b in pairs:
            mean = self.device.add_scaled(mean, factor, self.device.row_dot(a, b)[..., 0])
        return mean

    def with_decay(self, gradient: Array, params: Array) -> Array:
        """A gradient of the mean cost, plus that of the penalty."""
        if self.decay is None:
            return gradient
        return self.device.add_scaled(gradient, self.decay, params)

    def costs(self, params: Array) -> Iterator[Array]:
        """For each chunk, the terms of its rows' costs: the targets', then the slopes'."""
        for work, tape, batch in self.passes(params):
            costs = self.loss.costs(work, tape[-1].a, batch.targets, batch.weight)
            for _, own, _ in slope_misses(work, tape, self.net.output, batch, 1.0):
                costs = self.device.xp.concat([costs, own], axis=-1)
            yield costs

    def mean_cost(self, params: Array) -> Array:
        """The objective without its penalty."""
        return self.sums(sums.cost, params)[0][..., 0, 0] / self.data.whole.rows

    def value(self, params: Array) -> Array:
        return self.value_of(self.sums(sums.cost, params)[0], params)

    def total_and_gradient(self, params: Array) -> tuple[Array, Array]:
        """The sum of the costs, as a matrix of one entry, and the objective's gradient."""
        total, gradient = self.sums(sums.cost_and_gradient, params)
        return total, self.with_decay(gradient, params)

    def value_and_gradient(self, params: Array) -> tuple[Array, Array]:
        total, gradient = self.total_and_gradient(params)
        return self.value_of(total, params), gradient

    def hvp(self, params: Array, v: Array) -> Array:
        """The Hessian times `v`: the change of the gradient along `v`."""
        return self.with_decay(self.sums(sums.hessian_product, params, v)[0], v)
