"""Choose how a step will run, before the first one."""

import platform
from collections.abc import Callable
from typing import TypeVar

from .base import Backend, Unrecordable
from .forks import UNFORKED

T = TypeVar("T")
_OLDEST_LLVMLITE = (0, 45)


def on_fastest_engine(backend: Backend, build: Callable[[Backend], T]) -> tuple[T, str | None]:
    """`build(engine)` with an engine that records steps, or else with `backend` and the reason why.

    `build` raises `Unrecordable` if native code cannot serve it.
    """
    if not backend.in_place:
        return build(backend), None
    if not backend.on_host:
        from .cuda import Capturer

        return build(Capturer(backend)), None
    try:
        with UNFORKED:
            recorder = _recorder(backend.precision)
        return build(recorder), None
    except Unrecordable as obstacle:
        reason = str(obstacle)
    return build(backend), reason


def _recorder(precision: str) -> Backend:
    if platform.machine().lower() not in ("x86_64", "amd64", "aarch64", "arm64"):
        raise Unrecordable("native code is for x86-64 and Arm")
    try:
        import llvmlite

        if tuple(map(int, llvmlite.__version__.split(".")[:2])) < _OLDEST_LLVMLITE:
            raise ImportError(f"llvmlite {llvmlite.__version__} is too old")
        from .native import Recorder

        return Recorder(precision)
    except (ImportError, OSError) as error:
        raise Unrecordable(f"the extra `fast` is missing or unusable ({error})") from error
