"""Trace a function into a graph of operations on matrices.

Each node is a matrix: a vector is one row, and a number is one entry. What has no place here, such
as a third axis or a branch on a value, raises.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..device import to_numpy
from .composites import Composites

# By the standard's names. The first are also operators, whose methods have the operator's name.
_ARITHMETIC = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "pow": "pow",
}
_LOGIC = {"logical_and": "and_", "logical_or": "or_", "logical_xor": "xor"}
_TESTS = {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "equal": "eq"}
_TESTS |= {"not_equal": "ne", "logical_not": "invert"}
_SIGNS = {"negative": "neg", "abs": "abs"}
_OTHERS = {"matmul": "matmul", "remainder": "mod", "floor_divide": "floordiv"}
OPERATORS = {
    name: getattr(operator, method)
    for name, method in (_ARITHMETIC | _LOGIC | _TESTS | _SIGNS).items()
    if name != "abs"  # `cupy.fuse` has it only as a function.
}
_FUNCTIONS = (
    *("where", "maximum", "minimum", "sign", "square", "sqrt", "exp", "expm1", "log", "log1p"),
    *("tanh", "sin", "cos", "abs"),
)
ELEMENTWISE = {*OPERATORS, *_FUNCTIONS, "astype", "broadcast"}
_NUMPY_NAMES = {"absolute": "abs", "power": "pow", "concatenate": "concat", "dot": "matmul"}
_METHODS = ("sum", "mean", "var", "std", "max", "min", "clip", "astype", "copy", "dot")


class Node(NamedTuple):
    operation: str
    inputs: tuple[int, ...]  # The places of earlier nodes.
    shape: tuple[int, ...]
    dtype: str
    setting: Any = None  # An input's number, a constant's bytes, a slice's ranges, an axis.


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]


# The shape and the type of each argument, or None for None.
Signature = tuple[tuple[tuple[int, ...], str] | None, ...]


def trace(
    function: Callable[..., Any], constants: Sequence[Hashable], arguments: Signature, real: str
) -> Graph:
    """The operations of `function(xp, *constants, *arguments)`. `real` is the float type."""
    xp = Tracer(real)
    given = [
        each and Traced(xp, xp.note("input", (), *each, i), 2) for i, each in enumerate(arguments)
    ]
    outputs = tuple(xp.asarray(each).node for each in function(xp, *constants, *given))
    return Graph(tuple(xp.nodes), outputs)


class Traced:
    """A stand-in for an array. As with NumPy's, its views and aliases see a change in place."""

    device = "cpu"

    def __init__(self, xp: "Tracer", node: int, ndim: int) -> None:
        if ndim > 2:
            raise TypeError("it makes an array of three axes")
        self.xp, self._node, self.ndim = xp, node, ndim

    @property
    def node(self) -> int:
        return self._node

    def replace(self, node: int) -> None:
        self._node = node

    @property
    def shape(self) -> tuple[int, ...]:
        return self.xp.nodes[self.node].shape[2 - self.ndim :]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return np.dtype(self.xp.nodes[self.node].dtype)

    @property
    def T(self) -> "Traced":
        return _View(self, list(map(range, self.shape)), True, 2) if self.ndim == 2 else self

    mT = T

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Traced":
        items = list(index) if isinstance(index, tuple) else [index]
        if not all(isinstance(i, int | np.integer | slice | None) or i is ... for i in items):
            raise TypeError("it indexes by an array")
        at = items.index(...) if ... in items else len(items)
        items[at : at + 1] = [slice(None)] * (self.ndim - sum(i not in (None, ...) for i in items))
        ranges, axis = list(map(range, self.xp.nodes[self.node].shape)), 2 - self.ndim
        kept: list[int | None] = []  # The matrix's axis for each of the result's.
        for item in items:
            if item is None:
                kept.append(None)
                continue
            picked = ranges[axis][item]
            kept += [axis] * isinstance(picked, range)
            ranges[axis] = picked if isinstance(picked, range) else range(picked, picked + 1)
            axis += 1
        if any(each.step < 0 for each in ranges):
            raise TypeError("it takes a reversed slice")
        return _View(self, ranges, kept[-1:] == [0] or kept[:-1] == [1], len(kept))

    def __setitem__(self, index: Any, value: Any) -> None:
        self[index].assign(value)

    def assign(self, value: Any) -> "Traced":
        node = self.xp.astype(self.xp.broadcast_to(value, self.shape), self.dtype).node
        if node != self.node:
            self.replace(node)
        return self

    def reshape(self, *shape: Any) -> "Traced":
        return self.xp.reshape(self, shape[0] if isinstance(shape[0], tuple) else shape)

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"it uses an array's {name}")
        return partial(getattr(self.xp, name), self)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else method
        return getattr(self.xp, name)(*operands, **options)

    def __array_function__(self, function: Any, _: Any, operands: Any, options: Any) -> Any:
        return getattr(self.xp, function.__name__)(*operands, **options)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("it reads an array's values in Python, or keeps the array")

    __array__ = __bool__ = __float__ = __int__ = __index__ = __reduce_ex__ = _refuse


