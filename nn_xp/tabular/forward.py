"""The forward pass of a stack over a block of rows."""

from typing import Any, NamedTuple

from ..backend import Array, Device, NoBuffers, Shape, Workspace
from ..backprop import Tape, forward
from ..network import Sequential


class Forward(NamedTuple):
    work: Workspace
    logits: Array
    tape: Tape  # It is empty where no derivative is wanted.

    @classmethod
    def of(
        cls, device: Device, net: Sequential, params: Array, with_ones: Any, offset: Array = None
    ) -> "Forward":
        """Over `[1, x]`. The parameters are on `device`."""
        work = _workspace(device, tuple(params.shape[:-1]), with_ones.shape[-2])
        tape = forward(work, net.chain, params, with_ones, None, offset)
        return cls(work, _checked(device, tape[-1].a), tape)

    @classmethod
    def of_logits(cls, device: Device, logits: Array, precision: str) -> "Forward":
        """Rounded to `precision`, but in the type of `device`, where probabilities add up to 1."""
        work = _workspace(device, logits.shape[:1], logits.shape[1])
        return cls(work, device.floats(_checked(device.at(precision), logits)), [])

    def shifted(self, offset: Array) -> "Forward":
        return self._replace(logits=self.logits + offset)


def _checked(device: Device, logits: Array) -> Array:
    logits = device.floats(logits)
    if not device.all_finite(logits):
        raise FloatingPointError(f"the outputs overflow {device.precision}; scale X")
    return logits


def _workspace(device: Device, stack: Shape, rows: int) -> Workspace:
    return (NoBuffers if device.on_host else Workspace)(device, stack, rows)
