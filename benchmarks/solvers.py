"""The solvers' precision on Franke's function, their error bars, and L-BFGS beside SciPy's."""

import argparse
import statistics
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import scipy.optimize
from common import hardware, print_table
from sklearn.datasets import load_diabetes, load_digits
from sklearn.neural_network import MLPRegressor

import nn_xp as nn

BAYESIAN = nn.LevenbergMarquardt(bayesian=True)
Curve = list[tuple[float, float]]  # Seconds, and the test RMSE by then.


def franke(rows: int, seed: int) -> tuple[Any, Any]:
    points = np.random.default_rng(seed).uniform(size=(rows, 2))
    x, y = 9 * points.T
    heights = (
        0.75 * np.exp(-((x - 2) ** 2 + (y - 2) ** 2) / 4)
        + 0.75 * np.exp(-((x + 1) ** 2) / 49 - (y + 1) / 10)
        + 0.5 * np.exp(-((x - 7) ** 2 + (y - 3) ** 2) / 4)
        - 0.2 * np.exp(-((x - 4) ** 2) - (y - 7) ** 2)
    )
    return (points - 0.5) * 12**0.5, heights


def rmse(predicted: Any, y: Any) -> float:
    return float(np.sqrt(np.mean((predicted.ravel() - y) ** 2)))


def our_curve(method: Any, iterations: int, seed: int) -> Curve:
    net, (x, y), (test_x, test_y) = nn.MLP((2, 16, 16, 1), "tanh"), franke(2000, 0), franke(5000, 1)
    objective, seen = nn.Objective(net, x, (y - y.mean()) / y.std()), []
    start = time.perf_counter()

    def note(result: nn.Result) -> None:
        seen.append((time.perf_counter() - start, result.params))

    if isinstance(method, nn.Adam):
        nn.train(
            objective, net.init(seed), method, epochs=iterations, batch_size=200, callback=note
        )
    else:
        nn.minimize(objective, net.init(seed), method, max_steps=iterations, callback=note)
    shown = [seen[i] for i in np.unique(np.geomspace(1, len(seen), 60).round().astype(int)) - 1]
    return [(at, rmse(net(p, test_x) * y.std() + y.mean(), test_y)) for at, p in shown]


def sklearn_curve(solver: str, budgets: list[int], seed: int) -> Curve:
    """With its penalty and its tolerance off, so that it goes as far as it can."""
    (x, y), (test_x, test_y), curve = franke(2000, 0), franke(5000, 1), []
    for budget in budgets:
        options = {"alpha": 0, "tol": 0, "n_iter_no_change": budget, "max_fun": 10**6}
        model = MLPRegressor(
            hidden_layer_sizes=(16, 16),
            activation="tanh",
            solver=solver,
            max_iter=budget,
            random_state=seed,
            **options,
        )
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            model.fit(x, (y - y.mean()) / y.std())
        curve.append(
            (time.perf_counter() - start, rmse(model.predict(test_x) * y.std() + y.mean(), test_y))
        )
    return curve


def precision(picture: Path | None) -> None:
    runs = {
        "LevenbergMarquardt, 1,000 steps": lambda s: our_curve(nn.LevenbergMarquardt(), 1000, s),
        "LBFGS, 10,000 steps": lambda s: our_curve(nn.LBFGS(), 10_000, s),
        "ConjugateGradient, 5,000 steps": lambda s: our_curve(nn.ConjugateGradient(), 5000, s),
        "Rprop, 10,000 steps": lambda s: our_curve(nn.Rprop(), 10_000, s),
        "Adam, 3,000 epochs": lambda s: our_curve(nn.Adam(nn.CosineDecay(0.01, 3000)), 3000, s),
        "scikit-learn lbfgs": lambda s: sklearn_curve("lbfgs", [10, 100, 1000, 10_000], s),
        "scikit-learn adam": lambda s: sklearn_curve("adam", [10, 100, 500, 2000], s),
    }
    curves = {name: [run(seed) for seed in range(3)] for name, run in runs.items()}
    rows = [
        [
            name,
            *(f"{curve[-1][1]:.1e}" for curve in each),
            statistics.median(c[-1][0] for c in each),
        ]
        for name, each in curves.items()
    ]
    print_table("Franke's function: test RMSE", ["", "seed 0", "seed 1", "seed 2", "seconds"], rows)
    if picture:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 4), layout="constrained")
        ax = figure.subplots()
        for name, each in curves.items():
            style = "o--" if "scikit" in name else "-"
            ax.loglog(*zip(*each[0], strict=True), style, label=name.split(",")[0])
        ax.set(xlabel="seconds", ylabel="test RMSE", title="Franke's function, 2-16-16-1 tanh")
        ax.set_xlim(left=0.01)
        ax.legend(frameon=False)
        figure.savefig(picture, dpi=100)


