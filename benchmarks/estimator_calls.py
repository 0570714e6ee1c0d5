"""Time `partial_fit`, files, pickles and `to_onnx`, beside scikit-learn's MLP and CatBoost.

python benchmarks/estimator_calls.py [stream] [files]
"""

import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import hardware, print_table, seconds
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning

import nn_xp as nn
from nn_xp.sklearn import MLPClassifier, MLPRegressor, load, save, to_onnx

BATCH, FIRST_BATCH, HIDDEN = 64, 2048, (96, 64, 64)
WORDS = list(map("".join, product("bcdfghklmnprst", "aeiou", "bdglmnprst", "aeo")))


def table(
    rows: int,
    numbers: int = 14,
    levels: tuple[int, ...] = (5, 12, 40),
    dates: int = 0,
    texts: int = 0,
) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, numbers))
    columns: dict[str, Any] = {f"number{i}": each for i, each in enumerate(x.T)}
    for i, count in enumerate(levels):
        columns[f"category{i}"] = [f"level{code}" for code in rng.integers(count, size=rows)]
    for i in range(dates):
        columns[f"date{i}"] = pd.to_datetime(rng.integers(1.5e9, 1.6e9, rows), unit="s")
    for i in range(texts):
        columns[f"text{i}"] = list(map(" ".join, rng.choice(WORDS, (rows, 12))))
    return pd.DataFrame(columns), rng.normal(np.sin(x[:, 0]) + x[:, 1] * x[:, 2], 0.3)


def quickest(*works: Callable[[], object], rounds: int, calls: int = 1) -> list[float]:
    """Each work's seconds for a call, in the best of its turns."""

    def turn(work: Callable[[], object]) -> float:
        return float(np.median([seconds(work) for _ in range(calls)]))

    return list(np.min([list(map(turn, works)) for _ in range(rounds)], axis=0))


def next_batch(model: Any, X: Any, y: np.ndarray) -> Callable[[], object]:
    options = {"classes": [False, True]} if y.dtype == bool else {}
    model.partial_fit(X[:FIRST_BATCH], y[:FIRST_BATCH], **options)
    batches = cycle([(X[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(y), BATCH)])
    return lambda: model.partial_fit(*next(batches))


def stream_rows() -> Iterator[list[object]]:
    """scikit-learn always gets one-hot inputs, and has one network."""
    frame, y = table(100 * BATCH)
    ready = pd.get_dummies(frame).to_numpy(float)
    cases: list[tuple[str, Any, dict[str, Any]]] = [
        ("A frame", frame, {}),
        ("A frame", frame, {"n_networks": 1}),
        ("A frame", frame, {"n_networks": 1, "batch_size": 16}),
        ("A frame", frame, {"n_networks": 1, "batch_size": 64}),
        ("One-hot inputs", ready, {"n_networks": 1}),
        ("One-hot inputs", ready, {"n_networks": 1, "batch_size": 64, "encoding": None}),
    ]
    for name, X, settings in cases:
        row: list[object] = [name, ", ".join(f"`{k}={v}`" for k, v in settings.items())]
        for kind, targets in (MLPRegressor, y), (MLPClassifier, y > 0):
            size = settings.get("batch_size", "auto")
            peer = getattr(neural_network, kind.__name__)(
                hidden_layer_sizes=HIDDEN, batch_size=size
            )
            works = (
                next_batch(kind(HIDDEN, **settings), X, targets),
                next_batch(peer, ready, targets),
            )
            ours, theirs = quickest(*works, rounds=15, calls=15)
            row += [1e6 * ours, theirs / ours]
        yield row


MODELS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "14 numbers, 3 categories": ({"rows": 3000}, {}),
    "The same, one network": ({"rows": 3000}, {"n_networks": 1}),
    "The same, 64 networks": ({"rows": 3000}, {"n_networks": 64}),
    "1,000 numbers": ({"rows": 1000, "numbers": 1000}, {}),
    "100 categories": ({"rows": 1000, "levels": (20,) * 100}, {}),
    "10,000 levels": ({"rows": 50_000, "levels": (10_000,)}, {}),
    "Free text": ({"rows": 5000, "texts": 2}, {}),
    "30 dates": ({"rows": 1000, "dates": 30}, {}),
}


def with_ratio(ours: float, theirs: float) -> str:
    return f"{1e3 * ours:,.1f} ({theirs / ours:.2f})"


def file_row(name: str, folder: Path) -> list[object]:
    """CatBoost has its default 1,000 trees, and the MLP the shape of one of our networks."""
    from catboost import CatBoostRegressor

    shape, settings = MODELS[name]
    (X, y), own, other = table(**shape), folder / "ours", str(folder / "theirs")
    model = MLPRegressor(max_iter=1, random_state=0, **settings).fit(X, y)
    kinds = {"cat_features": "category", "text_features": "text"}
    options: dict[str, Any] = {
        key: list(X.filter(like=kind)) or None for key, kind in kinds.items()
    }
    # Few columns and borders to try make its fit quick, and its trees no fewer.
    options |= {
        "rsm": min(1, 20 / X.shape[1]) / (100 if "texts" in shape else 1),
        "border_count": 8,
    }
    trees = CatBoostRegressor(
        verbose=0, allow_writing_files=False, thread_count=1, max_ctr_complexity=1, **options
    )
    trees.fit(X.astype(dict.fromkeys(X.filter(like="date"), "int64")), y)
    inputs, *hidden, _ = model.net_.sizes
    mlp = neural_network.MLPRegressor(hidden_layer_sizes=hidden, max_iter=1)
    mlp.fit(np.eye(2, inputs), [0, 1])

    saving = quickest(partial(save, own, model), partial(trees.save_model, other), rounds=7)
    readers = (
        partial(load, own),
        partial(nn.load_predictor, own),
        lambda: CatBoostRegressor().load_model(other),
    )
    *loading, peer = quickest(*readers, rounds=7)
    dumping = quickest(*(partial(pickle.dumps, each) for each in (model, mlp)), rounds=7)
    reviving = quickest(
        *(partial(pickle.loads, pickle.dumps(each)) for each in (model, mlp)), rounds=7
    )
    sizes = f"{own.stat().st_size / 1e6:.1f} and {Path(other).stat().st_size / 1e6:.1f}"
    pairs = saving, *((each, peer) for each in loading), dumping, reviving
    exporting = np.nan if "texts" in shape else seconds(partial(to_onnx, model))
    return [name, sizes, *(with_ratio(*pair) for pair in pairs), exporting]


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    print(hardware())
    parts = sys.argv[1:] or ["stream", "files"]
    if "stream" in parts:
        title = f"`partial_fit` on {BATCH} rows: microseconds, and scikit-learn's time over ours"
        print_table(
            title, ["X", "Settings", "Regressor", "Ratio", "Classifier", "Ratio"], stream_rows()
        )
    if "files" in parts:
        title = (
            "Milliseconds, and the peer's time over ours: CatBoost's files, and the MLP's pickles"
        )
        header = [
            "Model",
            "MB, and CatBoost's",
            "`save`",
            "`load`",
            "`load_predictor`",
            "`dumps`",
            "`loads`",
        ]
        with tempfile.TemporaryDirectory() as folder:
            rows = [file_row(name, Path(folder)) for name in MODELS]
        print_table(title, [*header, "Seconds for `to_onnx`"], rows)