def _add_operator(name: str, method: str) -> None:
    def apply(self: Traced, *others: Any) -> Any:
        return getattr(self.xp, name)(self, *others)

    setattr(Traced, f"__{method}__", apply)
    if name not in _TESTS | _SIGNS:
        setattr(Traced, f"__r{method}__", lambda self, other: getattr(self.xp, name)(other, self))
        setattr(Traced, f"__i{method}__", lambda self, other: self.assign(apply(self, other)))


for _name, _method in (_ARITHMETIC | _LOGIC | _TESTS | _SIGNS | _OTHERS).items():
    _add_operator(_name, _method.strip("_"))


class _View(Traced):
    """Some rows and columns of `base`, perhaps transposed."""

    def __init__(self, base: Traced, ranges: list[range], is_transposed: bool, ndim: int) -> None:
        super().__init__(base.xp, base.node, ndim)
        self._base, self._ranges, self._is_transposed = base, ranges, is_transposed

    @property
    def node(self) -> int:
        node = self.xp.sliced(self._base.node, *self._ranges)
        return self.xp.transposed(node) if self._is_transposed else node

    def replace(self, node: int) -> None:
        xp, old, (rows, columns) = self.xp, self._base.node, self._ranges
        if rows.step > 1 or columns.step > 1:
            raise TypeError("it assigns to a slice with a step")
        if not (rows and columns):
            return
        height, width = xp.nodes[old].shape
        left, right = (
            xp.sliced(old, rows, r) for r in (range(columns.start), range(columns.stop, width))
        )
        above, below = (
            xp.sliced(old, r, range(width)) for r in (range(rows.start), range(rows.stop, height))
        )
        middle = xp.joined([left, xp.transposed(node) if self._is_transposed else node, right], 1)
        self._base.replace(xp.joined([above, middle, below], 0))


