"""The forward pass of a stack over a block of rows."""

from typing import Any, NamedTuple

from ..backend import Array, Device, NoBuffers, Workspace
from ..backprop import Tape, forward
from ..network import Sequential


class Forward(NamedTuple):
    work: Workspace
    tape: Tape

    @classmethod
    def of(
        cls, device: Device, net: Sequential, params: Array, with_ones: Any, offset: Array = None
    ) -> "Forward":
        """Over `[1, x]`. The parameters are on `device`."""
        kind = NoBuffers if device.on_host else Workspace
        work = kind(device, tuple(params.shape[:-1]), with_ones.shape[-2])
        tape = forward(work, net.chain, params, with_ones, None, offset)
        if not device.all_finite(tape[-1].a):
            raise FloatingPointError(f"the outputs overflow {device.precision}; scale X")
        return cls(work, tape)

    @property
    def logits(self) -> Array:
        return self.tape[-1].a
