"""The container of every file: a JSON tree whose arrays are the tensors of a safetensors file."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..backend import Array, is_array, to_numpy
from .migrations import FORMAT_VERSION, upgrade

FilePath: TypeAlias = str | os.PathLike[str]


class FormatError(ValueError):
    """A file is cut short, foreign, inconsistent or from a newer format."""


def write(path: FilePath, tree: dict[str, Any]) -> None:
    """Write nested dicts and lists of arrays and JSON values, all or nothing."""
    from safetensors.numpy import save

    tensors: dict[str, Array] = {}

    def detach(node: Any, name: str) -> Any:
        if isinstance(node, dict):
            return {key: detach(value, f"{name}.{key}") for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [detach(value, f"{name}.{index}") for index, value in enumerate(node)]
        if not is_array(node):
            return node
        tensors[name[1:]] = np.array(to_numpy(node), order="C")
        return {"$tensor": name[1:]}

    contents = json.dumps(detach(tree, ""))
    header = {"format": "nn_xp", "format_version": str(FORMAT_VERSION), "contents": contents}
    header["checksum"] = _checksum(header, tensors)
    _replace(Path(path).resolve(), save(tensors, header))


def _checksum(header: dict[str, str], tensors: dict[str, Array]) -> str:
    listed = [[name, each.dtype.name, each.shape] for name, each in sorted(tensors.items())]
    digest = hashlib.sha256(
        json.dumps([header["format_version"], header["contents"], listed]).encode()
    )
    for _, tensor in sorted(tensors.items()):
        digest.update(np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("<")).data)
    return digest.hexdigest()


def _replace(path: Path, payload: bytes) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path.name}: there is no folder {path.parent}")
    temporary = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            file.write(payload)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _why_unreadable(path: FilePath, error: Exception) -> str:
    with open(path, "rb") as file:
        start = file.read(10)
        if len(start) < 10 and not any(start[4:8]):
            return f"is cut short: it has only {len(start)} bytes"
        if start[8:] != b'{"':
            return "is foreign: it is not a safetensors file"
        header_size, size = int.from_bytes(start[:8], "little"), os.fstat(file.fileno()).st_size
        needed = 8 + header_size
        if needed <= size:
            try:
                entries = json.loads(start[8:] + file.read(header_size - 2)).values()
                needed += max(entry.get("data_offsets", [0, 0])[1] for entry in entries)
            except (ValueError, AttributeError, TypeError, LookupError):
                return "is inconsistent: its header is damaged"
    if size < needed:
        return f"is cut short: it has {size} bytes, and needs at least {needed}"
    return f"is inconsistent: {error}"


@contextmanager
def reading(path: FilePath) -> Iterator[dict[str, Any]]:
    """The tree in a file, with NumPy arrays. A fault met while it is interpreted is the file's."""
    from safetensors import SafetensorError, safe_open

    open(path, "rb").close()  # The system's own error for a missing file or a folder.
    try:
        with safe_open(os.fspath(path), framework="numpy") as file:
            header = file.metadata() or {}
            if header.get("format") != "nn_xp":
                raise FormatError(f"{path} is foreign: a safetensors file, but not one of nn_xp")
            version = int(header["format_version"])
            if version > FORMAT_VERSION:
                raise FormatError(
                    f"{path} is from a newer format: it has version {version}, and this nn_xp "
                    f"reads up to {FORMAT_VERSION}. Upgrade nn_xp"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        has_checksum = version > 1 or "checksum" in header
        if has_checksum and header["checksum"] != _checksum(header, tensors):
            raise FormatError(f"{path} is inconsistent: it does not match its checksum")
        tree = json.loads(
            header["contents"],
            object_hook=lambda node: tensors[node["$tensor"]] if "$tensor" in node else node,
        )
        upgrade(tree, version)
        yield tree
    except FormatError:
        raise
    except SafetensorError as error:
        raise FormatError(f"{path} {_why_unreadable(path, error)}") from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FormatError(f"{path} is inconsistent: {fault}") from None
