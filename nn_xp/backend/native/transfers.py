"""The kernels between a caller's arrays and a recording. None reads past the end of an array."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager

from .calls import MARGIN, Kernel, word
from .ir import FLAG, INDEX, POINTER, Code, Type, Value, Variable

# Where a tuple has its items, and where an array has the addresses of its data and of its strides.
# These are part of the binary interfaces of CPython and NumPy.
_ITEMS, _DATA, _STRIDES = tuple.__basicsize__, object.__basicsize__, object.__basicsize__ + 24


@contextmanager
def _each_vector(code: Kernel, columns: Value) -> Iterator[tuple[Value, Value]]:
    """A loop along a row: the offset in bytes, and the entries that are left."""
    with code.loop(0, columns, code.real.lanes) as j:
        yield j * code.real.size, columns - j


def copy(real: Type) -> Kernel:
    """From any layout to any other."""
    code = Kernel(real)
    (columns,), (out, source) = code.settings(1), code.operands(2)
    row_bytes, is_volatile = columns * real.size, code.constant(0, FLAG)
    has_rows = (columns == 1) | ((out.per_column == real.size) & (source.per_column == real.size))
    is_flat = has_rows & (out.per_row == row_bytes) & (source.per_row == row_bytes)
    # For a few entries, a call of `memcpy` takes longer than the loop.
    in_bulk = is_flat | (has_rows & (columns > 8))
    rows = code.select(is_flat, code.stop - code.first, code.constant(1))
    with code.when(in_bulk), code.loop(code.first, code.stop, rows) as i:
        places = out.row(i), source.row(i)
        code.intrinsic("memcpy.p0.p0.i64", None, *places, rows * row_bytes, is_volatile)
    with code.when(~in_bulk), code.loop(code.first, code.stop) as i:
        to, start = out.row(i), source.row(i)
        with code.loop(0, columns) as j:
            entry = code.load(Type(real.element), code.at(start, j * source.per_column))
            code.store(entry, code.at(to, j * out.per_column))
    return code


def outer(real: Type) -> Kernel:
    code = Kernel(real)
    (height, width), (out, left, right) = code.settings(2), code.operands(3)
    with code.loop(code.first, code.stop) as i, code.loop(0, height) as k:
        factor = code.load(Type(real.element), code.at(left.row(i), k * left.per_column))
        factor, to = code.splat(factor, real.lanes), code.at(out.row(i), k * width * real.size)
        with _each_vector(code, width) as (offset, count):
            products = factor * code.load(real, code.at(right.row(i), offset))
            code.store_first(count, [(products, code.at(to, offset))])
    return code


def flag_unless_finite(real: Type) -> Kernel:
    """Its second setting is the address of the flag."""
    code = Kernel(real)
    (columns, flag), (a,) = code.settings(2), code.operands(1)
    is_bad = Variable(code.constant(0, real.of("i1")))
    rows = code.select(a.per_row == columns * real.size, code.stop - code.first, code.constant(1))
    with (
        code.loop(code.first, code.stop, rows) as i,
        _each_vector(code, rows * columns) as (offset, count),
    ):
        values = code.load(real, code.at(a.row(i), offset))
        inside = code.lanes_below(code.least(count, real.lanes))
        is_bad.set(is_bad.get() | (inside & ~(abs(values) < float("inf"))))
    with code.when(code.intrinsic(f"vector.reduce.or.v{real.lanes}i1", FLAG, is_bad.get())):
        code.store(code.constant(1), code.cast("inttoptr", flag, "ptr"))
    return code


def binder() -> Code:
    """`bind(tables, arguments, rows)`: write a call's sizes and addresses into a recording.

    `tables` starts with a flag, and three tables follow, each after its number of words. Reading
    the arrays' own fields here takes far less time than asking Python for them.
    """
    code = Code(Type("float", 4), POINTER, POINTER, INDEX)
    tables, arguments, rows = code.arguments
    place = Variable(code.at(tables, 8))

    @contextmanager
    def each_entry(width: int) -> Iterator[list[Value]]:
        start, words = code.at(place.get(), 8), word(code, place.get(), 0)
        with code.loop(0, words, width) as i:
            yield [word(code, code.at(start, 8 * i), k) for k in range(width)]
        place.set(code.at(start, 8 * words))

    def field(argument: Value, axis: Value) -> Value:
        """An array's stride along an axis, or its address for the axis -1."""
        array = code.load(POINTER, code.at(arguments, _ITEMS + 8 * argument))
        stride = code.at(code.load(POINTER, code.at(array, _STRIDES)), 8 * axis)
        return code.load(INDEX, code.select(axis < 0, code.at(array, _DATA), stride))

    with each_entry(2) as (target, factor):
        code.store(factor * rows, code.cast("inttoptr", target, "ptr"))
    with each_entry(5) as (target, argument, axis, factor, offset):
        code.store(field(argument, axis) * factor + offset, code.cast("inttoptr", target, "ptr"))
    # Kernels read a margin past an array's end. That is harmless within its last page of memory.
    code.store(code.constant(0), tables)
    with each_entry(2) as (argument, size):
        last = field(argument, code.constant(-1)) + size - 1
        with code.when((last & (mmap.PAGESIZE - 1)) + MARGIN >= mmap.PAGESIZE):
            code.store(code.constant(1), tables)
    return code
