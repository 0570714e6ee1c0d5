"""Write LLVM's intermediate representation as text, with Python's operators."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np


class Type(NamedTuple):
    element: str  # "float", "double", "i1", "i32", "i64" or "ptr".
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def is_real(self) -> bool:
        return self.element in ("float", "double")

    @property
    def size(self) -> int:
        """The bytes of one element."""
        return 4 if self.element in ("float", "i32") else 8

    def of(self, element: str) -> "Type":
        return Type(element, self.lanes)


FLAG, INDEX, POINTER = Type("i1"), Type("i64"), Type("ptr")
ELEMENTS = {"float32": "float", "float64": "double", "int32": "i32", "int64": "i64"}
DTYPES = {element: name for name, element in ELEMENTS.items()} | {"i1": "bool"}


def _arithmetic(real: str, integer: str, reflected: bool = False) -> Callable[..., "Value"]:
    def operate(self: "Value", other: Any) -> "Value":
        a, b = self.code.alike(*((other, self) if reflected else (self, other)))
        if a.type.element == "i1" and integer != "mul":
            raise TypeError("arithmetic on two booleans")
        return self.code.emit(a.type, f"{real if a.type.is_real else integer} {a}, {b.name}")

    return operate


def _comparison(real: str, integer: str) -> Callable[..., "Value"]:
    def compare(self: "Value", other: Any) -> "Value":
        a, b = self.code.alike(self, other)
        test = f"fcmp {real}" if a.type.is_real else f"icmp {integer}"
        return self.code.emit(a.type.of("i1"), f"{test} {a}, {b.name}")

    return compare


def _bitwise(name: str) -> Callable[..., "Value"]:
    def operate(self: "Value", other: Any) -> "Value":
        a, b = self.code.alike(self, other)
        if a.type.is_real:
            raise TypeError(f"`{name}` of floats")
        return self.code.emit(a.type, f"{name} {a}, {b.name}")

    return operate


class Value:
    """A number, vector or address in the code being written."""

    def __init__(self, code: "Code", type: Type, name: str) -> None:
        self.code, self.type, self.name = code, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __truediv__ = _arithmetic("fdiv", "sdiv")  # Of integers it rounds down, as sizes need.
    __rtruediv__ = _arithmetic("fdiv", "sdiv", reflected=True)
    __lt__, __le__ = _comparison("olt", "slt"), _comparison("ole", "sle")
    __gt__, __ge__ = _comparison("ogt", "sgt"), _comparison("oge", "sge")
    __eq__ = _comparison("oeq", "eq")  # type: ignore[assignment]
    __ne__ = _comparison("une", "ne")  # type: ignore[assignment]
    __and__, __or__, __xor__ = _bitwise("and"), _bitwise("or"), _bitwise("xor")
    __lshift__, __rshift__ = _bitwise("shl"), _bitwise("ashr")

    def __invert__(self) -> "Value":
        return self ^ self.code.constant(-1, self.type)

    def __neg__(self) -> "Value":
        return self * -1

    def __abs__(self) -> "Value":
        return self.code.real_function("fabs", self)

    def __pow__(self, exponent: object) -> "Value":
        if isinstance(exponent, int | float) and exponent in (2, 3, 4):
            return self * self ** (exponent - 1) if exponent != 2 else self * self
        return self.code.real_function("pow", self, exponent)

    def __rpow__(self, base: object) -> "Value":
        return self.code.real_function("pow", base, self)

    @property
    def dtype(self) -> Any:
        return np.dtype(DTYPES[self.type.element])

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when the code runs")


class Variable:
    """A value that loops and branches may replace. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._code, self._type = first.code, first.type
        self._slot = first.code.slot(first.type)
        self.set(first)

    def get(self) -> Value:
        return self._code.load(self._type, self._slot)

    def set(self, value: Any) -> None:
        self._code.store(self._code.convert(value, self._type), self._slot)


