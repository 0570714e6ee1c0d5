"""The search among the evidence's local optima, for the hyperparameters and for outliers."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...backend import HOST, Array
from ...checks import unexpected
from ..deadline import Deadline
from .evidence import NO_WARP, WARP, Process, Solved

# Offsets to the prior's log-scales and log-noise. Long scales and much noise can take a wiggly
# signal for noise, and short ones with little can take noise for a signal.
_STRAIGHT, _SMOOTH, _WIGGLY = (-1.0, -4.0), (0.5, 4.0), [(2.3, -4.0), (1.5, 0.0)]
_MANY_ROWS = 90  # Beyond which there are fewer optima, and fewer starts do.
_FAR_BEHIND = 5.0  # In log-evidence, for an optimum to have no say.
_APART = 1.0  # In some hyperparameter, for two optima to be different ones.
# Heavy tails must gain this much log-evidence, or the top of a narrow peak would be an outlier.
# They must gain it again for each of their rows that lies beside another, as a peak's do.
_LEAST_GAIN_OF_TAILS = 10.0
# The evidence is a density, so equal targets raise it without bound: by a warp whose pole is at
# them, or by tails for all other rows. So a strong warp may not multiply the leave-one-out error by
# more than this, and so many rows in the tails side by side are a feature of the function.
_STRONG_WARP, _MOST_HARM, _FEATURE = 1.0, 1.5, 3.5
# An outlier has this factor on its noise variance, which is at about ten deviations, and is off by
# this share of the targets' deviation.
_OUTLYING, _LEAST_MISS = 16.0, 0.25
_ALIKE = 0.2  # Two targets differ by less than this share of a row's leave-one-out error.
_ENDS = np.array([[0, 1], [-1, -2]])  # The least target and the next, and likewise the greatest.
_LEAST_KEPT, _SCREENED_ROWS = 0.75, 200
_SURPRISE = 10.0  # A mean square error, in deviations, at which earlier hyperparameters are stale.


class Rows(NamedTuple):
    """Those that have a weight, on the host."""

    places: Array
    x: Array
    y: Array
    weights: Array
    lack_cells: Array  # Such a row may be far off with a right target.
    noises: Array  # Each output's deviation, if it is known.

    def take(self, some: Array) -> "Rows":
        return Rows(
            self.places[some],
            self.x[some],
            self.y[some],
            self.weights[some],
            self.lack_cells[some],
            self.noises,
        )

    def processes(self) -> list[Process]:
        noises = [None] * self.y.shape[1] if self.noises is None else self.noises
        return [Process(self.x, y, self.weights, n) for y, n in zip(self.y.T, noises, strict=True)]


class Found(NamedTuple):
    rows: Rows  # Without outliers.
    processes: list[Process]  # One for each output.
    optima: list[list[Solved]]  # Each process's, the best first.


def searched(rows: Rows, steps: int, deadline: Deadline, only_screens: bool = False) -> Found:
    """Outliers distort the scaling and hide smaller ones, so it starts again without them."""
    least = _LEAST_KEPT * len(rows.x)
    while True:
        processes = rows.processes()
        optima = [_optima(each, steps, deadline, only_screens) for each in processes]
        lone = [_lone_outliers(each, own[0]) for each, own in zip(processes, optima, strict=True)]
        are_kept = rows.lack_cells | ~np.any(lone, axis=0)
        if are_kept.all() or are_kept.sum() < least:
            return Found(rows, processes, optima)
        rows = rows.take(are_kept)


def _optima(process: Process, steps: int, deadline: Deadline, only_screens: bool) -> list[Solved]:
    def ascents(warps: bool, *starts: Array) -> Iterable[Solved]:
        return (process.ascended(each, steps, warps) for each in starts if deadline.left > 0)

    smooth, ones = process.start(*_SMOOTH), np.ones(process.rows)
    robust = process.ascended(smooth, steps, False, None if process.noise == 0 else ones)
    if only_screens and not _outliers(robust).any():
        return [robust]
    has_tails = np.any(robust.point.factors > 1)
    plain = [process.ascended(smooth, steps, False) if has_tails else robust]
    count = 1 if process.rows > _MANY_ROWS else 2
    plain = _ranked([*plain, *ascents(False, *(process.start(*each) for each in _WIGGLY[:count]))])
    # A warp that is free from the start may run to its limit, or find a better optimum.
    starts = plain[0].point.theta, smooth, process.start(*_STRAIGHT)
    found = _ranked([*plain, *ascents(True, *starts[: 1 + count])])
    found = _harmless(process, found, plain[0]) or plain
    if _outliers(robust).any():
        warped = process.ascended(robust.point.theta, steps, True, robust.point.factors)
        robust = _harmless(process, [warped, robust], robust)[0]
    if _are_tails(process, robust, found[0]):
        process.anchor(robust)
        warped = process.ascended(robust.point.theta, steps, True, robust.point.factors)
        return _harmless(process, [warped], robust) or [robust]
    return _harmless(process, _polished(process, found, steps), plain[0]) or _near(plain)


def _are_tails(process: Process, robust: Solved, normal: Solved) -> bool:
    """Whether the noise has heavy tails, and the rows in them are no part of the function."""
    count, clustered = np.sum(robust.point.factors > 1), process.clustered(robust.point)
    if count > (1 - _LEAST_KEPT) * process.rows or clustered > max(_FEATURE, count / 4):
        return False
    (outliers,) = np.nonzero(_outliers(robust))
    if len(outliers) and _end_a_slope(process, robust, outliers).all():
        return False
    return robust.point.loss < normal.point.loss - _LEAST_GAIN_OF_TAILS * (1 + clustered)


def _end_a_slope(process: Process, at: Solved, rows: Array) -> Array:
    """Whether the targets grow ever steeper towards each, at the inputs' edge, as a root does."""
    order, nearest = process.y.argsort(), process.neighbours(at.point, rows)
    is_last = [(rows == end) & (nearest == before).any(axis=1) for end, before in order[_ENDS]]
    return np.any(is_last, axis=0) & process.is_on_edge[rows]


