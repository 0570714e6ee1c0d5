"""Read arrays, sparse matrices and data frames as numbers and categories."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse

from ..backend import HOST, Array, Backend, backend_of, is_array, precision_of, to_numpy
from ..checks import unexpected

# A text column with more distinct values than this, nearly all of them numbers, is spoilt numbers.
_FEW_VALUES = 20
# Dates, times, and amounts such as "1,100.00", "12%" and "$5", which are useless as categories.
_FORMATTED = re.compile(r"[-+($€£]*\d[\d\s.,:/TZ+-]*[%$€£)]?")
_UNUSABLE = (Collection, complex, date, time, timedelta, np.datetime64, np.timedelta64)


@dataclass
class Table:
    numbers: Any
    """The columns of numbers, NaN where missing: a NumPy, CuPy or CSR matrix."""
    categories: dict[int, tuple[list[str | None], Array]]
    """By column: its distinct values (None for missing), and each row's index among them."""
    names: list[str]
    origin: Backend
    """The place and float type that results go back to."""

    @property
    def count(self) -> int:
        return int(self.numbers.shape[0])

    @property
    def home(self) -> Backend:
        return backend_of(self.numbers) if is_array(self.numbers) else HOST

    @property
    def numeric(self) -> list[int]:
        return [column for column in range(len(self.names)) if column not in self.categories]


def as_frame(data: Any) -> Any:
    """`data` as a narwhals frame, or None if it is no frame."""
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise unexpected("X", "a frame in memory", "a lazy one; collect it first")
    return frame if isinstance(frame, nw.DataFrame) else None


def read_table(data: Any, categorical: Collection[int] | None = None) -> Table:
    """`categorical` are the columns of categories, once a fit has settled them."""
    if (frame := as_frame(data)) is not None:
        _require_shape(frame.shape)
        columns = [_frame_column(frame.get_column(name)) for name in frame.columns]
        narrow = all(dtype == nw.Float32 for dtype in frame.schema.dtypes())
        origin = HOST.at("float32" if narrow else "float64")
        return _from_columns(columns, list(map(repr, frame.columns)), categorical, origin)

    origin = backend_of(data) if is_array(data) else HOST
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(np.float64), np.nan)
    elif scipy.sparse.issparse(data):
        data = scipy.sparse.csr_array(data)
    elif not origin.in_place:
        data = to_numpy(data)
    elif origin is HOST:
        data = np.asarray(data)
    _require_shape(data.shape)
    names = list(map(str, range(data.shape[1])))
    if data.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    if data.dtype.kind not in "fiub" or categorical:
        dense = data.toarray() if scipy.sparse.issparse(data) else to_numpy(data)
        return _from_columns([(column, False) for column in dense.T], names, categorical, origin)
    return Table(data, {}, names, origin.at(precision_of(data) or origin.widest))


def _require_shape(shape: tuple[int, ...]) -> None:
    # The wording is what scikit-learn's checks look for.
    if len(shape) != 2:
        raise unexpected("X", "shape (rows, columns)", f"shape {shape}. Reshape your data")
    for size, unit in zip(shape, ("sample", "feature"), strict=True):
        if not size:
            raise ValueError(f"X has 0 {unit}(s) (shape={shape}) while a minimum of 1 is required.")


def _frame_column(series: Any) -> tuple[Array, bool]:
    """A column's values, and whether its type says that they are categories."""
    dtype = series.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        return series.cast(nw.Float64).to_numpy(), False
    if dtype.is_temporal() or dtype.is_nested():
        found = f"the type {dtype}; derive numbers from it, or drop it"
        raise unexpected(f"X, column {series.name!r}", "numbers, text or categories", found)
    values = np.fromiter(series.to_list(), dtype=object, count=len(series))
    values[series.is_null().to_numpy()] = None
    return values, dtype in (nw.Categorical, nw.Enum)


def _from_columns(
    columns: list[tuple[Array, bool]],
    names: list[str],
    categorical: Collection[int] | None,
    origin: Backend,
) -> Table:
    numbers, categories = [], {}
    for index, (values, declared) in enumerate(columns):
        name = f"X, column {names[index]}"
        is_category = declared if categorical is None else index in categorical
        if values.dtype.kind in "fiub" and not is_category:
            numbers.append(values)
            continue
        distinct, codes = _distinct(name, values, is_category)
        parsed = None if is_category else _parse(name, distinct, required=categorical is not None)
        if parsed is None:
            categories[index] = distinct, codes
        else:
            numbers.append(parsed[codes])
    matrix = np.empty((len(columns[0][0]), len(numbers)))
    for index, values in enumerate(numbers):
        matrix[:, index] = values
    return Table(matrix, categories, names, origin)


def _distinct(name: str, values: Array, is_category: bool) -> tuple[list[str | None], Array]:
    seen: dict[str | None, int] = {}
    cells = values.tolist() if values.dtype.kind not in "mM" else values
    codes = [seen.setdefault(_text(name, cell, is_category), len(seen)) for cell in cells]
    return list(seen), np.array(codes, dtype=np.int32)


def _text(name: str, cell: object, is_category: bool) -> str | None:
    """One spelling for equal cells: a gap turns a column's 3 into 3.0, and its True into 1."""
    if isinstance(cell, str):
        return cell.strip() or None
    if cell is None or type(cell).__name__ == "NAType":
        return None
    if not isinstance(cell, Real | Decimal | np.bool_):
        if isinstance(cell, _UNUSABLE) and not (is_category or isinstance(cell, bytes)):
            found = f"found a {type(cell).__name__}; derive numbers from it, or drop it"
            raise TypeError(f"{name}: each argument must be a string or a number, {found}")
        return str(cell)
    if not math.isfinite(value := float(cell)):
        return None if math.isnan(value) else str(value)
    return str(int(cell)) if value.is_integer() else repr(value)  # type: ignore[arg-type]


def as_number(text: str | None) -> float | None:
    """The number that a cell spells, NaN for a gap, or None for a word."""
    try:
        return math.nan if text is None else None if "_" in text else float(text)
    except ValueError:
        return None


def _parse(name: str, distinct: list[str | None], required: bool) -> Array | None:
    """The values as numbers, or None if they are text."""
    numbers = list(map(as_number, distinct))
    words = [text or "" for text, number in zip(distinct, numbers, strict=True) if number is None]
    if not words:
        has_codes = not required and any(re.fullmatch(r"0\d+", text or "") for text in distinct)
        return None if has_codes else np.array(numbers)
    if required:
        raise unexpected(name, "numbers, as in fit", repr(words[0]))
    others = [word for word in words if not _FORMATTED.fullmatch(word)]
    if len(distinct) - len(others) > max(_FEW_VALUES, 9 * len(others)):
        advice = "convert such cells or mark them as missing, or make the column categorical"
        raise unexpected(
            name, "plain numbers or words", f"numbers or dates like {words[0]!r}; {advice}"
        )
    return None
