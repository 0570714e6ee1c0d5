"""A dense layer's rules for jets. `c` is any derivative, and `i` and `j` are two directions.

    forward     z_c  = x_c @ W[1:]
                a_i  = f' z_i
                a_ij = f' z_ij + f'' z_i z_j

    backward    delta_ij = f' grad_a_ij
                delta_i  = f' grad_a_i + f'' sum_j grad_a_ij z_j          twice for j = i
                delta    = f' grad_a   + f'' sum_c grad_a_c z_c + f''' sum_ij grad_a_ij z_i z_j
                grad_W   = [1, x].T @ delta + sum_c [0, x_c].T @ delta_c
                grad_x_c = delta_c @ W[1:].T

The functions of `xp` are elementwise kernels for `work.fuse`.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..activations import Activation, curvature_of, third_derivative
from ..backend import Array, Namespace, Workspace
from ..backprop import Jet, LayerCache, Outer, Pairs
from .jets import JetRules, parts_of

if TYPE_CHECKING:
    from .dense import BoundDense


def _first(xp: Namespace, f: Activation, *operands: Array) -> tuple[Array, Array, Array]:
    _, _, _, z_i, z, a = operands
    # Either may be a constant.
    slope, curvature = f.slope(xp, z, a), curvature_of(f, "a derivative by x")(xp, z, a)
    return slope * z_i, slope + 0.0 * z, curvature + 0.0 * z


def _product(xp: Namespace, out: Array, a: Array, b: Array) -> tuple[Array]:
    return (a * b,)


def _second(xp: Namespace, a_ij: Array, *operands: Array) -> tuple[Array]:
    z_ij, z_i, z_j, slope, curvature = operands
    return (slope * z_ij + curvature * z_i * z_j,)


def _deltas(xp: Namespace, is_first: bool, delta: Array, *operands: Array) -> tuple[Array, Array]:
    _, grad_a, grad_a_c, z_c, slope, curvature = operands
    return (slope * grad_a if is_first else delta) + curvature * grad_a_c * z_c, slope * grad_a_c


def _third(xp: Namespace, f: Activation, out: Array, z: Array, a: Array) -> tuple[Array]:
    return (third_derivative(xp, f, z, a) + 0.0 * z,)


def _pair_deltas(
    xp: Namespace, share: float, delta: Array, delta_i: Array, *operands: Array
) -> tuple[Array, Array]:
    grad_a_ij, z_i, z_j, curvature, third = operands
    common = share * grad_a_ij * z_j
    return delta + third * common * z_i, delta_i + 2.0 * curvature * common


class DenseJets(JetRules):
    """Its cache saves the layer's own, the jets of `x` and `z`, the pairs, `f'` and `f''`."""

    layer: "BoundDense"

    def _rooms(self, work: Workspace, name: str, count: int) -> Jet:
        return [work.buffer((name, c, self), self.layer.fan_out) for c in range(count)]

    def forward(
        self, work: Workspace, cache: LayerCache, dx: Sequence[Array], pairs: Pairs
    ) -> LayerCache:
        f, (weights, value, activated, _) = self.layer.activation, cache.saved
        rooms = zip(dx, self._rooms(work, "z", len(dx)), strict=True)
        z = [value, *(work.engine.matmul(each, weights[..., 1:, :], out) for each, out in rooms)]
        a, slope, curvature = z, None, None
        if f is not None:
            a, slopes = [None, *self._rooms(work, "a", len(dx))], self._rooms(work, "slopes", 2)
            a[1], slope, curvature = work.fuse(_first, f)(a[1], *slopes, z[1], value, activated)
            for c, pair in list(parts_of(z, pairs))[1:]:
                more = (z[pair[0]], z[pair[1]], slope, curvature) if pair else (slope,)
                (a[c],) = work.fuse(_second if pair else _product)(a[c], z[c], *more)
        saved = cache, dx, z, pairs, slope, curvature
        return cache._replace(layer=self, a=[cache.a, *a[1:]], saved=saved)

    def delta(self, work: Workspace, cache: LayerCache, grad_a: Jet) -> Jet:
        f, (own, _, z, pairs, slope, curvature) = self.layer.activation, cache.saved
        if f is None:
            return grad_a
        delta = self._rooms(work, "delta", len(z))
        for c in range(1, len(z)):
            given = delta[0], delta[c], grad_a[0], grad_a[c], z[c], slope, curvature
            delta[0], delta[c] = work.fuse(_deltas, c == 1)(*given)
        if pairs:
            (third,) = work.fuse(_third, f)(*self._rooms(work, "third", 1), z[0], own.saved[2])
        for c, pair in enumerate(pairs, len(z) - len(pairs)):
            orders = dict.fromkeys([pair, pair[::-1]])
            for i, j in orders:
                given = delta[0], delta[i], grad_a[c], z[i], z[j], curvature, third
                delta[0], delta[i] = work.fuse(_pair_deltas, 1 / len(orders))(*given)
        return delta

    def grad_x(self, work: Workspace, cache: LayerCache, delta: Jet) -> Jet:
        weights = cache.saved[0].saved[0][..., 1:, :].mT
        return [
            work.engine.matmul(each, weights, work.buffer(("grad_x", c, self), self.layer.fan_in))
            for c, each in enumerate(delta)
        ]

    def grad_params(
        self, work: Workspace, cache: LayerCache, delta: Any, flat: Array
    ) -> list[Array]:
        own, dx, *_ = cache.saved
        more = list(zip(dx, delta[1:], strict=True))
        grad_weights = self.layer.grad_weights(work, own, delta[0], more, flat)
        return self.layer.grad_blocks(work, own.params, grad_weights, flat)

    def outers(self, work: Workspace, cache: LayerCache, delta: Any) -> list[Outer]:
        work.require_eager("each row's gradient of a derivative")
        device, (own, dx, *_) = work.device, cache.saved
        zeros = device.zeros((*dx[0].shape[:-1], 1))
        lefts = own.inputs, *(device.xp.concat([zeros, each], axis=-1) for each in dx)
        terms = [Outer(self.start, *each) for each in zip(lefts, delta, strict=True)]
        return self.layer.outer_blocks(work, own, terms)
