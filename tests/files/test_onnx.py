"""ONNX Runtime gives an exported model's own answers."""

import hashlib
import json
import pickle
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from helpers import ACTIVATIONS, EXPECTS_IDENTIFIERS, STORED, mixed_table, problem
from numpy.testing import assert_allclose, assert_array_equal

import nn_xp as nn
from nn_xp.sklearn import MLPClassifier, MLPRegressor, to_onnx

pytestmark = pytest.mark.filterwarnings(EXPECTS_IDENTIFIERS)
QUICK = {"max_iter": 4, "n_networks": 3, "hidden_layer_sizes": (8, 8), "random_state": 0}
SOFTSIGN = nn.Activation(
    "softsign", lambda xp, z: z / (1 + xp.abs(z)), lambda xp, z, a: (1 - xp.abs(a)) ** 2
)


def session_of(model):
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString())


def fed(session, X):
    """As a service would, from the table of inputs in docs/serving.md."""
    if not isinstance(X, pd.DataFrame):
        return {"X": np.asarray(X, float)}
    feed = {}
    for each in session.get_inputs():
        column = X[each.name]
        if each.type == "tensor(string)":
            feed[each.name] = np.where(column.isna(), "", column.astype(str))
            continue
        if column.dtype.kind == "M":
            column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
        if column.dtype.kind == "m":
            column = column.dt.total_seconds()
        feed[each.name] = column.to_numpy(float, na_value=np.nan)
    return feed


def assert_same(model, X, levels=None, given=None, is_plain=True):
    session = session_of(to_onnx(model, levels))
    if isinstance(model, MLPClassifier):
        expected = [model.predict(X), model.predict_proba(X)]
    elif not model.predictor_.has_intervals:
        expected = [model.predict(X)]
    else:
        expected = [*model.predict(X, return_std=True)]
        expected += [model.predict_quantiles(X, levels)] if levels else []
    given = X if given is None else given
    feeds = [(slice(None), model.onnx_inputs(X))]
    feeds += [(rows, fed(session, given[rows])) for rows in (slice(None), slice(1, 2)) if is_plain]
    for rows, feed in feeds:
        found = session.run(None, feed)
        for ours, theirs, port in zip(expected, found, session.get_outputs(), strict=True):
            assert port.shape == ["rows", *ours.shape[1:]]
            if port.name.startswith("label"):
                assert_array_equal(theirs, ours[rows])
            else:
                tol = 1e-9 if ours.dtype == float and not model.encoder_.sparse else 1e-4
                assert_allclose(theirs, ours[rows], tol, tol * np.abs(ours).mean())
    assert_same_in_float32(model, X, levels, expected[isinstance(model, MLPClassifier) :])
    return session


def assert_same_in_float32(model, X, levels, expected):
    graph = to_onnx(model, levels, "float32")
    assert [each.domain for each in graph.opset_import] == [""]
    assert "If" not in {node.op_type for node in graph.graph.node}
    typed = onnx.shape_inference.infer_shapes(graph, check_type=True).graph
    values, kinds = [*typed.input, *typed.value_info, *typed.output], onnx.TensorProto
    found = {each.type.tensor_type.elem_type for each in values}
    assert found <= {kinds.FLOAT, kinds.INT64, kinds.BOOL}
    answers = session_of(graph).run(None, model.onnx_inputs(X, "float32"))
    for ours, theirs in zip(expected, answers, strict=True):
        tol = 1e-3 if model.result_.posterior else 1e-4  # Its variance sums terms that cancel.
        assert_allclose(theirs, ours, tol, 1e-5 * np.abs(expected[0]).mean())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("activation", "output"),
    [*((each, each) for each in [*ACTIVATIONS, SOFTSIGN]), ("relu", "softmax")],
)
def test_a_network(activation, output, dtype):
    net, params, x, *_ = problem(activation, output)
    params, x = params.astype(dtype), x.astype(dtype)
    (found,) = session_of(nn.to_onnx(net, params)).run(["y"], {"x": x})
    tol = 1e-12 if dtype == "float64" else 1e-5
    assert_allclose(found, net(params, x), tol, tol, strict=True)


