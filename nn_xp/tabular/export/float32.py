"""The one input of a float32 ONNX model. What needs doubles or text is done before the graph."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ...backend import HOST, Array, to_numpy
from ...checks import unexpected
from ..encoders.inputs import Inputs
from ..parsing.categories import Category
from ..parsing.schema import Table
from ..sampling import dense
from .ports import inputs_of

if TYPE_CHECKING:
    from ..predictor import Predictor


def is_float32(dtype: Any) -> bool:
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise unexpected("dtype", "'float64' or 'float32'", repr(dtype))
    return bool(np.dtype(dtype) == np.float32)


def parts_of(model: "Predictor") -> dict[str, list[dict[str, Any]]]:
    """What each column of the input holds, in their order. It is the graph's metadata."""
    schema, layout, encoding = model.schema, model.schema.layout, model.encoding
    inputs_of(schema)  # It refuses free text.
    names, scaling = np.array(schema.feature_names), encoding.scaling
    dense_names = names[layout.number_column[encoding.dense_column]].tolist()
    numbers = zip(dense_names, scaling.centre.tolist(), scaling.scale.tolist(), strict=True)
    sparse = names[layout.number_column[encoding.sparse.column]].tolist() if encoding.sparse else []
    columns = (schema.columns[index] for index in layout.term_column)
    levels = [each.levels if isinstance(each, Category) else None for each in columns]
    keys = len(encoding.keys) + sum(bool(each.recurring) for each in model.stacks)
    return {
        "numbers": [
            {"column": n, "centre": centre, "scale": scale} for n, centre, scale in numbers
        ],
        "missing": [{"column": name} for name in dense_names],
        "sparse": [{"column": name} for name in sparse],
        "levels": [
            {"column": names[i].item(), "levels": own}
            for i, own in zip(layout.term_column, levels, strict=True)
        ],
        "keys": [{}] * keys,
    }


def float32_feed(model: "Predictor", table: Table) -> Array:
    parts_of(model)
    with table.device.active():
        table = Table(to_numpy(dense(table.numbers)), table.terms, HOST)
    with HOST.active():
        block = Inputs(model.encoding, table, "float64").block(slice(0, table.length))
    levels = [each.firsts for each in table.terms]
    levels += [each.recurring.key.levels(table) for each in model.stacks if each.recurring]
    wide = [] if block.wide is None else [block.wide]
    return np.column_stack([block.z, block.missing, *wide, *levels]).astype(np.float32)
