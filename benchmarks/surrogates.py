"""`solver="bayesian"` beside scikit-learn's Gaussian process, on test functions for emulators."""

import argparse
import statistics
import time
import warnings
from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np
import surrogate_functions as functions
from common import hardware, print_table
from scipy.stats import qmc
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nn_xp as nn
from nn_xp.sklearn import MLPRegressor

HEADER = ["error over the GP's", "worst", "% covered", "worst", "GP's % covered", "worst"]
HEADER += ["seconds", "GP's seconds"]


def gaussian_process(inputs: int) -> Any:
    """With a length scale for each input, and bounds wide enough for exact data."""
    signal = kernels.ConstantKernel(1, (1e-2, 1e5)) * kernels.RBF([3.0] * inputs, (0.1, 1e4))
    kernel = signal + kernels.WhiteKernel(0.01, (1e-10, 1))
    options = {"normalize_y": True, "n_restarts_optimizer": 1, "random_state": 0}
    return make_pipeline(StandardScaler(), GaussianProcessRegressor(kernel, **options))


def contest(function: functions.Function, inputs: int, rows: int, noise: float) -> Any:
    """The error, coverage and seconds of ours and of the peer, as `(3, 2)`."""
    rng = np.random.default_rng([inputs, rows])
    x, fresh = qmc.LatinHypercube(inputs, rng=rng).random(rows), rng.random((2000, inputs))
    truth, scores = function(fresh), []
    y, observed = (rng.normal(each, noise * truth.std()) for each in (function(x), truth))
    for model in MLPRegressor(solver="bayesian", random_state=0), gaussian_process(inputs):
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            mean, std = model.fit(x, y).predict(fresh, return_std=True)
        covered = 100 * np.mean(np.abs(mean - observed) <= 1.96 * std)
        scores.append([np.mean((mean - truth) ** 2) ** 0.5, covered, time.perf_counter() - start])
    return np.transpose(scores)


def summary(contests: Iterable[Any]) -> list[float]:
    errors, covered, seconds = np.stack(list(contests), axis=1)
    ratios = errors[:, 0] / errors[:, 1]
    coverage = [f(each) for each in covered.T for f in (np.mean, np.min)]
    return [statistics.geometric_mean(ratios), ratios.max(), *coverage, *seconds.mean(axis=0)]


def small(groups: list[str]) -> None:
    def row(group: str, noise: float) -> list[object]:
        cases = product(functions.GROUPS[group].items(), (100, 300))
        return [group, f"{noise:.0%}", *summary(contest(*f, rows, noise) for f, rows in cases)]

    kinds = [*product(groups, (0, 0.05)), *[("engineering", 0.5)] * ("engineering" in groups)]
    print_table("100 and 300 rows", ["", "noise", *HEADER], [row(*kind) for kind in kinds])


def few() -> None:
    def row(rows: int) -> list[object]:
        cases = product(functions.GROUPS["engineering"].items(), (0, 0.05))
        return [rows, *summary(contest(*f, rows, noise) for f, noise in cases)]

    print_table(
        "Few rows, exact and at 5% noise", ["rows", *HEADER], list(map(row, (6, 12, 25, 50)))
    )


def large(noise: float) -> None:
    inputs = functions.GROUPS["engineering"]
    chosen = functions.borehole, functions.piston, functions.franke
    rows = [[f.__name__, *summary([contest(f, inputs[f], 2000, noise)])] for f in chosen]
    print_table(f"2,000 rows, {noise:.0%} noise", ["", *HEADER], rows)


def forces() -> None:
    def potential(x: Any) -> tuple[Any, Any]:
        """Müller and Brown's (1979), with its gradient."""
        offsets = x[:, None] - [[1, 0], [0, 0.5], [-0.5, 1.5], [-1, 1]]
        forms = np.array([[-2, 0, -20], [-2, 0, -20], [-13, 11, -13], [1.4, 0.6, 1.4]])
        pulls = np.einsum("nki,kij->nkj", offsets, forms[:, [[0, 1], [1, 2]]])
        terms = [-200, -100, -170, 15] * np.exp(np.sum(pulls * offsets, axis=2) / 2)
        return terms.sum(axis=1), np.sum(terms[..., None] * pulls, axis=1)

    net, errors = nn.MLP((2, 12, 12, 1), ["sin", "silu"]), []
    for seed in range(5):
        points = qmc.LatinHypercube(2, rng=seed).random(1030) * [2, 1.8] + [-1.3, -0.1]
        (y, slopes), (truth, _) = potential(points[:30]), potential(points[30:])
        for dy_dx in None, slopes:
            objective = nn.Objective(net, points[:30], y, dy_dx=dy_dx)
            fit = nn.minimize(objective, net.init(seed), nn.LevenbergMarquardt(bayesian=True))
            errors.append(np.mean((net(fit.params, points[30:])[:, 0] - truth) ** 2) ** 0.5)
    medians = np.median(np.reshape(errors, (-1, 2)), axis=0)
    print_table("30 points of a potential: median RMSE", ["energies", "with forces"], [medians])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="*", default=list(functions.GROUPS))
    parser.add_argument("--large", nargs="*", type=float, default=[], help="noises at 2,000 rows")
    options = parser.parse_args()
    print(hardware())
    forces()
    small(options.groups)
    if "engineering" in options.groups:
        few()
    for noise in options.large:
        large(noise)


if __name__ == "__main__":
    main()
