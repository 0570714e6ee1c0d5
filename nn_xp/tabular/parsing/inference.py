"""Decide from its training rows what kind a column is. No target is read."""

from dataclasses import replace

from .categories import EMPTY, Category, Ordinal
from .cells import exact_number
from .columns import Column
from .dates import infer_dates
from .durations import infer_durations
from .numbers import Number
from .patterns import infer_numbers
from .sources import Raw
from .text import infer_tags, text_or_category


def infer_column(raw: Raw, is_declared: bool) -> Column:
    """`is_declared` says that the user has named it as codes."""
    if raw.is_empty and not ((is_declared or raw.is_categorical) and any(raw.cells.distinct)):
        return EMPTY
    if raw.order:
        return Ordinal.of(raw)
    if is_declared and not isinstance(raw.values[0], list | tuple):  # Lists of codes are tags.
        return replace(Category.fitted(raw.cells), is_numeric=_are_doubles(raw))
    if raw.is_categorical:
        return infer_tags(raw) or text_or_category(raw.cells)
    if raw.is_numeric:
        return infer_dates(raw) or Number()
    found = infer_durations(raw) or infer_dates(raw) or infer_tags(raw) or infer_numbers(raw)
    return found or text_or_category(raw.cells)


def _are_doubles(raw: Raw) -> bool:
    """Whether its cells are numbers that a double holds."""
    values = [exact_number(text) for text in raw.cells.distinct if text]
    has_text = not raw.is_numeric and any(isinstance(cell, str) for cell in raw.values)
    are_exact = all(value is not None and abs(value) <= 2**53 for value in values)
    return are_exact and not has_text and not raw.is_categorical
