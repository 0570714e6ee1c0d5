"""A function of a few numbers at one point, as a list of elementwise steps."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backend import Array
from ..derivatives import Derivative
from ..duals import COMPARISONS, LOGIC, Dual, Duals


class Unknown(NamedTuple):
    """One derivative of one output."""

    output: int
    derivative: Derivative


class Step(NamedTuple):
    """An `Unknown`, a "number", a "column" of the data, or an elementwise function's name."""

    kind: str
    setting: Any = None
    operands: tuple[int, ...] = ()  # The places of earlier steps.


class Formula(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @property
    def unknowns(self) -> list[Unknown]:
        return [step.setting for step in self.steps if step.kind == "unknown"]

    def __call__(self, xp: Duals, read: Callable[[Step], Dual]) -> list[Dual]:
        """`read` gives the unknowns and the columns."""
        values: list[Any] = []
        for step in self.steps:
            operands = [values[i] for i in step.operands]
            if step.kind in ("unknown", "column"):
                values.append(read(step))
            else:
                values.append(getattr(xp, step.kind)(*operands) if operands else step.setting)
        return [xp.dual(values[i]) for i in self.results]


class FormulaWriter:
    """It notes each step once. A column is a NumPy vector with a number for each point."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._places: dict[Step, int] = {}
        self._columns: list[Array] = []

    def note(self, *fields: Any) -> int:
        if (step := Step(*fields)) not in self._places:
            self._places[step] = len(self.steps)
            self.steps.append(step)
        return self._places[step]

    def number(self, value: float) -> int:
        return self.note("number", float(value))

    def column(self, values: Array) -> int:
        self._columns.append(values)
        return self.note("column", len(self._columns) - 1)

    def apply(self, name: str, operands: Sequence[int]) -> int:
        """Booleans and numbers stand for each other, as in NumPy. Other libraries are stricter."""
        numbers = [self.steps[i].setting for i in operands if self.steps[i].kind == "number"]
        if len(numbers) == len(operands):
            return self.number(getattr(np, name)(*numbers))
        if name == "where" and self.steps[operands[0]].kind == "number":
            return operands[1 if numbers[0] else 2]
        are_booleans = [self.steps[place].kind in COMPARISONS + LOGIC for place in operands]
        name, typed = "logical_or" if name == "add" and all(are_booleans) else name, []
        for i, place in enumerate(operands):
            takes_boolean = name in LOGIC or (name, i) == ("where", 0)
            if are_booleans[i] == takes_boolean:
                typed.append(place)
            elif takes_boolean:
                typed.append(self.note("not_equal", None, (place, self.number(0))))
            else:
                typed.append(self.note("where", None, (place, self.number(1), self.number(0))))
        if name == "multiply" and 0 in numbers:  # A matrix of constants may be mostly zeros.
            return self.number(0)
        return self.note(name, None, tuple(typed))

    def finish(self, results: Iterable[int]) -> tuple[Formula, list[Array]]:
        """The steps that these results need, and their columns."""
        needed = set(results := list(results))
        for place in reversed(range(len(self.steps))):
            needed.update(self.steps[place].operands * (place in needed))
        places, steps, columns = {old: new for new, old in enumerate(sorted(needed))}, [], []
        for kind, setting, operands in (self.steps[old] for old in places):
            if kind == "column":
                columns.append(self._columns[setting])
                setting = len(columns) - 1
            steps.append(Step(kind, setting, tuple(places[i] for i in operands)))
        return Formula(tuple(steps), tuple(places[i] for i in results)), columns
