"""The estimators' defaults on public tables, beside scikit-learn's MLP and gradient boosting.

The error is the test RMSE, of the class probabilities for classification. If the folder has a
`peers.json`, RealMLP's errors on the same splits are taken from it.
"""

import argparse
import json
import runpy
import statistics
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import hardware, memory_mb, print_table, seconds
from sklearn import ensemble, neural_network
from sklearn.compose import (
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.impute import SimpleImputer
from sklearn.metrics import recall_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from nn_xp.sklearn import MLPClassifier, MLPRegressor

REGRESSION = {
    "california": ("california_housing.csv", "median_house_value", {}),
    "concrete": ("concrete.csv", "strength", {}),
    "wine": ("winequality-white.csv", "quality", {"sep": ";"}),
    "kin8nm": ("kin8nm.txt", 8, {"sep": r"\s+", "header": None}),
}
PASSENGER_COLUMNS = ["Survived", "Pclass", "Sex", "Age", "SibSp", "Parch", "Fare", "Embarked"]
CLASSIFICATION = {
    "titanic": ("titanic.csv", "Survived", {"usecols": PASSENGER_COLUMNS}),
    "letter": ("letter.csv", "letter", {}),
    "phoneme": ("phoneme.csv", 5, {"header": None}),
    "spambase": ("spambase.csv", "result", {}),
}


def ours(classify: bool) -> Any:
    return (MLPClassifier if classify else MLPRegressor)(random_state=0)


def prepared(numbers: Any, model: Any) -> Any:
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    return make_pipeline(columns, model)


def sklearn_mlp(classify: bool) -> Any:
    regressor = TransformedTargetRegressor(
        neural_network.MLPRegressor(random_state=0), transformer=StandardScaler()
    )
    model = neural_network.MLPClassifier(random_state=0) if classify else regressor
    return prepared(make_pipeline(SimpleImputer(), StandardScaler()), model)


def boosting(classify: bool) -> Any:
    kind = (
        ensemble.HistGradientBoostingClassifier
        if classify
        else ensemble.HistGradientBoostingRegressor
    )
    return prepared("passthrough", kind(random_state=0))


def splits(frame: pd.DataFrame, target: Any, classify: bool) -> Iterator[list[Any]]:
    """Three splits of a small table and one of a larger, of which 12,000 rows are used."""
    frame = frame.drop_duplicates()
    frame = frame.sample(12_000, random_state=0) if len(frame) > 12_000 else frame
    x, y = frame.drop(columns=target).rename(columns=str), frame[target]
    for seed in range(3 if len(x) < 2000 else 1):
        yield train_test_split(
            x, y, test_size=0.25, random_state=seed, stratify=y if classify else None
        )


def assess(make: Callable[[bool], Any], split: list[Any], classify: bool) -> tuple[float, ...]:
    """The error, the seconds to fit, and the percentage that our 95% intervals cover."""
    (x, test_x, y, test_y), model, covered = split, make(classify), np.nan
    took, truth = seconds(lambda: model.fit(x, y)), np.asarray(test_y)
    if classify:
        squares = ((model.predict_proba(test_x) - (truth[:, None] == model.classes_)) ** 2).sum(1)
    else:
        squares = (model.predict(test_x) - truth) ** 2
    if isinstance(model, MLPRegressor):
        covered = 100 * np.mean(squares < (1.96 * model.predict(test_x, return_std=True)[1]) ** 2)
    return squares.mean() ** 0.5, took, covered


def compare(folder: Path) -> None:
    peers = folder / "peers.json"
    recorded, rows = json.loads(peers.read_text()) if peers.exists() else {}, []
    for name, (file, target, options) in (REGRESSION | CLASSIFICATION).items():
        if not (folder / file).exists():
            print(f"left out: there is no {folder / file}")
            continue
        classify = name in CLASSIFICATION
        every = list(splits(pd.read_csv(folder / file, **options), target, classify))
        (error, took, covered), mlp, trees = (
            np.mean([assess(make, split, classify) for split in every], axis=0)
            for make in (ours, sklearn_mlp, boosting)
        )
        ratios = error / np.array([recorded.get(name, {}).get("realmlp", np.nan), trees[0], mlp[0]])
        rows.append([name, error, *ratios, took, mlp[1], "" if classify else covered])
    columns = list(zip(*rows, strict=True))
    means = [float(np.exp(np.log(column).mean())) for column in columns[2:5]]
    rows.append(["geometric mean; total", "", *means, *map(sum, columns[5:7]), ""])
    header = [
        "",
        "error",
        "/ RealMLP",
        "/ boosting",
        "/ scikit-learn MLP",
        "seconds",
        "its seconds",
    ]
    print_table("The defaults", [*header, "% in 95% interval"], rows)

    if (folder / "mammography.csv").exists():
        frame = pd.read_csv(folder / "mammography.csv", header=None)
        x, test_x, y, test_y = next(splits(frame, 6, classify=True))
        model = MLPClassifier(class_weight="balanced", random_state=0).fit(x, y)
        recall = recall_score(test_y, model.predict(test_x), pos_label=y.value_counts().idxmin())
        print(f"\nmammography with balanced classes: test recall {recall:.2f}")


def rules(rows: int, seed: int = 0) -> list[Any]:
    """Threshold rules on four of 30 columns, under noise with a deviation of 0.3."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows + 5000, 30))
    y = 2.0 * (x[:, 0] > 0.5) + 1.5 * ((x[:, 1] > 0) & (x[:, 2] < 0.3)) - (x[:, 3] < -0.8)
    y += 0.3 * rng.normal(size=len(y))
    return train_test_split(pd.DataFrame(x).rename(columns=str), y, test_size=5000, shuffle=False)


def generated(million: bool) -> None:
    rows = []
    for count in 20, 100, 200, 500, 5000, 50_000:
        every = [rules(count, seed) for seed in range(3 if count < 50_000 else 1)]
        errors = [
            statistics.mean(assess(make, split, False)[0] for split in every)
            for make in (ours, boosting, sklearn_mlp)
        ]
        rows.append([f"{count:,}", *errors])
    print_table(
        "Threshold rules: test RMSE", ["rows", "nn_xp", "boosting", "scikit-learn MLP"], rows
    )
    if million:
        split, before = rules(1_000_000), memory_mb()
        error, took, _ = assess(ours, split, classify=False)
        print(f"\na million rows: test RMSE {error:.3f} in {took:.0f} s")
        print(f"peak MB: {before:.0f} while making the data, and {memory_mb():.0f} by the end")


def images(folder: Path) -> None:
    read_set = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "mnist.py"))["read_set"]
    model, train = ours(classify=True), read_set(folder, "train")
    took = seconds(lambda: model.fit(*train))
    accuracy = model.score(*read_set(folder, "t10k"))
    print(f"\n{folder.name}: test accuracy {accuracy:.2%} in {took:.0f} s, with {model.net_}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the tables, under the file names in this script")
    parser.add_argument("--idx", type=Path, help="a folder of MNIST-format files, as wide input")
    parser.add_argument("--million", action="store_true", help="also fit a million generated rows")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*Maximum iterations")
    print(hardware())
    compare(options.folder)
    generated(options.million)
    if options.idx:
        images(options.idx)


if __name__ == "__main__":
    main()
