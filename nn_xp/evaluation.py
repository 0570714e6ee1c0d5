"""The objective's value and gradient, in buffers that one evaluation hands on to the next."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import Protocol

import numpy as np

from .backend import Array, Backend, Masks, Namespace
from .backprop import Pass, rows_per_chunk, split
from .costs import Cost
from .data import Batch, Data
from .network import MLP
from .output import cost_and_delta, cost_link, cost_value, settle, unsettle


class Terms(Protocol):
    """What an objective is made of."""

    net: MLP
    cost: Cost
    data: Data
    l2: float
    penalize_bias: bool


def _add_scaled(xp: Namespace, total: Array, vector: Array, factor: Array) -> tuple[Array]:
    total += factor * vector
    return (total,)


def _buffers(
    net: MLP, backend: Backend, stack: tuple[int, ...], rows: int
) -> tuple[Pass, Array, Array]:
    """A pass, with room for the entries' costs and the output delta."""
    costs, delta = (backend.buffer((*stack, rows, net.sizes[-1]), narrow=True) for _ in range(2))
    return Pass(net, backend, (*stack, rows), narrow=True), costs, delta


def penalised(terms: Terms) -> Array:
    """1 for each parameter under the L2 penalty and 0 for the others, as a NumPy vector."""
    mask = np.ones(terms.net.n_params)
    if not terms.penalize_bias:
        for block in terms.net.layers(mask):
            block[0] = 0
    return mask


class Evaluator:
    """For one thread, and for unchecked parameters of one shape, inside `backend.active()`."""

    def __init__(self, terms: Terms, backend: Backend, stack: tuple[int, ...] = ()) -> None:
        self.net, self.cost, self.data = terms.net, terms.cost, terms.data
        self.backend, self.stack = backend, stack
        self.limit = rows_per_chunk(backend, math.prod(stack) * sum(self.net.sizes))
        # The penalty's gradient is `decay * params`. It is a float where it can be.
        self.decay: Array = None
        if terms.l2 and terms.penalize_bias and np.ndim(self.data.weight) == 0:
            self.decay = terms.l2 / self.data.weight
        elif terms.l2:
            factor = terms.l2 / np.asarray(self.data.weight)[..., None]
            self.decay = backend.floats(factor * penalised(terms))
        link = cost_link(self.cost, self.net.output)
        self._cost_and_delta = backend.fuse(cost_and_delta, self.cost, link)
        self._buffers = lru_cache(maxsize=3)(partial(_buffers, self.net, backend, stack))
        self._params: Array = None
        self._layers: list[Array] = []
        self._room: dict[bool, tuple[Array, list[Array]]] = {}

    def chunks(self) -> Iterator[Batch]:
        return self.data.chunks(self.backend, self.limit)

    def layers(self, params: Array) -> list[Array]:
        if params is not self._params or not self.backend.in_place:
            self._params, self._layers = params, split(self.backend.xp, self.net.sizes, params)
        return self._layers

    def forward(
        self, params: Array, batch: Batch, masks: Masks | None = None
    ) -> tuple[Pass, Array]:
        """The pass over a batch, and its settled `z`."""
        state, scratch, _ = self._buffers(batch.inputs.shape[-2])
        z = state.forward(self.layers(params), batch.inputs, masks)
        return state, settle(self.backend, self.net.output, z, scratch)

    def output_delta(self, z: Array, batch: Batch, scale: float) -> tuple[Array, Array]:
        """Each entry's cost, and `scale` times the delta by the settled `z`."""
        _, costs, delta = self._buffers(z.shape[-2])
        weight = () if batch.weight is None else (batch.weight,)
        costs, delta = self._cost_and_delta(costs, delta, z, batch.targets, scale, *weight)
        return costs, delta

    def penalty(self, params: Array) -> Array:
        if self.decay is None:
            return 0.0
        return 0.5 * self.backend.xp.sum(self.decay * params * params, axis=-1)

    def mean_cost(self, params: Array) -> Array:
        """The objective without its penalty."""
        backend, total = self.backend, self.backend.zeros(self.stack)
        for batch in self.chunks():
            _, z = self.forward(params, batch)
            costs = cost_value(backend.xp, self.cost, self.net.output, z, batch.targets)
            total += backend.matrix_sum(costs if batch.weight is None else costs * batch.weight)
        return self.data.total(backend, total)[0] / self.data.count

    def value(self, params: Array) -> Array:
        return self.mean_cost(params) + self.penalty(params)

    def value_and_gradient(self, params: Array) -> tuple[Array, Array]:
        total, gradient = self.step(params, self.data.count, self.chunks())
        value = total / self.data.count + self.penalty(params)
        return value, self.backend.floats(gradient, copy=True)

    def step(
        self, params: Array, rows: float, chunks: Iterable[Batch], masks: Masks | None = None
    ) -> tuple[Array, Array]:
        """The summed cost of some rows, and the gradient that they estimate, in a buffer."""
        backend, total, gradient = self.backend, None, None
        for batch in chunks:
            state, z = self.forward(params, batch, masks)
            costs, delta = self.output_delta(z, batch, 1 / rows)
            if not self.cost.output:
                delta = unsettle(backend, self.net.output, z, delta)
            flat, blocks = self._gradient_room(first=gradient is None)
            part = backend.flatten(
                state.gradients(state.backward(self._layers, delta), blocks), flat
            )
            if gradient is None:
                total, gradient = backend.matrix_sum(costs), part
            else:
                total += backend.matrix_sum(costs)
                gradient += part
        if gradient is None:  # A small shard has no rows for some steps.
            total, gradient = backend.zeros(self.stack), backend.zeros(params.shape)
        total, gradient = self.data.total(backend, total, gradient)
        if self.decay is not None:
            (gradient,) = backend.fuse(_add_scaled)(gradient, params, self.decay)
        return total, gradient

    def _gradient_room(self, first: bool) -> tuple[Array, list[Array]]:
        """A flat buffer and its blocks: one for a step's first chunk, and one for the others."""
        if first not in self._room:
            sizes, flat = self.net.sizes, self.backend.buffer((*self.stack, self.net.n_params))
            blocks = (
                [None] * len(sizes[1:]) if flat is None else split(self.backend.xp, sizes, flat)
            )
            self._room[first] = flat, blocks
        return self._room[first]
