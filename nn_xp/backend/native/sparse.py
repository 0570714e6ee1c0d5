"""The products of sparse rows, and of their transpose, with a dense matrix."""

from collections.abc import Iterator
from contextlib import contextmanager

from .calls import Kernel, Matrix
from .ir import INDEX, Type, Value, Variable


@contextmanager
def _each_entry(
    code: Kernel, number: Value, starts: Matrix, columns: Matrix, values: Matrix
) -> Iterator[tuple[Value, Value]]:
    """A loop over a stored row: each entry's column, and its value in every lane."""
    first, stop = (code.load(INDEX, starts.row(row)) for row in (number, number + 1))
    with code.loop(first, stop) as k:
        value = code.load(Type(code.real.element), values.row(k))
        yield code.load(INDEX, columns.row(k)), code.splat(value, code.real.lanes)


def product(real: Type) -> Kernel:
    code = Kernel(real)
    (width, _), (out, numbers, right, *stored) = code.settings(2), code.operands(6)
    with code.loop(code.first, code.stop) as i, code.loop(0, width, real.lanes) as j:
        total, offset = Variable(code.constant(0, real)), j * real.size
        with _each_entry(code, code.load(INDEX, numbers.row(i)), *stored) as (column, value):
            total.set(total.get() + value * code.load(real, code.at(right.row(column), offset)))
        code.store_first(width - j, [(total.get(), code.at(out.row(i), offset))])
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
