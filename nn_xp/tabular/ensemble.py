"""A stack of networks, each with a straight line beside it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..backend import Array, Device, NoBuffers, Workspace
from ..backprop import Tape, forward
from ..network import Sequential
from ..tags import stored
from .inputs import Block, Inputs


@stored("Line")
@dataclass(frozen=True, eq=False)
class Line:
    """A linear model that is added to the networks' logits, which learn what it leaves.

    It sees the numbers unclipped, so it carries a trend or a heavy tail further than they do.
    """

    weights: Array  # (members or 1, 1 + numbers + plain inputs, outputs)
    low: Array  # How far it follows each scaled number.
    high: Array

    def design(self, inputs: Inputs, block: Block) -> Array:
        home, xp = inputs.home, inputs.home.xp
        z = xp.minimum(xp.maximum(block.z, home.floats(self.low)), home.floats(self.high))
        return xp.concat([z, inputs.plain(block)], axis=1)

    def __call__(self, inputs: Inputs, block: Block, members: slice = slice(None)) -> Array:
        home, weights = inputs.home, self.weights
        weights = home.floats(weights if len(weights) == 1 else weights[members])
        return home.matmul(home.with_ones(self.design(inputs, block)), weights)

    def vjp(self, inputs: Inputs, block: Block, cotangent: Array) -> tuple[Array, Array]:
        """The members' derivatives by the scaled numbers, and by the plain inputs."""
        home, count = inputs.home, len(self.low)
        by_design = home.matmul(cotangent, home.floats(self.weights[:, 1:]).mT)
        is_followed = (block.z >= home.floats(self.low)) & (block.z <= home.floats(self.high))
        return by_design[..., :count] * is_followed, by_design[..., count:]


class Pass(NamedTuple):
    work: Workspace
    tape: Tape

    @property
    def logits(self) -> Array:
        return self.tape[-1].a


def run(home: Device, net: Sequential, params: Array, with_ones: Any, offset: Array = None) -> Pass:
    """The forward pass of a stack over `[1, x]`. The parameters are on `home`."""
    kind = NoBuffers if home.on_host else Workspace
    work = kind(home, tuple(params.shape[:-1]), with_ones.shape[-2])
    tape = forward(work, net.chain, params, with_ones, None, offset)
    if not home.all_finite(tape[-1].a):
        raise FloatingPointError(f"the outputs overflow {home.precision}; scale X")
    return Pass(work, tape)
