"""The buffers and kernels of one run."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from .device import Array, Device, Shape
from .engine import Engine, Kernel, Replay, Unrecordable, are_built_in, call_eagerly
from .engines import eager_engine
from .sparse import SparseRows
from .tracing import TracedKernel


class Workspace:
    """Named buffers for batches of one size, each made when it is first asked for.

    Asking again gives the same memory, so the same work allocates nothing the second time. Where
    arrays cannot be written to, every buffer is None. It is for one thread.

    A pass that is recorded keeps to `fuse`, `call` and the operations of `engine`. What it does
    with `device` or `xp` would happen only once.
    """

    _inputs: tuple[Array, Array] = None, None

    def __init__(
        self, device: Device, stack: Shape, rows: int, engine: Engine | None = None
    ) -> None:
        self.device, self.stack, self.rows = device, stack, rows
        self.engine = engine or eager_engine(device)
        self._whole: Workspace | None = None
        self._buffers: dict[Hashable, Any] = {}
        self._shared: dict[Hashable, Any] = {}  # What does not depend on the rows.

    def first(self, rows: int) -> "Workspace":
        """The same memory, for a shorter batch."""
        if rows == self.rows:
            return self
        part = Workspace(self.device, self.stack, rows, self.engine)
        part._whole, part._shared = self, self._shared
        return part

    def stacked(self, members: int) -> "Workspace":
        """Other buffers for the same rows, with an axis of members."""
        if (key := (Workspace, members)) not in self._shared:
            rows = (self._whole or self).rows
            self._shared[key] = type(self)(self.device, (members,), rows, self.engine)
        whole: Workspace = self._shared[key]
        return whole.first(self.rows)

    def record(self, step: Callable[["Workspace", Any], None], rows: int) -> Replay:
        """Make ready to run `step(work, counter)`. What cannot be recorded runs eagerly."""
        try:
            return self.engine.record(partial(step, self.first(rows)), self.stack, rows)
        except Unrecordable as obstacle:  # Nothing has run, and the buffers suit either engine.
            refusing, reason = self.engine, str(obstacle)
        self.engine = eager_engine(self.device, reason)
        return refusing.fall_back(self.record(step, rows), reason)

    def require_eager(self, what: str) -> None:
        """Call this before work that does not keep to what can be recorded."""
        if self.engine.records:
            raise Unrecordable(f"{what} cannot be recorded")

    def is_stale(self) -> bool:
        """Whether a user's function has changed since it was recorded."""
        parts = self._shared.values()
        return any(each.is_stale() for each in parts if isinstance(each, TracedKernel | Workspace))

    def buffer(self, name: Hashable, width: int, narrow: bool = False) -> Array:
        """Room for `(*stack, rows, width)`. A `narrow` one will be reduced across its columns."""
        if name not in self._buffers:
            self._buffers[name] = (
                self._cut(self._whole.buffer(name, width, narrow))
                if self._whole
                else self.engine.buffer((*self.stack, self.rows, width), narrow)
            )
        return self._buffers[name]

    def padded(self, name: Hashable, width: int) -> tuple[Array, Array]:
        """Room for `[1, a]` with the ones filled in, and the part of it where `a` goes."""
        if name not in self._buffers:
            self._buffers[name] = (
                tuple(map(self._cut, self._whole.padded(name, width)))
                if self._whole
                else self.engine.padded_buffer((*self.stack, self.rows, width))
            )
        both: tuple[Array, Array] = self._buffers[name]
        return both

    def with_ones(self, x: Array) -> Array:
        """`[1, x]`. A solver's rows are the same in each pass, and are copied only once."""
        if type(x) is SparseRows:
            return x
        if self._inputs[0] is not x:
            self._inputs = x, self.device.with_ones(x)
        return self._inputs[1]

    def _cut(self, buffer: Array) -> Array:
        return None if buffer is None else buffer[..., : self.rows, :]

    def filled(self, name: Hashable, width: int, values: Array) -> Array:
        """A buffer with `values` broadcast over it."""
        if (buffer := self.buffer(name, width)) is None:
            return values + self.device.zeros((*self.stack, self.rows, width))
        return self.engine.assign(buffer, values)

    def zeros(self, name: Hashable, width: int) -> Array:
        """A buffer of zeros."""
        return self.filled(name, width, self.constant("zero", np.zeros((1, 1))))

    def unit_rows(self, width: int, k: int, name: Hashable = "unit") -> Array:
        """A buffer with the `k`th unit vector in every row."""
        unit = self.constant(("unit", width, k), np.eye(1, width, k))
        return self.filled((name, width), width, unit)

    def per_member(self, name: Hashable, *shape: int) -> Array:
        """Room for `(*stack, *shape)`, such as a gradient."""
        if name not in self._shared:
            self._shared[name] = self.engine.buffer((*self.stack, *shape))
        return self._shared[name]

    def constant(self, name: Hashable, values: Array) -> Array:
        """A NumPy array, placed on the device once."""
        if name not in self._shared:
            self._shared[name] = self.engine.constant(values)
        return self._shared[name]

    def fuse(self, *function_and_constants: Any) -> Kernel:
        """Make a kernel of the elementwise `function(xp, *constants, *arguments)`.

        The function returns the new values of its leading arguments, which the kernel may write
        over the old ones. Those may be mere buffers, which it never reads. The other arguments are
        arrays that broadcast, or Python floats.
        """
        key = self.engine, function_and_constants
        kernel: Kernel | None = self._shared.get(key)
        if kernel is None:
            kernel = self.engine.fuse(*function_and_constants)
            if self.engine.records and not are_built_in(function_and_constants):
                kernel = TracedKernel(self.engine, self.stack, kernel, *function_and_constants)
            self._shared[key] = kernel
        return kernel

    def call(self, *function_and_constants: Any) -> Kernel:
        """The same for a function in any array operations, such as a user's layer or optimizer.

        Each argument and result is a matrix, or an argument may be None. The function is written
        for one network: of an argument with an axis of members, it gets one member's matrix. It may
        change what it gets, to no effect. A constant that is a user's has `is_built_in = False`.
        """
        key = self.engine, function_and_constants
        kernel: Kernel | None = self._shared.get(key)
        if kernel is None:
            kernel = call_eagerly(self.device, *function_and_constants)
            if self.engine.records:
                kernel = TracedKernel(self.engine, self.stack, kernel, *function_and_constants)
            self._shared[key] = kernel
        return kernel


class NoBuffers(Workspace):
    """Each result is a new array. For a single pass on the host, that takes the fewest calls."""

    def buffer(self, name: Hashable, width: int, narrow: bool = False) -> Array:
        return None

    def padded(self, name: Hashable, width: int) -> tuple[Array, Array]:
        return None, None

    def per_member(self, name: Hashable, *shape: int) -> Array:
        return None

    def fuse(self, *function_and_constants: Any) -> Kernel:
        return self.engine.unfused(*function_and_constants)
