"""The output layer: from the logits to the outputs, the cost and the first delta.

A softmax is split in two. `settle` turns logits into log-probabilities, after which every
activation and cost is elementwise, and `unsettle` is the derivative of that first step.
"""

from .activations import IDENTITY, SOFTMAX, Activation
from .backend import Array, Backend, Namespace
from .costs import Cost


def _shift(xp: Namespace, z: Array, powers: Array, largest: Array) -> tuple[Array, Array]:
    z -= largest
    return z, xp.exp(z)


def _normalise(xp: Namespace, z: Array, total: Array) -> tuple[Array]:
    z -= xp.log(total)
    return (z,)


def settle(backend: Backend, output: Activation, z: Array, scratch: Array = None) -> Array:
    """The argument of the elementwise output activation. It overwrites `z` and `scratch`."""
    if output is not SOFTMAX:
        return z
    scratch = backend.buffer(z.shape) if scratch is None else scratch
    z, powers = backend.fuse(_shift)(z, scratch, backend.row_max(z))
    return backend.fuse(_normalise)(z, backend.row_sum(powers))[0]


def unsettle(backend: Backend, output: Activation, z: Array, delta: Array) -> Array:
    """Turn a derivative by the settled `z` into one by the logits."""
    if output is not SOFTMAX:
        return delta
    return delta - backend.xp.exp(z) * backend.row_sum(delta)


def cost_link(cost: Cost, output: Activation) -> Activation:
    """What stands between the settled `z` and the argument of the cost's functions."""
    return IDENTITY if cost.output else output


def cost_value(xp: Namespace, cost: Cost, output: Activation, z: Array, y: Array) -> Array:
    return cost.value(xp, cost_link(cost, output).value(xp, z), y)


def cost_and_delta(
    xp: Namespace,
    cost: Cost,
    link: Activation,
    costs: Array,
    delta: Array,
    z: Array,
    y: Array,
    scale: float,
    weight: Array = None,
) -> tuple[Array, Array]:
    """Each entry's weighted cost, and `scale` times its derivative by the settled `z`."""
    a = link.value(xp, z)
    costs, delta = cost.value(xp, a, y), cost.slope(xp, a, y) * scale
    if link is not IDENTITY:
        delta *= link.slope(xp, z, a)
    return (costs, delta) if weight is None else (costs * weight, delta * weight)
