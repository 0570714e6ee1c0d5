"""A fitted model, frozen: predicting, saving, pickling and exporting all use this one object."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..backend import Array, Device, precision_of
from ..checks import require_untracked
from ..outputs import outputs
from ..posterior import Posterior
from ..result import Result
from .encoding import Encoding, Role
from .ensemble import Line, Pass, run
from .export.ports import feed
from .finite import require_finite_numbers
from .inputs import Block, Inputs
from .parsing.schema import Schema, Table
from .parsing.sources import Source, source_of

# Rows times parameters. For less, a GPU's copies, launches and first compilation do not pay.
_WORK_FOR_A_GPU = 2**30


class Rows(NamedTuple):
    """A block of rows, and the members' forward pass over it."""

    inputs: Inputs
    block: Block
    forward: Pass


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """Its arrays are NumPy's. Predictions are computed where `X` is, and returned there."""

    schema: Schema
    encoding: Encoding
    line: Line | None
    result: Result  # The stack of networks, and how its training went.
    seed: int

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.schema.width} column(s)>"

    @property
    def n_features_in_(self) -> int:
        """The number of columns."""
        return self.schema.width

    @property
    def feature_names_in_(self) -> Array:
        """The names of the columns, if they had names in `fit`."""
        if self.schema.names is None:
            raise AttributeError("feature_names_in_: X had no names of columns in fit")
        return np.array(self.schema.names, dtype=object)

    def onnx_inputs(self, X: Any) -> dict[str, Array]:
        """The rows `X`, read as `predict` reads them, as the inputs of the ONNX model, by name."""
        return feed(self.schema, source_of(X))

    @property
    def is_trend(self) -> Array:
        """For each of the encoding's scaled numbers, whether it is a date's trend."""
        return self.schema.layout.is_trend[self.encoding.dense_column]

    def table(self, X: Any) -> Table:
        table = self.schema.read(X if isinstance(X, Source) else source_of(X))
        with table.home.active():
            require_finite_numbers(self.schema, table, allow_gaps=self.encoding.kind is not None)
        return table

    def is_worth_sending(self, table: Table) -> bool:
        """Whether a table on the host is one that a GPU would encode and predict sooner."""
        is_large = table.length * self.result.params.size >= _WORK_FOR_A_GPU
        return is_large and isinstance(table.numbers, np.ndarray) and table.numbers.itemsize <= 8

    def sent(self, table: Table, device: Device) -> Table:
        """The table with its numbers on a GPU that has room. Results still go to its origin."""
        cells = table.length * (table.numbers.shape[1] + self.result.net.n_outputs)
        has_room = device.has_room_for(8 * (cells + device.block_size))
        return table._replace(numbers=device.move(table.numbers)) if has_room else table

    def inputs(self, X: Any) -> Inputs:
        require_untracked("X", X)
        table = X if isinstance(X, Table) else self.table(X)
        # A cast of a wide first layer would take longer than its sparse product.
        own = precision_of(self.result.params) if len(self.encoding.sparse_column) else None
        return Inputs(self.encoding, table, own or table.origin.precision)

    def forward(self, inputs: Inputs, block: Block, params: Array) -> Rows:
        """`params` are the result's, where `inputs` are."""
        offset = self.line(inputs, block) if self.line else None
        # A posterior needs each row's own gradient, which is dense.
        with_ones = inputs.with_ones(block, may_be_sparse=self.result.posterior is None)
        return Rows(inputs, block, run(inputs.home, self.result.net, params, with_ones, offset))

    def outputs(self, rows: Rows) -> Array:
        """The members' outputs: `(members, rows, outputs)`."""
        return outputs(rows.forward.work, self.result.net.output, rows.forward.logits)

    def unknown(self, inputs: Inputs, block: Block) -> Array:
        """1 where a row has a gap in each number; then for each `Terms` a gap, and no flag."""
        home, parts = inputs.home, [block.gaps]
        of_terms = zip(
            self.schema.missing_terms, self.encoding.flags, block.others[1:], strict=False
        )
        for gap, count, flags in of_terms:
            is_missing = home.move(np.arange(count) == gap)
            parts.append(home.xp.any((flags > 0) & is_missing, axis=1, keepdims=True))
            parts.append(home.xp.all(flags == 0, axis=1, keepdims=True))
        return home.floats(home.xp.concat(parts, axis=1))

    def _map(self, inputs: Inputs, finish: Callable[[Rows], Array], width: int = 0) -> Array:
        """Join `finish` over blocks of rows. It takes about `width` more entries for each."""
        home, result = inputs.home, None
        with home.active():
            params = home.floats(self.result.params)
            for rows in inputs.blocks(
                width + len(params) * sum(each.fan_out for each in self.result.net.chain)
            ):
                part = finish(self.forward(inputs, inputs.block(rows), params))
                if result is None:
                    result = home.xp.empty((inputs.shape[0], *part.shape[1:]), dtype=part.dtype)
                result[rows] = part
        return result

    def posterior(self, attribute: str) -> Posterior:
        if self.result.posterior is None or self.result.posterior.relevance is None:
            raise AttributeError(f"{attribute} needs a fit of this release with solver='bayesian'")
        return self.result.posterior

    def relevance(self) -> Array:
        """A Bayesian fit's relevance of each column, over all the inputs that it gives."""
        squares = np.mean(self.posterior("relevance_").relevance ** 2, axis=0)
        return np.sqrt(self._by_column(squares))

    def _by_column(self, of_inputs: Array) -> Array:
        """The sums over each column's inputs. The sparse block's joint effects are no column's."""
        encoding, layout, width = self.encoding, self.schema.layout, self.schema.width
        owners = [layout.number_column[encoding.dense_column], layout.term_column, [width]]
        columns = np.concat(owners).astype(np.int64)[encoding.sources]
        columns[encoding.roles == Role.SPARSE] = layout.number_column[encoding.sparse_column]
        return np.bincount(columns, of_inputs, width)[:width]

    def columns(self) -> list[dict[str, Any]]:
        """For each column: its name, how it is read, and how many inputs it gives."""
        schema = self.schema
        counts = self._by_column(np.ones(len(self.encoding.roles))).astype(int).tolist()
        names = schema.names or range(schema.width)
        return [
            {"column": name, "read as": column.describe(), "inputs": count}
            for name, column, count in zip(names, schema.columns, counts, strict=True)
        ]
