"""The containers that a table comes in: frames, arrays, sparse matrices, dicts and lists."""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from types import NoneType
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from ...backend import HOST, Array, Device, device_of, is_array, precision_of, to_numpy
from ...checks import unexpected
from .cells import Cells, cells_of, is_missing, text_of
from .zones import Moments

_SECOND = np.timedelta64(1, "s")
ROWS_TO_FACTORIZE = 1000  # From which a frame's own library finds the distinct cells sooner.


@dataclass
class Raw:
    """One column as it was given."""

    values: Array  # A NumPy vector of any type. Zoned times are on the clock on the wall.
    is_categorical: bool = False  # By its type.
    utc: Array = None
    zone: str | None = None
    order: Sequence[str] = ()  # The categories of a type that has them in an order.
    is_ordered: bool = False  # The user has said that this order matters.

    @classmethod
    def factorized(cls, uniques: Array, codes: Array, is_categorical: bool) -> "Raw":
        """The cells `uniques[codes]`. Some row has each of the uniques."""
        raw, found = cls(uniques.take(codes), is_categorical), cells_of(uniques)
        raw.cells = Cells(found.distinct, found.codes.take(codes))
        return raw

    @cached_property
    def cells(self) -> Cells:
        return cells_of(self.values)

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind in "fiub"

    @property
    def is_empty(self) -> bool:
        if self.values.dtype.kind in "fiubmM":
            return bool(np.isnan(self.values).all())
        return all(map(is_missing, self.cells.distinct))

    @property
    def seconds(self) -> Array:
        """For durations."""
        return self.values / _SECOND

    @property
    def moments(self) -> Moments:
        """For dates and times."""
        wall = self.values.astype("M8[us]")
        seconds = (wall - np.datetime64(0, "us")) / _SECOND
        ahead = seconds * np.nan if self.utc is None else (wall - self.utc) / _SECOND
        return Moments(seconds, ahead, self.zone)

    def take(self, rows: Array) -> "Raw":
        utc = None if self.utc is None else self.utc[rows]
        return replace(self, values=self.values[rows], utc=utc)


@dataclass
class Source:
    """A whole table as it was given: a matrix of numbers, or else its columns."""

    shape: tuple[int, int]
    names: list[Any] | None
    origin: Device  # The place and float type that results go back to.
    matrix: Any = None  # Of NumPy, CuPy, or SciPy in CSR form.
    columns: Sequence[Raw] = ()

    def column(self, index: int) -> Raw:
        if self.matrix is None:
            return self.columns[index]
        if is_sparse(self.matrix):
            return Raw(self.matrix[:, [index]].toarray()[:, 0])
        with device_of(self.matrix).active():
            return Raw(to_numpy(self.matrix[:, index]))


def is_sparse(data: Any) -> bool:
    return hasattr(data, "tocsr") and type(data).__module__.startswith("scipy")


def source_of(data: Any) -> Source:
    if type(data) is np.ndarray:
        return _of_array(data)
    # Narwhals takes longer over a column than a prediction does, so these two go round it.
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if pandas and isinstance(data, pandas.DataFrame) and data.columns.is_unique:
        return _of_frame(data.columns.tolist(), _of_pandas(data), len(data))
    if polars and isinstance(data, polars.DataFrame):
        return _of_frame(data.columns, list(map(_of_polars, data.get_columns())), len(data))
    if isinstance(data, Mapping) and not is_sparse(data):
        return _of_dict(data)
    is_list = isinstance(data, list | tuple) and len(data) > 0
    if is_list and all(hasattr(row, "keys") or hasattr(row, "_asdict") for row in data):
        return _of_records(data)
    if is_list and all(isinstance(row, list | tuple) and len(row) == len(data[0]) for row in data):
        # NumPy would make every cell as wide as the longest text, and refuse lists in cells.
        if any(issubclass(kind, Collection) for kind in set(map(type, chain(*data)))):
            data = np.fromiter(chain(*data), object).reshape(len(data), -1)
        return _of_array(data)
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise unexpected("X", "a frame in memory", "a lazy one; collect it first")
    if not isinstance(frame, nw.DataFrame):
        return _of_array(data)
    return _of_frame(frame.columns, list(map(_of_series, frame.iter_columns())), len(frame))


