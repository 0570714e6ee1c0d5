"""A predictor's explanations, and its columns' importances."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from numbers import Real
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from ...backend import HOST, Array, to_numpy
from ...checks import unexpected
from ..encoders.categorical import with_keys
from ..parsing.schema import Schema, Table
from ..parsing.sources import Raw, Source
from ..sampling import BLOCK_CELLS, dense, sample_of
from .shapley import MAX_COLUMNS, Walks, pairs_for

if TYPE_CHECKING:
    from ..predictor import Predictor

_IMPORTANCE_STEPS, _MOST_PARTNERS = 2**19, 4
_BASE_ROWS = 4096
_NO_BACKGROUND = f"the fit was by an earlier release, or had over {MAX_COLUMNS:,} dense columns"


class Explainer:
    def __init__(self, model: "Predictor") -> None:
        self._model, self._whole = model, partial(_answers, model, False)
        self._members = [partial(_answers, each, True) for each in _parts(model)]

    def explanation(self, source: Source, background: Table | None, seed: int) -> Any:
        model, members, rows = self._model, len(self._members), source.shape[0]
        base = None
        if background is None:
            if model.background is None:
                raise unexpected("background", "some typical rows", f"None, and {_NO_BACKGROUND}")
            background = model.background.table(model.schema.layout)
            base = model.background.base_value
        walks, others = Walks(model.schema, model.read(source), background), background.length
        # The members share out the background's rows, and take a few of them several times.
        count = math.ceil(max(others, pairs_for(model.schema.width)) / members)
        count += -count % others if others < count else 0
        partners = (np.arange(members * count) % others).reshape(members, 1, count).repeat(rows, 1)
        values, bases = walks.shapley_values(self._whole, self._members, partners, seed, base)
        outputs = 0 if model.output_names is None else slice(None)
        return _explanation_class()(
            values=values[..., outputs],
            base_values=bases[:, outputs],
            data=_cells(model.schema, source),
            feature_names=model.schema.feature_names,
            output_names=model.output_names,
        )

    @cached_property
    def importances(self) -> Array:
        """Each column's share of the mean absolute Shapley value, over the made-up rows."""
        model, members = self._model, len(self._members)
        if model.background is None:
            raise AttributeError(f"feature_importances_: {_NO_BACKGROUND}")
        table = model.background.table(model.schema.layout)
        walks, rows = Walks(model.schema, table, table), np.arange(table.length)
        count = _IMPORTANCE_STEPS // (2 * len(rows) * walks.most_steps * members)
        shifts = 1 + np.arange(members * np.clip(count, 1, _MOST_PARTNERS)).reshape(members, 1, -1)
        partners = (rows[:, None] + shifts) % len(rows)
        sizes = np.abs(walks.shapley_values(self._whole, self._members, partners)[0]).sum((0, 2))
        return sizes / (sizes.sum() or 1)


def with_base_value(
    model: "Predictor", table: Table, rows: Array, sent: Callable[["Predictor", Table], Table]
) -> "Predictor":
    """A trained model that keeps its mean prediction for these rows, or for a sample of them.

    `sent` moves a large table to the fit's GPU.
    """
    if model.background is None:
        return model
    rows = sample_of(rows, min(_BASE_ROWS, 1 + BLOCK_CELLS // model.result.net.n_outputs))
    parts, answers = _parts(model), []
    # The members share out the rows, so that this adds little to a fit.
    shares = np.resize(rows, (math.ceil(len(rows) / len(parts)), len(parts))).T
    for part, own in zip(parts, shares, strict=True):
        with table.device.active():
            numbers = table.numbers[table.device.move(own)]
        some = sent(part, Table(numbers, [each.take(own) for each in table.terms], HOST))
        answers.append(part.explained(some, False).reshape(len(own), -1))
    base = np.concat(answers).mean(axis=0)
    return replace(model, background=replace(model.background, base_value=base))


def _parts(model: "Predictor") -> list["Predictor"]:
    """Equal parts of the stack: as a rule, its single networks."""
    count = math.gcd(*(len(each.result.params) for each in model.stacks))
    parts = ([each.part(slice(i, None, count)) for each in model.stacks] for i in range(count))
    return [replace(new, known_groups=known[0] if known else None) for new, *known in parts]


def _answers(model: "Predictor", is_large: bool, table: Table) -> Array:
    table = with_keys(table._replace(origin=HOST), model.encoding.keys)
    return model.explained(table, is_large).reshape(table.length, -1)


@cache
def _explanation_class() -> Any:
    """shap's plots take none but its own. What it warns of on import is not the caller's doing."""
    with suppress(ImportError), warnings.catch_warnings(action="ignore"):
        from shap import Explanation

        return Explanation
    return SimpleNamespace


def _cells(schema: Schema, source: Source) -> Array:
    """The user's own, in the order of fit: numbers if all are, and otherwise objects."""
    order = list(schema.order_in(source))
    if (matrix := source.matrix) is not None:
        return to_numpy(dense(matrix))[:, order]
    columns = [source.column(i) for i in order]
    if all(each.is_numeric for each in columns):
        return np.stack([each.values for each in columns], axis=1, dtype=np.float64)
    return np.stack(list(map(_objects, columns)), axis=1)


def _objects(raw: Raw) -> Array:
    """Numbers with NaN if missing, or else text. shap's plots take no other cell, nor a mix."""
    if raw.is_numeric:
        return raw.values.astype(object)
    if raw.values.dtype.kind == "M":
        return np.datetime_as_string(raw.values, "auto").astype(object)
    if all(cell is None or isinstance(cell, Real) for cell in raw.values):
        return raw.values.astype(float).astype(object)
    return np.array([text or "" for text in raw.cells.distinct], object)[raw.cells.codes]
