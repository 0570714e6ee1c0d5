"""Early stopping: keep the parameters that validate best, and stop when they stop improving."""

import math
from dataclasses import dataclass

import numpy as np

from ..backend import Array, Device


@dataclass
class EarlyStopping:
    """Losses are on the host. Each member has its own best, unless a loss is one number for all."""

    device: Device
    params: Array  # The best so far.
    baseline: Array  # The loss of the starting parameters. If infinite, any iteration beats them.
    improved_at: Array = 0
    patience: float = math.inf
    min_iterations: float = 0
    min_delta: float = 0.0  # What must be gained on the baseline to replace the start.
    # A loss counts as an improvement while it exceeds the least by at most this share of the least,
    # or of the gain on the baseline if that is smaller. None asks for a strictly lower loss.
    tolerance: float | None = None

    def __post_init__(self) -> None:
        self._least = self.baseline

    def update(self, params: Array, loss: Array, iteration: int) -> Array:
        """Take an iteration's parameters and their validation loss, and return the best ones."""
        improved = np.asarray(loss < self._least)
        self._least = np.where(improved, loss, self._least)
        if self.tolerance is not None:
            slack = self.tolerance * np.minimum(abs(self._least), self.baseline - self._least)
            improved = np.asarray(loss <= self._least + slack)
        self.improved_at = np.where(improved, iteration, self.improved_at)
        keep = np.asarray(improved & (loss <= self.baseline - self.min_delta))
        if keep.all():
            self.params = params
        elif keep.any():
            self.params = self.device.xp.where(
                self.device.send(keep[..., None]), params, self.params
            )
        return self.params

    def should_stop(self, iteration: int) -> bool:
        """Whether no member has improved for `patience` iterations."""
        waited = iteration - int(np.max(self.improved_at))
        return iteration >= self.min_iterations and waited >= self.patience
