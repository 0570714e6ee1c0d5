"""Time float32 work on a GPU, exact and with TF32, beside JAX and PyTorch with CUDA graphs.

Compiling takes most of the time, so many processes compile at once. When all are ready, they are
timed one after another. What is missing, fails or hangs is reported, and stops nothing else.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import gpu_cases
from common import hardware, markdown, print_table, seconds
from gpu_cases import CASES, Timed

OURS, CPU, FLOOR = "nn_xp", "CPU", "floor"
CONTENDERS = {
    OURS: gpu_cases.Ours,
    FLOOR: gpu_cases.Floor,
    "JAX": gpu_cases.Jax,
    "torch.compile": gpu_cases.CompiledTorch,
    "graphed PyTorch": gpu_cases.GraphedTorch,
    CPU: gpu_cases.OursOnCpu,
}
PRECISIONS = {"exact": "Exact", "tf32": "TF32"}
# A figure is a median over this many seconds, and over three calls unless those take very long.
SECONDS_PER_FIGURE, MOST_SECONDS_PER_FIGURE = 0.25, 1.0
SECONDS_TO_HANG = 75
TABLE = re.compile(r"(?<=<!-- benchmark -->).*?(?=<!-- /benchmark -->)", re.DOTALL)
LEGEND = """\
The time of nn_xp for a step or a call, then each peer's time over that: above 1, nn_xp is faster.
The floor is the step's matrix products alone. JAX and PyTorch have no estimator, so its peer is
itself on the CPU. PyTorch has no Levenberg-Marquardt (LM)."""


def serve(pipe: Any, label: str, device: str, is_toy: bool) -> None:
    """A contender's process. It answers with figures, or with the traceback that ends it."""
    precisions = ["exact"] if label == CPU else PRECISIONS

    @cache
    def prepared(name: str, precision: str) -> tuple[Timed, float]:
        timed = library.timed(gpu_cases.toy(CASES[name]) if is_toy else CASES[name])
        return timed, seconds(timed.first)

    def figure(kind: str, name: str, precision: str) -> float:
        with library.precision(precision):
            timed, first = prepared(name, precision)
            if kind == "first":
                return first
            start, times, spent = time.monotonic(), [], 0.0
            while spent < (SECONDS_PER_FIGURE if len(times) >= 3 else MOST_SECONDS_PER_FIGURE):
                times.append(seconds(timed.work) / max(timed.steps(), 1))
                spent = float("inf") if is_toy else time.monotonic() - start
            return statistics.median(times)

    try:
        library = CONTENDERS[label](device, is_toy)
        pipe.send({"version": library.version})
        while True:
            kind, name = pipe.recv()
            pipe.send({each: figure(kind, name, each) for each in precisions})
    except Exception as error:
        with suppress(OSError):  # The parent has gone.
            text = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
            cause = " ".join(f"{type(error).__name__}: {text}".split())[:300]
            pipe.send(Failure(cause, traceback.format_exc()))


class Failure(Exception):
    """Its arguments are a short cause and a traceback."""


class Worker:
    """A contender's process. A failure can spoil its CUDA context, so a new one then takes over."""

    def __init__(self, label: str, options: argparse.Namespace) -> None:
        self.label, self.arguments = label, (label, options.device, options.toy)
        self.process: Any = None
        self.ready: list[str] = []

    def start(self, deadline: float) -> None:
        if self.process is None:
            spawn = get_context("spawn")
            self.pipe, theirs = spawn.Pipe()
            self.process = spawn.Process(target=serve, args=(theirs, *self.arguments))
            self.process.start()
            theirs.close()
            self.version = self._answer(deadline)["version"]

    def ask(self, kind: str, name: str, deadline: float) -> dict[str, float]:
        if time.monotonic() > deadline:
            raise Failure("not reached by the deadline", "")
        self.start(deadline)
        with suppress(OSError):  # The answer says how it ended.
            self.pipe.send((kind, name))
        return self._answer(deadline)

    def _answer(self, deadline: float) -> Any:
        try:
            is_in_time = self.pipe.poll(max(0, deadline - time.monotonic()))
            answer = self.pipe.recv() if is_in_time else Failure("no answer by the deadline", "")
        except (EOFError, OSError):
            self.process.join(5)
            answer = Failure(f"its process ended with code {self.process.exitcode}", "")
        if isinstance(answer, Failure):
            self.stop()
            raise answer
        return answer

    def stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            process.kill()
            process.join(5)


