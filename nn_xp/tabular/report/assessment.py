"""What the held-out rows showed of a fit. It keeps sums over them, and none of the rows."""

from dataclasses import dataclass

from ...backend import Array
from ...tags import stored

COVERED = 0.5, 0.8, 0.9, 0.95


@stored("Assessment")
@dataclass(frozen=True, eq=False)
class Assessment:
    rows: int
    names: list[str]  # Of the scores.
    # (names, 4): the model's, its standard error, a linear model's or NaN, and a constant's.
    scores: Array
    calibration: Array  # (bins, 3): the rows, their mean prediction, and their targets' mean.
    coverage: Array | None  # For each of `COVERED`: the share of the targets, and the mean width.
    quantile: float | None  # The level that the loss aims at. It then takes the place of the mean.
    has_class_weights: bool
