"""The engine that records a pass's operations for a GPU, in place of doing them."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import cupyx
import numpy as np

from ..device import Array, Device, Namespace, Shape
from ..engine import Kernel, Replay, Unrecordable, are_built_in
from ..phases import Access, access_of
from ..precision import allows_tf32
from ..sparse import SparseRows
from . import cublas
from .elementwise import elementwise_code
from .engine import CuPyEngine
from .fused import THREADS, Operation, fits_a_kernel, operand_of
from .graphs import NO_GRAPH, Product, Recorded, Steps
from .products import Way, power_of_two, sums_rows, tile_of, way_of

_LONGEST_ROW = 2**15  # One block of threads sums a row, which past this takes longer than cuBLAS.


def _copy(xp: Namespace, out: Array, values: Array) -> tuple[Array]:
    return (values,)


def _add_outers(xp: Namespace, total: Array, *factors: Array) -> tuple[Array]:
    for column, row in zip(factors[::2], factors[1::2], strict=True):
        total += column * row
    return (total,)


class GraphEngine(CuPyEngine):
    """For one run. What `record` returns reads and writes its buffers, which are CuPy arrays."""

    records = defers_calls = True

    def __init__(self, device: Device, takes_any_array: bool = False) -> None:
        super().__init__(device)
        self._takes_any_array = takes_any_array  # For operations that are launched at once.
        self._own: WeakValueDictionary[int, Array] = WeakValueDictionary()
        self._per_step: dict[int, int] = {}
        self._recorded: list[Recorded] = []
        self._stack: Shape = ()
        self._deferral: str | None = None  # Why a function is called from Python.
        self._has_warned = False
        self.flag: Array = None  # On the host. Kernels set it where `require_finite` fails.

    @property
    def name(self) -> str:
        gpu = f"cuda:{self.device.handle.id}"
        if self._deferral:
            return f"CUDA graphs on {gpu} with calls from Python, as {self._deferral}"
        return f"a CUDA graph on {gpu}"

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for each in self._own.values())

    def record(self, step: Callable[[Any], None], stack: Shape, rows: int) -> Replay:
        return Steps(self.operations_of(partial(step, None), stack), self.device.precision)

    def operations_of(self, function: Callable[[], object], stack: Shape) -> list[Any]:
        recorded = self._recorded = []
        self._stack = stack
        try:
            function()
        finally:
            self._recorded = []
        return recorded

    def fall_back(self, replay: Replay, reason: str) -> Replay:
        def warning(first: int, count: int) -> None:
            replay(first, count)  # If the step itself is at fault, it raises here.
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(NO_GRAPH.format(reason), RuntimeWarning, stacklevel=2)

        return warning

    # Memory, which is made at once.

    def buffer(self, shape: Shape, narrow: bool = False, dtype: str | None = None) -> Array:
        return self._keep(self.aligned_buffer(shape, dtype))

    def padded_buffer(self, shape: Shape) -> tuple[Array, Array]:
        # Each row ends on a whole vector, so all of it but a head of a few columns suits cuBLAS.
        whole, width = self.buffer((*shape[:-1], self.aligned(1 + shape[-1]))), 1 + shape[-1]
        whole.fill(1)
        return whole[..., -width:], whole[..., 1 - width :]

    def constant(self, values: Array) -> Array:
        return self._keep(super().constant(values))

    def _keep(self, array: Array) -> Array:
        self._own[array.data.mem.ptr] = array if array.base is None else array.base
        return array

    def entry(self, table: Array, counter: Any) -> Array:
        if len(table) > 1:
            self._per_step[table.data.mem.ptr] = table.strides[0]
        return table[0, ...]

    def _fixed(self, a: Array) -> Array:
        """`a`, or a copy if it is a table's entry. Only our own kernels can read the counter."""
        if a is None or a.data.mem.ptr not in self._per_step:
            return a
        is_padded = a.ndim > 1 and cublas.head_of(a)
        shape = (*a.shape[:-1], a.shape[-1] - 1) if is_padded else a.shape
        out = self.padded_buffer(shape)[0] if is_padded else self.buffer(shape, dtype=a.dtype)
        return self.assign(out, a)

    # Operations, which are recorded.

    def matmul(self, a: Array, b: Array, out: Array = None) -> Array:
        return self._product(a, b, out, adds=False)

    def add_product(self, total: Array, a: Array, b: Array) -> Array:
        return self._product(a, b, total, adds=True)

    def _product(self, a: Array, b: Array, out: Array, adds: bool) -> Array:
        if (way := way_of(a, out)) is Way.CUBLAS:
            return self._without_head(self._fixed(a), self._fixed(b), out, adds)
        depth, width = b.shape[-2:]
        # A batch's rows are rounded further, so that other batches find the kernel compiled.
        most = power_of_two(max(depth, 16)) if sums_rows(a) else -(-depth // 4) * 4
        call = f"product<ROWS, WIDTH, {most}, {int(adds)}>"
        if way is Way.FUSED:
            code = f"{call}(rows, WIDTH, n0, shared, m0, m1, m2);"
            return self._add(code, [out], [a], [b], [depth])
        operands = "m0.from(0, left), m1, m2.from(0, left)"
        code = f"{call}(rows, least(WIDTH, {width} - left), n0, shared, {operands});"
        return self._add(code, [out], [a], [b], [depth], tile=tile_of(out))

    def _without_head(self, a: Array, b: Array, out: Array, adds: bool) -> Array:
        """Tensor cores want whole vectors, so the odd first columns of `[1, x]` go separately."""
        if head := cublas.head_of(a):
            self._by_cublas(a[..., head:], b[..., head:, :], out, adds)
            pairs = ((a[..., k : k + 1], b[..., k : k + 1, :]) for k in range(head))
            self._elementwise(_add_outers, (), out, *(each for pair in pairs for each in pair))
            return out
        head = cublas.head_of(a.mT)
        first, rest = (..., slice(head), slice(None)), (..., slice(head, None), slice(None))
        # For a head of so few rows, cuBLAS is slow unless the result is wide.
        if head and (out.shape[-1] >= 256 or way_of(a[first], out[first]) is Way.TILED):
            self._by_cublas(a[rest], b, out[rest], adds)
            self._product(a[first], b, out[first], adds)
        else:
            self._by_cublas(a, b, out, adds)
        return out

    def _by_cublas(self, a: Array, b: Array, out: Array, adds: bool) -> None:
        # A layer's weights lie where those before them end. For tensor cores, a copy pays.
        is_broad = min(a.shape[-2], *b.shape[-2:]) >= 16
        is_tf32 = out.itemsize == 4 and allows_tf32()
        suits = cublas.is_aligned if is_broad and is_tf32 else cublas.can_read
        if not suits(out):
            aligned = self.buffer(out.shape)
            self._by_cublas(a, b, self.assign(aligned, out) if adds else aligned, adds)
            self.assign(out, aligned)
            return
        a = a if cublas.can_read(a) else self._copied(a)
        b = b if suits(b) else self._copied(b)
        accesses = [self._access(each, each is out, is_by_row=False) for each in (out, a, b)]
        self._recorded.append(Product(cublas.Call(a, b, out, adds), (a, b, out), accesses))

    def _copied(self, a: Array) -> Array:
        if a.strides[-2] < a.strides[-1]:  # A transposed matrix stays so.
            return self._copied(a.mT).mT
        return self.assign(self.buffer(a.shape), a)

    def sparse_matmul(self, a: SparseRows, b: Array, out: Array = None) -> Array:
        numbers, *stored = (v[..., None] for v in (a.numbers, a.starts, a.columns, a.values))
        if not a.is_transposed:
            code = "sparse_product<ROWS, WIDTH>(rows, m0, m1, m2, m3, m4, m5);"
            return self._add(code, [out], [numbers], [b, *stored], may_be_foreign=True)
        arguments = "rows, n0, shared, first, m0, m1, m2, m3, m4, m5"
        code, depth = f"sparse_transposed_product<ROWS, WIDTH>({arguments});", b.shape[-2]
        read, tile = [numbers, b, *stored], (16, out.shape[-1])
        return self._add(code, [out], [], read, [depth], may_be_foreign=True, tile=tile)

    def gather(self, matrix: Array, rows: Array, out: Array) -> Array:
        code = "gather<ROWS, WIDTH>(rows, m0, m1, m2);"
        return self._add(code, [out], [rows[..., None]], [matrix], may_be_foreign=True)

    def sum_ranges(self, column: Array, ends: Array, out: Array) -> Array:
        code = "sum_ranges<ROWS, WIDTH>(rows, m0, m1, m2, m3);"
        return self._add(code, [out], [ends[:-1, None], ends[1:, None]], [column])

    def outer(self, left: Array, right: Array, out: Array = None) -> Array:
        code = f"outer<ROWS, WIDTH, {right.shape[-1]}>(rows, m0, m1, m2);"
        return self._add(code, [out], [left, right])

    def require_finite(self, a: Array) -> None:
        self.flag = cupyx.zeros_pinned(1, np.int32) if self.flag is None else self.flag
        code = "flag_unless_finite<ROWS, WIDTH>(rows, m0, n0);"
        self._add(code, [], [a], [], [self.flag.ctypes.data])

    def row_max(self, a: Array) -> Array:
        return self._reduce(True, a)

    def row_sum(self, a: Array) -> Array:
        return self._reduce(False, a)

    def row_dot(self, a: Array, b: Array) -> Array:
        if a.ndim > 2 or a.shape[-1] <= _LONGEST_ROW:
            return self._reduce(False, a, b)
        out = self.buffer((*a.shape[:-1], 1))
        self._by_cublas(a[..., None, :], b[..., None], out[..., None], adds=False)
        return out

    def matrix_sum(self, a: Array) -> Array:
        return self.row_sum((self.row_sum(a) if a.shape[-1] > 1 else a).mT)

    def _reduce(self, is_max: bool, *factors: Array) -> Array:
        *rows, columns = np.broadcast_shapes(*(each.shape for each in factors))
        lanes = THREADS if columns > 512 else min(32, power_of_two(columns)) if columns > 4 else 1
        operands = ", ".join(f"m{i}" for i in range(1 + len(factors)))
        code = f"reduce<ROWS, WIDTH, {lanes}, {str(is_max).lower()}>(rows, n0, {operands});"
        width = 4 * lanes  # It only sets a block's rows. The columns may be a batch's rows.
        return self._add(code, [self.buffer((*rows, 1))], factors, [], [columns], width=width)

    def assign(self, out: Array, values: Array) -> Array:
        if values is not out:
            self._elementwise(_copy, (), out, values)
        return out

    def fuse(self, function: Kernel, *constants: Hashable) -> Kernel:
        if not are_built_in(constants):  # It is traced, or else deferred.
            return super().fuse(function, *constants)
        return partial(self._elementwise, function, constants)

    def defer(self, kernel: Kernel, arguments: Sequence[Array], reason: str) -> None:
        self._recorded.append(partial(kernel, *map(self._fixed, arguments)))
        self._deferral = reason

    def _elementwise(
        self, function: Kernel, constants: tuple[Hashable, ...], *arguments: Array
    ) -> tuple[Array, ...]:
        dtypes = tuple(None if type(a) is float else a.dtype for a in arguments)
        code, written, own = elementwise_code(function, constants, dtypes, self.device.precision)
        arrays = [a for a in arguments if type(a) is not float]
        if arrays[0].ndim == len(self._stack) + 1:  # As a column, a vector has rows to share out.
            arrays = [a[..., None] for a in arrays]
        numbers = np.array([*(a for a in arguments if type(a) is float), *own], self.device.dtype)
        bits = numbers.view(f"i{numbers.itemsize}").tolist()
        self._add(code, arrays[:written], arrays[written:], [], bits)
        return arguments[:written]

    def _add(
        self,
        code: str,
        written: Sequence[Array],
        read_by_row: Sequence[Array],
        read_whole: Sequence[Array] = (),
        numbers: Sequence[int] = (),
        may_be_foreign: bool = False,
        width: int | None = None,
        tile: tuple[int, int] | None = None,
    ) -> Array:
        """Record an operation over the rows of its first operand, and return that."""
        by_row, operands, accesses = [*written, *read_by_row], [], []
        if not fits_a_kernel(len(by_row) + len(read_whole), len(numbers)):
            raise Unrecordable("it reads more arrays than a kernel takes")
        for i, array in enumerate([*by_row, *read_whole]):
            access = self._access(array, i < len(written), i < len(by_row), may_be_foreign)
            operands.append(
                operand_of(array, self._per_step.get(access.buffer, 0), i < len(by_row))
            )
            accesses.append(access)
        members, rows, columns = (1, 1, 1, *by_row[0].shape)[-3:]
        if math.prod(by_row[0].shape):
            sizes = members, rows, width or columns
            self._recorded.append(Operation(code, *sizes, operands, numbers, accesses, tile))
        return by_row[0]

    def _access(
        self, array: Array, writes: bool, is_by_row: bool, may_be_foreign: bool = False
    ) -> Access:
        buffer = array.data.mem.ptr
        if array.ndim > 3 or not (buffer in self._own or may_be_foreign or self._takes_any_array):
            raise Unrecordable("an array is computed outside of the recorded operations")
        return access_of(array, buffer, array.data.ptr, writes, is_by_row)
