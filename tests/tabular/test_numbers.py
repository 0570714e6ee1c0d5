"""Numbers and durations in text are read as their values, and what is not read is named."""

import math
import pickle
import uuid
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nn_xp as nn
from nn_xp.files.custom import Custom
from nn_xp.files.faults import interpreting
from nn_xp.files.parts import from_tree, to_tree
from nn_xp.sklearn import MLPRegressor, load, save
from nn_xp.tabular.parsing.cells import Unusable
from nn_xp.tabular.parsing.durations import Duration, infer_durations, seconds_in
from nn_xp.tabular.parsing.numbers import Number, cleaned, parsed_numbers
from nn_xp.tabular.parsing.patterns import Pattern, infer_numbers
from nn_xp.tabular.parsing.sources import Raw

ROWS = 300
RNG = np.random.default_rng(0)
A, B = RNG.integers(500, 3000, ROWS).tolist(), RNG.integers(1, 60, ROWS).tolist()
AMOUNTS = np.round(RNG.uniform(-3000, 9000, ROWS), 1).tolist()
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=15)


def raw(cells):
    return Raw(np.array(cells, object))


def inferred(cells):
    return infer_durations(raw(cells)) or infer_numbers(raw(cells))


def each(write):
    return [write(a, b) for a, b in zip(A, B, strict=True)]


def assert_reads(cells, *expected, named=None):
    """The vectors may come in any order. A row is read alone as it is among the others."""
    column = inferred(cells)
    reading = column.read(raw(cells))
    assert reading.doubt is None if named is None else named in reading.doubt
    assert len(reading.numbers) == len(expected)
    for wanted in np.array(expected, float):
        assert any(np.allclose(v, wanted, 1e-12, 0, equal_nan=True) for v in reading.numbers)
    for row in 0, 1, -1:
        alone = column.read(raw([cells[row]])).numbers
        np.testing.assert_array_equal(np.ravel(alone), np.array(reading.numbers)[:, row])
    return column


def european(text, group="."):
    return text.translate(str.maketrans(",.", group + ","))


NUMBER_FORMATS = [
    *(each.format for each in ("{}%", "{} %", "${:,.2f}", "USD {:,.2f}", "{} bhp", "{}km/h")),
    *(each.format for each in ("{} m²", "{:,}", "{:+.12e}", "{} l/100km", "{:.3f}", " {} ")),
    lambda v: f"(£{-v:,})" if v < 0 else f"£{v:,}",
    lambda v: f"$ ({-v:,})" if v < 0 else f"$ {v:,}",
    lambda v: f"{-v}-" if v < 0 else str(v),
    lambda v: f"-${-v}" if v < 0 else f"${v}",
    lambda v: european(str(v)),
    lambda v: str(v).replace("-", "\N{MINUS SIGN}"),
    lambda v: f"{v:,}".replace(",", "'"),
    lambda v: european(f"{v:,}") + " €",
    lambda v: european(f"{v:,}", " "),
    lambda v: european(f"{v:,}", "\N{NARROW NO-BREAK SPACE}"),
]


@pytest.mark.parametrize("write", NUMBER_FORMATS)
@seeded
@given(cents=st.lists(st.integers(-(10**11), 10**11), max_size=20))
def test_numbers_are_read_back(write, cents):
    values = [0.25, *(each / 100 for each in cents), 1234.5]
    assert_reads(list(map(write, values)), values)


def in_words(seconds, names, joint):
    counts = seconds // 86400, seconds // 3600 % 24, seconds // 60 % 60, seconds % 60
    return joint.join(f"{n}{name}" for n, name in zip(counts, names, strict=True) if n)


@pytest.mark.parametrize(
    "write",
    [
        lambda s: str(timedelta(seconds=s)),
        lambda s: str(pd.Timedelta(seconds=s)),
        lambda s: pd.Timedelta(seconds=s).isoformat(),
        lambda s: "-" * (s < 0) + f"{abs(s) // 3600}:{abs(s) // 60 % 60:02}:{abs(s) % 60:02}",
        lambda s: "-" * (s < 0) + in_words(abs(s), "dhms", " "),
        lambda s: "-" * (s < 0) + in_words(abs(s), "DHMS", ""),
        lambda s: "-" * (s < 0) + in_words(abs(s), [" days", " hrs", " mins", " secs"], ", "),
        lambda s: "-" * (s < 0) + in_words(abs(s), [" Day", " hour", " min.", " second"], " and "),
    ],
)
@seeded
@given(seconds=st.lists(st.integers(-(10**7), 10**7).filter(bool), max_size=20))
def test_durations_are_read_back(write, seconds):
    values = [10_200, 2700, *seconds]
    assert assert_reads(list(map(write, values)), values).describe() == "duration, in seconds"


