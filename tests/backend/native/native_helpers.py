"""Watch and steer the native step."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from nn_xp.backend.native import engine as native_engine
from nn_xp.backend.native import memory, replay
from nn_xp.backend.native import threads as pools
from nn_xp.fitting.epochs import IDLE


@contextmanager
def guarded_memory():
    """Fill new buffers and their margins with NaN, and check in the end that the margins are whole.

    A result that depends on unwritten memory then shows too.
    """
    margins = []
    IDLE.clear()

    def allocate(shape, dtype):
        array = memory.allocate(shape, dtype)
        raw, start = array.base, array.ctypes.data - array.base.ctypes.data
        raw[...] = 0xFF
        margins.extend([raw[:start], raw[start + array.nbytes :]])
        return array

    with (
        patch.object(native_engine, "allocate", allocate),
        patch.object(pools, "allocate", allocate),
    ):
        yield
    assert min(map(len, margins)) >= memory.MARGIN
    assert all(np.all(margin == 0xFF) for margin in margins)


@contextmanager
def threads(count):
    """Share every step among this many threads, however small it is."""
    IDLE.clear()
    with (
        patch.multiple(native_engine, allowed_threads=lambda: count, _ROWS_PER_THREAD=1),
        patch.multiple(replay, _WORK_FOR_ROWS=1, _WORK_PER_WAKING=0),
    ):
        yield
