"""Cells as people write them give the model that clean ones do, or a message that says why not."""

import datetime
import pickle
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nn_xp as nn
from nn_xp.sklearn import MLPClassifier, MLPRegressor, load, save

ROWS = 120
RNG = np.random.default_rng(0)
AMOUNTS, Y = np.round(RNG.uniform(-3000, 9000, ROWS), 1), RNG.normal(size=ROWS)
TIMES = pd.Series(
    pd.Timestamp("2012-09-12") + pd.to_timedelta(RNG.integers(10**6, size=ROWS), "min")
)
DAYS, SPANS = TIMES.dt.floor("D"), TIMES - TIMES[0]
CLOCKS = TIMES - DAYS


def frame(values):
    return values if isinstance(values, pl.DataFrame) else pd.DataFrame({"c": values})


def fitted(values, **settings):
    """One that ends at its random start, so that any change of an input shows."""
    quick = {"solver": "lbfgs", "max_iter": 1, "n_networks": 1, "early_stopping": False}
    return MLPRegressor((8,), random_state=0, **quick, **settings).fit(frame(values), Y)


def kind(values):
    return fitted(values).columns_[0]["read as"]


def repeated(*values):
    return [values[i % len(values)] for i in range(ROWS)]


def assert_same_model(written, clean):
    model, expected = fitted(written), fitted(clean).predict(frame(clean))
    assert np.ptp(expected) > 1e-3
    np.testing.assert_allclose(model.predict(frame(written)), expected, atol=1e-9)
    np.testing.assert_allclose(model.predict(frame(clean)), expected, atol=1e-9)
    for row in range(3):  # One row settles nothing, so the spelling is that of fit.
        np.testing.assert_allclose(
            model.predict(frame(written)[row : row + 1]), expected[row], atol=1e-9
        )


@pytest.mark.parametrize("write", ["${:,.2f}".format, lambda v: f"{v} €".replace(".", ",")])
def test_numbers_with_marks(write):
    assert_same_model(list(map(write, AMOUNTS.tolist())), AMOUNTS)


@pytest.mark.parametrize("gap", ["?", "NA", "n/a", "#DIV/0!", "#N/A", "-", "null", " "])
def test_a_word_for_a_gap(gap):
    clean = np.where(np.arange(ROWS) % 9, AMOUNTS, np.nan)
    written = [gap if np.isnan(value) else str(value) for value in clean]
    assert_same_model(written, clean)
    model = fitted(AMOUNTS)
    np.testing.assert_array_equal(model.predict(frame(written)), model.predict(frame(clean)))
    assert_same_model([gap, *DAYS.astype(str)[1:]], DAYS.where(DAYS.index > 0))


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        *(
            (DAYS.dt.strftime(spelling), DAYS)
            for spelling in (
                "%Y-%m-%d",
                "%Y/%m/%d",
                "%d/%m/%Y",
                "%d.%m.%y",
                "%d-%b-%Y",
                "%B %d, %Y",
            )
        ),
        ([f"{day.month}/{day.day}/{day.year}" for day in DAYS], DAYS),
        *(
            (TIMES.dt.strftime(spelling), TIMES)
            for spelling in ("%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M:%S")
        ),
        *((DAYS.dt.strftime(spelling), DAYS) for spelling in ("%y-%m-%d", "%d/%m/%y", "%m-%d-%y")),
        (TIMES.dt.strftime("%Y-%m-%d %H:%M:%S EST"), TIMES),
        (DAYS.dt.date, DAYS),
        (TIMES.astype(object), TIMES),
        (TIMES.astype("datetime64[s]"), TIMES),
        (pl.DataFrame({"c": list(DAYS.dt.date)}), DAYS),
        (pl.DataFrame({"c": TIMES.to_numpy()}), TIMES),
        (SPANS.astype(str), SPANS),
        ([str(span.to_pytimedelta()) for span in SPANS], SPANS),
        (pl.DataFrame({"c": SPANS.to_numpy()}), SPANS),
        (TIMES.dt.time, CLOCKS),
        (TIMES.dt.strftime("%I:%M %p"), CLOCKS),
    ],
)
def test_dates_and_durations(written, clean):
    assert_same_model(written, clean)


