"""From a row's logits to its loss, and the delta that starts the backward pass.

`z` and a delta have the shape `(rows, outputs)`, and so has `y` unless the cost is a `RowCost`. A
`weight` is a column, a matrix like `y`, or None for 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from .activations import (
    ACTIVATIONS,
    IDENTITY,
    SOFTMAX,
    Activation,
    activate,
    capped_exp,
    curvature_of,
)
from .backend import Array, Kernel, Namespace, Workspace
from .backprop import Tape
from .costs import CROSS_ENTROPY, AnyCost, Cost
from .outputs import (
    log_softmax,
    log_softmax_vjp,
    output_cotangents,
    outputs,
    outputs_vjp,
    tangent_of_outputs_vjp,
)
from .row_costs import GAUSSIAN, RowCost, gaussian_terms, halves


def _costs(
    xp: Namespace, cost: Cost, link: Activation, costs: Array, z: Array, y: Array, *weight: Array
) -> tuple[Array]:
    costs = cost.value(xp, link.value(xp, z), y)
    return (costs * weight[0] if weight else costs,)


def _costs_and_delta(
    xp: Namespace,
    cost: Cost,
    link: Activation,
    costs: Array,
    delta: Array,
    z: Array,
    y: Array,
    scale: float,
    *weight: Array,
) -> tuple[Array, Array]:
    a = link.value(xp, z)
    costs, delta = cost.value(xp, a, y), cost.slope(xp, a, y) * scale
    if link is not IDENTITY:
        delta = delta * link.slope(xp, z, a)
    return (costs * weight[0], delta * weight[0]) if weight else (costs, delta)


def _deltas(
    xp: Namespace, cost: Cost, link: Activation, delta: Array, d_delta: Array, *operands: Array
) -> tuple[Array, Array]:
    z, dz, y, scale, *weight = operands
    a, scale = link.value(xp, z), scale * weight[0] if weight else scale
    grad_a, slope = cost.slope(xp, a, y), link.slope(xp, z, a)
    curvature = curvature_of(cost, "hvp")(xp, a, y) * slope * slope
    if link is not IDENTITY:
        curvature = curvature + grad_a * curvature_of(link, "hvp")(xp, z, a)
    return grad_a * slope * scale, curvature * dz * scale


def _curvature_root(
    xp: Namespace, cost: Cost, link: Activation, root: Array, z: Array, y: Array, *weight: Array
) -> tuple[Array]:
    curvature = curvature_of(cost, "LevenbergMarquardt")(xp, link.value(xp, z), y)
    curvature = xp.maximum(curvature + 0.0 * z, 0.0)  # It may have been a constant.
    return (xp.sqrt(curvature * weight[0] if weight else curvature),)


@dataclass(frozen=True)
class Loss:
    """A row's loss, as a function of its logits: here the sum of `cost(link(z), y)`."""

    cost: AnyCost
    link: Activation

    def terms(self, outputs: int) -> int:
        """The width of `costs`."""
        return outputs

    def channels(self, outputs: int) -> int:
        """The number of its `curvature_roots`."""
        return outputs

    @property
    def passes(self) -> int:
        """How many times the work of a plain pass it takes."""
        return 1

    def extended(self, work: Workspace, tape: Tape, y: Array) -> tuple[Tape, Array]:
        """The tape and the targets that its other methods are for. Equations add to the tape."""
        return tape, y

    def costs(self, work: Workspace, z: Array, y: Array, weight: Array) -> Array:
        """Terms that add up, along a row, to its weighted loss."""
        costs, weights = work.buffer("costs", z.shape[-1], narrow=True), _if_any(weight)
        return work.fuse(_costs, self.cost, self.link)(costs, z, y, *weights)[0]

    def costs_and_delta(
        self, work: Workspace, z: Array, y: Array, weight: Array, scale: float
    ) -> tuple[Array, Array]:
        """The same terms, and `scale` times their sum's derivative by the logits."""
        costs = work.buffer("costs", z.shape[-1], narrow=True)
        delta = work.buffer("delta", z.shape[-1], narrow=True)
        kernel = work.fuse(_costs_and_delta, self.cost, self.link)
        costs, found = kernel(costs, delta, z, y, scale, *_if_any(weight))
        return costs, _spread(work, found, z)

    def deltas(
        self, work: Workspace, z: Array, dz: Array, y: Array, weight: Array, scale: float
    ) -> tuple[Array, Array]:
        """The delta, and its change when the logits change by `dz`."""
        outs = [work.buffer(name, z.shape[-1], narrow=True) for name in ("delta", "d_delta")]
        kernel = work.fuse(_deltas, self.cost, self.link)
        delta, d_delta = kernel(*outs, z, dz, y, scale, *_if_any(weight))
        return _spread(work, delta, z), d_delta

    def curvature_roots(
        self, work: Workspace, z: Array, y: Array, weight: Array
    ) -> Iterator[Array]:
        """Cotangents whose outer products add up to a row's Gauss-Newton matrix by the logits."""
        kernel = work.fuse(_curvature_root, self.cost, self.link)
        (root,) = kernel(work.buffer("curvature", z.shape[-1], narrow=True), z, y, *_if_any(weight))
        return output_cotangents(work, self.link, z, work.device.floats(root))


