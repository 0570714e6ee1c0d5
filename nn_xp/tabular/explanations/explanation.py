"""A predictor's explanations, and its columns' importances."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...backend import Array, is_array, to_numpy
from ..parsing.schema import Schema, Table
from ..parsing.sources import Raw, Source
from ..sampling import dense
from .shapley import Predict, Walks, pairs_for

_IMPORTANCE_STEPS, _MOST_PARTNERS = 2**19, 4


def explanation(
    whole: Predict,
    members: Sequence[Predict],
    schema: Schema,
    source: Source,
    tables: tuple[Table, Table],
    output_names: list[str] | None,
    seed: int,
) -> Any:
    """`tables` are `source` as it is read, and the background. A vector has no `output_names`."""
    walks, (rows, others) = Walks(schema, *tables), (each.length for each in tables)
    # The members share out the background's rows, and take a few of them several times.
    count = math.ceil(max(others, pairs_for(schema.width)) / len(members))
    count += -count % others if others < count else 0
    partners = np.arange(len(members) * count).reshape(-1, 1, count) % others
    values, base = walks.shapley_values(whole, members, partners.repeat(rows, axis=1), seed)
    base_values = np.tile(base, (rows, 1))
    if output_names is None:
        values, base_values = values[..., 0], base_values[:, 0]
    return _explanation_class()(
        values=values,
        base_values=base_values,
        data=_cells(schema, source),
        feature_names=schema.feature_names,
        output_names=output_names,
    )


@cache
def _explanation_class() -> Any:
    """shap's plots take none but its own. What it warns of on import is not the caller's doing."""
    with suppress(ImportError), warnings.catch_warnings(action="ignore"):
        from shap import Explanation

        return Explanation
    return SimpleNamespace


def importances(whole: Predict, members: Sequence[Predict], schema: Schema, table: Table) -> Array:
    """Each column's share of the mean absolute Shapley value, over the rows of a background."""
    walks, rows = Walks(schema, table, table), np.arange(table.length)
    count = max(1, _IMPORTANCE_STEPS // (2 * len(rows) * walks.most_steps * len(members)))
    shifts = 1 + np.arange(len(members) * min(count, _MOST_PARTNERS)).reshape(len(members), 1, -1)
    values = walks.shapley_values(whole, members, (rows[:, None] + shifts) % len(rows))[0]
    sizes = np.abs(values).sum(axis=(0, 2))
    return sizes / (sizes.sum() or 1)


def _cells(schema: Schema, source: Source) -> Array:
    """The user's own, in the order of fit: numbers if all are, and otherwise objects."""
    order = list(schema.order_in(source))
    if (matrix := source.matrix) is not None:
        return (to_numpy(matrix) if is_array(matrix) else dense(matrix))[:, order]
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
