"""Name the columns whose numbers cannot be used."""

import numpy as np

from ..backend import is_array, to_numpy
from ..checks import unexpected
from .numbers import BLOCK_CELLS
from .parsing.schema import Schema, Table


def require_finite_numbers(schema: Schema, table: Table, allow_gaps: bool) -> None:
    """Refuse infinity, and gaps unless they are allowed."""
    numbers = table.numbers
    stored = numbers if is_array(numbers) else numbers.data
    if stored.dtype.kind != "f" or not stored.size or table.home.all_finite(stored):
        return
    faults: dict[int, tuple[int, float]] = {}
    step = max(1, BLOCK_CELLS // numbers.shape[1]) if is_array(numbers) else table.length
    for start in range(0, table.length, step):
        block = numbers[start : start + step]
        if is_array(block):
            values = to_numpy(block)
            rows, columns = np.nonzero(np.isinf(values) if allow_gaps else ~np.isfinite(values))
            values = values[rows, columns]
        else:
            block = block.tocoo()
            bad = np.isinf(block.data) if allow_gaps else ~np.isfinite(block.data)
            rows, columns, values = block.row[bad], block.col[bad], block.data[bad]
        for column, first in zip(*np.unique(columns, return_index=True), strict=True):
            faults.setdefault(column, (start + rows[first], values[first]))
    expected = "finite numbers" + (" or NaN" if allow_gaps else ", with encoding=None")
    errors = [
        unexpected(
            f"X, column {schema.name(schema.layout.number_column[column])}",
            expected,
            f"{'NaN' if np.isnan(value) else 'infinity'} in row {row}",
        )
        for column, (row, value) in sorted(faults.items())[:20]
    ]
    if errors:
        raise ValueError("\n".join(map(str, errors)))