def _is_warped(at: Solved) -> bool:
    return bool(abs(at.point.theta[WARP]) > _STRONG_WARP)


def _harmless(process: Process, found: list[Solved], plain: Solved) -> list[Solved]:
    """Those that predict the targets about as well as one with no warp does."""
    most = _MOST_HARM * process.left_out_error(plain)
    return [at for at in found if not _is_warped(at) or process.left_out_error(at) <= most]


def _near(found: list[Solved]) -> list[Solved]:
    return [each for each in found if each.point.loss < found[0].point.loss + _FAR_BEHIND]


def _polished(process: Process, found: list[Solved], steps: int) -> list[Solved]:
    """Those optima that may count, with the warp linearised at the best."""
    process.anchor(found[0])
    return _ranked(process.ascended(each.point.theta, steps, True) for each in _near(found))


def _ranked(found: Iterable[Solved]) -> list[Solved]:
    """The best first, and each optimum once."""
    ranked: list[Solved] = []
    for new in sorted(found, key=lambda each: each.point.loss):
        if all(np.abs(new.point.theta - old.point.theta).max() > _APART for old in ranked):
            ranked.append(new)
    return ranked


def _outliers(at: Solved, factors: Array = None) -> Array:
    """At a kink of an exact function, a row can be far off and yet right to a few digits."""
    misses = np.abs(at.left_out / at.slopes)
    factors = at.point.factors if factors is None else factors
    return (factors >= _OUTLYING) & (misses > _LEAST_MISS)


def _lone_outliers(process: Process, at: Solved) -> Array:
    """Beside a jump a right target is far off too, but an ordinary neighbour has much the same."""
    found = _outliers(at)
    (rows,) = np.nonzero(found)
    nearest, misses = process.neighbours(at.point, rows), np.abs(at.left_out / at.slopes)
    are_alike = np.abs(process.y[nearest] - process.y[rows, None]) < _ALIKE * misses[rows, None]
    found[rows] = ~np.any(are_alike & ~found[nearest], axis=1)
    return found


def resumed(rows: Rows, thetas: Array, steps: int) -> Found | None:
    """From each member's earlier hyperparameters for each output, if those suit the rows."""
    processes, optima = rows.processes(), []
    if thetas.shape[1:] != (len(processes), 2 * processes[0].inputs + 3):
        return None
    for process, own in zip(processes, thetas.swapaxes(0, 1), strict=True):
        starts = _ranked(map(process.solved, own))
        if not starts[0].z @ starts[0].alpha < _SURPRISE * process.rows:
            return None
        if process.noise != 0 and _outliers(starts[0], process.best_factors(starts[0])).any():
            return None
        found = _polished(process, starts, steps)
        if any(map(_is_warped, found)):
            plain = process.ascended(np.r_[starts[0].point.theta[:WARP], NO_WARP], steps, False)
            found = _harmless(process, found, plain) or [plain]
        optima.append(found)
    return Found(rows, processes, optima)


def inliers(rows: Rows, steps: int, deadline: Deadline, units: Array = None) -> Array:
    """The places of the rows that are no outliers, by a process in each leaf of a k-d tree.

    In a random sample of the rows, a narrow peak would look like a lone outlier.
    """
    if deadline.left < 0 or (rows.noises is not None and not rows.noises.any()):
        return rows.places
    if len(rows.x) <= _SCREENED_ROWS:
        return searched(rows, steps, deadline, only_screens=True).rows.places
    spreads = rows.x.std(axis=0)
    units = spreads + HOST.tiny if units is None else units
    halves = np.array_split(rows.x[:, (spreads / units).argmax()].argsort(), 2)
    return np.concat([inliers(rows.take(each), steps, deadline, units) for each in halves])


def require_consistent(rows: Rows) -> None:
    """Exact targets cannot differ at equal inputs, nor by much at inputs equal to six digits."""
    if rows.noises is None or rows.noises.all():
        return
    y = rows.y[:, rows.noises == 0]
    for x, most in (rows.x, 1e-6), (rows.x.round(6), 1e-2):
        _, firsts, kinds = np.unique(x, return_index=True, return_inverse=True, axis=0)
        if len(bad := np.flatnonzero(np.any(np.abs(y - y[firsts[kinds]]) > most, axis=1))):
            first, second = rows.places[[firsts[kinds[bad[0]]], bad[0]]]
            found = f"0, though rows {first} and {second} have equal inputs and different targets"
            raise unexpected("noise", "None or a deviation above 0", found)