def test_a_stack_from_any_device(on):
    net, _, x, *_ = problem(output="softmax")
    params = on(net.init(0, members=3))
    session = session_of(nn.to_onnx(net, params))
    assert session.get_outputs()[0].shape == [3, "rows", 2]
    on.assert_close(net(params, on(x)), session.run(None, {"x": x.astype(on.precision)})[0])


@pytest.mark.parametrize("value", [lambda xp, z: np.tanh(z), lambda xp, z: z if z.max() else -z])
def test_an_activation_that_cannot_be_traced_is_named(value):
    net = nn.MLP((2, 3, 1), nn.Activation("odd", value, lambda xp, z, a: 1.0))
    with pytest.raises(ValueError, match="activation 'odd': expected functions of `xp`"):
        nn.to_onnx(net, net.init(0))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "nn_xp.backend.onnx", raising=False)
    monkeypatch.setitem(sys.modules, "ndonnx", None)
    with pytest.raises(ImportError, match="extra `onnx`"):
        nn.to_onnx(nn.MLP((1, 1)), [0, 1])


@pytest.fixture(scope="module")
def tables():
    """Rows to fit on, their targets, and rows with gaps, new values and later dates."""
    (X, y), (new, _) = mixed_table(1500), mixed_table(300, seed=1)
    new["city"] = new["city"].astype(object)
    new.loc[::7, ["city", "shop"]] = "Atlantis"
    new.loc[::5, "code"] = 77
    new.loc[::3, "size"] *= 40
    new.loc[::4, ["day", "moment"]] += pd.Timedelta(days=3000)
    for place, name in enumerate(new):
        new[name] = new[name].where(np.arange(len(new)) % 13 != place)
    return X, y, new


@pytest.mark.parametrize(
    ("settings", "targets"),
    [
        ({}, lambda y: y),
        ({"activation": SOFTSIGN, "loss": "huber"}, lambda y: np.c_[y, 1e6 + y**2]),
        ({"loss": "poisson"}, lambda y: np.round(np.abs(y))[:, None]),
        ({"solver": "lbfgs", "early_stopping": False}, lambda y: y),
    ],
)
def test_a_regressor_on_a_raw_table(tables, settings, targets):
    X, y, new = tables
    model = MLPRegressor(categorical_features=["code"], **QUICK | settings).fit(X, targets(y))
    assert model.encoder_.target.effects[1].any()
    session = assert_same(model, new, [0.01, 0.5, 0.9] if "solver" not in settings else None)
    assert [each.name for each in session.get_inputs()] == list(X)
    strings = [each.name for each in session.get_inputs() if each.type == "tensor(string)"]
    assert strings == ["city", "shop", "id"]


@pytest.mark.parametrize(
    "targets",
    [
        lambda y: y > 0,
        lambda y: np.array(["low", "mïd", 'hi"gh'])[np.digitize(y, [-1, 1])],
        lambda y: 10 * np.digitize(y, [-1, 1]) - 3,
        lambda y: np.c_[y > 0, y > 1].astype(int),
    ],
)
def test_a_classifier_on_a_raw_table(tables, targets):
    X, y, new = tables
    model = MLPClassifier(**QUICK).fit(X, targets(y))
    metadata = assert_same(model, new).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == model.classes_.tolist()


@pytest.mark.parametrize("settings", [{}, {"loss": "poisson"}, {"encoding": "robust"}])
def test_a_bayesian_fit(tables, settings):
    X, y, new = tables
    columns, y = ["size", "city"], np.c_[y, y**2][:60].clip(0).round()
    model = MLPRegressor(solver="bayesian", **QUICK | settings).fit(X[columns][:60], y)
    assert_same(model, new[columns], [0.1, 0.9])


def test_a_gaussian_process(tables):
    X, y, new = tables
    columns, model = ["size", "city"], MLPRegressor(solver="bayesian", random_state=0)
    assert_same(model.fit(X[columns][:40], np.c_[y, y**2][:40]), new[columns], [0.1, 0.9])
    exact = np.linspace(0, 1, 30)[:, None]
    with pytest.raises(ValueError, match=r"^dtype: expected 'float64'.* would round this fit"):
        to_onnx(model.fit(exact, exact[:, 0] ** 3), dtype="float32")


