"""Keep what short runs have recorded for later ones. Recording takes as long as dozens of steps."""

from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np

from ..backend import Device, Shape, fastest_engine
from ..objective import Objective, backpropagation
from .batches import Batches
from .feed import layout_of
from .step import Recipe

T = TypeVar("T")
_MOST_KEPT, _MOST_BYTES = 16, 2**26


def key_of(objective: Objective, recipe: Recipe, device: Device, shape: Shape) -> Hashable:
    """All that a step's buffers and recordings depend on, or None if it cannot be used again."""
    engine, data = fastest_engine(device), objective.data
    kernel, layout = recipe.optimizer._elementwise(), layout_of(data, device)
    if not (engine.key and kernel and layout) or recipe.optimizer._operands():
        return None
    is_plain = objective.is_built_in and objective.gradient_function is backpropagation
    if not is_plain or objective.comm.size > 1:
        return None
    batches = Batches(data, objective.comm, recipe.batch_size)
    weight = tuple(np.ravel(data.whole.weight)) if objective.l2 else None
    terms = objective.net, *objective.terms.values(), weight
    update = kernel, recipe.clip_norm, bool(recipe.average)
    dropout = (recipe.dropout, recipe.seed) if recipe.dropout else None
    return engine.key, tuple(shape), terms, layout, batches.largest, batches.steps, update, dropout


class Pool(Generic[T]):
    """A run takes an entry out and puts it back, so no two share one. The oldest are dropped."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[T, int]] = {}

    def take(self, key: Hashable) -> T | None:
        return self._kept.pop(key, (None,))[0]

    def put(self, key: Hashable, entry: T, size: int) -> None:
        """`size` is in bytes."""
        if size > _MOST_BYTES:
            return
        self._kept[key], total = (entry, size), 0
        # A copy, as other threads may change it.
        for age, (old, (_, size)) in enumerate(reversed(self._kept.copy().items())):
            total += size
            if age >= _MOST_KEPT or total > _MOST_BYTES:
                self._kept.pop(old, None)

    def clear(self) -> None:
        self._kept.clear()