@pytest.mark.parametrize(
    "form", ["POINT ({} {})", "({}, {})", "{},{}", "{} - {}", "{} to {} °C", "x={}; y={}", "{}x{}"]
)
@seeded
@given(pairs=st.lists(st.tuples(*[st.integers(-(10**6), 10**6)] * 2), max_size=10))
def test_pairs_are_read_back(form, pairs):
    pairs = [(a / 100, b / 100) for a, b in [*pairs, *zip(A[:40], B, strict=False)]]
    if form == "{}x{}":
        pairs = np.abs(pairs).tolist()
    assert_reads([form.format(*pair) for pair in pairs], *np.transpose(pairs))


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        (["1 year", "2 years", "10 Years"], [1, 2, 10]),
        (["950", "1,200", "12,345"], [950, 1200, 12_345]),
        (["950", "1.200", "12.345"], [950, 1200, 12_345]),
        (["950 km", "5.000 km"], [950, 5000]),
        (["12,5", 1.234, "1.000,5"], [12.5, 1.234, 1000.5]),
        (["$1,200", "$2,345"], [1200, 2345]),
        (["1,234,567", "12,34,567", "1,000"], [1_234_567, 1_234_567, 1000]),
        (["1.250", "2.375"], [1.25, 2.375]),
        (["0,250", "2,375"], [0.25, 2.375]),
        (["TRUE", "false", "unknown"], [1, 0, None]),
        (["2019", "2020", "2021"], [2019, 2020, 2021]),
        (["1.5", "inf", "-inf", "Infinity"], [1.5, math.inf, -math.inf, math.inf]),
        (["1,5", "inf", "-INF", math.inf], [1.5, math.inf, -math.inf, math.inf]),
        (["7:05 PM", "12:30 am", "7:05"], [68_700, 1800, 25_500]),
        (["23:45", "14:02:10", "07:05"], [85_500, 50_530, 25_500]),
        (["59:59", "1:00:01", "75:00"], [3599, 3601, 4500]),
    ],
)
def test_few_values(written, clean):
    assert_reads(written * 5, clean * 5)


@pytest.mark.parametrize("whole", [["100"], ["950", "100"], ["7"]])
def test_three_decimals_beside_a_whole_number(whole):
    cells = [*(f"{a / 100 - 4:.3f}" for a in A), *whole]
    assert_reads(cells, list(map(float, cells)))


def test_points_set_off_thousands_that_go_on_from_hundreds():
    assert_reads([european(f"{a:,}") for a in A], A)


def test_a_large_column_shows_its_decimal_mark_in_one_cell():
    values = [*range(10_001, 30_000), 1_234_567]
    assert_reads([f"{value:,}" for value in values], values)


@pytest.mark.parametrize(
    "stray", ["12O0", "2k", "3-Jan", "PG", "<5", "l200", "10³", "1½", "1_000", "1e999", "9" * 201]
)
@pytest.mark.parametrize("values", [A, [1 + b % 5 for b in B], A[:40]])
def test_a_stray_is_missing_and_named(stray, values):
    column = assert_reads([*map(str, values), stray], [*values, None], named=stray[:50])
    assert column == Number()


@pytest.mark.parametrize("slip", ["{}O0", "{}-Jan", "{} or so, I think", "about {}"])
def test_a_column_with_many_strays_stays_numbers(slip):
    cells = [slip.format(n) for n in range(1, 16)] + list(map(str, A[15:]))
    assert_reads(cells, [None] * 15 + A[15:], named=cells[0])


def test_a_stray_among_other_formats():
    assert_reads([*(f"{v} kW" for v in AMOUNTS), "74 bhp"], [*AMOUNTS, None], named="74 bhp")
    assert_reads([*map(str, AMOUNTS), "1,5"], [*AMOUNTS, None], named="1,5")
    cells = [*each(lambda a, b: f"{a}h {b}m"), "soon"]
    assert_reads(cells, [*each(lambda a, b: 3600 * a + 60 * b), None], named="soon")
    for stray in "3-Jan", "12O0", "PG", "1 - 2 - 3":
        cells = [*each(lambda a, b: f"{a} - {a + b}"), stray]
        assert_reads(cells, [*A, None], [*np.add(A, B), None], named=stray)


@pytest.mark.parametrize(
    ("form", "new"),
    [("{} bhp", "55 kW"), ("{} MWh", "5 mWh"), ("{} mPa", "5 MPa"), ("{:,}", "6,5"), ("{}", "x")],
)
def test_another_format_than_in_fit(form, new):
    column = inferred(list(map(form.format, AMOUNTS)))
    reading = column.read(raw([new]))
    assert np.isnan(reading.numbers[0][0])
    assert repr(new) in reading.doubt
    with pytest.raises(Unusable, match=f"as in fit, found '{new}'"):
        column.read(raw([new, None] * 5))