def measure(wanted: dict[str, list[str]], options: argparse.Namespace) -> dict[str, Any]:
    """For each contender, its version and each case's `first` and `time`, or its `error`."""
    start, queues = time.monotonic(), {label: deque(names) for label, names in wanted.items()}
    ready_by, end = start + 0.6 * options.deadline, start + options.deadline
    found = {label: {"cases": {name: {} for name in names}} for label, names in wanted.items()}
    share = min(1, (os.cpu_count() or 1) / 16)
    workers = [
        Worker(label, options)
        for label, names in wanted.items()
        for _ in names[: max(1, round(share * CONTENDERS[label].processes))]
    ]

    def log(text: str) -> None:
        print(f"{time.monotonic() - start:3.0f} s: {text}", file=sys.stderr, flush=True)

    def ask(worker: Worker, kind: str, name: str, deadline: float) -> bool:
        entry = found[worker.label]["cases"][name]
        try:
            entry.setdefault(kind, worker.ask(kind, name, deadline))
        except Failure as failure:
            entry["error"], entry["traceback"] = failure.args
            log(f"{worker.label}, {name}: {entry['error']}\n{entry['traceback'][-1500:]}".strip())
        return "error" not in entry

    def prepare(worker: Worker) -> None:
        own, queue = found[worker.label], queues[worker.label]
        try:
            worker.start(ready_by)
        except Failure as failure:
            own["error"], own["traceback"] = failure.args
            return
        own["version"] = worker.version
        if worker.label == CPU:  # It needs every core, so it warms up in its own turn.
            worker.ready = list(queue)
            return
        with suppress(IndexError):
            while name := queue.popleft():
                if ask(worker, "first", name, ready_by):
                    worker.ready.append(name)
                elif time.monotonic() < ready_by:  # Otherwise they compile again in their turn.
                    queue.extend(worker.ready)
                    worker.ready = []

    pool = ThreadPoolExecutor(len(workers))
    try:
        list(pool.map(prepare, workers))
        log("compiled")
        for worker in sorted(workers, key=lambda each: each.process is None):
            for name in worker.ready:
                ask(worker, "time", name, min(end, time.monotonic() + SECONDS_TO_HANG))
            worker.stop()
        log("timed")
    finally:
        ready_by = 0.0  # After Ctrl-C, no thread may start another process.
        for worker in workers:
            worker.stop()
    return found


def table(found: dict[str, Any], names: Sequence[str]) -> str:
    def figure(label: str, name: str, precision: str) -> float | None:
        times = found.get(label, {}).get("cases", {}).get(name, {}).get("time", {})
        return times.get("exact" if label == CPU else precision)

    def cell(label: str, name: str, precision: str) -> str:
        theirs, ours = figure(label, name, precision), figure(OURS, name, precision)
        if theirs is None:
            return "failed" if label in started and name in found[label]["cases"] else ""
        if label != OURS and ours:
            return f"{theirs / ours:.2f}"
        scale, unit = (1, "s") if theirs >= 1 else (1e3, "ms") if theirs >= 1e-3 else (1e6, "µs")
        return f"{scale * theirs:#.3g}".rstrip(".") + f" {unit}"

    started = [label for label in found if "version" in found[label]]
    peers = [label for label in started if label not in (OURS, FLOOR, CPU)]
    header, rows = ["Case"], [[name] for name in names]
    for precision, title in PRECISIONS.items():
        header += [f"{title}: {OURS}", *peers, "Other"]
        for name, row in zip(names, rows, strict=True):
            row += [cell(label, name, precision) for label in (OURS, *peers)]
            others = ((label, cell(label, name, precision)) for label in (FLOOR, CPU))
            row.append("".join(f"{label} {text}" for label, text in others if text))
    return "\n".join(markdown(header, rows))


