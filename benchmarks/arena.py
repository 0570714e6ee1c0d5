"""The estimators on TabArena's tables, beside CatBoost bagged over eight folds.

The folder has `NAME.csv.gz` for each table, and an `index.json` that gives each name its `target`
and whether to `classify`. The errors are TabArena's: 1 - AUC for two classes, the log loss for
more, and the RMSE for a number. Times are CPU seconds of a fit.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd
from common import hardware, print_table
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split
from tables import for_trees

from nn_xp.sklearn import MLPClassifier, MLPRegressor

# These had no part in tuning the recipe.
HELD_OUT = (
    *("Another-Dataset-on-used-Fiat", "blood", "credit_card", "Fitness", "heloc", "Is-this"),
    *("miami", "online_shoppers", "qsar-biodeg", "students", "website_phishing"),
)
Predict = Callable[[pd.DataFrame], np.ndarray]


def ours(x: pd.DataFrame, y: pd.Series, classify: bool, **settings: Any) -> Predict:
    model = (MLPClassifier if classify else MLPRegressor)(random_state=0, **settings).fit(x, y)
    return model.predict_proba if classify else model.predict


def bagged_catboost(x: pd.DataFrame, y: pd.Series, classify: bool) -> Predict:
    """Each member stops on its own held-out rows, on one thread."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    x, members = for_trees(x), []
    categories = list(x.select_dtypes("category"))
    options = {"cat_features": categories, "verbose": False, "allow_writing_files": False}
    options |= {"iterations": 5000, "learning_rate": 0.05, "early_stopping_rounds": 100}
    if classify and y.nunique() > 2:  # Its target statistics for each class take far longer.
        options["one_hot_max_size"] = 255

    kind, folds = (CatBoostClassifier, StratifiedKFold) if classify else (CatBoostRegressor, KFold)
    for train, held in folds(8, shuffle=True, random_state=0).split(x, y):
        model = kind(thread_count=1, **options)
        model.fit(x.iloc[train], y.iloc[train], eval_set=(x.iloc[held], y.iloc[held]))
        members.append(model.predict_proba if classify else model.predict)
    return lambda new: np.mean([member(for_trees(new)) for member in members], axis=0)


def error(found: np.ndarray, y: pd.Series) -> float:
    if found.ndim == 1:
        return float(root_mean_squared_error(y, found))
    return float(1 - roc_auc_score(y, found[:, 1]) if found.shape[1] == 2 else log_loss(y, found))


def assess(
    fit: Callable[..., Predict], file: Path, target: str, classify: bool, seed: int
) -> list[float]:
    """The error on a third of the rows, and the seconds. A small table has three splits."""
    x, found = pd.read_csv(file), []
    y = x.pop(target)
    for split in range(3 if len(x) < 2500 else 1):
        order = {"random_state": 3 * seed + split, "stratify": y if classify else None}
        train_x, test_x, train_y, test_y = train_test_split(x, y, test_size=1 / 3, **order)
        start = time.process_time()
        predict = fit(train_x, train_y, classify)
        took = time.process_time() - start
        found.append((error(predict(test_x), test_y), took))
    return [float(each) for each in np.mean(found, axis=0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--networks", type=int, nargs="*", default=[8, 64])
    parser.add_argument("--seed", type=int, default=0, help="of the splits")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peer", type=Path, help="a file that keeps CatBoost's figures for reruns")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    index = json.loads((options.folder / "index.json").read_text())

    def over_tables(fit: Callable[..., Predict]) -> dict[str, list[float]]:
        files = ((name, options.folder / f"{name}.csv.gz", each) for name, each in index.items())
        return {n: assess(fit, f, e["target"], e["classify"], options.seed) for n, f, e in files}

    kept = json.loads(options.peer.read_text()) if options.peer and options.peer.exists() else {}
    peer = kept.get(str(options.seed)) or over_tables(bagged_catboost)
    if options.peer:
        options.peer.write_text(json.dumps(kept | {str(options.seed): peer}))
    print(hardware())
    for networks in options.networks:
        own = over_tables(partial(ours, n_networks=networks, device=options.device))
        ratios = {name: own[name][0] / peer[name][0] for name in index}
        rows = [[name, *own[name], f"{ratios[name]:.3f}", peer[name][1]] for name in index]
        header = ["", "error", "seconds", "error / CatBoost's", "its seconds"]
        print_table(f"{networks} networks", header, rows)
        held_out = [ratios[name] for name in index if name.startswith(HELD_OUT)]
        for title, some in ("all", [*ratios.values()]), ("held out of tuning", held_out):
            print(
                f"{title}: geometric mean {geometric_mean(some):.3f}, median {np.median(some):.3f},"
                f" worst {max(some):.3f}, ahead on {np.less(some, 1).sum()} of {len(some)}"
            )
        took, theirs = (sum(seconds for _, seconds in each.values()) for each in (own, peer))
        print(f"CPU seconds: {took:.0f}, which is {took / theirs:.2f} of CatBoost's {theirs:.0f}")


if __name__ == "__main__":
    main()
