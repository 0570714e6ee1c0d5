"""The network linearised at `params`, for Gauss-Newton methods. These are for one network."""

import operator
from collections.abc import Callable, Iterator
from functools import reduce

from ..backend import Array
from ..backprop import multiplied_out, vjp
from .derivative_targets import Slopes
from .evaluation import Evaluator


def gauss_newton_rows(evaluator: Evaluator, params: Array) -> Iterator[tuple[int, Array]]:
    """Rows whose outer products add up to `J.T @ H @ J` over this process's rows.

    `J` is a row's Jacobian, and `H` its cost's curvature. With a squared error, each block
    belongs to the column of `costs` whose number comes with it.
    """
    device, net = evaluator.device, evaluator.net
    for work, tape, batch in evaluator.passes(params, device.rows_per_chunk(net.n_params)):
        roots = evaluator.loss.curvature_roots(work, tape[-1].a, batch.targets, batch.weight)
        yield from enumerate(vjp(work, tape, root).grad_params_of_rows() for root in roots)
        for k in range(net.n_outputs if batch.slopes is not None else 0):
            slopes, scale = (
                Slopes(work, tape, net.output, k),
                device.xp.sqrt(batch.slope_weight[:, k, :]),
            )
            for i in range(net.n_inputs):
                terms = slopes.outers(scale * device.eye(1, net.n_inputs, i))
                yield net.n_outputs + k * net.n_inputs + i, multiplied_out(work, terms)


def gauss_newton(evaluator: Evaluator, params: Array, part: Callable[[Array], Array]) -> Array:
    """The mean of those products, for a `part` of the parameters and without the penalty."""
    blocks = (part(rows) for _, rows in gauss_newton_rows(evaluator, params))
    products = (evaluator.device.matmul(rows.mT, rows) for rows in blocks)
    return evaluator.mean(reduce(operator.iadd, products))[0]


def frozen_gradient(evaluator: Evaluator, params: Array, moved: Array) -> Array:
    """The gradient at `moved`, but with the Jacobians that the network has at `params`."""
    net, total = evaluator.net, evaluator.device.zeros(params.shape)
    for work, tape, batch in evaluator.passes(moved):
        _, delta = evaluator.loss.costs_and_delta(
            work, tape[-1].a, batch.targets, batch.weight, 1.0
        )
        misses = [
            (Slopes(work, tape, net.output, k).values - batch.slopes[:, k, :])
            * batch.slope_weight[:, k, :]
            for k in range(net.n_outputs if batch.slopes is not None else 0)
        ]
        tape = evaluator.forward(work, params, batch)
        total += vjp(work, tape, delta).grad_params()
        for k, dx in enumerate(misses):
            total += Slopes(work, tape, net.output, k).grad_params(dx)
    (gradient,) = evaluator.mean(total)
    return gradient if evaluator.decay is None else gradient + evaluator.decay * moved
