"""Each error names the argument, what was expected and what was found."""

import numpy as np
import pytest
import scipy.sparse

import nn_xp as nn

NET = nn.MLP((2, 3, 3), output="softmax")
X, Y, PARAMS = np.ones((4, 2)), np.array([0, 1, 2, 0]), NET.init(0)


def spoiled(array, index, value):
    array = np.array(array, dtype=type(value))
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones((4, 3))}, r"x: expected shape \(rows, 2\), found shape \(4, 3\)"),
        ({"x": np.ones(4)}, r"x: expected shape \(rows, 2\), found shape \(4,\)"),
        ({"x": np.ones((0, 2))}, "x: expected at least one row, found no rows"),
        ({"x": spoiled(X, (2, 1), np.nan)}, r"x: expected finite numbers, found NaN at \[2, 1\]"),
        ({"x": spoiled(X, (3, 0), -np.inf)}, r"x: .* found infinity at \[3, 0\]"),
        ({"y": Y[:3]}, r"y: expected shape \(4, 3\) or labels .* found shape \(3,\)"),
        ({"y": spoiled(Y, 1, 3)}, "y: expected labels from 0 to 2.* found 3"),
        ({"y": spoiled(Y, 1, -1)}, "y: expected labels from 0 to 2.* found -1"),
        ({"y": spoiled(Y, 1, 0.5)}, "y: expected labels .* fractions"),
        ({"y": spoiled(Y, 1, np.nan)}, r"y: .* NaN at \[1\]"),
        ({"y": np.ones((4, 3))}, "y: expected rows that sum to 1 .* found 3"),
        ({"sample_weight": [1, 1, -2, 1]}, "sample_weight: expected no negative weight, found -2"),
        ({"sample_weight": [0, 0, 0, 0]}, "sample_weight: .* found only zeros"),
        ({"sample_weight": [1, 1]}, r"sample_weight: expected shape \(4,\), found shape \(2,\)"),
        ({"params": PARAMS[1:]}, r"params: expected shape \(21,\) .* found shape \(20,\)"),
        ({"params": spoiled(PARAMS, 5, np.nan)}, r"params: .* NaN at \[5\]"),
    ],
)
def test_bad_arrays(on, changes, message):
    arrays = {name: on(a) for name, a in ({"x": X, "y": Y, "params": PARAMS} | changes).items()}
    params = arrays.pop("params")
    with pytest.raises(ValueError, match=message):
        nn.Objective(NET, **arrays).value(params)
    if changes.keys() <= {"x", "params"}:
        with pytest.raises(ValueError, match=message):
            NET(params, arrays["x"])


@pytest.mark.libraries("cupy", "strict", "torch", "jax")
def test_mixed_devices(on):
    with pytest.raises(ValueError, match=r"y: expected an array of .* found one of numpy on cpu"):
        nn.Objective(NET, on(X), Y)
    with pytest.raises(ValueError, match=r"params: expected an array of .* found one of numpy"):
        nn.Objective(NET, on(X), on(Y)).value(PARAMS)
    with pytest.raises(ValueError, match="x: expected an array of numpy on cpu"):
        NET(PARAMS, on(X))


def train(optimizer=None, **settings):
    objective = nn.Objective(NET, X, Y)
    return nn.train(objective, PARAMS, optimizer or nn.Adam(), **{"epochs": 1} | settings)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.MLP((3,)), "sizes: expected at least"),
        (lambda: nn.MLP((3, 0, 1)), "sizes: .* found 0"),
        (lambda: nn.MLP((3, 2, 1), "rleu"), "activation: .*'relu'.* found 'rleu'"),
        (
            lambda: nn.MLP((3, 2, 1), ["relu"] * 2),
            "activation: .* each of 1 hidden layers, found 2",
        ),
        (lambda: nn.MLP((3, 2, 2), "softmax"), "activation: .* an output"),
        (lambda: nn.MLP((3, 1), output="softmax"), "two or more outputs"),
        (lambda: nn.MLP((2, 1)).classify([0, 0, 0], X), "classify: .* found one with 'identity'"),
        (lambda: NET(PARAMS, [[1, 2], [3]]), "x: expected a rectangular array"),
        (lambda: NET(PARAMS, [["a", "b"]]), "x: expected an array of real numbers"),
        (lambda: NET(PARAMS, X + 1j), "x: expected an array of real numbers"),
        (lambda: NET(PARAMS, np.ma.masked_equal(X, 1)), "x: .* masked"),
        (lambda: NET(PARAMS, scipy.sparse.csr_array(X)), "x: .* sparse"),
        (lambda: nn.Objective(NET, X, Y, "mse"), "cost: .*'squared_error'.* found 'mse'"),
        (lambda: nn.Objective(NET, X, Y, "binary_cross_entropy"), "is 'sigmoid', found 'softmax'"),
        (lambda: nn.Objective(nn.MLP((2, 3)), X, Y, "cross_entropy"), "is 'softmax'"),
        (lambda: nn.Objective(nn.MLP((2, 1)), X, Y, "poisson"), "'exp' or 'softplus'"),
        (lambda: nn.Objective(nn.MLP((2, 1), output="sigmoid"), X, Y), "from 0 to 1 .* found 2"),
        (lambda: nn.Objective(nn.MLP((2, 1), output="exp"), X, -Y), "'poisson', found -2"),
        (lambda: nn.Objective(NET, X, Y, l2=-1), "l2: .* found -1"),
        (lambda: nn.Objective(NET, X, Y).subset([4]), "rows: .* 0 to 3, found 4"),
        (lambda: nn.quantile(1), "level: .* below 1, found 1"),
        (lambda: nn.Adam(0), "rate: .* above 0, found 0"),
        (lambda: nn.SGD(0.1, nesterov=True), "momentum: "),
        (lambda: train(nn.LBFGS()), "optimizer: .* minimize"),
        (lambda: train(nn.SGD(lambda epoch: -1)), "rate: .* found -1"),
        (lambda: train(batch_size=0), "batch_size: .* found 0"),
        (lambda: train(epochs=1.5), "epochs: .* found 1.5"),
        (lambda: train(dropout=1), "dropout: .* below 1"),
        (lambda: train(patience=3), "validation: .* patience"),
        (lambda: train(validation=(X, Y + 1)), "validation: y: expected labels"),
        (lambda: nn.minimize(nn.Objective(NET, X, Y), PARAMS, nn.Adam()), "solver: .* train"),
        (lambda: nn.to_device(X, "gpu"), "device: expected 'cpu', 'cuda'.* found 'gpu'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_unusable_gpu_says_why():
    with pytest.raises(RuntimeError, match=r"'cuda:99' is not usable: .*(CuPy|CUDA|cuda)"):
        nn.to_device(X, "cuda:99")
