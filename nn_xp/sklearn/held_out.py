"""What a fitted model predicts for rows that it did not learn from, and what follows from that."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from ..backend import HOST, Array, NoBuffers, to_numpy
from ..costs import cost_for
from ..losses import loss_for
from ..tabular.ensemble import Line, run
from ..tabular.inputs import Block, Inputs
from ..tabular.predictor import Predictor
from .goal import Goal
from .noise import HeldOut

P = TypeVar("P", bound=Predictor)
_MAX_ROWS, _MAX_CELLS, _ROW_CELLS = 24_000, 2**23, 1024
_SHARES = np.linspace(0, 1, 11)


class Held(NamedTuple):
    """Rows that were not trained on: `(members, count)` of the table in `inputs`."""

    inputs: Inputs
    goal: Goal
    rows: Array

    def sample(self) -> tuple[Array, Array]:
        """A bounded number of the rows, each once, and the member that held each out."""
        width = int(self.inputs.encoding.is_plain.sum())
        most = min(_MAX_ROWS, max(2000, _MAX_CELLS // max(width, 1)))
        _, firsts = np.unique(self.rows, return_index=True)
        firsts = np.sort(firsts[:: -(-len(firsts) // most)])
        return self.rows.ravel()[firsts], firsts // self.rows.shape[1]

    def blocks(self) -> Iterator[tuple[slice, Block]]:
        """The sample in its order, each block with its member."""
        inputs, (rows, members) = self.inputs, self.sample()
        for member in np.unique(members).tolist():
            own = rows[members == member] + member % inputs.copies * inputs.table.length
            for some in np.array_split(own, -(-len(own) * _ROW_CELLS // inputs.block_cells)):
                yield slice(member, member + 1), inputs.block(inputs.home.move(some))


def share_of_line(model: Predictor, whole: Line, held: Held) -> float:
    """The share of the `whole` line, in a mix with the model, that serves held-out rows best."""
    inputs, home, goal = held.inputs, held.inputs.home, held.goal
    net, params = model.result.net, model.result.params
    assert model.line
    parts = []
    with home.active():
        for member, block in held.blocks():
            own, offset = home.floats(params[member]), model.line(inputs, block, member)
            logits = run(home, net, own, inputs.with_ones(block), offset).logits
            parts.append([to_numpy(each[0]) for each in (logits, whole(inputs, block, member))])
    of_model, of_line = (np.concat(each, dtype=float) for each in zip(*parts, strict=True))
    rows = held.sample()[0]
    y, weights, work = goal.matrix(rows), goal.weights_of(rows), NoBuffers(HOST, (), len(rows))
    loss = loss_for(net.output, cost_for(net.output, goal.validation_cost))
    with HOST.active():
        costs = [
            weights @ loss.costs(work, of_model + s * (of_line - of_model), y, None)
            for s in _SHARES
        ]
    best = float(_SHARES[np.argmin(np.sum(costs, axis=1))])
    # A small share may only smooth a single network's noise, which the mean of several lacks.
    return best**2 * (3 - 2 * best)


def blended(model: P, whole: Line, share: float) -> P:
    assert model.line
    net, params = model.result.net, model.result.params.copy()
    net.layers(params)[-1][...] *= 1 - share
    line = replace(whole, weights=(1 - share) * model.line.weights + share * whole.weights)
    return replace(model, line=line, result=replace(model.result, params=params))


def predictions(model: Predictor, held: Held) -> HeldOut:
    inputs, parts = held.inputs, []
    with inputs.home.active():
        params = inputs.home.floats(model.result.params)
        for member, block in held.blocks():
            found = model.outputs(model.forward(inputs, block, params))
            own = inputs.plain(block), found[member][0], found.var(axis=0)
            parts.append(list(map(to_numpy, own)))
    plain, *rest = (np.concat(each, dtype=float) for each in zip(*parts, strict=True))
    rows = held.sample()[0]
    return HeldOut(plain, held.goal.matrix(rows), held.goal.weights_of(rows), *rest)
