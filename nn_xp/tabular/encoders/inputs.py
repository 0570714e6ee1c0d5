"""Apply an encoding to a table, and carry derivatives back through it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...backend import Array, Device, SparseRows, is_array, to_numpy
from ...data import LazyRows
from ..parsing.schema import Table
from ..parsing.terms import Terms
from ..sampling import BLOCK_CELLS, dense
from .encoding import Encoding, Role


class Inputs(LazyRows):
    """A table as a network's inputs, computed a block of rows at a time.

    In training each member has its `own` target encodings, `(members, rows, inputs)`. Row `i` of
    the table is then row `member * table.length + i` here.
    """

    def __init__(self, encoding: Encoding, table: Table, precision: str, own: Array = None) -> None:
        self.encoding, self.table, self.precision = encoding, table, precision
        self.device = device = table.device.at(precision)
        self.block_cells = BLOCK_CELLS if device.on_host else device.block_size
        self.copies = 1 if own is None else len(own)
        self.shape = (self.copies * table.length, len(encoding.roles))
        self._numbers, self.terms = table.numbers, list(table.terms)
        self._own = None if own is None else own.reshape(self.shape[0], -1)
        self.csr: Any = None  # The sparse block, if the table itself is sparse.
        if encoding.sparse and not is_array(table.numbers):
            self._numbers = table.numbers[:, encoding.dense_column]
            self.csr = csr = encoding.sparse.transform(device, encoding.kind, table.numbers)
            self.terms += [Terms(csr.indptr, csr.indices, csr.data, csr.shape[1])]

    def slices(
        self, width: int = 0, count: int | None = None, rows_in_each: int = 1
    ) -> Iterator[slice]:
        """Of all the rows or of `count`, for work that takes `width` more entries for each."""
        width += self.shape[1] - (0 if self.csr is None else self.csr.shape[1])
        step = max(1, self.block_cells // max(width * rows_in_each, 1))
        count = self.shape[0] if count is None else count
        return (slice(i, min(i + step, count)) for i in range(0, count, step))

    def block(self, rows: Array | slice) -> "Block":
        """`rows` are on any device."""
        device, double, encoding = self.device, self.device.at("float64"), self.encoding
        rows = own_rows = rows if isinstance(rows, slice) else to_numpy(rows)
        if self.copies > 1:
            rows = (np.r_[rows] if isinstance(rows, slice) else rows) % self.table.length
        # Numbers are centred before any cast to float32.
        x = self._numbers[rows if isinstance(rows, slice) else device.move(rows), :]
        x, wide = double.floats(dense(x), copy=True), None
        if encoding.sparse and self.csr is None:
            wide = device.floats(encoding.sparse.transform(double, encoding.kind, x))
            x = device.xp.take(x, device.move(encoding.dense_column), axis=1)
        terms = [each.take(rows) for each in self.terms]
        own = None if self._own is None else self._own[own_rows]
        return Block(self, device, rows, *encoding.scaling.scaled(device, x), terms, own, wide)

    def read(self, rows: Array | slice) -> Array:
        return self.block(rows).matrix()

    def whole(self, device: Device) -> Any:
        """All the rows at once, on `device`: a dense matrix, or `SparseRows`."""
        device = device.at(self.precision)
        if self.csr is not None:
            from scipy import sparse

            with self.device.active():
                parts = [self.block(rows).csr() for rows in self.slices()]
            return SparseRows.of(sparse.vstack(parts, format="csr"), device)
        with device.active():
            result = device.empty(self.shape)
            for rows in self.slices():
                with self.device.active():
                    block = self.read(rows)
                result[rows] = device.move(block)
        return result


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows, on their way to the network."""

    inputs: Inputs
    device: Device
    rows: Array | slice
    z: Array  # The scaled numbers, with 0 for a missing value.
    missing: Array
    terms: list[Terms]
    own: Array  # The target encodings, if a member has its own.
    wide: Array  # The sparse block, if the table itself is dense.

    def at(self, device: Device) -> "Block":
        """The same rows in another float type."""
        if device is self.device:
            return self
        return replace(self, device=device, z=device.floats(self.z))

    @cached_property
    def within_range(self) -> Array:
        return self.inputs.encoding.scaling.within_range(self.device, self.z)

    @cached_property
    def differences(self) -> Array:
        """Of the numbers as they are, since two can leave their ranges together."""
        assert self.inputs.encoding.differences
        return self.inputs.encoding.differences.transform(self.device, self.z, self.missing)

    def with_differences(self, z: Array) -> Array:
        """The columns that bins refer to: `z` for the numbers, and then any differences."""
        if not self.inputs.encoding.differences:
            return z
        return self.device.xp.concat([z, self.differences], axis=1)

    @cached_property
    def distance(self) -> Array:
        """How far each number lies beyond the training range."""
        scaling = self.inputs.encoding.scaling
        return self.beyond(self.z, scaling.low, scaling.high)

    def beyond(self, x: Array, low: Array, high: Array) -> Array:
        """How far `x` lies beyond each column's range, in halves of that."""
        device, xp = self.device, self.device.xp
        beyond = xp.maximum(x - device.floats(high), device.floats(low) - x)
        halves = np.where(low == high, np.inf, (high - low) / 2)
        return xp.maximum(beyond, 0.0) / device.floats(halves)

    @property
    def target_encodings(self) -> list[Array]:
        """Those of its `Terms`, on the host."""
        return self.inputs.encoding.target.transform(self.terms) if self.own is None else [self.own]

    @cached_property
    def _parts(self) -> list[Array]:
        """The inputs but for the bins and the sparse block."""
        device, encoding = self.device, self.inputs.encoding
        of_terms = encoding.one_hot.transform(self.terms)  # They travel as bytes.
        of_terms += self.target_encodings
        parts = [
            encoding.scaling.transform(device, self.within_range),
            encoding.missing.transform(device, self.missing),
            *(device.floats(device.move(each)) for each in of_terms),
        ]
        if self.wide is not None and encoding.kind:
            parts.append(device.matmul(self.wide, device.floats(encoding.target.effects[-1])))
        return parts

    def plain(self) -> Array:
        return self.device.xp.concat(self._parts, axis=1)

    def _dense(self) -> Array:
        (numbers, *others), wide = self._parts, [] if self.wide is None else [self.wide]
        if len((bins := self.inputs.encoding.bins).column):
            others.insert(0, bins.transform(self.device, self.with_differences(self.within_range)))
        return self.device.xp.concat([numbers, *others, *wide], axis=1)

    def csr(self) -> Any:
        from scipy import sparse

        parts = sparse.csr_array(to_numpy(self._dense())), self.inputs.csr[self.rows]
        return sparse.hstack(parts, format="csr")

    def matrix(self) -> Array:
        """All the inputs, as a dense matrix."""
        return (
            self._dense() if self.inputs.csr is None else self.device.floats(self.csr().toarray())
        )

    def with_ones(self, may_be_sparse: bool = True) -> Any:
        """`[1, x]`, for the forward pass."""
        if self.inputs.csr is not None and may_be_sparse:
            return SparseRows.of(self.csr(), self.device)
        return self.device.with_ones(self.matrix())

    def with_number(self, index: int, values: Array | None) -> "Block":
        """The same rows with other values of one scaled number, or with None for missing ones."""
        z, missing = self.z.copy(), self.missing.copy()
        z[:, index] = 0.0 if values is None else values
        missing[:, index] |= values is None
        return replace(self, z=z, missing=missing)

    def with_each_number(self, indices: Array, values: Array) -> "Block":
        """The rows again for each of these numbers, with its column of `values` for that one."""
        device, xp, count = self.device, self.device.xp, len(indices)
        is_changed = device.move(indices[:, None, None] == np.arange(self.z.shape[1]))
        z = xp.reshape(xp.where(is_changed, values, self.z), (-1, self.z.shape[1]))
        again = np.tile(np.arange(len(self.z)), count)
        terms = [each.take(again) for each in self.terms]
        return replace(self, z=z, missing=xp.tile(self.missing, (count, 1)), terms=terms)

    def with_level(self, index: int, level: int) -> "Block":
        """The same rows with only this term in one `Terms`, or with none for -1."""
        terms = list(self.terms)
        terms[index] = Terms.of_levels(np.full(len(self.z), level), terms[index].size)
        return replace(self, terms=terms)

    def per_unit(self, grad_z: Array) -> Array:
        """Derivatives by the scaled numbers, `(rows, outputs, numbers)`, in the user's units."""
        scale = self.device.move(self.inputs.encoding.scaling.scale)
        return self.device.xp.where(self.missing[:, None, :], np.nan, grad_z / scale)

    def vjp(self, grad_inputs: Array, grad_z: Array) -> Array:
        """Derivatives by the inputs, `(rows, outputs, inputs)`, as ones by the table's numbers.

        `grad_z` is what the scaled numbers give apart from the inputs.
        """
        device, encoding, z = self.device, self.inputs.encoding, self.z
        ends = np.cumsum([0, *encoding.role_counts])
        grads = [grad_inputs[..., ends[role] : ends[role + 1]] for role in Role]
        grad_z = grad_z + grads[Role.NUMBER] * encoding.scaling.slopes(device, z)[:, None, :]
        if len(encoding.bins.column):
            grad = encoding.bins.vjp(device, self.with_differences(z), grads[Role.BIN])
            grad_z += grad[..., : z.shape[1]]
            if encoding.differences:
                grad_z += encoding.differences.vjp(device, self.missing, grad[..., z.shape[1] :])
        result = device.zeros((*grad_z.shape[:-1], self.inputs.table.numbers.shape[1]))
        result[..., device.move(encoding.dense_column)] = self.per_unit(grad_z)
        if encoding.sparse:
            grad = grads[Role.SPARSE]
            if encoding.kind and (width := encoding.target.widths[-1]):
                effects = device.floats(encoding.target.effects[-1].T)
                grad = grad + device.matmul(grads[Role.TARGET][..., -width:], effects)
            wide = dense(self.inputs.csr[self.rows]) if self.wide is None else self.wide
            slopes = encoding.sparse.slopes(device, encoding.kind, device.floats(wide))
            result[..., device.move(encoding.sparse.column)] = grad * slopes[:, None, :]
        return result