def _softmax_deltas(
    xp: Namespace, delta: Array, d_delta: Array, p: Array, d_logs: Array, *totals: Array
) -> tuple[Array, Array]:
    total, d_total = totals
    return delta - p * total, d_delta - p * (d_total + d_logs * total)


def _difference(xp: Namespace, out: Array, a: Array, b: Array) -> tuple[Array]:
    return (a - b,)


class SoftmaxLoss(Loss):
    """A loss of the log-probabilities, through which a row's outputs depend on each other."""

    def costs(self, work: Workspace, z: Array, y: Array, weight: Array) -> Array:
        return super().costs(work, log_softmax(work, z), y, weight)

    def costs_and_delta(
        self, work: Workspace, z: Array, y: Array, weight: Array, scale: float
    ) -> tuple[Array, Array]:
        logs = log_softmax(work, z)
        costs, grad_logs = super().costs_and_delta(work, logs, y, weight, scale)
        return costs, log_softmax_vjp(work, logs, grad_logs)

    def deltas(
        self, work: Workspace, z: Array, dz: Array, y: Array, weight: Array, scale: float
    ) -> tuple[Array, Array]:
        logs, width = log_softmax(work, z), z.shape[-1]
        (p,) = work.fuse(activate, SOFTMAX)(work.buffer("outputs", width, narrow=True), logs)
        d_logs, mean = work.buffer("d_logs", width, narrow=True), work.engine.row_dot(p, dz)
        (d_logs,) = work.fuse(_difference)(d_logs, dz, mean)
        grads = super().deltas(work, logs, d_logs, y, weight, scale)
        totals = map(work.engine.row_sum, grads)
        delta, d_delta = work.fuse(_softmax_deltas)(*grads, p, d_logs, *totals)
        return delta, d_delta

    def curvature_roots(
        self, work: Workspace, z: Array, y: Array, weight: Array
    ) -> Iterator[Array]:
        logs = log_softmax(work, z)
        for grad_logs in super().curvature_roots(work, logs, y, weight):
            yield log_softmax_vjp(work, logs, grad_logs)


class CrossEntropy(SoftmaxLoss):
    """Softmax with cross-entropy. Its delta `a - y` sums to 0, so it is already by the logits."""

    def costs_and_delta(
        self, work: Workspace, z: Array, y: Array, weight: Array, scale: float
    ) -> tuple[Array, Array]:
        return Loss.costs_and_delta(self, work, log_softmax(work, z), y, weight, scale)


def _row_terms(
    xp: Namespace, cost: AnyCost, costs: Array, grad_a: Array, *operands: Array
) -> tuple[Array, ...]:
    """The costs as a column, and with a `scale` their slopes too."""
    a, y, weight, scale = operands
    terms = [cost.value(xp, a, y)[:, None]]
    if scale is not None:
        terms.append(cost.slope(xp, a, y) * scale)
    return tuple(each if weight is None else each * weight for each in terms)


class RowLoss(Loss):
    """A `RowCost` of the outputs. `link` is the output activation."""

    def terms(self, outputs: int) -> int:
        return 1

    def _apply(self, work: Workspace, function: Kernel, *matrices: Array) -> list[Array]:
        """Call a function that sees a stack's rows as one matrix."""
        xp, rows = work.device.xp, matrices[0].shape[:-1]

        def joined(a: Array) -> Array:
            return xp.reshape(xp.broadcast_to(a, (*rows, a.shape[-1])), (-1, a.shape[-1]))

        found = function(*(a if a is None or not work.stack else joined(a) for a in matrices))
        return [xp.reshape(work.device.floats(each), (*rows, *each.shape[1:])) for each in found]

    def _terms(self, work: Workspace, a: Array, y: Array, weight: Array, scale: Any) -> Any:
        if work.engine.records:
            outs = work.buffer("costs", 1), work.buffer("grad_outputs", a.shape[-1])
            return work.call(_row_terms, self.cost)(*outs, a, y, weight, scale)
        terms = partial(_row_terms, work.device.xp, self.cost, None, None)
        return self._apply(work, lambda *matrices: terms(*matrices, scale), a, y, weight)

    def _curvature(self, work: Workspace, a: Array, y: Array, purpose: str) -> Array:
        work.require_eager("a RowCost's curvature")
        curvature = partial(curvature_of(self.cost, purpose), work.device.xp)
        return self._apply(work, lambda a, y: (curvature(a, y),), a, y)[0]

    def costs(self, work: Workspace, z: Array, y: Array, weight: Array) -> Array:
        return self._terms(work, outputs(work, self.link, z), y, weight, None)[0]

    def costs_and_delta(
        self, work: Workspace, z: Array, y: Array, weight: Array, scale: float
    ) -> tuple[Array, Array]:
        a = outputs(work, self.link, z)
        costs, grad_a = self._terms(work, a, y, weight, scale)
        return costs, outputs_vjp(work, self.link, z, a, grad_a)

    def deltas(
        self, work: Workspace, z: Array, dz: Array, y: Array, weight: Array, scale: float
    ) -> tuple[Array, Array]:
        a = outputs(work, self.link, z)
        curvature, pullback = (
            self._curvature(work, a, y, "hvp"),
            partial(outputs_vjp, work, self.link, z, a),
        )
        factor = scale if weight is None else scale * weight
        d_grad_a = work.device.xp.sum(curvature * pullback(dz)[..., None, :], axis=-1) * factor
        grad_a = self._terms(work, a, y, None, 1.0)[1] * factor
        d_delta = tangent_of_outputs_vjp(work, self.link, z, a, grad_a, dz) + pullback(d_grad_a)
        return pullback(grad_a), d_delta

    def curvature_roots(
        self, work: Workspace, z: Array, y: Array, weight: Array
    ) -> Iterator[Array]:
        xp, a = work.device.xp, outputs(work, self.link, z)
        curvatures, axes = xp.linalg.eigh(self._curvature(work, a, y, "LevenbergMarquardt"))
        # Negative curvature holds a step back as much as positive curvature does.
        sizes = xp.sqrt(xp.abs(curvatures if weight is None else curvatures * weight))
        for k in range(z.shape[-1]):
            yield outputs_vjp(work, self.link, z, a, axes[..., k] * sizes[..., k : k + 1])


