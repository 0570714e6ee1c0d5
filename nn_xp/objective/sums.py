"""What each block of rows adds to the objective and its derivatives, as functions for a `Pass`.

A `scale`, which is 1 over the rows of the whole, makes the derivatives means. Costs stay sums.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

from ..backend import Array, Device, Pass, Shape, Workspace, add
from ..backprop import forward, jvp, jvp_of_backward, vjp
from ..costs import AnyCost
from ..data import Batch
from ..losses import Loss, loss_for
from ..network import Sequential
from .derivative_targets import slope_misses


def cost(
    net: Sequential, loss: Loss, work: Workspace, outs: list[Array], *given: Array
) -> tuple[Array]:
    params, scale, inputs, y, weight, offset, dy_dx, dy_dx_weight = given
    tape = forward(work, net.chain, params, inputs, None, offset)
    total = work.engine.matrix_sum(loss.costs(work, tape[-1].a, y, weight))
    for _, costs, _ in slope_misses(work, tape, net.output, dy_dx, dy_dx_weight, scale):
        (total,) = work.fuse(add)(total, work.engine.matrix_sum(costs))
    return (total,)


def cost_and_gradient(
    net: Sequential, loss: Loss, work: Workspace, outs: list[Array], *given: Array
) -> tuple[Array, Array]:
    params, scale, inputs, y, weight, offset, dy_dx, dy_dx_weight = given
    tape = forward(work, net.chain, params, inputs, None, offset)
    costs, delta = loss.costs_and_delta(work, tape[-1].a, y, weight, scale)
    total, gradient = work.engine.matrix_sum(costs), None
    if dy_dx is None:
        return total, vjp(work, tape, delta).grad_params(outs[1])
    for slopes, costs, dx in slope_misses(work, tape, net.output, dy_dx, dy_dx_weight, scale):
        (total,) = work.fuse(add)(total, work.engine.matrix_sum(costs))
        if gradient is None:  # The first output's backward pass carries the targets' delta too.
            gradient = slopes.grad_params(dx, outs[1], delta)
        else:
            part = slopes.grad_params(dx, work.per_member("part", net.n_params))
            (gradient,) = work.fuse(add)(gradient, part)
    return total, gradient


def hessian_product(
    net: Sequential, loss: Loss, work: Workspace, outs: list[Array], *given: Array
) -> tuple[Array]:
    params, v, scale, inputs, y, weight, offset, *_ = given
    tape = forward(work, net.chain, params, inputs, None, offset)
    tangents = jvp(work, tape, v)
    deltas = loss.deltas(work, tape[-1].a, tangents[-1].a, y, weight, scale)
    blocks, _ = jvp_of_backward(work, tape, tangents, deltas, outs[0])
    return (work.device.flatten(blocks, outs[0]),)


def shapes(function: Callable[..., Any], net: Sequential) -> tuple[Shape, ...]:
    """Those of a function's sums."""
    total, vector = (1, 1), (net.n_params,)
    return {cost: (total,), cost_and_gradient: (total, vector)}.get(function, (vector,))


def as_matrices(device: Device, batch: Batch) -> tuple[Array, ...]:
    """A batch as the functions take it."""
    if batch.slopes is None:
        return batch
    return *batch[:-2], *(device.xp.reshape(a, (*a.shape[:-2], -1)) for a in batch[-2:])


def as_pass(
    function: Callable[..., Any], net: Sequential, cost: AnyCost, by_row: tuple[Array, ...]
) -> Pass:
    """For batches with the members and the columns of `by_row`."""
    layout = [a if a is None else (len(a.shape), a.shape[-1]) for a in by_row]
    return _pass(function, net, cost, net.key, *layout)


@lru_cache(64)  # Making one takes as long as running a small one.
def _pass(function: Callable[..., Any], net: Sequential, cost: AnyCost, *key: Hashable) -> Pass:
    bound = partial(function, net, loss_for(net.output, cost))
    key, is_built_in = (function, cost, *key), net.is_built_in and cost.is_built_in
    return Pass(key, bound, shapes(function, net), (), net.entries_per_row, is_built_in)
