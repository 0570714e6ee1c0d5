"""What the benchmarks share: separate processes, timing, memory and tables."""

import json
import math
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    blas = max(pools, key=lambda pool: "numpy" in pool["filepath"], default={})  # Not SciPy's.
    return (
        f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores; "
        f"NumPy {np.__version__} on {blas.get('internal_api')} {blas.get('version')}, "
        f"kernel {blas.get('architecture')}, {blas.get('num_threads')} threads"
    )


def in_process(script: str, *arguments: object, launcher: Sequence[str] = (), **env: str) -> Any:
    """Run a script of this folder, and return the JSON on the last line that it prints."""
    command = [
        *launcher,
        sys.executable,
        str(Path(__file__).with_name(script)),
        *map(str, arguments),
    ]
    done = subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def alternate(*works: Callable[[], object], rounds: int = 5) -> list[float]:
    """Each work's median seconds, taken in turns so that a busy moment hits them alike."""
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def memory_mb(field: str = "VmHWM") -> float:
    """A figure from Linux's account of this process, by default its peak resident memory."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) / 1024 if found else float("nan")


def classification(rows: int, inputs: int, classes: int) -> tuple[Any, Any]:
    """Normal float32 inputs, with labels from a linear rule and some noise."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, inputs), dtype=np.float32)
    y = (x @ rng.standard_normal((inputs, classes), dtype=np.float32)).argmax(axis=1)
    y[::10] = rng.integers(classes, size=len(y[::10]))
    return x, y


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    def cell(value: object) -> str:
        if not isinstance(value, float):
            return str(value)
        if math.isnan(value):
            return ""
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"

    for row in [header, ["---"] * len(header), *rows]:
        yield "| " + " | ".join(map(cell, row)) + " |"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    print(*markdown(header, rows), sep="\n", flush=True)
