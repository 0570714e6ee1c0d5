"""Time one row through a saved estimator and its ONNX model, beside scikit-learn's boosting."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from common import alternate, hardware, print_table, seconds
from sklearn.ensemble import HistGradientBoostingRegressor

import nn_xp as nn
from nn_xp.sklearn import MLPRegressor, save, to_onnx

ROWS = 5000


def table(numbers: int, categories: int) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(0)
    x, codes = rng.normal(size=(ROWS, numbers)), rng.integers(40, size=(categories, ROWS))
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


if __name__ == "__main__":
    print(hardware())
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
