"""Which rows each network trains on, and which it holds out."""

import math
from typing import NamedTuple

import numpy as np

from ..backend import Array, to_numpy
from .encoders.inputs import Inputs
from .sampling import sample_of
from .targets import Targets

_MAX_HELD_OUT = 20_000
_MANY_VALUES = 20
_GOLDEN = (5**0.5 - 1) / 2


class Folds(NamedTuple):
    """Row numbers, with an axis of members."""

    train: Array
    held: Array


def row_keys(inputs: Inputs, targets: Targets, groups: Array | None, seed: int) -> Array:
    """A number from 0 to 1 for each row, which looks random and follows from its group or cells.

    So a row stays in its fold when a warm start has the rows in another order, or has more.
    """
    rng, device, y, rows = np.random.default_rng(seed), inputs.device, targets.y, targets.used
    if groups is not None:
        return (groups * rng.uniform(30, 90) + rng.random()) % 1
    with device.active():
        direction = device.floats(rng.uniform(30, 90, len(inputs.encoding.scaling.centre)))
        parts = [(inputs.block(s).within_range * direction).sum(axis=1) for s in inputs.slices()]
        keys = np.concat(list(map(to_numpy, parts)))
        z = np.sort(to_numpy(inputs.block(sample_of(rows, 500)).z), axis=0)
    has_measurements = (np.count_nonzero(np.diff(z, axis=0), axis=0) >= _MANY_VALUES).any()
    for place, terms in enumerate(inputs.terms):  # New terms do not change the others' numbers.
        numbers = np.random.default_rng([seed, place]).uniform(30, 90, (terms.size, 1))
        keys += terms.times(numbers)[:, 0]
    keys, y = keys[rows], y.reshape(len(y), -1)[rows]
    y = (y * rng.uniform(1, 2, y.shape[1])).sum(axis=1)
    order = np.lexsort([y, keys])
    new_x = np.diff(keys[order], prepend=np.nan) != 0
    new_row = new_x | (np.diff(y[order], prepend=np.nan) != 0)
    # A copy of a row must share its fold. But where a few values make equal rows by chance, each
    # fold needs its part of them.
    distinct_rows, distinct_inputs = new_row.sum(), new_x.sum()
    is_fine = is_continuous(y, distinct_rows)
    has_measurements |= is_fine and distinct_rows > max(distinct_inputs, _MANY_VALUES)  # Noisy `y`.
    are_rare = is_fine or are_copies(distinct_rows, distinct_inputs)
    # So it does where the same inputs, such as a row of missing values, have had other targets.
    same_x = np.cumsum(new_x)
    is_chance = (np.bincount(same_x, new_row)[same_x] > 1) & (not is_fine)
    count = np.cumsum(new_row | is_chance | (not (has_measurements and are_rare)))
    keys[order] += _GOLDEN * (count - np.maximum.accumulate(count * new_x))
    result = np.zeros(inputs.shape[0])
    result[rows] = (keys + rng.random()) % 1
    return result


def is_continuous(y: Array, distinct_rows: int) -> bool:
    """Whether the targets have so many values that two are seldom equal by chance."""
    return distinct_rows <= 2 * len(np.unique(y, axis=0))


def are_copies(distinct_rows: int, distinct_inputs: int) -> bool:
    """Where equal inputs often have other targets, equal rows are chance, as with rounded ones."""
    return distinct_rows <= 1.1 * distinct_inputs


def without_copies(targets: Targets, inputs: Inputs) -> Targets:
    """A row gets the weights of its exact copies, which would show the evidence a noise of 0."""
    used = targets.used
    with inputs.device.active():
        rows = np.c_[to_numpy(inputs.read(used)), targets.y[used]]
    _, firsts, kinds = np.unique(rows, return_index=True, return_inverse=True, axis=0)
    if len(firsts) == len(used):
        return targets
    if not are_copies(len(firsts), len(np.unique(rows[:, : -targets.outputs], axis=0))):
        return targets
    weights = np.bincount(used[firsts][kinds], targets.weights_of(used), len(targets.y))
    return targets._replace(weights=weights)


def split(
    rows: Array, keys: Array, labels: Array | None, members: int, share: float
) -> Folds | None:
    """Each member holds out a run of the keys, with the classes in proportion."""
    keys, labels = keys[rows], np.zeros(len(rows), np.int64) if labels is None else labels[rows]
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


def split_groups(
    rows: Array, keys: Array, labels: Array | None, members: int, share: float
) -> Folds | None:
    """As `split`, but rows with one key stay together. A few repeat, to make the folds equal."""
    firsts = rows[np.unique(keys[rows], return_index=True)[1]]
    if (folds := split(firsts, keys, labels, members, share)) is None:
        return None
    are_held = [np.isin(keys[rows], keys[own]) for own in folds.held]
    train = [rows[~each] for each in are_held]
    return Folds(padded(train), padded([sample_of(rows[e], _MAX_HELD_OUT) for e in are_held]))


def padded(parts: list[Array]) -> Array:
    size, rng = max(map(len, parts)), np.random.default_rng(0)
    return np.stack([np.sort(np.resize(rng.permutation(part), size)) for part in parts])
