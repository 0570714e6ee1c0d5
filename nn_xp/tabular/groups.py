"""Find the rows that belong together, such as one patient's, and numbers that are really codes.

Both show as a random effect: rows that share a value share more of their target than a smooth
function of that value would explain.
"""

from functools import reduce
from itertools import pairwise

import numpy as np

from ..backend import Array
from .encoders.categorical import Key
from .encoders.inputs import Inputs
from .encoders.target import EVIDENCE, random_effect
from .folds import row_keys
from .linear_skip import LinearModels
from .parsing.columns import FEW_LEVELS
from .parsing.schema import Schema, Table
from .targets import Targets

_MAX_COLUMNS, _MAX_COLUMNS_IF_SMALL, _SMALL = 192, 1000, 2**21  # For a search; the last in cells.
_MANY_VALUES, _ROWS_PER_VALUE = 10, 1.8
_CERTAIN = 5.0  # In standard errors.
_ROUGH = 0.1  # The least share of the variance between values that their neighbours leave.
_CORRELATED = 0.2  # The least intraclass correlation of a group's rows.
_MORE_OFTEN, _FAR_MORE_OFTEN = 1.2, 5.0  # Than by chance.
_SEEDS, _MAX_RESPONSES = 3, 8
_SELDOM = 0.01  # How often a new group may have a known one's key, if more columns can help.
_STEADY = 0.4  # How far beyond chance a group's rows must agree on a column of its key.


def find_keys(
    schema: Schema, inputs: Inputs, targets: Targets, given: Array | None, validates: bool
) -> tuple[list[Key], Key | None]:
    """A key for each column of codes, and last that of the groups, which is also given apart."""
    table, rows = inputs.table, targets.used
    is_small = schema.width * len(rows) <= _SMALL
    searches = schema.width <= (_MAX_COLUMNS_IF_SMALL if is_small else _MAX_COLUMNS)
    if not searches and given is None:
        return [], None
    # Copies of a row share a fold already, and are no sign of a group.
    rows = np.sort(rows[np.unique(row_keys(inputs, targets, None, 0)[rows], return_index=True)[1]])
    constrained = np.flatnonzero(inputs.encoding.number_directions)  # A key keeps no order.
    columns, keys = _Columns(schema, table, rows, set(constrained.tolist())), []
    groups = None if given is None else given[rows]
    if searches and columns.codes:
        y = targets.response()[:, :_MAX_RESPONSES]
        residuals = LinearModels(inputs, targets).residuals(y, rows)[0]
        y = y[rows] - y[rows].mean(axis=0)
        keys = columns.identifiers(residuals)
        # Many traits of few groups let a linear model explain the groups away, so `y` is tried too.
        tries = [(columns.from_a_column, residuals), (columns.from_a_column, y)]
        tries.append((columns.from_few_values, residuals))
        found = (search(each) for search, matrix in tries for each in matrix.T)
        if given is None:
            groups = next((each for each in found if each is not None), None)
    group = columns.key_of(groups) if validates and groups is not None else None
    if group:
        keys = [*(key for key in keys if not _is_trait(columns.codes[key], groups)), group]
    return [key.extended(table, targets.used) for key in keys], group


