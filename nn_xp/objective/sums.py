"""What each block of rows adds to the objective and its derivatives, as functions for a `Pass`.

A `scale`, which is 1 over the rows of the whole, makes the derivatives means. Costs stay sums.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial, reduce
from typing import Any

from ..backend import Array, Pass, Shape, Workspace, add
from ..backprop import copy, forward, jvp, jvp_of_backward, vjp
from ..costs import AnyCost
from ..data import Batch
from ..losses import Loss
from ..network import Sequential
from .batch_loss import BatchLoss, loss_of
from .derivative_targets import Slopes, slope_misses


def _total(work: Workspace, sums: list[Array]) -> Array:
    return reduce(lambda total, part: work.fuse(add)(total, part)[0], sums)


def cost(
    net: Sequential, loss: Loss, work: Workspace, outs: list[Array], params: Array, *given: Array
) -> tuple[Array]:
    sums, batch = list[Array](), Batch(*given[1:])
    BatchLoss(net, loss).costs(
        work, params, batch, lambda a: sums.append(work.engine.matrix_sum(a))
    )
    return (_total(work, sums),)


def cost_and_gradient(
    net: Sequential, loss: Loss, work: Workspace, outs: list[Array], params: Array, *given: Array
) -> tuple[Array, Array]:
    sums, scale, batch = list[Array](), given[0], Batch(*given[1:])
    gradient = BatchLoss(net, loss).gradient(
        work, params, batch, lambda a: sums.append(work.engine.matrix_sum(a)), scale, outs[1]
    )
    return _total(work, sums), gradient


def cost_and_frozen_gradient(
    net: Sequential, loss: Loss, work: Workspace, outs: list[Array], *given: Array
) -> tuple[Array, Array]:
    """The misses are those at `moved`, and the backward pass is that at `params`."""
    (params, moved, scale), batch, batch_loss = given[:3], Batch(*given[3:]), BatchLoss(net, loss)
    tape, y = batch_loss.forward(work, moved, batch)
    costs, delta = loss.costs_and_delta(work, tape[-1].a, y, batch.weight, scale)
    sums, misses = [work.engine.matrix_sum(costs)], list[Array]()
    for k, (_, costs, dx) in enumerate(slope_misses(work, tape, net.output, batch, scale)):
        sums.append(work.engine.matrix_sum(costs))
        misses += work.fuse(copy)(work.buffer(("misses", k), net.n_inputs), dx)
    tape, _ = batch_loss.forward(work, params, batch)
    gradient = vjp(work, tape, delta).grad_params(outs[1])
    for k, dx in enumerate(misses):
        part = Slopes(work, tape, net.output, k).grad_params(
            dx, work.per_member("part", net.n_params)
        )
        (gradient,) = work.fuse(add)(gradient, part)
    return _total(work, sums), gradient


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
    return {cost: (total,), hessian_product: (vector,)}.get(function, (total, vector))


def as_pass(function: Callable[..., Any], net: Sequential, cost: AnyCost, batch: Batch) -> Pass:
    """For batches with the members and the columns of this one."""
    layout = [a if a is None else (len(a.shape), a.shape[-1]) for a in batch]
    return _pass(function, net, cost, net.key, *layout)


@lru_cache(1024)  # Making one takes as long as running a small one.
def _pass(function: Callable[..., Any], net: Sequential, cost: AnyCost, *key: Hashable) -> Pass:
    loss = loss_of(net, cost)
    key, is_built_in = (function, cost, *key), net.is_built_in and cost.is_built_in
    entries = net.entries_per_row * loss.passes
    return Pass(key, partial(function, net, loss), shapes(function, net), (), entries, is_built_in)
