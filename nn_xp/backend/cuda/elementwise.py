"""An elementwise function as CUDA C++, by tracing the very function that NumPy runs."""

from collections.abc import Hashable
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from ..engine import Kernel
from ..tracing.graph import Node, trace

_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "Index", "bool": "bool"}
C_TYPES = {np.dtype(name): type for name, type in _TYPES.items()}
# These are compiled in, as they spare work. Other numbers may change, and are a kernel's arguments.
_LITERALS = {-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0}
# The other operations are functions of the standard's name, in CUDA or in `operations.cuh`.
_ARITHMETIC = {"add": "{} + {}", "subtract": "{} - {}", "divide": "{} / {}", "negative": "-{}"}
_ARITHMETIC |= {
    "square": "multiply({0}, {0})",
    "abs": "fabs({})",
    "astype": "{}",
    "broadcast": "{}",
}
# These take their operands in their own types.
_LOGIC = {"less": "{} < {}", "less_equal": "{} <= {}", "equal": "{} == {}", "not_equal": "{} != {}"}
_LOGIC |= {"greater": "{} > {}", "greater_equal": "{} >= {}", "where": "{} ? {} : {}"}
_LOGIC |= {"logical_and": "{} && {}", "logical_or": "{} || {}", "logical_not": "!{}"}
_LOGIC |= {"logical_xor": "!{} != !{}"}


def _number(node: Node) -> float | None:
    if node.operation == "constant":
        return float(np.frombuffer(node.setting, node.dtype).item())
    return node.setting if node.operation == "number" else None


def _expression(node: Node) -> str:
    if node.operation == "input":
        return f"entry.x{node.setting}"
    if node.operation in _LOGIC:
        return _LOGIC[node.operation].format(*(f"v{i}" for i in node.inputs))
    operands = [f"{_TYPES[node.dtype]}(v{i})" for i in node.inputs]
    if node.operation in _ARITHMETIC:
        return _ARITHMETIC[node.operation].format(*operands)
    return f"{node.operation}({', '.join(operands)})"


@lru_cache(maxsize=1024)
def elementwise_code(
    function: Kernel, constants: tuple[Hashable, ...], dtypes: tuple[Any, ...], real: str
) -> tuple[str, int, list[float]]:
    """Statements over the matrices `m0`, `m1`, ...; how many of those they write; and numbers.

    An argument whose type is None is a Python float. The statements take the bits of those, and
    then of the numbers, from `n0`, `n1`, ...
    """
    names = [real if each is None else each.name for each in dtypes]
    graph = trace(function, constants, tuple(((1, 1), name) for name in names), real)
    matrices, floats = (f"m{i}(r, c)" for i in count()), (f"from_bits(n{i})" for i in count())
    loads = ", ".join(next(floats if each is None else matrices) for each in dtypes)
    fields = " ".join(f"{_TYPES[name]} x{i};" for i, name in enumerate(names))
    lines, numbers = [], []
    for i, node in enumerate(graph.nodes):
        if (number := _number(node)) is None:
            value = _expression(node)
        elif number in _LITERALS:
            value = repr(number)
        else:
            value = next(floats)
            numbers.append(number)
        lines.append(f"  {_TYPES[node.dtype]} v{i} = {value};")
    lines += [f"  m{i}(r, c) = v{place};" for i, place in enumerate(graph.outputs)]
    head = [
        f"struct Entry {{ {fields} }};",
        f"auto load = [&](int r, int c) {{ return Entry{{{loads}}}; }};",
        "each_entry<ROWS, WIDTH>(rows, load, [&](int r, int c, Entry entry) {",
    ]
    return "\n".join([*head, *lines, "});"]), len(graph.outputs), numbers
