"""Record an elementwise function as scalar source code, by calling it on symbols.

Only operations that IEEE 754 rounds exactly are known here, so that compiled code gives NumPy's
bits. A function that uses `exp` or `tanh` is left to NumPy, whose vectorised versions are fast.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .base import Array, Kernel


def _operator(template: str, kind: str = "real") -> Callable[..., "Symbol"]:
    return lambda self, *others: self.trace.record(template, self, *others, kind=kind)


@dataclass(eq=False)
class Symbol:
    """An entry of a float array ("real"), a comparison's result ("flag") or a "scalar"."""

    trace: "Trace"
    name: str
    kind: str

    __array_ufunc__ = None  # NumPy's functions must refuse it, not wrap it in an object array.
    __add__ = __radd__ = _operator("{0} + {1}")
    __mul__ = __rmul__ = _operator("{0} * {1}")
    __sub__, __rsub__ = _operator("{0} - {1}"), _operator("{1} - {0}")
    __truediv__, __rtruediv__ = _operator("{0} / {1}"), _operator("{1} / {0}")
    __neg__, __abs__ = _operator("-{0}"), _operator("abs({0})")
    __lt__, __le__ = _operator("{0} < {1}", "flag"), _operator("{0} <= {1}", "flag")
    __gt__, __ge__ = _operator("{0} > {1}", "flag"), _operator("{0} >= {1}", "flag")

    @property
    def dtype(self) -> str:
        return self.kind

    def __bool__(self) -> bool:
        raise TypeError("a traced function cannot branch on a value")

    def __eq__(self, other: object) -> bool:
        raise TypeError("equality is not traced")


@dataclass
class Trace:
    """The recording, which is also the namespace that the traced function receives."""

    is_scalar: list[bool]
    lines: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)

    def record(self, template: str, *operands: Any, kind: str = "real") -> Symbol:
        if not any(isinstance(each, Symbol) and each.kind == "real" for each in operands):
            raise TypeError("without a float array among the operands, NumPy would use float64")
        return self._assign(template.format(*map(self._source, operands)), kind)

    def _source(self, operand: Any) -> str:
        if isinstance(operand, Symbol):
            return operand.name
        if type(operand) not in (int, float):
            raise TypeError("only Python numbers take the array's float type")
        return f"real({float(operand)!r})"

    def _assign(self, source: str, kind: str) -> Symbol:
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = real({source})" if kind == "real" else f"{name} = {source}")
        return Symbol(self, name, kind)

    def abs(self, a: Symbol) -> Symbol:
        return self.record("abs({0})", a)

    def sqrt(self, a: Symbol) -> Symbol:
        return self.record("sqrt({0})", a)

    def maximum(self, a: Any, b: Any) -> Symbol:
        return self.record("{0} if ({0} > {1}) | ({0} != {0}) else {1}", a, b)

    def minimum(self, a: Any, b: Any) -> Symbol:
        return self.record("{0} if ({0} < {1}) | ({0} != {0}) else {1}", a, b)

    def where(self, flag: Symbol, a: Any, b: Any) -> Symbol:
        return self.record(f"{{0}} if {flag.name} else {{1}}", a, b)

    def astype(self, a: Symbol, dtype: str) -> Symbol:
        if dtype != "real":
            raise TypeError("only a cast to the array's own float type is traced")
        return self._assign(a.name, "real")


def trace(function: Kernel, arguments: tuple[Array, ...]) -> Trace | None:
    """The recording of `function(xp, *arguments)`, or None if it does what is not known here."""
    recording = Trace([type(a) is float for a in arguments])
    symbols = [
        Symbol(recording, f"x{i}", "scalar" if is_scalar else "real")
        for i, is_scalar in enumerate(recording.is_scalar)
    ]
    try:
        recording.results = [result.name for result in function(recording, *symbols)]
    except (TypeError, AttributeError):
        return None
    return recording
