"""A fitted model, frozen: predicting, saving, pickling and exporting all use this one object."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import count
from typing import Any, NamedTuple, Self

import numpy as np

from ..backend import Array, Device, precision_of
from ..checks import require_untracked, whole_number, within
from ..gaussian_process import has_kernel
from ..outputs import outputs
from ..posterior import Posterior
from ..result import Result
from .encoders.categorical import are_known, with_keys
from .encoders.encoding import Encoding, Role, require_usable_numbers
from .encoders.hats import HatBasis
from .encoders.inputs import Block, Inputs
from .explanations.background import Background
from .explanations.explainer import Explainer
from .export.float32 import float32_feed, is_float32
from .export.ports import MATRIX, feed
from .forward import Forward
from .linear_skip import LinearSkip
from .lookup import LookUp
from .parsing.schema import Schema, Table
from .parsing.sources import Source, source_of
from .recurring import RecurringRows
from .report.assessment import Assessment
from .report.columns import readings
from .report.view import Report

# Rows times parameters. For less, a GPU's copies, launches and first compilation do not pay.
_WORK_FOR_A_GPU = 2**30
# In the same units, a call that takes NumPy about as long as compiling native code does.
_LARGE_WORK = 2**31
_KERNEL_COST = 32  # A kernel's parameter takes an exponential, and a dense one a multiplication.
_EAGER_CALLS = 8  # Smaller ones, before they are compiled too.


class Evaluator(NamedTuple):
    forward: Callable[[Block], Forward]
    entries: int  # What it holds for each row, beyond as many as the networks have inputs.


@dataclass(frozen=True, eq=False, repr=False)
class Predictor(ABC):
    """Its arrays are NumPy's. Predictions are computed where `X` is, and returned there."""

    schema: Schema
    encoding: Encoding
    line: LinearSkip | None
    result: Result  # The stack of networks, and how its training went.
    seed: int
    head: Any  # The classes, or the targets' units.
    # For each column of `unknown` and each output, what it adds to the variance of `members`.
    unknown_variance: Array | None = None
    # If the rows came in groups, this predictor is for new ones, and that for the known ones.
    known_groups: "Predictor | None" = None
    collision_variance: Array | None = None  # As a new group may be taken for a known one.
    recurring: RecurringRows | None = None
    background: Background | None = None
    assessment: Assessment | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.schema.width} column(s)>"

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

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

    @property
    def stacks(self) -> list["Predictor"]:
        """Itself, and any predictor of known groups."""
        return [self, self.known_groups] if self.known_groups else [self]

    def onnx_inputs(self, X: Any, dtype: Any = "float64") -> dict[str, Array]:
        """The rows `X`, read as `predict` reads them, as the inputs of the ONNX model, by name."""
        if is_float32(dtype):
            return {MATRIX: float32_feed(self, self.table(X))}
        return feed(self.schema, source_of(X))

    def explain(self, X: Any, background: Any = None, random_state: int = 0) -> Any:
        """Shapley values by column, which add up to the predictions, as for the estimators."""
        with within("background"):
            others = None if background is None else self.read(background)
        source, seed = _source(X), whole_number("random_state", random_state, least=0)
        return self._explainer.explanation(source, others, seed)

    @property
    def feature_importances_(self) -> Array:
        """Each column's share of the mean absolute Shapley value. They add up to 1."""
        return self._explainer.importances.copy()

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self)

    @property
    def report_(self) -> Report:
        """How good the fit is, as for the estimators."""
        columns, (own, *known) = self.columns(), (each.assessment for each in self.stacks)
        if self.background:
            for column, share in zip(columns, self.feature_importances_.tolist(), strict=True):
                column["importance"] = share
        return Report.of(own, known[0] if known else None, columns, self._calibrated)

    @property
    @abstractmethod
    def _calibrated(self) -> str:
        """What the report's calibration is of."""

    @property
    @abstractmethod
    def output_names(self) -> list[str] | None:
        """None for a vector of targets."""

    @abstractmethod
    def explained(self, table: Table, is_large: bool) -> Array:
        """What Shapley values add up to."""

    def part(self, members: Array | slice) -> Self:
        """The stack of some of its members."""
        result, line = self.result, self.line
        history = {
            name: curves[:, members] for name, curves in result.history.items() if curves.size
        }
        if line and len(line.weights) > 1:
            line = replace(line, weights=line.weights[members])
        result = replace(result, params=result.params[members], history=result.history | history)
        return replace(self, result=result, line=line)

    @property
    def is_trend(self) -> Array:
        """For each of the encoding's scaled numbers, whether it is a date's trend."""
        return self.schema.layout.is_trend[self.encoding.dense_column]

    def table(self, X: Any) -> Table:
        if isinstance(X, Table):
            return X
        return with_keys(self.read(X), self.encoding.keys)

    def read(self, X: Any) -> Table:
        """Without the keys."""
        table = self.schema.read(_source(X))
        require_usable_numbers(self.encoding.kind, self.schema, table)
        return table

    def sent(self, table: Table, device: Callable[[], Device]) -> Table:
        """A large host table with its numbers on a GPU that has room. Its origin stays."""
        numbers, is_large = table.numbers, table.length * self.result.params.size >= _WORK_FOR_A_GPU
        if not (is_large and isinstance(numbers, np.ndarray) and numbers.itemsize <= 8):
            return table
        gpu, cells = device(), table.length * (numbers.shape[1] + self.result.net.n_outputs)
        has_room = gpu.has_room_for(8 * (cells + gpu.block_size))
        return table._replace(numbers=gpu.move(numbers)) if has_room else table

    def forward(self, block: Block, params: Array) -> Forward:
        """`params` are the result's, where `block` is."""
        offset = self.line(block) if self.line else None
        # A posterior needs each row's own gradient, which is dense.
        with_ones = block.with_ones(may_be_sparse=self.result.posterior is None)
        found = Forward.of(block.device, self.result.net, params, with_ones, offset)
        if block.device.precision == self.precision:
            return found
        rounded = Forward.of_logits(block.device, found.logits, self.precision)
        return rounded._replace(tape=found.tape)

    @cached_property
    def precision(self) -> str:
        """The float type of the weights, to which the logits are rounded."""
        return precision_of(self.result.params) or "float64"

    def is_large(self, rows: float) -> bool:
        cost = _KERNEL_COST if has_kernel(self.result.net) else 1
        return bool(rows * self.result.params.size * cost >= _LARGE_WORK)

    def evaluator(self, inputs: Inputs, needs_tape: bool = False, passes: float = 1) -> Evaluator:
        """The quickest forward pass for a table, which will be run over it this many times.

        Native code takes a while to compile, so small calls get it only once they recur. They work
        in float64, so that after the rounding of the logits their answers stay the same.
        """
        (net, params), device = (self.result.net, self.result.params), inputs.device
        entries = len(params) * sum(layer.fan_out for layer in net.chain)
        entries *= 16 if has_kernel(net) else 1  # Its temporaries stay in the cache.
        if needs_tape or self.encoding.sparse:
            return Evaluator(partial(self.forward, params=device.floats(params)), entries)
        is_large = self.is_large(passes * inputs.table.length)
        recurs = next(self._calls) >= _EAGER_CALLS and self.precision != "float64"
        usual = "float64" if device.on_host else device.precision
        working = device.at(self.precision if is_large else usual)
        logits_of: Callable[[Block], Array]
        if has_kernel(net) and device.on_host and is_large:
            logits_of, entries = lambda block: net.logits(params, block.matrix()), len(params)
        elif device.on_host and (is_large or recurs):
            logits_of = self._look_up(working)
            entries = len(params) * net.n_outputs - len(self.encoding.bins.column)
        else:
            logits_of = partial(self._logits, working, working.floats(params))
        return Evaluator(
            lambda block: Forward.of_logits(device, logits_of(block), self.precision), entries
        )

    def _logits(self, device: Device, params: Array, block: Block) -> Array:
        return self.forward(block.at(device), params).logits

    def _look_up(self, device: Device) -> LookUp:
        if device not in self._look_ups:
            basis = HatBasis(self.encoding, self.schema.layout.term_kinds, device)
            self._look_ups[device] = LookUp(basis, self.result, self.line)
        return self._look_ups[device]

    @cached_property
    def _look_ups(self) -> dict[Device, LookUp]:
        return {}

    @cached_property
    def _calls(self) -> Iterator[int]:
        return count()

    def members(self, block: Block, forward: Forward) -> Array:
        """Each network's values, or its logits for classes: `(members, rows, outputs)`."""
        return forward.logits

    @abstractmethod
    def mean(self, block: Block, forward: Forward) -> Array:
        """The prediction for each of the networks' outputs: a scaled value, or a probability."""

    @cached_property
    def missing_levels(self) -> list[int]:
        """For each of a table's `Terms`, the one that stands for a missing value, or -1."""
        return self.schema.missing_terms + [-1] * len(self.encoding.keys)

    @cached_property
    def _indicators(self) -> list[Array]:
        pairs = zip(self.missing_levels, self.encoding.term_sizes, strict=False)
        return [np.c_[np.arange(size) == level, np.ones(size)] for level, size in pairs]

    def unknown(self, block: Block) -> Array:
        """1 where a row lacks each number; then for each `Terms`, where it is missing, and new."""
        device, parts = block.device, [block.missing]
        for terms, indicators in zip(block.terms, self._indicators, strict=False):
            parts.append(device.move((terms.times(indicators) != 0) != np.array([False, True])))
        return device.floats(device.xp.concat(parts, axis=1))

    def unknown_part(self, block: Block) -> Array:
        """What each row's unknown cells add to the variance of each output."""
        if self.unknown_variance is None:
            return 0.0
        return block.device.matmul(self.unknown(block), block.device.floats(self.unknown_variance))

    def collision_part(self, block: Block) -> Array:
        variance = self.collision_variance
        return 0.0 if variance is None else block.device.floats(variance)

    def _map(
        self,
        table: Table,
        finish: Callable[[Self, Block, Forward], Array],
        width: int = 0,
        needs_tape: bool = False,
        is_large: bool = False,
    ) -> Array:
        """Join `finish` over blocks of rows. It takes about `width` more entries for each.

        `is_large` says that the table is one of many in a large job.
        """
        # A cast of a wide first layer would take longer than its sparse product.
        is_narrowed = self.encoding.sparse or (needs_tape and self.is_large(table.length))
        # A Gaussian process's terms cancel, by more digits than float32 has.
        own = self.precision if is_narrowed or has_kernel(self.result.net) else None
        routes: list[tuple[Any, Array]] = [(self, None)]
        if known := self.known_groups:
            is_known = are_known(table)
            routes = [(self, np.flatnonzero(~is_known)), (known, np.flatnonzero(is_known))]
        result = None
        for model, rows in routes:
            inputs = Inputs(model.encoding, table, own or table.origin.precision)
            effects = model.recurring and model.recurring(table)
            with (device := inputs.device).active():
                evaluate, entries = model.evaluator(inputs, needs_tape, math.inf if is_large else 1)
                for some in inputs.slices(width + entries, None if rows is None else len(rows)):
                    block = inputs.block(some if rows is None else rows[some])
                    forward = evaluate(block)
                    if effects is not None:
                        forward = forward.shifted(device.floats(effects[block.rows]))
                    part = finish(model, block, forward)
                    if result is None:
                        result = device.xp.empty((table.length, *part.shape[1:]), dtype=part.dtype)
                    result[some if rows is None else device.move(rows[some])] = part
        return result

    def mean_outputs(self, table: Table) -> Array:
        """The networks' mean output for each row, in scaled units."""
        f = self.result.net.output
        return self._map(table, lambda _, __, found: outputs(found.work, f, found.logits).mean(0))

    def posterior(self, attribute: str) -> Posterior:
        if self.result.posterior is None or self.result.posterior.relevance is None:
            raise AttributeError(f"{attribute} needs a fit of this release with solver='bayesian'")
        return self.result.posterior

    def relevance(self) -> Array:
        """A Bayesian fit's relevance of each column, over all the inputs that it gives."""
        squares = np.mean(self.posterior("relevance_").relevance ** 2, axis=0)
        return np.sqrt(self._by_column(squares))

    def _by_column(self, of_inputs: Array) -> Array:
        """The sums over each column's inputs. The joint effects of several are no column's."""
        encoding, layout, width = self.encoding, self.schema.layout, self.schema.width
        are_alone = [(key, len(key.numbers) == 1 and not key.terms) for key in encoding.keys]
        of_keys = [layout.number_column[k.numbers[0]] if alone else width for k, alone in are_alone]
        owners = [layout.number_column[encoding.dense_column], layout.term_column, of_keys, [width]]
        columns = np.concat(owners).astype(np.int64)[encoding.sources]
        if encoding.sparse:
            columns[encoding.roles == Role.SPARSE] = layout.number_column[encoding.sparse.column]
        return np.bincount(columns, of_inputs, width)[:width]

    def columns(self) -> list[dict[str, Any]]:
        """For each column: its name, how it is read, and how many inputs it gives."""
        schema, texts = self.schema, readings(self.schema, self.encoding, bool(self.known_groups))
        counts = self._by_column(np.ones(len(self.encoding.roles))).astype(int).tolist()
        rows = zip(schema.names or schema.labels or range(schema.width), texts, counts, strict=True)
        return [dict(zip(("column", "read as", "inputs"), row, strict=True)) for row in rows]


def _source(X: Any) -> Source:
    require_untracked("X", X)
    return X if isinstance(X, Source) else source_of(X)
