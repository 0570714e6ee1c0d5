"""A dense layer with a learnt gate for each group of inputs, so that irrelevant ones are dropped.

Its weights are written as `gate * raw`. Weight decay on both factors acts as a group lasso (Kolb et
al., 2025, "Differentiable sparsity via D-gating"). Multiplied out, they are a `Dense` layer's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..activations import Activation
from ..backend import Array, Device, Namespace, Workspace, multiply
from ..backprop import LayerCache, Outer, Tangent, multiplied_out
from ..checks import unexpected
from .bound import Block, Site
from .dense import BoundDense, Dense

# Adam moves all parameters equally fast, so a gate that counts four times moves four times as fast.
_GATE_UNIT = 4.0


@dataclass(frozen=True, init=False, repr=False)
class GatedDense(Dense):
    """`W[1 + i] = gate[groups[i]] * factors[i] * raw[1 + i]`. A column of gates follows `raw`.

    Scaling `W`, and not the inputs, spares the backward pass a product.
    """

    groups: tuple[int, ...]  # Each input's gate, in rising order from 0.
    factors: tuple[float, ...]  # Each input's fixed scale.

    def __init__(
        self,
        width: int,
        activation: str | Activation | None,
        groups: Sequence[int],
        factors: Sequence[float],
    ) -> None:
        super().__init__(width, activation)
        vars(self).update(groups=tuple(map(int, groups)), factors=tuple(map(float, factors)))

    def bind(self, site: Site) -> "BoundGatedDense":
        return BoundGatedDense(self, site)


def _scale(xp: Namespace, out: Array, array: Array, *scales: Array) -> tuple[Array]:
    gates, factors, ungated = scales
    return (array * (gates * factors + ungated),)


def _rescale(
    xp: Namespace, array: Array, gates: Array, factors: Array, ungated: Array
) -> tuple[Array]:
    array *= gates * factors + ungated
    return (array,)


class BoundGatedDense(BoundDense):
    def __init__(self, layer: GatedDense, site: Site) -> None:
        super().__init__(layer, site)
        steps, factors = np.diff([-1, *layer.groups]), layer.factors
        if not len(steps) == len(factors) == self.fan_in or steps[0] != 1 or set(steps) - {0, 1}:
            raise unexpected(repr(layer), "a factor and a rising group for each input", "others")
        # The bias row counts as one of the first group, with a factor of 0.
        self._groups, self._factors = np.array([0, *layer.groups]), np.array([0, *layer.factors])
        self._ends = np.searchsorted(self._groups, np.arange(self._groups[-1] + 2))
        self._ungated, self._units = np.eye(1 + self.fan_in, 1), _GATE_UNIT * self._factors[:, None]
        self.gates = Block(self.blocks[0].stop, len(self._ends) - 1, 1)
        self.blocks += (self.gates,)

    def initial(self, noise: Array) -> Array:
        raw = super().initial(noise[: self.gates.start - self.start]).reshape(-1, self.fan_out)
        raw[1:] /= self._factors[1:, None]
        return np.append(raw, np.full(self.gates.rows, 1 / _GATE_UNIT))

    def penalised(self, bias: bool) -> Array:
        if bias:
            return np.ones(self.size)
        # That of `W` itself, while the gates are at their start.
        return np.append(np.repeat(self._factors**2, self.fan_out), np.zeros(self.gates.rows))

    def unfold(self, device: Device, params: Array) -> Array:
        """From the parameters of a network with a `Dense` layer in its place, to its own."""
        split, stack = self.gates.start, params.shape[:-1]
        gates = device.zeros((*stack, self.gates.rows)) + 1 / _GATE_UNIT
        raw = self.block(device, params) / device.floats(self._factors[:, None] + self._ungated)
        parts = params[..., : self.start], device.flatten([raw]), gates, params[..., split:]
        return device.xp.concat(parts, axis=-1)

    def fold(self, device: Device, params: Array) -> Array:
        """The way back."""
        weights = device.flatten([self.weights(Workspace(device, params.shape[:-1], 0), params)])
        parts = params[..., : self.start], weights, params[..., self.gates.stop :]
        return device.xp.concat(parts, axis=-1)

    def _scales(self, work: Workspace, flat: Array, name: str) -> list[Array]:
        """Columns of `gates`, `factors` and `ungated`, with an entry for each row of `W`."""
        out, groups = work.per_member((name, self), 1 + self.fan_in, 1), self._groups
        gates = self.gates.of(work.device, flat)
        return [
            work.engine.gather(gates, work.constant(("groups", self), groups), out),
            work.constant(("factors", self), self._units),
            work.constant(("ungated", self), self._ungated),
        ]

    def weights(self, work: Workspace, params: Array) -> Array:
        out, raw = (
            work.per_member(("W", self), *self.blocks[0][1:]),
            self.block(work.device, params),
        )
        return work.fuse(_scale)(out, raw, *self._scales(work, params, "gates"))[0]

    def d_weights(self, work: Workspace, params: Array, d_params: Array) -> Array:
        work.require_eager("a tangent of the gates")
        raw, d_raw = (self.block(work.device, each) for each in (params, d_params))
        gates, factors, ungated = self._scales(work, params, "gates")
        d_gates = self._scales(work, d_params, "d_gates")[0]
        return d_raw * (gates * factors + ungated) + raw * (d_gates * factors)

    def grad_blocks(
        self, work: Workspace, params: Array, grad_weights: Array, flat: Array, ungated: bool = True
    ) -> list[Array]:
        """It writes over `grad_weights`."""
        raw, (gates, factors, ones) = (
            self.block(work.device, params),
            self._scales(work, params, "grad"),
        )
        if grad_weights.ndim > raw.ndim:  # It has an axis of rows.
            raw, gates = raw[..., None, :, :], gates[..., None, :, :]
        (of_inputs,) = work.fuse(multiply)(work.engine.row_dot(grad_weights, raw), factors)
        ends, out = work.constant(("ends", self), self._ends), self.gates.of(work.device, flat)
        grad_gates = work.engine.sum_ranges(of_inputs, ends, out)
        return [
            *work.fuse(_rescale)(grad_weights, gates, factors, ones if ungated else 0.0),
            grad_gates,
        ]

    def outer_blocks(self, work: Workspace, cache: LayerCache, terms: list[Outer]) -> list[Outer]:
        work.require_eager("the gates' gradient for each row")
        flat = multiplied_out(work, terms)
        of_weights = work.device.xp.reshape(flat, (*flat.shape[:-1], *self.blocks[0][1:]))
        return self._as_outers(work, cache, self.grad_blocks(work, cache.params, of_weights, None))

    def d_grad_params(
        self,
        work: Workspace,
        cache: LayerCache,
        tangent: Tangent,
        delta: Array,
        d_delta: Array,
        flat: Array,
    ) -> list[Array]:
        (change,) = super().d_grad_params(work, cache, tangent, delta, d_delta, flat)
        blocks, d_params = self.grad_blocks(work, cache.params, change, flat), tangent.saved[0]
        grad_weights = work.device.matmul(cache.inputs.mT, delta)
        for i, own in enumerate(self.grad_blocks(work, d_params, grad_weights, None, False)):
            blocks[i] += own
        return blocks
