"""Choose an engine for a device."""

import platform
from functools import cache
from types import ModuleType

from .device import Device
from .engine import Engine, Unrecordable
from .forks import UNFORKED
from .host import NumPyEngine

_OLDEST_LLVMLITE = (0, 44)


@cache
def eager_engine(device: Device, reason: str | None = None) -> Engine:
    if not device.in_place:
        return Engine(device, reason)
    if device.on_host:
        return NumPyEngine(device, reason)
    from .cuda import CuPyEngine

    return CuPyEngine(device, reason)


def fastest_engine(device: Device) -> Engine:
    """One that records, for a single run, or else the eager one."""
    if not device.in_place:
        return eager_engine(device)
    if not device.on_host:
        from .cuda import GraphEngine

        return GraphEngine(device)
    try:
        engine: Engine = native_code().NativeEngine(device)
    except Unrecordable as obstacle:
        return eager_engine(device, str(obstacle))
    return engine


def native_code() -> ModuleType:
    """The package `native`, or `Unrecordable` with the reason why it cannot run here."""
    if platform.machine().lower() not in ("x86_64", "amd64", "aarch64", "arm64"):
        raise Unrecordable("native code is for x86-64 and Arm")
    try:
        with UNFORKED:
            import llvmlite

            if tuple(map(int, llvmlite.__version__.split(".")[:2])) < _OLDEST_LLVMLITE:
                raise ImportError(f"llvmlite {llvmlite.__version__} is too old")
            from . import native

            native.this_processor()
    except (ImportError, OSError) as error:
        raise Unrecordable(f"the extra `fast` is missing or unusable ({error})") from error
    return native
