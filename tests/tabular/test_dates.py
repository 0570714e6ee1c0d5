"""Dates are read in any format, and what only looks like a date is not."""

import datetime as dt
from dataclasses import replace
from zoneinfo import ZoneInfo

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import nn_xp as nn
from nn_xp.files.custom import Custom
from nn_xp.files.faults import interpreting
from nn_xp.files.parts import from_tree
from nn_xp.sklearn import MLPRegressor, to_onnx
from nn_xp.tabular.export.ports import inputs_of
from nn_xp.tabular.parsing import dates, zones
from nn_xp.tabular.parsing.cells import Unusable
from nn_xp.tabular.parsing.dates import infer_dates
from nn_xp.tabular.parsing.schema import Schema
from nn_xp.tabular.parsing.sources import source_of

RNG = np.random.default_rng(0)
TIMES = pd.Timestamp("2012-09-12") + pd.to_timedelta(RNG.integers(6 * 10**7, size=120), "s")
DAYS, MONTHS = TIMES.floor("D"), pd.date_range("2012-01", periods=40, freq="MS")
NEW_YORK = TIMES.tz_localize("UTC").tz_convert("America/New_York")
QUICK = {"max_iter": 2, "n_networks": 1, "hidden_layer_sizes": 8, "random_state": 0}


def raw(cells):
    cells = cells.to_numpy() if isinstance(cells, pd.Index) else cells
    return source_of({"c": cells if hasattr(cells, "dtype") else list(cells)}).column(0)


def seconds(moments):
    moments = pd.DatetimeIndex(np.array(moments, "M8[us]"))
    return ((moments - pd.Timestamp(0).as_unit("us")) / pd.Timedelta(1, "s")).to_numpy()


def assert_read(column, cells, moments, doubt=None):
    reading = column.read(raw(cells))
    assert_allclose(reading.numbers[0], seconds(moments), rtol=0, atol=1e-5)
    assert reading.doubt is None if doubt is None else doubt in reading.doubt


def assert_dates(cells, moments, doubt=None):
    column = infer_dates(raw(cells))
    assert_read(column, cells, moments, doubt)
    assert_read(column, cells[:1], moments[:1])  # One row settles nothing.
    return column


def stored_by_0_2(format, zone=()):
    tree = {"part": "Time", "spelling": format, "zone": list(zone), "parts": ["trend"], "slots": []}
    return from_tree(tree, Custom())


DATE_FORMATS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y"),
    *("%d. %m. %Y", "%Y/%b/%d", "%Y %b %d", "%d %B %Y", "%d-%b-%Y", "%d%b%Y", "%b %d, %Y"),
    *("%b. %d %Y", "%a, %d %b %Y", "%A, %B %dth, %Y", "%dth of %B %Y", "%G-W%V-%u"),
    *("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%y", "%d%b%y"),
]
CLOCK_FORMATS = [
    *(" %H:%M:%S", ", %I:%M:%S %p", " %I:%M:%S%p", " at %H:%M:%S", " %H:%M:%S.%f"),
    *(" %H:%M:%S EST", " %H:%M:%S -0700", " %H:%M:%S+05:30", " %H:%M:%S GMT"),
]
MOMENTS = st.datetimes(dt.datetime(1972, 1, 1), dt.datetime(2015, 1, 1))
PROPERTY = settings(max_examples=300, derandomize=True, deadline=None)


@PROPERTY
@given(
    st.lists(MOMENTS, min_size=1, max_size=8),
    st.sampled_from(DATE_FORMATS[:-6] + DATE_FORMATS[-5:]),
    st.sampled_from(["", *CLOCK_FORMATS]),
    st.sampled_from([str, str.upper]),
)
def test_written_dates_are_read_back(moments, day, clock, case):
    moments = [dt.datetime(1999, 12, 25), *moments]  # It shows the order.
    texts = [case(moment.strftime(day + clock)) for moment in moments]
    unit = "us" if "%f" in clock else "s" if clock else "D"
    assert_dates(texts, np.array(moments, "M8[us]").astype(f"M8[{unit}]"))


@PROPERTY
@given(
    st.lists(st.dates(dt.date(2001, 1, 1), dt.date(2026, 1, 1)), min_size=1, max_size=8),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d-%m-%y", "%m/%d/%y"]),
)
def test_any_few_dates_are_right_or_refused(days, format):
    try:
        assert_dates([day.strftime(format) for day in days], days)
    except Unusable as refusal:
        assert format in str(refusal)  # noqa: PT017


