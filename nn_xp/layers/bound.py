"""A layer in its place in a network, with the rules that `backprop` chains and explains."""

import reprlib
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..activations import Activation
from ..backend import HOST, Array, Device, Namespace, Workspace, is_array
from ..backprop import LayerCache, Outer, Tangent, copy, sum_of
from ..checks import unexpected, whole_number
from ..dropout import Dropout
from ..duals import change
from .jets import JetRules

if TYPE_CHECKING:
    from .base import Layer

# Which arguments of each of a layer's methods are blocks: `params`, and any `d_params`.
_BLOCKS = {"forward": (0,), "jvp": (0, 2), "backward": (0,), "backward_jvp": (0, 3)}
# These are how a method's results change when `x` and `dx` do, by two more arguments.
_BLOCKS |= {"d_jvp": _BLOCKS["jvp"], "d_backward_jvp": _BLOCKS["backward_jvp"]}


class Site(NamedTuple):
    start: int  # Of the layer's parameters in the flat vector.
    fan_in: int
    is_last: bool  # In the network, or in the layer that holds it.
    is_nested: bool


class Block(NamedTuple):
    """A matrix in the flat parameters."""

    start: int
    rows: int
    columns: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns

    def of(self, device: Device, flat: Array) -> Array:
        """Its entries of a flat vector, or None for None."""
        return None if flat is None else device.matrix(flat, *self)


def bind_all(layers: Sequence["Layer"], start: int, fan_in: int, is_nested: bool) -> "Chain":
    chain: list[BoundLayer] = []
    for i, layer in enumerate(layers, 1):
        chain.append(layer.bind(Site(start, fan_in, i == len(layers), is_nested)))
        start, fan_in = start + chain[-1].size, chain[-1].fan_out
    return tuple(chain)


