"""A native call: how Python describes it, and how a kernel reads that description.

Kernels do not depend on sizes, so each is compiled once. All have one signature: they get a row of
64-bit words, the step, the member, the range of rows to compute, and scratch memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..device import Array
from ..phases import Access
from .compiler import Compiled
from .ir import INDEX, POINTER, Code, Type, Value

# Every buffer is followed by this many bytes. So a kernel may read whole vectors past a row's end,
# and needs masks only to write.
MARGIN = 256
_HEADER, _SETTINGS, _STRIDES = 3, 7, 4


class Operand(NamedTuple):
    """A matrix for each step and member. Strides are in bytes, and 0 where it is the same."""

    array: Array
    address: int
    per_step: int
    per_member: int
    per_row: int
    per_column: int


class Call(NamedTuple):
    kernel: Compiled
    members: int  # 1 if all members share its result.
    rows: int  # Any range of them can be computed alone.
    settings: Sequence[int]
    operands: Sequence[Operand]
    accesses: Sequence[Access]
    work: int  # About the multiplications that would take as long.
    is_by_rows: bool = True

    def words(self) -> list[int]:
        settings = [*self.settings, *[0] * (_SETTINGS - len(self.settings))]
        places = [word for operand in self.operands for word in operand[1:]]
        return [self.kernel.address, self.members, self.rows, *settings, *places]


def word(code: Code, words: Value, index: int, type: Type = INDEX) -> Value:
    return code.load(type, code.at(words, 8 * index))


class Matrix(NamedTuple):
    """An operand inside a kernel, for the current step and member."""

    address: Value
    per_row: Value
    per_column: Value

    def row(self, i: Value) -> Value:
        return self.address.code.at(self.address, i * self.per_row)

    def corner(self, i: Value | int, j: Value | int) -> "Matrix":
        """The part of it from row `i` and column `j` on."""
        offset = self.per_row * i + self.per_column * j
        return self._replace(address=self.address.code.at(self.address, offset))

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.address, self.per_column, self.per_row)


class Kernel(Code):
    """The code of a kernel, which computes the rows from `first` to `stop`."""

    def __init__(self, real: Type) -> None:
        super().__init__(real, POINTER, INDEX, INDEX, INDEX, INDEX, POINTER)
        self._words, self._step, self._member, self.first, self.stop, self.scratch = self.arguments

    def settings(self, count: int) -> list[Value]:
        return [word(self, self._words, _HEADER + i) for i in range(count)]

    def operands(self, count: int) -> list[Matrix]:
        return [self._operand(_HEADER + _SETTINGS + i * (1 + _STRIDES)) for i in range(count)]

    def _operand(self, index: int) -> Matrix:
        per_step, per_member, *strides = (
            word(self, self._words, index + 1 + i) for i in range(_STRIDES)
        )
        offset = self._step * per_step + self._member * per_member
        return Matrix(self.at(word(self, self._words, index, POINTER), offset), *strides)
