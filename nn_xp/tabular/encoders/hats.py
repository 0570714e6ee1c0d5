"""The inputs as a few entries for each row, which turns a product with them into look-ups.

A weighted sum of a number's bins is a broken line with knots at their edges. So it takes two rows
of a table of its values at the knots, however many bins there are. A category's levels are knots
too. With `H` from `Form.rows`, and `T` from `HatBasis.table(W)`, `[1, inputs] @ W = H @ T`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...backend import HOST, Array, Device, Namespace, SparseRows, Workspace
from ..parsing.terms import Terms
from .encoding import Encoding, Role
from .inputs import Block
from .numeric import squeeze


class _Column(NamedTuple):
    inputs: Array  # The places of those that it stands for.
    knots: Array
    values: Array  # (knots, inputs)


class HatBasis:
    """For an encoding with no sparse block, in the float type of `device`, which is the host."""

    def __init__(self, encoding: Encoding, term_kinds: list[str], device: Device) -> None:
        self.encoding, self.device, scaling = encoding, device, encoding.scaling
        counts = encoding.one_hot.counts
        self._binned = np.unique(encoding.bins.column)
        self._categories = [
            i for i, kind in enumerate(term_kinds) if kind == "levels" and counts[i]
        ]
        if not len(self._binned) and sum(counts) < len(scaling.centre):
            self._categories = []  # A dense product is the quicker for so many plain numbers.
        self._kept_terms = np.setdiff1d(np.flatnonzero(counts), self._categories).tolist()
        self._columns = [*self._of_numbers(), *self._of_categories()]

        is_kept = np.ones(len(encoding.roles), bool)
        sizes = [len(column.knots) for column in self._columns]
        knots = np.full((len(sizes), max(sizes, default=0)), np.inf, device.dtype)
        for column, row in zip(self._columns, knots, strict=True):
            is_kept[column.inputs], row[: len(column.knots)] = False, column.knots
        self._kept = np.flatnonzero(np.concat([[True], is_kept]))
        self.form = Form(len(scaling.centre), scaling.is_robust, (len(self._kept), *sizes))
        self.constants = knots, device.floats(np.stack([scaling.low, scaling.high]))

    def _of_numbers(self) -> Iterator[_Column]:
        bins, device, scaling = self.encoding.bins, self.device, self.encoding.scaling
        for number in self._binned.tolist():
            places = np.flatnonzero(bins.column == number)
            own = bins.part(places)
            # A file of format 1 has steps, as bins that are narrower than any rounding.
            least = np.nextafter(device.floats(own.start), np.inf)
            edges = np.concat([own.start, np.maximum(own.start + own.width, least)])
            knots, firsts = np.unique(device.floats(edges), return_index=True)
            # At the edges before their rounding, which could lie well inside a narrow bin.
            values = own.transform(HOST, edges[firsts, None])
            yield _Column(len(scaling.centre) + places, knots, device.floats(values))

    def _of_categories(self) -> Iterator[_Column]:
        """The first knot is for a row with no level, and the last for those with no input."""
        encoding = self.encoding
        for i in self._categories:
            is_own = encoding.sources == len(encoding.scaling.centre) + i
            places = np.flatnonzero(is_own & (encoding.roles == Role.ONE_HOT))
            count = len(places)
            yield _Column(places, np.arange(-1, count + 1), self.device.eye(count + 2, count, -1))

    def table(self, weights: Array) -> Array:
        """From `(..., 1 + inputs, width)` to `(..., form.width, width)`."""
        weights = self.device.floats(weights)
        parts = [each.values @ weights[..., 1 + each.inputs, :] for each in self._columns]
        return np.concat([weights[..., self._kept, :], *parts], axis=-2)

    def features(self, block: Block) -> Array:
        """What `Form.rows` reads: the scaled numbers, the other kept inputs, and what has knots."""
        encoding, terms = self.encoding, block.terms
        parts = [block.z, block.missing[:, encoding.missing.column]]
        parts += [terms[i].one_hot(encoding.one_hot.counts[i]) for i in self._kept_terms]
        parts += [*block.target_encodings, block.with_differences(block.z)[:, self._binned]]
        parts += [_levels(terms[i])[:, None] for i in self._categories]
        return np.concat(parts, axis=1, dtype=self.device.dtype)


def _levels(terms: Terms) -> Array:
    """Each row's one term, or -1."""
    return terms.indices if len(terms.indices) == len(terms.starts) - 1 else terms.firsts


def _as_input(xp: Namespace, z: Array, low: Array, high: Array) -> tuple[Array]:
    z = xp.minimum(xp.maximum(z, low), high)
    return (z / squeeze(xp, True, z),)


class Form(NamedTuple):
    """All that a recorded pass depends on."""

    numbers: int
    is_robust: bool
    sizes: tuple[int, ...]  # The table's rows: of the ones and kept inputs, and of each column.

    @property
    def width(self) -> int:
        return sum(self.sizes)

    def scaled(self, x: Array) -> Array:
        """The numbers in `[1, features]`. Without the first axis, they would count as vectors."""
        return x[None, :, 1 : 1 + self.numbers]

    def rows(self, work: Workspace, knots: Array, limits: Array, x: Array) -> Array | SparseRows:
        """`H`, from the `constants` and `[1, features]`, which it overwrites."""
        if self.is_robust and self.numbers:
            z = self.scaled(x)
            work.engine.assign(z, work.fuse(_as_input)(z, limits[:1], limits[1:])[0])
        if not len(knots):
            return x
        kept = self.sizes[0]
        return work.engine.hat_rows(x[:, :kept], x[:, kept:], knots, np.cumsum(self.sizes))