@PROPERTY
@given(st.lists(st.text("0123456789 /-.:,+TZWQMJanPé²٣", max_size=24), min_size=1, max_size=4))
def test_any_text_is_a_date_or_missing(texts):
    assert len(stored_by_0_2("%d/%m/%y").read(raw(texts)).numbers[0]) == len(texts)


@pytest.mark.parametrize("format", [*DATE_FORMATS, "%y-%m-%d", "%Y%m%d"])
def test_days(format):
    assert_dates(DAYS.strftime(format), DAYS)


@pytest.mark.parametrize(
    "format",
    [
        *("%d/%b/%Y:%H:%M:%S -0700", "[%d/%b/%Y:%H:%M:%S +0000]", "%d%b%Y:%H:%M:%S"),
        *("%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S +0000 %Y", "%H:%M:%S %d/%m/%Y"),
        *("%a %b %d %Y %H:%M:%S GMT+0100 (Central European Time)", "%Y/%m/%dT%H:%M:%S"),
        *("%Y%m%d%H%M%S", "%Y%m%dT%H%M%S", "%Y-%m-%d %H:%M:%S,000"),
    ],
)
def test_stamps_of_logs(format):
    assert_dates(TIMES.strftime(format), TIMES)


@pytest.mark.parametrize(
    "format", ["%b-%y", "%y-%b", "%B %Y", "%b '%y", "%Y-%m", "%m/%Y", "%YM%m", "%Ym%m", "%Y%m"]
)
def test_months(format):
    assert_dates(MONTHS.strftime(format), MONTHS)


@pytest.mark.parametrize("unit", ["Q", "M", "W", "D", "h", "min", "s"])
def test_periods_of_pandas(unit):
    periods = TIMES.to_period(unit)
    assert_dates(pd.Series(periods), periods.start_time)


def test_weeks_and_quarters():
    mondays, quarters = pd.date_range("2018", periods=200, freq="W-MON"), MONTHS.to_period("Q")
    for format in "%G-W%V", "%GW%V":
        assert_dates(mondays.strftime(format), mondays)
    for format in "%Y-Q%q", "%Y Q%q", "Q%q %Y", "%Yq%q":
        assert_dates(quarters.strftime(format), quarters.start_time)


@pytest.mark.parametrize("years", [1, 4, 6, 12])
@pytest.mark.parametrize("format", ["%d/%m/%y", "%y/%m/%d"])
def test_month_ends_with_short_years(format, years):
    ends = pd.date_range("2015", periods=12 * years, freq="ME")
    assert_dates(ends.strftime(format), ends)


def test_a_few_weeks_with_short_years():
    days = pd.date_range("2015-03-01", periods=20)
    assert_dates(days.strftime("%d/%m/%y"), days)


@pytest.mark.parametrize(
    ("cells", "formats"),
    [
        (["1/2/2016", "3/4/2016", "11/5/2016"], ["%d/%m/%Y", "%m/%d/%Y"]),
        (["13/2/2016", "3/14/2016"], ["%d/%m/%Y", "%m/%d/%Y"]),
        ([*DAYS[:90].strftime("%d.%m.%Y"), *DAYS[90:].strftime("%m.%d.%Y")], ["%d.%m", "%m.%d"]),
        (MONTHS.strftime("15/%m/%y"), ["%d/%m/%y", "%y/%m/%d"]),
    ],
)
def test_two_readings_are_both_named(cells, formats):
    with pytest.raises(Unusable, match="which part is the day") as caught:
        infer_dates(raw(list(cells)))
    assert all(format in str(caught.value) for format in formats)


def test_the_order_of_fit_holds():
    column = infer_dates(raw(DAYS.strftime("%d/%m/%Y")))
    same = ["1/2/2013", "1-2-13", "2013-02-01", "2013/2/1", "Feb 1, 2013", 20130201]
    assert_read(column, same, ["2013-02-01"] * 6)
    assert_read(column, ["12/25/2013"], [None], "'12/25/2013'")
    assert_read(infer_dates(raw(DAYS)), ["1/2/2013"], [None], "'1/2/2013'")


@pytest.mark.parametrize("stray", ["soon", "31/02/15", "02/13/14", "19-Dec", "13:15", "9" * 10**6])
def test_a_stray_cell_is_missing_and_named(stray):
    assert_dates([*DAYS.strftime("%d/%m/%y"), stray], [*DAYS, None], repr(stray[:50])[:-1])


