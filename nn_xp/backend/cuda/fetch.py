"""Several reductions for the host, in one launch and one wait."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import cupy
import numpy as np

from ..device import Array

SUM, DOT, PEAK = range(3)
# A long row is cut into parts of at least this many entries, until the blocks fill a large GPU.
_PART, _BLOCKS = 2**13, 2**10
_THREADS, _MOST_JOBS = 256, 16
_JOBS = np.dtype(f"V{8 * 7 * _MOST_JOBS}")  # CuPy passes one item by value.

_SOURCE = """
struct Job { long long kind, end, length, a, a_step, b, b_step; };
struct Jobs { Job each[JOBS]; };
extern "C" __global__ void nn_xp_fetch(const Jobs jobs, double* out) {
    __shared__ double found[THREADS];
    long long j = 0, row = blockIdx.x, t = threadIdx.x;
    while (row >= jobs.each[j].end) ++j;
    if (j) row -= jobs.each[j - 1].end;
    const Job job = jobs.each[j];
    const T *a = (T*)(job.a + row * job.a_step), *b = (T*)(job.b + row * job.b_step);
    auto join = [&](double x, double y) { return job.kind < 2 ? x + y : y > x || y != y ? y : x; };
    double own = 0;
    for (long long i = blockIdx.y * blockDim.x + t; i < job.length; i += gridDim.y * blockDim.x)
        own = join(own, job.kind == 2 ? fabs((double)a[i]) : (job.kind ? b[i] : 1.0) * a[i]);
    found[t] = own;
    for (int half = THREADS / 2; half; half /= 2) {
        __syncthreads();
        if (t < half) found[t] = own = join(own, found[t + half]);
    }
    if (t == 0) out[blockIdx.x * gridDim.y + blockIdx.y] = own;
}
"""


@cache
def _kernel(precision: str) -> Any:
    real = "float" if precision == "float32" else "double"
    head = f"typedef {real} T; const int THREADS = {_THREADS}, JOBS = {_MOST_JOBS};"
    return cupy.RawKernel(head + _SOURCE, "nn_xp_fetch")


def fetch(precision: str, jobs: Sequence[tuple[int, Array, Array]]) -> list[Array]:
    """Reduce each `(kind, a, b)` along its rows, whose entries lie together. `b` may be one row."""
    if len(jobs) > _MOST_JOBS:
        return fetch(precision, jobs[:_MOST_JOBS]) + fetch(precision, jobs[_MOST_JOBS:])
    ends, words = list(accumulate(len(a) if a.ndim > 1 else 1 for _, a, _ in jobs)), list[int]()
    for (kind, a, b), end in zip(jobs, ends, strict=True):
        words += kind, end, a.shape[-1], a.data.ptr, a.strides[0]
        words += b.data.ptr, b.strides[0] * (b.ndim - 1)
    table = np.zeros(7 * _MOST_JOBS, np.int64)
    table[: len(words)] = words
    parts = 1 + min(max(words[2::7]) // _PART, _BLOCKS // ends[-1])
    out = cupy.empty((ends[-1], parts))
    _kernel(precision)((ends[-1], parts), (_THREADS,), (table.view(_JOBS), out))
    found = out.get()
    sums, peaks = (found.sum(1), found.max(1)) if parts > 1 else (found[:, 0],) * 2
    sums, peaks = sums.astype(precision), peaks.astype(precision)
    return [
        (peaks if kind == PEAK else sums)[slice(end - len(a), end) if a.ndim > 1 else end - 1]
        for (kind, a, _), end in zip(jobs, ends, strict=True)
    ]
