"""ndonnx, whose arrays stand for the values of an ONNX graph. Running code on them writes it.

The number of rows is not known, and is None in a shape.
"""

import math
import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import ndonnx
import numpy as np
import onnx
import spox.opset.ai.onnx.v21 as operators

from .device import Array, Device, Shape

_OTHER_SPACES = "\t\r\n\N{NO-BREAK SPACE}"  # ONNX Runtime splits words at plain spaces only.


def _cos(x: Array) -> Array:
    return ndonnx.sin(x + math.pi / 2)


# ndonnx takes these two in float32, also of doubles.
_NAMESPACE = SimpleNamespace(
    **vars(ndonnx) | {"cos": _cos, "tan": lambda x: ndonnx.sin(x) / _cos(x)}
)


class _UsersArray(ndonnx.Array):
    """As in NumPy, an index may leave out the last axes."""

    def __getitem__(self, key: Any, /) -> Array:
        keys = key if isinstance(key, tuple) else (key,)
        is_short = all(isinstance(each, int | slice | None) for each in keys)
        return super().__getitem__((*keys, ...) if is_short else key)


class _Tracer(Device):
    place = "an ONNX graph"
    widest = "float64"

    def move(self, array: Array) -> Array:
        return array if isinstance(array, ndonnx.Array) else ndonnx.asarray(np.asarray(array))

    def floats(self, array: Array, copy: bool = False) -> Array:
        # The cast is in the graph, so float32 weights take no more room than they do in a file.
        cast = self.move(array).astype(self.dtype, copy=False)
        return _UsersArray._from_tyarray(cast._tyarray) if copy else cast

    def zeros(self, shape: Shape) -> Array:
        """They are for adding to, so one row does for all."""
        return self.floats(np.zeros([1 if size is None else size for size in shape]))

    def eye(self, rows: int, columns: int, offset: int = 0) -> Array:
        return self.floats(np.eye(rows, columns, offset))

    def with_ones(self, a: Array, out: Array = None) -> Array:
        # ndonnx's `concat` would lose the width, which layers read.
        pads, axes = (operators.const(np.array(each)) for each in ([1, 0], [a.ndim - 1]))
        one = operators.const(np.ones((), self.precision))
        return ndonnx.asarray(operators.pad(self.floats(a).unwrap_spox(), pads, one, axes))

    def matmul(self, a: Array, b: Array, out: Array = None) -> Array:
        # ndonnx's own is a branch, for empty operands, and loses the result's shape.
        return ndonnx.asarray(operators.matmul(a.unwrap_spox(), b.unwrap_spox()))

    def flatten(self, blocks: Sequence[Array], out: Array = None) -> Array:
        flat = [ndonnx.reshape(each, _with_last(each.dynamic_shape[:-2], -1)) for each in blocks]
        return ndonnx.concat(flat, axis=-1)

    def all_finite(self, a: Array) -> bool:
        return True  # A graph cannot raise.


TRACER: Device = _Tracer(_NAMESPACE, None, "float64")


def _with_last(shape: Array, size: int) -> Array:
    return ndonnx.concat([shape, ndonnx.asarray([size])])


def argument(dtype: str, *widths: int) -> Array:
    """An input with any number of rows. `dtype` is a float type or "utf8"."""
    return ndonnx.argument(shape=("rows", *widths), dtype=getattr(ndonnx, dtype))


def looked_up(keys: Array, table: Mapping[Any, int]) -> Array:
    """Each key's value in the table, or -1. Text is compared word by word."""
    if keys.dtype == ndonnx.utf8:
        # More words than any entry has, so that a longer text matches none.
        count = 2 ** max((len(_words(text)) for text in table), default=0).bit_length()
        keys = _rejoined(_with_plain_spaces(keys, 2 * count - 1), count)
        table = {" ".join(_words(text, count)) + " ": table[text] for text in reversed(list(table))}
    return ndonnx.extensions.static_map(keys, table, -1)


def _with_plain_spaces(texts: Array, most: int) -> Array:
    """Up to `most` of each other kind of space are replaced, in a branch that is seldom taken."""

    def replaced() -> list[Any]:
        result = texts
        for space in _OTHER_SPACES:
            result = _rejoined(result, most + 1, delimiter=space, maxsplit=most)
        return [result.unwrap_spox()]

    given = texts.unwrap_spox()
    is_plain = ndonnx.asarray(operators.regex_full_match(given, pattern=f"[^{_OTHER_SPACES}]*"))
    condition = ndonnx.all(is_plain).unwrap_spox()
    (result,) = operators.if_(
        condition, then_branch=lambda: [operators.identity(given)], else_branch=replaced
    )
    return ndonnx.asarray(result)


def _rejoined(texts: Array, count: int, **how: Any) -> Array:
    """The first `count` pieces of each text, each with a space after it. ONNX has no `replace`."""
    pieces = ndonnx.asarray(operators.string_split(texts.unwrap_spox(), **how)[0])
    blanks = ndonnx.broadcast_to(ndonnx.asarray(""), _with_last(texts.dynamic_shape, count))
    pieces = ndonnx.concat([pieces, blanks], axis=1)[:, :count] + " "
    for _ in range(count.bit_length() - 1):  # It is a power of two.
        pieces = pieces[:, ::2] + pieces[:, 1::2]
    return pieces[:, 0]


def _words(text: str, least: int = 0) -> list[str]:
    words = re.findall(f"[^ {_OTHER_SPACES}]+", text)
    return words + [""] * (least - len(words))


class Port(NamedTuple):
    """An input or an output."""

    array: Array
    shape: tuple[int | None, ...]  # With None for the rows.
    meaning: str


def model_of(inputs: dict[str, Port], outputs: dict[str, Port]) -> onnx.ModelProto:
    """The graph between them. An output that has an input's name gets an underscore after it."""
    names, ports = list(inputs), [*inputs.values(), *outputs.values()]
    for name in outputs:
        while name in names:
            name += "_"
        names.append(name)
    # Users' names go in last, so that none can meet a name of the graph's own.
    stand_ins = {f"port{place}": port.array for place, port in enumerate(ports)}
    listed = list(stand_ins.items())
    model = ndonnx.build(dict(listed[: len(inputs)]), dict(listed[len(inputs) :]))
    prefix = "_" * (1 + max(len(name) - len(name.lstrip("_")) for name in names))
    model = onnx.compose.add_prefix(model, prefix, inplace=True)
    _rename(model.graph, {prefix + old: new for old, new in zip(stand_ins, names, strict=True)})
    ends = [*model.graph.input, *model.graph.output]
    for value, name, port in zip(ends, names, ports, strict=True):
        shape = ["rows" if size is None else size for size in port.shape]
        element = value.type.tensor_type.elem_type
        value.CopyFrom(onnx.helper.make_tensor_value_info(name, element, shape, port.meaning))
    del model.metadata_props[:]
    model.producer_name = model.graph.name = "nn_xp"
    return model


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for node in graph.node:
        for edges in node.input, node.output:
            edges[:] = [names.get(name, name) for name in edges]
        for attribute in node.attribute:
            _rename(attribute.g, names)