@pytest.mark.parametrize("kind", [int, float, str])
@pytest.mark.parametrize(("days", "format"), [(DAYS, "%Y%m%d"), (MONTHS, "%Y%m")])
def test_integers(days, format, kind):
    assert_dates(np.array(days.strftime(format), kind), days)


def test_integer_dates_are_dates_in_a_matrix_too():
    X = pd.DataFrame({"day": DAYS.strftime("%Y%m%d").astype(int), "price": RNG.normal(1e6, 1, 120)})
    y = DAYS.day_of_week
    expected = MLPRegressor(**QUICK).fit(clean := X.assign(day=DAYS), y).predict(clean)
    for table in X, X.to_numpy():
        model = MLPRegressor(**QUICK).fit(table, y)
        assert_allclose(model.predict(table), expected)
    assert_allclose(exported(model)(model.onnx_inputs(table)), expected, atol=1e-4)


@pytest.mark.parametrize(
    "cells",
    [
        np.arange(201_201, 202_000),
        np.arange(201_201, 201_213),
        np.arange(20_180_001, 20_181_000),
        RNG.integers(190_000, 210_000, 500),
        np.arange(190_000, 210_000, 500),
        np.arange(1950, 2025),
        np.r_[201_001:201_011, 201_301:201_311],  # Postcodes near Delhi.
        np.array([201_012, 201_101, 200_305]),
        np.arange(1_514_764_800, 1_600_000_000, 86_400),
        np.array(DAYS.strftime("%Y%m%d"), np.float32),  # It has lost the last digit.
        np.array(MONTHS.strftime("%Y.%m"), float),
        [f"{1 + i // 15}.{1 + i % 3}.{i % 15 + 8}" for i in range(30)],
        [f"{year}-{(year + 1) % 100:02}" for year in range(2000, 2012)],
        [f"{year}/{(year + 1) % 100:02}" for year in range(1995, 2020)],
        [f"{low}-{low + 4}" for low in (*range(5, 30, 5), *range(660, 800, 5))],
        [f"{i},{i % 12 + 1},{i + 10}" for i in range(1, 20)],
        [f"{4000 + i}-{i % 12 + 1:02}" for i in range(30)],
        [f"{i}h {i + 1}m {i + 10}s" for i in range(1, 11)],
        list(DAYS.strftime("%d-%b")),
        list(DAYS.strftime("%b %d")),
        ["Ready To Move"] * 120 + list(MONTHS.strftime("%y-%b")),
        list(TIMES.strftime("%H:%M")[:50]) + list(TIMES.strftime("%H:%M %d %b")),
    ],
)
def test_what_is_no_date(cells):
    assert infer_dates(raw(cells)) is None
    assert infer_dates(raw(list(map(str, cells)))) is None


@pytest.mark.parametrize(
    ("first", "last", "new"), [(1970, 1999, 1968), (1930, 2005, 1925), (2010, 2055, 2070)]
)
def test_a_short_year_takes_the_nearest_century(first, last, new):
    days = pd.date_range(str(first), str(last), 100).floor("D")
    columns = [infer_dates(raw(days))]
    columns += [assert_dates(days.strftime("%m/%d/%y"), days)] if last < 2050 else []
    for column in columns:
        assert_read(replace(column, format="%m/%d/%y"), [f"03/25/{new % 100}"], [f"{new}-03-25"])


PLACEHOLDERS = ["9999-12-31T23:59:59", "0001-01-01", "1900-01-01", "1899-12-30", "1970-01-01"]


@pytest.mark.parametrize(
    "write",
    [
        lambda moments: list(map(str, moments)),
        lambda moments: [f"{each}Z" for each in moments],
        lambda moments: [f"{m:%d %b} {m.year:04} {m.time()}" for m in moments.tolist()],
        lambda moments: [m.replace(tzinfo=ZoneInfo("Asia/Tokyo")) for m in moments.tolist()],
        lambda moments: moments,
        lambda moments: pd.Series(moments).dt.tz_localize("UTC"),
        lambda moments: pl.Series(moments.astype("M8[us]")).dt.replace_time_zone("Asia/Tokyo"),
    ],
)
def test_placeholders_are_missing(write):
    moments = np.array([*TIMES, *PLACEHOLDERS * 50], "M8[s]")
    expected = [*TIMES, *[None] * 250]
    column = assert_dates(write(moments), expected)
    assert vars(column) == vars(infer_dates(raw(write(moments[:120]))))
    assert_read(infer_dates(raw(pd.Series(NEW_YORK))), write(moments[120:]), expected[120:])


