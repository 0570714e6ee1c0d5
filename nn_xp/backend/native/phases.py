"""Sort a step's calls into phases, within which threads need not wait for each other.

Threads cut every call by its rows. One call can follow another in a phase if they share no memory
that is written, or if each row of the one meets only the same row of the other.
"""

from collections import defaultdict
from collections.abc import Sequence

from .calls import Access, Call


def _overlap(one: Call, a: Access, other: Call, b: Access) -> bool:
    a_end = a.start + (one.rows - 1) * a.per_row + a.row_bytes
    b_end = b.start + (other.rows - 1) * b.per_row + b.row_bytes
    return a.start < b_end and b.start < a_end


def _meet_row_by_row(one: Call, a: Access, other: Call, b: Access) -> bool:
    if (one.members, one.rows, a.per_row) != (other.members, other.rows, b.per_row):
        return False
    both = max(a.start + a.row_bytes, b.start + b.row_bytes) - min(a.start, b.start)
    return one.rows == 1 or both <= a.per_row


def in_phases(calls: Sequence[Call]) -> list[list[Call]]:
    """Each call goes into the first phase that it can."""
    phases: list[list[Call]] = []
    earlier: dict[int, list[tuple[Call, Access, int]]] = defaultdict(list)
    for call in calls:
        phase = 0
        for access in call.accesses:
            for other, theirs, their_phase in earlier[access.buffer]:
                pair = call, access, other, theirs
                if (access.writes or theirs.writes) and _overlap(*pair):
                    phase = max(phase, their_phase + (not _meet_row_by_row(*pair)))
        if phase == len(phases):
            phases.append([])
        phases[phase].append(call)
        for access in call.accesses:
            earlier[access.buffer].append((call, access, phase))
    return phases
