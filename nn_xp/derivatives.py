"""The outputs' first and second derivatives by the inputs, as a jet."""

from collections.abc import Iterable, Sequence
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING, NamedTuple, Self

from .activations import IDENTITY
from .backend import Array, Workspace
from .backprop import Pairs, Tape, forward, forward_jets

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
        wanted = set(wanted)
        firsts = [(), *sorted({(i,) for name in wanted for i in name})]
        seconds = sorted(name for name in wanted if len(name) == 2)
        pairs = tuple((firsts.index((i,)), firsts.index((j,))) for i, j in seconds)
        return cls((*firsts, *seconds), pairs)

    @classmethod
    def all(cls, inputs: int) -> Self:
        return cls.including(combinations_with_replacement(range(inputs), 2))

    def of_outputs(self, net: "Sequential", work: Workspace, tape: Tape) -> Tape:
        """From an ordinary tape, one whose last `a` is the outputs' jet, or the outputs alone."""
        if net.output is not IDENTITY:
            inputs, z = work.padded("logits", net.n_outputs)
            inputs = work.device.with_ones(work.engine.assign(z, tape[-1].a), inputs)
            tape = tape + forward(work, [net.output_layer], tape[-1].params, inputs)
        firsts = self.names[1 : len(self.names) - len(self.pairs)]
        dx = [work.unit_rows(net.n_inputs, i, ("direction", i)) for (i,) in firsts]
        if self.pairs:
            dx += [work.zeros("zeros", net.n_inputs)] * len(self.pairs)
        return forward_jets(work, tape, dx, self.pairs) if dx else tape


def all_derivatives(
    net: "Sequential", work: Workspace, tape: Tape, outs: Sequence[Array]
) -> tuple[Array, Array, Array]:
    """`u`, `du` and `d2u`. The last two are written into `outs`, if there are any."""
    derivatives, xp, inputs = Derivatives.all(net.n_inputs), work.device.xp, range(net.n_inputs)
    jet = dict(zip(derivatives.names, derivatives.of_outputs(net, work, tape)[-1].a, strict=True))

    def joined(parts: list[Array], out: Array) -> Array:
        if out is None:
            return xp.stack(parts, axis=-1)
        for i, part in enumerate(parts):
            work.engine.assign(out[..., i], part)
        return out

    _, du, d2u = outs
    rows = [
        joined([jet[min(i, j), max(i, j)] for j in inputs], d2u if d2u is None else d2u[..., i, :])
        for i in inputs
    ]
    du = joined([jet[i,] for i in inputs], du)
    return jet[()], du, xp.stack(rows, axis=-2) if d2u is None else d2u
