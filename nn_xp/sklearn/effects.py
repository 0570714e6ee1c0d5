"""Learn the effect of each level and word on the target, as in a linear mixed model.

No row's input may have been learnt from its own target, or the network would trust it too much.
And nothing that a network trains on may have been learnt from the rows that it holds out. So each
network gets effects from its own rows, cross-fitted within those.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse

from ..activations import IDENTITY
from ..backend import Array
from ..costs import cost_for
from ..losses import loss_for
from ..tabular.inputs import Inputs
from ..tabular.numbers import BLOCK_CELLS
from ..tabular.parsing.terms import Terms
from .goal import Goal
from .line import DesignColumns, blank_line, designs_of
from .ridge import effective, fit_ridge

MAX_OUTPUTS = 24
_INNER_FOLDS = 5
_LEVEL_STRENGTHS = np.logspace(-2, 4, 25)  # In rows.
_WORD_STRENGTHS = np.array([0.1, 0.4, 1.6, 6.4, 25.6])  # In rows of the usual length.
_EVIDENCE = 7.0  # Twice the log of the likelihood ratio, from which a column has effects at all.
_ITERATIONS, _TOLERANCE = 30, 1e-2
_SQUARED_ERROR = loss_for(IDENTITY, cost_for(IDENTITY, None))


def _response(goal: Goal) -> Array:
    """The targets as at most `MAX_OUTPUTS` standardised columns."""
    rows, used = np.arange(len(goal.y)), goal.used
    mixing = np.random.default_rng(0).normal(size=(goal.outputs, MAX_OUTPUTS))
    if goal.outputs <= MAX_OUTPUTS:
        y = goal.matrix(rows)
    else:
        y = mixing[goal.y] if goal.y.ndim == 1 else goal.y @ mixing
    if goal.output in ("exp", "softplus"):
        return np.log(y + 0.1)
    if goal.output == "identity":  # It is scaled already, by a rule that suits the loss.
        return y if goal.cost == "squared_error" else y.clip(-10, 10)
    return y / np.sqrt(max(y[used].var(axis=0).mean(), 1e-12))


def _unexplained(
    designs: Callable[[Array], Array],
    columns: DesignColumns,
    response: Array,
    goal: Goal,
    rows: Array,
) -> Array:
    """What a line in the other columns leaves of the response, on `rows`."""
    some, used = columns.sample(rows), columns.used
    design, y = designs(some)[:, used], response[some]
    start, least = y.mean(axis=0), columns.least_scale[used]
    fit = fit_ridge(design, y, goal.weights_of(some), _SQUARED_ERROR, start, least).weights
    parts = np.array_split(rows, min(len(rows), 1 + len(rows) * len(used) // BLOCK_CELLS))
    explained = [designs(part)[:, used] @ fit[1:] for part in parts]
    return response[rows] - fit[0] - np.concat(explained)


def _csr(terms: Terms) -> Any:
    shape = (len(terms.starts) - 1, terms.size)
    return scipy.sparse.csr_array((terms.weights, terms.indices, terms.starts), shape, np.float32)


def _solve(x: Any, y: Array, w: Array, strengths: Array) -> Array:
    """Ridge regressions by conjugate gradients, one for each column of the weights `w`.

    `strengths` are `(terms, 1 or fits)`, and the result is `(terms, fits, outputs)`.
    """
    w, strengths = w.astype(np.float32)[..., None], strengths.astype(np.float32)[..., None]

    def times(matrix: Any, stack: Array) -> Array:
        return (matrix @ stack.reshape(len(stack), -1)).reshape(-1, *stack.shape[1:])

    def dot(a: Array, b: Array) -> Array:
        return np.einsum("ijk,ijk->jk", a, b) + 1e-30

    diagonal = times(x.power(2).T, w) + strengths
    residual = times(x.T, w * y[:, None].astype(np.float32))
    solution, direction = np.zeros_like(residual), residual / diagonal
    size = first = dot(residual, direction)
    for _ in range(_ITERATIONS):
        if size.sum() <= _TOLERANCE**2 * first.sum() + 1e-20:
            break
        change = times(x.T, w * times(x, direction)) + strengths * direction
        length = size / dot(direction, change)
        solution += length * direction
        residual -= length * change
        scaled = residual / diagonal
        size, before = dot(residual, scaled), size
        direction = scaled + size / before * direction
    return solution


def _strength_of_levels(x: Any, y: Array, w: Array) -> float:
    """The L2 strength of the greatest marginal likelihood, or infinity if levels do not matter."""
    counts, sums, squares = x.T @ w, x.T @ (w[:, None] * y), (w @ y**2).sum() + 1e-200
    explained = (sums**2).sum(axis=1)

    def evidence(strength: float) -> float:
        left = max(1 - (explained / (counts + strength)).sum() / squares, 1e-12)
        return float(-y.shape[1] * (np.log1p(counts / strength).sum() + w.sum() * np.log(left)))

    best = max(_LEVEL_STRENGTHS, key=evidence)
    return float(best) if evidence(best) > _EVIDENCE else np.inf


def _strength_of_words(x: Any, y: Array, w: Array, is_held: Array) -> float:
    """The L2 strength that predicts some held rows best, or infinity if none beats chance."""
    strengths = _WORD_STRENGTHS * (x.data @ x.data / x.shape[0] + 1e-12)
    weights = np.repeat((w * ~is_held)[:, None], len(strengths), axis=1)
    fits = _solve(x, y, weights, np.broadcast_to(strengths, (x.shape[1], len(strengths))))
    found = (x[is_held] @ fits.reshape(len(fits), -1)).reshape(-1, *fits.shape[1:])
    y, w = y[is_held, None], w[is_held, None]
    errors, agreement = (
        (w * ((found - y) ** 2).sum(axis=2)).sum(axis=0),
        w * (found * y).sum(axis=2),
    )
    best = np.argmin(errors)
    is_real = agreement[:, best].sum() > 1.5 * np.linalg.norm(agreement[:, best])
    return float(strengths[best]) if is_real else np.inf


def fit_effects(
    inputs: Inputs, goal: Goal, train: Sequence[Array], keys: Array
) -> tuple[list[Array], Array]:
    """The encoding's new `effects`, and each member's own inputs for every row of the table.

    `train` has each member's rows, and `keys` a random number from 0 to 1 for every row.
    """
    tables = inputs.encoding.effects
    wanted = [index for index, table in enumerate(tables) if table.shape[1]]
    blocks = [_csr(inputs.terms[index]) for index in wanted]
    response, folds = _response(goal), _INNER_FOLDS
    inner = (keys * 7919 * folds).astype(np.int64) % folds
    own = np.zeros((len(train), len(response), len(blocks), response.shape[1]), np.float32)
    means = [np.zeros_like(tables[index]) for index in wanted]
    designs = designs_of(inputs, blank_line(inputs))
    columns = DesignColumns(inputs, with_effects=False)
    for member, rows in enumerate(train):
        y = _unexplained(designs, columns, response, goal, rows)
        w = effective(goal.weights_of(rows))
        strengths = {
            place: _strength_of_levels(x[rows], y, w)
            if np.diff(x.indptr).max() <= 1 and (x.data == 1).all()
            else _strength_of_words(x[rows], y, w, inner[rows] == 0)
            for place, x in enumerate(blocks)
        }
        live = [place for place, strength in strengths.items() if strength < np.inf]
        if not live:
            continue
        sizes = [blocks[place].shape[1] for place in live]
        joined = scipy.sparse.hstack([blocks[place] for place in live], format="csr")[rows]
        # The last fit has all the member's rows, and serves the rows that it holds out.
        weights = w[:, None] * (inner[rows, None] != np.arange(folds + 1))
        fits = _solve(joined, y, weights, np.repeat([strengths[p] for p in live], sizes)[:, None])
        source = np.full(len(response), folds)
        source[rows] = inner[rows]
        for place, (start, stop) in zip(live, pairwise(np.cumsum([0, *sizes])), strict=True):
            means[place] += fits[start:stop, folds] / len(train)
            for fold in range(folds + 1):
                own[member, source == fold, place] = (
                    blocks[place][source == fold] @ fits[start:stop, fold]
                )

    effects = list(tables)
    for index, x, mean in zip(wanted, blocks, means, strict=True):
        # A warm start keeps what it knew of the terms that its rows lack.
        is_seen = np.bincount(x[goal.used].indices, minlength=len(mean)) > 0
        effects[index] = np.where(is_seen[:, None], mean, tables[index])
    return effects, own.reshape(*own.shape[:2], -1)