def _of_frame(names: list[Any], columns: list[Raw], rows: int) -> Source:
    is_narrow = all(each.values.dtype == np.float32 for each in columns)
    origin = HOST.at("float32") if is_narrow else HOST
    return Source(_checked((rows, len(names))), names, origin, columns=columns)


def _of_pandas(frame: Any) -> list[Raw]:
    try:
        arrays = frame._iter_column_arrays()  # It makes no Series, which takes ten times as long.
    except AttributeError:
        arrays = (series.values for _, series in frame.items())
    return [
        Raw(array) if type(array) is np.ndarray else _of_extension(frame, index, array)
        for index, array in enumerate(arrays)
    ]


def _of_extension(frame: Any, index: int, array: Any) -> Raw:
    """A column that pandas keeps in an array of its own."""
    dtype = array.dtype
    is_categorical = dtype.name == "category"
    if isinstance(dtype, np.dtype) or getattr(dtype, "storage", None) == "python":
        return Raw(np.asarray(array))
    if not (is_categorical or dtype.name in ("str", "string")):
        return _of_series(nw.from_native(frame.iloc[:, index], series_only=True))
    if len(array) == 1:
        raw = Raw(_objects([array[0]]), is_categorical)
    elif len(array) < ROWS_TO_FACTORIZE:
        raw = Raw(array.astype(object), is_categorical)
    else:
        codes, uniques = array.factorize(use_na_sentinel=False)
        raw = Raw.factorized(uniques.astype(object), codes, is_categorical)
    if is_categorical and dtype.ordered:
        raw.order, raw.is_ordered = _texts(dtype.categories.tolist()), True
    return raw


def _of_polars(series: Any) -> Raw:
    polars, kind = sys.modules["polars"], type(series.dtype)
    if kind in (polars.Float64, polars.Float32):
        return Raw(series.to_numpy())
    if kind in (polars.Int64, polars.Int32, polars.Boolean) and not series.has_nulls():
        return Raw(series.to_numpy())
    if kind not in (polars.String, polars.Categorical):
        return _of_series(nw.from_native(series, series_only=True))
    if len(series) < ROWS_TO_FACTORIZE:
        return Raw(_objects(series.to_list()), kind is polars.Categorical)
    texts = series.cast(polars.String).fill_null("")  # Empty text is a missing value too.
    uniques = texts.unique(maintain_order=True)
    codes = texts.cast(polars.Enum(uniques)).to_physical().to_numpy()
    return Raw.factorized(_objects(uniques.to_list()), codes, kind is polars.Categorical)


def _of_records(records: Sequence[Any]) -> Source:
    rows = list(map(_as_dict, records))
    names = list(dict.fromkeys(chain.from_iterable(rows)))
    cells = _objects([row.get(name) for row in rows for name in names])
    shape = _checked((len(rows), len(names)))
    return Source(shape, names, HOST, columns=list(map(Raw, cells.reshape(shape).T)))


def _as_dict(row: Any) -> Any:
    if type(row) is dict:
        return row
    return row._asdict() if hasattr(row, "_asdict") else dict(row.items())


def _objects(cells: Collection[Any]) -> Array:
    """A vector, also where the cells are lists."""
    return np.fromiter(cells, object, len(cells))


def _texts(categories: Iterable[Any]) -> list[str]:
    return [text for text in map(text_of, categories) if text]