def test_a_unit_as_format_2_stored_it():
    assert Number(".", "mwh").value("5 MWh") == 5
    assert Number(".", "mw").value("5 MW") is None


@pytest.mark.parametrize("every", [1, 7, 20])
@pytest.mark.parametrize("form", ["{} - {}", "{}-{}", "{:,} to {:,}", "${}\N{EN DASH}${}"])
def test_a_plain_number_has_the_slot_of_the_start_of_a_range(form, every):
    ends = [None if row % every else a + 100 for row, a in enumerate(A)]
    cells = [form.format(a, end) if end else str(a) for a, end in zip(A, ends, strict=True)]
    assert_reads(cells, A, ends)


@pytest.mark.parametrize(
    ("write", "value"),
    [
        (lambda a, b: f"{b}M" if a % 3 else f"{a}k", lambda a, b: b * 1e6 if a % 3 else a * 1e3),
        (lambda a, b: f"${b / 10}K" if a % 3 else f"${a}", lambda a, b: b * 100 if a % 3 else a),
        (lambda a, b: f"{a} g" if a % 3 else f"{b / 10} kg", lambda a, b: a if a % 3 else b * 100),
        (
            lambda a, b: f"{b},5 km" if a % 3 else f"{a} m",
            lambda a, b: b * 1e3 + 500 if a % 3 else a,
        ),
        (
            lambda a, b: f"{b}M" if a % 4 else "Varies with device",
            lambda a, b: b * 1e6 if a % 4 else None,
        ),
        (
            lambda a, b: f"{b}.5B" if a % 3 else f"{a}M",
            lambda a, b: (b + 0.5) * 1e9 if a % 3 else a * 1e6,
        ),
        (lambda a, b: f"{b % 9}L" if a % 3 else f"{a}ml", lambda a, b: b % 9 if a % 3 else a / 1e3),
        (lambda a, b: f"{a:,}+", lambda a, b: a),
        (lambda a, b: str(a) if b > 5 else "<500", lambda a, b: a if b > 5 else 500),
    ],
)
def test_units_come_out_on_one_scale(write, value):
    assert_reads(each(write), each(value))


def test_other_units_have_slots_of_their_own():
    cells = each(lambda a, b: f"{a}Nm@ {b}rpm" if a % 2 else f"{b} rpm")
    assert_reads(cells, [a if a % 2 else None for a in A], B)
    cells = each(lambda a, b: f"{b} mW" if a % 2 else f"{b} MW")
    assert_reads(cells, *(each(lambda a, b, k=k: b if a % 2 == k else None) for k in (0, 1)))


def test_two_parts_beside_three_are_minutes_and_are_named():
    assert_reads(["23:45", "1:02:10"] * 5, [1425, 3730] * 5, named="'23:45' is read as minutes")
    reading = inferred(["1:02:10", "0:59:00"]).read(raw(["23:45"]))
    assert (reading.numbers[0][0], bool(reading.doubt)) == (1425, True)
    assert Duration().read(raw(["23:45"])).numbers[0][0] == 85_500


@pytest.mark.parametrize(
    "write",
    [
        lambda a, b: f"{b % 20 * 5}-{b % 20 * 5 + 4}",
        lambda a, b: str(a) if b > 2 else f"V{a}",
        lambda a, b: f"{b}{'AB'[a % 2]}",
        lambda a, b: f"{b:03}",
        lambda a, b: str([101, 102, 205][b % 3]),
        lambda a, b: f"2015{b:02}E{a % 1000:03}",
        lambda a, b: f"{a}{b}E{b}",
        lambda a, b: str(a**3) if b > 5 else f"{a}03E412",
        lambda a, b: f"{a % 3}.{b}.{a % 7}" if a % 3 else f"1.{b}",
        lambda a, b: f"192.168.{a % 256}.{b + 80}",
        lambda a, b: f"({a % 800 + 200}) 555-{a + b}",
        lambda a, b: f"{a % 800 + 200}-{a + 1000}",
        lambda a, b: f"+47 {a % 900 + 100} {b + 10} {a % 800 + 100}",
        lambda a, b: f"+4791{a + 1000}{b + 10}",
        lambda a, b: f"{a + 90_000} {a * 7 + 10_000}",
        lambda a, b: f"{a + 10_000}-{a + 1000}",
        lambda a, b: f"{a * 7 % 3000 + 1000}-{a + 500}",
        lambda a, b: f"{2000 + b}-{a * 30 + 20_000}",
        lambda a, b: str(10**16 + a),
        lambda a, b: f"user_{a}",
        lambda a, b: f"#{a}",
        lambda a, b: f"Order {a} shipped",
        lambda a, b: f"INV-{a}-{b}",
        lambda a, b: f"S{b}E{a}",
        lambda a, b: f"{a}@example.org",
        lambda a, b: f"{a}.jpg",
        lambda a, b: str(uuid.UUID(int=a**23 % 2**128)),
        lambda a, b: f"We waited {b} minutes for a table of {a}",
        lambda a, b: ",".join(str(95 + n) for n in range(a % 9, a % 9 + b % 5 + 1)),
    ],
)
def test_codes_and_prose_are_no_numbers(write):
    assert inferred(each(write)) is None


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,234", "12,345"], "decimals, thousands or items.*'1,234'"),
        (["1.234 €", "12.345 €"], "decimals, thousands or items"),
        (["101,104,107", "102,104,110", "101"], "thousands or items.*'101,104,107'"),
        (["1,5", "2.5"], "one decimal mark.*'1,5' and '2.5'"),
    ],
)
def test_two_readings_are_named(cells, message):
    with pytest.raises(Unusable, match=message):
        inferred(cells * 5)


