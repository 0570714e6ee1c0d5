"""The fully connected layer.

The functions of `xp` are elementwise kernels for `work.fuse`. Shapes are those of one network.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..activations import SOFTMAX, Activation, activate, as_activation, curvature_of, times_slope
from ..backend import Array, Namespace, SparseRows, Workspace, multiply
from ..backprop import LayerCache, Outer, Tangent, copy
from ..checks import unexpected, whole_number
from ..dropout import Dropout, keep_factor
from ..tags import stored
from .base import Layer
from .bound import BoundLayer, Site
from .dense_jets import DenseJets
from .jets import JetRules


@stored("Dense")
@dataclass(frozen=True, init=False, repr=False)
class Dense(Layer):
    """`a = f([1, x] @ W)`. Its block `W` is `(1 + inputs, width)`, and row 0 is the bias.

    Args:
        width: The number of its outputs.
        activation: `f`, as a name that `MLP` takes or as an `Activation`; or None. `dropout`
            follows each layer that has one, but the network's last.

    Examples:
        >>> nn.Sequential(2, [nn.Dense(1, "relu")])([0.5, 1.0, 2.0], [[1, 1]])
        array([[3.5]])
    """

    width: int
    activation: Activation | None
    has_bias = True

    def __init__(self, width: int, activation: str | Activation | None = None) -> None:
        f = None if activation is None else as_activation(activation)
        if f is SOFTMAX:
            raise unexpected("activation", "an elementwise one", "'softmax', which is an output")
        vars(self).update(width=whole_number("width", width), activation=f)

    def __repr__(self) -> str:
        f = f", {self.activation.name!r}" if self.activation else ""
        return f"{type(self).__name__}({self.width}{f})"

    def shape(self, inputs: int) -> tuple[int, ...]:
        return 1 + inputs, self.width

    def outputs(self, inputs: int) -> int:
        return self.width

    def init(self, noise: Array) -> Array:
        gain = self.activation.gain if self.activation else 1.0
        block = noise * (gain / math.sqrt(len(noise) - 1))
        block[0] = 0
        return block

    def bind(self, site: Site) -> BoundLayer:
        is_rewritten = (type(self).forward, type(self).backward) != (Layer.forward, Layer.backward)
        return BoundLayer(self, site) if is_rewritten else BoundDense(self, site)


def _activate_and_drop(
    xp: Namespace, f: Activation, a: Array, slope: Array, z: Array, seeds: Array, *operands: Array
) -> tuple[Array, Array]:
    a, mask = f.value(xp, z), keep_factor(xp, z.dtype, seeds, *operands)
    dropped = a * mask
    mask *= f.slope(xp, z, a)
    return dropped, mask


def _delta(xp: Namespace, f: Activation, delta: Array, z: Array, a: Array) -> tuple[Array]:
    delta *= f.slope(xp, z, a)
    return (delta,)


def _deltas(
    xp: Namespace, f: Activation, delta: Array, d_delta: Array, *operands: Array
) -> tuple[Array, Array]:
    grad_a, d_grad_a, dz, z, a = operands
    slope, curvature = f.slope(xp, z, a), curvature_of(f, "hvp")(xp, z, a)
    return grad_a * slope, d_grad_a * slope + grad_a * (dz * curvature)


def _product(work: Workspace, inputs: Array, right: Array, out: Array) -> Array:
    if type(inputs) is SparseRows:  # A first layer's may be.
        return work.engine.sparse_matmul(inputs, right, out)
    return work.engine.matmul(inputs, right, out)


class BoundDense(BoundLayer):
    """Its cache saves `W`, `z`, `f(z)`, and with dropout `f'(z)` times the mask."""

    def __init__(self, layer: Dense, site: Site) -> None:
        super().__init__(layer, site)
        self.activation = layer.activation
        self.has_dropout = layer.activation is not None and not self.gives_logits

    # Forward.

    def forward(
        self, work: Workspace, params: Array, inputs: Array, dropout: Dropout | None
    ) -> LayerCache:
        """`z = [1, x] @ W` and `a = f(z)`."""
        f, weights, (outputs, a) = self.activation, self.weights(work, params), self._room(work)
        slope = None
        z = _product(work, inputs, weights, work.buffer(("z", self), self.fan_out) if f else a)
        if f is None:
            a = activated = z
        elif self.gives_logits:  # The loss writes over them.
            (activated,) = work.fuse(activate, f)(work.buffer(("f", self), self.fan_out), z)
            (a,) = work.fuse(copy)(a, activated)
        elif dropout is None:
            a = activated = work.fuse(activate, f)(a, z)[0]
        else:
            slope, activated = work.buffer(("slope", self), self.fan_out), None
            seeds = dropout.seeds[self.start][..., : work.rows, :]
            a, slope = work.fuse(_activate_and_drop, f)(a, slope, z, seeds, *dropout.operands)
        saved = weights, z, activated, slope
        return LayerCache(self, params, inputs, a, self._with_ones(work, a, outputs), saved)

    # Backward. `delta` is the derivative by `z`.

    def delta(self, work: Workspace, cache: LayerCache, grad_a: Array) -> Array:
        """`grad_a * f'(z)`."""
        if self.activation is None:
            return grad_a
        if self.is_last:
            (grad_a,) = work.fuse(copy)(work.buffer(("delta", self), self.fan_out), grad_a)
        _, z, a, dropped_slope = cache.saved
        if dropped_slope is not None:
            return work.fuse(multiply)(grad_a, dropped_slope)[0]
        return work.fuse(_delta, self.activation)(grad_a, z, a)[0]

    def grad_x(self, work: Workspace, cache: LayerCache, delta: Array) -> Array:
        """`delta @ W[1:].T`, of shape `(rows, fan_in)`."""
        out = work.buffer(("grad_x", self), self.fan_in)
        return work.engine.matmul(delta, cache.saved[0][..., 1:, :].mT, out)

    def grad_params(
        self, work: Workspace, cache: LayerCache, delta: Any, flat: Array
    ) -> list[Array]:
        """`[1, x].T @ delta`. The ones give the bias row."""
        grad_weights = self.grad_weights(work, cache, delta, [], flat)
        return self.grad_blocks(work, cache.params, grad_weights, flat)

    def grad_weights(
        self, work: Workspace, cache: LayerCache, delta: Array, more: Sequence[Any], flat: Array
    ) -> Array:
        """The same by `W`, plus `[0, dx].T @ delta` for `more` pairs of those."""
        device = work.device
        found = _product(work, cache.inputs.mT, delta, self.block(device, flat))
        for dx, other in more:
            below = work.engine.add_product(found[..., 1:, :], dx.mT, other)
            if not device.in_place:
                found = device.xp.concat([found[..., :1, :], below], axis=-2)
        return found

    def outers(self, work: Workspace, cache: LayerCache, delta: Any) -> list[Outer]:
        return self.outer_blocks(work, cache, [Outer(self.start, cache.inputs, delta)])

    # Tangent.

    has_tangent = True

    def tangent(self, work: Workspace, cache: LayerCache, d_params: Array, dx: Array) -> Tangent:
        """`dz = [1, x] @ dW + dx @ W[1:]` and `da = dz * f'(z)`."""
        f, (weights, z, a, _) = self.activation, cache.saved
        dz, d_weights = work.buffer(("dz", self), self.fan_out), None
        if d_params is None:
            dz = work.engine.matmul(dx, weights[..., 1:, :], dz)
        else:
            d_weights = self.d_weights(work, cache.params, d_params)
            dz = _product(work, cache.inputs, d_weights, dz)
            if dx is not None:
                dz = work.engine.add_product(dz, dx, weights[..., 1:, :])
        da = (
            work.fuse(times_slope, f)(work.buffer(("da", self), self.fan_out), dz, z, a)[0]
            if f
            else dz
        )
        return Tangent(da, (d_params, d_weights, dx, dz))

    def tangent_of_backward(
        self,
        work: Workspace,
        cache: LayerCache,
        tangent: Tangent,
        grads: tuple[Array, Array],
        flat: Array,
    ) -> tuple[list[Array], tuple[Array, Array]]:
        """The product rule on each line of the backward pass."""
        engine, (weights, z, a, _), (_, d_weights, _, dz) = work.engine, cache.saved, tangent.saved
        delta, d_delta = grads
        if self.activation is not None:
            outs = (work.buffer((name, self), self.fan_out) for name in ("delta", "d_delta"))
            delta, d_delta = work.fuse(_deltas, self.activation)(*outs, *grads, dz, z, a)
        grad_x = d_grad_x = None
        if self.start > 0:  # Otherwise no parameters lie before it, and the pass ends.
            grad_x, out = (
                self.grad_x(work, cache, delta),
                work.buffer(("d_grad_x", self), self.fan_in),
            )
            d_grad_x = engine.matmul(d_delta, weights[..., 1:, :].mT, out)
            d_grad_x = engine.add_product(d_grad_x, delta, d_weights[..., 1:, :].mT)
        return self.d_grad_params(work, cache, tangent, delta, d_delta, flat), (grad_x, d_grad_x)

    def d_grad_params(
        self,
        work: Workspace,
        cache: LayerCache,
        tangent: Tangent,
        delta: Array,
        d_delta: Array,
        flat: Array,
    ) -> list[Array]:
        """`[1, x].T @ d_delta + [0, dx].T @ delta`."""
        dx = tangent.saved[2]
        return [self.grad_weights(work, cache, d_delta, [] if dx is None else [(dx, delta)], flat)]

    @cached_property
    def jets(self) -> JetRules:
        return DenseJets(self)

    # `W` is the block itself. A subclass computes it from its blocks.

    def weights(self, work: Workspace, params: Array) -> Array:
        return work.device.matrix(params, *self.blocks[0])

    def d_weights(self, work: Workspace, params: Array, d_params: Array) -> Array:
        return self.block(work.device, d_params)

    def grad_blocks(
        self, work: Workspace, params: Array, grad_weights: Array, flat: Array
    ) -> list[Array]:
        return [grad_weights]

    def outer_blocks(self, work: Workspace, cache: LayerCache, terms: list[Outer]) -> list[Outer]:
        return terms
