"""The estimators' defaults on public tables, beside CatBoost with the same threads.

The error is the test RMSE, of the class probabilities for classification. It needs the package
`catboost`. If the folder has a `peers.json`, other peers' errors on the same splits come from it.

`--gpu-recipe` compares a GPU's defaults with the CPU's instead. It runs both on the CPU.
"""

import argparse
import json
import runpy
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import scipy.sparse
from common import hardware, memory_mb, print_table, seconds
from sklearn import neural_network
from sklearn.metrics import recall_score
from sklearn.model_selection import train_test_split

from nn_xp.sklearn import MLPClassifier, MLPRegressor
from nn_xp.tabular.recipes.settings import Settings


class Case(NamedTuple):
    file: str
    target: Any
    classify: bool = False
    options: dict[str, Any] | None = None  # Of `read_csv`.
    drop: tuple[str, ...] = ()
    is_forecast: bool = False  # Then it is tested on its last quarter.


CLEAN = {
    "california": Case("california_housing.csv", "median_house_value"),
    "concrete": Case("concrete.csv", "strength"),
    "wine": Case("winequality-white.csv", "quality", options={"sep": ";"}),
    "kin8nm": Case("kin8nm.txt", 8, options={"sep": r"\s+", "header": None}),
    "titanic": Case(
        "titanic.csv", "Survived", True, drop=("PassengerId", "Name", "Ticket", "Cabin")
    ),
    "letter": Case("letter.csv", "letter", True),
    "phoneme": Case("phoneme.csv", 5, True, {"header": None}),
    "spambase": Case("spambase.csv", "result", True),
}
RAW = {
    "flights": Case("flights.csv", "late", True),
    "movielens": Case("movielens.csv", "rating", options={"dtype": {"userId": "category"}}),
    "tate": Case("tate.csv", "year"),
    "births": Case("births.csv", "births"),
    "bank_calls": Case("bank_calls.csv", "Calls", is_forecast=True),
    "meats": Case("meats.csv", "fat"),
}
# Tables that had no part in choosing the recipe, as Rdatasets names their files.
UNSEEN = {
    "attrition": Case("attrition.csv", "Attrition", True),
    "biomass": Case("biomass.csv", "HHV", drop=("dataset",)),
    "Chicago": Case("Chicago.csv", "ridership"),
    "College": Case("College.csv", "Apps"),
    "deliveries": Case("deliveries.csv", "time_to_delivery"),
    "email": Case("email.csv", "spam", True),
    "hotel_rates": Case("hotel_rates.csv", "avg_price_per_room"),
    "lending_club": Case("lending_club.csv", "Class", True),
    "stackoverflow": Case("stackoverflow.csv", "Salary"),
    "Wage": Case("Wage.csv", "wage", drop=("logwage",)),
}
# Tables whose defaults differ on a GPU and had no part in choosing them. Most are TabArena's.
FOR_A_GPU = {name: RAW[name] for name in ("movielens", "bank_calls")} | {
    "amazon": Case("arena/Amazon_employee_access.csv.gz", "ResourceApproved", True),
    "churn": Case("arena/Bank_Customer_Churn.csv.gz", "churn", True),
    "coil2000": Case("arena/coil2000_insurance_policies.csv.gz", "MobileHomePolicy", True),
    "credit_card": Case(
        "arena/credit_card_clients_default.csv.gz", "DefaultOnPaymentNextMonth", True
    ),
    "shipping": Case("arena/E-CommereShippingData.csv.gz", "ArrivedLate", True),
    "food_delivery": Case("arena/Food_Delivery_Time.csv.gz", "Time_taken(min)"),
    "heloc": Case("arena/heloc.csv.gz", "RiskPerformance", True),
    "job_change": Case(
        "arena/HR_Analytics_Job_Change_of_Data_Scientists.csv.gz", "LookingForJobChange", True
    ),
    "jm1": Case("arena/jm1.csv.gz", "defects", True),
    "shoppers": Case("arena/online_shoppers_intention.csv.gz", "Revenue", True),
}


def ours(classify: bool, seed: int = 0) -> Any:
    return (MLPClassifier if classify else MLPRegressor)(random_state=seed)


def catboost(classify: bool) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind = CatBoostClassifier if classify else CatBoostRegressor
    return kind(random_seed=0, verbose=False, allow_writing_files=False)


def for_trees(x: pd.DataFrame) -> pd.DataFrame:
    """Dates split into their parts, and other text as categories."""
    x = x.copy()
    for name in x.select_dtypes(exclude=["number", "bool"]):
        text = x.pop(name).astype(object).fillna("").astype(str)
        if text.str.match(r"\d{4}-\d\d-\d\d").all():
            dates = pd.to_datetime(text, utc=True).dt
            for part in "year", "month", "day", "day_of_week", "hour", "minute":
                x[f"{name} {part}"] = getattr(dates, part)
        else:
            x[name] = text.astype("category")
    return x