def test_a_target_in_text():
    found = parsed_numbers(np.array(["31,79", "1.200,5", None, 3], object))
    np.testing.assert_array_equal(found, [31.79, 1200.5, np.nan, 3])
    np.testing.assert_array_equal(parsed_numbers(np.array(["$1,200", "$5"])), [1200, 5])
    for cells in ["31,79", "many"], ["cat", "dog"], ["1,234", "2,345"]:
        with pytest.raises(Unusable, match="convert"):
            parsed_numbers(np.array(cells))


@pytest.mark.parametrize(
    "cell",
    ["(" + "1" * 400_000, "1" + " 2" * 200_000 + "\nx", "1h" * 200_000 + "!", "1," * 10**6],
    ids=len,
)
def test_a_long_cell_reaches_no_parser_and_is_quoted_short(cell):
    assert cleaned(cell) == ""
    assert seconds_in(cell) is None
    for usual in list(map(str, A)), each(lambda a, b: f"{a} - {a + b}"):
        cells = [*usual, cell]
        assert len(inferred(cells).read(raw(cells)).doubt) < 200


@pytest.mark.parametrize("damage", [{"count": 3}, {"decimal": "]"}, {"slots": ["a", "b"]}])
def test_a_damaged_pattern_is_refused(damage):
    tree = to_tree(inferred(each(lambda a, b: f"{a} - {a + b}")))
    assert isinstance(from_tree(tree, Custom()), Pattern)
    with pytest.raises(nn.FormatError), interpreting("the file"):
        from_tree(tree | damage, Custom())


def test_an_estimator_uses_the_numbers_and_stores_no_stray(tmp_path):
    size = each(lambda a, b: f"{a} - {a + 100}" if b < 10 else str(a))
    table = pd.DataFrame({"size": ["Secret", *size[1:]], "wait": each(lambda a, b: f"1h {b}m")})
    y = np.divide(A, 50) + B
    model = MLPRegressor((8,), solver="lbfgs", max_iter=30, n_networks=1, random_state=0)
    with pytest.warns(UserWarning, match="column 'size': .*'Secret'"):
        model.fit(table, y)
    assert model.score(table[1:], y[1:]) > 0.95
    with pytest.warns(UserWarning, match="column 'size': .*'Secret'"):
        assert model.predict(table[:1]) == model.predict({"size": None, "wait": table["wait"][0]})
    save(tmp_path / "model", model)
    assert b"Secret" not in (tmp_path / "model").read_bytes()
    for copy in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(copy.predict(table[1:]), model.predict(table[1:]))


@pytest.mark.parametrize(
    "cells",
    [["12.500", "7.250"] * 100 + ["100", "200"], each(lambda a, b: f"{a / 3:.{3 * (b > 5)}f}")],
)
def test_whole_numbers_among_three_decimals_make_no_thousands(cells):
    assert_reads(cells, list(map(float, cells)))


@pytest.mark.parametrize(("rows", "slips"), [(29, ["2O"]), (296, ["2O", "3O", "x", "2l"])])
def test_slips_among_few_values(rows, slips):
    values = [20 + i % 15 for i in range(rows)]
    assert_reads([*map(str, values), *slips], values + [math.nan] * len(slips), named="'2O'")


@pytest.mark.parametrize("others", [None, "0"])
def test_the_words_of_one_cell_are_no_unit(others):
    assert "baker" not in repr(inferred(["221 Baker Street"] + [others] * 299))


def test_a_range_that_crosses_into_thousands():
    cells = [f"${low}-${low / 200:.1f}K" for low in range(500, 800)]
    found = inferred(cells).read(raw(["$800-$1.2K", "$2-$3.5K"])).numbers
    np.testing.assert_allclose(found, [[800, 2000], [1200, 3500]])


def test_addresses_are_no_thousands():
    assert inferred(each(lambda a, b: f"192.168.{100 + a % 99}.{100 + b}")) is None