@pytest.mark.parametrize("settings", [{}, {"hidden_layer_sizes": (3,), "n_networks": 1}])
def test_inputs_that_float32_cannot_tell_apart_are_refused(settings):
    x = np.random.default_rng(0).random((30, 2))
    model = MLPRegressor(solver="bayesian", encoding=None, random_state=0, **settings)
    with pytest.raises(ValueError, match=r"^dtype: expected 'float64', or a fit with an encoding"):
        to_onnx(model.fit(x + 1e6, x[:, 0] + np.arange(30) % 2 / 10), dtype="float32")


@pytest.mark.parametrize("width", [3, 30])
def test_a_posterior_of_fewer_or_more_parameters_than_rows(width):
    X = np.random.default_rng(0).normal(5, 2, size=(60, 2)).astype(np.float32)
    model = MLPRegressor((width,), solver="bayesian", encoding=None, random_state=0)
    assert_same(model.fit(X[:40], np.random.default_rng(1).normal(np.sin(X[:40, 0]), 0.2)), X)


@pytest.mark.parametrize("columns", [["city"], ["shop"], ["day"], ["size"]])
def test_one_kind_of_column_alone(tables, columns):
    X, y, new = tables
    assert_same(MLPRegressor(**QUICK).fit(X[columns], y), new[columns], [0.2])


@pytest.mark.parametrize("settings", [{}, {"encoding": None}, {"categorical_features": [1]}])
def test_a_matrix_is_one_input(settings):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=300), rng.integers(4, size=300) / 10].astype(np.float32)
    model = MLPRegressor(**QUICK | settings).fit(X, rng.normal(X.sum(axis=1)))
    session = assert_same(model, X if "encoding" in settings else np.r_[X, [[np.inf, 0]]])
    means = session.run(["mean"], {"X": [[np.inf, 0], [np.nan, 0], [0, 0]]})[0]
    assert np.isnan(means).tolist() == ["encoding" in settings] * 2 + [False]


def test_a_wide_sparse_model_takes_a_dense_matrix():
    X = scipy.sparse.random_array((400, 300), density=0.05, format="csr", rng=0)
    model = MLPRegressor(**QUICK).fit(X, X @ np.arange(300) / 100)
    assert_same(model, X[:20], given=X[:20].toarray())


def test_columns_without_names_are_numbered():
    rows = [[i / 7, "ab"[i % 2]] for i in range(50)]
    model = MLPRegressor(**QUICK).fit(rows, np.arange(50))
    assert_same(model, rows, given=pd.DataFrame(rows, columns=["x0", "x1"]))


def test_spellings_of_a_category_match_as_in_python():
    cities = [" New  York", "nEw york", "\N{FULLWIDTH LATIN CAPITAL LETTER O}slo", "Oslo", None]
    X = pd.DataFrame({"city": cities * 20, "kind": pd.Categorical([1, 2, 7, 7, None] * 20)})
    model = MLPRegressor(**QUICK).fit(X, np.arange(100) % 5)
    cities += ["NEW YORK ", "oslo", "N/A", "New", "New York City", "Oslo Oslo", " "]
    kinds = ["1", "2.0", "7", "", "nan", "True", "8", "7", "7", "7", "7", "7"]
    assert_same(model, pd.DataFrame({"city": cities, "kind": kinds}))


def test_any_white_space_around_a_level():
    X = pd.DataFrame({"city": ["Oslo", "Rio de Janeiro", "Rome", None] * 20})
    model = MLPRegressor(**QUICK).fit(X, np.arange(80) % 4)
    cities = [f"Oslo{space}" for space in ("\r", "\t", "\xa0", "\r\n", " \t\t ")]
    cities += ["\tOslo", "Rio\xa0de\xa0Janeiro\xa0", "\t", "", "Os\tlo", "Oslo\tRome"]
    for rows in cities, ["", ""]:
        assert_same(model, pd.DataFrame({"city": rows}))


