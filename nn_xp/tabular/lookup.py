"""A fitted stack and its linear skip connection, with look-ups for the first layer's product."""

from functools import partial

import numpy as np

from ..backend import CACHE_LINE, Array, Namespace, Pass, SparseRows, Workspace, well_placed
from ..backprop import forward
from ..network import Sequential
from ..result import Result
from .encoders.hats import Form, HatBasis
from .encoders.inputs import Block
from .linear_skip import LinearSkip

_BLOCK_ROWS = 128  # With more, their activations push a member's table out of the L2 cache.


class LookUp:
    """The same function as networks whose inputs are the hat basis. It is for the host."""

    def __init__(self, basis: HatBasis, result: Result, line: LinearSkip | None) -> None:
        self._basis, device, form = basis, basis.device, basis.form
        net = Sequential(form.width - 1, result.net.sequence, result.net.output)
        first, members = result.net.blocks[0], len(result.params)
        table = basis.table(first.of(device, result.params)).reshape(members, -1)
        # Each member starts on a cache line, or else a look-up would straddle one line more.
        padding = np.zeros((members, -net.n_params % (CACHE_LINE // table.itemsize)))
        params = np.concat([table, result.params[:, first.stop :], padding], 1, dtype=table.dtype)
        shared = params, *basis.constants, *(_of_skip(basis, line) if line else ())
        self._shared = tuple(well_placed(device.floats(each)) for each in shared)
        key = net.key, form, line and len(line.weights)
        entries = net.entries_per_row - net.n_inputs + form.width // members
        function, row = partial(_logits, net, form), (net.n_outputs,)
        self._pass = Pass(key, function, (), (row,), entries, net.is_built_in, _BLOCK_ROWS)

    def __call__(self, block: Block) -> Array:
        """The logits, `(members, rows, outputs)`."""
        return self._pass(self._basis.device, self._shared, (self._basis.features(block),))[0]


def _of_skip(basis: HatBasis, line: LinearSkip) -> tuple[Array, Array, Array]:
    """Its table, the slopes of the numbers and their limits. The members lie side by side."""
    numbers, is_plain = len(line.low), basis.encoding.is_plain
    weights = line.weights.swapaxes(0, 1).reshape(line.weights.shape[1], -1)
    of_inputs = np.zeros((1 + len(is_plain), weights.shape[1]))
    of_inputs[0], of_inputs[1:][is_plain] = weights[0], weights[1 + numbers :]
    return basis.table(of_inputs), weights[1 : 1 + numbers], np.stack([line.low, line.high])


def _clipped(xp: Namespace, out: Array, z: Array, low: Array, high: Array) -> tuple[Array]:
    return (xp.minimum(xp.maximum(z, low), high),)


def _logits(
    net: Sequential, form: Form, work: Workspace, outs: list[Array], *given: Array
) -> tuple[Array]:
    params, knots, limits, *skip, x = given
    if not skip:
        return (forward(work, net.chain, params, form.rows(work, knots, limits, x))[-1].a,)

    (table, slopes, reach), engine, once = skip, work.engine, work.stacked(1)
    if form.numbers:  # Before `rows` writes over them.
        z = once.buffer("z", form.numbers)
        (z,) = work.fuse(_clipped)(z, form.scaled(x), reach[:1], reach[1:])
    rows = form.rows(work, knots, limits, x)
    product = engine.sparse_matmul if type(rows) is SparseRows else engine.matmul
    offset = product(rows, table, once.buffer("offset", table.shape[1]))
    offset = engine.add_product(offset, z[0], slopes) if form.numbers else offset
    offset = offset.reshape(work.rows, -1, net.n_outputs).swapaxes(0, 1)
    return (forward(work, net.chain, params, rows, None, offset)[-1].a,)
