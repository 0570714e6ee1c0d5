"""The threads that share a replay. All recordings borrow the same ones.

`concurrent.futures` cannot be imported once the main thread has ended, as in `atexit`.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np

from ..device import Array
from . import player
from .memory import allocate
from .product import SCRATCH_BYTES

_IDLE_SECONDS = 0.2
_YIELDS_BEFORE_SLEEP, _SLEEP_SECONDS = 20, 1e-4


class Script(NamedTuple):
    """What the player needs of a recording."""

    play: Callable[[int, int, int, int], None]
    phases: int
    phase_table: int
    call_table: int
    turns_per_look: int  # Between two chances for Python to answer Ctrl-C.
    owner: object  # Of the code of `play`, which a cache may drop at any time.


class Board:
    """What threads share while they cut each phase into `parts`. Its turns only count up."""

    def __init__(self, parts: int) -> None:
        words = np.zeros(player.CLAIMS + player.LINE * parts, np.int64)
        words[player.PARTS] = self.parts = parts
        self.words, self.address = words.data, words.ctypes.data

    @property
    def turn(self) -> int:
        return self.words[player.PARTS_DONE] // self.parts

    def show(self, script: Script, first_step: int) -> None:
        words = self.words
        words[player.OFFSET] = first_step * script.phases - self.turn
        words[player.PHASES], words[player.PHASE_TABLE], words[player.CALL_TABLE] = script[1:4]


class Scratch(NamedTuple):
    address: int
    array: Array


def new_scratch() -> Scratch:
    """A thread's own memory, in which kernels pack their operands."""
    array = allocate((SCRATCH_BYTES,), "uint8")
    return Scratch(array.ctypes.data, array)


class Worker:
    """A thread that starts when it is needed, and ends when it has been idle for a while."""

    def __init__(self) -> None:
        self.scratch = new_scratch()
        self._thread, self._is_awake = threading.Thread(), False
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def wake(self, job: Callable[[int], None], number: int) -> None:
        """If the thread cannot start, or is just ending, the caller plays its part."""
        if not self._thread.is_alive():  # As after a fork, or a while with no work.
            self._jobs, self._is_awake = SimpleQueue(), False
            self._thread = threading.Thread(target=self._serve, name="nn_xp", daemon=True)
            with suppress(RuntimeError):
                self._thread.start()
        if not self._is_awake:
            self._is_awake = True
            self._jobs.put(lambda: job(number))

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
                self._is_awake = False
            except Empty:
                if self._jobs.empty():  # One may have come since the time ran out.
                    return


class ThreadPool:
    """For one replay at a time. Thread 0 is the caller's."""

    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self._boards: dict[int, Board] = {}
        self._is_playing = False

    def play(self, script: Script, first: int, count: int, parts: int, memory: object) -> None:
        """It holds `memory`, which a worker may still be using when Ctrl-C ends the call."""
        if parts not in self._boards:
            self._boards[parts] = Board(parts)
            self._workers += [Worker() for _ in range(len(self._workers), parts)]
        board = self._boards[parts]
        board.show(script, first)
        self._latest, self._memory, self._is_playing = (board, script), memory, True
        turn, waits = board.turn, 0
        end = turn + count * script.phases
        try:
            for number in range(1, parts):
                self._workers[number].wake(self._join_in, number)
            while turn < end:
                last_turn = min(end, turn + script.turns_per_look)
                script.play(board.address, 0, last_turn, self._workers[0].scratch.address)
                before, turn = turn, board.turn
                if turn < last_turn:  # It is waiting for another thread.
                    _give_way(waits := waits + 1 if turn == before else 0)
        finally:
            board.words[player.TURNS], self._is_playing = 0, False
        self._memory = None

    def _join_in(self, number: int) -> None:
        waits, scratch = 0, self._workers[number].scratch.address
        while number < (latest := self._latest)[0].parts:
            board, script = latest
            before = board.turn
            script.play(board.address, number, 0, scratch)
            if not self._is_playing:
                return
            _give_way(waits := waits + 1 if board.turn == before else 0)


def _give_way(waits: int) -> None:
    if waits < _YIELDS_BEFORE_SLEEP and hasattr(os, "sched_yield"):
        os.sched_yield()
    else:
        time.sleep(_SLEEP_SECONDS)
