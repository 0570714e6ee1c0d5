"""Containers, the names of their columns, and columns that give no input."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import peak_bytes
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline

from nn_xp.sklearn import MLPRegressor
from nn_xp.tabular.parsing.cells import text_of
from nn_xp.tabular.parsing.schema import Schema
from nn_xp.tabular.parsing.sources import source_of

X = np.random.default_rng(0).normal(size=(60, 3))
Y = X @ [1, 2, 3]


def quick():
    return MLPRegressor((4,), n_networks=1, max_iter=2, random_state=0)


@pytest.mark.parametrize("names", [[2021, 2022, 2023], [0, 1, 2], [2, 0, 1], [0.5, 1.5, 2.5]])
def test_names_that_are_no_strings_are_matched(names):
    frame = pd.DataFrame(X, columns=names)
    model = pickle.loads(pickle.dumps(quick().fit(frame, Y)))
    expected, other = model.predict(X), frame[names[::-1]]
    rows = [row for _, row in other.iterrows()]
    for same in frame, other, other.to_dict("list"), other.to_dict("records"), rows:
        assert_allclose(model.predict(same), expected)
    assert not hasattr(model, "feature_names_in_")


def test_an_array_and_a_frame_of_default_names_are_interchangeable():
    model, frame = quick().fit(X, Y), pd.DataFrame(X)
    for same in frame, frame[[2, 0, 1]], frame.set_axis([7, 8, 9], axis=1):
        assert_allclose(model.predict(same), model.predict(X))
    model = quick().fit(frame.set_axis([7, 8, 9], axis=1), Y)
    assert_allclose(model.predict(frame), model.predict(X))
    with pytest.raises(ValueError, match=r"none named \['9'\]"):
        model.predict(frame.set_axis([7, 8, 10], axis=1))


def test_the_rows_of_a_dict_of_dicts_are_matched_by_key():
    source = source_of({"a": {"x": 1, "y": 2}, "b": {"z": 5, "y": 4, "x": 3}})
    assert [each.values.tolist() for each in source.columns] == [[1, 2, None], [3, 4, 5]]


def test_a_list_beside_single_cells_is_refused_where_no_tags_were():
    model = quick().fit({"city": ["a", "b"] * 30, "x": Y}, Y)
    with pytest.raises(ValueError, match="column 'city': expected single values, found a list"):
        model.predict({"city": ["a", "b"], "x": 1.0})


def test_the_memory_of_a_list_of_rows_follows_its_text():
    rows = [[1.5] * 9 + ["a"] for _ in range(20_000)]
    rows[7][9] = "x" * 10_000
    assert peak_bytes(lambda: source_of(rows)) < 20e6


@pytest.mark.parametrize(
    "empty",
    [
        *(pd.Series([None] * 60, dtype=kind) for kind in (float, object, "Int64", "category")),
        *(pd.Series([None] * 60, dtype=kind) for kind in ("M8[ns]", "m8[ns]", "string")),
        *(pl.Series([None] * 60, dtype=kind) for kind in (pl.Null, pl.Date, pl.List(pl.Int8))),
        ["", "n/a"] * 30,
    ],
)
def test_an_empty_column_is_named_and_ignored(empty):
    with pytest.warns(UserWarning, match=r"no input from column 'c' \(ignored, as it is empty\)"):
        model = quick().fit({"x": Y, "c": empty}, Y)
    for later in ["text"] * 60, Y, [["tag"]] * 60:
        assert_array_equal(*(model.predict({"x": Y, "c": each}) for each in (later, empty)))


def test_an_empty_column_of_a_matrix_is_named():
    with pytest.warns(UserWarning, match=r"no input from column 3 \(ignored, as it is empty\)$"):
        quick().fit(np.c_[X, np.full(60, np.nan), np.r_[np.nan, Y[1:]]], Y)


def test_a_stream_may_fill_an_empty_column_later():
    schema = Schema.inferred(source_of({"c": [None] * 9}), np.arange(9), (), is_stream=True)
    assert schema.read(source_of({"c": 3})).numbers.tolist() == [[3]]


def test_one_warning_at_the_users_line_names_the_columns_without_input():
    table = pd.DataFrame({"x": Y, "same": 1.0, "id": [f"u{i}" for i in range(60)], "none": None})
    with pytest.warns(UserWarning, match="'id' .*hardly repeat.*'none' .*empty") as caught:
        make_pipeline(quick()).fit(table, Y)
    assert [each.filename for each in caught] == [__file__]
    assert "same" not in str(caught[0].message)


def test_series_in_a_dict_are_matched_by_their_index():
    a = pd.Series([3.0, 1.0, 2.0])
    source = source_of({"a": a, "sorted": a.sort_values(), "index": pd.Index(a)})
    np.testing.assert_array_equal([source.column(i).values for i in range(3)], [a] * 3)


def mixed_columns(rows):
    rng = np.random.default_rng(0)

    def drawn(*cells):
        return [cells[i] for i in rng.integers(len(cells), size=rows)]

    return {
        "float": drawn(0.1, -2.0, 1e-9, None),
        "whole": drawn(1, 2, 30),
        "truth": drawn(True, False),
        "text": drawn("a", " a", "b", "", None),
        "code": drawn(2**60 + 1, 2**60 + 2, None),
    }


def in_pandas(columns, text):
    types = {"float": float, "whole": int, "truth": bool, "text": text, "code": "category"}
    return pd.DataFrame({name: pd.Series(columns[name], dtype=types[name]) for name in columns})


CONTAINERS = {
    "objects": lambda columns: in_pandas(columns, object),
    "str": lambda columns: in_pandas(columns, "str"),
    "string": lambda columns: in_pandas(columns, "string").astype({"float": "Float64"}),
    "category": lambda columns: in_pandas(columns, pd.CategoricalDtype(["z", "b", "", " a", "a"])),
    "polars": pl.DataFrame,
    "categorical": lambda columns: pl.DataFrame(columns).cast({"text": pl.Categorical}),
    "records": lambda columns: pl.DataFrame(columns).to_dicts(),
    "rows": lambda columns: pl.DataFrame(columns).rows(),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("rows", [slice(1), slice(3, 4), slice(5, 6), slice(50), slice(None)])
def test_every_container_and_length_is_read_as_its_text_would_be(container, rows):
    columns = mixed_columns(5000)
    texts = {name: [text_of(cell) for cell in cells] for name, cells in columns.items()}
    schema = Schema.inferred(source_of(columns), np.arange(5000), [4])
    expected = schema.read(source_of({name: cells[rows] for name, cells in texts.items()}))
    source = source_of(CONTAINERS[container](columns)[rows])
    found = schema.read(source)
    assert_array_equal(found.numbers, expected.numbers)
    np.testing.assert_equal(found.terms, expected.terms)
    assert source.column(3).cells.distinct == list(dict.fromkeys(texts["text"][rows]))


def test_an_integer_beyond_a_double_is_a_stray():
    schema = Schema.inferred(source_of({"x": Y}), np.arange(60), ())
    with pytest.warns(UserWarning, match="such cells are read as missing"):
        assert_array_equal(schema.read(source_of({"x": [1, 10**400]})).numbers, [[1], [np.nan]])
