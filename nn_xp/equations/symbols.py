"""Stand-ins for `u`, `du` and `d2u`, which write down what a residual does with them.

They are NumPy arrays of objects, so indexing, sums and `einsum` are NumPy's own. Two rows stand for
all: the formula must be the same for both, and must not mix them. What the residual computes from
`x` alone is an ordinary array, which becomes a column of the data where it meets a stand-in.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..backend import Array, Composites, is_array, to_numpy
from ..checks import as_array
from ..duals import ELEMENTWISE
from .formulas import FormulaWriter, Unknown

_STANDARD_NAMES = {
    **{"absolute": "abs", "fabs": "abs", "power": "pow", "float_power": "pow"},
    **{"bitwise_and": "logical_and", "bitwise_or": "logical_or", "invert": "logical_not"},
}
_METHODS = (
    *("sum", "mean", "var", "std", "prod", "max", "min", "trace", "diagonal", "dot", "clip"),
    *("squeeze", "swapaxes", "ravel", "astype", "copy"),
)
_MIXES_ROWS = "it mixes rows"
_BROADCASTS = "shapes (rows, 1) and (rows,) meet, and give (rows, rows); write u[:, 0] or x[:, 0]"
_MOST_CONSTANTS = 16  # An axis as long as the rows may be one of inputs, unless it is longer.


class Term:
    """One number: a step of the formula, and which of the two rows it belongs to, if any."""

    def __init__(self, writer: FormulaWriter, place: int, row: int | None) -> None:
        self.writer, self.place, self.row = writer, place, row

    def __add__(self, other: Any) -> Any:
        return _applied("add", self, other)

    def __mul__(self, other: Any) -> Any:
        return _applied("multiply", self, other)

    def __truediv__(self, other: Any) -> Any:
        return _applied("divide", self, other)

    def __sub__(self, other: Any) -> Any:
        return _applied("subtract", self, other)

    __radd__, __rmul__ = __add__, __mul__


def _applied(name: str, *operands: Any) -> Any:
    terms = [each for each in operands if isinstance(each, Term)]
    if not terms:
        return float(getattr(np, name)(*operands))
    writer, rows = terms[0].writer, {each.row for each in terms} - {None}
    if len(rows) > 1:
        raise TypeError(_MIXES_ROWS)
    places = [each.place if isinstance(each, Term) else writer.number(each) for each in operands]
    return Term(writer, writer.apply(name, places), next(iter(rows), None))


class Symbols(NDArrayOperatorsMixin):
    """An array for `count` points. Its `terms` have two of them, or the only one."""

    dtype, device = np.dtype(float), "cpu"

    def __init__(self, writer: FormulaWriter, count: int, terms: Any) -> None:
        self._writer, self._count = writer, count
        self.terms = terms = np.asarray(terms, object)
        rows = np.vectorize(lambda term: getattr(term, "row", None), [object])(terms)
        fits = (a for a, index in enumerate(np.indices(terms.shape)) if (rows == index).all())
        self.axis = next(fits, None) if count > 1 else None  # That of the rows.
        if count > 1 and (self.axis is None or terms.shape[self.axis] != 2):
            raise TypeError(_MIXES_ROWS)

    @classmethod
    def unknowns(cls, writer: FormulaWriter, count: int, shape: tuple[int, ...]) -> "Symbols":
        """`shape` has the outputs, and then the inputs once for each order."""
        terms = np.empty((min(count, 2), *shape), object)
        for row, output, *inputs in np.ndindex(terms.shape):
            place = writer.note("unknown", Unknown(output, tuple(sorted(inputs))))
            terms[row, output, *inputs] = Term(writer, place, row)
        return cls(writer, count, terms)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._count if a == self.axis else n for a, n in enumerate(self.terms.shape))

    ndim = property(lambda self: self.terms.ndim)
    size = property(lambda self: int(np.prod(self.shape)))
    T = property(np.transpose)
    mT = property(np.matrix_transpose)

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"it uses an array's {name}")
        return partial(getattr(np, name), self)

    def reshape(self, *shape: Any) -> Any:
        return np.reshape(self, shape[0] if np.ndim(shape[0]) else shape)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, np.ravel(axes).tolist() or None)

    def flatten(self) -> Any:
        return np.ravel(np.copy(self))

    def __iter__(self) -> Any:
        return map(self._like, self.terms)

    def __getitem__(self, index: Any) -> "Symbols":
        expected = np.broadcast_to(0, self.shape)[index].shape
        with suppress(IndexError):
            if (part := self._like(self.terms[index])).shape == expected:
                return part
        raise TypeError("it picks some rows; give those an Equation of their own")

    def __setitem__(self, index: Any, values: Any) -> None:
        self.terms[index] = self[index]._terms_of(values)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        ways = "use xp.where for a choice, xp.stack to join columns, xp.zeros_like(u) to assign"
        raise TypeError(f"it reads the values of u or its derivatives; {ways}")

    __array__ = __bool__ = __float__ = __int__ = _refuse

    def _like(self, terms: Any) -> "Symbols":
        return Symbols(self._writer, self._count, terms)

    def _terms_of(self, operand: Any, broadcasts: bool = True) -> Any:
        """Those of an operand beside this one. Its axes line up from the last, or the first."""
        if isinstance(operand, Symbols):
            return operand.terms
        values = to_numpy(as_array("an operand", operand)).astype(float)
        axis = -1 if self.axis is None else self.axis + broadcasts * (values.ndim - self.ndim)
        if not (0 <= axis < values.ndim and values.shape[axis] == self._count):
            if self._count > _MOST_CONSTANTS and self._count in values.shape:
                raise TypeError(_BROADCASTS)
            return values.astype(object)
        values = np.moveaxis(values, axis, -1)
        terms = np.empty((*values.shape[:-1], 2), object)
        for index in np.ndindex(values.shape[:-1]):
            place = self._writer.column(values[index].copy())
            terms[index] = [Term(self._writer, place, row) for row in range(2)]
        return np.moveaxis(terms, -1, axis)

    def _elementwise(self, name: str, *operands: Any) -> "Symbols":
        function = np.frompyfunc(partial(_applied, name), len(operands), 1)
        shapes, rows = set(map(np.shape, operands)), self._count
        is_square = np.broadcast_shapes(*shapes).count(rows) > 1 and rows > _MOST_CONSTANTS
        if is_square or (rows > 1 and {(rows,), (rows, 1)} <= shapes):
            raise TypeError(_BROADCASTS)
        return self._like(function(*map(self._terms_of, operands)))

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, out: Any = ()) -> Any:
        name = _STANDARD_NAMES.get(ufunc.__name__, ufunc.__name__).replace("arc", "a")
        if method != "__call__" or (name not in ELEMENTWISE and name not in _COMPOSED):
            raise TypeError(f"it applies {ufunc.__name__} to u, whose derivative is not known")
        found = (_COMPOSED.get(name) or partial(self._elementwise, name))(*operands)
        if out and isinstance(out[0], Symbols):  # As in `total += term`.
            out[0][...] = found
        return found

    def __array_function__(self, function: Any, _: Any, given: Any, options: Any) -> Any:
        name = function.__name__
        if name in _COMPOSED:
            return _COMPOSED[name](*given, **options)
        if name == "where":
            return self._elementwise(name, *given)
        if name in ("reshape", "broadcast_to") and self.axis is not None:
            shape = list(np.atleast_1d(options.pop("shape", None) or given[1]))
            if self._count in shape:
                shape[shape.index(self._count)] = 2
            given = self, shape

        def as_terms(each: Any, has_rows: bool) -> Any:
            if isinstance(each, list | tuple):
                return type(each)(as_terms(item, has_rows) for item in each)
            is_operand = isinstance(each, Symbols) or (has_rows and is_array(each) and each.ndim)
            return self._terms_of(each, broadcasts=False) if is_operand else each

        def applied(has_rows: bool) -> Any:
            found = function(*as_terms(given, has_rows), **options)
            return [*map(self._like, found)] if type(found) in (list, tuple) else self._like(found)

        try:
            with suppress(*[TypeError] * (self._count <= _MOST_CONSTANTS)):
                return applied(has_rows=True)
            return applied(has_rows=False)  # A constant was by chance as long as the rows.
        except TypeError as error:
            why = error if str(error) in (_MIXES_ROWS, _BROADCASTS) else "its slope is not known"
            raise TypeError(f"it applies xp.{name} to u, but {why}") from error

    def reduced(self, name: str, axis: Any = None, keepdims: bool = False) -> "Symbols":
        function = np.frompyfunc(partial(_applied, name), 2, 1, identity=None)
        return self._like(function.reduce(self.terms, axis, keepdims=keepdims))

    def filled(self, value: float) -> "Symbols":
        place = self._writer.number(value)
        return self._like(np.frompyfunc(lambda t: Term(t.writer, place, t.row), 1, 1)(self.terms))

    def places(self) -> list[int]:
        """Of the columns of a `(rows, k)` result."""
        first, *others = ([term.place for term in row] for row in self.terms)
        if any(other != first for other in others):
            raise TypeError("it treats the rows differently")
        return first


def _matmul(a: Any, b: Any) -> Any:
    if np.ndim(b) == 1:
        return np.sum(a * b, axis=-1)
    if np.ndim(a) == 1:
        return np.sum(np.expand_dims(a, -1) * b, axis=-2)
    terms = (a[..., :, k, None] * b[..., None, k, :] for k in range(np.shape(a)[-1]))
    return reduce(operator.add, terms)


def _determinant(a: Any, columns: Sequence[int] | None = None) -> Any:
    """By cofactors, along the first of the rows that are left."""
    columns = range(a.shape[-1]) if columns is None else columns
    minors = ([other for other in columns if other != column] for column in columns)
    terms = (
        (-1) ** i * a[..., -len(columns), columns[i]] * _determinant(a, minor)
        for i, minor in enumerate(minors)
    )
    return sum(terms) if columns else 1


def _astype(x: Any, dtype: Any) -> Any:
    if np.dtype(dtype).kind not in "bf":
        raise TypeError(f"it casts u to {np.dtype(dtype)}; use xp.floor")
    return x != 0 if np.dtype(dtype).kind == "b" else x * 1.0


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord not in (None, 2) or (ord and np.size(axis) > 1):
        raise TypeError("it takes another norm than the Euclidean; write that one out")
    return _NumPy().norm(x, axis=axis, keepdims=keepdims)


class _NumPy(Composites):
    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


# What NumPy does not do for objects, or would do by their values.
_COMPOSED: dict[str, Callable[..., Array]] = {
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "positive": np.copy,
    "astype": _astype,
    "zeros_like": lambda x, **_: x.filled(0),
    "empty_like": lambda x, **_: x.filled(0),
    "ones_like": lambda x, **_: x.filled(1),
    "full_like": lambda x, fill_value, **_: x.filled(fill_value),
    "max": lambda x, *given, **named: x.reduced("maximum", *given, **named),
    "min": lambda x, *given, **named: x.reduced("minimum", *given, **named),
    "matmul": _matmul,
    "dot": _matmul,
    **{name: getattr(_NumPy(), name) for name in ("clip", "vecdot", "var", "std")},
    "norm": _norm,
    "vector_norm": _norm,
    "det": _determinant,
}
