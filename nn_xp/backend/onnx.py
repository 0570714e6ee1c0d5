"""ndonnx, whose arrays stand for the values of an ONNX graph. Running code on them writes it.

The number of rows is not known, and is None in a shape.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import ndonnx
import numpy as np
import onnx
import spox.opset.ai.onnx.v21 as operators
from spox._future import ValuePropBackend, value_prop_backend

from .device import Array, Device, Shape

_OTHER_SPACES = "\t\r\n\N{NO-BREAK SPACE}"  # ONNX Runtime splits words at plain spaces only.


def _cos(x: Array) -> Array:
    return ndonnx.sin(x + math.pi / 2)


def _max(x: Array, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Array:
    axes = None if axis is None else operators.const(np.atleast_1d(axis))
    return ndonnx.asarray(operators.reduce_max(x.unwrap_spox(), axes, keepdims=keepdims))


_OWN = {
    # ndonnx takes these two in float32, also of doubles.
    "cos": _cos,
    "tan": lambda x: ndonnx.sin(x) / _cos(x),
    # Its own are branches, for empty arrays, which accelerators' compilers may refuse.
    "max": _max,
    "any": lambda x, **how: _max(x.astype(ndonnx.float32), **how) > 0,
}
_NAMESPACE = SimpleNamespace(**vars(ndonnx) | _OWN)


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


@contextmanager
def trace_context() -> Iterator[None]:
    """The context for a trace. Otherwise each constant would start a session of ONNX Runtime."""
    # spox's own context restores its setting only if nothing is raised through it.
    context = value_prop_backend(ValuePropBackend.REFERENCE)
    context.__enter__()
    try:
        yield
    finally:
        context.__exit__(None, None, None)


def traced_together(
    function: Callable[[Any, Array], Sequence[Array]],
    kinds: Sequence[Hashable],
    vectors: Sequence[Array],
) -> list[list[Array]]:
    """Each vector's `function(kind, vector)`, which works entry by entry and gives vectors.

    Those of one kind go through it as one vector, so the graph has its nodes only once.
    """
    results: list[list[Array]] = [[] for _ in vectors]
    first_axis = operators.const(np.array([0]))
    for kind in dict.fromkeys(kinds):
        places = [place for place, own in enumerate(kinds) if own == kind]
        joined = operators.concat([vectors[place].unwrap_spox() for place in places], axis=0)
        shape = ndonnx.concat([ndonnx.asarray([len(places)]), vectors[places[0]].dynamic_shape])
        for found in function(kind, ndonnx.asarray(joined)):
            # ONNX Runtime's `Gather` would take only the first string of a row.
            rows = operators.split(
                ndonnx.reshape(found, shape).unwrap_spox(), num_outputs=len(places)
            )
            for place, row in zip(places, rows, strict=True):
                results[place].append(ndonnx.asarray(operators.squeeze(row, first_axis)))
    return results


def looked_up(keys: Array, table: Mapping[float, int]) -> Array:
    """Each key's value in the table, or -1."""
    return ndonnx.extensions.static_map(keys, table, -1)


def texts_looked_up(vectors: Sequence[Array], tables: Sequence[Mapping[str, int]]) -> list[Array]:
    """The same for each vector of text in its own table, compared word by word."""

    def spelt(count: int, texts: Array) -> list[Array]:
        return [_rejoined(_with_plain_spaces(texts, 2 * count - 1), count)]

    # More words than any entry has, so that a longer text matches none.
    counts = [2 ** max(map(len, map(_words, table)), default=0).bit_length() for table in tables]
    places = []
    for (keys,), table, count in zip(
        traced_together(spelt, counts, vectors), tables, counts, strict=True
    ):
        own = {" ".join(_words(text, count)) + " ": table[text] for text in reversed(list(table))}
        places.append(ndonnx.extensions.static_map(keys, own, -1))
    return places


def _sliced(array: Array, start: int, stop: int, step: int = 1) -> Array:
    """Along the last axis. ndonnx's own slices take ten times as long to trace."""
    bounds = (operators.const(np.array([each])) for each in (start, stop, -1, step))
    return ndonnx.asarray(operators.slice(array.unwrap_spox(), *bounds))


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
    pieces = _sliced(ndonnx.concat([pieces, blanks], axis=1), 0, count) + " "
    for _ in range(count.bit_length() - 1):  # It is a power of two.
        pieces = _sliced(pieces, 0, count, 2) + _sliced(pieces, 1, count, 2)
    return ndonnx.squeeze(pieces, axis=1)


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


def narrowed(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same model with float32 for every double, and only the operator sets that it uses."""
    _narrow(model.graph)
    domains = {node.domain for node in model.graph.node}
    used = [each for each in model.opset_import if each.domain in domains]
    del model.opset_import[:]
    model.opset_import.extend(used)
    return model


def _narrow(graph: onnx.GraphProto) -> None:
    double, single = onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT
    attributes = [each for node in graph.node for each in node.attribute]
    for value in *graph.input, *graph.output, *graph.value_info:
        if value.type.tensor_type.elem_type == double:
            value.type.tensor_type.elem_type = single
    for tensor in *graph.initializer, *(each.t for each in attributes):
        if tensor.data_type == double:
            with np.errstate(over="ignore"):  # A bound for doubles becomes infinity.
                values = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    for each in attributes:
        if each.name == "to" and each.i == double:  # Of a cast.
            each.i = single
        if each.HasField("g"):
            _narrow(each.g)
