"""The network linearised at `params`, for Gauss-Newton methods. These are for one network.

`J` is the Jacobian of the weighted residuals, such that `J.T @ J` is the Gauss-Newton matrix of the
mean cost. Each row of data has a residual in each channel: one for each output, and with derivative
targets one for each output's slope along each input. Equations have one for each miss.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import groupby

import numpy as np

from ..backend import Array, Pass, Workspace, to_numpy
from ..backprop import Outer, Tape, forward, multiplied_out, vjp
from ..data import Batch
from ..losses import Loss
from ..network import Sequential
from . import sums
from .derivative_targets import Slopes
from .evaluation import Evaluator

# Up to this size of a row of `J`, a block of them stays in the cache, and a recorded `J.T @ J` is
# faster than BLAS's. On a CPU it goes in bands of columns, which end at the diagonal.
_CACHED_ROW_BYTES, _BAND = 1536, 64


def _channels(net: Sequential, loss: Loss, has_slopes: bool) -> int:
    return loss.channels(net.n_outputs) + has_slopes * net.n_outputs * net.n_inputs


def _channels_of(evaluator: Evaluator) -> int:
    return _channels(evaluator.net, evaluator.loss, evaluator.data.has_slopes)


def residual_count(evaluator: Evaluator) -> int:
    """The rows of `J`, over all processes."""
    return sum(evaluator.comm.gather(evaluator.data.count)) * _channels_of(evaluator)


def _terms(
    net: Sequential, loss: Loss, work: Workspace, tape: Tape, batch: Batch
) -> Iterator[Iterable[Outer]]:
    """For each channel in turn, a block's rows of `J` as if the cost were a sum."""
    tape, y = loss.extended(work, tape, batch.targets)
    for root in loss.curvature_roots(work, tape[-1].a, y, batch.weight):
        yield vjp(work, tape, root).outers()
    for k in range(0 if batch.slopes is None else net.n_outputs):
        work.require_eager("the Jacobian of derivative targets")
        slopes, width = Slopes(work, tape, net.output, k), net.n_inputs
        scale = work.device.xp.sqrt(batch.slope_weight[:, k * width : (k + 1) * width])
        yield from (slopes.outers(scale * work.device.eye(1, width, i)) for i in range(width))


def _jacobian(
    net: Sequential, loss: Loss, work: Workspace, outs: list[Array], *given: Array
) -> tuple[Array]:
    params, batch = given[0], Batch(*given[1:])
    shape = work.rows, _channels(net, loss, batch.slopes is not None), net.n_params
    out = work.device.empty(shape) if outs[0] is None else outs[0]
    tape, parts = forward(work, net.chain, params, batch.x, None, batch.offset), []
    for k, terms in enumerate(_terms(net, loss, work, tape, batch)):
        parts.append(multiplied_out(work, terms, None if out is None else out[:, k]))
    return (work.device.xp.stack(parts, axis=1) if out is None else out,)


def _chunk_rows(evaluator: Evaluator) -> int:
    entries = _channels_of(evaluator) * evaluator.net.n_params
    return min(evaluator.device.rows_per_chunk(entries), evaluator.rows)


def jacobian_rows(evaluator: Evaluator, params: Array) -> Iterator[Array]:
    """The same multiplied out for each chunk of this process: `(rows, channels, n_params)`."""
    net, rows = evaluator.net, _chunk_rows(evaluator)
    shape = _channels_of(evaluator), net.n_params

    def of_rows(batch: Batch) -> Pass:
        return replace(sums.as_pass(_jacobian, net, evaluator.cost, batch), sums=(), rows=(shape,))

    return (found for (found,) in evaluator.over_chunks(of_rows, (params,), rows))