class Tracer(Composites):
    """The `xp` of a function that is being traced."""

    def __init__(self, real: str) -> None:
        self.nodes: list[Node] = []
        self._real = real
        self._places: dict[Node, int] = {}  # So that nothing is computed twice.

    def __getattr__(self, name: str) -> Any:
        if name in _NUMPY_NAMES:
            return getattr(self, _NUMPY_NAMES[name])
        if name in ELEMENTWISE:
            return partial(self._elementwise, name)
        found = getattr(np, name)  # Such as `pi`, `float32`, `finfo` or `eye`.
        if isinstance(found, type) or not callable(found):
            return found

        def of_constants(*arguments: Any, **options: Any) -> Any:
            if any(isinstance(each, Traced) for each in arguments):
                raise TypeError(f"it uses xp.{name}")
            made = found(*arguments, **options)
            is_real = isinstance(made, np.ndarray) and made.dtype.kind == "f"
            return self.asarray(made) if is_real else made

        return of_constants

    # Nodes.

    def note(self, *fields: Any) -> int:
        if (node := Node(*fields)) not in self._places:
            self._places[node] = len(self.nodes)
            self.nodes.append(node)
        return self._places[node]

    def transposed(self, place: int) -> int:
        node = self.nodes[place]
        if node.operation == "transpose":
            return node.inputs[0]
        return self.note("transpose", (place,), node.shape[::-1], node.dtype)

    def sliced(self, place: int, rows: range, columns: range) -> int:
        shape, node = (len(rows), len(columns)), self.nodes[place]
        if shape == node.shape:
            return place
        return self.note("slice", (place,), shape, node.dtype, (rows, columns))

    def joined(self, places: list[int], axis: int) -> int:
        places = [each for each in places if self.nodes[each].shape[axis]] or places[:1]
        shapes = [self.nodes[place].shape for place in places]
        (across,), along = {each[1 - axis] for each in shapes}, sum(each[axis] for each in shapes)
        shape = (across, along) if axis else (along, across)
        return (
            self.note("concat", tuple(places), shape, self._real, axis) if places[1:] else places[0]
        )

    def _elementwise(self, name: str, *operands: Any) -> Any:
        if not any(isinstance(each, Traced) for each in operands):
            return getattr(np, name)(*operands)
        traced = [self._operand(each) for each in operands]
        nodes = [self.nodes[each.node] for each in traced]
        dtypes = {node.dtype for node in nodes[name == "where" :]}
        if name in _TESTS or name in _LOGIC:
            dtypes = {"bool"}
        dtype = dtypes.pop() if len(dtypes) == 1 and name != "divide" else self._real
        shapes = {node.shape for node in nodes} - {(1, 1)}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes((1, 1), *shapes)
        node = self.note(name, tuple(each.node for each in traced), shape, dtype)
        return Traced(self, node, max(each.ndim for each in traced))

    def _operand(self, x: Any) -> Traced:
        if isinstance(x, int | float | np.generic):
            return Traced(self, self.note("number", (), (1, 1), self._real, float(x)), 0)
        return self.asarray(x)

    def _reduce(self, name: str, x: Any, axis: Any = None, keepdims: bool = False) -> Traced:
        x = self.astype(x, self._real)
        if not x.size:
            return self.asarray(getattr(np, name)(np.zeros(x.shape), axis, keepdims=keepdims))
        picked = range(x.ndim) if axis is None else np.ravel(axis)
        axes, place = {range(2 - x.ndim, 2)[each] for each in picked}, x.node
        if 1 in axes:
            place = self._along_rows(name, place)
        if 0 in axes and name == "sum" and 1 not in axes:  # A product reads the rows as they lie.
            place = self.matmul(np.ones((1, len(x))), x).node
        elif 0 in axes:
            place = self.transposed(self._along_rows(name, self.transposed(place)))
        if axes == {1} and x.ndim == 2 and not keepdims:
            place = self.transposed(place)
        return Traced(self, place, x.ndim - len(axes) * (not keepdims))

    def _along_rows(self, name: str, place: int) -> int:
        node, inputs = self.nodes[place], (place,)
        factors = {self.nodes[each][2:4] for each in node.inputs}
        if (name, node.operation, factors) == ("sum", "multiply", {node[2:4]}):
            return self.note("row_dot", node.inputs, (node.shape[0], 1), self._real)
        return self.note(f"row_{name}", inputs, (node.shape[0], 1), self._real)

    # The standard's functions.

    def asarray(self, x: Any, dtype: Any = None, device: Any = None, copy: Any = None) -> Traced:
        if isinstance(x, Traced):
            x = self.copy(x) if copy else x
            return x if dtype in (None, x.dtype) else self.astype(x, dtype)
        values = to_numpy(x) if hasattr(x, "__dlpack__") else np.asarray(x)
        matrix = np.atleast_2d(values).astype(self._real)
        node = self.note("constant", (), matrix.shape, self._real, matrix.tobytes())
        constant = Traced(self, node, values.ndim)
        return self._elementwise("not_equal", constant, 0) if values.dtype == bool else constant

    def copy(self, x: Traced) -> Traced:
        return Traced(self, x.node, x.ndim)

    def astype(self, x: Any, dtype: Any, copy: bool = True) -> Traced:
        x = self.asarray(x)
        if x.dtype == dtype:
            return self.copy(x)
        if np.dtype(dtype) != self._real:
            raise TypeError("it casts to another type than that of its arguments")
        node = self.note("astype", (x.node,), self.nodes[x.node].shape, self._real)
        return Traced(self, node, x.ndim)

    def broadcast_to(self, x: Any, shape: tuple[int, ...]) -> Traced:
        x, matrix = self.asarray(x), (1, 1, *shape)[-2:]
        node = self.nodes[x.node]
        if np.broadcast_shapes(node.shape, matrix) != matrix:
            raise ValueError(f"it broadcasts {x.shape} to {shape}")
        place = (
            x.node
            if node.shape == matrix
            else self.note("broadcast", (x.node,), matrix, node.dtype)
        )
        return Traced(self, place, len(shape))

    def full_like(self, x: Any, fill_value: float, dtype: Any = None, device: Any = None) -> Traced:
        return self.broadcast_to(float(fill_value), x.shape)

    def zeros_like(self, x: Any, **options: Any) -> Traced:
        return self.full_like(x, 0)

    def ones_like(self, x: Any, **options: Any) -> Traced:
        return self.full_like(x, 1)

    empty_like = zeros_like

    def matmul(self, a: Any, b: Any) -> Traced:
        a, b = self.astype(a, self._real), self.astype(b, self._real)
        if not (a.size and b.size):
            return self.broadcast_to(0.0, (np.zeros(a.shape) @ np.zeros(b.shape)).shape)
        if b.ndim == 1:
            return self.matmul(a, b[:, None])[..., 0]
        shape = (self.nodes[a.node].shape[0], b.shape[1])
        return Traced(self, self.note("matmul", (a.node, b.node), shape, self._real), a.ndim)

    def matrix_transpose(self, x: Traced) -> Traced:
        return x.T

    def reshape(self, x: Traced, shape: tuple[int, ...]) -> Traced:
        shape = np.broadcast_to(0, x.shape).reshape(shape).shape
        matrix, own = (1, 1, *shape)[-2:], self.nodes[x.node].shape
        if matrix != own and (matrix != own[::-1] or 1 not in own):
            raise TypeError("it reshapes a matrix")
        return _View(x, list(map(range, own)), matrix != own, len(shape))

    def expand_dims(self, x: Any, axis: int = 0) -> Traced:
        x = self.asarray(x)
        return self.reshape(x, np.expand_dims(np.broadcast_to(0, x.shape), axis).shape)

    def concat(self, arrays: Sequence[Any], axis: int = 0) -> Traced:
        parts = [self.astype(each, self._real) for each in arrays]
        ndim = parts[0].ndim
        return Traced(self, self.joined([x.node for x in parts], range(2 - ndim, 2)[axis]), ndim)

    def stack(self, arrays: Sequence[Any], axis: int = 0) -> Traced:
        return self.concat([self.expand_dims(each, axis) for each in arrays], axis)

    def sum(self, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        return self._reduce("sum", x, axis, keepdims)

    def max(self, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        return self._reduce("max", x, axis, keepdims)
