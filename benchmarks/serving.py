"""Time predictions beside CatBoost, and one row of a saved estimator beside scikit-learn."""

import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from common import alternate, hardware, print_table, seconds
from sklearn.ensemble import HistGradientBoostingRegressor

import nn_xp as nn
from nn_xp.sklearn import MLPClassifier, MLPRegressor, save, to_onnx

ROWS = 5000
ROUNDS = {1: 300, 100: 100, 100_000: 5}  # By the rows of a call.


def table(numbers: int, categories: int, rows: int = ROWS) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(0)
    x, codes = rng.normal(size=(rows, numbers)), rng.integers(40, size=(categories, rows))
    frame = pd.DataFrame(x).add_prefix("number")
    for index, own in enumerate(codes):
        frame[f"category{index}"] = pd.Categorical(
            [f"level{c % (5 + 35 * (index % 2))}" for c in own]
        )
    return frame, rng.normal(np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + np.sin(codes).sum(axis=0), 0.3)


def measure(numbers: int, categories: int, folder: Path) -> list[object]:
    X, y = table(numbers, categories)
    model = MLPRegressor(random_state=0).fit(X, y)
    boosting = HistGradientBoostingRegressor(random_state=0).fit(X, y)
    save(folder / "model", model)
    predictor, graphs = nn.load_predictor(folder / "model"), []
    exporting = seconds(lambda: graphs.append(to_onnx(model)))
    session = onnxruntime.InferenceSession(graphs[0].SerializeToString())
    row = X[:1].to_dict("records")[0]
    in_onnx = partial(session.run, None, {name: np.array([cell]) for name, cell in row.items()})
    theirs, *ours = alternate(
        partial(boosting.predict, X[:1]),
        partial(predictor.predict, row),
        partial(predictor.predict, row, return_std=True),
        in_onnx,
        rounds=500,
    )
    miss = float(np.abs(np.subtract(in_onnx(), predictor.predict(row, return_std=True))).max())
    times = [f"{1e6 * each:,.0f} ({each / theirs:.2f})" for each in ours]
    return [f"{numbers} and {categories}", 1e6 * theirs, *times, exporting, miss]


def beside_catboost(rows: int, classify: bool) -> list[list[object]]:
    """Both have their defaults, and are given the same frame of 14 numbers and 3 categories."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    (X, y), new = table(14, 3, rows), table(14, 3, max(ROUNDS))[0]
    kind, peer = (
        (MLPClassifier, CatBoostClassifier) if classify else (MLPRegressor, CatBoostRegressor)
    )
    y, categories = y > 0 if classify else y, list(X.select_dtypes("category"))
    model = kind(random_state=0).fit(X, y)
    boosting = peer(verbose=False, allow_writing_files=False, cat_features=categories).fit(X, y)
    if classify:
        theirs, calls = boosting.predict_proba, {"predict_proba": model.predict_proba}
    else:
        theirs, calls = boosting.predict, {"predict": model.predict}
        calls["return_std"] = partial(model.predict, return_std=True)
        calls["predict_quantiles"] = partial(model.predict_quantiles, levels=[0.05, 0.5, 0.95])
    found: list[list[object]] = [[rows, f"`{name}`"] for name in calls]
    for count, rounds in ROUNDS.items():
        works = [partial(call, new[:count]) for call in (theirs, *calls.values())]
        reference, *ours = alternate(*works, rounds=rounds)
        for row, own in zip(found, ours, strict=True):
            row.append(f"{reference / own:.2f} ({1e3 * own:.3g} ms)")
    return found


if __name__ == "__main__":
    print(hardware())
    if find_spec("catboost"):
        fits = [(20_000, False), (20_000, True), (100_000, False)]
        header = ["Rows in fit", "Call", *(f"{count:,} row(s)" for count in ROUNDS)]
        rows = [row for fit in fits for row in beside_catboost(*fit)]
        print_table("The time of CatBoost's plain prediction over ours", header, rows)
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(*each, Path(folder)) for each in [(8, 0), (8, 4), (100, 0), (20, 20)]]
    header = [
        "Numbers and categories",
        "Boosting, a frame",
        "A dict",
        "With `std`",
        "ONNX, with `std`",
    ]
    title = "Microseconds for one row, and the share of boosting's time"
    print_table(title, [*header, "Seconds to export", "ONNX's difference"], rows)
