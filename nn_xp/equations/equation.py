"""Equations, and the one data set that holds the points of them all."""

import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from ..backend import HOST, Array, device_of, is_array
from ..checks import (
    as_array,
    require_finite,
    require_inputs,
    require_place,
    stated_precision,
    unexpected,
    within,
)
from ..data import ArrayData
from ..duals import Dual, Duals
from ..network import Sequential
from .formulas import Formula, FormulaWriter, Step
from .loss import EquationCost
from .symbols import Symbols

_KINKED = "relu", "leaky_relu", "selu"
_TRIAL_SIZES = 0.3, -0.3, 30, -30, 3000, -3000  # Of the unknowns, to find a singular point.
_FAR = 1e30


@dataclass(frozen=True, eq=False)
class Equation:
    """`residual(xp, x, u, du, d2u)` should equal `target` at the points `x`.

    It is a differential equation, a boundary or initial condition, or measured data.

    Args:
        x: The points, `(rows, inputs)`. Their device is where the work runs.
        residual: It gets what `net.derivatives` gives, and returns `(rows,)`, `(rows, k)` or a
            list of columns. A row's result depends on that row alone. It is called once, when the
            objective is made, with NumPy as `xp`. Its derivatives are found for you.
        order: The highest derivative that it is given: 0, 1 or 2. The others are None.
        target: A number, `(rows,)`, `(k,)` or `(rows, k)`. Where `weight` is 0, it may be NaN.
        weight: It multiplies the squared misses, and has one of the same shapes.

    Examples:
        >>> x = np.linspace(0, 1, 20)[:, None]
        >>> decay = nn.Equation(x, lambda xp, x, u, du, d2u: du[:, 0] + u, order=1)
        >>> start = nn.Equation([[0.0]], lambda xp, x, u, du, d2u: u, order=0, target=1)
        >>> net = nn.MLP((1, 8, 1), "tanh")
        >>> objective = nn.Objective.from_equations(net, [decay, start])
        >>> result = nn.minimize(objective, net.init(seed=0), nn.LevenbergMarquardt(), max_steps=30)
        >>> net(result.params, [[1.0]]).round(3)  # exp(-1)
        array([[0.368]])
    """

    x: Array = field(repr=False)
    residual: Callable[..., Array]
    order: int = 2
    target: Array = field(default=0, repr=False)
    weight: Array = field(default=1, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.residual):
            expected = "a function of (xp, x, u, du, d2u)"
            raise unexpected("residual", expected, reprlib.repr(self.residual))
        if not isinstance(self.order, Integral) or not 0 <= int(self.order) <= 2:
            way = "for a higher one, make a derivative another output"
            raise unexpected("order", "0, 1 or 2", f"{self.order!r}; {way}")


def cost_and_data(net: Sequential, equations: Sequence[Equation]) -> tuple[EquationCost, ArrayData]:
    """A row's targets are the number of its equation, and then its formula's columns."""
    is_list = isinstance(equations, list | tuple) and len(equations) > 0
    if not (is_list and all(isinstance(each, Equation) for each in equations)):
        raise unexpected("equations", "a list of one or more Equation", reprlib.repr(equations))
    device = next((device_of(each.x) for each in equations if is_array(each.x)), HOST)
    points, precisions = [], []
    for i, equation in enumerate(equations):
        with within(f"equations[{i}]"):
            x = as_array("x", equation.x, device)
            require_place("x", x, device, "the first points")
            require_inputs(x, net.n_inputs)
            require_finite("x", x)
            points.append(HOST.floats(x, copy=True))
            precisions.append(stated_precision(equation.x, x))

    x, formulas, tables = np.concat(points), [], []
    for i, (equation, own) in enumerate(zip(equations, points, strict=True)):
        with within(f"equations[{i}]"), HOST.active():
            formula, columns = _traced(equation, own, net, len(x))
        formulas.append(formula)
        tables.append(np.column_stack([np.full(len(own), float(i)), *columns]))
    width = max(table.shape[1] for table in tables)
    y = np.concat([np.pad(table, [(0, 0), (0, width - table.shape[1])]) for table in tables])

    cost = EquationCost(tuple(formulas))
    kinked = [f.name for f, _ in net.activations if f.is_built_in and f.name in _KINKED]
    if kinked and cost.derivatives.pairs:
        found = f"{kinked[0]!r}, whose slope jumps"
        raise unexpected("net", "smooth activations for d2u, such as 'tanh' or 'sin'", found)
    precision = max(filter(None, precisions), default=None)
    device = device.at(precision or device.widest)
    with device.active():
        data = ArrayData(device.floats(x), device.floats(y), None, (net.n_inputs, width), cost)
    return cost, data.within(data.whole, precision)


