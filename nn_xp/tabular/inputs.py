"""Apply an encoding to a table, and carry derivatives back through it."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..activations import positive
from ..backend import Array, Device, Kernel, Namespace, SparseRows, eager_engine, is_array, to_numpy
from ..data import LazyRows
from .encoding import SOFT_LIMIT, Encoding, sparse_terms
from .numbers import BLOCK_CELLS, FAR, dense
from .parsing.schema import Table


class Block(NamedTuple):
    """Some rows, on their way to the network."""

    rows: Array | slice
    z: Array  # The scaled numbers, with 0 for a gap.
    gaps: Array
    held: Array  # The same within the training range, for the robust encoding.
    others: list[Array]  # The gaps' flags, each `Terms`' flags, and the effects.
    wide: Array = None  # The sparse block, if the table itself is dense.


def _scaled(
    xp: Namespace, is_clipped: bool, z: Array, gaps: Array, centre: Array, scale: Array
) -> tuple[Array, Array]:
    z -= centre
    z /= scale
    gaps = xp.isnan(z)
    z = xp.where(gaps, 0.0, z)
    return xp.clip(z, -FAR, FAR) if is_clipped else z, gaps


def _squeeze(xp: Namespace, is_robust: bool, z: Array) -> Array:
    """What the soft clip divides by."""
    return xp.sqrt(1 + z * z / SOFT_LIMIT**2) if is_robust else 1.0


def _soft_clip(xp: Namespace, is_robust: bool, out: Array, z: Array) -> tuple[Array]:
    return (z / _squeeze(xp, is_robust, z),)


def _ramps(z: Array, start: Array, steepness: Array) -> Array:
    z -= start
    z *= steepness
    return z


def _pieces(xp: Namespace, z: Array, start: Array, steepness: Array, zero: Array) -> tuple[Array]:
    pieces = xp.clip(_ramps(z, start, steepness), 0.0, 1.0)
    pieces -= zero
    return (pieces,)


class Inputs(LazyRows):
    """A table as a network's inputs, computed a block of rows at a time.

    In training each member has `own` effects, of shape `(members, rows, effects)`. Row `i` of the
    table is then row `member * table.length + i` here.
    """

    def __init__(self, encoding: Encoding, table: Table, precision: str, own: Array = None) -> None:
        self.encoding, self.table, self.precision = encoding, table, precision
        self.device = self.home = home = table.home.at(precision)
        self.block_cells = BLOCK_CELLS if home.on_host else home.block_size
        self.copies = 1 if own is None else len(own)
        self.shape = (self.copies * table.length, len(encoding.roles))
        self._numbers, self.terms = table.numbers, list(table.terms)
        self._sparse: Any = None
        if len(encoding.sparse_column) and not is_array(table.numbers):
            self._numbers = table.numbers[:, encoding.dense_column]
            self._sparse = encoding.sparse_block(table.numbers)
            self.terms += [sparse_terms(self._sparse)] if encoding.effects else []
        self._own = None if own is None else own.reshape(self.shape[0], -1)

        scaling, self._is_robust = encoding.scaling, encoding.kind == "robust"
        self._centre, self._scale = home.move(scaling.centre), home.move(scaling.scale)
        self.low, self.high = home.floats(scaling.low), home.floats(scaling.high)
        self._piece_column = home.move(scaling.piece_column)
        self._gap_column = home.move(scaling.gap_column)
        self._start = home.floats(scaling.piece_start)
        self._steepness = home.floats(1 / scaling.piece_width)
        # Every piece is 0 at the centre, which is also what a gap becomes.
        self._at_centre = home.floats(np.clip(-scaling.piece_start / scaling.piece_width, 0, 1))

    @property
    def is_sparse(self) -> bool:
        return self._sparse is not None

    def blocks(self, width: int = 0) -> Iterator[slice]:
        """Slices of the rows, for work that takes `width` more entries for each."""
        width += self.shape[1] - len(self.encoding.sparse_column) * self.is_sparse
        step = max(1, self.block_cells // max(width, 1))
        return (slice(i, min(i + step, self.shape[0])) for i in range(0, self.shape[0], step))

    def block(self, rows: Array | slice) -> Block:
        home, double, encoding, given = self.home, self.home.at("float64"), self.encoding, rows
        if self.copies > 1:
            rows = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else to_numpy(rows)
            rows = home.move(rows % self.table.length)
        # They are centred before any cast to float32.
        xp, z, wide = home.xp, double.floats(dense(self._numbers[rows, :]), copy=True), None
        if len(encoding.sparse_column) and not self.is_sparse:
            wide = xp.take(z, home.move(encoding.sparse_column), axis=1)
            wide = home.floats(encoding.sparse_entries(double, wide, encoding.sparse_scale))
            z = xp.take(z, home.move(encoding.dense_column), axis=1)
        scaled = self._fused(_scaled, encoding.kind is not None)
        z, gaps = scaled(z, home.empty(z.shape, "bool"), self._centre, self._scale)
        z = home.floats(z)
        others = [home.floats(xp.take(gaps, self._gap_column, axis=1))]
        if self.terms:  # Flags travel as bytes.
            parts = self._of_terms(_on_host(rows), _on_host(given))
            others += [home.floats(home.move(part)) for part in parts]
        if wide is not None and encoding.effects:
            others.append(home.matmul(wide, home.floats(encoding.effects[-1])))
        return Block(rows, z, gaps, self._within_range(z), others, wide)

    def _of_terms(self, rows: Array | slice, own_rows: Array | slice) -> list[Array]:
        taken, encoding = [each.take(rows) for each in self.terms], self.encoding
        flags = [each.one_hot(count) for each, count in zip(taken, encoding.flags, strict=False)]
        if self._own is not None:
            return [*flags, self._own[own_rows]]
        effects = zip(taken, encoding.effects, strict=False)
        return [*flags, *(each.times(table) for each, table in effects if table.shape[1])]

    def _fused(self, function: Kernel, *constants: bool) -> Kernel:
        """As `Workspace.fuse`. A GPU would compile a kernel for each operation in `function`."""
        if self.home.on_host:
            return partial(function, self.home.xp, *constants)
        return eager_engine(self.home).fuse(function, *constants)

    def _within_range(self, z: Array) -> Array:
        if not self._is_robust:
            return z
        return self.home.xp.minimum(self.home.xp.maximum(z, self.low), self.high)

    def _clipped(self, held: Array) -> Array:
        return self._fused(_soft_clip, self._is_robust)(self.home.empty(held.shape), held)[0]

    def plain(self, block: Block) -> Array:
        """The inputs without the pieces and the sparse block."""
        return self.home.xp.concat([self._clipped(block.held), *block.others], axis=1)

    def _dense(self, block: Block) -> Array:
        xp, wide = self.home.xp, [] if block.wide is None else [block.wide]
        taken = xp.take(block.held, self._piece_column, axis=1)
        (pieces,) = self._fused(_pieces)(taken, self._start, self._steepness, self._at_centre)
        return xp.concat([self._clipped(block.held), pieces, *block.others, *wide], axis=1)

    def _csr(self, block: Block) -> Any:
        from scipy import sparse

        parts = sparse.csr_array(to_numpy(self._dense(block))), self._sparse[_on_host(block.rows)]
        return sparse.hstack(parts, format="csr")

    def matrix(self, block: Block) -> Array:
        """All the inputs, as a dense matrix."""
        return (
            self.home.floats(self._csr(block).toarray()) if self.is_sparse else self._dense(block)
        )

    def read(self, rows: Array | slice) -> Array:
        return self.matrix(self.block(rows))

    def with_ones(self, block: Block, may_be_sparse: bool = True) -> Any:
        """`[1, x]`, for the forward pass."""
        if self.is_sparse and may_be_sparse:
            return SparseRows.of(self._csr(block), self.home)
        return self.home.with_ones(self.matrix(block))

    def whole(self, device: Device) -> Any:
        """All the rows at once, on `device`: a dense matrix, or `SparseRows`."""
        device = device.at(self.precision)
        if self.is_sparse:
            from scipy import sparse

            with self.home.active():
                parts = [self._csr(self.block(rows)) for rows in self.blocks()]
            return SparseRows.of(sparse.vstack(parts, format="csr"), device)
        with device.active():
            result = device.empty(self.shape)
            for rows in self.blocks():
                with self.home.active():
                    block = self.read(rows)
                result[rows] = device.move(block)
        return result

    def with_number(self, block: Block, index: int, values: Array) -> Block:
        """The same rows with other values of one scaled number."""
        z = block.z.copy()
        z[:, index] = values
        return block._replace(z=z, held=self._within_range(z))

    def with_gap(self, block: Block, index: int) -> Block:
        """The same rows with a gap in one number."""
        flags = self.home.floats(self._gap_column == index)
        others = [self.home.xp.maximum(block.others[0], flags), *block.others[1:]]
        return self.with_number(block, index, 0.0)._replace(others=others)

    def with_flag(self, block: Block, index: int, term: int) -> Block:
        """The same rows with only this flag of one `Terms`, or with none for -1."""
        others = list(block.others)
        flags = self.home.floats(np.arange(self.encoding.flags[index]) == term)
        others[1 + index] = 0 * others[1 + index] + flags
        return block._replace(others=others)

    def window(self, block: Block) -> tuple[Array, Array]:
        """The ends between which slopes are taken. They lie on one side of the range's edge."""
        xp, z = self.home.xp, block.z
        # Far out, rows are few.
        reach = self.encoding.window * _squeeze(xp, self._is_robust, z) ** 2
        lower, upper = self._within_range(z - reach), self._within_range(z + reach)
        is_inside = (z == block.held) & (upper > lower)
        beyond = xp.where(z < block.held, z - reach, z)
        return xp.where(is_inside, lower, beyond), xp.where(is_inside, upper, beyond + reach)

    def by_numbers(self, block: Block, by_inputs: Array, by_z: Array) -> Array:
        """Derivatives by the inputs, `(rows, outputs, inputs)`, as ones by the table's numbers.

        `by_z` is what the scaled numbers give apart from the inputs.
        """
        home, xp, encoding, z = self.home, self.home.xp, self.encoding, block.z
        count, taken = z.shape[1], xp.take(z, self._piece_column, axis=1)
        ramps = _ramps(taken, self._start, self._steepness)
        within = (1 - positive(xp, -ramps)) * positive(xp, 1 - ramps) * self._steepness
        by_pieces = by_inputs[..., count : count + ramps.shape[1]] * within[:, None, :]
        own = home.floats(z == block.held) / _squeeze(xp, self._is_robust, z) ** 3
        by_z = by_z + by_inputs[..., :count] * own[:, None, :]
        if ramps.shape[1]:
            by_z += home.matmul(by_pieces, home.one_hot(self._piece_column, count))
        result = home.zeros((*by_z.shape[:-1], self.table.numbers.shape[1]))
        result[..., home.move(encoding.dense_column)] = self.per_unit(block, by_z)
        if len(encoding.sparse_column):
            result[..., home.move(encoding.sparse_column)] = self._by_sparse(block, by_inputs)
        return result

    def per_unit(self, block: Block, by_z: Array) -> Array:
        return self.home.xp.where(block.gaps[:, None, :], np.nan, by_z / self._scale)

    def _by_sparse(self, block: Block, by_inputs: Array) -> Array:
        home, encoding, first = self.home, self.encoding, -len(self.encoding.sparse_column)
        by_block = by_inputs[..., first:]
        if encoding.effects and (width := encoding.effects[-1].shape[1]):
            table = home.floats(encoding.effects[-1].T)
            by_block = by_block + home.matmul(by_inputs[..., first - width : first], table)
        if encoding.kind == "robust":
            clipped = self._sparse[_on_host(block.rows)] if self.is_sparse else block.wide
            clipped = home.floats(dense(clipped))
            by_block = by_block * ((1 - (clipped / SOFT_LIMIT) ** 2).clip(0) ** 1.5)[:, None, :]
        return by_block / home.floats(encoding.sparse_scale) if encoding.kind else by_block


def _on_host(rows: Array | slice) -> Array | slice:
    return rows if isinstance(rows, slice) else to_numpy(rows)