@pytest.mark.parametrize("zone", ["Europe/Oslo", datetime.timezone(datetime.timedelta(hours=-3))])
def test_a_zoned_time_keeps_the_clock_of_fit(zone):
    local = TIMES.dt.tz_localize("UTC").dt.tz_convert(zone)
    assert_same_model(local, local.dt.tz_localize(None))
    assert_same_model(local.astype(str), local)
    model, elsewhere = fitted(local), local.dt.tz_convert("Asia/Tokyo")
    for same in elsewhere, elsewhere.astype(str), local.dt.tz_convert("UTC"):
        np.testing.assert_allclose(model.predict(frame(same)), model.predict(frame(local)))


def test_one_message_names_every_unusable_column():
    table = pd.DataFrame({"a": [[0.5]] * ROWS, "fine": Y, "b": repeated("1,234", "2,345")})
    with pytest.raises(ValueError, match=r"(?s)column 'a'.*column 'b'.*column 'c'") as caught:
        MLPRegressor().fit(table.assign(c=repeated("1/2/2016", "3/4/2016")), Y)
    assert "fine" not in str(caught.value)


def test_one_category_in_several_spellings():
    wide = "".join(chr(ord(letter) + 0xFEE0) for letter in "Oslo")
    decomposed = unicodedata.normalize("NFD", "Málaga")
    written = repeated("Oslo", "Málaga", "OSLO", decomposed, wide, "New  York", "oslo ", "new york")
    assert kind(written) == "category of 3"
    assert_same_model(
        written, repeated("Oslo", "Málaga", "Oslo", "Málaga", *["Oslo", "New York"] * 2)
    )
    assert kind(repeated("M", "m", "F", "f")) == "category of 2"


@pytest.mark.parametrize("codes", [["AA", "Aa", "aa"], ["a", "A", "b", "B"], ["xKq7b", "XkQ7b"]])
def test_case_that_tells_codes_apart(codes):
    assert len(set(fitted(repeated(*codes)).predict(frame(codes)))) == len(codes)


@pytest.mark.parametrize(
    "values",
    [
        [f"1.{i // 6}.{i % 6}" for i in range(30)],
        [f"{1 + i // 15}.{1 + i % 3}.{i % 15 + 8}" for i in range(30)],
        [*map(str, range(250, 279)), "V45"],
        [f"{i}{'AB'[i % 2]}" for i in range(30)],
        [f"10.0.{i}.1" for i in range(30)],
    ],
)
def test_repeating_codes_are_categories(values):
    assert kind(repeated(*values)) == "category of 30"


def test_a_code_with_a_letter_is_like_any_new_value():
    found = fitted(repeated("101", "102", "205")).predict(frame(["12B", "999", "101"]))
    assert found[0] == found[1] != found[2]
    model = fitted([str(100 + i) for i in range(ROWS)])
    with pytest.warns(UserWarning, match="column 'c': expected numbers, found '12B'"):
        assert model.predict({"c": "12B"}) == model.predict({"c": None})


@pytest.mark.parametrize("third", ["unknown", "maybe"])
def test_truth_values_match_whether_they_were_read_as_text_or_not(third):
    model = fitted(repeated("True", "False", third))
    expected = model.predict(frame(["True", "False"]))
    assert expected[0] != expected[1]
    np.testing.assert_array_equal(model.predict(frame([True, False])), expected)
    np.testing.assert_allclose(model.predict(frame([True])), expected[:1])


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (1234567890123456700 + np.arange(3), "int64"),
        (1234567890123456700 + np.arange(3), "Int64"),
        (np.array([0.1, 0.2, 0.3]), "float32"),
    ],
)
def test_categories_keep_all_their_digits(values, dtype):
    model = fitted(pd.Categorical(repeated(*values)))
    expected, given = model.predict(frame(pd.Categorical(values))), pd.Series(values).astype(dtype)
    assert len(set(expected)) == 3
    for same in given, given.astype("category"), given.astype(str):
        np.testing.assert_allclose(model.predict(frame(same)), expected, atol=1e-6)


