"""The matrix product `C = A @ B`, where the rows of `C` are contiguous.

A tile of `C` stays in registers while numbers of `A` are multiplied into vectors of `B`. Each entry
is summed in the order of `k`, however the work is cut, so threads never change a result.
"""

from typing import NamedTuple

from .calls import Kernel, Matrix
from .compiler import Processor
from .ir import Type, Value, Variable

# A block of B is copied to scratch memory that stays in the L2 cache, in the order it is read.
_BLOCK_BYTES = 2**18
_BLOCK_DEPTH = 256
_MOST_TILE_ROWS = 8
SCRATCH_BYTES = _BLOCK_BYTES + _BLOCK_DEPTH * _MOST_TILE_ROWS * 8
_L1_BYTES = 2**14


class Tile(NamedTuple):
    rows: int
    vectors: int


def tile_for(processor: Processor, lanes: int, rows: int, columns: int) -> Tile:
    """The tile that fills the registers and wastes the fewest lanes."""
    vectors = -(-columns // lanes)
    if rows == 1:
        return Tile(1, 4)
    if vectors == 1:
        return Tile(8, 1)
    tiles = [Tile(6, 4), Tile(8, 3), Tile(8, 2)] if processor.registers == 32 else [Tile(6, 2)]
    return min(tiles, key=lambda tile: -vectors % tile.vectors)


def settings(real: Type, tile: Tile, columns: int, depth: int) -> list[int]:
    """The sizes of the product and of its blocks."""
    blocks = -(-depth // _BLOCK_DEPTH)
    block_depth = -(-depth // (blocks * real.lanes)) * real.lanes
    tile_bytes = tile.vectors * real.lanes * real.size
    block_columns = _BLOCK_BYTES // (block_depth * tile_bytes) * tile.vectors * real.lanes
    return [columns, depth, block_depth, block_columns]


def product(real: Type, tile: Tile) -> Kernel:
    """Its last setting says whether it adds to what `C` holds."""
    code = Kernel(real)
    columns, depth, block_depth, block_columns, adds = code.settings(5)
    c, a, b = code.operands(3)
    width = tile.vectors * real.lanes
    # A copy must pay for itself, unless B is transposed.
    is_reused = (code.stop - code.first > tile.rows) & (depth * columns * real.size > _L1_BYTES)
    copies = is_reused | (b.per_column > real.size)
    with code.loop(0, depth, block_depth) as k0, code.loop(0, columns, block_columns) as j0:
        ks, js = code.least(depth - k0, block_depth), code.least(columns - j0, block_columns)
        block = b._replace(address=code.at(b.row(k0), j0 * b.per_column))
        with code.when(copies):
            _copy_block(code, width, block, ks, js, block_depth)
        panels = Matrix(
            code.select(copies, code.scratch, block.address),
            code.select(copies, code.constant(width * real.size), b.per_row),
            code.select(copies, block_depth * real.size, real.size),
        )
        with code.loop(code.first, code.stop, tile.rows) as i:
            # A short tile repeats its last row.
            rows = [code.least(i + r, code.stop - 1) for r in range(tile.rows)]
            strip = a._replace(address=code.at(a.row(i), k0 * a.per_column))
            strip = _compact_strip(code, strip, ks, js > 4 * width)
            a_rows = [strip.row(row - i) for row in rows]
            with code.loop(0, js, width) as j:
                c_rows = [code.at(c.row(row), (j0 + j) * real.size) for row in rows]
                panel = panels._replace(address=code.at(panels.address, j * panels.per_column))
                _multiply_tile(
                    code, tile, c_rows, a_rows, strip.per_column, panel, ks, k0 + adds > 0, js - j
                )
    return code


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


def _copy_block(
    code: Kernel, width: int, block: Matrix, depth: Value, columns: Value, panel_depth: Value
) -> None:
    """To scratch memory, as one `(panel_depth, width)` panel after another."""
    real, lanes = code.real, code.real.lanes
    is_plain = block.per_column <= real.size
    with code.when(is_plain), code.loop(0, depth) as k, code.loop(0, columns, width) as j:
        row = code.load(Type(real.element, width), code.at(block.row(k), j * real.size))
        code.store(row, code.at(code.scratch, (j * panel_depth + k * width) * real.size))
    with code.when(~is_plain), code.loop(0, columns, lanes) as j:
        panel = j / width * width
        out = code.at(code.scratch, (panel * panel_depth + j - panel) * real.size)
        last = columns - 1
        starts = [
            code.at(block.address, code.least(j + i, last) * block.per_column) for i in range(lanes)
        ]
        with code.loop(0, depth, lanes) as k:
            square = [code.load(real, code.at(start, k * real.size)) for start in starts]
            for i, row in enumerate(_transposed(code, square)):
                code.store(row, code.at(out, (k + i) * (width * real.size)))


def _transposed(code: Kernel, rows: list[Value]) -> list[Value]:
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
    places = [[code.at(row, v * vector_bytes) for v in range(tile.vectors)] for row in c_rows]
    sums = [[Variable(code.constant(0, real)) for _ in row] for row in places]
    with code.when(goes_on):
        for row_sums, row_places in zip(sums, places, strict=True):
            for total, place in zip(row_sums, row_places, strict=True):
                total.set(code.load(real, place))
    with code.loop(0, depth) as k:
        bs = [code.load(real, code.at(panel.row(k), v * vector_bytes)) for v in range(tile.vectors)]
        offset = k * a_per_column
        for a_row, row_sums in zip(a_rows, sums, strict=True):
            a = code.splat(code.load(Type(real.element), code.at(a_row, offset)), real.lanes)
            for total, b in zip(row_sums, bs, strict=True):
                total.set(code.real_function("fmuladd", a, b, total.get()))
    for v in range(tile.vectors):
        column = [(row[v].get(), at[v]) for row, at in zip(sums, places, strict=True)]
        code.store_first(columns_left - v * real.lanes, column)