def _of_dict(data: Mapping[Any, Any]) -> Source:
    """Each value is a column, or a cell of the only row."""
    given = _aligned(list(data.values()))
    # As from `to_dict`, a column may be a dict, whose keys name the rows.
    keys = dict.fromkeys(key for each in given if isinstance(each, dict) for key in each)
    given = [list(map(each.get, keys)) if isinstance(each, dict) else each for each in given]
    if any(each is None or np.isscalar(each) for each in given):  # Then a list is a cell of tags.
        given = [
            [each] if isinstance(each, list | tuple) and len(each) != 1 else each for each in given
        ]
    columns = list(map(_of_sequence, given))
    lengths = sorted({len(column.values) for column in columns}) or [0]
    if len(lengths) > 1:
        raise unexpected("X", "columns of one length", f"the lengths {lengths}")
    return Source(_checked((lengths[0], len(data))), list(data), HOST, columns=columns)


def _aligned(columns: list[Any]) -> list[Any]:
    """Series of pandas that have the same rows in other orders, in the order of the first."""
    indexes = {i: each.index for i, each in enumerate(columns) if hasattr(each, "iloc")}
    first: Any = next(iter(indexes.values()), None)
    for i, index in indexes.items():
        if index.is_unique and len(index) == len(first) and index.isin(first).all():
            columns[i] = columns[i].reindex(first)
    return columns


def _of_sequence(values: Any) -> Raw:
    if type(values) in (float, int, bool, str, NoneType):  # A row's usual cells, kept quick.
        return Raw(np.array([values], object if type(values) is str else None))
    if isinstance(values, list | tuple | range):
        return Raw(_objects(values))
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return Raw(_unmasked(values))
    values = values.to_series() if hasattr(values, "get_loc") else values  # An index of pandas.
    series = nw.from_native(values, pass_through=True, allow_series=True)
    return _of_series(series) if isinstance(series, nw.Series) else Raw(_objects([values]))


def _of_series(series: Any) -> Raw:
    dtype = series.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        wall, utc = series, series.dt.convert_time_zone("UTC")
        wall, utc = (each.dt.replace_time_zone(None).to_numpy() for each in (wall, utc))
        return Raw(wall, utc=utc, zone=dtype.time_zone)
    if dtype.is_float() or dtype in (nw.Datetime, nw.Duration):
        return Raw(series.to_numpy())
    is_narrow = dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)
    if (is_narrow or dtype == nw.Boolean) and not series.null_count():
        return Raw(series.to_numpy())
    # As objects, integers keep all their digits beside a missing value.
    values = _objects(series.to_list())
    values[series.is_null().to_numpy()] = None
    if dtype != nw.Enum:
        return Raw(values, is_categorical=dtype == nw.Categorical)
    # Polars orders every Enum, whether or not the order means anything.
    order = _texts(dtype.categories)
    return Raw(values, True, order=order, is_ordered=not series.implementation.is_polars())


def _unmasked(array: Array) -> Array:
    if not isinstance(array, np.ndarray) or not hasattr(array, "mask"):
        return array
    missing: Any = np.nan if array.dtype.kind in "fiub" else None
    return np.where(array.mask, missing, np.asarray(array))


def _of_array(data: Any) -> Source:
    origin = device_of(data) if is_array(data) else HOST
    if is_sparse(data):
        from scipy.sparse import csr_array

        array = csr_array(data)
    elif not origin.in_place:
        array = to_numpy(data)
    elif origin is HOST:
        array = np.asarray(_unmasked(data))
    else:
        array = data
    shape = _checked(array.shape)
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    if array.dtype.kind in "fiub":
        return Source(shape, None, origin.at(precision_of(array) or origin.widest), array)
    return Source(shape, None, origin, columns=[Raw(column) for column in array.T])


def _checked(shape: tuple[int, ...]) -> tuple[int, int]:
    # The wording is what scikit-learn's checks look for.
    if len(shape) != 2:
        raise unexpected("X", "shape (rows, columns)", f"shape {shape}. Reshape your data")
    for size, unit in zip(shape, ("sample", "feature"), strict=True):
        if not size:
            raise ValueError(f"X has 0 {unit}(s) (shape={shape}) while a minimum of 1 is required.")
    return shape[0], shape[1]