def _gram(
    net: Sequential, loss: Loss, work: Workspace, outs: list[Array], *given: Array
) -> tuple[Array]:
    params, batch, size, engine = given[0], Batch(*given[1:]), net.n_params, work.engine
    if not engine.records:
        rows = work.device.xp.reshape(_jacobian(net, loss, work, [None], *given)[0], (-1, size))
        return (engine.matmul(rows.mT, rows),)
    tape = forward(work, net.chain, params, batch.x, None, batch.offset)
    width = _BAND if work.device.on_host else size
    for k, terms in enumerate(_terms(net, loss, work, tape, batch)):
        rows = multiplied_out(work, terms, work.buffer("jacobian", size))
        for stop in range(width, size + width, width):
            band = slice(stop - width, stop)
            a, b, out = rows[:, :stop].mT, rows[:, band], outs[0][:stop, band]
            engine.add_product(out, a, b) if k else engine.matmul(a, b, out)
    return (outs[0],)


def gauss_newton(evaluator: Evaluator, params: Array, part: Callable[[Array], Array]) -> Array:
    """`J.T @ J`, for a `part` of the parameters. With NumPy, only its upper triangle counts."""
    device, net, size = evaluator.device, evaluator.net, evaluator.net.n_params

    def of_matrix(batch: Batch) -> Pass:
        source = sums.as_pass(_gram, net, evaluator.cost, batch)
        return replace(source, sums=((size, size),), entries_per_row=size)

    if size * np.dtype(device.precision).itemsize <= _CACHED_ROW_BYTES:
        found = evaluator.over_chunks(of_matrix, (params,), _chunk_rows(evaluator))
        products = (part(part(matrix).mT).mT for (matrix,) in found)
    else:
        blocks = (device.xp.reshape(each, (-1, size)) for each in jacobian_rows(evaluator, params))
        products = (device.matmul(rows.mT, rows) for rows in map(part, blocks))
    return evaluator.mean(reduce(operator.iadd, products))[0]


def _fewer(work: Workspace, terms: Iterable[Outer]) -> Iterator[Outer]:
    """A kernel matrix takes a product for each two terms of a block, so many are multiplied out."""
    for start, block in groupby(terms, lambda term: term.start):
        yield Outer(start, multiplied_out(work, block), work.device.zeros((work.rows, 1)) + 1.0)


def jacobian_factors(evaluator: Evaluator, params: Array) -> tuple[Array, list[list[Outer]]]:
    """All of `J` in every process: each row's channel, and the terms of each block of columns."""
    device, comm, scale = evaluator.device, evaluator.comm, evaluator.data.whole.rows**-0.5
    kept = to_numpy if comm.size > 1 else lambda factor: factor
    parts = []
    for work, tape, batch in evaluator.passes(params):
        for channel, terms in enumerate(_terms(evaluator.net, evaluator.loss, work, tape, batch)):
            terms = _fewer(work, terms) if evaluator.loss.passes > 1 else terms
            # The products are copies, which the next pass does not overwrite.
            factors = {
                (start, i): (kept(term.left * 1.0), kept(term.right * scale))
                for start, block in groupby(terms, lambda term: term.start)
                for i, term in enumerate(block)
            }
            parts.append((np.full(work.rows, channel), factors))
    parts = [part for theirs in comm.gather(parts) for part in theirs]

    def joined(key: tuple[int, int], side: int) -> Array:
        """Values have fewer terms than slopes, and get zeros for the others."""
        width = next(own[key][side].shape[1] for _, own in parts if key in own)
        factors = [
            device.floats(own[key][side]) if key in own else device.zeros((len(rows), width))
            for rows, own in parts
        ]
        return device.xp.concat(factors) if len(factors) > 1 else factors[0]

    blocks = defaultdict(list)
    for key in sorted({key for _, own in parts for key in own}):
        blocks[key[0]].append(Outer(key[0], joined(key, 0), joined(key, 1)))
    return np.concat([channels for channels, _ in parts]), list(blocks.values())


def frozen_gradient(evaluator: Evaluator, params: Array, moved: Array) -> tuple[Array, Array]:
    """The objective at `moved`, and its gradient there with the Jacobians of `params`."""
    total, gradient = evaluator.sums(sums.cost_and_frozen_gradient, params, moved)
    return evaluator.value_of(total, moved), evaluator.with_decay(gradient, moved)
