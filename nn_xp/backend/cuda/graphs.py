"""Recorded operations as a few launches, and those as a CUDA graph.

Only the capture is on private streams. All that runs is on the caller's current stream, so it
comes after the caller's earlier work and before their later work.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import cycle, groupby, product
from typing import Any, NamedTuple, TypeAlias

import cupy

from ..device import Array
from ..phases import Access, in_phases
from . import cublas
from .fused import FusedKernel, Operation, in_chains, in_kernels

NO_GRAPH = "the step runs without a CUDA graph, which is slower, as {}"
# The host stays at most twice this many launches ahead, so that Ctrl-C is soon answered.
_LAUNCHES_PER_MARK = 32
# A graph of several steps saves about 2 us in each. Capturing it pays in a long block of steps.
_STEPS_PER_GRAPH, _STEPS_PER_NODE = 8, 32
_MOST_STREAMS = 3

_ADVANCE = cupy.RawKernel(
    'extern "C" __global__ void nn_xp_advance(long long* at, long long steps) { *at += steps; }',
    "nn_xp_advance",
)


class Product(NamedTuple):
    call: cublas.Call
    arrays: Sequence[Array]
    accesses: Sequence[Access]
    members: int = 1
    rows: int = 1
    is_by_rows: bool = False


# What a pass does, in order. A function is a user's that cannot be traced, and is called each time.
Recorded: TypeAlias = Operation | Product | Callable[[], object]
# Products of cuBLAS run side by side. Beside one of our kernels, they can take three times as long.
Stage: TypeAlias = FusedKernel | list[cublas.Call]


def _in_stages(recorded: Sequence[Any], precision: str) -> list[Stage]:
    stages: list[Stage] = []
    for phase in in_phases(recorded):
        operations = [each for each in phase if isinstance(each, Operation)]
        stages += [FusedKernel(in_chains(part), precision) for part in in_kernels(operations)]
        if products := [each.call for each in phase if isinstance(each, Product)]:
            stages.append(products)
    return stages


class Graph:
    """Called, it launches `steps` steps. If it `advances`, it then moves the counter on."""

    def __init__(self, stages: list[Stage], owner: "Steps", steps: int, advances: bool) -> None:
        self._stages, self._steps, self._advances = stages, steps, advances
        self._counter, self._workspaces = owner.counter, owner.workspaces
        self.launch: Callable[[], None] | None = None
        try:
            self.launch = self._captured().launch
        except Exception as error:  # Another thread may wait for the whole device, and spoil it.
            reason = f"its capture failed ({type(error).__name__}: {error})"
            warnings.warn(NO_GRAPH.format(reason), RuntimeWarning, stacklevel=2)

    def __call__(self) -> None:
        if self.launch:
            self.launch()
        else:
            self._issue([cupy.cuda.get_current_stream()])

    def _captured(self) -> Any:
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in self._workspaces or [None]]
        streams[0].begin_capture()
        try:
            self._issue(streams)
        except BaseException:
            with suppress(RuntimeError):  # It would hide the cause.
                streams[0].end_capture()
            raise
        return streams[0].end_capture()

    def _issue(self, streams: list[Any]) -> None:
        main = streams[0]
        for ahead, stage in product(range(self._steps), self._stages):
            if isinstance(stage, FusedKernel):
                stage(self._counter, ahead, main)
                continue
            others = streams[1 : len(stage)]
            fork = others and main.record()
            for stream in others:
                stream.wait_event(fork)
            for call, stream, workspace in zip(stage, cycle(streams), cycle(self._workspaces)):
                call(stream, workspace)
            for stream in others:
                main.wait_event(stream.record())
        if self._advances:
            _ADVANCE((1,), (1,), (self._counter, self._steps), stream=main)


class Steps:
    """A `Replay`. Kernels read the counter on the device, and each graph moves it on."""

    def __init__(self, recorded: Sequence[Recorded], precision: str) -> None:
        self._recorded = recorded  # This keeps the arrays, of which a graph has only addresses.
        operands = (each for call in recorded for each in getattr(call, "operands", ()))
        is_counted = any(each.place.per_step for each in operands)
        self.counter, self._next = cupy.zeros(1, "int64") if is_counted else None, 0
        self._parts: list[Any] = []
        for is_call, run in groupby(recorded, callable):
            part = list(run)
            self._parts += part if is_call else [_in_stages(part, precision)]
        if is_counted and callable(self._parts[-1]):
            self._parts.append([])  # A graph that only moves the counter on.
        self._plays: dict[int, list[Callable[[], object]]] = {}
        stages = [stage for part in self._parts if not callable(part) for stage in part]
        sizes = [len(stage) for stage in stages if isinstance(stage, list)]
        self._nodes = len(stages) - len(sizes) + sum(sizes)
        streams = min(max(sizes, default=0), _MOST_STREAMS)
        self.workspaces = list(map(cublas.workspace, range(streams)))

    def play(self, steps: int) -> None:
        """Launch this many steps at once. Their graph is captured when it is first needed."""
        if steps not in self._plays:
            last = None if self.counter is None else self._parts[-1]
            self._plays[steps] = [
                part if callable(part) else Graph(part, self, steps, part is last)
                for part in self._parts
            ]
        for play in self._plays[steps]:
            play()

    def __call__(self, first: int, count: int) -> None:
        if self.counter is not None and first != self._next:
            self.counter.fill(first)
        self._next, mark = first + count, None
        is_long = len(self._parts) == 1 and count >= _STEPS_PER_NODE * self._nodes
        several, single = divmod(count, _STEPS_PER_GRAPH) if is_long else (0, count)
        for done in range(1, several + single + 1):
            self.play(_STEPS_PER_GRAPH if done <= several else 1)
            if done % _LAUNCHES_PER_MARK == 0:
                earlier, mark = mark, cupy.cuda.get_current_stream().record()
                if earlier:
                    earlier.synchronize()
