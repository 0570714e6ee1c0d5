"""Decide from its training rows what kind a column is. No target is read."""

import re
from dataclasses import replace

from .categories import Category
from .cells import exact_number
from .columns import Column
from .dates import infer_dates
from .durations import infer_durations
from .numbers import Number, infer_numbers
from .patterns import Pattern  # noqa: F401
from .sources import Raw
from .text import text_or_category


def infer_column(raw: Raw, is_declared: bool) -> Column:
    """`is_declared` says that the user has named it as codes."""
    if is_declared:
        return replace(Category.fitted(raw.cells), is_numeric=_are_doubles(raw))
    if raw.is_categorical:
        return text_or_category(raw.cells)
    if raw.is_numeric:
        return Number()
    found = infer_durations(raw) or infer_dates(raw) or infer_numbers(raw)
    return found or text_or_category(raw.cells)


def _are_doubles(raw: Raw) -> bool:
    """Whether its cells are numbers that a double holds."""
    values = [exact_number(text) for text in raw.cells.distinct if text]
    has_text = not raw.is_numeric and any(isinstance(cell, str) for cell in raw.values)
    are_exact = all(value is not None and abs(value) <= 2**53 for value in values)
    return are_exact and not has_text and not raw.is_categorical


def seems_misread(raw: Raw, column: Column) -> bool:
    """Whether a column that is ignored looks like amounts or dates, and not like identifiers."""
    if not isinstance(column, Category) or column.levels:
        return False
    pattern = r"(?=.*\d)(\W*\d.*[ :,/%$€£].*|[$€£].*|P[\dT][\dYMDTHS.]+)"
    return all(re.fullmatch(pattern, text) for text in raw.cells.filled[:100])
