"""Join stacks that were trained on the same folds, and choose among them.

Members are numbered `place * folds + fold`, so that each holds out the rows of its fold.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ..backend import Array
from ..result import Stop
from .predictor import Predictor
from .training import ValidationRows

P = TypeVar("P", bound=Predictor)


def choose(stacks: Sequence[Predictor], held: ValidationRows) -> Array:
    """Which stack gives each member, by greedy selection with replacement (Caruana et al., 2004).

    A fold's members are chosen on the other folds' rows. So its own rows still show their errors
    without bias, and the folds' different choices shrink the selection, as bagging it would.
    """
    logits, folds = np.stack([held.logits(stack) for stack in stacks]), held.sample()[1]
    are_others = folds != np.arange(len(held.rows))[:, None]
    totals, picks = [np.zeros_like(logits[0]) for _ in are_others], []
    for place in range(len(stacks)):
        for total, is_other in zip(totals, are_others, strict=True):
            means = ((total + each) / (place + 1) for each in logits)
            picks.append(np.argmin(held.costs(means, held.targets.validation_loss) @ is_other))
            total += logits[picks[-1]]
    return np.array(picks)


def joined(stacks: Sequence[P], picks: Array) -> P:
    """One stack, whose member `i` is that of `stacks[picks[i]]` for its fold."""
    first = stacks[0]
    folds = np.arange(len(picks)) % len(first.result.params)
    results = [stack.result for stack in stacks]
    epochs = max(results[pick].iterations for pick in picks)

    def curves(name: str) -> Array:
        """A run that ended sooner stays at its last value."""
        padded = [each.history[name].take(range(epochs), axis=0, mode="clip") for each in results]
        return np.stack(padded, axis=1)[:, picks, folds]

    params = np.stack([each.params for each in results])[picks, folds]
    history = {name: curves(name) for name in first.result.history}
    is_late = any(each.stopped is Stop.TIME for each in results)
    stopped = Stop.TIME if is_late else first.result.stopped
    result = replace(first.result, params=params, history=history, stopped=stopped)
    line = first.line
    if line and len(line.weights) > 1:
        weights = np.stack([stack.line.weights for stack in stacks if stack.line])
        line = replace(line, weights=weights[picks, folds])
    return replace(first, result=result, line=line)
