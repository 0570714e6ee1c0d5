"""The engine that records a pass's operations as native calls, in place of doing them."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ..device import Array, Device, Shape
from ..engine import Engine, Kernel, Replay, Unrecordable
from ..host import CACHE_LINE
from ..phases import access_of, strides_of
from ..sparse import SparseRows
from . import kernels, product, sparse, transfers
from .calls import Call, Operand
from .compiler import Compiled, Processor, compiled, this_processor
from .ir import ELEMENTS, Code, Type
from .limits import allowed_threads
from .memory import allocate
from .replay import Program

# Each thread copies all of a layer's weights, which takes as long as a product over this many rows.
_ROWS_PER_THREAD = 16
# In the units of `Call.work`: an entry of a pass over memory.
_ENTRY_WORK = 8
_ELEMENTS = {np.dtype(name): element for name, element in ELEMENTS.items()}


@lru_cache(maxsize=512)
def _primitive(processor: Processor, write: Callable[..., Code], *arguments: Hashable) -> Compiled:
    return compiled(write(*arguments).text("nn_xp"), processor)


@lru_cache(maxsize=256)
def _elementwise_code(*arguments: Any) -> tuple[str, int]:
    try:
        code, written = kernels.elementwise(*arguments)
    except TypeError as error:  # From a user's traced function.
        raise Unrecordable(str(error)) from error
    return code.text("nn_xp"), written


class NativeEngine(Engine):
    """For one run. Its buffers are NumPy arrays, which `record`'s result reads and writes."""

    records = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._processor, self._most_threads = this_processor(), allowed_threads()
        lanes = self._processor.vector_bytes // np.dtype(device.precision).itemsize
        self._real = Type(ELEMENTS[device.precision], lanes)
        self._own: WeakValueDictionary[int, Array] = WeakValueDictionary()
        self._per_step: dict[int, int] = {}
        self._calls: list[Call] = []
        self._stack: Shape = ()
        self.key = device, self._processor, self._most_threads
        self.threads = 1  # The most that any recording uses.

    @property
    def name(self) -> str:
        return f"native code on {self.threads} thread{'s' * (self.threads > 1)}"

    def record(self, step: Callable[[Any], None], stack: Shape, rows: int) -> Replay:
        self._calls, self._stack = [], stack
        step(None)
        most_parts = max(2, math.prod(stack) * -(-rows // _ROWS_PER_THREAD))
        program = Program(self._calls, self._processor, self._most_threads, most_parts)
        self.threads = max(self.threads, program.parts)
        return program

    # Memory, which is made at once.

    def buffer(self, shape: Shape, narrow: bool = False, dtype: str | None = None) -> Array:
        array = allocate(shape, dtype or self.device.dtype)
        self._own[id(array.base)] = array.base
        self.allocated += array.nbytes
        return array

    def padded_buffer(self, shape: Shape) -> tuple[Array, Array]:
        # Each row of `a` starts on a cache line, with its 1 at the end of the line before.
        line = CACHE_LINE // self._real.size
        whole = self.buffer((*shape[:-1], line + -(-shape[-1] // line) * line))
        padded = whole[..., line - 1 : line + shape[-1]]
        padded[..., 0] = 1
        return padded, padded[..., 1:]

    def constant(self, values: Array) -> Array:
        dtype = None if values.dtype.kind == "f" else values.dtype
        return self.device.assign(self.buffer(values.shape, dtype=dtype), values)

    def entry(self, table: Array, counter: Any) -> Array:
        self._per_step[id(table.base)] = table.strides[0]
        return table[0, ...]

    # Operations, which are recorded.

    def matmul(self, a: Array, b: Array, out: Array = None) -> Array:
        return self._product(a, b, out, adds=False)

    def add_product(self, total: Array, a: Array, b: Array) -> Array:
        return self._product(a, b, total, adds=True)

    def _product(self, a: Array, b: Array, out: Array, adds: bool) -> Array:
        b = b if b.strides[-2] == b.itemsize else self._in_rows(b)
        if out.shape[:-1] == (1,) and b.nbytes > product.SCRATCH_BYTES:
            self._call_product(b.mT, a.mT, out.mT, adds)  # As a column, it has rows to share out.
            return out
        for part in product.column_ranges(self._processor, self._real.lanes, *out.shape[-2:]):
            self._call_product(a, b[..., part], out[..., part], adds)
        return out

    def _call_product(self, a: Array, b: Array, out: Array, adds: bool) -> None:
        (rows, columns), depth, real, right = out.shape[-2:], a.shape[-1], self._real, b
        is_column = columns == 1 and strides_of(out)[1] == min(strides_of(a)[1:]) == real.size
        if is_column:
            rows, columns, right = 1, rows, a.mT
        is_transposed = strides_of(right)[2] > real.size
        # A column that has to be packed takes the narrower tile, whose block is deeper.
        width = 1 if is_column and is_transposed else columns
        tile = product.tile_for(self._processor, real.lanes, rows, width)
        kernel = _primitive(self._processor, product.product, real, tile, is_column)
        blocks = product.blocks_for(real, tile, rows, columns, depth, is_transposed)
        packs = rows > blocks.unpacked_rows
        packer = _primitive(self._processor, product.pack, real, is_transposed) if packs else None
        settings = [out.shape[-1], depth, adds, *blocks, packer.address if packer else 0]
        both = Compiled(kernel.address, owner=(kernel, packer))
        self._add(both, settings, [out], [a], [b], work=depth + _ENTRY_WORK)

    def sparse_matmul(self, a: SparseRows, b: Array, out: Array = None) -> Array:
        if a.is_transposed:
            kernel = _primitive(self._processor, sparse.transposed_product, self._real)
        else:
            vectors = sparse.tile_for(self._real.lanes, out.shape[-1])
            kernel = _primitive(self._processor, sparse.product, self._real, vectors)
        read = [a.numbers[..., None], b, a.starts[:, None], a.columns[:, None], a.values[:, None]]
        settings = [out.shape[-1], a.numbers.shape[-1]]
        work = max(_ENTRY_WORK, 2 * a.per_row)
        self._add(kernel, settings, [out], [], read, work, may_be_foreign=True)
        return out

    def hat_rows(self, kept: Array, x: Array, knots: Array, ends: Array) -> SparseRows:
        (count, width), per_row = kept.shape, kept.shape[-1] + 2 * len(knots)
        columns = self.constant(np.tile(np.arange(per_row), count)).reshape(count, per_row)
        values = self.buffer((count * per_row,)).reshape(count, per_row)
        self.assign(values[:, :width], kept)
        kernel = _primitive(self._processor, sparse.hat_rows, self._real)
        written, whole = (
            [columns[:, width:], values[:, width:]],
            [knots, self.constant(ends[:, None])],
        )
        self._add(kernel, [len(knots)], written, [x], whole)
        return SparseRows.of_matrices(columns, values, int(ends[-1]), self.constant)

    def gather(self, matrix: Array, rows: Array, out: Array) -> Array:
        kernel = _primitive(self._processor, kernels.gather, self._real)
        row_bytes = out.shape[-1] * out.itemsize
        self._add(kernel, [row_bytes], [out], [rows[..., None]], [matrix], may_be_foreign=True)
        return out

    def sum_ranges(self, column: Array, ends: Array, out: Array) -> Array:
        kernel = _primitive(self._processor, kernels.sum_ranges, self._real)
        self._add(kernel, [], [out], [], [ends[:, None], column])
        return out

    def row_max(self, a: Array) -> Array:
        return self._reduce("max", a)

    def row_sum(self, a: Array) -> Array:
        return self._reduce("sum", a)

    def row_dot(self, a: Array, b: Array) -> Array:
        return self._reduce("sum", a, b)

    def _reduce(self, name: str, *factors: Array) -> Array:
        *rows, columns = max((each.shape for each in factors), key=len)
        factors = tuple(map(self._in_rows, factors))
        kernel = _primitive(self._processor, kernels.row_reduction, self._real, name, len(factors))
        out = self.buffer((*rows, 1))
        self._add(kernel, [columns], [out], factors, [], work=_ENTRY_WORK * columns)
        return out

    def _in_rows(self, a: Array) -> Array:
        """`a`, or a copy if the entries of a row do not lie together."""
        if not a.ndim or a.strides[-1] <= a.itemsize or a.shape[-1] == 1:
            return a
        return NativeEngine.assign(self, self.buffer(a.shape), a)

    def assign(self, out: Array, values: Array) -> Array:
        if values is not out:
            kernel = _primitive(self._processor, transfers.copy, self._real)
            self._add(kernel, [out.shape[-1]], [out], [values], [])
        return out

    def _refuse(self, *arguments: Array, **options: Array) -> Any:
        raise Unrecordable("it has an operation that a step cannot record")

    outer = matrix_sum = require_finite = _refuse  # As inherited, they would run only once.

    def fuse(self, function: Kernel, *constants: Hashable) -> Kernel:
        return partial(self._elementwise, function, constants)

    def _elementwise(
        self, function: Kernel, constants: tuple[Hashable, ...], *arguments: Array
    ) -> tuple[Array, ...]:
        arrays = [self.constant(np.array(a)) if type(a) is float else a for a in arguments]
        if arrays[0].ndim == len(self._stack) + 1:  # As a column, a vector has rows to share out.
            arrays = [a[..., None] for a in arrays]
        arrays, columns = list(map(self._in_rows, arrays)), arrays[0].shape[-1]
        joined, layouts = _joined_rows(arrays, self._real.lanes)
        kinds = tuple(zip((_ELEMENTS[a.dtype] for a in arrays), layouts, strict=True))
        text, written = _elementwise_code(self._real, function, constants, kinds)
        kernel = compiled(text, self._processor)
        work = _ENTRY_WORK + 4 * text.count("fmuladd")  # Those of the polynomials in `exp` and kin.
        self._add(kernel, [columns, joined], arrays[:written], arrays[written:], [], work)
        return arguments[:written]

    def _add(
        self,
        kernel: Compiled,
        settings: Sequence[int],
        written: Sequence[Array],
        read_by_row: Sequence[Array],
        read_whole: Sequence[Array],
        work: int = _ENTRY_WORK,
        may_be_foreign: bool = False,
    ) -> None:
        """Record a call over the rows of `written[0]`. `work` is for each of its entries."""
        operands, accesses = [], []
        for index, array in enumerate([*written, *read_by_row, *read_whole]):
            buffer = id(array.base)
            if buffer not in self._own and not may_be_foreign:
                raise Unrecordable("an array is computed outside of the recorded operations")
            address, per_step = array.ctypes.data, self._per_step.get(buffer, 0)
            operands.append(Operand(array, address, per_step, *strides_of(array)))
            is_by_row = index < len(written) + len(read_by_row)
            accesses.append(access_of(array, buffer, address, index < len(written), is_by_row))
        members, rows, _ = (1, 1, *written[0].shape)[-3:]
        call = Call(kernel, members, rows, settings, operands, accesses, work * written[0].size)
        self._calls.append(call)


def _joined_rows(arrays: Sequence[Array], lanes: int) -> tuple[int, list[kernels.Layout]]:
    """How many rows an elementwise kernel takes as one, and how it then reads each array."""
    columns, strides = arrays[0].shape[-1], [strides_of(a)[1:] for a in arrays]
    layouts: list[kernels.Layout] = []
    for array, (per_row, per_column) in zip(arrays, strides, strict=True):
        if not per_row and not per_column:
            layouts.append("number")
        elif (per_row, per_column) == (columns * array.itemsize, array.itemsize * (columns > 1)):
            layouts.append("vectors")
        elif not per_column and columns > 1:
            layouts.append("column")
    if len(layouts) == len(arrays):
        if "column" not in layouts:
            return 2**62, layouts
        # One at a time, short rows waste lanes, and a load waits for the store that it overlaps.
        is_short = columns % lanes and columns < 4 * lanes
        if is_short and len(arrays) * kernels.SPREAD_BYTES <= product.SCRATCH_BYTES:
            return (kernels.SPREAD_BYTES // 8 - lanes) // columns, layouts
    return 1, ["vectors" if per_column else "number" for _, per_column in strides]
