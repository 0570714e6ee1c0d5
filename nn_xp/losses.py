"""From a row's logits to its outputs, its loss, and the delta that starts the backward pass.

`z`, `y` and a delta have the shape `(rows, outputs)`. A `weight` is a column, or None for 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from .activations import ACTIVATIONS, IDENTITY, SOFTMAX, Activation, curvature_of
from .backend import Array, Namespace, Workspace
from .costs import CROSS_ENTROPY, Cost


def _shift(xp: Namespace, z: Array, powers: Array, largest: Array) -> tuple[Array, Array]:
    z -= largest
    return z, xp.exp(z)


def _normalise(xp: Namespace, z: Array, total: Array) -> tuple[Array]:
    z -= xp.log(total)
    return (z,)


def log_softmax(work: Workspace, z: Array) -> Array:
    """The log-probabilities. They are written over `z`, and are as good logits as `z` was."""
    powers = work.buffer("powers", z.shape[-1], narrow=True)
    z, powers = work.fuse(_shift)(z, powers, work.backend.row_max(z))
    return work.fuse(_normalise)(z, work.backend.row_sum(powers))[0]


def _subtract_share(xp: Namespace, by_logs: Array, logs: Array, total: Array) -> tuple[Array]:
    by_logs -= xp.exp(logs) * total
    return (by_logs,)


def _log_softmax_vjp(work: Workspace, logs: Array, by_logs: Array) -> Array:
    """A derivative by the log-probabilities as one by the logits, written over it."""
    return work.fuse(_subtract_share)(by_logs, logs, work.backend.row_sum(by_logs))[0]


def outputs(work: Workspace, f: Activation, z: Array) -> Array:
    """The network's outputs, where `f` is its output activation."""
    backend = work.backend
    if f is not SOFTMAX:
        return f.value(backend.xp, z)
    powers = backend.xp.exp(z - backend.row_max(z))
    powers /= backend.row_sum(powers)
    return powers


def output_cotangents(work: Workspace, f: Activation, z: Array, scale: Array) -> Iterator[Array]:
    """For each output `k`, the derivative of `(scale * outputs)[:, k]` by the logits."""
    backend, xp = work.backend, work.backend.xp
    z = log_softmax(work, z) if f is SOFTMAX else z
    # A constant slope may be a Python float.
    slopes = scale * f.slope(xp, z, f.value(xp, z)) + backend.zeros(z.shape)
    for k in range(z.shape[-1]):
        cotangent = slopes * backend.eye(1, z.shape[-1], k)
        yield _log_softmax_vjp(work, z, cotangent) if f is SOFTMAX else cotangent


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
        delta *= link.slope(xp, z, a)
    return (costs * weight[0], delta * weight[0]) if weight else (costs, delta)


@dataclass(frozen=True)
class Loss:
    """A row's loss, as a function of its logits: here the sum of `cost(link(z), y)`."""

    cost: Cost
    link: Activation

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
        costs, delta = kernel(costs, delta, z, y, scale, *_if_any(weight))
        return costs, delta

    def delta_tangent(self, work: Workspace, z: Array, dz: Array, y: Array) -> Array:
        """The change of the unweighted delta when the logits change by `dz`."""
        xp, cost, link = work.backend.xp, self.cost, self.link
        a = link.value(xp, z)
        bend = curvature_of(cost, "hvp")(xp, a, y) * link.slope(xp, z, a) ** 2
        return (bend + cost.slope(xp, a, y) * curvature_of(link, "hvp")(xp, z, a)) * dz

    def curvature_roots(
        self, work: Workspace, z: Array, y: Array, weight: Array
    ) -> Iterator[Array]:
        """Cotangents whose outer products add up to a row's Gauss-Newton matrix by the logits."""
        backend, xp = work.backend, work.backend.xp
        bend = curvature_of(self.cost, "LevenbergMarquardt")(xp, self.link.value(xp, z), y)
        bend = xp.maximum(bend + backend.zeros(z.shape), 0.0)
        root = xp.sqrt(bend if weight is None else bend * weight)
        return output_cotangents(work, self.link, z, root)


class SoftmaxLoss(Loss):
    """A loss of the log-probabilities, through which a row's outputs depend on each other."""

    def costs(self, work: Workspace, z: Array, y: Array, weight: Array) -> Array:
        return super().costs(work, log_softmax(work, z), y, weight)

    def costs_and_delta(
        self, work: Workspace, z: Array, y: Array, weight: Array, scale: float
    ) -> tuple[Array, Array]:
        logs = log_softmax(work, z)
        costs, by_logs = super().costs_and_delta(work, logs, y, weight, scale)
        return costs, _log_softmax_vjp(work, logs, by_logs)

    def delta_tangent(self, work: Workspace, z: Array, dz: Array, y: Array) -> Array:
        backend, xp, logs = work.backend, work.backend.xp, log_softmax(work, z)
        a, p = self.link.value(xp, logs), xp.exp(logs)
        by_logs = self.cost.slope(xp, a, y) * self.link.slope(xp, logs, a)
        d_logs = dz - backend.row_sum(p * dz)
        d_by_logs = super().delta_tangent(work, logs, d_logs, y)
        return _log_softmax_vjp(work, logs, d_by_logs) - p * d_logs * backend.row_sum(by_logs)

    def curvature_roots(
        self, work: Workspace, z: Array, y: Array, weight: Array
    ) -> Iterator[Array]:
        logs = log_softmax(work, z)
        for by_logs in super().curvature_roots(work, logs, y, weight):
            yield _log_softmax_vjp(work, logs, by_logs)


class CrossEntropy(SoftmaxLoss):
    """Softmax with cross-entropy. Its delta `a - y` sums to 0, so it is already by the logits."""

    def costs_and_delta(
        self, work: Workspace, z: Array, y: Array, weight: Array, scale: float
    ) -> tuple[Array, Array]:
        return Loss.costs_and_delta(self, work, log_softmax(work, z), y, weight, scale)


def loss_for(output: Activation, cost: Cost) -> Loss:
    """The loss of a network with this output activation."""
    if output is not SOFTMAX:
        return Loss(cost, IDENTITY if cost.output else output)
    if cost is CROSS_ENTROPY:
        return CrossEntropy(cost, IDENTITY)
    return SoftmaxLoss(cost, IDENTITY if cost.output else ACTIVATIONS["exp"])


def _if_any(weight: Array) -> tuple[Array, ...]:
    return () if weight is None else (weight,)
