"""Rows that recur: where the very same cells come again, their earlier targets are evidence.

Copies of a row share a fold, so the networks are chosen for new rows and learn none by heart. What
they leave of a training row is a random effect, which is added when that row comes again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..activations import as_activation
from ..backend import HOST, Array, NoBuffers, is_array, to_numpy
from ..outputs import outputs
from ..tags import stored
from .encoders.categorical import Key
from .folds import is_continuous
from .parsing.schema import Schema, Table
from .targets import POSITIVE, Targets

if TYPE_CHECKING:
    from .predictor import Predictor
    from .training import ValidationRows

_MAX_COLUMNS, _MAX_EFFECTS = 192, 2**24
# Of the rows that recur, for the look-up to be worth its time; and of those, whose targets differ.
_LEAST_SHARE = 0.05
_STRENGTHS = np.logspace(-1, 2, 13)  # What the networks' answer counts for, in rows.
_CERTAIN = 2.0  # In standard errors.
_TINY = 1e-9
_LINKS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda mean: mean,
    "exp": lambda mean: np.log(mean + _TINY),
    "softmax": lambda mean: np.log(mean + _TINY),
    "sigmoid": lambda mean: np.log((mean + _TINY) / (1 - mean + _TINY)),
}


@stored("RecurringRows")
@dataclass(frozen=True, eq=False)
class RecurringRows:
    key: Key  # Of all the columns.
    effects: Array  # (known rows, outputs), which are added to the logits.

    def __call__(self, table: Table) -> Array:
        """Each row's effect, on the host."""
        levels = self.key.levels(table)
        return self.effects[levels] * (levels >= 0)[:, None]


def recurring_rows(
    model: "Predictor", table: Table, targets: Targets, held: "ValidationRows"
) -> tuple[RecurringRows, Array] | None:
    """With what the other rows add to the logits of the held-out sample.

    None unless rows often recur, and their other targets improve held-out predictions.
    """
    rows, key = targets.used, _key_of_all(model.schema, table)
    aims_at_mean = targets.cost in (None, "squared_error", *POSITIVE)
    if not (key and aims_at_mean and targets.output in _LINKS):
        return None
    known, firsts, levels = np.unique(key.of_rows(table)[rows], True, True)
    if len(known) > (1 - _LEAST_SHARE) * len(rows) or len(rows) * targets.outputs > _MAX_EFFECTS:
        return None
    if _has_copies(levels, targets.y[rows]):
        return None
    key, weights = Key(key.numbers, key.terms, known), targets.weights_of(rows)
    # Each known row's count, and then the sums of its targets.
    terms = (weights / weights.mean())[:, None] * np.c_[np.ones(len(rows)), targets.matrix(rows)]
    totals = np.stack([np.bincount(levels, column) for column in terms.T], axis=1)

    sample = held.sample()[0]
    of_held = key.levels(held.inputs.table)[sample]
    others = totals[of_held] * (of_held >= 0)[:, None]
    if held.targets.y is targets.y:  # A held-out row must not vouch for itself.
        others -= terms[rows.searchsorted(sample)]
    if (found := _strength(model, held, others, of_held)) is None:
        return None
    strength, of_sample = found
    means, link = to_numpy(model.mean_outputs(table))[rows[firsts]], _LINKS[targets.output]
    effects = link(_shrunk(totals, means, strength)) - link(means)
    return RecurringRows(key, effects.astype(np.float32)), of_sample


def _has_copies(levels: Array, y: Array) -> bool:
    """Whether rows recur as copies of one record, as after a join, and not as new observations.

    A copy is no evidence, and such an accident must not make the model keep every row's target.
    """
    records = np.unique(np.c_[levels, y], axis=0)[:, 0].astype(np.int64)
    if is_continuous(y, len(records)) and len(records) < (1 - _LEAST_SHARE) * len(y):
        return True
    recurring, disagreeing = (np.count_nonzero(np.bincount(e) > 1) for e in (levels, records))
    return bool(disagreeing < _LEAST_SHARE * recurring)


def _key_of_all(schema: Schema, table: Table) -> Key | None:
    kinds, numbers = schema.layout.term_kinds, table.numbers
    if schema.width > _MAX_COLUMNS or "words" in kinds or not is_array(numbers):
        return None
    categories = [i for i, kind in enumerate(kinds) if kind == "levels"]
    return Key(list(range(numbers.shape[1])), categories, np.zeros(0))


def _shrunk(totals: Array, means: Array, strength: float) -> Array:
    """The mean of a row's targets, with the networks' `means` as so many more."""
    return (totals[:, 1:] + strength * means) / (totals[:, :1] + strength)


def _strength(
    model: "Predictor", held: "ValidationRows", others: Array, levels: Array
) -> tuple[float, Array] | None:
    """The one that validates best and its effects, or None if it gains no more than by chance."""
    targets, logits = held.targets, held.logits(model)
    link, work = _LINKS[targets.output], NoBuffers(HOST, (), len(logits))
    with HOST.active():
        means = outputs(work, as_activation(targets.output), logits)
    blends = (link(_shrunk(others, means, each)) for each in _STRENGTHS)
    gains = held.costs([link(means)], targets.loss) - held.costs(blends, targets.loss)
    best = np.argmax(gains.sum(axis=1))
    of_levels = np.bincount(levels + 1, gains[best])[1:]  # Copies gain or lose together.
    is_real = of_levels.sum() > _CERTAIN * np.linalg.norm(of_levels)
    effects = link(_shrunk(others, means, _STRENGTHS[best])) - link(means)
    return (float(_STRENGTHS[best]), effects) if is_real else None
