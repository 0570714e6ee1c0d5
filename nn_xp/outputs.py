"""From logits to a network's outputs through its output activation `f`, and derivatives back.

Softmax is the one activation that is not elementwise. All arrays are `(rows, outputs)`, and
`a` is what `outputs` gave for the logits `z`.
"""

from collections.abc import Iterator

from .activations import IDENTITY, SOFTMAX, Activation, activate, curvature_of, times_slope
from .backend import Array, Namespace, Workspace, multiply


def _shift(xp: Namespace, z: Array, powers: Array, largest: Array) -> tuple[Array, Array]:
    z -= largest
    return z, xp.exp(z)


def _normalise(xp: Namespace, z: Array, total: Array) -> tuple[Array]:
    z -= xp.log(total)
    return (z,)


def log_softmax(work: Workspace, z: Array) -> Array:
    """The log-probabilities. They are written over `z`, and are as good logits as `z` was."""
    powers = work.buffer("powers", z.shape[-1], narrow=True)
    z, powers = work.fuse(_shift)(z, powers, work.engine.row_max(z))
    return work.fuse(_normalise)(z, work.engine.row_sum(powers))[0]


def _subtract_share(xp: Namespace, grad_logs: Array, logs: Array, total: Array) -> tuple[Array]:
    grad_logs -= xp.exp(logs) * total
    return (grad_logs,)


def log_softmax_vjp(work: Workspace, logs: Array, grad_logs: Array) -> Array:
    """A derivative by the log-probabilities as one by the logits, written over it."""
    return work.fuse(_subtract_share)(grad_logs, logs, work.engine.row_sum(grad_logs))[0]


def _powers(xp: Namespace, powers: Array, z: Array, largest: Array) -> tuple[Array]:
    return (xp.exp(z - largest),)


def _shares(xp: Namespace, powers: Array, total: Array) -> tuple[Array]:
    powers /= total
    return (powers,)


def outputs(work: Workspace, f: Activation, z: Array) -> Array:
    if f is IDENTITY:
        return z
    a = work.buffer("outputs", z.shape[-1], narrow=True)
    if f is not SOFTMAX:
        return work.fuse(activate, f)(a, z)[0]
    (powers,) = work.fuse(_powers)(a, z, work.engine.row_max(z))
    return work.fuse(_shares)(powers, work.engine.row_sum(powers))[0]


def _softmax_vjp(xp: Namespace, out: Array, a: Array, grad_a: Array, mean: Array) -> tuple[Array]:
    return (a * (grad_a - mean),)


def outputs_vjp(
    work: Workspace, f: Activation, z: Array, a: Array, grad_a: Array, name: str = "grad_logits"
) -> Array:
    """A derivative by the outputs as one by the logits. `name` is that of its buffer.

    The Jacobian is symmetric, so this also turns a change of the logits into one of the outputs.
    """
    if f is IDENTITY:
        return grad_a
    out = work.buffer(name, z.shape[-1], narrow=True)
    if f is SOFTMAX:
        return work.fuse(_softmax_vjp)(out, a, grad_a, work.engine.row_dot(a, grad_a))[0]
    return work.device.floats(work.fuse(times_slope, f)(out, grad_a, z, a)[0])


def _times_curvature(xp: Namespace, f: Activation, out: Array, *operands: Array) -> tuple[Array]:
    grad_a, dz, z, a = operands
    return (grad_a * (dz * curvature_of(f, "hvp")(xp, z, a)),)


def _softmax_vjp_tangent(xp: Namespace, out: Array, *operands: Array) -> tuple[Array]:
    a, da, grad_a, mean, d_mean = operands
    return (da * (grad_a - mean) - a * d_mean,)


def tangent_of_outputs_vjp(
    work: Workspace, f: Activation, z: Array, a: Array, grad_a: Array, dz: Array
) -> Array:
    """The change of `outputs_vjp` when the logits change by `dz`."""
    out = work.buffer("d_grad_logits", z.shape[-1], narrow=True)
    if f is not SOFTMAX:
        return work.fuse(_times_curvature, f)(out, grad_a, dz, z, a)[0]
    da = outputs_vjp(work, f, z, a, dz, "d_outputs")
    means = (work.engine.row_dot(each, grad_a) for each in (a, da))
    return work.fuse(_softmax_vjp_tangent)(out, a, da, grad_a, *means)[0]


def output_cotangents(work: Workspace, f: Activation, z: Array, scale: Array) -> Iterator[Array]:
    """For each output `k`, the derivative of `(scale * outputs)[:, k]` by the logits.

    Each lasts until the next is asked for.
    """
    a, width = outputs(work, f, z), z.shape[-1]
    for k in range(width):
        unit = work.unit_rows(width, k)
        yield outputs_vjp(work, f, z, a, work.fuse(multiply)(unit, scale)[0])
