"""Many operations as one kernel, in which a block of threads takes a few rows through them all.

Its source has the widths and the strides of rows, but not the addresses or the numbers of rows and
members. So other batches of a network mostly find it compiled.
"""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..device import Array
from ..phases import Access, overlap, strides_of
from .cublas import VECTOR_BYTES, is_aligned
from .elementwise import C_TYPES
from .products import fused_rows, power_of_two

THREADS = 256  # As in `operations.cuh`.
_MOST_WORDS = 480  # A kernel's arguments may take 4 kB.
_ENTRIES = 1024  # Of a block that has no product.
# A product takes 0.1 s to compile, so where a kernel has more than these, equal ones share code.
_MOST_INLINED = 8


class Place(NamedTuple):
    """Where an operand is, in bytes."""

    address: int
    per_member: int
    per_step: int


class Operand(NamedTuple):
    place: Place
    matrix: str  # Its C++ type.
    is_by_row: bool  # Or else each row of the operation may read all of it.
    array: Array


def operand_of(array: Array, per_step: int, is_by_row: bool) -> Operand:
    per_member, per_row, per_column = (stride // array.itemsize for stride in strides_of(array))
    has_vectors = not (is_by_row or per_step) and per_row and per_column and is_aligned(array)
    load = VECTOR_BYTES // array.itemsize if has_vectors else 1
    matrix = f"Matrix<{C_TYPES[array.dtype]}, {per_row}, {per_column}, {load}>"
    place = Place(array.data.ptr, per_member * array.itemsize, per_step)
    return Operand(place, matrix, is_by_row, array)


class Operation(NamedTuple):
    """`code` sees the operands as `m0`, `m1`, ..., and the integers as `n0`, `n1`, ..."""

    code: str
    members: int
    rows: int  # Any range of them can be computed alone.
    width: int
    operands: Sequence[Operand]
    numbers: Sequence[int]
    accesses: Sequence[Access]
    tile: tuple[int, int] | None = None  # A block's rows and columns, if it runs alone.

    @property
    def is_by_rows(self) -> bool:
        return self.tile is None


def in_chains(operations: Sequence[Operation]) -> list[list[Operation]]:
    """A phase's operations, in lists that do not depend on each other."""
    chains: list[list[int]] = []
    for i, operation in enumerate(operations):
        met = [c for c in chains if any(overlap(operation, operations[k]) for k in reversed(c))]
        chains = [c for c in chains if c not in met]
        chains.append(sorted([i, *(k for c in met for k in c)]))
    return [[operations[i] for i in chain] for chain in chains]


def fits_a_kernel(places: int, numbers: int, operations: int = 1) -> bool:
    return 3 * places + numbers + 3 * operations <= _MOST_WORDS


def in_kernels(operations: Sequence[Operation]) -> Iterator[Sequence[Operation]]:
    """The same, cut where a kernel would have too many arguments."""
    start, places, numbers = 0, set[Place](), 0
    for i, operation in enumerate(operations):
        own = {each.place for each in operation.operands}
        places, numbers = places | own, numbers + len(operation.numbers)
        if not fits_a_kernel(len(places), numbers, i + 1 - start):
            yield operations[start:i]
            start, places, numbers = i, own, len(operation.numbers)
    if operations:
        yield operations[start:]


def _block_rows(chain: Sequence[Operation]) -> int:
    width = max(each.width for each in chain)
    if any(each.code.startswith("product") for each in chain):
        return fused_rows(chain[0].members, chain[0].rows, width)
    return max(1, _ENTRIES // power_of_two(width))


@cache
def _operations() -> str:
    return files(__package__).joinpath("operations.cuh").read_text("utf-8")


def _source(precision: str, text: str) -> str:
    inlining = "__noinline__" if text.count("\nproduct<") > _MOST_INLINED else ""
    real = C_TYPES[np.dtype(precision)]
    return f"typedef {real} T;\n#define INLINING {inlining}\n{_operations()}{text}"


@lru_cache(maxsize=256)
def _compiled(gpu: int, precision: str, text: str) -> Any:
    """CuPy also keeps it on disk."""
    return cupy.RawKernel(_source(precision, text), "nn_xp_fused", ("--std=c++17",)).kernel


class FusedKernel:
    """Chains of operations side by side. `words` has three for each of `places`, and sizes."""

    def __init__(self, chains: Sequence[Sequence[Operation]], precision: str) -> None:
        used = (each.place for chain in chains for step in chain for each in step.operands)
        self.places = {place: i for i, place in enumerate(dict.fromkeys(used))}
        self._sizes: list[int] = []
        self._blocks = 0
        self.row_words: list[int] = []  # Where each chain's rows are. They may be lowered.
        body = "\n".join(line for chain in chains for line in self._chain(chain))
        shared = "__shared__ __align__(16) T shared[SHARED];" if "shared" in body else ""
        text = f"""
struct Arguments {{ Place places[{len(self.places)}]; Index sizes[{len(self._sizes)}]; }};
extern "C" __global__ void __launch_bounds__(THREADS, 2)
nn_xp_fused(const Index* counter, Index ahead, const Arguments given) {{
{shared}
{"const Index step = *counter + ahead;" if any(each.per_step for each in self.places) else ""}
unsigned block = blockIdx.x;
{body}
}}
"""
        words = [word for place in self.places for word in place] + self._sizes
        self.words = np.array(words, np.int64)
        self._argument = self.words.view(f"V{self.words.nbytes}")  # CuPy passes one item by value.
        self._kernel = _compiled(cupy.cuda.runtime.getDevice(), precision, text)

    def __call__(self, counter: Array = None, ahead: int = 0, stream: Any = None) -> None:
        """Launch it, for the step that is this far `ahead` of the counter."""
        self._kernel((self._blocks,), (THREADS,), (counter, ahead, self._argument), stream=stream)

    def _size(self, value: int) -> str:
        self._sizes.append(value)
        return f"given.sizes[{len(self._sizes) - 1}]"

    def _chain(self, chain: Sequence[Operation]) -> Iterator[str]:
        _, members, rows, width, *_, tile = chain[0]
        tall, wide = tile or (_block_rows(chain), width)
        down, across = -(-rows // tall), -(-width // wide)
        self._blocks += members * down * across
        blocks, bands = self._size(members * down * across), f"unsigned({self._size(down)})"
        yield f"if (block < {blocks}) {{"
        yield f"constexpr int ROWS = {tall};"
        yield f"const int left = block % {across} * {wide}, band = block / {across};"
        yield f"const Index member = band / {bands}, first = band % {bands} * ROWS;"
        self.row_words.append(3 * len(self.places) + len(self._sizes))
        yield f"const int rows = minimum(Index(ROWS), {self._size(rows)} - first);"
        for operation in chain:
            yield "{" if operation is chain[0] else "__syncthreads();\n{"
            yield f"constexpr int WIDTH = {wide if tile else operation.width};"
            for i, number in enumerate(operation.numbers):
                yield f"const Index n{i} = {self._size(number)};"
            for i, operand in enumerate(operation.operands):
                yield f"const auto m{i} = {self._matrix(operand)};"
            yield f"{operation.code}\n}}"
        yield f"return;\n}}\nblock -= {blocks};"

    def _matrix(self, operand: Operand) -> str:
        place, name = operand.place, f"given.places[{self.places[operand.place]}]"
        address = f"{name}.address" + f" + member * {name}.per_member" * bool(place.per_member)
        address += f" + step * {name}.per_step" * bool(place.per_step)
        return f"{operand.matrix}::at({address})" + ".from(first)" * operand.is_by_row