def _traced(
    equation: Equation, x: Array, net: Sequential, all_rows: int
) -> tuple[Formula, list[Array]]:
    """Its misses, scaled so that half their mean square over all rows is its part of the cost."""
    writer, count = FormulaWriter(), len(x)
    shapes = [(net.n_outputs, *[net.n_inputs] * order) for order in range(equation.order + 1)]
    given = [*(Symbols.unknowns(writer, count, shape) for shape in shapes), None, None][:3]
    try:
        found = equation.residual(np, x, *given)
        found = np.column_stack(found) if isinstance(found, list | tuple) else found
    except Exception as error:
        shown = [each.shape if each is not None else "None (raise `order`)" for each in given]
        shapes_given = f"x is {x.shape}, u {shown[0]}, du {shown[1]} and d2u {shown[2]}"
        raise ValueError(f"residual: {error}. Its {shapes_given}") from error
    if not isinstance(found, Symbols):
        raise unexpected("residual", "an array that depends on u", reprlib.repr(found))
    if found.ndim not in (1, 2) or len(found) != count or found.axis not in (0, None):
        raise unexpected("residual", f"shape ({count},) or ({count}, k)", f"shape {found.shape}")
    found = found.reshape(count, -1)

    weight, target = (_per_miss(n, getattr(equation, n), found.shape) for n in ("weight", "target"))
    require_finite("weight", weight)
    if weight.min() < 0:
        raise unexpected("weight", "no negative weight", f"{weight.min():g}")
    target = target if np.isfinite(target).all() else np.where(weight > 0, target, 0.0)
    require_finite("target", target, "finite numbers wherever the weight is above 0")
    # As a column, the scale keeps the formula the same for any number of points.
    scale = np.sqrt(weight * all_rows / count) + np.zeros((count, 1))
    misses: Any = np.where(scale > 0, (found - target) * scale, 0)
    formula, columns = writer.finish(misses.places())
    if not formula.unknowns:
        raise unexpected("residual", "an array that depends on u", "a constant")
    _require_regular(formula, columns, x)
    # What is not finite now is in a branch that `where` does not take.
    return formula, [np.nan_to_num(each, posinf=_FAR, neginf=-_FAR) for each in columns]


def _require_regular(formula: Formula, columns: list[Array], x: Array) -> None:
    """Refuse a point where the misses are not finite whatever `u` is, as for `du / x` at 0."""
    xp, is_singular = Duals(np, x.dtype), np.ones(len(x), bool)
    factors = {unknown: 1.5 + math.sin(i) for i, unknown in enumerate(formula.unknowns)}

    def read(size: float, step: Step) -> Dual:
        if step.kind == "column":
            return xp.dual(columns[step.setting])
        return xp.dual(np.array(size * factors[step.setting]))

    for size in _TRIAL_SIZES:
        is_singular &= ~np.isfinite(sum(each.value for each in formula(xp, partial(read, size))))
        if not is_singular.any():
            return
    row = int(is_singular.argmax())
    found = f"none at row {row}, where x is {x[row].tolist()}; leave it out, or use xp.where"
    raise unexpected("residual", "finite numbers", found)


def _per_miss(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """A matrix that broadcasts to the misses."""
    array, (count, width) = HOST.floats(as_array(name, value)), shape
    if array.shape == (count,) and count == width > 1:
        found = f"shape {array.shape}, which could be either"
        raise unexpected(name, f"shape {(count, 1)} for the rows, or {(1, width)}", found)
    matrix = array[:, None] if array.shape == (count,) else np.atleast_2d(array)
    if matrix.shape not in (shape, (count, 1), (1, width), (1, 1)):
        raise unexpected(name, f"a number, or shape {(count,)} or {shape}", f"shape {array.shape}")
    return matrix
