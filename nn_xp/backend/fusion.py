"""Kernels on NumPy: plain at first, and compiled by Numba once that repays its cost.

Both ways give the same bits (see `tracing`), so the moment of the switch never shows in a result.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from itertools import count

import numpy as np

from .base import Array, Kernel, write_back
from .tracing import Trace, trace

# Entries per piece, such that a chain's operands and temporaries stay in the L2 cache.
_PIECE = 2**15

# Rough seconds, for deciding when to compile. The prices err high and the savings low.
_IMPORT_PRICE = 1.5
_COMPILE_PRICE = 0.4
_SAVED_PER_CALL = 0.4e-6
_SAVED_PER_ENTRY = 0.1e-9
# Deciding at every call would add a tenth to a small step. A prime, so that each layer has a turn.
_CALLS_PER_DECISION = 61

_steps_ahead: ContextVar[int] = ContextVar("steps_ahead", default=0)


@contextmanager
def planned_steps(steps: int) -> Iterator[None]:
    """Say that the kernels called inside will each run about this many times."""
    token = _steps_ahead.set(steps)
    try:
        yield
    finally:
        _steps_ahead.reset(token)


@cache
def _numba_policy() -> str:
    policy = os.environ.get("NN_XP_NUMBA", "auto")
    if policy not in ("auto", "always", "never"):
        raise ValueError(f"NN_XP_NUMBA: expected 'auto', 'always' or 'never', found {policy!r}")
    return policy if policy == "always" or find_spec("numba") else "never"


def _in_pieces(function: Kernel, arguments: tuple[Array, ...]) -> int:
    """Run `function` over cache-sized pieces, and return how many arguments it wrote."""
    first = arguments[0]
    if first.size <= 2 * _PIECE:
        return len(write_back(function, *arguments))
    rows = _PIECE * len(first) // first.size
    for start in range(0, len(first), rows or 1):
        piece = slice(start, start + rows) if rows else start
        written = _in_pieces(
            function, tuple(a if type(a) is float else a[piece] for a in arguments)
        )
    return written


def _aligned(arguments: tuple[Array, ...]) -> bool:
    """Whether the arrays have one shape and type, and contiguous rows."""
    first = arguments[0]
    shape, dtype, itemsize = first.shape, first.dtype, first.itemsize
    for a in arguments:
        if type(a) is not float and (
            a.shape != shape or a.dtype != dtype or a.strides[-1] != itemsize
        ):
            return False
    return True


def _loop_key(arguments: tuple[Array, ...]) -> tuple[int, ...]:
    return (arguments[0].ndim, *[type(a) is float for a in arguments])


class HostKernel:
    """One elementwise function, with the loops that have been compiled from it."""

    def __init__(self, plain: Kernel, traceable: Kernel) -> None:
        self._plain = plain
        self._traceable = traceable
        self._may_compile = _numba_policy() != "never"
        self._trace: Trace | None = None
        self._loops: dict[tuple[int, ...], Callable[..., int]] = {}
        self._seconds_lost = 0.0
        self._plain_calls = count()
        self._calls_per_decision = 1 if _numba_policy() == "always" else _CALLS_PER_DECISION

    def __call__(self, *arguments: Array) -> tuple[Array, ...]:
        first = arguments[0]
        if self._may_compile:
            loop = self._loops.get(_loop_key(arguments)) if self._loops else None
            if not loop and next(self._plain_calls) % self._calls_per_decision == 0:
                loop = self._compile_if_due(arguments)
            if loop and _aligned(arguments):
                return arguments[: loop(*arguments)]
        if first.size > 2 * _PIECE and _aligned(arguments):
            return arguments[: _in_pieces(self._plain, arguments)]
        return write_back(self._plain, *arguments)

    def _compile_if_due(self, arguments: tuple[Array, ...]) -> Callable[..., int] | None:
        self._trace = self._trace or trace(self._traceable, arguments)
        if self._trace is None:
            self._may_compile = False
            return None
        first = arguments[0]
        calls = len(self._trace.lines)  # Of NumPy's functions, which also fill a temporary or two.
        saving = (calls - 1) * _SAVED_PER_CALL + (calls + 2) * _SAVED_PER_ENTRY * first.size
        self._seconds_lost += saving * self._calls_per_decision
        at_stake = self._seconds_lost + saving * _steps_ahead.get()
        price = _COMPILE_PRICE + (0 if "numba" in sys.modules else _IMPORT_PRICE)
        if (at_stake < price and _numba_policy() != "always") or not _aligned(arguments):
            return None
        try:
            from .loops import compile_loop
        except ImportError:  # Numba refuses to load beside a NumPy that is newer than it knows.
            if _numba_policy() == "always":
                raise
            self._may_compile = False
            return None
        traced = trace(self._traceable, arguments)
        if traced is None:
            return None
        self._seconds_lost = 0.0
        loop = compile_loop(traced, np.dtype(first.dtype).name, first.ndim)
        self._loops[_loop_key(arguments)] = loop
        return loop