def splits(folder: Path, case: Case) -> Iterator[list[Any]]:
    """Three splits of a small table and one of a larger, of which 12,000 rows are used."""
    frame = pd.read_csv(folder / case.file, **case.options or {})
    frame = frame.drop(columns=[*case.drop, "rownames"], errors="ignore").drop_duplicates()
    frame = frame.sample(12_000, random_state=0) if len(frame) > 12_000 else frame
    x, y = frame.drop(columns=case.target).rename(columns=str), frame[case.target]
    for seed in range(3 if len(x) < 2000 else 1):
        order = {"random_state": seed, "stratify": y if case.classify else None}
        yield train_test_split(x, y, test_size=0.25, shuffle=not case.is_forecast, **order)


def assess(make: Callable[[bool], Any], split: list[Any], classify: bool) -> tuple[float, ...]:
    """The error, the seconds to fit, and the percentage that our 95% intervals cover."""
    (x, test_x, y, test_y), model, covered, options = split, make(classify), np.nan, {}
    if make is catboost:
        x, test_x = for_trees(x), for_trees(test_x)
        options = {"cat_features": list(x.select_dtypes("category"))}
    took, truth = seconds(lambda: model.fit(x, y, **options)), np.asarray(test_y)
    if classify:
        squares = ((model.predict_proba(test_x) - (truth[:, None] == model.classes_)) ** 2).sum(1)
    else:
        squares = (model.predict(test_x) - truth) ** 2
    if isinstance(model, MLPRegressor):
        covered = 100 * np.mean(squares < (1.96 * model.predict(test_x, return_std=True)[1]) ** 2)
    return squares.mean() ** 0.5, took, covered


def compare(title: str, folder: Path, cases: dict[str, Case]) -> list[tuple[float, float]]:
    """Print a table, and return each case's seconds: ours and CatBoost's."""
    file = folder / "peers.json"
    recorded, rows, times = json.loads(file.read_text()) if file.exists() else {}, [], []
    peers = list(recorded.get(next(iter(cases)), {}))
    for name, case in cases.items():
        every = list(splits(folder, case))
        (error, took, covered), (theirs, their_time, _) = (
            np.mean([assess(make, split, case.classify) for split in every], axis=0)
            for make in (ours, catboost)
        )
        others = [error / recorded[name][peer] for peer in peers]
        rows.append(
            [name, error / theirs, *others, took / their_time, "" if case.classify else covered]
        )
        times.append((took, their_time))
    means = [statistics.geometric_mean(each) for each in list(zip(*rows, strict=True))[1:-1]]
    header = ["", "error / CatBoost's", *(f"/ recorded {peer}" for peer in peers)]
    header += ["time / CatBoost's", "% in 95% interval"]
    print_table(title, header, [*rows, ["geometric mean", *means, ""]])
    return times


def public(folder: Path) -> None:
    times = compare("Clean tables", folder, CLEAN) + compare("Raw tables", folder, RAW)
    ratio = statistics.geometric_mean(took / theirs for took, theirs in times)
    total, their_total = np.sum(times, axis=0)
    print(f"\nfit time over CatBoost's: {ratio:.2f}; in all {total:.0f} s and {their_total:.0f} s")
    x, test_x, y, test_y = next(splits(folder, Case("mammography.csv", 6, True, {"header": None})))
    model = MLPClassifier(class_weight="balanced", random_state=0).fit(x, y)
    recall = recall_score(test_y, model.predict(test_x), pos_label=y.value_counts().idxmin())
    print(f"mammography with balanced classes: test recall {recall:.2f}")


