"""The matrix product `C = A @ B`, where the rows of `C` are contiguous.

A tile of `C` stays in registers while numbers of `A` are multiplied into vectors of `B`. Each entry
is summed in the order of `k`, however the work is cut, so threads never change a result.
"""

from typing import NamedTuple

from .calls import Kernel, Matrix
from .compiler import Processor
from .ir import INDEX, POINTER, Code, Type, Value, Variable

# A block of B is packed into scratch memory that stays in the L2 cache, in the order it is read.
# Its depth is given as the bytes of a row of A, which stays in the L1 cache. Both are a little over
# a power of 2, so that the bias row does not take a block more.
_BLOCK_BYTES, _DEPTH_BYTES = 2**18 + 2**13, 2**11 + 2**6
_L1_BYTES = 2**15
# With few rows, the time goes to reading a large B. Memory is twice as quick along its whole rows.
_STREAMED_ROWS, _STREAMED_BYTES, _STREAMED_DEPTH = 32, 2**23, 20
_MOST_TILE_ROWS, _SHORT_TILE_ROWS = 8, 4
SCRATCH_BYTES = _BLOCK_BYTES + _DEPTH_BYTES * _MOST_TILE_ROWS


class Tile(NamedTuple):
    rows: int
    vectors: int


def _tiles(processor: Processor) -> list[Tile]:
    return [Tile(6, 4), Tile(8, 3), Tile(8, 2)] if processor.registers == 32 else [Tile(6, 2)]


