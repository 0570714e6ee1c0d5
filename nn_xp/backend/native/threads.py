"""How many threads a run may use."""

import os
import sys
from functools import cache
from typing import Any


@cache
def _blas_pools() -> Any:
    return sys.modules["threadpoolctl"].ThreadpoolController().select(user_api="blas")


def allowed_threads() -> int:
    """The least of the process's CPUs, the usual variables, and threadpoolctl's limit on BLAS."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS":
        outermost = os.environ.get(name, "").split(",")[0].strip()
        limits.append(int(outermost) if outermost.isdecimal() else None)
    if "threadpoolctl" in sys.modules:  # Otherwise nobody has set a limit with it.
        limits += [pool.num_threads for pool in _blas_pools().lib_controllers]
    return min(filter(None, limits), default=1)
