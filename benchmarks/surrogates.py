"""`solver="bayesian"` beside scikit-learn's Gaussian process, on test functions for emulators."""

import argparse
import statistics
import time
import warnings
from collections.abc import Iterable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import surrogate_functions as functions
from common import alternate, hardware, print_table, seconds
from scipy.stats import norm, qmc
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nn_xp as nn
from nn_xp.sklearn import MLPRegressor

HEADER = ["error over the GP's", "worst", "% covered", "worst", "GP's % covered", "worst"]
HEADER += ["seconds", "over the GP's"]
CALLS = {
    "predict": ("predict", {}),
    "return_std": ("predict", {"return_std": True}),
    "return_cov": ("predict", {"return_cov": True}),
    "sample_y": ("sample_y", {"n_samples": 10}),
}


def ours(**settings: Any) -> MLPRegressor:
    return MLPRegressor(solver="bayesian", random_state=0, **settings)


def gaussian_process(inputs: int, kernel: Any = kernels.RBF) -> Any:
    """With a length scale for each input, and bounds wide enough for exact data."""
    signal = kernels.ConstantKernel(1, (1e-2, 1e5)) * kernel([3.0] * inputs, (0.1, 1e4))
    both = signal + kernels.WhiteKernel(0.01, (1e-10, 1))
    options = {"normalize_y": True, "n_restarts_optimizer": 1, "random_state": 0}
    return make_pipeline(StandardScaler(), GaussianProcessRegressor(both, **options))


def contest(
    function: functions.Function, inputs: int, rows: int, noise: float, seed: int = 0
) -> Any:
    """The error, coverage and seconds of ours and of the peer, as `(3, 2)`."""
    rng = np.random.default_rng([inputs, rows, seed])
    x, fresh = qmc.LatinHypercube(inputs, rng=rng).random(rows), rng.random((2000, inputs))
    truth, scores = function(fresh), []
    y, observed = (rng.normal(each, noise * truth.std()) for each in (function(x), truth))
    for model in ours(), gaussian_process(inputs):
        start = time.process_time()
        mean, std = model.fit(x, y).predict(fresh, return_std=True)
        covered = 100 * np.mean(np.abs(mean - observed) <= 1.96 * std)
        scores.append([np.mean((mean - truth) ** 2) ** 0.5, covered, time.process_time() - start])
    return np.transpose(scores)


def summary(contests: Iterable[Any]) -> list[float]:
    errors, covered, times = np.stack(list(contests), axis=1)
    ratios = errors[:, 0] / errors[:, 1]
    coverage = [f(each) for each in covered.T for f in (np.mean, np.min)]
    return [
        statistics.geometric_mean(ratios),
        ratios.max(),
        *coverage,
        times[:, 0].mean(),
        np.divide(*times.sum(axis=0)),
    ]


def small(groups: list[str]) -> None:
    def row(group: str, noise: float) -> list[object]:
        cases = product(functions.GROUPS[group].items(), (100, 300))
        found = [contest(*f, rows, noise) for f, rows in cases]
        by_rows = (summary(found[i::2])[-1] for i in range(2))
        return [group, f"{noise:.0%}", *summary(found), *by_rows]

    kinds = [*product(groups, (0, 0.05)), *[("engineering", 0.5)] * ("engineering" in groups)]
    print_table(
        "100 and 300 rows",
        ["", "noise", *HEADER, "at 100", "at 300"],
        [row(*kind) for kind in kinds],
    )


def few(groups: list[str]) -> None:
    def row(name: str, rows: int) -> list[object]:
        own = [each for each in groups if (each == "unseen") == (name == "unseen")]
        chosen = [pair for each in own for pair in functions.GROUPS[each].items()]
        cases = product(chosen, (0, 0.05), range(3))
        return [name, rows, *summary(contest(*f, rows, noise, seed) for f, noise, seed in cases)]

    names = dict.fromkeys("unseen" if each == "unseen" else "tuned on" for each in groups)
    rows = [row(*each) for each in product(names, (10, 20, 35, 60))]
    print_table("Few rows, exact and at 5% noise", ["", "rows", *HEADER], rows)


