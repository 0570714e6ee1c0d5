"""Backpropagation: the whole algorithm.

A network is a chain of layers. Take a dense one, with inputs `x` and its block `W` of parameters.
`grad_q` is the loss's derivative by `q`, in the shape of `q`, and `delta` is short for `grad_z`.

    forward     z = [1, x] @ W            (rows, 1 + fan_in) @ (1 + fan_in, fan_out)
                a = f(z)                  the next layer's x. The last a is the logits.

    backward    delta = grad_a * f'(z)      (rows, fan_out). The loss gives the last grad_a.
                grad_W = [1, x].T @ delta   (1 + fan_in, fan_out), summed over the rows
                grad_x = delta @ W[1:].T    (rows, fan_in), which is the layer before's grad_a

Those are the rules of `layers.Dense`, and every other layer has its own. This file chains them into
the two primitives: `vjp` carries a derivative backwards, and `jvp` carries a change forwards. Every
gradient, Jacobian and Hessian product is made of them. The gradient of a batch's mean loss, with a
`losses.Loss`, is

    tape = forward(work, net.chain, params, inputs)
    costs, delta = loss.costs_and_delta(work, tape[-1].a, y, None, scale=1 / rows)
    gradient = vjp(work, tape, delta).grad_params()

`work` is a `Workspace`, which lends the buffers: a result lasts until the next pass overwrites it.
Parameters of shape `(members, n_params)` put an axis of members in front of every array.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from .backend import Array, Namespace, Workspace, add
from .dropout import Dropout

if TYPE_CHECKING:
    from .layers import BoundLayer


class LayerCache(NamedTuple):
    """What a layer's forward rule computed, and its other rules need."""

    layer: Any  # A `BoundLayer`, or its rules for jets.
    params: Array  # The whole network's.
    inputs: Array  # [1, x]: (rows, 1 + fan_in)
    a: Array  # (rows, fan_out), after any dropout.
    outputs: Array  # [1, a], if a layer follows.
    saved: Any = None  # The layer's own.


class Tangent(NamedTuple):
    """How a `LayerCache` changes along some direction."""

    a: Array
    saved: Any


class Outer(NamedTuple):
    """A term of each row's own gradient. Its entries from `start` on are `outer(left, right)`.

    Terms with one `start` have one shape, and add up. They come in the order of the parameters.
    """

    start: int
    left: Array  # (rows, m)
    right: Array  # (rows, n)


def multiplied_out(work: Workspace, terms: Iterable[Outer], out: Array = None) -> Array:
    """Each row's own gradient, `(rows, n_params)`. `out` is a buffer for it."""
    xp, blocks = work.device.xp, []
    for start, group in groupby(terms, lambda term: term.start):
        _, lefts, rights = zip(*group, strict=True)
        stop = start + lefts[0].shape[-1] * rights[0].shape[-1]
        room = None if out is None else out[..., start:stop]
        if len(lefts) == 1:
            blocks.append(work.engine.outer(lefts[0], rights[0], room))
        else:  # A small matrix product for each row.
            work.require_eager("a sum of outer products")
            left, right = xp.stack(lefts, axis=-2).mT, xp.stack(rights, axis=-2)
            room = None if room is None else room.reshape(*left.shape[:-1], -1)
            blocks.append(work.device.matmul(left, right, room))
            blocks[-1] = xp.reshape(blocks[-1], (*left.shape[:-2], -1))
    return xp.concat(blocks, axis=-1) if out is None else out


Tape: TypeAlias = list[LayerCache]


def forward(
    work: Workspace,
    layers: Sequence["BoundLayer"],
    params: Array,
    inputs: Array,
    dropout: Dropout | None = None,
    offset: Array = None,
) -> Tape:
    """What each layer makes of `inputs = [1, x]`. The logits are `tape[-1].a`.

    An `offset` is added to them, and changes no rule: it is a part of the model that is not learnt.
    """
    tape = []
    for layer in layers:
        cache = layer.forward(work, params, inputs, dropout)
        tape.append(cache)
        inputs = cache.outputs
    if offset is not None:
        tape[-1] = cache._replace(a=work.fuse(add)(cache.a, offset)[0])
    return tape