class BoundLayer:
    """A layer with its sizes, and its rules for whole stacks. Here they call its own methods."""

    activation: Activation | None = None
    has_dropout = False

    def __init__(self, layer: "Layer", site: Site) -> None:
        self.layer, self.name, self.is_built_in = layer, type(layer).__name__, layer.is_built_in
        self.start, self.fan_in, self.is_last, is_nested = site
        self.gives_logits = self.is_last and not is_nested
        self.fan_out = whole_number(f"layer {self.name!r}, `outputs`", layer.outputs(self.fan_in))
        self.shape = shape = layer.shape(self.fan_in)
        self.blocks: tuple[Block, ...] = ()
        if shape is not None:
            name = f"layer {self.name!r}, `shape`"
            if not isinstance(shape, tuple) or len(shape) > 2:
                raise unexpected(name, "a tuple of at most two sizes, or None", repr(shape))
            sizes = [whole_number(name, size) for size in (1, 1, *shape)[-2:]]
            self.blocks = (Block(self.start, *sizes),)

    @property
    def size(self) -> int:
        return self.blocks[-1].stop - self.start if self.blocks else 0

    @property
    def leaves(self) -> "Chain":
        """The layers that it is made of."""
        return (self,)

    def block(self, device: Device, flat: Array) -> Array:
        return self.blocks[0].of(device, flat) if self.blocks else None

    def initial(self, noise: Array) -> Array:
        """Its flat starting parameters, from as many standard normal numbers."""
        found = self.layer.init(noise.reshape(self.shape))
        return HOST.floats(self._checked("init", found, self.shape)).ravel()

    def penalised(self, bias: bool) -> Array:
        """The weight of each of its parameters' squares in the L2 penalty."""
        weights = np.ones(self.shape or self.size)
        weights[:1] = bias or not self.layer.has_bias
        return weights.ravel()

    def _checked(self, method: str, found: Array, shape: tuple[int, ...] | None) -> Array:
        own = getattr(found, "shape", None)
        if not self.is_built_in and own != shape:
            given = f"shape {tuple(own)}" if own is not None else reprlib.repr(found)
            raise unexpected(f"layer {self.name!r}", f"shape {shape} from `{method}`", given)
        return found

    # Forward. `inputs` is `[1, x]`.

    def forward(
        self, work: Workspace, params: Array, inputs: Array, dropout: Dropout | None
    ) -> LayerCache:
        (outputs, a), block = self._room(work), self.block(work.device, params)
        (a,) = work.call(_forward, self, "forward")(a, block, inputs[..., 1:])
        return LayerCache(self, params, inputs, a, self._with_ones(work, a, outputs))

    def _room(self, work: Workspace) -> tuple[Array, Array]:
        """Buffers for `[1, a]` and for `a`."""
        if self.is_last:
            return None, work.buffer(("a", self), self.fan_out, narrow=self.gives_logits)
        return work.padded(("a", self), self.fan_out)

    def _with_ones(self, work: Workspace, a: Array, outputs: Array) -> Array:
        return None if self.is_last else work.device.with_ones(a, outputs)

    # Backward. A `delta` is whatever the three rules after it start from.

    def delta(self, work: Workspace, cache: LayerCache, grad_a: Array) -> Any:
        """It may write over `grad_a`, unless the layer is the last."""
        return grad_a, *self.pull(work, cache, "backward", "grad", grad_a)

    def grad_x(self, work: Workspace, cache: LayerCache, delta: Any) -> Array:
        return delta[1]

    def grad_params(
        self, work: Workspace, cache: LayerCache, delta: Any, flat: Array
    ) -> list[Array]:
        """Its blocks of the gradient. They are written into the buffer `flat`, if there is one."""
        if flat is None or not self.blocks:
            return list(delta[2:])
        return list(work.fuse(copy)(self.block(work.device, flat), delta[2]))

    def outers(self, work: Workspace, cache: LayerCache, delta: Any) -> list[Outer]:
        """The same before the sum over rows."""
        return self.pull_each_row(work, cache, "backward", delta[0])

    def pull(
        self, work: Workspace, cache: LayerCache, method: str, name: Hashable, *more: Array
    ) -> tuple[Array, ...]:
        """`grad_x` and any block, by a method like `backward`, in buffers of this name."""
        block, out = self.block(work.device, cache.params), work.buffer((name, self), self.fan_in)
        room = work.per_member((name, self), *block.shape[-2:]) if self.blocks else None
        return work.call(_backward, self, method)(out, room, block, cache.inputs[..., 1:], *more)

    def pull_each_row(
        self, work: Workspace, cache: LayerCache, method: str, *more: Array
    ) -> list[Outer]:
        """The block again, with each row as a batch of its own."""
        if not self.blocks:
            return []
        work.require_eager(f"a gradient of {self.name} for each row")
        arguments = [
            a[..., None, :, :] if i in _BLOCKS[method] else a[..., None, :]
            for i, a in enumerate(
                [self.block(work.device, cache.params), cache.inputs[..., 1:], *more]
            )
        ]
        _, block = work.call(_backward, self, method)(None, None, *arguments)
        return self._as_outers(work, cache, [block])

    def _as_outers(self, work: Workspace, cache: LayerCache, blocks: list[Array]) -> list[Outer]:
        """From its blocks of each row's gradient. The other factor is the column of ones."""
        return [Outer(self.start, cache.inputs[..., :1], work.device.flatten(blocks))]

    # Tangent. `dq` is the change of `q` along a direction. These rules are for no dropout.

    @property
    def has_tangent(self) -> bool:
        return self.layer.has_jvp

    def tangent(self, work: Workspace, cache: LayerCache, d_params: Array, dx: Array) -> Tangent:
        """`d_params` or `dx` is None if it stays as it is."""
        d_block = self.unchanged(work) if d_params is None else self.block(work.device, d_params)
        dx = work.zeros(("dx", self), self.fan_in) if dx is None else dx
        return Tangent(self.push(work, cache, "jvp", "da", d_block, dx), (d_block, dx))

    def unchanged(self, work: Workspace) -> Array:
        """A change of 0 in its block, if it has one."""
        return work.constant(("zeros", self), np.zeros(self.blocks[0][1:])) if self.blocks else None

    def push(
        self, work: Workspace, cache: LayerCache, method: str, name: Hashable, *more: Array
    ) -> Array:
        """A change of `a`, by a method like `jvp`, in a buffer of this name."""
        block, da = self.block(work.device, cache.params), work.buffer((name, self), self.fan_out)
        return work.call(_forward, self, method)(da, block, cache.inputs[..., 1:], *more)[0]

    def tangent_of_backward(
        self,
        work: Workspace,
        cache: LayerCache,
        tangent: Tangent,
        grads: tuple[Array, Array],
        flat: Array,
    ) -> tuple[list[Array], tuple[Array, Array]]:
        """From `grad_a` and its change: the change of its blocks, and `grad_x` with its change."""
        grad_a, d_grad_a = grads
        through_grad = self.pull(work, cache, "backward", "through", d_grad_a)
        own = self.pull(work, cache, "backward_jvp", "own", grad_a, *tangent.saved)
        outs = work.buffer(("d_grad_x", self), self.fan_in), self.block(work.device, flat)
        d_grad_x, *parts = (
            a + b if out is None else work.fuse(sum_of)(out, a, b)[0]
            for out, a, b in zip(outs, through_grad, own, strict=False)
        )
        # With no parameters before it, the pass ends here.
        grad_x = self.pull(work, cache, "backward", "grad", grad_a)[0] if self.start > 0 else None
        return parts, (grad_x, d_grad_x)

    @cached_property
    def jets(self) -> "JetRules":
        return JetRules(self)


