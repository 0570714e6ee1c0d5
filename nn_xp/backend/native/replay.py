"""Replay a recorded step on threads."""

import ctypes
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import numpy as np

from ..phases import in_phases
from . import player
from .calls import Call
from .compiler import Compiled, Processor, compiled
from .limits import allowed_threads
from .threads import Board, Script, ThreadPool, new_scratch

# In the units of `Call.work`. The least in a step that is worth a thread: rows pass between the
# cores' caches, and whole members do not.
_WORK_FOR_ROWS, _WORK_FOR_MEMBERS = 2_000_000, 400_000
# The least in a replay that is worth waking threads for, and the most between two chances for
# Python to answer Ctrl-C.
_WORK_PER_WAKING, _WORK_PER_LOOK = 4_000_000, 500_000_000
_SIGNATURE = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
)
_idle_pools: list[ThreadPool] = []


@cache
def _player(processor: Processor) -> Compiled:
    return compiled(player.player(processor).text("nn_xp"), processor)


class Program:
    """A step's calls as a table. Called with `(first, count)`, it plays those steps."""

    def __init__(
        self, calls: Sequence[Call], processor: Processor, threads: int, most_parts: int
    ) -> None:
        phases = [sorted(phase, key=lambda call: call.members) for phase in in_phases(calls)]
        self._calls = calls  # The tables hold only addresses. This keeps the code and arrays alive.
        self._work, self._members = sum(c.work for c in calls), max(c.members for c in calls)
        self._threads, self._most_parts = threads, most_parts

        in_order = [call for phase in phases for call in phase]
        rows = [call.words() for call in in_order]
        self._words = np.array([word for row in rows for word in row], np.int64)
        starts = list(accumulate((8 * len(row) for row in rows), initial=self._words.ctypes.data))
        self._call_table = np.array(starts, np.int64)
        places = dict(zip(map(id, in_order), starts, strict=False))
        self.addresses = [places[id(call)] for call in calls]  # Of each call's words.
        self._phase_table = np.array(list(accumulate(map(len, phases), initial=0)), np.int64)

        tables = self._phase_table.ctypes.data, self._call_table.ctypes.data
        look = max(1, _WORK_PER_LOOK * len(phases) // self._work)
        code = _player(processor)
        self._script = Script(_SIGNATURE(code.address), len(phases), *tables, look, code)

        # One short step needs no pool.
        self._board, self._scratch = Board(1), new_scratch()
        self._board.show(self._script, 0)

    @property
    def parts(self) -> int:
        """The most threads that share a step."""
        return self._parts(1.0, self._threads)

    def _parts(self, share: float, threads: int) -> int:
        work = share * self._work
        useful = max(work / _WORK_FOR_ROWS, min(self._members, work / _WORK_FOR_MEMBERS))
        return max(1, int(min(threads, max(2, share * self._most_parts), useful)))

    def __call__(self, first: int, count: int, share: float = 1.0, arrays: object = None) -> None:
        """A step has this `share` of the recorded rows. It uses a caller's `arrays`, if any."""
        is_short, script = count * share * self._work < _WORK_PER_WAKING, self._script
        if is_short and count == 1:
            words, offset = self._board.words, first * script.phases
            words[player.OFFSET], words[player.PARTS_DONE], words[player.CLAIMS] = offset, 0, 0
            script.play(self._board.address, 0, script.phases, self._scratch.address)
            return
        # A run asks for the limit on threads once, and any other call asks each time.
        threads = 1 if is_short else allowed_threads() if arrays else self._threads
        try:
            pool = _idle_pools.pop()
        except IndexError:
            pool = ThreadPool()
        pool.play(script, first, count, self._parts(share, threads), (self, arrays))
        _idle_pools.append(pool)  # Not after Ctrl-C, as its threads may still be at work.
