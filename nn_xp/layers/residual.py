"""The skip connection. Each rule is a pass of `backprop` over its layers, plus the identity."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..backend import Array, Workspace
from ..backprop import (
    LayerCache,
    Outer,
    Pairs,
    Tangent,
    forward,
    forward_jets,
    jvp,
    jvp_of_backward,
    sum_of,
    vjp,
)
from ..checks import unexpected
from ..dropout import Dropout
from ..tags import stored
from .base import Layer, checked_layers
from .bound import BoundLayer, Chain, Site, bind_all
from .jets import JetRules


@stored("Residual")
@dataclass(frozen=True, init=False, repr=False)
class Residual(Layer):
    """`a = x + layers(x)`. Its parameters are those of its layers, in order.

    It is from He et al. (2016), "Deep residual learning for image recognition".

    Args:
        layers: Any layers, of which the last has as many outputs as the first has inputs.

    Examples:
        >>> block = nn.Residual([nn.LayerNorm(), nn.Dense(16, "relu"), nn.Dense(8)])
        >>> nn.Sequential(4, [nn.Dense(8), block, block, nn.Dense(1)]).n_params
        641
    """

    layers: tuple[Layer, ...]

    def __init__(self, layers: Sequence[Layer]) -> None:
        vars(self).update(layers=checked_layers(layers))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.layers)})"

    def bind(self, site: Site) -> BoundLayer:
        if (type(self).forward, type(self).backward) != (Layer.forward, Layer.backward):
            found = "a subclass of Residual, whose own would not be called"
            raise unexpected(f"layer {type(self).__name__!r}", "a subclass of Layer", found)
        return BoundResidual(self, site)


class BoundResidual(BoundLayer):
    """Its cache saves its layers' tape, and its delta is `grad_a` with their pullback."""

    def __init__(self, layer: Residual, site: Site) -> None:
        super().__init__(layer, site)
        self._chain = bind_all(layer.layers, self.start, self.fan_in, is_nested=True)
        self.blocks = tuple(block for each in self._chain for block in each.blocks)
        if (width := self._chain[-1].fan_out) != self.fan_in:
            expected = f"layers that end with as many outputs as it has inputs, {self.fan_in}"
            raise unexpected(repr(layer), expected, width)

    @property
    def leaves(self) -> Chain:
        return tuple(leaf for each in self._chain for leaf in each.leaves)

    def forward(
        self, work: Workspace, params: Array, inputs: Array, dropout: Dropout | None
    ) -> LayerCache:
        tape, (outputs, a) = forward(work, self._chain, params, inputs, dropout), self._room(work)
        (a,) = work.fuse(sum_of)(a, inputs[..., 1:], tape[-1].a)
        return LayerCache(self, params, inputs, a, self._with_ones(work, a, outputs), tape)

    def delta(self, work: Workspace, cache: LayerCache, grad_a: Array) -> Any:
        return grad_a, vjp(work, cache.saved, grad_a)

    def grad_x(self, work: Workspace, cache: LayerCache, delta: Any) -> Array:
        return self._sum(work, "grad_x", delta[0], delta[1].grad_inputs())

    def grad_params(
        self, work: Workspace, cache: LayerCache, delta: Any, flat: Array
    ) -> list[Array]:
        return list(delta[1].blocks(flat))

    def outers(self, work: Workspace, cache: LayerCache, delta: Any) -> list[Outer]:
        return list(delta[1].outers())

    def tangent(self, work: Workspace, cache: LayerCache, d_params: Array, dx: Array) -> Tangent:
        tangents = jvp(work, cache.saved, d_params, dx)
        da = tangents[-1].a
        return Tangent(da if dx is None else self._sum(work, "da", dx, da), tangents)

    def tangent_of_backward(
        self,
        work: Workspace,
        cache: LayerCache,
        tangent: Tangent,
        grads: tuple[Array, Array],
        flat: Array,
    ) -> tuple[list[Array], tuple[Array, Array]]:
        parts, inner = jvp_of_backward(work, cache.saved, tangent.saved, grads, flat)
        if self.start == 0:
            return parts, inner
        grad_x = self._sum(work, "grad_x", grads[0], inner[0])
        return parts, (grad_x, self._sum(work, "d_grad_x", grads[1], inner[1]))

    def _sum(self, work: Workspace, name: Hashable, a: Any, b: Any) -> Any:
        """Of two matrices, or of two jets."""
        if isinstance(a, list):
            return [self._sum(work, (name, c), a[c], b[c]) for c in range(len(a))]
        return work.fuse(sum_of)(work.buffer((name, self), self.fan_in), a, b)[0]

    @cached_property
    def jets(self) -> JetRules:
        return _ResidualJets(self)


class _ResidualJets(JetRules):
    """Its cache has the layer itself, whose backward rules serve jets as they are."""

    layer: BoundResidual

    def forward(
        self, work: Workspace, cache: LayerCache, dx: Sequence[Array], pairs: Pairs
    ) -> LayerCache:
        tape = forward_jets(work, cache.saved, dx, pairs)
        da = self.layer._sum(work, "jet", list(dx), tape[-1].a[1:])
        return cache._replace(a=[cache.a, *da], saved=tape)