def tile_for(processor: Processor, lanes: int, rows: int, columns: int) -> Tile:
    """The largest tile of those that waste the fewest lanes. None reads past the `MARGIN`."""
    vectors = -(-columns // lanes)
    if rows == 1:
        tiles = [Tile(1, 8), Tile(1, 4)]
    else:
        tiles = [Tile(8, 1)] if vectors == 1 else _tiles(processor)
    return min(tiles, key=lambda tile: -vectors % tile.vectors)


def column_ranges(processor: Processor, lanes: int, rows: int, columns: int) -> list[slice]:
    """Where every tile would waste a vector, the last panel is a product of its own."""
    vectors, tiles = -(-columns // lanes), _tiles(processor)
    if rows == 1 or vectors == 1 or any(vectors % tile.vectors == 0 for tile in tiles):
        return [slice(None)]
    cut = (vectors - vectors % tiles[0].vectors) * lanes
    return [slice(cut), slice(cut, None)]


class Blocks(NamedTuple):
    """How B is cut. A thread with more than `unpacked_rows` rows packs each block."""

    depth: int
    columns: int
    unpacked_rows: int


def blocks_for(
    real: Type, tile: Tile, rows: int, columns: int, depth: int, is_transposed: bool
) -> Blocks:
    width, size = tile.vectors * real.lanes, depth * columns * real.size
    most_bytes, most_depth, row_bytes = _BLOCK_BYTES, _DEPTH_BYTES // real.size, width * real.size
    if is_transposed and rows <= tile.rows:  # It is read once, so it need not leave the L1 cache.
        most_bytes, most_depth = _L1_BYTES, min(most_depth, _L1_BYTES // row_bytes)
    count = -(-depth // most_depth)
    block_depth = -(-depth // (count * real.lanes)) * real.lanes
    block_columns = max(1, most_bytes // (block_depth * row_bytes)) * width
    if is_transposed:
        return Blocks(block_depth, block_columns, 0)
    if columns <= width or size <= _L1_BYTES:  # It is in order already, or any order is as quick.
        return Blocks(block_depth, block_columns, 2**62)
    if rows <= _STREAMED_ROWS and size > _STREAMED_BYTES:
        return Blocks(_STREAMED_DEPTH, columns, 2**62)
    # A copy takes as long as several tiles. It pays sooner for narrow panels, and for a large B.
    return Blocks(block_depth, block_columns, row_bytes // (2 if size <= _BLOCK_BYTES else 4))


def product(real: Type, tile: Tile, is_column: bool) -> Kernel:
    """`adds` says whether it adds to what `C` holds. `packer` is the address of a `pack`, or 0.

    One column would fill one lane of each vector. It is computed as a row: `C.T = B.T @ A.T`.
    """
    code, width = Kernel(real), tile.vectors * real.lanes
    columns, depth, adds, block_depth, block_columns, unpacked_rows, packer = code.settings(7)
    (c, a, b), first, stop = code.operands(3), code.first, code.stop
    if is_column:
        c, a, b = c.corner(first, 0).transposed, b.transposed, a.corner(first, 0).transposed
        first, stop, columns = code.constant(0), code.constant(1), stop - first
    packs = (packer != 0) & (stop - first > unpacked_rows)
    row_ranges = _row_ranges(tile, first, stop)
    with code.loop(0, depth, block_depth) as k0, code.loop(0, columns, block_columns) as j0:
        ks, js = code.least(depth - k0, block_depth), code.least(columns - j0, block_columns)
        block = b.corner(k0, j0)
        with code.when(packs):
            code.call(packer, code.scratch, *block, ks, js, block_depth, code.constant(width))
        panels = Matrix(
            code.select(packs, code.scratch, block.address),
            code.select(packs, code.constant(width * real.size), b.per_row),
            code.select(packs, block_depth * real.size, real.size),
        )
        for each, start, end in row_ranges:
            with code.loop(start, end, each.rows) as i:
                last = stop - 1 - i  # A tile that is too tall repeats the last row.
                rows = [code.constant(0), *(code.least(last, r) for r in range(1, each.rows))]
                strip = a.corner(i, k0)
                if each == tile and min(tile) > 1:
                    strip = _compact_strip(code, strip, ks, js > 4 * width)
                a_rows = [strip.row(row) for row in rows]
                with code.loop(0, js, width) as j:
                    c_rows = list(map(c.corner(i, j0 + j).row, rows))
                    panel, goes_on = panels.corner(0, j), k0 + adds > 0
                    _multiply_tile(
                        code, each, c_rows, a_rows, strip.per_column, panel, ks, goes_on, js - j
                    )
    return code


def _row_ranges(tile: Tile, first: Value, stop: Value) -> list[tuple[Tile, Value, Value]]:
    """The rows for each tile. If it does not divide the usual batches, a shorter one ends them."""
    if _MOST_TILE_ROWS % tile.rows == 0:
        return [(tile, first, stop)]
    middle = first + (stop - first + (tile.rows - _SHORT_TILE_ROWS - 1)) / tile.rows * tile.rows
    return [(tile, first, middle), (tile._replace(rows=_SHORT_TILE_ROWS), middle, stop)]


def _compact_strip(code: Kernel, strip: Matrix, depth: Value, is_reused: Value) -> Matrix:
    """A tile's rows of A. Transposed, they lie on a cache line for each `k`, so they are copied."""
    column = Type(code.real.element, _MOST_TILE_ROWS)
    copies = is_reused & (strip.per_row == column.size)
    copy, per_column = code.at(code.scratch, _BLOCK_BYTES), column.lanes * column.size
    with code.when(copies), code.loop(0, depth) as k:
        source = code.at(strip.address, k * strip.per_column)
        code.store(code.load(column, source), code.at(copy, k * per_column))
    return strip._replace(
        address=code.select(copies, copy, strip.address),
        per_column=code.select(copies, per_column, strip.per_column),
    )


def pack(real: Type, is_transposed: bool) -> Code:
    """Copy a block of B, as one `(panel_depth, width)` panel after another.

    It is a function of its own, so that it is compiled once for all tiles, and only if needed.
    """
    code = Code(real, POINTER, POINTER, *[INDEX] * 6)
    out, address, per_row, per_column, depth, columns, panel_depth, width = code.arguments
    lanes, row_bytes = real.lanes, width * real.size
    if not is_transposed:
        with code.loop(0, depth) as k, code.loop(0, columns, width) as j:
            source = code.at(address, k * per_row + j * real.size)
            row = code.at(out, j * panel_depth * real.size + k * row_bytes)
            with code.loop(0, row_bytes, lanes * real.size) as offset:
                code.prefetch(code.at(source, offset + 8 * per_row))
                code.store(code.load(real, code.at(source, offset)), code.at(row, offset))
        return code
    with code.loop(0, columns, lanes) as j:
        panel, last = j / width * width, columns - 1
        top = code.at(out, (panel * panel_depth + j - panel) * real.size)
        starts = [code.at(address, code.least(j + i, last) * per_column) for i in range(lanes)]
        with code.loop(0, depth, lanes) as k:
            offset, place = k * real.size, code.at(top, k * row_bytes)
            square = [code.load(real, code.at(start, offset)) for start in starts]
            for row in _transposed(code, square):
                code.store(row, place)
                place = code.at(place, row_bytes)
    return code


def _transposed(code: Code, rows: list[Value]) -> list[Value]:
    """Each round swaps one bit of the row's number with the same bit of the lane's."""
    lanes = range(len(rows))
    for bit in (2**level for level in range(len(rows).bit_length() - 1)):
        low = [len(rows) + lane - bit if lane & bit else lane for lane in lanes]
        high = [len(rows) + lane if lane & bit else lane + bit for lane in lanes]
        rows = [
            code.shuffle(high if i & bit else low, rows[i & ~bit], rows[i | bit]) for i in lanes
        ]
    return rows


def _multiply_tile(
    code: Kernel,
    tile: Tile,
    c_rows: list[Value],
    a_rows: list[Value],
    a_per_column: Value,
    panel: Matrix,
    depth: Value,
    goes_on: Value,
    columns_left: Value,
) -> None:
    real, vector_bytes = code.real, code.real.lanes * code.real.size
    offsets = range(0, tile.vectors * vector_bytes, vector_bytes)
    sums = [[Variable(code.constant(0, real)) for _ in offsets] for _ in c_rows]
    with code.when(goes_on):
        for row_sums, c_row in zip(sums, c_rows, strict=True):
            for total, offset in zip(row_sums, offsets, strict=True):
                total.set(code.load(real, code.at(c_row, offset)))
    b_row, a_offset = Variable(panel.address), Variable(code.constant(0))
    with code.loop(0, depth):
        bs = [code.load(real, code.at(b_row.get(), offset)) for offset in offsets]
        for a_row, row_sums in zip(a_rows, sums, strict=True):
            a = code.splat(
                code.load(Type(real.element), code.at(a_row, a_offset.get())), real.lanes
            )
            for total, b in zip(row_sums, bs, strict=True):
                total.set(code.real_function("fmuladd", a, b, total.get()))
        b_row.set(code.at(b_row.get(), panel.per_row))
        a_offset.set(a_offset.get() + a_per_column)
    for v, offset in enumerate(offsets):
        column = [(row[v].get(), code.at(at, offset)) for row, at in zip(sums, c_rows, strict=True)]
        code.store_first(columns_left - v * real.lanes, column)