def test_a_column_of_new_values_is_named_in_a_warning():
    model = fitted(repeated("red", "blue"))
    np.testing.assert_array_equal(*(model.predict(frame([each] * 20)) for each in ("red", "RED")))
    with pytest.warns(UserWarning, match="column 'c': nearly all of its values, such as 'rot'"):
        model.predict(frame(["rot"] * 20))


def test_lists_and_dicts_are_read_like_the_frame():
    table = pd.DataFrame({"a": Y, "b": repeated("x", "y", "z"), "c": AMOUNTS > 0, "d": DAYS})
    model = MLPRegressor((8,), max_iter=2, random_state=0).fit(table, AMOUNTS)
    expected, records = model.predict(table[:2]), table[:2].to_dict("records")
    backwards = [dict(reversed(row.items())) for row in records]
    for same in (
        [list(row.values()) for row in records],
        backwards,
        table[:2].to_dict("list"),
        table[:2].to_dict(),
    ):
        np.testing.assert_allclose(model.predict(same), expected)
    np.testing.assert_allclose(model.predict(records[0]), expected[:1])
    again = MLPRegressor(**model.get_params()).fit(table.to_dict("records"), AMOUNTS)
    np.testing.assert_allclose(again.predict(table[:2]), expected)
    with pytest.raises(ValueError, match=r"X: expected the columns .* none named \['b', 'd'\]"):
        model.predict({"a": 1, "c": True})


def test_masked_values_are_never_learnt_from():
    masked = np.ma.masked_equal(np.r_[-9999, Y[1:]], -9999)
    with pytest.raises(ValueError, match="y: expected no missing values, found masked"):
        MLPRegressor().fit(frame(AMOUNTS), masked)
    with pytest.raises(ValueError, match="sample_weight: expected no missing values"):
        MLPRegressor().fit(frame(AMOUNTS), Y, abs(masked))
    with pytest.raises(ValueError, match="array: expected no missing values, found masked"):
        nn.to_device(masked, "cpu")
    model = MLPRegressor((8,), max_iter=1).fit(masked[:, None], Y)
    assert model.predict(masked[:1, None]) == model.predict([[np.nan]])


@pytest.mark.parametrize("labels", [[True, False], [3, 7]])
def test_labels_of_type_object(labels):
    y = pd.Series(np.where(AMOUNTS > 3000, *labels)).astype(object)
    model = MLPClassifier(random_state=0).fit(frame(AMOUNTS), y)
    assert model.classes_.tolist() == sorted(labels)
    assert model.score(frame(AMOUNTS), y) > 0.95


@pytest.mark.parametrize("declared", [["d"], [1], [True], "c", [0.5]])
def test_a_wrong_declaration_of_categories_is_named(declared):
    with pytest.raises(ValueError, match="categorical_features: expected"):
        MLPRegressor(categorical_features=declared * (1 + (declared == [True]))).fit(frame(Y), Y)


def test_the_model_shows_how_it_read_each_column_and_keeps_that(tmp_path):
    table = pd.DataFrame(
        {
            "price": [f"{value:.1f} €".replace(".", ",") for value in AMOUNTS],
            "sold": DAYS.dt.strftime("%d/%m/%Y"),
            "wait": SPANS,
            "zip": repeated(1001, 2002),
            "id": [f"id{i}" for i in range(ROWS)],
            "note": [f"{'big' if v > 0 else 'small'} house {i}" for i, v in enumerate(AMOUNTS)],
        }
    )
    with pytest.warns(UserWarning, match="no input from column 'id'"):
        model = MLPRegressor((8,), max_iter=1, categorical_features=["zip"]).fit(table, AMOUNTS)
    assert pd.DataFrame(model.columns_)["read as"].tolist() == [
        "number, in €, decimal comma",
        "date %d/%m/%Y: trend, weekday, day of the month, season",
        "duration, in seconds",
        "category of 2",
        "ignored, as its values hardly repeat",
        "text of 5 words and pairs",
    ]
    assert sum(row["inputs"] for row in model.columns_) == model.net_.sizes[0]
    assert str(model.columns_).splitlines()[4].split() == ["zip", "category", "of", "2", "2"]
    save(tmp_path / "model", model)
    for copy in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert copy.columns_ == model.columns_
        np.testing.assert_array_equal(*(m.predict_quantiles(table, [0.3]) for m in (copy, model)))
