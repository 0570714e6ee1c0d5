"""What each part of the estimators' recipe pays: the error without it, over the error with it.

The error is the test RMSE, of the class probabilities for classification.
"""

import argparse
import statistics
import warnings
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from common import print_table
from tables import CLEAN, FOR_A_GPU, RAW, Case, assess, ours, splits

from nn_xp.tabular.recipes import RECIPES

FILES = {
    "bengaluru": Case("files/bengaluru.csv", "price"),
    "cars": Case("files/cars.csv", "selling_price"),
    "fares": Case("files/fares.csv", "Price"),
    "parkinsons": Case(
        "files/parkinsons.tsv", "total_UPDRS", options={"sep": "\t"}, drop=("motor_UPDRS",)
    ),
}
PARTS = [each.name for each in fields(RECIPES["adam"]) if each.default is True]


def series(seed: int) -> list[Any]:
    """Six years of 45 shops of very different sizes, each with its own growth; then a seventh."""
    rng, (shop, month) = np.random.default_rng(seed), np.divmod(np.arange(45 * 84), 84)
    logs = rng.normal(6, 1.5, 45)[shop] + rng.normal(0.3, 0.3, 45)[shop] * month / 72
    y = rng.lognormal(logs + 0.2 * np.sin(month * np.pi / 6), 0.1)
    days = pd.date_range("2010", periods=84, freq="MS")[month]
    x = pd.DataFrame({"shop": pd.Categorical(shop), "month": days})
    return [x[month < 72], x[month >= 72], y[month < 72], y[month >= 72]]


def error(every: list[Any], classify: bool, seed: int, **changes: bool) -> float:
    with mock.patch.dict(RECIPES, adam=replace(RECIPES["adam"], **changes)):
        return statistics.mean(assess(partial(ours, seed=seed), s, classify)[0] for s in every)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the files that tables.py names")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seed", type=int, default=1)
    options, ratios = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    cases = (CLEAN | RAW | FOR_A_GPU | FILES).items()
    tables = {name: (list(splits(options.folder, case)), case.classify) for name, case in cases}
    for name, table in (tables | {"series": (list(map(series, range(3))), False)}).items():
        run = partial(error, *table, options.seed)
        whole = run()
        ratios[name] = [run(**{part: False}) / whole for part in options.parts]
    rows = []
    for part, own in zip(options.parts, zip(*ratios.values(), strict=True), strict=True):
        least, most = (
            f"{v:.3f} ({n})" for v, n in (f(zip(own, ratios, strict=True)) for f in (min, max))
        )
        rows.append([part, f"{statistics.geometric_mean(own):.3f}", least, most])
    print_table(f"{len(ratios)} tables", ["without", "geometric mean", "least", "most"], rows)


if __name__ == "__main__":
    main()