Chain = tuple[BoundLayer, ...]


# The layer's methods as functions of matrices, for `work.call`.


def _call(xp: Namespace, bound: BoundLayer, method: str, given: Sequence[Array]) -> Any:
    """The blocks get the shape that the layer asked for."""
    index = (0,) * (2 - len(bound.shape or ())) + (...,)
    arguments = [
        a if a is None or i not in _BLOCKS[method] else a[index] for i, a in enumerate(given)
    ]
    try:
        if method.startswith("d_"):
            return _changed(xp, bound, method.removeprefix("d_"), *arguments)
        return getattr(bound.layer, method)(xp, *arguments)
    except TypeError as error:
        if not isinstance(given[1], np.ndarray) and any(map(is_array, vars(bound.layer).values())):
            way = "xp.asarray(self.array, dtype=x.dtype, device=x.device)"
            error.add_note(f"In layer {bound.name!r}, bring your own arrays to x's device: {way}")
        raise


def _changed(xp: Namespace, bound: BoundLayer, method: str, *arguments: Array) -> Any:
    params, x, *rest, dx, x_moves, dx_moves = arguments
    given = (params, None), (x, x_moves), *((each, None) for each in rest), (dx, dx_moves)
    try:
        return change(xp, getattr(bound.layer, method), *given)
    except (AttributeError, TypeError) as error:
        expected = f"a `{method}` in operations of `xp` that second derivatives can pass through"
        raise unexpected(f"layer {bound.name!r}", expected, f"that {error}") from error


def _forward(
    xp: Namespace, bound: BoundLayer, method: str, a: Array, *given: Array
) -> tuple[Array]:
    a = _call(xp, bound, method, given)
    if getattr(a, "shape", ())[-1:] == (None,):  # An ONNX graph has lost track of the width.
        a = xp.reshape(a, (-1, bound.fan_out))
    return (bound._checked(method, a, (given[1].shape[-2], bound.fan_out)),)


def _backward(
    xp: Namespace, bound: BoundLayer, method: str, grad_x: Array, grad_block: Array, *given: Array
) -> tuple[Array, ...]:
    found = _call(xp, bound, method, given)
    if not isinstance(found, tuple | list) or len(found) != 2:
        expected = f"(grad_params, grad_x) from `{method}`"
        raise unexpected(f"layer {bound.name!r}", expected, type(found).__name__)
    grad_x = bound._checked(method, found[1], tuple(given[1].shape))
    if bound.shape is None:
        return (grad_x,)
    as_matrix = (None,) * (2 - len(bound.shape)) + (...,)
    return grad_x, bound._checked(method, found[0], bound.shape)[as_matrix]
