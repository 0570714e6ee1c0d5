"""Derivative targets: the cost `weight / 2 * (dy_dx - jacobian)**2`.

Output `k`'s row of the Jacobian is a backward pass. Its product with a direction `dx` is that
output's derivative along `dx`. With the weighted misses for `dx`, the gradient of that derivative
is the gradient of their cost. So a jet with one direction does it, however many the inputs are.
"""

from collections.abc import Iterator

from ..activations import Activation
from ..backend import Array, Namespace, Workspace, add
from ..backprop import Outer, Pullback, Tape, forward_jets, from_first_parameters, vjp
from ..data import Batch
from ..outputs import outputs, outputs_vjp, tangent_of_outputs_vjp


def _misses(xp: Namespace, costs: Array, dx: Array, *operands: Array) -> tuple[Array, Array]:
    values, targets, weight, scale = operands
    misses = values - targets
    weighted = misses * weight
    return 0.5 * weighted * misses, weighted * scale


class Slopes:
    """Output `k`'s derivatives by the inputs, for one forward pass. `f` is the output activation.

    Its `values`, and the arguments of its methods, are `(rows, inputs)`. It has the workspace's
    buffers until the next backward pass.
    """

    def __init__(self, work: Workspace, tape: Tape, f: Activation, k: int) -> None:
        self._work, self._tape, self._f, z = work, tape, f, tape[-1].a
        self._a, width = outputs(work, f, z), z.shape[-1]
        self._unit = work.unit_rows(width, k)
        self._cotangent = outputs_vjp(work, f, z, self._a, self._unit, "slopes' cotangent")
        self.values = vjp(work, tape, self._cotangent).grad_inputs()

    def costs(self, targets: Array, weight: Array, scale: float) -> tuple[Array, Array]:
        """The costs of its misses, and `scale` times their derivative by `values`."""
        outs = (self._work.buffer(name, targets.shape[-1]) for name in ("slope costs", "misses"))
        costs, dx = self._work.fuse(_misses)(*outs, self.values, targets, weight, scale)
        return costs, dx

    def grad_params(self, dx: Array, out: Array = None, delta: Array = None) -> Array:
        """The flat gradient of `sum(dx * values)`, and of any `sum(delta * logits)` with it."""
        return self._pullback(dx, delta).grad_params(out)

    def outers(self, dx: Array) -> Iterator[Outer]:
        """Each row's own gradient of `sum(dx * values)`."""
        return self._pullback(dx, None).outers()

    def _pullback(self, dx: Array, delta: Array) -> Pullback:
        work, jets = self._work, forward_jets(self._work, self._tape, [dx])
        z, dz = jets[-1].a
        grad_z = tangent_of_outputs_vjp(work, self._f, z, self._a, self._unit, dz)
        if delta is not None:
            (grad_z,) = work.fuse(add)(grad_z, delta)
        return vjp(work, from_first_parameters(jets), [grad_z, self._cotangent])


def slope_misses(
    work: Workspace, tape: Tape, f: Activation, batch: Batch, scale: float
) -> Iterator[tuple[Slopes, Array, Array]]:
    """Each output's slopes in turn, with what their `costs` gives; none if there are no targets."""
    for k in range(0 if batch.slopes is None else tape[-1].a.shape[-1]):
        width = tape[0].layer.fan_in
        slopes, own = Slopes(work, tape, f, k), (..., slice(k * width, (k + 1) * width))
        yield slopes, *slopes.costs(batch.slopes[own], batch.slope_weight[own], scale)
