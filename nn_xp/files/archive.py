"""The container of every file: a JSON tree whose arrays are the tensors of a safetensors file."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from ..backend import Array, is_array, to_numpy
from ..checks import unexpected
from .faults import FormatError, interpreting
from .migrations import FORMAT_VERSION, require_known, upgrade
from .parts import are_plain
from .writing import write_bytes

FilePath: TypeAlias = str | os.PathLike[str]
_LONGEST_HEADER = 10**8  # That safetensors reads.


def write(path: FilePath, tree: dict[str, Any]) -> None:
    """Write nested dicts and lists of arrays and JSON values, all or nothing."""
    from safetensors.numpy import save

    tensors: dict[str, Array] = {}

    def detach(node: Any, name: str) -> Any:
        if isinstance(node, dict):
            return {key: detach(value, f"{name}.{key}") for key, value in node.items()}
        if isinstance(node, list | tuple) and not are_plain(node):
            return [detach(value, f"{name}.{index}") for index, value in enumerate(node)]
        if not is_array(node):
            return node
        tensors[name[1:]] = np.asarray(to_numpy(node), order="C")
        return {"$tensor": name[1:]}

    contents = json.dumps(detach(tree, ""))
    header = {"format": "nn_xp", "format_version": str(FORMAT_VERSION), "contents": contents}
    header["checksum"] = _checksum(header, tensors)
    write_bytes(os.fspath(path), save(tensors, header))


def _checksum(header: dict[str, str], tensors: dict[str, Array]) -> str:
    listed = [[name, each.dtype.name, each.shape] for name, each in sorted(tensors.items())]
    digest = hashlib.sha256(
        json.dumps([header["format_version"], header["contents"], listed]).encode()
    )
    for _, tensor in sorted(tensors.items()):
        digest.update(np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("<")).data)
    return digest.hexdigest()


def _why_unreadable(path: FilePath, error: Exception) -> str:
    with open(path, "rb") as file:
        start = file.read(10)
        if len(start) < 10 and not any(start[4:8]):
            return f"is cut short: it has only {len(start)} bytes"
        if start[8:] != b'{"':
            return "is foreign: it is not a safetensors file"
        header_size, size = int.from_bytes(start[:8], "little"), os.fstat(file.fileno()).st_size
        needed = 8 + header_size
        if needed <= size and header_size <= _LONGEST_HEADER:
            try:
                entries = json.loads(start[8:] + file.read(header_size - 2)).values()
                needed += max(entry.get("data_offsets", [0, 0])[1] for entry in entries)
            except (ValueError, AttributeError, TypeError, LookupError, RecursionError):
                return "is inconsistent: its header is damaged"
    if size < needed:
        return f"is cut short: it has {size} bytes, and needs at least {needed}"
    return f"is inconsistent: {error}"


def _header_and_tensors(path: FilePath) -> tuple[dict[str, str], dict[str, Array]]:
    from safetensors import SafetensorError, safe_open

    try:  # It compares every size in the header with the file's, before it reads a tensor.
        with safe_open(os.fspath(path), framework="numpy") as file:
            header = file.metadata() or {}
            if header.get("format") != "nn_xp":
                raise FormatError(f"{path} is foreign: a safetensors file, but not one of nn_xp")
            require_known(path, int(header["format_version"]))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise FormatError(f"{path} {_why_unreadable(path, error)}") from None
    size = os.path.getsize(path)
    for name, tensor in tensors.items():  # An empty one takes no room, whatever its other sizes.
        if max(tensor.shape, default=0) > size:
            raise unexpected(name, "sizes that the file can back", f"shape {tensor.shape}")
    return header, tensors


@contextmanager
def reading(path: FilePath) -> Iterator[dict[str, Any]]:
    """The tree in a file, with NumPy arrays. A fault met while it is interpreted is the file's."""
    open(path, "rb").close()  # The system's own error for a missing file or a folder.
    with interpreting(path):
        header, tensors = _header_and_tensors(path)
        version = int(header["format_version"])
        has_checksum = version > 1 or "checksum" in header
        if has_checksum and header["checksum"] != _checksum(header, tensors):
            raise FormatError(f"{path} is inconsistent: it does not match its checksum")

        def attach(node: dict[str, Any]) -> Any:
            # Each is used once, so no tree can stand for more than the file holds.
            return tensors.pop(node["$tensor"]) if "$tensor" in node else node

        tree = json.loads(header["contents"], object_hook=attach)
        upgrade(tree, version)
        yield tree
