"""Cells of several numbers or patterns: `2h 50m`, `950 - 1050`, `POINT (-77.39 39.15)`."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...backend import Array
from ...tags import stored
from .categories import Category
from .columns import Column, NumberKind, Reading, TermKind
from .sources import Raw

_NUMBER = re.compile(r"\d+")


@stored("Pattern")
@dataclass(frozen=True, eq=False)
class Pattern(Column):
    """The numbers of each cell, and the text around them as a category."""

    count: int
    patterns: Category

    @property
    def number_kinds(self) -> list[NumberKind]:
        return ["part"] * self.count

    @property
    def term_kinds(self) -> list[tuple[TermKind, int]]:
        return self.patterns.term_kinds

    def describe(self) -> str:
        return f"{self.count} numbers in text, and their pattern"

    def split(self, raw: Raw) -> tuple[list[Array], Raw]:
        """`count` vectors, with NaN where a cell has no such number, and each row's pattern."""
        texts = raw.cells.distinct
        numbers = np.full((self.count, len(texts)), np.nan)
        for place, text in enumerate(texts):
            found = _NUMBER.findall(text or "")[: self.count]
            numbers[: len(found), place] = found
        patterns = np.array([text and _NUMBER.sub("#", text) for text in texts], object)
        return list(numbers[:, raw.cells.codes]), Raw(patterns[raw.cells.codes])

    def read(self, raw: Raw) -> Reading:
        numbers, patterns = self.split(raw)
        return Reading(numbers, self.patterns.read(patterns).terms)

    def extended(self, raw: Raw) -> Self:
        return replace(self, patterns=self.patterns.extended(self.split(raw)[1]))
