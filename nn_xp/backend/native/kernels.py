"""The kernels other than the product: any elementwise function, reductions, and the gather."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, TypeAlias

from .calls import Kernel, Matrix
from .ir import FLAG, INDEX, Type, Value, Variable
from .namespace import VectorNamespace

SPREAD_BYTES = 2**13  # Of scratch memory, for each operand.
# How an elementwise kernel reads an operand: as vectors, as one number for all the rows that it
# takes as one, or as a column, which it first spreads over those rows' entries.
Layout: TypeAlias = Literal["vectors", "number", "column"]


def elementwise(
    real: Type,
    function: Callable[..., Sequence[Any]],
    constants: tuple[Hashable, ...],
    kinds: tuple[tuple[str, Layout], ...],
) -> tuple[Kernel, int]:
    """The code of `function`, by calling it on vectors, and how many operands it writes.

    `kinds` has each operand's element type and layout. It takes `joined` rows at a time as one.
    """
    code = Kernel(real)
    (columns, joined), operands = code.settings(2), code.operands(len(kinds))
    types, layouts = [real.of(element) for element, _ in kinds], [layout for _, layout in kinds]
    with code.loop(code.first, code.stop, joined) as i:
        count, rows = code.least(code.stop - i, joined), [operand.row(i) for operand in operands]
        numbers, width = {}, count * columns
        for n, (type, layout) in enumerate(zip(types, layouts, strict=True)):
            if layout == "number":
                numbers[n] = code.splat(code.load(Type(type.element), rows[n]), real.lanes)
            elif layout == "column":
                rows[n] = code.at(code.scratch, n * SPREAD_BYTES)
                _spread(code, type, rows[n], operands[n].corner(i, 0), count, columns)
        with code.loop(0, width, real.lanes) as j:
            places = [code.at(row, j * type.size) for row, type in zip(rows, types, strict=True)]
            values = [
                numbers[n] if n in numbers else code.load(type, places[n])
                for n, type in enumerate(types)
            ]
            found = function(VectorNamespace(code), *constants, *values)
            results = [code.convert(each, real) for each in found]
            code.store_first(width - j, list(zip(results, places, strict=False)))
    return code, len(results)


def _spread(
    code: Kernel, type: Type, out: Value, column: Matrix, rows: Value, times: Value
) -> None:
    """Each number of a column, so many `times`. What a store writes too much, the next replaces."""
    with code.loop(0, rows) as i:
        vector = code.splat(code.load(Type(type.element), column.row(i)), type.lanes)
        with code.loop(i * times, (i + 1) * times, type.lanes) as j:
            code.store(vector, code.at(out, j * type.size))


def row_reduction(real: Type, name: str, factors: int) -> Kernel:
    """Each row's "sum" or "max" of the product of `factors` operands, into a column."""
    code = Kernel(real)
    (columns,), (out, *operands) = code.settings(1), code.operands(1 + factors)
    combine = Value.__add__ if name == "sum" else VectorNamespace(code).maximum
    neutral = code.constant(0.0 if name == "sum" else float("-inf"), real)
    with code.loop(code.first, code.stop) as i:
        rows, partial = [operand.row(i) for operand in operands], Variable(neutral)
        with code.loop(0, columns, real.lanes) as j:
            term, *others = (code.load(real, code.at(row, j * real.size)) for row in rows)
            for other in others:
                term *= other
            inside = code.lanes_below(columns - j)
            partial.set(combine(partial.get(), code.select(inside, term, neutral)))
        total = partial.get()
        for level in range(real.lanes.bit_length() - 1):
            partners = [lane ^ 2**level for lane in range(real.lanes)]
            total = combine(total, code.shuffle(partners, total, total))
        code.store(code.emit(Type(real.element), f"extractelement {total}, i32 0"), out.row(i))
    return code


def sum_ranges(real: Type) -> Kernel:
    code, number = Kernel(real), Type(real.element)
    out, ends, column = code.operands(3)
    with code.loop(code.first, code.stop) as i:
        total = Variable(code.constant(0, number))
        with code.loop(code.load(INDEX, ends.row(i)), code.load(INDEX, ends.row(i + 1))) as k:
            total.set(total.get() + code.load(number, column.row(k)))
        code.store(total.get(), out.row(i))
    return code


def gather(real: Type) -> Kernel:
    """It reads no byte outside the rows, since the source may be a user's array."""
    code = Kernel(real)
    (row_bytes,), (out, numbers, source) = code.settings(1), code.operands(3)

    def source_row(i: Value) -> Value:
        return source.row(code.load(INDEX, numbers.row(code.least(i, code.stop - 1))))

    with code.loop(code.first, code.stop) as i:
        ahead = source_row(i + 4)  # Shuffled rows are seldom in any cache.
        with code.loop(0, code.least(row_bytes, 4096), 64) as offset:
            code.prefetch(code.at(ahead, offset))
        is_volatile = code.constant(0, FLAG)
        code.intrinsic("memcpy.p0.p0.i64", None, out.row(i), source_row(i), row_bytes, is_volatile)
    return code