class Code:
    """One function. `real` is the vector type that a Python float alone takes."""

    def __init__(self, real: Type, *parameters: Type) -> None:
        self.real = real
        self.arguments = [Value(self, each, f"%a{i}") for i, each in enumerate(parameters)]
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}

    def text(self, name: str) -> str:
        header = f"define void @{name}({', '.join(map(str, self.arguments))}) nounwind {{"
        return "\n".join([*self._declarations, header, *self._slots, *self._lines, "ret void\n}"])

    def write(self, line: str) -> None:
        self._lines.append(line)

    def emit(self, type: Type, instruction: str) -> Value:
        name = f"%v{len(self._lines)}"
        self.write(f"{name} = {instruction}")
        return Value(self, type, name)

    def slot(self, type: Type) -> Value:
        name = f"%s{len(self._slots)}"
        self._slots.append(f"{name} = alloca {type}")
        return Value(self, POINTER, name)

    # Values.

    def constant(self, number: Any, type: Type = INDEX) -> Value:
        if type.is_real:  # LLVM reads either float type from the bits of a double.
            exact = float(np.float32(number) if type.element == "float" else number)
            if 0 < abs(exact) < np.finfo(DTYPES[type.element]).tiny:
                raise TypeError(f"its constant {number} is subnormal")
            text = "0x" + struct.pack(">d", exact).hex()
        else:
            text = str(number)
        lanes = ", ".join([f"{type.element} {text}"] * type.lanes)
        return Value(self, type, text if type.lanes == 1 else f"<{lanes}>")

    def integers(self, numbers: Any) -> Value:
        entries = [f"i32 {number}" for number in numbers]
        return Value(self, Type("i32", len(entries)), f"<{', '.join(entries)}>")

    def convert(self, value: Any, type: Type) -> Value:
        if not isinstance(value, Value):
            return self.constant(value, type)
        if value.type == type:
            return value
        if value.type.element == "i1" and type.is_real:
            return self.select(value, self.constant(1, type), 0)
        raise TypeError(f"it mixes {value.type} with {type}")

    def alike(self, *operands: Any) -> list[Value]:
        """The operands in one type. Beside a number, a boolean becomes a float."""
        types = [each.type for each in operands if isinstance(each, Value)]
        numeric = [each for each in types if each.element != "i1"]
        type = numeric[0] if numeric else types[0] if len(types) == len(operands) else self.real
        return [self.convert(each, type) for each in operands]

    def cast(self, instruction: str, value: Value, element: str) -> Value:
        type = value.type.of(element)
        return self.emit(type, f"{instruction} {value} to {type}")

    def select(self, flag: Value, yes: Any, no: Any) -> Value:
        if flag.type.element != "i1":
            raise TypeError("its condition is not boolean")
        yes, no = self.alike(yes, no)
        return self.emit(yes.type, f"select {flag}, {yes}, {no}")

    def shuffle(self, lanes: Any, first: Value, second: Value) -> Value:
        """These lanes of the two vectors, numbered as if they were joined."""
        order = self.integers(lanes)
        type = Type(first.type.element, order.type.lanes)
        return self.emit(type, f"shufflevector {first}, {second}, {order}")

    def splat(self, scalar: Value, lanes: int) -> Value:
        type = Type(scalar.type.element, lanes)
        vector = self.emit(type, f"insertelement {type} poison, {scalar}, i32 0")
        return self.shuffle([0] * lanes, vector, vector)

    def intrinsic(self, name: str, result: Type | None, *operands: Value) -> Any:
        types = ", ".join(str(each.type) for each in operands)
        self._declarations[f"declare {result or 'void'} @llvm.{name}({types})"] = None
        call = f"call {result or 'void'} @llvm.{name}({', '.join(map(str, operands))})"
        return self.emit(result, call) if result else self.write(call)

    def call(self, address: Value, *arguments: Value) -> None:
        function = self.cast("inttoptr", address, "ptr")
        self.write(f"call void {function.name}({', '.join(map(str, arguments))})")

    def real_function(self, name: str, *operands: Any) -> Value:
        """One of LLVM's own functions, such as `sqrt`, of vectors of floats."""
        values = [self.convert(each, self.real) for each in operands]
        value: Value = self.intrinsic(f"{name}.{self._suffix}", self.real, *values)
        return value

    @property
    def _suffix(self) -> str:
        return f"v{self.real.lanes}f{8 * self.real.size}"

    # Memory. Offsets are in bytes.

    def at(self, address: Value, offset: Any) -> Value:
        return self.emit(POINTER, f"getelementptr i8, {address}, {self.convert(offset, INDEX)}")

    def load(self, type: Type, address: Value) -> Value:
        return self.emit(type, f"load {type}, {address}, align {type.size}")

    def store(self, value: Value, address: Value) -> None:
        self.write(f"store {value}, {address}, align {value.type.size}")

    def store_first(self, count: Value, vectors_and_addresses: list[tuple[Value, Value]]) -> None:
        """Store at most `count` lanes of each vector."""
        lanes, needs_mask = self.real.lanes, self.constant(1, FLAG)
        if lanes * self.real.size < 64:  # Without AVX-512 a mask is slow, so a full one has none.
            with self.when(count >= lanes):
                for vector, address in vectors_and_addresses:
                    self.store(vector, address)
            needs_mask = (count < lanes) & (count > 0)
        with self.when(needs_mask):
            alignment, mask = self.constant(self.real.size, Type("i32")), self.lanes_below(count)
            for pair in vectors_and_addresses:
                self.intrinsic(f"masked.store.{self._suffix}.p0", None, *pair, alignment, mask)

    def prefetch(self, address: Value) -> None:
        for_reading, into_every_cache, as_data = (self.constant(n, Type("i32")) for n in (0, 3, 1))
        self.intrinsic("prefetch.p0", None, address, for_reading, into_every_cache, as_data)

    def lanes_below(self, count: Value) -> Value:
        """The mask of a vector's first `count` lanes."""
        lanes = self.real.lanes
        limit = self.splat(self.cast("trunc", self.least(count, lanes), "i32"), lanes)
        mask: Value = self.integers(range(lanes)) < limit
        return mask

    # Control.

    def least(self, a: Any, b: Any) -> Value:
        return self.select(a < b, a, b)

    def most(self, a: Any, b: Any) -> Value:
        return self.select(a > b, a, b)

    @contextmanager
    def when(self, flag: Value, is_rare: bool = False) -> Iterator[None]:
        name, odds = (
            f"b{len(self._lines)}",
            ', !prof !{!"branch_weights", i32 1, i32 9999}' * is_rare,
        )
        self.write(f"br {flag}, label %{name}.then, label %{name}.end{odds}\n{name}.then:")
        yield
        self.write(f"br label %{name}.end\n{name}.end:")

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A `while` loop. The test is written twice, so that a turn takes one jump."""
        with self.when(condition()):
            name = f"b{len(self._lines)}"
            self.write(f"br label %{name}.turn\n{name}.turn:")
            yield
            self.write(f"br {condition()}, label %{name}.turn, label %{name}.done\n{name}.done:")

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        counter = Variable(self.convert(start, INDEX))
        with self.repeat(lambda: counter.get() < stop):
            # `freeze` hides the counter from loop strength reduction, which is slow to compile.
            yield self.emit(INDEX, f"freeze {counter.get()}")
            counter.set(counter.get() + step)
