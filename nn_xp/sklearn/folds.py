"""Which rows each network trains on, and which it holds out."""

from typing import NamedTuple

import numpy as np

from ..backend import Array, to_numpy
from ..tables.inputs import Inputs

_MAX_HELD_OUT = 20_000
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
    for terms in inputs.terms:
        keys += terms.times(rng.uniform(30, 90, (terms.size, 1)))[:, 0]
    # Equal rows are dealt out evenly, in the order of their targets.
    keys = keys[rows]
    order = np.lexsort([y.reshape(len(y), -1)[rows, 0], keys])
    repeat = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    keys[order] += _GOLDEN * repeat
    return (keys + rng.random()) % 1


def split(
    rows: Array, keys: Array, labels: Array | None, members: int, share: float
) -> Folds | None:
    """Each member holds out a run of the keys, with the classes in proportion."""
    labels = np.zeros(len(rows), np.int64) if labels is None else labels[rows]
    order, counts = np.lexsort([keys, labels]), np.bincount(labels)
    sizes = counts[labels[order]]
    rank = np.arange(len(rows)) - (np.cumsum(counts) - counts)[labels[order]]
    # A class's only row is never held out.
    spare = order[sizes > 1][np.argsort(((rank + keys[order]) / sizes)[sizes > 1], kind="stable")]
    if len(spare) < 2:
        return None
    count = min(max(round(share * len(spare)), 1), len(spare) - 1, _MAX_HELD_OUT)
    starts = np.arange(members)[:, None] * len(spare) // members
    held = np.sort(spare[(starts + np.arange(count)) % len(spare)], axis=1)
    return Folds(np.stack([np.delete(rows, own) for own in held]), rows[held])
