"""Sparse rows: their products with a dense matrix, and the rows of a hat basis."""

from collections.abc import Iterator
from contextlib import contextmanager

from .calls import Kernel, Matrix
from .ir import INDEX, Type, Value, Variable

_MOST_VECTORS = 8


@contextmanager
def _each_entry(
    code: Kernel, number: Value, starts: Matrix, columns: Matrix, values: Matrix
) -> Iterator[tuple[Value, Value]]:
    """A loop over a stored row: each entry's column, and its value in every lane."""
    first, stop = (code.load(INDEX, starts.row(row)) for row in (number, number + 1))
    with code.loop(first, stop) as k:
        value = code.load(Type(code.real.element), values.row(k))
        yield code.load(INDEX, columns.row(k)), code.splat(value, code.real.lanes)


def tile_for(lanes: int, columns: int) -> int:
    """The vectors of a row's result that stay in registers. None of them is wasted."""
    vectors = -(-columns // lanes)
    return max(size for size in range(1, _MOST_VECTORS + 1) if vectors % size == 0)


def product(real: Type, vectors: int) -> Kernel:
    code, firsts = Kernel(real), range(0, vectors * real.lanes, real.lanes)
    (width, _), (out, numbers, right, *stored) = code.settings(2), code.operands(6)
    with code.loop(code.first, code.stop) as i, code.loop(0, width, vectors * real.lanes) as j:
        totals = {first: Variable(code.constant(0, real)) for first in firsts}
        panel = right._replace(address=code.at(right.address, j * real.size))
        with _each_entry(code, code.load(INDEX, numbers.row(i)), *stored) as (column, value):
            row = panel.row(column)
            for first, total in totals.items():
                term = code.load(real, code.at(row, first * real.size))
                total.set(code.real_function("fmuladd", value, term, total.get()))
        for first, total in totals.items():
            place = code.at(out.row(i), (j + first) * real.size)
            code.store_first(width - j - first, [(total.get(), place)])
    return code


def transposed_product(real: Type) -> Kernel:
    """Each thread reads every entry and adds those of its own rows, so the order is fixed."""
    code = Kernel(real)
    (width, rows), (out, numbers, right, *stored) = code.settings(2), code.operands(6)
    with code.loop(code.first, code.stop) as i, code.loop(0, width, real.lanes) as j:
        code.store_first(width - j, [(code.constant(0, real), code.at(out.row(i), j * real.size))])
    with (
        code.loop(0, rows) as i,
        _each_entry(code, code.load(INDEX, numbers.row(i)), *stored) as (column, value),
        code.when((column >= code.first) & (column < code.stop)),
        code.loop(0, width, real.lanes) as j,
    ):
        place = code.at(out.row(column), j * real.size)
        term = value * code.load(real, code.at(right.row(i), j * real.size))
        code.store_first(width - j, [(code.load(real, place) + term, place)])
    return code


def hat_rows(real: Type) -> Kernel:
    """See `Engine.hat_rows`. It counts the knots up to an entry, since a search would branch."""
    code, number, bits = Kernel(real), Type(real.element), Type(f"i{real.lanes}")
    (count,), (columns, values, x, knots, ends) = code.settings(1), code.operands(5)
    with code.loop(0, count) as j:
        first, own = code.load(INDEX, ends.row(j)), knots.row(j)
        inner = code.load(INDEX, ends.row(j + 1)) - first - 2
        with code.loop(code.first, code.stop) as i:
            entry = code.load(number, x.corner(i, j).address)
            place = Variable(code.constant(0))
            with code.loop(0, inner, real.lanes) as k:
                some = code.load(real, code.at(own, (k + 1) * real.size))
                are_below = (some <= code.splat(entry, real.lanes)) & code.lanes_below(inner - k)
                mask = code.emit(bits, f"bitcast {are_below} to {bits}")
                found = code.intrinsic("ctpop.i64", INDEX, code.cast("zext", mask, "i64"))
                place.set(place.get() + found)
            low, high = (
                code.load(number, code.at(own, (place.get() + side) * real.size)) for side in (0, 1)
            )
            share = (code.least(code.most(entry, low), high) - low) / (high - low)
            for side, weight in enumerate([1 - share, share]):
                code.store(first + place.get() + side, columns.corner(i, 2 * j + side).address)
                code.store(weight, values.corner(i, 2 * j + side).address)
    return code
