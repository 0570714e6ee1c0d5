"""Replay a recorded step on threads."""

import ctypes
import os
import time
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate

import numpy as np

from ..device import Array
from . import player
from .calls import Call
from .compiler import Compiled, Processor, compiled
from .phases import in_phases
from .threads import ThreadPool, allowed_threads

# In the units of `Call.work`. The least in a step that is worth a thread: rows pass between the
# cores' caches, and whole members do not.
_WORK_FOR_ROWS, _WORK_FOR_MEMBERS = 2_000_000, 400_000
# The least in a replay that is worth waking threads for, and the most between two chances for
# Python to answer Ctrl-C.
_WORK_PER_WAKING, _WORK_PER_LOOK = 16_000_000, 500_000_000
_YIELDS_BEFORE_SLEEP, _SLEEP_SECONDS = 20, 1e-4
_SIGNATURE = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
)


@cache
def _player(processor: Processor) -> Compiled:
    return compiled(player.player(processor).text("nn_xp"), processor)


class Program:
    """A step's calls as a table. Called with `(first, count)`, it plays those steps."""

    def __init__(
        self, calls: Sequence[Call], processor: Processor, pool: ThreadPool, most_parts: int
    ) -> None:
        phases = [sorted(phase, key=lambda call: call.members) for phase in in_phases(calls)]
        # The tables hold only addresses, and a cache may drop its entry at any time. These two
        # keep the code and the arrays alive.
        self._calls, self._player, self._pool = calls, _player(processor), pool
        self._play = _SIGNATURE(self._player.address)
        self._work, self._phases = sum(call.work for call in calls), len(phases)
        self._members, self._most_parts = max(call.members for call in calls), most_parts

        in_order = [call for phase in phases for call in phase]
        rows = [call.words() for call in in_order]
        self._words = np.array([word for row in rows for word in row], np.int64)
        starts = list(accumulate((8 * len(row) for row in rows), initial=self._words.ctypes.data))
        self._call_table = np.array(starts, np.int64)
        places = dict(zip(map(id, in_order), starts, strict=False))
        self.addresses = [places[id(call)] for call in calls]  # Of each call's words.
        self._phase_table = np.array(list(accumulate(map(len, phases), initial=0)), np.int64)

        # A short replay uses this board again and again.
        self._alone = memoryview(board := self._board(0, 1, 1))
        self._alone_arguments = board.ctypes.data, 0, self._phases, pool.scratch(0).ctypes.data

    @property
    def parts(self) -> int:
        """The most threads that share a step."""
        return self._parts(1.0, self._pool.size)

    def _parts(self, share: float, threads: int) -> int:
        work = share * self._work
        useful = max(work / _WORK_FOR_ROWS, min(self._members, work / _WORK_FOR_MEMBERS))
        return max(1, int(min(threads, max(2, share * self._most_parts), useful)))

    def _board(self, first: int, count: int, parts: int) -> Array:
        board = np.zeros(player.CLAIMS + player.LINE * parts, np.int64)
        tables = self._phase_table.ctypes.data, self._call_table.ctypes.data
        board[: player.CALL_TABLE + 1] = count * self._phases, first, parts, self._phases, *tables
        return board

    def __call__(self, first: int, count: int, share: float = 1.0, arrays: object = None) -> None:
        """A step has this `share` of the recorded rows. It uses a caller's `arrays`, if any."""
        is_short = count * share * self._work < _WORK_PER_WAKING
        if is_short and count == 1:
            board = self._alone
            board[player.FIRST_STEP], board[player.PARTS_DONE], board[player.CLAIMS] = first, 0, 0
            self._play(*self._alone_arguments)
            return
        # A run asks for the limit on threads once, and any other call asks each time.
        parts = (
            1 if is_short else self._parts(share, allowed_threads() if arrays else self._pool.size)
        )
        # A new board each time, so that a worker who wakes late finds its own one finished.
        shared = self._board(first, count, parts)
        try:
            for thread in range(1, parts):
                self._pool.submit(thread, partial(self._join_in, shared, thread, arrays))
            self._join_in(shared, 0, arrays)
        finally:
            shared[player.TURNS] = 0  # After Ctrl-C, this stops the workers.

    def _join_in(self, board: Array, thread: int, arrays: object) -> None:
        """It holds `arrays`, which a worker may be using when Ctrl-C ends the call."""
        address, scratch = board.ctypes.data, self._pool.scratch(thread).ctypes.data
        parts, turn, waits = int(board[player.PARTS]), 0, 0
        turns_per_look = max(1, _WORK_PER_LOOK * self._phases // self._work)
        while turn < board[player.TURNS]:
            last_turn = turn + turns_per_look
            self._play(address, thread, last_turn, scratch)
            before, turn = turn, int(board[player.PARTS_DONE]) // parts
            if turn < min(last_turn, board[player.TURNS]):  # It is waiting for another thread.
                waits = waits + 1 if turn == before else 0
                _give_way(waits)


def _give_way(waits: int) -> None:
    if waits < _YIELDS_BEFORE_SLEEP and hasattr(os, "sched_yield"):
        os.sched_yield()
    else:
        time.sleep(_SLEEP_SECONDS)