class Pullback(NamedTuple):
    """Every layer's delta. Any derivative is one more product away."""

    work: Workspace
    tape: Tape
    deltas: list[Any]

    def grad_params(self, out: Array = None) -> Array:
        """The flat gradient, summed over the rows: `(n_params,)`. `out` is a buffer for it."""
        return self.work.device.flatten(list(self.blocks(out)), out)

    def grad_params_of_rows(self, out: Array = None) -> Array:
        """Each row's own gradient: `(rows, n_params)`."""
        return multiplied_out(self.work, self.outers(), out)

    def grad_inputs(self) -> Array:
        """Each row's derivative by the first layer's inputs: `(rows, inputs)`."""
        first = self.tape[0]
        return first.layer.grad_x(self.work, first, self.deltas[0])

    def blocks(self, out: Array) -> Iterator[Array]:
        for cache, delta in zip(self.tape, self.deltas, strict=True):
            yield from cache.layer.grad_params(self.work, cache, delta, out)

    def outers(self) -> Iterator[Outer]:
        for cache, delta in zip(self.tape, self.deltas, strict=True):
            yield from cache.layer.outers(self.work, cache, delta)


def vjp(work: Workspace, tape: Tape, cotangent: Array) -> Pullback:
    """The backward pass: the derivatives of `sum(cotangent * logits)`."""
    deltas = [tape[-1].layer.delta(work, tape[-1], cotangent)]
    for later, earlier in pairwise(reversed(tape)):
        grad_a = later.layer.grad_x(work, later, deltas[-1])
        deltas.append(earlier.layer.delta(work, earlier, grad_a))
    return Pullback(work, tape, deltas[::-1])


def jvp(work: Workspace, tape: Tape, d_params: Array, dx: Array = None) -> list[Tangent]:
    """How each layer changes when the parameters change by `d_params`, and the inputs by `dx`.

    One of the two may be None. The logits change by `tangents[-1].a`.
    """
    tangents = []
    for cache in tape:
        tangents.append(cache.layer.tangent(work, cache, d_params, dx))
        dx = tangents[-1].a
    return tangents


def jvp_of_backward(
    work: Workspace,
    tape: Tape,
    tangents: list[Tangent],
    grads: tuple[Array, Array],
    flat: Array = None,
) -> tuple[list[Array], tuple[Array, Array]]:
    """The change of the gradient's blocks: the Hessian product of Pearlmutter (1994).

    The backward pass carries `grads`, a cotangent and its change, and returns what is left of them
    at the first parameters. `flat` is a buffer for the blocks.
    """
    parts: list[Array] = []
    needed = from_first_parameters(tape)
    for cache, tangent in zip(reversed(needed), reversed(tangents), strict=False):
        own, grads = cache.layer.tangent_of_backward(work, cache, tangent, grads, flat)
        parts = own + parts
    return parts, grads


# A jet is a list of matrices: a value, its derivatives along some directions, and then its second
# derivatives along some pairs of those. A pair has the places of two first derivatives in the list.
Jet: TypeAlias = list[Array]
Pairs: TypeAlias = tuple[tuple[int, int], ...]


def forward_jets(work: Workspace, tape: Tape, dx: Sequence[Array], pairs: Pairs = ()) -> Tape:
    """Carry the inputs' derivatives `dx` forwards too: Taylor mode (Griewank and Walther, 2008).

    The result is a tape whose every `a` is a jet. `vjp` takes it, with a jet as the cotangent.
    """
    jets = []
    for cache in tape:
        jets.append(cache.layer.jets.forward(work, cache, dx, pairs))
        dx = jets[-1].a[1:]
    return jets


def from_first_parameters(tape: Tape) -> Tape:
    """The part of it that a gradient by the parameters passes through."""
    return [cache for cache in tape if cache.layer.start + cache.layer.size > 0]


# Elementwise kernels for `work.fuse`, which several rules share.


def sum_of(xp: Namespace, out: Array, a: Array, b: Array) -> tuple[Array]:
    return (a + b,)


def copy(xp: Namespace, out: Array, array: Array) -> tuple[Array]:
    return (array * 1.0,)  # With no buffer, it has to be a new array.
