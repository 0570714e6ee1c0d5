"""Memory at ten times the rows for files and streams, and two MPI ranks beside one."""

import json
import shutil
import statistics
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np
from common import classification, hardware, in_process, memory_mb, print_table, seconds

import nn_xp as nn

NET = nn.MLP((54, 128, 64, 7), output="softmax")
PARAMS = NET.init(0).astype("float32")
ROWS = 500_000


def peak_memory(source: str, folder: str) -> list[float]:
    """One epoch's peak MB: the process's own memory, and all that is resident."""
    own, finished = [0.0], threading.Event()

    def watch() -> None:
        while not finished.wait(0.002):
            own[0] = max(own[0], memory_mb("RssAnon"))

    def batches() -> Any:
        with open(f"{folder}/x", "rb") as xs, open(f"{folder}/y", "rb") as ys:
            while len(y := np.fromfile(ys, np.int64, 500)):
                yield np.fromfile(xs, np.float32, 54 * 500).reshape(-1, 54), y

    threading.Thread(target=watch, daemon=True).start()
    if source == "stream":
        nn.train(nn.Objective.from_batches(NET, batches), PARAMS, nn.Adam(), epochs=1)
    else:
        x, y = np.memmap(f"{folder}/x", np.float32, "r"), np.memmap(f"{folder}/y", np.int64, "r")
        nn.train(
            nn.Objective(NET, x.reshape(-1, 54), y), PARAMS, nn.Adam(), epochs=1, batch_size=500
        )
    finished.set()
    return [own[0], memory_mb()]


def gradient_seconds() -> float | None:
    from mpi4py import MPI

    from nn_xp.mpi import ShardedObjective

    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    x, y = (np.array_split(array, size)[rank] for array in classification(ROWS, 54, 7))
    objective = ShardedObjective(nn.Objective(NET, x, y))
    median = statistics.median(seconds(lambda: objective.gradient(PARAMS)) for _ in range(5))
    return None if rank else median


def main() -> None:
    print(hardware())
    peaks: dict[str, list[list[float]]] = {"memmap": [], "stream": []}
    with tempfile.TemporaryDirectory() as folder:
        for copies in 1, 10:
            for name, array in zip("xy", classification(ROWS, 54, 7), strict=True):
                np.concat([array] * copies).tofile(f"{folder}/{name}")
            for source, found in peaks.items():
                found.append(in_process("large_data.py", "peak_memory", source, folder))
    rows = [
        [f"{source}, {kind}", small, large, large / small]
        for source, found in peaks.items()
        for kind, small, large in zip(("own memory", "with file pages"), *found, strict=True)
    ]
    print_table("Peak MB of one epoch", ["", f"{ROWS:,} rows", "ten times as many", "ratio"], rows)

    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec:
        threads = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        rounds = [
            [
                in_process(
                    "large_data.py", "gradient_seconds", launcher=[mpiexec, "-n", n], **threads
                )
                for n in "12"
            ]
            for _ in range(7)
        ]
        one, two = map(statistics.median, zip(*rounds, strict=True))
        print_table(
            "Seconds for a full-batch gradient",
            ["one rank", "two ranks", "ratio"],
            [[one, two, one / two]],
        )


if __name__ == "__main__":
    if not sys.argv[1:]:
        main()
    elif (answer := globals()[sys.argv[1]](*sys.argv[2:])) is not None:
        print(json.dumps(answer))