def _gaussian(
    xp: Namespace,
    costs: Array,
    grad_mean: Array,
    grad_log_variance: Array,
    mean: Array,
    log_variance: Array,
    y: Array,
    scale: float,
    *weight: Array,
) -> tuple[Array, ...]:
    costs, grad_mean, grad_log_variance = gaussian_terms(xp, mean, log_variance, y)
    terms = costs, grad_mean * scale, grad_log_variance * scale
    return tuple(each * weight[0] for each in terms) if weight else terms


class GaussianLoss(RowLoss):
    """It is elementwise in the two halves of the logits, so each target has its own cost."""

    def terms(self, outputs: int) -> int:
        return outputs // 2

    def costs(self, work: Workspace, z: Array, y: Array, weight: Array) -> Array:
        return self.costs_and_delta(work, z, y, weight, 1.0)[0]

    def costs_and_delta(
        self, work: Workspace, z: Array, y: Array, weight: Array, scale: float
    ) -> tuple[Array, Array]:
        costs = work.buffer("costs", y.shape[-1], narrow=True)
        delta = work.buffer("delta", z.shape[-1], narrow=True)
        parts = (None, None) if delta is None else halves(delta)
        found = work.fuse(_gaussian)(costs, *parts, *halves(z), y, scale, *_if_any(weight))
        return found[0], work.device.xp.concat(found[1:], axis=-1) if delta is None else delta

    def deltas(
        self, work: Workspace, z: Array, dz: Array, y: Array, weight: Array, scale: float
    ) -> tuple[Array, Array]:
        work.require_eager("the Gaussian cost's curvature")
        return super().deltas(work, z, dz, y, self._of_outputs(work, weight), scale)

    def curvature_roots(
        self, work: Workspace, z: Array, y: Array, weight: Array
    ) -> Iterator[Array]:
        """From the curvature's mean over `y`, Fisher's information, which is never negative."""
        work.require_eager("the Gaussian cost's curvature")
        xp, precision = work.device.xp, capped_exp(work.device.xp, -halves(z)[1])
        curvature = xp.concat([precision, xp.full_like(precision, 0.5)], axis=-1)
        curvature = curvature if weight is None else curvature * self._of_outputs(work, weight)
        return output_cotangents(work, IDENTITY, z, xp.sqrt(curvature))

    def _of_outputs(self, work: Workspace, weight: Array) -> Array:
        is_shared = weight is None or weight.shape[-1] == 1
        return weight if is_shared else work.device.xp.concat([weight, weight], axis=-1)


def loss_for(output: Activation, cost: AnyCost) -> Loss:
    """The loss of a network with this output activation."""
    if isinstance(cost, RowCost):
        return (GaussianLoss if cost is GAUSSIAN else RowLoss)(cost, output)
    if output is not SOFTMAX:
        return Loss(cost, IDENTITY if cost.output else output)
    if cost is CROSS_ENTROPY:
        return CrossEntropy(cost, IDENTITY)
    return SoftmaxLoss(cost, IDENTITY if cost.output else ACTIVATIONS["exp"])


def _spread(work: Workspace, delta: Array, z: Array) -> Array:
    """With no buffer to spread over, a constant slope has stayed a constant."""
    return delta if getattr(delta, "shape", ()) == z.shape else delta + work.device.zeros(z.shape)


def _if_any(weight: Array) -> tuple[Array, ...]:
    return () if weight is None else (weight,)
