"""What a network's methods compute for each block of rows, as functions for a `Pass`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from .activations import IDENTITY, Activation
from .backend import Array, Pass, Workspace
from .backprop import Tape, forward, vjp
from .derivatives import all_derivatives, jet_size
from .jacobians import jacobian
from .outputs import outputs, outputs_vjp

if TYPE_CHECKING:
    from .network import Sequential


def checked_forward(net: "Sequential", work: Workspace, params: Array, inputs: Array) -> Tape:
    work.engine.require_finite(inputs)
    tape = forward(work, net.chain, params, inputs)
    work.engine.require_finite(tape[-1].a)
    return tape


def _predict(
    net: "Sequential", f: Activation, work: Workspace, outs: list[Array], *given: Array
) -> tuple[Array]:
    return (outputs(work, f, checked_forward(net, work, *given)[-1].a),)


def _vjp(
    net: "Sequential", work: Workspace, outs: list[Array], *given: Array
) -> tuple[Array, Array]:
    params, inputs, cotangent = given
    tape = checked_forward(net, work, params, inputs)
    f, z = net.output, tape[-1].a
    pullback = vjp(work, tape, outputs_vjp(work, f, z, outputs(work, f, z), cotangent))
    return pullback.grad_params(outs[0]), pullback.grad_inputs()


def _jacobian(
    net: "Sequential", mode: str, width: int, work: Workspace, outs: list[Array], *given: Array
) -> tuple[Array]:
    return (jacobian(work, checked_forward(net, work, *given), net.output, mode, width, outs[0]),)


def _derivatives(
    net: "Sequential", work: Workspace, outs: list[Array], *given: Array
) -> tuple[Array, Array, Array]:
    return all_derivatives(net, work, checked_forward(net, work, *given), *outs[1:])


def passes_of(net: "Sequential") -> dict[str, Pass]:
    """By name. "inputs" and "params" are the Jacobians by those."""
    (n_inputs, n_outputs), size, entries = net.ends, net.n_params, net.entries_per_row
    is_forward = n_outputs > n_inputs and all(layer.has_tangent for layer in net.leaves)
    mode, directions = ("forward", n_inputs) if is_forward else ("reverse", n_outputs)

    def named(name: str, function: Callable[..., Any], *row: int, passes: int = 1) -> Pass:
        sums = ((size,),) if name == "vjp" else ()
        return Pass((net.key, name), function, sums, (row,), passes * entries, net.is_built_in)

    orders = tuple((n_outputs, *[n_inputs] * order) for order in range(3))
    derivatives = named("derivatives", partial(_derivatives, net), passes=jet_size(net))
    return {
        "derivatives": replace(derivatives, rows=orders),
        "outputs": named("outputs", partial(_predict, net, net.output), n_outputs),
        "logits": named("logits", partial(_predict, net, IDENTITY), n_outputs),
        "vjp": named("vjp", partial(_vjp, net), n_inputs),
        "inputs": named(
            "inputs",
            partial(_jacobian, net, mode, n_inputs),
            n_outputs,
            n_inputs,
            passes=directions,
        ),
        "params": named(
            "params", partial(_jacobian, net, "params", size), n_outputs, size, passes=n_outputs
        ),
    }
