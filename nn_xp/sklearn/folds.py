"""Which rows each network trains on, and which it holds out."""

import math
from typing import NamedTuple

import numpy as np

from ..backend import Array, to_numpy
from ..tabular.inputs import Inputs
from ..tabular.numbers import sample_of

_MAX_HELD_OUT = 20_000
_MANY_VALUES = 20
_GOLDEN = (5**0.5 - 1) / 2


class Folds(NamedTuple):
    """Row numbers, with an axis of members."""

    train: Array
    held: Array


def row_keys(inputs: Inputs, y: Array, rows: Array, seed: int) -> Array:
    """A number from 0 to 1 for each of `rows`, which looks random and depends on its cells alone.

    So a row stays in its fold when a warm start has the rows in another order, or has more.
    """
    rng, wide = np.random.default_rng(seed), inputs.home.at("float64")
    with wide.active():
        direction = wide.floats(rng.uniform(30, 90, len(inputs.encoding.scaling.centre)))
        parts = [(inputs.block(some).held * direction).sum(axis=1) for some in inputs.blocks()]
        keys = np.concat(list(map(to_numpy, parts)))
        has_measurements = _has_measurements(inputs, rows)
    for terms in inputs.terms:
        keys += terms.times(rng.uniform(30, 90, (terms.size, 1)))[:, 0]
    keys, y = keys[rows], y.reshape(len(y), -1)[rows]
    y = (y * rng.uniform(1, 2, y.shape[1])).sum(axis=1)
    order = np.lexsort([y, keys])
    new_x = np.diff(keys[order], prepend=np.nan) != 0
    new_row = new_x | (np.diff(y[order], prepend=np.nan) != 0)
    # A copy of a row must share its fold. But where a few values make equal rows by chance, each
    # fold needs its part of them.
    are_rare = are_copies(new_row.sum(), new_x.sum()) or new_row.sum() <= 2 * len(np.unique(y))
    count = np.cumsum(new_row) if has_measurements and are_rare else np.arange(len(keys))
    keys[order] += _GOLDEN * (count - np.maximum.accumulate(count * new_x))
    return (keys + rng.random()) % 1


def are_copies(distinct_rows: int, distinct_inputs: int) -> bool:
    """Where equal inputs often have other targets, equal rows are chance, as with rounded ones."""
    return distinct_rows <= 1.1 * distinct_inputs


def _has_measurements(inputs: Inputs, rows: Array) -> bool:
    some = inputs.home.move(sample_of(rows, 500))
    z = np.sort(to_numpy(inputs.block(some).z), axis=0)
    return bool((np.count_nonzero(np.diff(z, axis=0), axis=0) >= _MANY_VALUES).any())


def split(
    rows: Array, keys: Array, labels: Array | None, members: int, share: float
) -> Folds | None:
    """Each member holds out a run of the keys, with the classes in proportion."""
    labels = np.zeros(len(rows), np.int64) if labels is None else labels[rows]
    order, counts = np.lexsort([keys, labels]), np.bincount(labels)
    sizes = counts[labels[order]]
    rank = np.arange(len(rows)) - (np.cumsum(counts) - counts)[labels[order]]
    # A class's only row can be spared by one network among several.
    can_go = (sizes > 1) | (members > 2 and len(rows) > 2 * len(counts))
    spare = order[can_go][np.argsort(((rank + keys[order]) / sizes)[can_go], kind="stable")]
    if len(spare) < 2:
        return None
    count = min(math.ceil(share * len(spare) - 1e-9), len(spare) - 1, _MAX_HELD_OUT)
    starts = np.arange(members)[:, None] * len(spare) // members
    held = np.sort(spare[(starts + np.arange(count)) % len(spare)], axis=1)
    return Folds(np.stack([np.delete(rows, own) for own in held]), rows[held])
