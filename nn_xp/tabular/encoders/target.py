"""Target encoding: what each level or word adds to the target, as a random effect.

No row's input may have been learnt from its own target, or the network would trust it too much.
And nothing that a network trains on may have been learnt from the rows that it holds out. So each
network gets an encoding from its own rows, cross-fitted within those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ...backend import Array
from ...tags import stored
from ..parsing.terms import Terms
from ..targets import Targets, effective

_INNER_FOLDS = 5
_LEVEL_STRENGTHS = np.logspace(-2, 4, 25)  # In rows.
_WORD_STRENGTHS = np.array([0.1, 0.4, 1.6, 6.4, 25.6])  # In rows of the usual length.
EVIDENCE = 7.0  # Twice the log of the likelihood ratio, from which levels have effects at all.
_SEEN = 0.5  # Cross-fitted effects under this share of the whole fit's count as near 0.
_ITERATIONS, _TOLERANCE = 30, 1e-2


@stored("TargetEncoding")
@dataclass(frozen=True, eq=False)
class TargetEncoding:
    """Each list has an entry for each of the table's `Terms`, and one for any sparse block."""

    effects: list[Array]  # (terms, outputs), or no columns where it is not used.
    counts: list[Array]  # How many rows each term's effect was learnt from.
    intercept: Array | None = None  # Of the linear model, from which the effects are measured.

    @classmethod
    def blank(cls, sizes: list[int], widths: list[int]) -> "TargetEncoding":
        effects = [np.zeros(shape, np.float32) for shape in zip(sizes, widths, strict=True)]
        return cls(effects, [np.zeros(size, np.float32) for size in sizes])

    @property
    def widths(self) -> list[int]:
        return [table.shape[1] for table in self.effects]

    def extended(self, sizes: list[int]) -> "TargetEncoding":
        """With no effect yet for the new terms."""
        larger = self.blank(sizes, self.widths)
        for old, new in zip(
            self.effects + self.counts, larger.effects + larger.counts, strict=True
        ):
            new[: len(old)] = old
        return replace(larger, intercept=self.intercept)

    def transform(self, terms: list[Terms]) -> list[Array]:
        pairs = zip(terms, self.effects, strict=False)
        return [each.times(table) for each, table in pairs if table.shape[1]]

    def fit_transform(
        self,
        terms: list[Terms],
        targets: Targets,
        residuals: Callable[[Array, Array], tuple[Array, Array]],
        train: Sequence[Array],
        keys: Array,
    ) -> tuple["TargetEncoding", Array]:
        """The members' mean encoding, and each one's own inputs, `(members, rows, inputs)`.

        `residuals(response, rows)` is what the other columns leave, `train` has each member's rows,
        and `keys` a random number from 0 to 1 for every row. In a warm start the earlier effects
        are the prior, with the weight of as many rows as a term now has fewer: only those are
        surely other rows.
        """
        from scipy.sparse import hstack

        wanted, response = np.flatnonzero(self.widths).tolist(), targets.response()
        blocks = [_csr(terms[i]) for i in wanted]
        inner = (keys * 7919 * _INNER_FOLDS).astype(np.int64) % _INNER_FOLDS
        own = np.zeros((len(train), len(response), len(blocks), response.shape[1]), np.float32)
        fitted, earlier = self.blank(list(map(len, self.counts)), self.widths), 0.0 * response
        absent, intercepts, are_new = [], [], np.zeros(len(response), bool)
        for i, x in zip(wanted, blocks, strict=True):
            counts = x[targets.used].power(2).sum(axis=0)
            absent.append(np.maximum(self.counts[i] - counts, 0))
            fitted.counts[i][:] = counts + absent[-1]
            earlier += x @ self.effects[i]
            are_new |= x @ self.counts[i] == 0

        for member, rows in enumerate(train):
            (y, intercept), w = residuals(response - earlier, rows), targets.weights_of(rows)
            y, w = y + earlier[rows], effective(w)
            intercepts.append(intercept)
            if self.intercept is not None:  # What new levels have in common is their effect too.
                y += (intercept - self.intercept) * are_new[rows].mean()
            strengths = [_strength(x[rows], y, w, inner[rows] == 0) for x in blocks]
            priors = list(map(self._prior, wanted, absent, strengths))
            y -= sum(x[rows] @ prior for x, prior in zip(blocks, priors, strict=True))
            # The last fit has all the member's rows, and serves the rows that it holds out.
            fits = [np.repeat(prior[:, None], _INNER_FOLDS + 1, axis=1) for prior in priors]
            if live := np.flatnonzero(np.isfinite(strengths)).tolist():
                joined = hstack([blocks[place] for place in live], format="csr")[rows]
                weights = w[:, None] * (inner[rows, None] != np.arange(_INNER_FOLDS + 1))
                l2 = np.concat([strengths[place] + absent[place] for place in live])
                changes = _solve(joined, y, weights, l2[:, None])
                ends = np.cumsum([0, *(len(fits[place]) for place in live)])
                for place, (start, stop) in zip(live, pairwise(ends), strict=True):
                    fits[place] += changes[start:stop]
            source = np.full(len(response), _INNER_FOLDS)
            source[rows] = inner[rows]
            for place, (x, fit) in enumerate(zip(blocks, fits, strict=True)):
                fitted.effects[wanted[place]] += fit[:, -1] / len(train)
                for fold in range(_INNER_FOLDS + 1) if fit.any() else ():
                    own[member, source == fold, place] = x[source == fold] @ fit[:, fold]
        intercept = np.mean(intercepts, axis=0) if self.intercept is None else self.intercept
        return replace(fitted, intercept=intercept), own.reshape(*own.shape[:2], -1)

    def for_new_groups(self, terms: list[Terms], groups: Array, own: Array) -> "TargetEncoding":
        """Without one group's own terms, in columns that cross-fitting by group left near 0.

        The networks have never seen such a column's effects, and would magnify them.
        """
        effects, ends = list(self.effects), np.cumsum([0, *self.widths])
        for i in np.flatnonzero(self.widths):
            each, seen = terms[i], own[..., ends[i] : ends[i + 1]]
            if seen.std() < _SEEN * each.times(effects[i]).std():
                least, most = np.full(each.size, np.inf), np.full(each.size, -np.inf)
                np.minimum.at(least, each.indices, groups[each.rows])
                np.maximum.at(most, each.indices, groups[each.rows])
                effects[i] = effects[i] * (least != most)[:, None]
        return replace(self, effects=effects)

    def _prior(self, index: int, absent: Array, strength: float) -> Array:
        """The earlier effects, shrunk as if they had been learnt from `absent` rows alone."""
        counts = self.counts[index] + 1e-9
        share = absent / counts * (1 + counts / strength) / (1 + absent / strength)
        return self.effects[index] * share[:, None].astype(np.float32)


