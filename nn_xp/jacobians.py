"""A network's Jacobians, by a pass for each output or for each input, whichever are fewer."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .activations import Activation
from .backend import Array, Workspace
from .backprop import Tape, jvp, vjp
from .outputs import outputs, outputs_vjp


def _directions(work: Workspace, count: int) -> Iterator[tuple[Any, Workspace, Array]]:
    """The unit vectors, each as every row of a matrix, with their index and a workspace.

    One network takes them all at once, on the axis that a stack has for its members.
    """
    if work.stack or count == 1:
        for k in range(count):
            yield k, work, work.unit_rows(count, k)
    else:
        work, units = work.stacked(count), np.eye(count)[:, None, :]
        yield ..., work, work.filled("unit", count, work.constant("unit", units))


def jacobian(
    work: Workspace, tape: Tape, f: Activation, mode: str, width: int, out: Array = None
) -> Array:
    """`(rows, outputs, width)`. The `mode` is "forward" or "reverse" by the inputs, or "params"."""
    xp, z, parts = work.device.xp, tape[-1].a, []
    a, axis = outputs(work, f, z), -1 if mode == "forward" else -2
    out = work.device.empty((*z.shape, width)) if out is None else out
    for index, each, unit in _directions(work, width if mode == "forward" else z.shape[-1]):
        room = None if out is None else xp.moveaxis(out, axis, 0)[index]
        if mode == "forward":
            found = outputs_vjp(each, f, z, a, jvp(each, tape, None, unit)[-1].a)
        else:
            pullback = vjp(each, tape, outputs_vjp(each, f, z, a, unit))
            found = (
                pullback.grad_params_of_rows(room) if mode == "params" else pullback.grad_inputs()
            )
        parts.append(each.engine.assign(room, found))
    if out is not None:
        return out
    return xp.stack(parts, axis=axis) if index is not ... else xp.moveaxis(parts[0], 0, axis)
