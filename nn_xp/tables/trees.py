"""A predictor as a tree of JSON values and arrays, which is what files and pickles hold."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any, get_args

import numpy as np

from ..activations import Activation
from ..checks import unexpected
from ..files.networks import pack, unpack
from ..network import MLP
from .classes import Classes, ClassPredictor
from .columns import Column
from .encoding import Encoding
from .ensemble import Line
from .numbers import Scaling
from .schema import Schema
from .spread import ConstantSpread, Helper, Sizes, Spread
from .values import Units, ValuePredictor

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
    predictor = kind(result=unpack(tree, activations), **parts)
    _require_consistent(predictor)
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
        return np.array(node["values"], node["dtype"])
    own = {name: _built(value) for name, value in node.items() if name != "part"}
    return (MLP if node["part"] == "MLP" else _PARTS[node["part"]])(**own)


def _require_consistent(predictor: ClassPredictor | ValuePredictor) -> None:
    head, encoding, (net, params) = (
        predictor.head,
        predictor.encoding,
        (predictor.result.net, predictor.result.params),
    )
    if isinstance(head, Units):
        outputs = len(head.scale)
    else:
        outputs = 1 if len(head.labels) == 2 and not head.is_multilabel else len(head.labels)
    ends, expected = (len(encoding.roles), outputs), (net.sizes[0], net.sizes[-1])
    if ends != expected or params.ndim != 2:
        raise unexpected("the inputs and outputs", f"{expected} for a stack", ends)
    numbers = len(encoding.scaling.centre) + len(encoding.sparse_column)
    layout = predictor.schema.layout
    if (numbers, len(encoding.flags)) != (len(layout.number_column), len(layout.term_column)):
        raise unexpected("the encoding", "one of the stored columns", "another")
