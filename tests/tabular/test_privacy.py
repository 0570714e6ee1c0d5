"""No rare cell or word can be read from a stored model, and yet each one still matches."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from nn_xp.sklearn import MLPRegressor, load, save, to_onnx
from nn_xp.tabular.parsing.categories import Category
from nn_xp.tabular.parsing.cells import cells_of
from nn_xp.tabular.parsing.inference import infer_column
from nn_xp.tabular.parsing.sources import Raw

ROWS = 100
SECRETS = "zanzibar", "90210777", "quokka", "xylophone", "wombat", "narwhal", "common  town"


def vector(cells):
    return np.fromiter(cells, object)


def rare_then(rare, common):
    return [*rare, *(common[i % len(common)] for i in range(ROWS - len(rare)))]


TABLE = pd.DataFrame(
    {
        "city": rare_then(["Zanzibar"] * 4 + ["Common  Town"], ["Common Town", "Oslo"]),
        "zip": rare_then([90210777] * 2, [1, 2]),
        "grade": pd.Categorical(rare_then(["quokka"], "ab"), ["a", "quokka", "b", "narwhal"], True),
        "note": rare_then(
            ["has xylophone fever"] * 4 + ["no xylophone here", "my xylophone here"],
            [f"all is well {i}" for i in range(60)],
        ),
        "tags": rare_then([["wombat", "a"]] * 3, [["a", "b"], ["b"]]),
    }
)


def fitted(table):
    model = MLPRegressor((4,), max_iter=2, categorical_features=["zip"], random_state=0)
    return model.fit(table, np.arange(ROWS))


def test_no_stored_form_holds_a_rare_cell(tmp_path):
    model, exportable = fitted(TABLE), fitted(TABLE[["city", "zip", "grade"]])
    expected = model.predict(TABLE)  # This fills the caches, which a predictor's pickle has.
    save(tmp_path / "model", model)
    forms = [(tmp_path / "model").read_bytes(), *map(pickle.dumps, (model, model.predictor_))]
    for form in *forms, to_onnx(exportable).SerializeToString():
        assert b"Oslo" in form
        assert not [secret for secret in SECRETS if secret.encode() in form.lower()]
        assert np.float64(90210777).tobytes() not in form
    assert_allclose(load(tmp_path / "model").predict(TABLE), expected)


@pytest.mark.parametrize("count", [1, 4, 5])
@pytest.mark.parametrize(
    ("level", "same"),
    [
        ("Málaga", ["MA\u0301LAGA ", "málaga"]),
        ("007", [7, "7.0"]),
        ("True", [True, "TRUE"]),
        (0.1, [float(np.float32(0.1)), "0.10"]),
        (datetime.date(2020, 1, 2), ["2020-01-02T00:00", np.datetime64("2020-01-02")]),
        ("2020-01-02T01:00+01:00", ["2020-01-02T00:00Z"]),
        (datetime.timedelta(days=2), ["2 days 00:00:00"]),
        ("NA", [None, "?"]),
    ],
)
def test_a_rare_level_matches_as_a_common_one_does(level, same, count):
    category = Category.fitted(cells_of(vector(["other"] * 9 + [level] * count)))
    cells = cells_of(vector([level, *same, "new"]))
    assert category.places(cells)[cells.codes].tolist() == [1] * (1 + len(same)) + [-1]
    assert len(category.plain) == 1 + (count == 5 or level == "NA")


def test_rare_levels_that_are_nearly_alike_stay_apart():
    cells = cells_of(vector(["007"] * 5 + ["7", "07", "Aa", "aA", "aa", "1.1", "1.10"]))
    assert sorted(Category.fitted(cells).places(cells)) == list(range(8))


def test_the_order_of_rare_levels_is_that_of_their_digests():
    levels = Category.fitted(cells_of(vector("abcdefghij"))).levels
    assert levels == sorted(levels)
    assert "#ca978112ca1bb" in levels  # SHA-256 of "a".


def test_copies_of_a_text_count_once_and_rare_words_still_match():
    notes = ["dear Quokka, hello"] * 9 + ["bye Quokka", *(f"all is well {i}" for i in range(60))]
    column = infer_column(Raw(vector(notes)), False)
    assert "quokka" not in column.terms
    assert len(column.read(Raw(vector(["QUOKKA!"]))).terms[-1].indices) == 1


def test_no_message_names_a_rare_level():
    category = Category.fitted(cells_of(vector(["Quokka", "Wombat"])))
    with pytest.raises(ValueError, match=r"^expected text, as in fit, found numbers$"):
        category.read(Raw(np.arange(3)))
    Category.fitted(cells_of(vector(["Quokka"] * 5 + ["7"]))).read(Raw(np.arange(3)))
