"""Networks and tagged dataclasses as trees of JSON values and arrays, and back."""

import reprlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from ..activations import Activation, as_activation
from ..backend import Array
from ..checks import unexpected
from ..communicator import described
from ..layers import BoundLayer, Dense, Layer
from ..network import MLP, Sequential
from ..tags import CLASSES, FORMS
from .custom import Custom, arguments_of, custom_activations, custom_layers, require_distinct_names

_WIDEST_TEXT = 1024  # In bytes. Past it, text is as wide as it needs, and not as a header says.
_SCALARS = {str, int, float, bool, NoneType}
_annotations: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def are_plain(values: Iterable[object]) -> bool:
    """Whether all are JSON's own scalars, as a column's thousands of levels are."""
    return _SCALARS.issuperset(map(type, values))


def to_tree(value: Any) -> Any:
    if isinstance(value, list):
        return list(value) if are_plain(value) else list(map(to_tree, value))
    if isinstance(value, tuple):
        return {"tuple": list(map(to_tree, value))}
    if isinstance(value, Activation):
        return {"activation" if value.is_built_in else "custom": value.name}
    if isinstance(value, MLP):
        activations = to_tree([*value.activation, value.output])
        return {"part": "MLP", "sizes": list(value.sizes), "activations": activations}
    if isinstance(value, Sequential):
        own = {"layers": to_tree(list(value.sequence)), "output": to_tree(value.output)}
        sizes = [_sizes(leaf) for leaf in value.leaves]
        return {"part": "Sequential", "inputs": value.n_inputs, **own, "sizes": sizes}
    if form := FORMS.get(type(value)):
        own = {key: to_tree(getattr(value, name)) for name, key in form.keys.items()}
        return {"part": form.tag} | own
    if isinstance(value, Layer):
        own = {name: to_tree(each) for name, each in arguments_of(value).items()}
        return {"layer": type(value).__name__, "settings": own}
    if isinstance(value, np.ndarray) and value.dtype.kind not in "fiub":  # No tensor holds it.
        cells = value.astype(np.int64) if value.dtype.kind in "mM" else value
        listed = [each.item() if isinstance(each, np.generic) else each for each in cells]
        return {"dtype": value.dtype.str, "values": listed}
    return value.item() if isinstance(value, np.generic) else value


def from_tree(node: Any, custom: Custom) -> Any:
    """It builds only networks, tagged classes, and the classes that the reader has passed."""
    if isinstance(node, list):
        return list(node) if are_plain(node) else [from_tree(each, custom) for each in node]
    if not isinstance(node, dict):
        return node
    if "part" in node:
        own = {key: from_tree(each, custom) for key, each in node.items()}
        return _part(own.pop("part"), own)
    if "layer" in node:
        own = {name: from_tree(each, custom) for name, each in node["settings"].items()}
        return custom.layer(node["layer"], own)
    if "tuple" in node:
        return tuple(from_tree(node["tuple"], custom))
    if "custom" in node:
        return custom.activation(node["custom"])
    if "dtype" in node:
        dtype = np.dtype(str(node["dtype"]))
        return np.array(node["values"], dtype if dtype.itemsize <= _WIDEST_TEXT else dtype.kind)
    return as_activation(node["activation"])


def _part(tag: str, own: dict[str, Any]) -> Any:
    if tag == "MLP":
        return MLP(own["sizes"], own["activations"][:-1], own["activations"][-1])
    if tag == "Sequential":
        net = Sequential(own["inputs"], own["layers"], own["output"])
        for leaf, sizes in zip(net.leaves, own["sizes"], strict=True):
            if _sizes(leaf) != sizes:
                expected = f"the file's outputs and shape of parameters, {sizes}"
                raise unexpected(f"layer {leaf.name!r}", expected, _sizes(leaf))
        return net
    kind = CLASSES[tag]
    names = {key: name for name, key in FORMS[kind].keys.items()}
    part = kind(**{names[key]: value for key, value in own.items()})
    for key, name in names.items():
        if not _test_for(annotation := _annotations(kind)[name])(value := getattr(part, name)):
            raise unexpected(key, f"a value of type {annotation}", reprlib.repr(value))
    return part


def _sizes(leaf: BoundLayer) -> list[Any]:
    return [leaf.fan_out, None if leaf.shape is None else list(map(int, leaf.shape))]


@cache
def _test_for(annotation: Any) -> Callable[[Any], bool]:
    """Whether a value has this type."""
    tests = [_test_for(each) for each in get_args(annotation) if each is not ...]
    if (kind := get_origin(annotation)) in (list, tuple):
        return lambda value: isinstance(value, kind) and all(map(tests[0], value))
    if annotation is int:
        return lambda value: type(value) is int and 0 <= value < 2**63
    if tests and annotation != str | None:  # `isinstance` takes that as it is, and far sooner.
        return lambda value: any(test(value) for test in tests)
    kinds = {Array: np.ndarray, float: int | float}.get(annotation, annotation)
    return lambda value: isinstance(value, kinds)


def require_storable(net: Sequential) -> None:
    """Refuse a network that would not come back from a file as it is."""
    require_distinct_names(net)
    for leaf in *net.leaves, *net.chain:  # Only the chain has a subclass of `Residual`.
        if type(leaf.layer) not in FORMS:
            alone = Sequential(leaf.fan_in, [leaf.layer, Dense(1)])  # Networks compare by value.
            tree, custom = to_tree(alone), Custom(custom_activations(alone), custom_layers(alone))
            with suppress(ValueError):
                again = from_tree(tree, custom)
                if again == alone and _has_attributes_of(again.sequence[0], leaf.layer):
                    continue
            expected = "its class to make it again from its settings, to be saved"
            raise unexpected(f"layer {leaf.name!r}", expected, "an error or another layer")


def _has_attributes_of(again: Layer, layer: Layer) -> bool:
    """Private ones too, which may have been drawn at random, or assigned later."""
    own = vars(layer).items()
    return all(described(getattr(again, name, None)) == described(value) for name, value in own)
