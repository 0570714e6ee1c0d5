"""Problems and oracles that several test files use."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np

import nn_xp as nn

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests" / "stored"  # The files and pickles of each released format.
SMOOTH = ["identity", "sigmoid", "tanh", "elu", "selu", "gelu", "silu", "softplus", "sin", "exp"]
ACTIVATIONS = [*SMOOTH, "relu", "leaky_relu"]
SMOOTH_PAIRS = [
    ("identity", "squared_error"),
    ("tanh", "squared_error"),
    ("softmax", "squared_error"),
    ("identity", "huber"),
    ("softplus", "poisson"),
    ("exp", "poisson"),
    ("exp", "gamma"),
    ("exp", "tweedie"),
    ("sigmoid", "binary_cross_entropy"),
    ("softmax", "cross_entropy"),
]
PAIRS = [*SMOOTH_PAIRS, ("identity", "absolute_error"), ("identity", "quantile")]


def cases(activations, pairs):
    """Each activation once, and each pair of output and cost once."""
    each_activation = [(name, "identity", "squared_error") for name in activations]
    return each_activation + [("tanh", *pair) for pair in pairs[1:]]


def toy():
    x = np.random.default_rng(0).normal(size=(200, 4))
    return x, 2 * x[:, 0] + 3 * x[:, 1] + x[:, 3]


def problem(activation="tanh", output="identity", cost=None, sizes=(3, 5, 4, 2), rows=12, seed=0):
    """A network, parameters, inputs, targets that suit the cost, and sample weights."""
    rng = np.random.default_rng(seed)
    net = nn.MLP(sizes, activation, output)
    params = 0.7 * net.init(seed) + 0.1 * rng.normal(size=net.n_params)
    shape = (rows, sizes[-1])
    if output == "softmax":
        y = rng.dirichlet(np.ones(sizes[-1]), rows)
    elif output == "sigmoid":
        y = rng.integers(2, size=shape).astype(float)
    else:
        are_counts = cost in ("poisson", "gamma", "tweedie")
        y = rng.poisson(2.0, shape).astype(float) if are_counts else rng.normal(size=shape)
    return net, params, rng.normal(size=(rows, sizes[0])), y, rng.uniform(0.1, 2, rows)


# `mixed_table` has a column of identifiers, which `fit` names.
EXPECTS_IDENTIFIERS = "ignore:X. the model gets no input from column 'id' [^,]*, [^,]*$"


def mixed_table(rows, seed=0):
    """A frame with every kind of column but free text, and a target that depends on most."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    size, city, shop = (
        rng.lognormal(size=rows),
        rng.integers(3, size=rows),
        rng.integers(40, size=rows),
    )
    day = pd.Timestamp("1968-01-01") + pd.to_timedelta(rng.integers(1200, size=rows), "D")
    moment = pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(
        rng.integers(9e7, size=rows), "s"
    )
    X = pd.DataFrame(
        {
            "size": np.where(rng.random(rows) < 0.05, np.nan, size),
            "city": pd.Categorical(np.array(["Oslo", "São Paulo", "Rome"])[city]),
            "shop": [f"shop_{each}" for each in shop],
            "code": 10 * rng.integers(4, size=rows),
            "is_new": rng.random(rows) < 0.5,
            "day": day,
            "moment": moment.tz_convert("Europe/Oslo"),
            "wait": pd.to_timedelta(rng.integers(9000, size=rows), "s"),
            "id": [f"u{seed}x{row}" for row in range(rows)],
        }
    )
    y = np.log(size) + city - 1 + 2 * np.sin(shop) + (day.day == 13) + (day.day_of_week > 4)
    return X, y + 0.3 * size**0.5 * rng.normal(size=rows)


def ridge(x, y, l2, weights=1.0):
    """The closed-form minimum for a linear network."""
    design = np.c_[np.ones(len(x)), x]
    weighted = design.T * weights
    return np.linalg.solve(weighted @ design + l2 * np.eye(len(weighted)), weighted @ y).ravel()


def differences(function, point, step=1e-6):
    """Central differences, with the point's axis last."""
    shifts = step * np.eye(len(point))
    slopes = [(function(point + shift) - function(point - shift)) / (2 * step) for shift in shifts]
    return np.stack(slopes, axis=-1)


def launches(counts):
    """All that the host launched, by the emulator's counts."""
    return counts.kernels + counts.gemms + counts.graph_launches


def full_disk(descriptor):
    """In place of `os.fsync`."""
    raise OSError(28, "No space left on device")


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def run_python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def _mixed(xp, a, y):
    """Each output's share of a softmax, and its miss of the first target over the second's size."""
    powers = xp.exp(a)
    return powers / xp.sum(powers, axis=1, keepdims=True), (a - y[:, :1]) / (1 + y[:, 1:2] ** 2)


def _row_curvature(xp, a, y):
    shares, eye = _mixed(xp, a, y)[0], xp.eye(a.shape[1], dtype=a.dtype, device=a.device)
    diagonal = shares + 1 / (1 + y[:, 1:2] ** 2)
    return diagonal[:, :, None] * eye - shares[:, :, None] * shares[:, None, :]


# It couples the outputs, and takes three targets whatever their number.
ROW_COST = nn.RowCost(
    "coupled",
    lambda xp, a, y: (
        xp.log(xp.sum(xp.exp(a), axis=1))
        + xp.sum(_mixed(xp, a, y)[1] * (a - y[:, :1]), axis=1) / 2
        + y[:, 2]
    ),
    lambda xp, a, y: _mixed(xp, a, y)[0] + _mixed(xp, a, y)[1],
    _row_curvature,
)
EXTENSIONS = ["row cost", "gaussian", "weights", "gaussian weights", "slopes", "slope weights"]


def extended(kind, output="identity", activation="tanh", rows=12):
    """A network, parameters, and the arguments of an `Objective` of one of the `EXTENSIONS`."""
    net, params, x, y, weights = problem(activation, output, sizes=(3, 5, 4, 4), rows=rows)
    rng, cost = np.random.default_rng(1), None
    if kind == "row cost":
        y, cost = y[:, :3], ROW_COST
    if "gaussian" in kind:
        y, cost = y[:, :2], "gaussian"
    if "weights" in kind:
        weights = rng.uniform(0.1, 2, y.shape) * (rng.random(y.shape) < 0.7)
        y = np.where(weights > 0, y, np.nan)
    given = {"x": x, "y": y, "cost": cost, "l2": 0.3, "sample_weight": weights}
    if "slope" in kind:
        given |= {"dy_dx": rng.normal(size=(rows, 4, 3)), "dy_dx_weight": 0.7}
    if kind == "slope weights":
        given["dy_dx_weight"] = np.array([0.5, 0, 2])
        given["dy_dx"][(weights[..., None] * given["dy_dx_weight"]) == 0] = np.nan
    return net, params, given


def placed(on, given):
    return {name: on(v) if isinstance(v, np.ndarray) else v for name, v in given.items()}
