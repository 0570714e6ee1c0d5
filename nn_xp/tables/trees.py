"""A predictor as a tree of JSON values and arrays, which is what files and pickles hold."""

import reprlib
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from ..activations import Activation
from ..backend import Array
from ..checks import unexpected
from ..files.results import pack, unpack
from ..network import MLP
from .classes import Classes, ClassPredictor
from .columns import Column
from .consistency import require_consistent
from .encoding import Encoding
from .ensemble import Line
from .numbers import Scaling
from .schema import Schema
from .spread import ConstantSpread, Helper, Sizes, Spread
from .values import Units, ValuePredictor

T = TypeVar("T")
_WIDEST_LABEL = 1024  # In bytes. Past it, text is as wide as it needs, and not as a header says.
# The names of these classes and of their fields are a part of the file format.
_PARTS = {
    part.__name__: part
    for part in (
        *(Schema, *get_args(Column), Encoding, Scaling, Line),
        *(Classes, Units, Spread, ConstantSpread, Sizes, Helper),
    )
}


def tree_of(predictor: ClassPredictor | ValuePredictor) -> dict[str, Any]:
    parts = {each.name: getattr(predictor, each.name) for each in fields(predictor)}
    result = parts.pop("result")
    return pack(result.net, result) | {"predictor": {k: _plain(v) for k, v in parts.items()}}


def predictor_in(
    tree: dict[str, Any], activations: Iterable[Activation]
) -> ClassPredictor | ValuePredictor:
    parts = {name: _built(node) for name, node in tree["predictor"].items()}
    kind = ClassPredictor if isinstance(parts["head"], Classes) else ValuePredictor
    predictor = _checked(kind(result=unpack(tree, activations), **parts))
    require_consistent(predictor)
    return predictor


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, MLP):
        return {"part": "MLP", "sizes": list(value.sizes)}
    if isinstance(value, Classes):  # Labels may be text or dates, which no tensor holds.
        labels = value.labels.astype(np.int64) if value.labels.dtype.kind in "mM" else value.labels
        listed = [each.item() if isinstance(each, np.generic) else each for each in labels]
        stored = {"dtype": value.labels.dtype.str, "values": listed}
        return {"part": "Classes", "labels": stored, "is_multilabel": value.is_multilabel}
    if type(value) in _PARTS.values():
        own = {each.name: _plain(getattr(value, each.name)) for each in fields(value)}
        return {"part": type(value).__name__} | own
    return value


def _built(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_built, node))
    if not isinstance(node, dict):
        return node
    if "dtype" in node:
        dtype = np.dtype(str(node["dtype"]))
        return np.array(node["values"], dtype if dtype.itemsize <= _WIDEST_LABEL else dtype.kind)
    own = {name: _built(value) for name, value in node.items() if name != "part"}
    return MLP(own["sizes"]) if node["part"] == "MLP" else _checked(_PARTS[node["part"]](**own))


def _checked(part: T) -> T:
    for name, annotation in _annotations(type(part)).items():
        if not _is_a(value := getattr(part, name), annotation):
            raise unexpected(name, f"a value of type {annotation}", reprlib.repr(value))
    return part


_annotations: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def _is_a(value: Any, annotation: Any) -> bool:
    if get_origin(annotation) is list:
        return isinstance(value, list) and all(_is_a(v, *get_args(annotation)) for v in value)
    if options := get_args(annotation):
        return any(_is_a(value, each) for each in options)
    if annotation is Array:
        return isinstance(value, np.ndarray)
    if annotation is int:
        return type(value) is int and 0 <= value < 2**63
    return isinstance(value, int | float if annotation is float else annotation)
