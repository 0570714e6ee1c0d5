"""A predictor as a tree of JSON values and arrays, which is what files and pickles hold."""

from collections.abc import Iterable
from typing import Any

from ..activations import Activation
from ..files.custom import Custom
from ..files.parts import from_tree, to_tree
from ..files.results import pack, unpack
from .classes import ClassPredictor
from .consistency import require_consistent
from .values import ValuePredictor


def tree_of(predictor: ClassPredictor | ValuePredictor) -> dict[str, Any]:
    parts = to_tree(predictor)
    del parts["part"], parts["result"]  # The head tells the kind, and the run is beside it.
    return pack(predictor.result.net, predictor.result) | {"predictor": parts}


def predictor_in(
    tree: dict[str, Any], activations: Iterable[Activation]
) -> ClassPredictor | ValuePredictor:
    parts = tree["predictor"]
    tag = "ClassPredictor" if parts["head"]["part"] == "Classes" else "ValuePredictor"
    parts = parts | {"part": tag, "result": unpack(tree, Custom(activations))}
    predictor: ClassPredictor | ValuePredictor = from_tree(parts, Custom())
    require_consistent(predictor)
    return predictor