def test_a_rare_level_is_given_as_its_digest():
    X = pd.DataFrame({"city": ["Oslo"] * 37 + ["Å  i Lofoten"] * 3, "code": [1] * 38 + [77] * 2})
    model = MLPRegressor(categorical_features=["code"], **QUICK).fit(X, np.arange(40))
    session = assert_same(model, X, is_plain=False)
    assert all("SHA-256" in each.doc_string for each in to_onnx(model).graph.input)
    texts = "oslo", "å i lofoten", "1", "77"
    digests = [hashlib.sha256(text.encode()).hexdigest()[:13] for text in texts]
    feed = {"city": ["#" + d for d in digests[:2]], "code": [int(d, 16) for d in digests[2:]]}
    assert_allclose(session.run(["mean"], feed)[0], model.predict(X.iloc[[0, -1]]))

    codes = X[["code"]].to_numpy()
    model = MLPRegressor(categorical_features=[0], **QUICK).fit(codes, np.arange(40))
    assert_same(model, codes, is_plain=False)
    assert "SHA-256" in to_onnx(model).graph.input[0].doc_string


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_an_ordered_category_is_text(library):
    order, cells = ["low", "mid", "high", "top"], ["low", "mid", "high", None] * 20
    X = pd.DataFrame({"grade": pd.Categorical(cells, order, ordered=True)})
    X = X if library == "pandas" else pl.DataFrame({"grade": cells}, {"grade": pl.Enum(order)})
    model = MLPRegressor(**QUICK).fit(X, np.arange(80) % 4)
    assert_same(model, pd.DataFrame({"grade": ["LOW", "high", "other", None]}))
    assert_same(model, pd.DataFrame({"grade": order}), is_plain=False)


@pytest.mark.parametrize("write", ["{}5 - {}00".format, "POINT ({}.5 {}.25)".format])
def test_several_numbers_in_a_cell(write):
    cells = [write(1 + i % 7, 1 + i % 11) if i % 9 else f"{1 + i % 7} km" for i in range(300)]
    X = pd.DataFrame({"span": [None, *cells[1:]]})
    assert_same(MLPRegressor(**QUICK).fit(X, np.arange(300) % 7), X, is_plain=False)


def test_an_empty_column_takes_any_number():
    X = pd.DataFrame({"x": np.arange(40.0), "empty": np.nan})
    with pytest.warns(UserWarning, match="column 'empty'"):
        model = MLPRegressor(**QUICK).fit(X, X["x"])
    assert_same(model, X.assign(empty=3.0))
    assert_same(model, X.assign(empty="text"), is_plain=False)


def test_tags_are_refused_by_name():
    X = pd.DataFrame({"tags": [["a", "b"], ["b"]] * 20})
    with pytest.raises(ValueError, match=r"column 'tags'.*a set of tags"):
        to_onnx(MLPRegressor(**QUICK).fit(X, np.arange(40)))


def test_odd_names_of_columns_stay_as_they_are():
    names = ["mean", "mean_", "a b/ü:0", '"', "port0", "_port1", "__Add_0_C", "rows", "X", "\n"]
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, len(names))), columns=names)
    session = assert_same(MLPRegressor(**QUICK).fit(X, X["X"]), X)
    assert [each.name for each in session.get_inputs()] == names
    assert [each.name for each in session.get_outputs()] == ["mean__", "std"]


@pytest.mark.parametrize("zone", ["Australia/Lord_Howe", "UTC", "Etc/GMT+3", "+05:30", "CET"])
def test_zoned_times_are_unix_times(zone):
    times = pd.date_range("2021-09-20", periods=1500, freq="30min", tz="UTC").tz_convert(zone)
    X = pd.DataFrame({"t": times})
    assert_same(MLPRegressor(**QUICK).fit(X, times.hour), X)


def test_a_decomposed_accent_is_its_level():
    X = pd.DataFrame({"city": ["Málaga", "Oslo"] * 20})
    model = MLPRegressor(**QUICK).fit(X, np.arange(40) % 2)
    assert_same(model, pd.DataFrame({"city": ["Ma\u0301laga", "MA\u0301LAGA", "Malaga"]}))


