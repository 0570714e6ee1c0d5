"""Categories, ordered categories, free text and sets of tags."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nn_xp.sklearn import MLPRegressor, load, save
from nn_xp.tabular.parsing.categories import Category
from nn_xp.tabular.parsing.inference import infer_column
from nn_xp.tabular.parsing.schema import Schema
from nn_xp.tabular.parsing.sources import source_of
from nn_xp.tabular.parsing.text import Text, infer_tags

ROWS = 400
RNG = np.random.default_rng(0)
SETS = [RNG.choice(12, RNG.integers(1, 5), replace=False).tolist() for _ in range(ROWS)]
HAS = np.array([np.isin(np.arange(12), each) for each in SETS])
GRADES = [letter + digit for letter in "ABCDEFG" for digit in "12345"]


def raw(cells):
    return source_of({"c": cells}).column(0)


def inferred(cells, is_declared=False):
    return infer_column(raw(cells), is_declared)


def one_hot(column, cells):
    terms = column.read(raw(cells)).terms[-1]
    return terms.one_hot(terms.size)


def assert_has_the_sets(cells):
    found = one_hot(inferred(cells), cells)
    assert sorted(found.T.tolist()) == sorted(HAS.T.tolist())


@pytest.mark.parametrize(
    "write",
    [
        lambda ids: ",".join(str(101 + i) for i in ids),
        lambda ids: ",".join(str(101 + i) for i in sorted(ids)),
        lambda ids: ",".join(map(str, ids)),
        lambda ids: ",".join(f"{i:03}" for i in ids),
        lambda ids: ", ".join(map(str, ids)),
        lambda ids: ";".join(f"tag{i}" for i in ids),
        lambda ids: "".join(f"tag{i} ; " for i in ids),
        lambda ids: "|".join("abcdefghijkl"[i] for i in sorted(ids)),
        lambda ids: ", ".join(f"Film {'abcdefghijkl'[i]}" for i in sorted(ids)),
        lambda ids: str([f"a, {i}" for i in ids]),
        lambda ids: "{" + ",".join(f"t{i}" for i in ids) + "}",
        lambda ids: [f"tag {i}" for i in ids],
        *(str, list, tuple, set, frozenset, np.array),
    ],
)
def test_lists_are_sets_of_tags(write):
    assert_has_the_sets(list(map(write, SETS)))


@pytest.mark.parametrize(
    "series",
    [
        pl.Series(SETS),
        pl.Series(SETS).cast(pl.List(pl.String)),
        pd.Series(SETS),
        pd.Series(["|".join(map(str, each)) for each in SETS], dtype="category"),
    ],
)
def test_list_columns_of_frames(series):
    assert_has_the_sets(series)


@pytest.mark.parametrize("count", [2, 3])
def test_codes_that_look_like_thousands_but_recur_in_any_place(count):
    rng = np.random.default_rng(0)
    cells = [",".join(map(str, rng.choice(range(101, 121), count))) for _ in range(ROWS)]
    assert inferred(cells).describe() == "set of 20 tags"


def test_lists_that_are_declared_as_codes_are_tags():
    assert inferred(SETS, is_declared=True).describe() == "set of 12 tags"


def test_the_order_spaces_and_container_of_tags_do_not_matter():
    column = inferred([";".join(f"tag{i}" for i in each) for each in SETS])
    same = ["tag1;tag4", " TAG4 ; tag1;", "tag4;tag1;tag1;new", ["tag4", "tag1"], {"tag1", "tag4"}]
    found = one_hot(column, [*same, [], None])
    assert (found[:5] == found[0]).all()
    assert found.sum(axis=1).tolist() == [2] * 5 + [0, 0]
    assert "are new" in column.read(raw(["tag1,tag4"] * 20)).doubt


def test_tags_are_learnt_and_stored(tmp_path):
    X, y = pd.DataFrame({"tags": SETS, "x": 1.0}), HAS @ np.linspace(-3, 3, 12)
    save(tmp_path / "model", MLPRegressor(n_networks=2, random_state=0).fit(X[:300], y[:300]))
    model = load(tmp_path / "model")
    assert model.score(X[300:], y[300:]) > 0.95
    assert_allclose(
        model.predict({"tags": [3, 7], "x": 1}), model.predict([{"tags": "7,3", "x": 1}])
    )


@pytest.mark.parametrize("rows", [30, 3000])
@pytest.mark.parametrize(
    "write",
    [
        lambda r: f"{r(10**7):,}",
        lambda r: f"{10**8 + r(9 * 10**8):,}",
        lambda r: f"{500 + 1000 * r(9):,}",
        lambda r: f"${100 * r(50):,}.00",
        lambda r: f"{1 + r(99)},{r(100):02},{r(1000):03}",
        lambda r: f"{r(10)},{r(10)}",
        lambda r: f"{r(99)},{r(99)} kg",
        lambda r: f"{r(9)},{r(9)} x {r(9)},{r(9)}",
        lambda r: f"{r(256)},{r(256)},{r(256)}",
        lambda r: f"{r(90) / 10}, {r(90) / 10}",
        lambda r: f"({r(20)}, {20 + r(20)})",
        lambda r: f"Smith{r(40)}, John{r(40)}",
        lambda r: f"Town{r(9)}, Land{r(3)}",
        lambda r: f"we liked part {r(5)} of it, we liked part {r(5)} of it",
        lambda r: f"{['agree', 'disagree'][r(2)]}; {['mildly', 'strongly'][r(2)]}",
    ],
)
def test_other_separators_make_no_tags(write, rows):
    draw = np.random.default_rng(0).integers
    assert infer_tags(raw([write(draw) for _ in range(rows)])) is None


@pytest.mark.parametrize("form", [list, np.array, lambda row: (row > 0).astype(int).tolist()])
def test_vectors_are_refused_with_advice(form):
    rows = list(map(form, RNG.normal(size=(50, 4))))
    with pytest.raises(ValueError, match=r"column 'c'.*give each entry a column"):
        MLPRegressor().fit({"c": rows}, np.arange(50))


@pytest.mark.parametrize("code", ["1e2345678", "201503E412", "1e-2345678", "9" * 5000])
def test_a_code_that_looks_like_a_huge_number(code):
    column = inferred([code, 1, 2] * 10, is_declared=True)
    assert one_hot(column, [code, "2e2345678", 1.0]).sum(axis=1).tolist() == [1, 0, 1]


def test_names_of_two_words_are_a_category():
    names = [f"{first} {second}" for first in ("San", "New") for second in "abcde"]
    names += [f"Town{letter}" for letter in "abcdefghijklmnopqrst"]
    assert inferred(names * 4).describe() == "category of 30"
    products = [f"{a} {b}" for a in ("red", "tan", "big", "old", "new") for b in "uvwxyz"]
    assert isinstance(inferred(products * 4), Text)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_an_ordered_category_uses_its_order(library, tmp_path):
    rng = np.random.default_rng(0)
    ranks = rng.integers(34, size=1000)
    cells, y = [GRADES[rank] for rank in ranks], rng.normal(0.3 * ranks, 0.3)
    X = pd.DataFrame({"c": pd.Categorical(cells, GRADES, ordered=True)})
    X = X if library == "pandas" else pl.DataFrame({"c": cells}, {"c": pl.Enum(GRADES)})
    save(tmp_path / "model", MLPRegressor(n_networks=2, random_state=0).fit(X, y))
    found = load(tmp_path / "model").predict({"c": ["A1", "g4", "G5"]})
    assert_allclose(found, [0, 9.9, 10.2], atol=0.6)


def test_the_ranks_of_an_ordered_category():
    column = inferred(pd.Series(pd.Categorical(["b", "a", None] * 5, [3, "b", "A", "a"], True)))
    reading = column.read(raw(["3.0", "b", "A", "a", "new", None]))
    assert_array_equal(reading.numbers, [[0, 1, 2, 3, np.nan, np.nan]])
    assert not reading.terms


@pytest.mark.parametrize(
    "damage",
    [
        {"seen": 3},
        {"ranks": np.zeros(2)},
        {"levels": [], "ranks": np.zeros(1)},
        {"aliases": [["#1", "#2"]]},
    ],
)
def test_inconsistent_stored_fields_are_refused(damage):
    column = inferred(pd.Series(pd.Categorical(["a", "b"] * 5, ordered=True)))
    with pytest.raises(ValueError, match="expected"):
        replace(column, **damage)


def test_new_levels_and_words_come_after_the_old_ones():
    old = {
        "city": ["Oslo", "Rome"] * 30,
        "note": [f"good old thing {i}" for i in range(60)],
        "tags": ["a|b", "b|c", "c"] * 20,
        "x": np.arange(60.0),
    }
    new = old | {
        "city": ["OSLO", "Bern", "Bern", None] * 14 + ["Riga"] * 4,
        "note": [f"good new thing {i}" for i in range(60)],
        "tags": ["a|d"] * 60,
    }
    rows, old, new = np.arange(60), source_of(old), source_of(new)
    schema = Schema.inferred(old, rows, ())
    longer = schema.extended(new, rows)
    assert schema.extended(old, rows) is schema
    assert longer.extended(new, rows) is longer
    assert np.subtract(longer.layout.term_sizes, schema.layout.term_sizes).tolist() == [3, 3, 1]
    for before, after in zip(schema.read(old).terms, longer.read(old).terms, strict=True):
        assert_array_equal(before.indices, after.indices)
    assert longer.read(new).terms[0].one_hot(5).sum(axis=0).tolist() == [14, 0, 28, 14, 4]


@pytest.mark.parametrize("piece", ["1,", "a;", '"', "[ '", "1", "a b, ", "\u0301", "1,111"])
def test_a_long_cell_is_a_new_level(piece):
    """A parser that took quadratic time would not end."""
    cells = ["[" + piece * 200_000 + "x]", piece * 200_000 + "x", "a,b", "1,2"]
    infer_tags(raw(cells))
    (terms,) = Category.fitted(raw(cells[2:]).cells).read(raw(cells)).terms
    assert terms.rows.tolist() == [2, 3]


def test_a_message_quotes_a_long_cell_in_short():
    long = "x" * 10**7
    assert len(inferred(["a", "b"] * 5).read(raw([long] * 10)).doubt) < 200
    with pytest.raises(ValueError, match=r"^expected text such as .{,200}$"):
        inferred([long[:10_000]] * 5, is_declared=True).read(raw(np.arange(3)))
