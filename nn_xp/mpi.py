"""An objective whose rows are spread over MPI ranks. It needs mpi4py, from the extra `mpi`.

Every rank must import this module. From then on an uncaught exception on one rank, or a rank that
exits while others wait for it, ends the whole job.
"""

import atexit
import math
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from fractions import Fraction
from typing import Any, NoReturn, TypeVar

import numpy as np
from mpi4py import MPI

from .backend import Array, Backend, backend_named, devices, to_numpy
from .checks import unexpected
from .data import ArrayData, Batch, Data, Step
from .data.base import BatchSize
from .objective import Objective
from .result import Result
from .training import DivergenceError

__all__ = ["ShardedObjective", "local_device"]

T = TypeVar("T")
# How long a reduction may still take after one of its ranks has finished it and left.
_GRACE_SECONDS = 5.0

_farewells = MPI.COMM_WORLD.Dup()
_node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)


def _abort(message: str) -> NoReturn:
    sys.stdout.flush()
    print(f"nn_xp.mpi: rank {_farewells.rank} ends the job: {message}", file=sys.stderr, flush=True)
    time.sleep(0.2)  # The launcher drops the output that it has not yet forwarded.
    MPI.COMM_WORLD.Abort(1)
    os._exit(1)


def _abort_with(error: BaseException) -> NoReturn:
    _abort("\n" + "".join(traceback.format_exception(error)))


def _say_farewell() -> None:
    """Tell the others that this rank has left, and wait for them as finalising would."""
    if not MPI.Is_finalized():
        others = [rank for rank in range(_farewells.size) if rank != _farewells.rank]
        sent = [_farewells.Isend(b"", rank) for rank in others]
        MPI.Request.Waitall(sent + [_farewells.Irecv(bytearray(), rank) for rank in others])


if _farewells.size > 1:
    sys.excepthook = lambda kind, error, trace: _abort_with(error)
    atexit.register(_say_farewell)


def _wait(request: Any, comm: Any) -> None:
    """Wait for a collective operation, unless a rank that it needs has left."""
    next_look, gone = time.monotonic() + 0.5, None
    while not request.Test():
        if time.monotonic() < next_look:
            continue
        if gone is not None:
            _abort(f"rank {gone} exited while the others were waiting for it")
        ranks = comm.group.Translate_ranks(None, _farewells.group)
        gone = next((rank for rank in ranks if _farewells.Iprobe(rank)), None)
        next_look = time.monotonic() + (0.5 if gone is None else _GRACE_SECONDS)


def local_device() -> str:
    """This rank's GPU, such as "cuda:1", by its rank on its own machine. Without one it raises."""
    backend_named("cuda")
    gpus = devices()[1:]
    return gpus[int(_node.rank) % len(gpus)]


def _describe(setting: object) -> object:
    """A setting in a form that ranks can compare: functions have no equality across processes."""
    if is_dataclass(setting):
        return type(setting).__name__, [
            _describe(getattr(setting, f.name)) for f in fields(setting)
        ]
    return setting if isinstance(setting, int | float | str | tuple | None) else "..."


