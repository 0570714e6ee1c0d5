"""Sort a pass's operations into phases, within which threads need not wait for each other.

Threads, or a GPU's blocks of them, cut every operation by its rows. One can follow another in a
phase if they share no memory that is written, or if each row of the one meets only the same row of
the other.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from .device import Array


class Access(NamedTuple):
    """The bytes of one buffer that an operation touches, for its first member."""

    buffer: int
    writes: bool
    start: int
    row_bytes: int  # From `start`, for the operation's first row.
    per_row: int  # 0 if each of the operation's rows touches all of it.

    def end(self, rows: int) -> int:
        return self.start + self.row_bytes + (rows - 1) * self.per_row


class Operation(Protocol):
    @property
    def members(self) -> int: ...
    @property
    def rows(self) -> int: ...
    @property
    def is_by_rows(self) -> bool: ...
    @property
    def accesses(self) -> Sequence[Access]: ...


Call = TypeVar("Call", bound=Operation)


def strides_of(array: Array) -> list[int]:
    """The bytes between members, rows and columns. They are 0 along what is broadcast."""
    shape, strides = (1, 1, 1, *array.shape), (0, 0, 0, *array.strides)
    return [
        strides[-3] * (shape[-3] > 1),
        strides[-2] * (shape[-2] > 1),
        strides[-1] * (shape[-1] > 1),
    ]


def access_of(array: Array, buffer: int, address: int, writes: bool, is_by_row: bool) -> Access:
    (rows, columns), (_, per_row, per_column) = (1, 1, *array.shape)[-2:], strides_of(array)
    row_bytes = (columns - 1) * per_column + array.itemsize
    if is_by_row:
        return Access(buffer, writes, address, row_bytes, per_row)
    return Access(buffer, writes, address, row_bytes + (rows - 1) * per_row, 0)


def overlap(a: Operation, b: Operation) -> bool:
    """Whether one writes what the other touches."""
    return any(
        (ours.writes or theirs.writes)
        and ours.start < theirs.end(b.rows)
        and theirs.start < ours.end(a.rows)
        for ours in a.accesses
        for theirs in b.accesses
        if ours.buffer == theirs.buffer
    )


# Where an access starts and ends, where its first row ends, and how it is cut.
_Region: TypeAlias = tuple[int, int, int, tuple[bool, int, int, int]]


def _first_phase(region: _Region, earlier: dict[_Region, int]) -> int:
    """The first phase that can follow these accesses, given the last phase of each."""
    (start, end, row_end, cut), found = region, 0
    for (their_start, their_end, their_row_end, their_cut), phase in earlier.items():
        if start < their_end and their_start < end and phase >= found:
            is_by_rows, _, rows, per_row = cut
            both = max(row_end, their_row_end) - min(start, their_start)
            meet_row_by_row = is_by_rows and cut == their_cut and (rows == 1 or both <= per_row)
            found = phase + (not meet_row_by_row)
    return found


def in_phases(calls: Sequence[Call]) -> list[list[Call]]:
    """Each goes into the first phase that it can."""
    phases: list[list[Call]] = []
    # For each buffer, and for reading and for writing: the last phase that touches each region.
    seen: dict[tuple[int, bool], dict[_Region, int]] = defaultdict(dict)
    for call in calls:
        phase, members, rows, touched = 0, call.members, call.rows, []
        for access in call.accesses:
            buffer, writes, start, row_bytes, per_row = access
            cut = call.is_by_rows, members, rows, per_row
            region = start, access.end(rows), start + row_bytes, cut
            phase = max(phase, _first_phase(region, seen[buffer, True]))
            if writes:
                phase = max(phase, _first_phase(region, seen[buffer, False]))
            touched.append((seen[buffer, writes], region))
        if phase == len(phases):
            phases.append([])
        phases[phase].append(call)
        for regions, region in touched:
            regions[region] = max(phase, regions.get(region, 0))
    return phases