def table_error(path: Path, hidden: int) -> list[object]:
    data, errors = np.loadtxt(path), []
    for seed in range(10):
        test, train = np.split(
            np.random.default_rng(seed).permutation(data), [round(len(data) / 10)]
        )
        mean, spread = train.mean(axis=0), train.std(axis=0)
        train, inputs = (train - mean) / spread, ((test - mean) / spread)[:, :-1]
        net = nn.MLP((data.shape[1] - 1, hidden, 1), "tanh")
        result = nn.minimize(
            nn.Objective(net, train[:, :-1], train[:, -1]), net.init(seed), BAYESIAN
        )
        errors.append(rmse(net(result.params, inputs) * spread[-1] + mean[-1], test[:, -1]))
    return [path.stem, hidden, statistics.mean(errors), statistics.stdev(errors) / 10**0.5]


def coverage(seed: int) -> list[object]:
    rng, net = np.random.default_rng(seed), nn.MLP((2, 16, 1), "tanh")
    x, y = franke(5400, seed)
    y = y + 0.05 * rng.normal(size=y.shape)
    result = nn.minimize(nn.Objective(net, x[:400], y[:400]), net.init(seed), BAYESIAN)
    assert result.posterior
    miss, std = np.abs(net(result.params, x[400:])[:, 0] - y[400:]), result.posterior.std(x[400:])
    far = 6 * x / np.linalg.norm(x, axis=1, keepdims=True)
    widening = np.median(result.posterior.std(far)) / np.median(std)
    return [seed, 100 * np.mean(miss < 1.96 * std[:, 0]), float(result.posterior.noise), widening]


def evaluations_over_scipys(objective: nn.Objective, seed: int) -> float:
    """Both run 300 steps. The goal is the higher of the two losses that they end at."""
    ours: list[float] = []
    theirs: list[float] = []

    def noted(losses: list[float], params: Any) -> tuple[Any, Any]:
        value, gradient = objective.value_and_gradient(params)
        losses.append(float(value))
        return value, gradient

    start = objective.net.init(seed)
    counted = objective.replace(gradient_function=lambda _, params: noted(ours, params)[1])
    nn.minimize(counted, start, nn.LBFGS(), max_steps=300, tol=0)
    options = {"maxiter": 300, "ftol": 0, "gtol": 0}
    scipy.optimize.minimize(
        lambda p: noted(theirs, p), start, jac=True, method="L-BFGS-B", options=options
    )
    goal = max(min(ours), min(theirs)) * (1 + 1e-9)
    needed = [1 + int(np.argmax(np.array(losses) <= goal)) for losses in (ours, theirs)]
    return needed[0] / needed[1]


def beside_scipy() -> None:
    (pixels, digits), (x, y) = load_digits(return_X_y=True), load_diabetes(return_X_y=True)
    problems = {
        "Franke, tanh": nn.Objective(nn.MLP((2, 16, 16, 1), "tanh"), *franke(500, 0)),
        "digits, linear": nn.Objective(
            nn.MLP((64, 10), output="softmax"), pixels / 16, digits, l2=1
        ),
        "digits, relu": nn.Objective(
            nn.MLP((64, 32, 10), output="softmax"), pixels / 16, digits, l2=1
        ),
        "diabetes, gelu": nn.Objective(nn.MLP((10, 16, 1), "gelu"), x / x.std(), y / y.std(), l2=1),
    }
    ratios = {
        name: [evaluations_over_scipys(o, s) for s in range(5)] for name, o in problems.items()
    }
    ratios["all"] = [ratio for each in ratios.values() for ratio in each]
    rows = [[name, statistics.median(each), max(each)] for name, each in ratios.items()]
    print_table("LBFGS's evaluations over SciPy's, five seeds", ["", "median", "worst"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--yacht", type=Path, help="whitespace-separated, with the target last")
    parser.add_argument("--energy", type=Path, help="likewise")
    parser.add_argument("--picture", type=Path, help="where to save the plot of error against time")
    options = parser.parse_args()
    print(hardware())
    precision(options.picture)
    tables = [
        table_error(path, n) for path, n in ((options.yacht, 10), (options.energy, 20)) if path
    ]
    print_table(
        "Bayesian fits, ten splits", ["", "hidden units", "test RMSE", "standard error"], tables
    )
    header = ["seed", "% covered", "noise found (true: 0.05)", "width far away, over inside"]
    print_table("95% intervals", header, map(coverage, range(5)))
    beside_scipy()


if __name__ == "__main__":
    main()