class _ShardedData(Data):
    def __init__(self, local: Data, comm: Any, cuda_aware: bool) -> None:
        if local.members:
            raise unexpected("objective", "the same rows for every member", "rows for each")
        self.comm, self.cuda_aware, self.rank = comm, cuda_aware, comm.rank
        streamed = not isinstance(local, ArrayData)
        counts, weights, precisions, steps = zip(
            *self._gather((local.count, local.weight, local.precision, local.step_count(None))),
            strict=True,
        )
        self.agree(None, {"whether the rows are a stream": streamed})
        self.home, self.precision = local.home, max(filter(None, precisions), default=None)
        self.count, self.weight = sum(counts), math.fsum(weights)
        self.mean_weight = self.weight / self.count
        self.local = local.relative_to(self.mean_weight)
        self._stream_steps: int | None = max(steps) if streamed else None

    def _gather(self, value: T) -> list[T]:
        _wait(self.comm.Ibarrier(), self.comm)  # After this, no rank can be missing.
        return list(self.comm.allgather(value))

    @property
    def local_count(self) -> int:
        return self.local.count

    def chunks(self, backend: Backend, limit: int) -> Iterator[Batch]:
        return self.local.chunks(backend, limit)

    def step_count(self, batch_size: BatchSize) -> int:
        if self._stream_steps:
            return max(self._stream_steps, self.local.step_count(batch_size))
        return super().step_count(batch_size)

    def steps(
        self, backend: Backend, limit: int, batch_size: BatchSize, rng: np.random.Generator | None
    ) -> Iterator[Step]:
        """Every rank takes the same number of steps, each with its share of its own rows."""
        count = self.step_count(batch_size)
        share = None if self._stream_steps else Fraction(self.local.count, count)
        taken = 0
        for _, chunks in self.local.steps(backend, limit, share, rng):
            taken += 1
            yield self.count / count, chunks
        for _ in range(taken, count):
            yield self.count / count, ()

    def subset(self, rows: Any) -> Data:
        return self.spread(self.local.subset(rows))

    def spread(self, local: Data) -> Data:
        if isinstance(local, _ShardedData):
            return local
        return _ShardedData(local, self.comm, self.cuda_aware)

    def total(self, backend: Backend, *sums: Array) -> tuple[Array, ...]:
        xp = backend.xp
        packed = xp.concat([xp.reshape(part, (-1,)) for part in sums])
        if self.cuda_aware and backend.in_place and not backend.on_host:
            # MPI libraries support GPU memory in their blocking reductions only.
            backend.synchronize()
            _wait(self.comm.Ibarrier(), self.comm)
            self.comm.Allreduce(MPI.IN_PLACE, packed)
        else:
            host = np.require(to_numpy(packed), requirements="W")
            _wait(self.comm.Iallreduce(MPI.IN_PLACE, host), self.comm)
            packed = backend.move(host)
        totals, start = [], 0
        for part in sums:
            stop = start + math.prod(part.shape)
            totals.append(xp.reshape(packed[start:stop], tuple(part.shape)))
            start = stop
        return tuple(totals)

    def anywhere(self, flag: bool) -> bool:
        return any(self._gather(flag))

    def agree(self, start: Any, settings: dict[str, object]) -> Any:
        everyone = self._gather({name: _describe(value) for name, value in settings.items()})
        for rank, theirs in enumerate(everyone):
            for name, value in everyone[0].items():
                if theirs.get(name) != value:
                    found = f"{value} on rank 0 and {theirs.get(name)} on rank {rank}"
                    raise unexpected(name, "the same on every rank", found)
        if not isinstance(start, Result):
            return start
        # The network stays behind, since a custom activation may not pickle.
        sent = start.moved(to_numpy)
        parts = self.comm.bcast((sent.params, sent.history, sent.stopped, sent.state))
        return Result(start.net, *parts)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except (DivergenceError, KeyboardInterrupt):
            raise  # Every rank meets these.
        except Exception as error:
            # Were it caught further up, the other ranks would wait for this one for ever.
            if self.comm.size > 1:
                _abort_with(error)
            raise


class ShardedObjective(Objective):
    """The objective over the rows of all ranks. Each rank wraps an objective over its own.

    Every rank must make the same calls. `comm` defaults to `MPI.COMM_WORLD`. Sums on a GPU pass
    through the host, unless `cuda_aware` says that the MPI library can read GPU memory.
    """

    def __init__(self, objective: Objective, comm: Any = None, cuda_aware: bool = False) -> None:
        if not isinstance(objective, Objective) or isinstance(objective, ShardedObjective):
            raise unexpected("objective", "an Objective over this rank's rows", repr(objective))
        vars(self).update(vars(objective))
        self.data = _ShardedData(
            objective.data, MPI.COMM_WORLD if comm is None else comm, cuda_aware
        )
        terms = {"net": repr(self.net), "cost": self.cost.name, "l2": self.l2}
        with self.data.guarded():
            self.data.agree(None, terms | {"penalize_bias": self.penalize_bias})

    @property
    def rank(self) -> int:
        """This process's rank. Let rank 0 alone save the result."""
        return self.data.rank