def _strength(x: Any, y: Array, w: Array, is_held: Array) -> float:
    """The L2 strength for one column's terms, or infinity if they do not matter."""
    if np.diff(x.indptr).max() > 1 or (x.data != 1).any():
        return _strength_of_words(x, y, w, is_held)
    strength, evidence = random_effect(x.T @ w, x.T @ (w[:, None] * y), (w @ y**2).sum(), w.sum())
    return strength if evidence > EVIDENCE else np.inf


def random_effect(counts: Array, sums: Array, squares: float, rows: float) -> tuple[float, float]:
    """The variance within levels over that between them which is likeliest, and its evidence.

    Each level has its count of rows and their `sums`, and `squares` is the sum of all squares.
    """
    explained = (sums**2).sum(axis=1) / (squares + 1e-200)

    def evidence(strength: float) -> float:
        left = max(1 - (explained / (counts + strength)).sum(), 1e-12)
        return float(-sums.shape[1] * (np.log1p(counts / strength).sum() + rows * np.log(left)))

    best = max(_LEVEL_STRENGTHS, key=evidence)
    return float(best), evidence(best)


def _csr(terms: Terms) -> Any:
    from scipy.sparse import csr_array

    shape = (len(terms.starts) - 1, terms.size)
    return csr_array((terms.weights, terms.indices, terms.starts), shape, np.float32)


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


def _strength_of_words(x: Any, y: Array, w: Array, is_held: Array) -> float:
    """The L2 strength that predicts some held rows best, or infinity if none beats chance."""
    strengths = _WORD_STRENGTHS * (x.data @ x.data / x.shape[0] + 1e-12)
    weights = np.repeat((w * ~is_held)[:, None], len(strengths), axis=1)
    fits = _solve(x, y, weights, np.broadcast_to(strengths, (x.shape[1], len(strengths))))
    found = (x[is_held] @ fits.reshape(len(fits), -1)).reshape(-1, *fits.shape[1:])
    y, w = y[is_held, None], w[is_held, None]
    errors = (w * ((found - y) ** 2).sum(axis=2)).sum(axis=0)
    agreement = w * (found * y).sum(axis=2)
    best = np.argmin(errors)
    is_real = agreement[:, best].sum() > 1.5 * np.linalg.norm(agreement[:, best])
    return float(strengths[best]) if is_real else np.inf
