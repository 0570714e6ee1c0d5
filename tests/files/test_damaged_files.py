"""A damaged file gives `FormatError` or a model that works, and never another exception."""

import json
import pickle
import warnings
from contextlib import suppress

import numpy as np
import pytest
from helpers import EXPECTS_IDENTIFIERS, STORED, mixed_table, peak_bytes, problem
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import nn_xp as nn
from nn_xp import sklearn as estimators
from nn_xp.files import archive

NET, PARAMS, X, Y, _ = problem(sizes=(3, 2, 2))
OBJECTIVE = nn.Objective(NET, X, Y)
SOLVERS = {
    "lbfgs": nn.LBFGS(),
    "cg": nn.ConjugateGradient(),
    "rprop": nn.Rprop(),
    "lm": nn.LevenbergMarquardt(),
    "bayesian": nn.LevenbergMarquardt(bayesian=True),
}
pytestmark = pytest.mark.filterwarnings(EXPECTS_IDENTIFIERS)
TABLE, TARGETS = mixed_table(900)
TABLE["note"] = [f"{['good', 'bad'][int(y > 0)]} thing {i % 50}" for i, y in enumerate(TARGETS)]


def run(name, start, **options):
    if name == "adam":
        return nn.train(
            OBJECTIVE, start, nn.Adam(), epochs=2, average=0.9, validation=0.3, **options
        )
    return nn.minimize(OBJECTIVE, start, SOLVERS[name], max_steps=2, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    for name in "adam", *SOLVERS:
        run(name, np.stack([PARAMS, -PARAMS]), checkpoint=nn.Checkpoint(folder / name))
    small = {"hidden_layer_sizes": 2, "max_iter": 2, "random_state": 0}
    estimators.save(folder / "regressor", estimators.MLPRegressor(**small).fit(TABLE, TARGETS))
    model = estimators.MLPClassifier(**small).fit(TABLE, np.array(["a", "b"])[1 * (TARGETS > 0)])
    estimators.save(folder / "classifier", model)
    return folder


def edited(source, target, edit):
    """Copy a file after `edit(tree, tensors)`, with its checksum made right."""
    with safe_open(source, "numpy") as file:
        header, tensors = file.metadata(), load_file(source)
    edit(tree := json.loads(header["contents"]), tensors)
    header["contents"] = json.dumps(tree)
    save_file(tensors, target, header | {"checksum": archive._checksum(header, tensors)})
    return target


def places_in(node):
    """Every `(container, key)` of a tree, but only the first two of a list of plain values."""
    keys = list(node) if isinstance(node, dict) else range(len(node))
    for key in keys:
        is_branch = isinstance(node[key], dict | list)
        if is_branch or key not in range(2, len(node)):
            yield node, key
        if is_branch and "$tensor" not in node[key]:
            yield from places_in(node[key])


ODD_VALUES = [None, True, -1, 0, 1, 10**12, 10**30, 0.5, "", "x", "U999999999", [], [0], ["x"], {}]
TENSOR_EDITS = [
    lambda a: a[..., :-1] if a.ndim else a[None],
    lambda a: a[:1] if a.ndim else a,
    lambda a: a[:0] if a.ndim else a,
    lambda a: a[None],
    lambda a: np.zeros((), a.dtype),
    lambda a: np.zeros((0, 10**12)),
    lambda a: np.zeros((10**12, 0)),
    lambda a: a > 0,
    lambda a: np.ones(a.shape, np.int8),
    lambda a: a.astype(float),
    lambda a: a + 1000 if a.dtype.kind == "i" else a,
]


def an_edit(data):
    def edit(tree, tensors):
        places = list(places_in(tree))
        container, key = places[data.draw(st.randoms(use_true_random=True)).randrange(len(places))]
        node = container[key]
        if data.draw(st.integers(0, 5)) == 5:
            del container[key]
        elif isinstance(node, dict) and "$tensor" in node and data.draw(st.integers(0, 5)) < 5:
            changed = data.draw(st.sampled_from(TENSOR_EDITS))(tensors[node["$tensor"]])
            tensors[node["$tensor"]] = np.array(changed, order="C")
        else:
            container[key] = data.draw(st.sampled_from(ODD_VALUES))

    return edit


def use_run(name, path):
    result = nn.load_result(path)
    assert result.net(result.params, X).shape[-2:] == (len(X), 2)
    if result.posterior:
        assert result.posterior.std(X).shape == (2, len(X), 2)
    assert "Result" in repr(result)
    with suppress(ValueError, FileExistsError):  # It may now be of another method or other data.
        run(name, result, checkpoint=nn.Checkpoint(path))


def use_estimator(path, rows):
    estimators.load(path)
    predictor = nn.load_predictor(path)
    try:
        table = predictor.table(rows)
    except ValueError:  # Its columns may now have other names or kinds.
        return
    assert len(predictor.predict(table)) == len(rows)
    if getattr(predictor, "has_intervals", False):
        assert len(predictor.predict(table, return_std=True)[1]) == len(rows)
        assert len(predictor.predict_quantiles(table, [0.1])) == len(rows)


@pytest.mark.parametrize("name", ["adam", *SOLVERS])
@settings(max_examples=60)
@given(data=st.data())
def test_an_edited_run(folder, tmp_path, name, data):
    with suppress(nn.FormatError):
        use_run(name, edited(folder / name, tmp_path / "edited", an_edit(data)))


class Shift(nn.Layer):
    def __init__(self, by):
        self.by = float(by)

    def forward(self, xp, params, x):
        return x + self.by


@settings(max_examples=200)
@given(data=st.data())
def test_an_edited_network_of_layers(tmp_path, data):
    block = nn.Residual([nn.LayerNorm(), nn.Dense(2, "tanh"), Shift(1)])
    net = nn.Sequential(3, [nn.Dense(2), block], "softmax")
    nn.save(tmp_path / "whole", net, net.init(0))
    path = edited(tmp_path / "whole", tmp_path / "edited", an_edit(data))
    with suppress(nn.FormatError):
        net, params = nn.load(path, layers=[Shift])
        assert net(params, X).shape[-2:] == (len(X), 2)


@pytest.mark.parametrize("name", ["regressor", "classifier", "first release"])
@settings(max_examples=150)
@given(data=st.data())
def test_an_edited_estimator(folder, tmp_path, name, data):
    source, rows = folder / name, TABLE[:3]
    if name == "first release":
        source = STORED / "version_1" / "regressor.safetensors"
        rows = [dict.fromkeys(nn.load_predictor(source).feature_names_in_, 1.0)]
    with suppress(nn.FormatError), warnings.catch_warnings(action="ignore"):
        use_estimator(edited(source, tmp_path / "edited", an_edit(data)), rows)


def test_any_flipped_bit_is_refused_or_changes_nothing(tmp_path):
    path, params = tmp_path / "model", PARAMS.astype(np.float32)
    nn.save(path, NET, params)
    whole, refused = path.read_bytes(), 0
    for place, bit in np.ndindex(len(whole), 8):
        with path.open("r+b") as file:
            file.write(whole[:place] + bytes([whole[place] ^ 1 << bit]))
        try:
            net, found = nn.load(path)
        except nn.FormatError:
            refused += 1
        else:
            assert net == NET
            np.testing.assert_array_equal(found, params, strict=True)
    assert refused > 0.95 * 8 * len(whole)


@pytest.mark.parametrize("name", ["adam", "regressor"])
def test_a_zeroed_half_is_refused(folder, tmp_path, name):
    whole = (folder / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(nn.FormatError, match="is inconsistent"):
        (nn.load if name == "adam" else nn.load_predictor)(tmp_path / name)


@pytest.mark.parametrize(
    "edit",
    [
        lambda tree, tensors: tree["net"].update(sizes=[10**5] * 3),
        lambda tree, tensors: tree["predictor"]["schema"].update(width=10**8, names=None),
        lambda tree, tensors: tree["predictor"]["encoding"]["one_hot"]["counts"].__setitem__(
            0, 10**8
        ),
        lambda tree, tensors: tree["predictor"]["head"]["labels"].update(dtype="(99999999,)f8"),
        lambda tree, tensors: tree["run"]["history"].update(a={"$tensor": "params"}),
        lambda tree, tensors: tensors.update(
            {"predictor.encoding.target.effects.0": np.ones((0, 10**8))}
        ),
    ],
)
def test_a_size_that_the_file_cannot_back_is_refused_before_it_is_allocated(folder, tmp_path, edit):
    path = edited(folder / "classifier", tmp_path / "edited", edit)

    def load():
        with pytest.raises(nn.FormatError, match="is inconsistent"):
            nn.load_predictor(path)

    assert peak_bytes(load) < 10 * path.stat().st_size


@pytest.mark.parametrize("count", [10**9, 2**61])
def test_a_tensor_that_the_file_cannot_back_is_refused(tmp_path, count):
    entry = {"dtype": "F32", "shape": [count], "data_offsets": [0, 4 * count]}
    header = json.dumps({"params": entry}).encode()
    (tmp_path / "model").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(nn.FormatError, match="is cut short"):
        nn.load(tmp_path / "model")


def test_a_tree_that_is_too_deep_is_refused(tmp_path):
    header = {"format": "nn_xp", "format_version": "2", "contents": "[" * 10**6}
    save_file({}, tmp_path / "model", header | {"checksum": archive._checksum(header, {})})
    with pytest.raises(nn.FormatError, match="is inconsistent"):
        nn.load(tmp_path / "model")


def test_a_pickle_holds_the_versioned_tree_and_names_no_inner_class(folder):
    model = estimators.load(folder / "regressor")
    assert b"nn_xp.tabular" not in pickle.dumps(model)
    for change, message in ({"version": 4}, "newer format"), ({"tree": {}}, "inconsistent"):
        state = model.__getstate__()
        state["predictor_"] |= change
        with pytest.raises(nn.FormatError, match=message):
            estimators.MLPRegressor().__setstate__(state)
