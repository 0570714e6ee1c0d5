"""The forward pass and the backward pass.

Arrays have the shape `(rows, width)`, behind an axis of members if the parameters are a stack.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol

from .activations import Activation
from .backend import Array, Backend, Masks, Namespace


class Architecture(Protocol):
    @property
    def sizes(self) -> tuple[int, ...]: ...
    @property
    def activation(self) -> tuple[Activation, ...]: ...
    @property
    def output(self) -> Activation: ...


def split(xp: Namespace, sizes: Sequence[int], flat: Array) -> list[Array]:
    """The `(1 + fan_in, fan_out)` blocks of a flat vector. On NumPy and CuPy they are views."""
    blocks, start = [], 0
    for fan_in, fan_out in pairwise(sizes):
        stop = start + (1 + fan_in) * fan_out
        blocks.append(xp.reshape(flat[..., start:stop], (*flat.shape[:-1], 1 + fan_in, fan_out)))
        start = stop
    return blocks


def _activate(xp: Namespace, f: Activation, a: Array, z: Array) -> tuple[Array]:
    return (f.value(xp, z),)


def _activate_and_drop(
    xp: Namespace, f: Activation, a: Array, mask: Array, z: Array
) -> tuple[Array, Array]:
    """The activation after dropout, and its slope in place of the mask."""
    a = f.value(xp, z)
    dropped = a * mask
    mask *= f.slope(xp, z, a)
    return dropped, mask


def _times_slope(xp: Namespace, f: Activation, delta: Array, z: Array, a: Array) -> tuple[Array]:
    delta *= f.slope(xp, z, a)
    return (delta,)


class Pass:
    """Both passes for batches of one shape. Each call overwrites what the last one returned."""

    def __init__(
        self, net: Architecture, backend: Backend, shape: tuple[int, ...], narrow: bool = False
    ) -> None:
        """`shape` is `(rows,)` or `(members, rows)`. `narrow` lays the logits out for a cost."""
        self.net, self.backend = net, backend
        hidden = net.sizes[1:-1]
        buffers = [backend.padded_buffer((*shape, width)) for width in hidden]
        self._padded = [padded for padded, _ in buffers]
        self._activate = [backend.fuse(_activate, f) for f in net.activation]
        self._times_slope = [backend.fuse(_times_slope, f) for f in net.activation]
        self._dropped_slopes: list[Array] = []
        self._deltas: list[Array] = [None] * len(hidden)
        self.a = [a for _, a in buffers]
        self.z: list[Array] = [None] * len(hidden)
        self.z.append(backend.buffer((*shape, net.sizes[-1]), narrow))
        self.inputs: list[Array] = []

    def forward(self, layers: Sequence[Array], inputs: Array, masks: Masks | None = None) -> Array:
        """The last layer's `z` for `inputs = [1, x]`, with dropout if there are `masks`."""
        backend, z, a = self.backend, self.z, self.a
        self.inputs, self._dropped_slopes = [inputs], []
        for i, f in enumerate(self.net.activation):
            z[i] = backend.matmul(inputs, layers[i], z[i])
            if masks is None:
                (a[i],) = self._activate[i](a[i], z[i])
            else:
                a[i], slope = backend.fuse(_activate_and_drop, f)(a[i], masks(z[i].shape), z[i])
                self._dropped_slopes.append(slope)
            inputs = backend.with_ones(a[i], self._padded[i])
            self.inputs.append(inputs)
        z[-1] = backend.matmul(inputs, layers[-1], z[-1])
        return z[-1]

    def backward(
        self, layers: Sequence[Array], delta: Array, sources: Sequence[Array] = ()
    ) -> list[Array]:
        """Every layer's delta from the last one's. `sources` are added to the hidden deltas."""
        deltas = [*self._deltas, delta]
        for i in reversed(range(len(self._deltas))):
            delta = self.backend.matmul(delta, layers[i + 1][..., 1:, :].mT, deltas[i])
            if self._dropped_slopes:
                delta *= self._dropped_slopes[i]
            else:
                (delta,) = self._times_slope[i](delta, self.z[i], self.a[i])
            if sources:
                delta += sources[i]
            deltas[i] = self._deltas[i] = delta
        return deltas

    def gradients(self, deltas: Sequence[Array], out: Sequence[Array]) -> list[Array]:
        """Each layer's gradient. The column of ones gives the bias row in the same product."""
        matmul = self.backend.matmul
        return [
            matmul(a.mT, d, block) for a, d, block in zip(self.inputs, deltas, out, strict=True)
        ]


def rows_per_chunk(backend: Backend, entries_per_row: int) -> int:
    """How many rows to work on at once: bounded memory, yet enough rows for efficient products."""
    efficient = min(512, 16 * backend.chunk_size // entries_per_row) if backend.on_host else 1
    return max(1, backend.chunk_size // entries_per_row, efficient)
