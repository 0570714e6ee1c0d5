"""Sort a step's calls into phases, within which threads need not wait for each other.

Threads cut every call by its rows. One call can follow another in a phase if they share no memory
that is written, or if each row of the one meets only the same row of the other.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from .calls import Call

# Where an access starts and ends, where its first row ends, and its members, rows and row stride.
_Region: TypeAlias = tuple[int, int, int, tuple[int, int, int]]


def _first_phase(region: _Region, earlier: dict[_Region, int]) -> int:
    """The first phase that can follow these accesses, given the last phase of each."""
    (start, end, row_end, cut), found = region, 0
    for (their_start, their_end, their_row_end, their_cut), phase in earlier.items():
        if start < their_end and their_start < end and phase >= found:
            _, rows, per_row = cut
            both = max(row_end, their_row_end) - min(start, their_start)
            meet_row_by_row = cut == their_cut and (rows == 1 or both <= per_row)
            found = phase + (not meet_row_by_row)
    return found


def in_phases(calls: Sequence[Call]) -> list[list[Call]]:
    """Each call goes into the first phase that it can."""
    phases: list[list[Call]] = []
    # For each buffer, and for reading and for writing: the last phase that touches each region.
    seen: dict[tuple[int, bool], dict[_Region, int]] = defaultdict(dict)
    for call in calls:
        phase, members, rows, touched = 0, call.members, call.rows, []
        for buffer, writes, start, row_bytes, per_row in call.accesses:
            row_end = start + row_bytes
            region = start, row_end + (rows - 1) * per_row, row_end, (members, rows, per_row)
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