@pytest.mark.parametrize("far", ["2099-12-31", "2999-01-01", "0213-05-06"])
def test_another_far_date_is_missing_and_named(far):
    column = assert_dates([*DAYS.astype(str), far], [*DAYS, None], far)
    assert_read(column, ["2050-01-01", "1975-01-01"], ["2050-01-01", "1975-01-01"])


def test_a_day_among_its_neighbours_is_no_placeholder():
    for moments in (
        pd.date_range("1969", "1971"),
        pd.date_range("1900", periods=50, freq="min"),
        pd.date_range("1700", "2020", freq="10YS"),
    ):
        assert_dates(moments, moments)


@pytest.mark.parametrize("format", ["%Y-%m-%dT%H:%M:%S%z", "%d/%b/%Y:%H:%M:%S %z"])
def test_one_moment_has_one_reading(format):
    cells = [*NEW_YORK.strftime(format), "9999-12-31T23:59:59Z"]
    column = assert_dates(cells, [*NEW_YORK.tz_localize(None), None])
    assert column.zone == "America/New_York"
    same = [
        f"2021-07-01 {clock}" for clock in ("09:30-04:00", "08:30-05:00", "13:30Z", "13:30 UTC")
    ]
    assert_read(column, same, ["2021-07-01 09:30"] * 4)


def test_offsets_of_no_zone_become_the_commonest():
    cells = [f"2020-03-01T12:00{offset}" for offset in ("+09:00", "-05:00", "+01:00", "+01:00")]
    assert_dates(cells, [f"2020-03-01 {hour}:00" for hour in ("04", "18", "12", "12")])


def exported(model):
    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
    return lambda feed: session.run(None, feed)[0]


def test_a_graph_agrees_on_offsets_and_placeholders_on_windows(monkeypatch):
    class Windows(dt.datetime):
        @classmethod
        def fromtimestamp(cls, seconds, tz=None):
            if seconds < 0:
                raise OSError(22, "Invalid argument")
            return super().fromtimestamp(seconds, tz)

    for module in zones, dates:
        monkeypatch.setattr(module, "datetime", Windows)
    model = MLPRegressor(**QUICK).fit({"c": list(NEW_YORK.astype(str))}, NEW_YORK.hour)
    utc = np.array([*TIMES, "1966-07-01", *PLACEHOLDERS], "M8[s]")
    new, run = {"c": [f"{each}Z" for each in utc]}, exported(model)
    expected = model.predict(new)
    assert_allclose(expected[-5:], model.predict({"c": None})[0], atol=1e-6)
    for feed in {"c": seconds(utc)}, model.onnx_inputs(new):
        assert_allclose(run(feed), expected, atol=1e-4)


def test_a_column_stored_by_0_2_keeps_its_readings():
    cells, days = ["03/04/68", "03/04/69", "9999-12-31"], ["2068-04-03", "1969-04-03", "9999-12-31"]
    assert_read(stored_by_0_2("%d/%m/%y"), cells, days)
    assert_read(stored_by_0_2("%A, %B %d, %Y"), ["Monday, May 6, 2013, 7:5"], ["2013-05-06 07:05"])
    column = stored_by_0_2("ISO 8601", [-18_000.0, -14_400.0])
    assert_read(column, ["2021-07-01T09:30-04:00"], ["2021-07-01 09:30"])
    assert_read(column, ["2021-07-01T13:30Z"], ["2021-07-01 08:30"], "an hour off")
    with pytest.raises(Unusable, match="several offsets"):
        inputs_of(Schema(1, None, [0], [column]))


@pytest.mark.parametrize("years", [[2012.0], [np.nan, 2012.0], [1e300, 1e300], ["a", "b"], 7])
def test_damaged_years_are_refused(years):
    tree = {"part": "Time", "spelling": "", "zone": [], "parts": ["trend"], "slots": []}
    with pytest.raises(nn.FormatError), interpreting("the file"):
        from_tree(tree | {"years": years}, Custom())


@pytest.mark.parametrize("format", ["%Y-%m", "%Y/%m/%d", "%b %d, %Y"])
def test_the_format_that_is_shown(format):
    assert infer_dates(raw(MONTHS.strftime(format))).format == format


@pytest.mark.parametrize("format", ["%d-%b-%y %I.%M.%S %p", "%Y-%m-%dT%H:%M:%SZ[UTC]"])
def test_stamps_of_oracle_and_java(format):
    assert_dates(TIMES.strftime(format), TIMES)