class _Columns:
    """A table's columns whose values repeat, as codes from 0 in the order of those values."""

    def __init__(self, schema: Schema, table: Table, rows: Array, left_out: set[int]) -> None:
        layout, none, keys = schema.layout, np.zeros(0), []
        starts = np.flatnonzero(np.diff(layout.number_column, prepend=-1, append=-1)).tolist()
        for start, stop in pairwise(starts):  # A date is its trend, and `101-41` a pair.
            keys.append(Key([start] if layout.is_trend[start] else [*range(start, stop)], [], none))
        keys += [Key([], [i], none) for i, kind in enumerate(layout.term_kinds) if kind == "levels"]
        self.codes: dict[Key, Array] = {}
        self._whole = set()
        for key in (key for key in keys if left_out.isdisjoint(key.numbers)):
            vectors = [each[rows] for each in key.vectors(table)]
            if len(np.unique(vectors[0])) * _ROWS_PER_VALUE <= len(rows):
                codes = reduce(_joined, (np.unique(v, return_inverse=True)[1] for v in vectors))
                if 1 < codes.max() + 1 <= len(rows) / _ROWS_PER_VALUE:
                    self.codes[key] = codes.astype(np.int32)
            if (vectors[0] == vectors[0].round()).all():
                self._whole.add(key)

    def identifiers(self, residuals: Array) -> list[Key]:
        """The numeric columns that have more values than bins could tell apart, and are rough."""
        many = {k: c for k, c in self.codes.items() if k.numbers and c.max() >= FEW_LEVELS}
        return [key for key, c in many.items() if any(_is_rough(c, y) for y in residuals.T)]

    def from_a_column(self, y: Array) -> Array | None:
        """Each row's group. To a many-valued column it adds those that raise the evidence."""
        many = [(k, c) for k, c in self.codes.items() if c.max() + 1 >= _MANY_VALUES]
        seeds = [(key, codes) for key, codes in many if key.terms or _is_rough(codes, y)]
        seeds = sorted(seeds, key=lambda seed: -_random_effect(seed[1], y)[1])[:_SEEDS]
        refined = ((key, *self._refined(codes, y)) for key, codes in seeds)
        # A category alone is no group: its target encoding knows the variance between levels.
        found = [each for key, each, ratio in refined if key.numbers or ratio > _FAR_MORE_OFTEN]
        found = [each for each in found if _are_groups(each, y)]
        return max(found, key=lambda each: _random_effect(each, y)[1], default=None)

    def from_few_values(self, y: Array) -> Array | None:
        """The same from all the few-valued columns, less those that lower the evidence."""
        few = [codes for codes in self.codes.values() if codes.max() < _MANY_VALUES]
        rng = np.random.default_rng(0)
        hashes = [rng.integers(2**48, size=_MANY_VALUES)[codes] for codes in few]
        total, chance = sum(hashes, np.zeros(len(y), np.int64)), 1.0
        groups = np.unique(total, return_inverse=True)[1]
        most = _random_effect(groups, y)[1]
        for codes, own in zip(few, hashes, strict=True) if groups.max() < 0.9 * len(y) else ():
            coarser = np.unique(total - own, return_inverse=True)[1]
            if (evidence := _random_effect(coarser, y)[1]) > most + EVIDENCE:
                total, groups, most = total - own, coarser, evidence
            else:
                chance *= _agreement(codes)
        is_surprising = _agreement(groups) > _FAR_MORE_OFTEN * chance
        return groups if is_surprising and _are_groups(groups, y) else None

    def _refined(self, groups: Array, y: Array) -> tuple[Array, float]:
        """Finer groups, and how many times as often as by chance rows agree on what was added."""
        order = np.lexsort([np.random.default_rng(0).random(len(groups)), groups])
        first, second = (ends[np.diff(groups[order]) == 0] for ends in (order[:-1], order[1:]))
        best, most, ratio = groups, _random_effect(groups, y)[1] + EVIDENCE, 1.0
        for codes in self.codes.values():
            agreeing = np.count_nonzero(codes[first] == codes[second])
            chance = len(first) * _agreement(codes)
            if max(_MORE_OFTEN * chance, chance + _CERTAIN * chance**0.5) < agreeing < len(first):
                finer = _joined(groups, codes)
                if (evidence := _random_effect(finer, y)[1]) > most:
                    best, most, ratio = finer, evidence, agreeing / chance
        best, further = (best, 1.0) if best is groups else self._refined(best, y)
        return best, ratio * further

    def key_of(self, groups: Array) -> Key | None:
        """The fewest columns that tell the groups apart, of those that seldom vary within one."""
        groups = np.unique(groups, return_inverse=True)[1]
        counts, pairs, usual, shares = np.bincount(groups), _agreement(groups) or 1.0, {}, {}
        for key, codes in self.codes.items():  # A group's median is the value of most of its rows.
            usual[key] = codes[np.lexsort([codes, groups])[np.cumsum(counts) - (counts + 1) // 2]]
            within, chance = _agreement(_joined(groups, codes)) / pairs, _agreement(codes)
            shares[key] = (within - chance) / (1 - chance)  # Cohen's kappa.
        steady, joint = [key for key in usual if shares[key] > _STEADY], 0 * counts
        chosen: list[Key] = []

        def merit(key: Key) -> tuple[float, ...]:
            """Among equals, a label is likelier to be given again than a measurement."""
            gain = (_joined(joint, usual[key]).max() - joint.max()) * shares[key]
            return gain, bool(key.terms), key in self._whole

        alike = np.ones(len(counts))  # The chance that a new group would be taken for each one.
        while steady and (merit(best := max(steady, key=merit))[0] > 0 or alike.sum() > _SELDOM):
            steady.remove(best)
            chosen, joint = [*chosen, best], _joined(joint, usual[best])
            alike *= (np.bincount(usual[best])[usual[best]] - 1) / (len(counts) - 1)
        if joint.max() + 1 < max(len(counts) / 2, 2):
            return None
        collisions = max(alike.sum(), 2 * (1 - (joint.max() + 1) / len(counts)))
        # A 95% interval can ignore a few such rows. Beyond that, it soon needs a new group's width.
        weight = float(np.clip(3 * (collisions - 3 * _SELDOM), 0, 0.5))
        numbers = [i for key in chosen for i in key.numbers]
        return Key(numbers, [i for key in chosen for i in key.terms], np.zeros(0), weight)


def _is_trait(codes: Array, groups: Array) -> bool:
    """Whether a column's values are much the same as the groups."""
    both = _joined(np.unique(groups, return_inverse=True)[1], codes)
    return bool(both.max() < 2 * min(codes.max(), len(np.unique(groups))))


def _are_groups(groups: Array, y: Array) -> bool:
    (strength, evidence), count = _random_effect(groups, y), groups.max() + 1
    are_many = _MANY_VALUES <= count <= len(y) / _ROWS_PER_VALUE
    return bool(are_many and evidence > EVIDENCE and 1 / (1 + strength) > _CORRELATED)


def _agreement(codes: Array) -> float:
    """The share of the pairs of rows that agree."""
    counts = np.bincount(codes)
    return float(counts @ (counts - 1) / max(len(codes) * (len(codes) - 1), 1))


def _joined(one: Array, other: Array) -> Array:
    return np.unique(one * np.int64(other.max() + 1) + other, return_inverse=True)[1]


def _random_effect(groups: Array, y: Array) -> tuple[float, float]:
    return random_effect(np.bincount(groups), np.bincount(groups, y)[:, None], y @ y, len(y))


def _is_rough(codes: Array, y: Array) -> bool:
    """Whether the values' mean targets lie further from their neighbours' than noise explains."""
    counts = np.bincount(codes)
    means = np.bincount(codes, y) / counts
    squares = np.bincount(codes, (y - means[codes]) ** 2)
    means, squares, counts = means[counts > 1], squares[counts > 1], counts[counts > 1]
    if len(counts) < _MANY_VALUES:
        return False
    # Each value has its own noise, and the weight that it would have if all had the same.
    noise, weights = squares / (counts - 1) / counts + 1e-12, 1 / _of_differences(1 / counts)
    found, expected = weights * np.diff(means, 2) ** 2, weights * _of_differences(noise)
    kept = np.argsort(found)[:-3]  # One step or spike is no roughness.
    excess = np.sum(found[kept] - expected[kept])
    total = np.average(means**2 - noise, weights=counts)
    is_certain = excess > _CERTAIN * 2 * np.linalg.norm(expected[kept])
    return bool(is_certain and excess / (6 * weights[kept].sum()) > _ROUGH * total)


def _of_differences(variances: Array) -> Array:
    """The variances of second differences."""
    return np.convolve(variances, [1, 4, 1], "valid")
