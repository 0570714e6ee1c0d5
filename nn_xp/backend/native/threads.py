"""The threads of a run, and how many it may use."""

import math
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

from ..device import Array
from .memory import allocate
from .product import SCRATCH_BYTES

_CGROUPS, _OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_IDLE_SECONDS = 0.5

Jobs: TypeAlias = SimpleQueue[Callable[[], None] | None]


class ThreadPool:
    """Thread 0 is the caller's. The others start when needed, and end when idle or dropped.

    `concurrent.futures` cannot be imported once the main thread has ended, as in `atexit`.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._scratch: dict[int, Array] = {}
        self._workers: dict[int, tuple[threading.Thread, Jobs]] = {}
        weakref.finalize(self, _dismiss, self._workers).atexit = False

    def scratch(self, thread: int) -> Array:
        if thread not in self._scratch:
            self._scratch[thread] = allocate((SCRATCH_BYTES,), "uint8")
        return self._scratch[thread]

    def submit(self, thread: int, job: Callable[[], None]) -> None:
        """If the thread cannot start, or is just ending, the caller plays its part."""
        with suppress(RuntimeError):
            if (
                thread not in self._workers or not self._workers[thread][0].is_alive()
            ):  # As after a fork.
                jobs: Jobs = SimpleQueue()
                worker = threading.Thread(target=_serve, args=[jobs], name="nn_xp", daemon=True)
                worker.start()
                self._workers[thread] = worker, jobs
            self._workers[thread][1].put(job)


def _serve(jobs: Jobs) -> None:
    with suppress(Empty):
        while job := jobs.get(timeout=_IDLE_SECONDS):
            job()
            del job  # It holds the pool.


def _dismiss(workers: dict[int, tuple[threading.Thread, Jobs]]) -> None:
    for _, jobs in workers.values():
        jobs.put(None)


@cache  # Reading them takes a tenth of a short run.
def _cgroup_quotas() -> list[int]:
    """The CPUs' worth of time that a container or a service may take, rounded up as joblib does."""
    files = [[_CGROUPS / "cpu" / f"cpu.cfs_{name}_us" for name in ("quota", "period")]]  # cgroup v1
    own = Path()
    with suppress(OSError):
        own = Path(_OWN_CGROUP.read_text().partition("0::/")[2].strip())
    files += [[_CGROUPS / group / "cpu.max"] for group in (own, *own.parents)]
    quotas = []
    for paths in files:
        with suppress(OSError, ValueError):  # No such group, or a quota of "max".
            quota, period = (int(word) for path in paths for word in path.read_text().split())
            quotas += [math.ceil(quota / period)] * (quota > 0)
    return quotas


@cache
def _blas_pools() -> Any:
    return sys.modules["threadpoolctl"].ThreadpoolController().select(user_api="blas")


def allowed_threads() -> int:
    """The least of the process's CPUs and quota, the usual variables, and the limit on BLAS."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    limits += _cgroup_quotas()
    for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS":
        outermost = os.environ.get(name, "").split(",")[0].strip()
        limits.append(int(outermost) if outermost.isdecimal() else None)
    if "threadpoolctl" in sys.modules:  # Otherwise nobody has set a limit with it.
        limits += [pool.num_threads for pool in _blas_pools().lib_controllers]
    return min(filter(None, limits), default=1)
