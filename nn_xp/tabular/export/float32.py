"""The one input of a float32 ONNX model. What needs doubles or text is done before the graph."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ...backend import HOST, Array, to_numpy
from ...checks import unexpected
from ..parsing.categories import Category, Ordinal
from ..parsing.schema import Table
from ..sampling import dense
from .ports import inputs_of

if TYPE_CHECKING:
    from ..predictor import Predictor

_LARGEST = np.finfo(np.float32).max


def is_float32(dtype: Any) -> bool:
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise unexpected("dtype", "'float64' or 'float32'", repr(dtype))
    return bool(np.dtype(dtype) == np.float32)


def _centres_and_scales(model: "Predictor") -> Array:
    """For each of a table's numbers. The graph itself scales those of a sparse block."""
    found = np.repeat([[0.0], [1.0]], len(model.schema.layout.is_whole), axis=1)
    scaling = model.encoding.scaling
    found[:, model.encoding.dense_column] = scaling.centre, scaling.scale
    return found


def parts_of(model: "Predictor") -> dict[str, list[dict[str, Any]]]:
    """What each column of the input holds, in their order. It is the graph's metadata."""
    schema, layout, names = model.schema, model.schema.layout, model.schema.feature_names
    inputs_of(schema)  # It refuses free text.

    def number(index: int, is_whole: bool, centre: float, scale: float) -> dict[str, Any]:
        own = {"column": names[index], "centre": centre, "scale": scale}
        if isinstance(column := schema.columns[index], Ordinal):
            pairs = zip(column.levels, column.ranks.tolist(), strict=False)
            return own | {"ranks": {level: rank for level, rank in pairs if not math.isnan(rank)}}
        return own if is_whole else own | {"part of": column.describe()}

    def levels(index: int) -> dict[str, Any]:
        column = schema.columns[index]
        own = (
            {"levels": column.levels}
            if isinstance(column, Category)
            else {"part of": column.describe()}
        )
        return {"column": names[index], **own}

    numbers = layout.number_column.tolist(), layout.is_whole, *_centres_and_scales(model).tolist()
    keys = len(model.encoding.keys) + sum(bool(each.recurring) for each in model.stacks)
    return {
        "numbers": list(map(number, *numbers)),
        "levels": list(map(levels, layout.term_column)),
        "keys": [{}] * keys,
    }


def float32_feed(model: "Predictor", table: Table) -> Array:
    inputs_of(model.schema)
    centres, scales = _centres_and_scales(model)
    with table.device.active():
        numbers = to_numpy(dense(table.numbers))
    levels = [each.firsts for each in table.terms]
    levels += [each.recurring.key.levels(table) for each in model.stacks if each.recurring]
    with HOST.active():
        z = (numbers - centres) / scales
        z = np.where(np.isinf(z), z, z.clip(-_LARGEST, _LARGEST))
    return np.column_stack([z, *levels]).astype(np.float32)