def rules(rows: int, seed: int = 0) -> list[Any]:
    """Threshold rules on four of 30 columns, under noise with a deviation of 0.3."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows + 5000, 30))
    y = 2.0 * (x[:, 0] > 0.5) + 1.5 * ((x[:, 1] > 0) & (x[:, 2] < 0.3)) - (x[:, 3] < -0.8)
    y += 0.3 * rng.normal(size=len(y))
    return train_test_split(pd.DataFrame(x).rename(columns=str), y, test_size=5000, shuffle=False)


def threshold_rules() -> None:
    rows = []
    for count in 100, 500, 5000:
        every = [rules(count, seed) for seed in range(3 if count < 5000 else 1)]
        errors = [
            statistics.mean(assess(make, split, False)[0] for split in every)
            for make in (ours, catboost)
        ]
        rows.append([f"{count:,}", *errors])
    print_table("Threshold rules: test RMSE", ["rows", "nn_xp", "CatBoost"], rows)


def million() -> None:
    split, before = rules(1_000_000), memory_mb()
    error, took, _ = assess(ours, split, classify=False)
    print(f"\na million rows: test RMSE {error:.3f} in {took:.0f} s")
    print(f"peak MB: {before:.0f} while making the data, and {memory_mb():.0f} by the end")


def large(kind: str, rows: int) -> list[Any]:
    """Eight columns, and 30,000 more rows to test on."""
    rng, count = np.random.default_rng(2), rows + 30_000
    x = pd.DataFrame(rng.uniform(size=(count, 8)), columns=list("abcdefgh"))
    y = 10 * np.sin(np.pi * x.a * x.b) + 20 * (x.c - 0.5) ** 2 + 10 * x.d + 5 * x.e  # Friedman's.
    if kind == "rules":
        y = 6.0 * (x.a > 0.7) + 4.5 * ((x.b > 0.5) & (x.c < 0.6)) - 3.0 * (x.d < 0.2)
    if kind == "categories":
        codes = rng.integers(300, size=count)
        y += 3 * rng.normal(size=300)[codes] * x.f
        x["shop"] = pd.Categorical(codes)
    y += rng.normal(size=count)
    if kind == "classes":
        scores = np.sin((x.to_numpy() - 0.5) @ rng.normal(0, 2, (8, 16))) @ rng.normal(size=(16, 5))
        y = np.argmax(2 * scores + rng.gumbel(size=scores.shape), axis=1)
    return train_test_split(x, y, test_size=30_000, shuffle=False)


def gpu_recipe(folder: Path) -> None:
    def error(split: list[Any], classify: bool, seed: int, fills_gpu: bool) -> float:
        with mock.patch.object(Settings, "_is_on_gpu", return_value=fills_gpu):
            return assess(partial(ours, seed=seed), split, classify)[0]

    def report(title: str, cases: list[tuple[str, list[Any], bool]], seeds: list[int]) -> None:
        rows = []
        for name, split, classify in cases:
            gpu, cpu = (sum(error(split, classify, s, on) for s in seeds) for on in (True, False))
            rows.append([name, f"{len(split[0]):,}", gpu / cpu])
        rows.append(["geometric mean", "", statistics.geometric_mean(row[2] for row in rows)])
        header = ["", "rows", "error with a GPU's defaults / the CPU's"]
        print_table(title, header, [[*row[:2], f"{row[2]:.3f}"] for row in rows])

    tables = [(name, next(splits(folder, case)), case.classify) for name, case in FOR_A_GPU.items()]
    report("Public tables", tables, [2, 3])
    sizes = {"rules": 30_000, "categories": 50_000, "classes": 80_000, "Friedman": 200_000}
    report("Generated", [(k, large(k, rows), k == "classes") for k, rows in sizes.items()], [2])


def sparse_times(x: Any, y: Any, model: Any) -> tuple[float, float]:
    return seconds(lambda: model.fit(x, y)), seconds(lambda: model.predict(x))


def sparse() -> None:
    rows = []
    for columns in 5000, 50_000:
        x = scipy.sparse.random_array((20_000, columns), density=50 / columns, format="csr", rng=0)
        y = x @ np.random.default_rng(0).normal(size=columns) > 0
        kinds = MLPClassifier, neural_network.MLPClassifier
        times = [sparse_times(x, y, kind(max_iter=2, random_state=0)) for kind in kinds]
        rows.append([f"{columns:,}", times[0][0], *np.divide(*times)])
    header = ["columns", "seconds to fit", "/ scikit-learn's MLP", "predict / its"]
    print_table("Two epochs over 20,000 sparse rows of 50 entries", header, rows)


def images(folder: Path) -> None:
    read_set = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "mnist.py"))["read_set"]
    model, train = ours(classify=True), read_set(folder, "train")
    took = seconds(lambda: model.fit(*train))
    accuracy = model.score(*read_set(folder, "t10k"))
    print(f"\n{folder.name}: test accuracy {accuracy:.2%} in {took:.0f} s, with {model.net_}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, help="a folder with the files of CLEAN and RAW")
    parser.add_argument("--unseen", type=Path, help="a folder with the files of UNSEEN")
    parser.add_argument("--generated", action="store_true", help="threshold rules and sparse rows")
    parser.add_argument("--idx", type=Path, help="a folder of MNIST-format files, as wide input")
    parser.add_argument("--million", action="store_true", help="a million generated rows")
    parser.add_argument("--gpu-recipe", type=Path, help="a folder with the files of FOR_A_GPU")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*Maximum iterations")
    print(hardware())
    if options.million:  # First, so that the peak of memory is its own.
        million()
    if options.tables:
        public(options.tables)
    if options.unseen:
        compare("Tables that the recipe was not tuned on", options.unseen, UNSEEN)
    if options.generated:
        threshold_rules()
        sparse()
    if options.idx:
        images(options.idx)
    if options.gpu_recipe:
        gpu_recipe(options.gpu_recipe)


if __name__ == "__main__":
    main()
