"""A typed state is a dataclass. A `Result` keeps it as a plain tree, which any file can hold."""

from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Annotated, Any, TypeAlias, Union, get_args, get_origin, get_type_hints

from ..backend import Array, is_array, precision_of
from ..checks import unexpected, whole_number

Tree: TypeAlias = dict[str, Any]
# An array's annotation has its axes: "params" is the number of trainable parameters, None any size.
Vector: TypeAlias = Annotated[Array, "params"]
# A field with this metadata only saves work. It is not kept, and a resumed state has its default.
CACHE = {"is_cache": True}


def _kept(kind: Any) -> list[str]:
    return [each.name for each in fields(kind) if each.metadata != CACHE]


def as_tree(state: Any) -> Tree:
    """Its fields by name, without those that are None."""
    own = {} if state is None else {k: getattr(state, k) for k in _kept(state)}
    return {k: as_tree(v) if is_dataclass(v) else v for k, v in own.items() if v is not None}


def from_tree(kind: Any, node: Any, size: int, name: str = "state") -> Any:
    """The checked value of type `kind`, for `size` parameters. An empty tree gives None."""
    if get_origin(kind) in (Union, UnionType):  # `X | None` or `X | float`.
        kind, other = get_args(kind)
        if isinstance(node, other):
            return node
    if isinstance(kind, type) and is_dataclass(kind):
        if not isinstance(node, dict):
            raise unexpected(name, "a dict", type(node).__name__)
        hints = get_type_hints(kind, include_extras=True) if node else {}
        own = (from_tree(hints[k], node.get(k), size, f"{name}[{k!r}]") for k in _kept(kind))
        return kind(*own) if node else None
    if kind is int:
        return whole_number(name, node, least=0)
    if kind is float:
        return node if isinstance(node, float) else float(checked_array(name, node, ()))
    if get_origin(kind) is Annotated:
        return checked_array(name, node, tuple(axis and size for axis in get_args(kind)[1:]))
    return node


def checked_array(name: str, node: Any, shape: tuple[int | None, ...]) -> Array:
    """None in `shape` stands for any size."""
    expected = f"an array of floats of shape {shape}"
    if not is_array(node):
        raise unexpected(name, expected, "none" if node is None else type(node).__name__)
    fits = (size in (None, found) for size, found in zip(shape, node.shape, strict=True))
    if node.ndim != len(shape) or not all(fits) or precision_of(node) is None:
        raise unexpected(name, expected, f"{node.dtype} of shape {tuple(node.shape)}")
    return node
