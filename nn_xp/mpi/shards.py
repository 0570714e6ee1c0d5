"""The objective over every rank's rows."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from mpi4py import MPI

from ..backend import Array, Backend, is_array, to_numpy
from ..checks import unexpected
from ..data import ArrayData, Batch, Data, Step
from ..data.base import BatchSize
from ..fitting.training import DivergenceError
from ..objective import Objective
from ..result import Result
from .team import OUT_OF_STEP, Team, abort


def _describe(setting: object) -> object:
    """A setting in a form that ranks can compare: functions have no equality across processes."""
    if is_dataclass(setting):
        return type(setting).__name__, [
            _describe(getattr(setting, f.name)) for f in fields(setting)
        ]
    return setting if isinstance(setting, int | float | str | tuple | None) else "..."


class _ShardedData(Data):
    def __init__(self, local: Data, team: Team, cuda_aware: bool) -> None:
        if local.members:
            raise unexpected("objective", "the same rows for every member", "rows for each")
        self.team, self.cuda_aware, self.rank = team, cuda_aware, team.rank
        self._mark = 0
        streamed = not isinstance(local, ArrayData)
        counts, weights, precisions, steps = zip(
            *self.team.gather((local.count, local.weight, local.precision, local.step_count(None))),
            strict=True,
        )
        self.agree(None, {"whether the rows are a stream": streamed})
        self.home, self.precision = local.home, max(filter(None, precisions), default=None)
        self.count, self.weight = sum(counts), math.fsum(weights)
        self.mean_weight = self.weight / self.count
        self.local = local.relative_to(self.mean_weight)
        self._stream_steps: int | None = max(steps) if streamed else None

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
        return _ShardedData(local, self.team, self.cuda_aware)

    def total(self, backend: Backend, *sums: Array) -> tuple[Array, ...]:
        xp = backend.xp
        # A mark of the call travels with the sums. It is small enough to add up exactly.
        mark = (self._mark + sum(math.prod(part.shape) for part in sums)) % 1021
        parts = [xp.reshape(part, (-1,)) for part in sums]
        packed = xp.concat([backend.zeros((1,)) + mark, *parts])
        if self.cuda_aware and backend.in_place and not backend.on_host:
            backend.synchronize()
            self.team.add_up(packed, on_gpu=True)
        else:
            host = np.require(to_numpy(packed), requirements="W")
            self.team.add_up(host)
            packed = backend.move(host)
        if float(packed[0]) != mark * self.team.size:
            raise RuntimeError(OUT_OF_STEP)
        totals, start = [], 1
        for part in sums:
            stop = start + math.prod(part.shape)
            totals.append(xp.reshape(packed[start:stop], tuple(part.shape)))
            start = stop
        return tuple(totals)

    def anywhere(self, flag: bool) -> bool:
        return any(self.team.gather(flag))

    def agree(self, start: Any, settings: dict[str, object]) -> Any:
        everyone = self.team.gather({name: _describe(value) for name, value in settings.items()})
        for rank, theirs in enumerate(everyone):
            for name, value in everyone[0].items():
                if theirs.get(name) != value:
                    found = f"{value} on rank 0 and {theirs.get(name)} on rank {rank}"
                    raise unexpected(name, "the same on every rank", found)
        if not isinstance(start, Result):
            return start
        # The network stays behind, since a custom activation may not pickle.
        sent = start.moved(to_numpy)
        parts = self.team.from_first((sent.params, sent.history, sent.stopped, sent.state))
        return Result(start.net, *parts)

    @contextmanager
    def guarded(self, params: Array = None) -> Iterator[None]:
        outer = self._mark
        try:
            if is_array(params):
                self._mark = zlib.crc32(to_numpy(params).tobytes())
            yield
        except (DivergenceError, KeyboardInterrupt):
            raise  # Every rank meets these.
        except Exception as error:
            # Were it caught further up, the other ranks would wait for this one for ever.
            if self.team.size > 1:
                abort(error)
            raise
        finally:
            self._mark = outer


class ShardedObjective(Objective):
    """The objective over the rows of all ranks. Each rank wraps an objective over its own.

    Every rank must make the same calls. `comm` defaults to `MPI.COMM_WORLD`. Sums on a GPU pass
    through the host, unless `cuda_aware` says that the MPI library can read GPU memory.
    """

    def __init__(self, objective: Objective, comm: Any = None, cuda_aware: bool = False) -> None:
        if not isinstance(objective, Objective) or isinstance(objective, ShardedObjective):
            raise unexpected("objective", "an Objective over this rank's rows", repr(objective))
        vars(self).update(vars(objective))
        team = Team(MPI.COMM_WORLD if comm is None else comm)
        self.data = _ShardedData(objective.data, team, cuda_aware)
        # Costs of one name, such as two quantiles, are told apart by their values.
        probe = np.sum(self.cost.value(np, np.array([0.1, 0.8, 1e3]), np.full(3, 0.5)))
        terms = {"net": repr(self.net), "cost": f"{self.cost.name} ({probe:.9g})", "l2": self.l2}
        with self.data.guarded():
            self.data.agree(None, terms | {"penalize_bias": self.penalize_bias})

    @property
    def rank(self) -> int:
        """This process's rank. Let rank 0 alone save the result."""
        return self.data.rank