def failures(found: dict[str, Any]) -> list[str]:
    lines = []
    for label, own in found.items():
        if "version" not in own:
            lines.append(f"- {label} is left out: {own['error']}")
        for name, entry in own["cases"].items():
            lines += [f"- {label}, {name}: {entry['error']}"] if "error" in entry else []
    return lines


def machine(device: str, found: dict[str, Any]) -> str:
    """Asking for a GPU's name opens no context."""
    parts = [device]
    with suppress(Exception):
        import cupy

        parts = [cupy.cuda.runtime.getDeviceProperties(int(device[5:]))["name"].decode()]
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        parts.append(f"driver {subprocess.check_output(query, text=True, timeout=10).split()[0]}")
    parts += dict.fromkeys(own["version"] for own in found.values() if own.get("version"))
    return f"{', '.join(parts)}. Host: {hardware()}."


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help='"cpu" only checks the code')
    parser.add_argument("--skip", nargs="*", default=[], help=f"parts of {', '.join(CONTENDERS)}")
    parser.add_argument("--cases", nargs="*", help="parts of the cases' names")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check the code")
    parser.add_argument("--deadline", type=float, default=440, help="seconds; 60%% is to compile")
    parser.add_argument("--json", type=Path, help="where to save the raw figures, in seconds")
    parser.add_argument("--write", type=Path, help="a page with the markers <!-- benchmark -->")
    options = parser.parse_args(arguments)
    options.device = "cuda:0" if options.device == "cuda" else options.device
    options.toy |= find_spec("cupy_on_cpu") is not None  # The emulator runs one thread at a time.
    if options.write and (options.toy or options.device == "cpu"):
        parser.error("--write needs a physical GPU and the full sizes")
    if options.write and not (options.write.is_file() and TABLE.search(read(options.write))):
        parser.error(f"{options.write} lacks <!-- benchmark --> and <!-- /benchmark -->")

    def matches(name: str, parts: Sequence[str]) -> bool:
        return any(part.lower() in name.lower() for part in parts)

    names = [name for name in CASES if matches(name, options.cases or [""])]
    wanted = {
        label: entered
        for label, library in CONTENDERS.items()
        if not matches(label, options.skip)
        and (entered := [name for name in names if name.startswith(library.cases)])
    }
    if not wanted:
        parser.error(f"nothing is left to time. The cases are: {'; '.join(CASES)}")

    found = measure(wanted, options)
    where = machine(options.device, found)
    if options.json:
        options.json.write_text(json.dumps({"machine": where, "contenders": found}, indent=1))
    compiling = [label for label in found if label != CPU and "version" in found[label]]
    firsts = (
        [
            name,
            *(found[k]["cases"].get(name, {}).get("first", {}).get("exact", "") for k in compiling),
        ]
        for name in names
    )
    print_table("Seconds of the first call, while others compile", ["Case", *compiling], firsts)
    report = "\n\n".join([where, LEGEND, table(found, names), "\n".join(failures(found))]).strip()
    print(f"\n{report}" + "\n\nAll sizes are toys, and the figures mean nothing." * options.toy)
    is_timed = ["time" in entry for entry in found.get(OURS, {}).get("cases", {}).values()]
    if options.write and any(is_timed):
        page = TABLE.sub(lambda _: f"\n{report}\n", read(options.write), count=1)
        options.write.write_text(page, encoding="utf-8")
    if not all(is_timed):
        sys.exit(f"{OURS} was not timed in every case")


def read(page: Path) -> str:
    return page.read_text(encoding="utf-8")


if __name__ == "__main__":
    main()
