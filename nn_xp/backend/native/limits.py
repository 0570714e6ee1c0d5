"""How many threads this process may use."""

import math
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_CGROUPS, _OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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
