"""Which way a recorded product takes. The limits were measured on an H100.

A call of cuBLAS takes 4 us at the least, and ends a fused kernel, so small products are our own.
"""

from enum import Enum, auto
from functools import cache

import cupy

from ..device import Array

# Weights that one block of threads reads in about a microsecond.
_MOST_FUSED_WEIGHTS = 12_000
# Past these multiplications in all, or these entries for one block to read, cuBLAS is faster.
_MOST_TILED_WORK, _MOST_TILE_READS = 2**27, 50_000
# A tile of about this size keeps all of a block's threads at work.
_MOST_ROWS, _MOST_COLUMNS = 32, 128
_MOST_FUSED_ENTRIES = 2**14  # With more, too few blocks would be waiting for memory at once.


class Way(Enum):
    FUSED = auto()  # A block multiplies its own rows, and goes on to the next operation.
    TILED = auto()  # A block computes one tile of the result.
    CUBLAS = auto()


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@cache
def _multiprocessors(gpu: int) -> int:
    return int(cupy.cuda.Device(gpu).attributes["MultiProcessorCount"])


def sums_rows(a: Array) -> bool:
    """Whether this left factor is a transposed batch, as in a gradient by the weights."""
    return bool(a.strides[-1] > a.itemsize and a.shape[-1] > 1)


def way_of(a: Array, out: Array) -> Way:
    depth = a.shape[-1]
    if not sums_rows(a) and depth * out.shape[-1] <= _MOST_FUSED_WEIGHTS:
        return Way.FUSED
    is_small = (
        out.size * depth <= _MOST_TILED_WORK and sum(tile_of(out)) * depth <= _MOST_TILE_READS
    )
    return Way.TILED if is_small else Way.CUBLAS


def tile_of(out: Array) -> tuple[int, int]:
    """The smallest that gives a multiprocessor at most one block. Square ones read the least."""
    members, rows, width = (1, *out.shape)[-3:]
    tall, wide, blocks = min(rows, 2), 8, _multiprocessors(cupy.cuda.runtime.getDevice())
    while members * -(-rows // tall) * -(-width // wide) > blocks:
        if tall < min(rows, _MOST_ROWS) and (tall <= wide or wide >= width):
            tall *= 2
        elif wide < min(width, _MOST_COLUMNS):
            wide *= 2
        else:
            break
    if tall == _MOST_ROWS < rows < 5 * tall:  # Among few tiles, one for the bias row would count.
        tall = -(-rows // (4 * round(rows / tall))) * 4
    return tall, min(wide, width)


def fused_rows(members: int, rows: int, width: int) -> int:
    """A block's. Each reads all of the weights, so it takes more rows only once the GPU is full."""
    shared_out = -(-members * rows // _multiprocessors(cupy.cuda.runtime.getDevice()))
    most = min(_MOST_ROWS, max(4, _MOST_FUSED_ENTRIES // power_of_two(width)))
    return min(power_of_two(min(rows, shared_out)), most)