def test_onnx_inputs_reads_cells_as_predict_does():
    times = pd.date_range("2021-03-20", periods=500, freq="h", tz="dateutil/Europe/Oslo")
    X = pd.DataFrame({"price": [f"${i},100.50" for i in range(1, 501)], "zoned": times})
    X = X.assign(day=times.strftime("%m/%d/%Y"), city=["Oslo", "Rome"] * 250, code=[1, 5] * 250)
    model = MLPRegressor(categorical_features=["code"], **QUICK).fit(X, times.hour)
    in_utc = X.assign(zoned=times.tz_convert("UTC"))
    assert_allclose(model.predict(in_utc), model.predict(X))
    new = X.assign(
        zoned=times.tz_localize(None), city=["oSLO", None] * 250, code=["5", "?", "x", None] * 125
    )
    new.loc[3, ["price", "zoned", "day"]] = None
    for each in X, in_utc, new:
        assert_same(model, each, is_plain=False)


def test_what_onnx_cannot_express_is_refused_by_name():
    X = pd.DataFrame(
        {
            "review": [f"very {['good', 'bad'][i % 2]} thing {i}" for i in range(60)],
            "": np.arange(60.0),
            "fine": np.arange(60.0),
        }
    )
    with pytest.raises(ValueError, match=r"(?s)'review'.*free text.*''.*name") as caught:
        to_onnx(MLPRegressor(**QUICK).fit(X, X["fine"]))
    assert "fine" not in str(caught.value)


@pytest.mark.parametrize("name", ["regressor", "classifier", "bayesian"])
def test_a_model_of_the_first_release(name):
    model = pickle.loads((STORED / "version_1" / f"{name}.pickle").read_bytes())
    X = {"size": [1, np.nan, -9, 3], "age": [11, 12, 0, 50.0], "colour": ["red", "RED", None, "x"]}
    assert_same(model, pd.DataFrame(X))


def test_a_level_of_many_words_makes_a_small_graph():
    X = pd.DataFrame({"c": [" ".join(["word"] * 1000), "b"] * 50})
    model = MLPRegressor(**QUICK).fit(X, np.arange(100) % 2)
    assert_same(model, X)
    assert len(to_onnx(model).graph.node) < 1500


@pytest.mark.filterwarnings("ignore:X, column")
def test_columns_of_one_kind_share_their_nodes_and_keep_their_own_values():
    rng, rows = np.random.default_rng(0), 300

    def dates(start, days, zone=None):
        return pd.Timestamp(start, tz=zone) + pd.to_timedelta(
            rng.integers(24 * days, size=rows), "h"
        )

    X = pd.DataFrame(
        {
            "recent": dates("2015-01-01", 1000),
            "short": rng.choice(["a", "b", None], rows),
            "brief": dates("2015-01-01", 20),
            "long": rng.choice(["a b c d e", "b"], rows),
            "old": dates("1920-01-01", 1000, "Europe/Oslo"),
            "other": rng.choice(["c", "b", None], rows),
        }
    )
    model = MLPRegressor(**QUICK).fit(X, rng.normal(size=rows) + (X["other"] == "b"))
    X.loc[:5, "recent"] = pd.Timestamp("1920-06-01")  # A placeholder here, and a date in "old".
    session = assert_same(model, X)
    assert session.run(["mean"], fed(session, X[:0]))[0].shape == (0,)
    assert [node.op_type for node in to_onnx(model).graph.node].count("RegexFullMatch") == 2


def test_a_float32_graph_can_be_fed_from_its_metadata():
    grade = pd.Categorical(list("ABC") * 40, list("CBA"), ordered=True)
    X = pd.DataFrame({"size": 1e9 + np.arange(120), "grade": grade, "city": ["Oslo", None] * 60})
    model = MLPRegressor(**QUICK).fit(X, np.arange(120) / 9 + grade.codes + np.arange(120) % 2)
    graph = to_onnx(model, dtype="float32")
    parts = json.loads({each.key: each.value for each in graph.metadata_props}["inputs"])
    new = X[:4].assign(size=[np.inf, -np.inf, np.nan, 1e9 + 7])

    def fed_by_hand(row):
        for part in parts["numbers"]:
            cell = part["ranks"][row[part["column"]]] if "ranks" in part else row[part["column"]]
            yield (cell - part["centre"]) / part["scale"]
        for part in parts["levels"]:
            yield part["levels"].index(None if pd.isna(cell := row[part["column"]]) else cell)
        yield from [-1] * len(parts["keys"])

    x = np.float32([list(fed_by_hand(row)) for row in new.to_dict("records")])
    assert_allclose(session_of(graph).run(["mean"], {"X": x})[0], model.predict(new), 1e-4)
