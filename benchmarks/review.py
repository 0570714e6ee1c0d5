"""The time and the accuracy of `explain`, and how far `report_` agrees with fresh rows.

    python benchmarks/review.py [--tables FOLDER]

FOLDER has TabArena's tables, as for `arena.py`. Half of each table is fitted, and half is fresh.
"""

import argparse
import json
import math
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import shap
from common import alternate, hardware, print_table
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error

from nn_xp.sklearn import MLPClassifier, MLPRegressor
from nn_xp.tabular.encoders.categorical import are_known

EXPLAINED = 100


def generated(columns: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(1)
    x = rng.normal(size=(6000, columns)) + 0.5 * rng.normal(size=(6000, 1))
    a, b, c, d, e, f, *_ = x.T
    y = x[:, :20] @ rng.normal(0, 0.5, min(columns, 20)) + a * b + np.sin(2 * c) + d * e * (f > 0)
    return x, rng.normal(y, 0.5)


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def same_top_four(*both: np.ndarray) -> float:
    sizes = (abs(each).reshape(*each.shape[:2], -1).sum(axis=2) for each in both)
    first, second = (np.sort(np.argsort(-each)[:, :4]) for each in sizes)
    return float((first == second).all(axis=1).mean())


def speed() -> Iterator[list]:
    for columns in 10, 50, 200:
        x, y = generated(columns)
        model, rows = MLPRegressor(random_state=0).fit(x, y), x[:20]
        sampler = shap.PermutationExplainer(model.predict, x[:100])
        trees = HistGradientBoostingRegressor(max_iter=1000, learning_rate=0.03).fit(x, y)
        of_trees = shap.TreeExplainer(trees, x[:100])
        works = [partial(model.explain, rows), partial(model.explain, rows[:1])]
        works.append(partial(sampler, rows[:2], silent=True))
        works.append(partial(of_trees, rows, check_additivity=False))
        times = np.array(alternate(*works)) * 1000 / [20, 1, 2, 20]
        yield [columns, *times.tolist()]


def exactness() -> list[float]:
    x, y = generated(10)
    model, rows = MLPRegressor(random_state=0).fit(x, y), x[-20:]
    masker = shap.maskers.Independent(x[:1000], max_samples=1000)
    exact = shap.ExactExplainer(model.predict, masker)(rows, silent=True).values
    return [distance(model.explain(rows, each).values, exact) for each in (x[:1000], None)]


def of_table(x: pd.DataFrame, y: pd.Series, classify: bool) -> list[float]:
    half, kind = len(x) // 2, MLPClassifier if classify else MLPRegressor
    model, other = (kind(random_state=seed).fit(x[:half], y[:half]) for seed in (0, 1))
    rows, seen = x[-EXPLAINED:], y[half:].isin(y[:half]) | (not classify)
    report, is_known = model.report_, False
    if report.known_group_scores:  # The commoner kind of row is compared.
        known = are_known(model.predictor_.table(x[half:]))
        seen &= known == (is_known := known.mean() > 0.5)
    x_new, y_new = x[half:][seen], y[half:][seen]
    if classify:
        fresh = log_loss(y_new, model.predict_proba(x_new), labels=model.classes_)
    else:
        fresh = root_mean_squared_error(y_new, model.predict(x_new))
    score, *_ = report.known_group_scores if is_known else report.scores
    # The fresh rows' score is as uncertain as the report's.
    errors = (score["model"] - fresh) / (math.sqrt(2) * score["standard error"])
    values = model.explain(rows).values
    again, refitted = model.explain(rows, random_state=1).values, other.explain(rows).values
    return [
        score["model"] / fresh,
        errors,
        same_top_four(values, again),
        same_top_four(values, refitted),
    ]


def tables(folder: Path) -> Iterator[list]:
    for name, about in json.loads((folder / "index.json").read_text()).items():
        x = pd.read_csv(folder / f"{name}.csv.gz").sample(frac=1, random_state=0)
        y = x.pop(about["target"])
        yield [name, x.shape[1], *of_table(x, y, about["classify"])]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    print(hardware())
    header = "Columns", "Ours", "Ours, one row alone", "shap's permutations", "TreeSHAP of boosting"
    print_table("Milliseconds for each row", header, speed())
    print_table(
        "Distance from exact values", ["Their background", "The made-up one"], [exactness()]
    )
    if given.tables:
        rows = list(tables(given.tables))
        ratios, errors, seeded, refitted = np.array([row[2:] for row in rows]).T
        means = [np.median(ratios), np.mean(errors**2) ** 0.5, seeded.mean(), refitted.mean()]
        header = "Table", "Columns", "Reported over fresh", "In standard errors"
        header += "Top four: another seed", "Another fit"
        print_table(
            "Report and reasons",
            header,
            [*rows, ["Median, root mean square, means", "", *map(float, means)]],
        )