def refits() -> None:
    def row(rows: int, **settings: Any) -> list[object]:
        x = np.random.default_rng(0).random((rows + 5, 8))
        cold, warm = (ours(warm_start=each, **settings) for each in (False, True))
        y, times = functions.borehole(x), np.zeros((6, 2))
        for added, (i, model) in product(range(6), enumerate([cold, warm])):
            times[added, i] = seconds(partial(model.fit, x[: rows + added], y[: rows + added]))
        first, second = np.median(times[1:], axis=0)
        return [rows, settings or "", first, first / second]

    rows = [*map(row, (20, 60, 300)), row(100, hidden_layer_sizes=(10, 10))]
    print_table("One more row", ["rows", "", "a cold fit's seconds", "over a warm one's"], rows)


def predictions() -> None:
    """The peer is given inputs that are already scaled."""

    def row(function: functions.Function, inputs: int, rows: int, queries: int) -> list[object]:
        rng = np.random.default_rng(0)
        x, fresh = rng.random((rows, inputs)), rng.random((queries, inputs))
        y = np.random.default_rng(1).normal(function(x), 0.05 * function(x).std())
        own, (scaler, peer) = ours().fit(x, y), gaussian_process(inputs).fit(x, y)
        sides, ratios = [(own, fresh), (peer, scaler.transform(fresh))], []
        for method, options in list(CALLS.values())[: 2 if queries > 1000 else None]:
            calls = (partial(getattr(model, method), new, **options) for model, new in sides)
            ratios.append(np.divide(*alternate(*calls, rounds=11)[::-1]))
        return [f"{rows} x {inputs}", len(own.result_.params), f"{queries:,}", *ratios, "", ""][:7]

    fits = (functions.franke, 2, 20), (functions.piston, 7, 40), (functions.borehole, 8, 90)
    rows = [row(*fit, queries) for fit, queries in product(fits, (10, 1000, 100_000))]
    print_table("The GP's time over ours", ["fit", "optima", "queries", *CALLS], rows)


def optimised(model: Any, function: functions.Function, inputs: int, seed: int) -> float:
    """The least value after 10 random runs and 40 by expected improvement, as in the docs."""
    rng = np.random.default_rng(seed)
    x = qmc.LatinHypercube(inputs, rng=rng).random(10)
    y = function(x)
    for _ in range(40):
        near = rng.normal(x[y.argmin()], 10 ** rng.uniform(-3, -1, (500, 1))).clip(0, 1)
        candidates = np.vstack([rng.random((1500, inputs)), near])
        mean, std = model.fit(x, y).predict(candidates, return_std=True)
        z = (y.min() - mean) / std
        x = np.vstack([x, candidates[np.argmax(std * (z * norm.cdf(z) + norm.pdf(z)))]])
        y = function(x)
    return float(y.min())


def optimisation() -> None:
    rows = []
    for function, (inputs, least) in functions.MINIMA.items():
        makers = {
            "nn_xp": partial(ours, noise=0, warm_start=True),
            "GP": partial(gaussian_process, inputs),
            "GP, Matérn 5/2": partial(gaussian_process, inputs, partial(kernels.Matern, nu=2.5)),
        }
        for name, make in makers.items():
            start = time.process_time()
            regrets = [optimised(make(), function, inputs, seed) - least for seed in range(10)]
            took = (time.process_time() - start) / 10
            rows.append([function.__name__, name, np.median(regrets), max(regrets), took])
    print_table("Bayesian optimisation", ["", "", "median regret", "worst", "seconds"], rows)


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
    warnings.simplefilter("ignore")  # The peer's, of its bounds.
    forces()
    few(options.groups)
    small(options.groups)
    refits()
    predictions()
    optimisation()
    for noise in options.large:
        large(noise)


if __name__ == "__main__":
    main()
