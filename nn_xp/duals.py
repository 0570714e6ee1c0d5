"""Dual numbers: arrays that carry their slopes through a function, by the chain rule.

They differentiate what has no hand-derived rule: the residual of a user's equation, and a rule for
second derivatives, which such an equation differentiates once more.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from .backend import OPERATORS, Array, Composites, Namespace

# The slope by each operand, from the operands and the result `a`.
_SLOPES: dict[str, Sequence[Callable[..., Array]]] = {
    "add": [lambda xp, x, y, a: 1.0] * 2,
    "subtract": [lambda xp, x, y, a: 1.0, lambda xp, x, y, a: -1.0],
    "multiply": [lambda xp, x, y, a: y, lambda xp, x, y, a: x],
    "divide": [lambda xp, x, y, a: 1.0 / y, lambda xp, x, y, a: -a / y],
    "pow": [lambda xp, x, y, a: _power_slope(x, y), lambda xp, x, y, a: a * _log(xp, x)],
    "remainder": [lambda xp, x, y, a: 1.0, lambda xp, x, y, a: (a - x) / y],
    "hypot": [lambda xp, x, y, a: x / a, lambda xp, x, y, a: y / a],
    "atan2": [lambda xp, y, x, a: x / (x * x + y * y), lambda xp, y, x, a: -y / (x * x + y * y)],
    "logaddexp": [lambda xp, x, y, a: xp.exp(x - a), lambda xp, x, y, a: xp.exp(y - a)],
    "negative": [lambda xp, x, a: -1.0],
    "reciprocal": [lambda xp, x, a: -a * a],
    "square": [lambda xp, x, a: 2.0 * x],
    "sqrt": [lambda xp, x, a: 0.5 / a],
    "exp": [lambda xp, x, a: a],
    "expm1": [lambda xp, x, a: xp.exp(x)],
    "log": [lambda xp, x, a: 1.0 / x],
    "log1p": [lambda xp, x, a: 1.0 / (1.0 + x)],
    "log2": [lambda xp, x, a: 1 / math.log(2) / x],
    "log10": [lambda xp, x, a: 1 / math.log(10) / x],
    "sin": [lambda xp, x, a: xp.cos(x)],
    "cos": [lambda xp, x, a: -xp.sin(x)],
    "tan": [lambda xp, x, a: 1.0 + a * a],
    "asin": [lambda xp, x, a: 1.0 / xp.sqrt(1.0 - x * x)],
    "acos": [lambda xp, x, a: -1.0 / xp.sqrt(1.0 - x * x)],
    "atan": [lambda xp, x, a: 1.0 / (1.0 + x * x)],
    "sinh": [lambda xp, x, a: xp.cosh(x)],
    "cosh": [lambda xp, x, a: xp.sinh(x)],
    "tanh": [lambda xp, x, a: 1.0 - a * a],
    "asinh": [lambda xp, x, a: 1.0 / xp.sqrt(x * x + 1.0)],
    "acosh": [lambda xp, x, a: 1.0 / xp.sqrt(x * x - 1.0)],
    "atanh": [lambda xp, x, a: 1.0 / (1.0 - x * x)],
}
COMPARISONS = "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"
LOGIC = "logical_and", "logical_or", "logical_xor", "logical_not"
_STEPWISE = *COMPARISONS, *LOGIC, "sign", "floor", "ceil", "zeros_like", "ones_like", "full_like"
ELEMENTWISE = {*_SLOPES, *_STEPWISE, "where", "abs", "maximum", "minimum", "astype"}
_ROOTS = "sqrt", "pow"  # Infinitely steep at 0, yet constant where their operand is.
# These do to the slopes what they do to the value.
_LINEAR = "sum", "reshape", "expand_dims", "broadcast_to", "matrix_transpose", "take"


def _power_slope(x: Array, power: Array) -> Array:
    if isinstance(power, float) and power in (0, 1, 2):  # These need no `pow`.
        return 2.0 * x if power == 2 else power
    return power * x ** (power - 1.0)


def _log(xp: Namespace, x: Array) -> Array:
    """For the slope of `x**y` by `y`, which is 0 where `x` is."""
    if isinstance(x, float):
        return math.log(x) if x > 0 else 0.0
    return xp.log(xp.where(x == 0.0, 1.0, x))


def _times(slope: Array, factor: Array) -> Array:
    if isinstance(slope, float) and slope == 1:
        return factor
    return slope if isinstance(factor, float) and factor == 1 else slope * factor


class Dual:
    """A value, and its slopes by named variables. Others are 0, and these broadcast to it."""

    __array_ufunc__ = None  # So that NumPy's operators leave the work to these.

    def __init__(self, xp: "Duals", value: Array, slopes: dict[Hashable, Array]) -> None:
        self.xp, self.value, self.slopes = xp, value, slopes
        self._view_of: tuple[Dual, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "size", "dtype", "device"):
            return getattr(self.value, name)
        if name in ("T", "mT"):
            return self.xp.linear(lambda a: getattr(a, name), self)
        if name not in ("sum", "mean", "max", "min", "var", "std", "clip", "astype"):
            raise AttributeError(f"it uses an array's {name}")
        return partial(getattr(self.xp, name), self)

    def __len__(self) -> int:
        return len(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __getitem__(self, index: Any) -> "Dual":
        part = self.xp.linear(lambda a: a[index], self)
        part._view_of = self, index
        return part

    def __setitem__(self, index: Any, new: Any) -> None:
        def assigned(whole: Array, part: Array) -> Array:
            whole = whole * 1.0
            whole[index] = part
            return whole

        self.become(self.xp.linear(assigned, self, new))

    def become(self, new: "Dual") -> "Dual":
        """A change in place, which an array that it was cut from sees too."""
        self.value, self.slopes = new.value, new.slopes
        if self._view_of:
            self._view_of[0][self._view_of[1]] = new
        return self


def _add_operator(name: str, method: str) -> None:
    def apply(self: Dual, *others: Any) -> Any:
        return getattr(self.xp, name)(self, *others)

    setattr(Dual, f"__{method}__", apply)
    setattr(Dual, f"__r{method}__", lambda self, other: getattr(self.xp, name)(other, self))
    setattr(Dual, f"__i{method}__", lambda self, other: self.become(apply(self, other)))


for _name, _function in (OPERATORS | {"abs": operator.abs, "matmul": operator.matmul}).items():
    _add_operator(_name, _function.__name__.strip("_"))


class Duals(Composites):
    """The namespace of dual numbers whose values are arrays of `xp`, in the float type `dtype`."""

    def __init__(self, xp: Namespace, dtype: Any) -> None:
        self._xp, self._dtype = xp, dtype

    def __getattr__(self, name: str) -> Any:
        if name in _SLOPES or name in _STEPWISE:
            return partial(self._elementwise, name)
        if name in _LINEAR:
            function = getattr(self._xp, name)
            return lambda x, *given, **named: self.linear(lambda a: function(a, *given, **named), x)
        found = getattr(self._xp, name)  # Such as `pi`, `float32` or `eye`.
        if isinstance(found, type) or not callable(found):
            return found

        def of_constants(*given: Any, **named: Any) -> Dual:
            if any(isinstance(each, Dual) and each.slopes for each in given):
                raise TypeError(f"it uses xp.{name}, whose derivative is not known")
            values = (each.value if isinstance(each, Dual) else each for each in given)
            return Dual(self, found(*values, **named), {})

        return of_constants

    def dual(self, x: Any) -> Dual:
        if isinstance(x, Dual):
            return x
        return Dual(self, float(x) if isinstance(x, int | float) else x, {})

    # Elementwise.

    def _elementwise(self, name: str, *given: Any, **named: Any) -> Dual:
        operands, slopes = list(map(self.dual, given)), dict[Hashable, Array]()
        values = [each.value for each in operands]
        a = (OPERATORS.get(name) or getattr(self._xp, name))(*values, **named)
        for operand, rule in zip(operands, _SLOPES.get(name, ()), strict=False):
            factor = rule(self._xp, *values, a) if operand.slopes else None
            for key, slope in operand.slopes.items():
                term = _times(slope, factor)
                if name in _ROOTS and not isinstance(slope, float):  # As in `sqrt(maximum(u, 0))`.
                    term = self._xp.where(slope == 0.0, 0.0, term)
                slopes[key] = slopes[key] + term if key in slopes else term
        return Dual(self, a, slopes)

    def where(self, condition: Any, yes: Any, no: Any) -> Dual:
        flags, yes, no = self.dual(condition).value, self.dual(yes), self.dual(no)

        def picked(a: Array, b: Array) -> Array:
            if isinstance(a, float) and isinstance(b, float):  # One must tell the float type.
                a = self._xp.astype(flags, self._dtype) * a
            return self._xp.where(flags, a, b)

        keys = yes.slopes | no.slopes
        slopes = {k: picked(yes.slopes.get(k, 0.0), no.slopes.get(k, 0.0)) for k in keys}
        return Dual(self, picked(yes.value, no.value), slopes)

    # At a tie, each takes the side that makes `sigmoid` right at 0.

    def abs(self, x: Dual) -> Dual:
        return self.where(self.greater(x, 0.0), x, self.negative(x))

    def maximum(self, a: Any, b: Any) -> Dual:
        return self.where(self.less(a, b), b, a)

    def minimum(self, a: Any, b: Any) -> Dual:
        return self.where(self.greater(a, b), b, a)

    def astype(self, x: Dual, dtype: Any) -> Dual:
        return Dual(self, self._xp.astype(x.value, dtype), x.slopes)

    # Of whole arrays.

    def linear(self, function: Callable[..., Array], *given: Any) -> Dual:
        """A function that is linear in all its operands together."""
        operands = list(map(self.dual, given))
        keys = dict.fromkeys(key for each in operands for key in each.slopes)
        slopes = {key: function(*(self.slope(each, key) for each in operands)) for key in keys}
        return Dual(self, function(*(each.value for each in operands)), slopes)

    def slope(self, x: Dual, key: Hashable) -> Array:
        """In the shape of the value."""
        slope, shape = x.slopes.get(key, 0.0), getattr(x.value, "shape", ())
        if getattr(slope, "shape", ()) == shape:
            return slope
        return self._xp.zeros_like(x.value) + slope

    def concat(self, arrays: Sequence[Any], axis: int = 0) -> Dual:
        return self.linear(lambda *parts: self._xp.concat(parts, axis=axis), *arrays)

    concatenate = concat

    def stack(self, arrays: Sequence[Any], axis: int = 0) -> Dual:
        return self.linear(lambda *parts: self._xp.stack(parts, axis=axis), *arrays)

    def matmul(self, a: Any, b: Any) -> Dual:
        a, b = self.dual(a), self.dual(b)
        left = self.linear(lambda each: each @ b.value, a)
        right = {key: a.value @ self.slope(b, key) for key in b.slopes}
        return self._elementwise("add", left, Dual(self, 0.0, right)) if right else left

    def max(self, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        is_top = self.astype(x == self._xp.max(x.value, axis=axis, keepdims=True), self._dtype)
        total, ties = (self.sum(a, axis=axis, keepdims=keepdims) for a in (x * is_top, is_top))
        return self.divide(total, ties)


def change(xp: Namespace, function: Callable[..., Any], *given: tuple[Array, Array]) -> Any:
    """How the results of `function(xp, *values)` change. Each value comes with its change, or None.

    A value or a result may be None, and the results are one array or a tuple of them.
    """
    duals = Duals(xp, next(value for value, _ in given if value is not None).dtype)

    def of(result: Any) -> Array:
        return None if result is None else duals.slope(duals.dual(result), 0)

    arguments = (a if a is None else Dual(duals, a, {} if d is None else {0: d}) for a, d in given)
    found = function(duals, *arguments)
    return tuple(map(of, found)) if isinstance(found, tuple | list) else of(found)
