"""The outputs' first and second derivatives by the inputs, as a jet."""

from collections.abc import Iterable
from itertools import product
from math import comb
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from .activations import IDENTITY
from .backend import Array, Workspace
from .backprop import Pairs, Tape, forward, forward_jets, vjp

if TYPE_CHECKING:
    from .network import Sequential

# A derivative is named by its inputs, in rising order: `()` is the value, and `(0, 0)` is `u_xx`.
Derivative = tuple[int, ...]


class Derivatives(NamedTuple):
    """Which ones a jet holds, in its order."""

    names: tuple[Derivative, ...]
    pairs: Pairs

    @classmethod
    def including(cls, wanted: Iterable[Derivative]) -> Self:
        """These, and the lower ones that they are computed from."""
        wanted = {tuple(sorted(name)) for name in wanted}
        firsts = [(), *sorted({(i,) for name in wanted for i in name})]
        seconds = sorted(name for name in wanted if len(name) == 2)
        pairs = tuple((firsts.index((i,)), firsts.index((j,))) for i, j in seconds)
        return cls((*firsts, *seconds), pairs)

    def carried(self, work: Workspace, tape: Tape) -> Tape:
        """The tape of their jets, or the same one if they are the value alone."""
        inputs, firsts = tape[0].layer.fan_in, self.names[1 : len(self.names) - len(self.pairs)]
        dx = [work.unit_rows(inputs, i, ("direction", n)) for n, (i,) in enumerate(firsts)]
        if self.pairs:
            dx += [work.zeros("zeros", inputs)] * len(self.pairs)
        return forward_jets(work, tape, dx, self.pairs) if dx else tape


def to_outputs(net: "Sequential", work: Workspace, tape: Tape) -> Tape:
    """The tape with the output activation as a last layer."""
    if net.output is IDENTITY:
        return tape
    inputs, z = work.padded("logits", net.n_outputs)
    inputs = work.device.with_ones(work.engine.assign(z, tape[-1].a), inputs)
    return tape + forward(work, [net.output_layer], tape[-1].params, inputs)


def _goes_forwards(net: "Sequential") -> bool:
    """Whether one jet of all the derivatives takes fewer passes than a jet for each input.

    Forwards, each input and each pair of inputs takes a pass. Otherwise each input takes one, and
    two more for each output.
    """
    return comb(net.n_inputs + 2, 2) <= 1 + net.n_inputs * (1 + 2 * net.n_outputs)


def jet_size(net: "Sequential") -> int:
    """The matrices in a jet of `all_derivatives`."""
    return comb(net.n_inputs + 2, 2) if _goes_forwards(net) else 2


def all_derivatives(
    net: "Sequential", work: Workspace, tape: Tape, du: Array, d2u: Array
) -> tuple[Array, Array, Array]:
    """`u`, `du` and `d2u`. The last two are written into their buffers, if there are any."""
    xp, tape, inputs = work.device.xp, to_outputs(net, work, tape), range(net.n_inputs)

    def kept(out: Array, index: tuple[Any, ...], part: Array) -> Array:
        """The next pass may write over a `part`."""
        return part * 1.0 if out is None else work.engine.assign(out[..., *index], part)

    if _goes_forwards(net):
        derivatives, axis = Derivatives.including(product(inputs, inputs)), -1
        jet = dict(zip(derivatives.names, derivatives.carried(work, tape)[-1].a, strict=True))
        firsts = [kept(du, (i,), jet[i,]) for i in inputs]
        seconds = [[kept(d2u, (i, j), jet[min(i, j), max(i, j)]) for j in inputs] for i in inputs]
    else:  # The gradient by `x` of output `k`'s derivative along input `i`.
        firsts, seconds, axis = [], [], -2
        zeros = work.zeros("no cotangent", net.n_outputs)
        for i in inputs:
            jets = Derivatives.including([(i,)]).carried(work, tape)
            firsts.append(kept(du, (i,), jets[-1].a[1]))
            seconds.append([])
            for k in range(net.n_outputs):
                grad_x, _ = vjp(work, jets, [zeros, work.unit_rows(net.n_outputs, k)]).grad_inputs()
                seconds[i].append(kept(d2u, (k, i, slice(None)), grad_x))
    if du is None:
        du = xp.stack(firsts, axis=-1)
        d2u = xp.stack([xp.stack(each, axis=axis) for each in seconds], axis=-2)
    return tape[-1].a, du, d2u
