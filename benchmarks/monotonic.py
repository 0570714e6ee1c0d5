"""What monotonic constraints cost in accuracy, beside constrained boosting.

    python benchmarks/monotonic.py [--seeds N] [--tables FOLDER]

The constraints are true of the generated tables. FOLDER has TabArena's tables, as for `arena.py`,
whose constraints are only plausible ones. The error is the test RMSE, or the log loss.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd
from common import print_table
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error

from nn_xp.sklearn import MLPClassifier, MLPRegressor

TEST_ROWS = 10_000
# The columns that raise the prediction, and those that lower it.
PUBLIC = {
    "heloc": (
        "ExternalRiskEstimate AverageMInFile NumSatisfactoryTrades PercentTradesNeverDelq",
        "NumInqLast6M NetFractionRevolvingBurden NumBank/NatlTradesWHighUtilization",
    ),
    "credit_card_clients_default": ("PAY_3 PAY_4 PAY_5 PAY_6", "LIMIT_BAL PAY_AMT1 PAY_AMT2"),
    "diabetes": ("preg plas mass pedi", ""),
    "credit-g": ("", "duration installment_commitment"),
    "miami_housing": ("LND_SQFOOT TOT_LVG_AREA SPEC_FEAT_VAL structure_quality", "age"),
    "healthcare_insurance_expenses": ("age bmi children", ""),
    "Another-Dataset-on-used-Fiat-500": ("", "age_in_days km"),
}


def generated(seed: int) -> Iterator[tuple]:
    rng = np.random.default_rng(seed)

    def table(rows: int, columns: int) -> tuple:
        x = rng.normal(size=(rows + TEST_ROWS, columns))
        return pd.DataFrame(x, columns=[f"x{i}" for i in range(columns)]), *x.T

    def case(name: str, x: pd.DataFrame, mean, noise: float | None, signs: list[int]) -> tuple:
        y = rng.logistic(mean) > 0 if noise is None else rng.normal(mean, noise)
        return name, x, y, noise is None, dict(zip(x, signs, strict=False)), len(x) - TEST_ROWS

    x, a, b, c, d, e, *_ = table(3000, 8)
    mean = 2 * np.tanh(2 * a) - np.exp(b / 2) + np.maximum(c, 0) * (1 + d**2) / 2 + np.sin(2 * e)
    yield case("Curves and a product", x, mean, 0.5, [1, -1, 1])
    x, a, b, c, d, *_ = table(5000, 6)
    mean = 2 * ((a > 0.3) & (b < 0.5)) + np.floor(c) / 2 + d * (d > 0) * (a > -1)
    yield case("Steps", x, mean, 0.5, [1, -1, 1, 1])
    x, a, b, c, d, e = table(2000, 5)
    mean = np.minimum(a, b) + np.maximum(c, d) + np.sqrt(np.exp(e))
    yield case("Every column constrained", x, mean, 0.3, [1] * 5)
    x, a, b, c, d, e, f, *_ = table(8000, 10)
    mean = 2 * np.sin(b * c) + (d - 0.5) ** 2 + np.abs(e) * f + a / (1 + b**2)
    yield case("One among interactions", x, mean, 0.5, [1])
    x, a, b, c, d, *_ = table(10_000, 12)
    x["x0"], x["x1"], x["region"] = np.exp(a), np.exp(b), rng.integers(8, size=len(x))
    mean = -2.5 + np.logaddexp(0, 2 * (a - b)) / 2 + 0.8 * (c > 1) + d**2 / 3 + x["region"] % 3 / 2
    yield case("Credit risk", x.astype({"region": "category"}), mean, None, [1, -1, 1])
    x, a, b, c, *_ = table(400, 6)
    yield case("400 rows, two classes", x, a - np.maximum(b, 0) * 2 + c**2 / 2, None, [1, -1])


def public(folder: Path, seed: int) -> Iterator[tuple]:
    index = json.loads((folder / "index.json").read_text())
    for name, (rising, falling) in PUBLIC.items():
        x = pd.read_csv(folder / f"{name}.csv.gz").sample(frac=1, random_state=seed)
        y = x.pop(index[name]["target"]).to_numpy()
        x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
        signs = dict.fromkeys(rising.split(), 1) | dict.fromkeys(falling.split(), -1)
        yield name, x, y, index[name]["classify"], signs, 2 * len(x) // 3


def error(model, x: pd.DataFrame, y: np.ndarray, rows: int) -> float:
    model.fit(x[:rows], y[:rows])
    if hasattr(model, "predict_proba"):
        return log_loss(y[rows:], model.predict_proba(x[rows:]))
    return root_mean_squared_error(y[rows:], model.predict(x[rows:]))


def ratios(seed: int, x, y, classify: bool, signs: dict, rows: int) -> list[float]:
    ours = MLPClassifier if classify else MLPRegressor
    boosting = HistGradientBoostingClassifier if classify else HistGradientBoostingRegressor
    options = {"monotonic_cst": signs, "random_state": seed}
    peers = [ours(random_state=seed), boosting(**options)]
    peers.append(boosting(learning_rate=0.03, max_iter=3000, early_stopping=True, **options))
    free, *boosted = (error(model, x, y, rows) for model in peers)
    own = error(ours(**options), x, y, rows)
    return [own / free, own / min(boosted)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tables", type=Path)
    given, found = parser.parse_args(), dict[str, list]()
    for seed in range(given.seeds):
        for name, *case in *generated(seed), *(public(given.tables, seed) if given.tables else ()):
            found.setdefault(name, []).append(ratios(seed, *case))
    means = {name: [*map(geometric_mean, zip(*each, strict=True))] for name, each in found.items()}
    means["Geometric mean"] = [*map(geometric_mean, zip(*means.values(), strict=True))]
    header = "Table", "Over the free fit's", "Over the better of two boostings'"
    rows = ([name, *(f"{ratio:.3f}" for ratio in own)] for name, own in means.items())
    print_table("The constrained fit's error", header, rows)
