"""Backpropagation: the whole algorithm.

A network is a chain of layers. With `x` the inputs of a layer and `W` its block of the parameters:

    forward     z = [1, x] @ W                  (rows, 1 + fan_in) @ (1 + fan_in, fan_out)
                a = f(z)                        the next layer's x; the last z is the logits

    loss        delta = d cost / d logits       (rows, outputs), such as a - y

    backward    by_x = delta @ W[1:].T          (rows, fan_in), the layer before's by_a
                delta = by_a * f'(z)            (rows, fan_out)

    gradient    by_W = [1, x].T @ delta         (1 + fan_in, fan_out), summed over the rows

Each line is a rule of `layers.Dense`, and the first delta comes from `losses`. This file chains the
rules into the two primitives: `vjp` carries a derivative backwards, and `jvp` carries a change
forwards. Every gradient, Jacobian and Hessian product is made of them.

Parameters of shape `(members, n_params)` put an axis of members in front of every array. Results
lie in the workspace, until the next pass overwrites them.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from .backend import Array, Workspace
from .dropout import Dropout
from .layers import Dense, Tangent, Visit

Tape: TypeAlias = list[Visit]


def forward(
    work: Workspace,
    layers: Sequence[Dense],
    params: Array,
    inputs: Array,
    dropout: Dropout | None = None,
) -> Tape:
    """What each layer makes of `inputs = [1, x]`. The logits are `tape[-1].z`."""
    tape = []
    for layer in layers:
        visit = layer.forward(work, params, inputs, dropout)
        tape.append(visit)
        inputs = visit.outputs
    return tape


class Pullback(NamedTuple):
    """Every layer's delta. Any derivative is one more product away."""

    work: Workspace
    tape: Tape
    deltas: list[Array]

    def by_params(self, out: Array = None) -> Array:
        """The flat gradient, summed over the rows: `(n_params,)`. `out` is a buffer for it."""
        work, tape, deltas = self
        blocks = [v.layer.by_params(work, v, deltas[i], out) for i, v in enumerate(tape)]
        return work.backend.flatten(blocks, out)

    def by_params_of_rows(self) -> Array:
        """Each row's own gradient: `(rows, n_params)`."""
        work, tape, deltas = self
        blocks = [v.layer.by_params_of_rows(work, v, deltas[i]) for i, v in enumerate(tape)]
        return work.backend.flatten(blocks)

    def by_inputs(self) -> Array:
        """Each row's derivative by the network's inputs: `(rows, inputs)`."""
        first = self.tape[0]
        return first.layer.by_x(self.work, first, self.deltas[0])


def vjp(work: Workspace, tape: Tape, cotangent: Array) -> Pullback:
    """The backward pass: the derivatives of `sum(cotangent * logits)`."""
    deltas = [cotangent]
    for later, earlier in pairwise(reversed(tape)):
        by_a = later.layer.by_x(work, later, deltas[-1])
        deltas.append(earlier.layer.by_z(work, earlier, by_a))
    return Pullback(work, tape, deltas[::-1])


def jvp(work: Workspace, tape: Tape, d_params: Array, dx: Array = None) -> list[Tangent]:
    """How each layer changes when the parameters change by `d_params`, and the inputs by `dx`.

    The logits change by `tangents[-1].z`.
    """
    tangents = []
    for visit in tape:
        tangent = visit.layer.tangent(work, visit, d_params, dx)
        tangents.append(tangent)
        dx = tangent.a
    return tangents


def jvp_of_gradient(pullback: Pullback, tangents: list[Tangent], d_cotangent: Array) -> Array:
    """How `pullback.by_params()` changes along `tangents`, as the cotangent does by `d_cotangent`.

    It is the product rule on each line of the backward pass: Pearlmutter's Hessian product.
    """
    work, tape, deltas = pullback
    blocks, d_delta = [], d_cotangent
    for i in reversed(range(len(tape))):
        visit, delta, layer = tape[i], deltas[i], tape[i].layer
        blocks.append(layer.tangent_of_by_params(work, visit, tangents[i], delta, d_delta))
        if i > 0:
            by_a = work.backend.matmul(delta, visit.weights[..., 1:, :].mT)
            d_by_a = layer.tangent_of_by_x(work, visit, tangents[i], delta, d_delta)
            earlier = tape[i - 1]
            d_delta = earlier.layer.tangent_of_by_z(work, earlier, tangents[i - 1], by_a, d_by_a)
    return work.backend.flatten(blocks[::-1])
