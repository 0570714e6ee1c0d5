"""Find the rows that belong together, such as one patient's, and numbers that are really codes.

Both show as a random effect: rows that share a value share more of their target than a smooth
function of that value would explain.
"""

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

_MAX_COLUMNS = 192
_MANY_VALUES, _ROWS_PER_VALUE = 10, 1.8
_CERTAIN = 5.0  # In standard errors.
_ROUGH = 0.1  # The least share of the variance between values that their neighbours leave.
_CORRELATED = 0.2  # The least intraclass correlation of a group's rows.
_MORE_OFTEN, _FAR_MORE_OFTEN = 1.2, 5.0  # Than by chance.
_SEEDS = 3


def find_keys(
    schema: Schema, inputs: Inputs, targets: Targets, given: Array | None, validates: bool
) -> tuple[list[Key], Key | None]:
    """A key for each column of codes, and last that of the groups, which is also given apart."""
    table, rows = inputs.table, targets.used
    searches = len(schema.layout.number_column) + len(table.terms) <= _MAX_COLUMNS
    if not searches and given is None:
        return [], None
    # Copies of a row share a fold already, and are no sign of a group.
    rows = np.sort(rows[np.unique(row_keys(inputs, targets, None, 0)[rows], return_index=True)[1]])
    columns, keys = _Columns(schema, table, rows), []
    groups = None if given is None else given[rows]
    if searches and columns.have_many_values:
        y = targets.response() @ np.random.default_rng(0).normal(size=(targets.responses, 1))
        residuals = LinearModels(inputs, targets).residuals(y, rows)[:, 0]
        keys = columns.identifiers(residuals)
        # Many traits of few groups let a linear model explain the groups away.
        for each in residuals, y[rows, 0] - y[rows].mean():
            groups = columns.likeliest_groups(each) if groups is None else groups
    group = columns.key_of(groups) if validates and groups is not None else None
    if group:
        keys = [*(key for key in keys if key.numbers[0] not in group.numbers), group]
    return [key.extended(table, targets.used) for key in keys], group


class _Columns:
    """A table's columns whose values repeat, as codes from 0 in the order of those values."""

    def __init__(self, schema: Schema, table: Table, rows: Array) -> None:
        layout, none = schema.layout, np.zeros(0)
        numbers = np.flatnonzero(layout.is_whole | layout.is_trend).tolist()
        keys = [Key([i], [], none) for i in numbers]
        keys += [Key([], [i], none) for i, kind in enumerate(layout.term_kinds) if kind == "levels"]
        self._codes: dict[Key, Array] = {}
        for key in keys:
            values = key.vectors(table)[0][rows]
            if 1 < len(np.unique(values)) <= len(rows) / _ROWS_PER_VALUE:
                self._codes[key] = np.unique(values, return_inverse=True)[1].astype(np.int32)
        self.have_many_values = any(c.max() + 1 >= _MANY_VALUES for c in self._codes.values())

    def identifiers(self, residuals: Array) -> list[Key]:
        """The numeric columns that have more values than bins could tell apart, and are rough."""
        numeric = {key: codes for key, codes in self._codes.items() if key.numbers}
        return [k for k, c in numeric.items() if c.max() >= FEW_LEVELS and _is_rough(c, residuals)]

    def likeliest_groups(self, y: Array) -> Array | None:
        """Each row's group. To a many-valued column it adds those that raise the evidence."""
        many = [(k, c) for k, c in self._codes.items() if c.max() + 1 >= _MANY_VALUES]
        seeds = [(key, codes) for key, codes in many if key.terms or _is_rough(codes, y)]
        best, most = None, EVIDENCE
        for key, codes in sorted(seeds, key=lambda s: -_random_effect(s[1], y)[1])[:_SEEDS]:
            groups, surprise = self._refined(codes, y)
            strength, evidence = _random_effect(groups, y)
            # A category alone is no group: its target encoding knows the variance between levels.
            is_group = key.numbers or surprise > _FAR_MORE_OFTEN
            is_group = is_group and len(y) >= _ROWS_PER_VALUE * (groups.max() + 1)
            if is_group and 1 / (1 + strength) > _CORRELATED and evidence > most:
                best, most = groups, evidence
        return best

    def _refined(self, groups: Array, y: Array) -> tuple[Array, float]:
        """Finer groups, and how many times as often as by chance rows agree on what was added."""
        order = np.lexsort([np.random.default_rng(0).random(len(groups)), groups])
        first, second = (ends[np.diff(groups[order]) == 0] for ends in (order[:-1], order[1:]))
        best, most, ratio = groups, _random_effect(groups, y)[1] + EVIDENCE, 1.0
        for codes in self._codes.values():
            agreeing = np.count_nonzero(codes[first] == codes[second])
            chance = len(first) * np.sum((np.bincount(codes) / len(codes)) ** 2)
            if max(_MORE_OFTEN * chance, chance + _CERTAIN * chance**0.5) < agreeing < len(first):
                finer = _joined(groups, codes)
                if (evidence := _random_effect(finer, y)[1]) > most:
                    best, most, ratio = finer, evidence, agreeing / chance
        best, further = (best, 1.0) if best is groups else self._refined(best, y)
        return best, ratio * further

    def key_of(self, groups: Array) -> Key | None:
        """The columns that are constant within each group, if they tell most groups apart."""
        _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
        fixed = {k: c[firsts] for k, c in self._codes.items() if (c == c[firsts][groups]).all()}
        distinct = np.unique(np.stack([0 * firsts, *fixed.values()]), axis=1).shape[1]
        if distinct < max(len(firsts) / 2, 2):
            return None
        # The chance that a group, were it new, would be taken for each other one.
        shares = [(np.bincount(codes)[codes] - 1) / (len(codes) - 1) for codes in fixed.values()]
        collisions = max(np.prod(shares, axis=0).sum(), 2 * (1 - distinct / len(firsts)))
        numbers, terms = (
            [i for key in fixed for i in getattr(key, n)] for n in ("numbers", "terms")
        )
        return Key(numbers, terms, np.zeros(0), min(float(collisions), 1.0))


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
