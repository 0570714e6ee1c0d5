"""An elementwise function as CUDA C++, by tracing the very function that NumPy runs."""

import math
from collections.abc import Hashable
from functools import lru_cache

import numpy as np

from ..engine import Kernel
from ..tracing.graph import Node, trace

C_TYPES = {
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "int64": "Index",
    "bool": "bool",
}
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


def literal(number: float) -> str:
    bits = np.float64(number).view(np.int64)
    return repr(number) if math.isfinite(number) else f"__longlong_as_double({bits}LL)"


def _expression(node: Node) -> str:
    if node.operation == "input":
        return f"entry.x{node.setting}"
    if node.operation == "number":
        return literal(node.setting)
    if node.operation == "constant":
        return literal(np.frombuffer(node.setting, node.dtype).item())
    if node.operation in _LOGIC:
        return _LOGIC[node.operation].format(*(f"v{i}" for i in node.inputs))
    operands = [f"{C_TYPES[node.dtype]}(v{i})" for i in node.inputs]
    if node.operation in _ARITHMETIC:
        return _ARITHMETIC[node.operation].format(*operands)
    return f"{node.operation}({', '.join(operands)})"


@lru_cache(maxsize=1024)
def elementwise_code(
    function: Kernel, constants: tuple[Hashable, ...], dtypes: tuple[str | None, ...], real: str
) -> tuple[str, int]:
    """Statements over the matrices `m0`, `m1`, ..., and how many of those it writes.

    An argument whose type is None is a Python float, and is the next of `n0`, `n1`, ...
    """
    graph = trace(function, constants, tuple(((1, 1), each or real) for each in dtypes), real)
    matrices, numbers = iter(range(len(dtypes))), iter(range(len(dtypes)))
    loads = [
        f"m{next(matrices)}(r, c)" if each else f"T(__longlong_as_double(n{next(numbers)}))"
        for each in dtypes
    ]
    fields = (f"{C_TYPES[each or real]} x{i};" for i, each in enumerate(dtypes))
    lines = [
        f"struct Entry {{ {' '.join(fields)} }};",
        f"auto load = [&](int r, int c) {{ return Entry{{{', '.join(loads)}}}; }};",
        "each_entry<ROWS, WIDTH>(rows, load, [&](int r, int c, Entry entry) {",
        *(f"  {C_TYPES[n.dtype]} v{i} = {_expression(n)};" for i, n in enumerate(graph.nodes)),
        *(f"  m{i}(r, c) = v{place};" for i, place in enumerate(graph.outputs)),
        "});",
    ]
    return "\n".join(lines), len(graph.outputs)
