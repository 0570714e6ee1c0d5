"""Write a file where `open(path, "wb")` would, and as safely as the place allows."""

import errno
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

# Why a file that may be written cannot be replaced: its folder is read-only, its owner is another,
# or it is mounted by itself, as in a container.
_IRREPLACEABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EINVAL, errno.ENOTSUP, errno.EBUSY)


def require_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path.name}: there is no folder {path.parent}")


def write_bytes(name: str, payload: bytes) -> None:
    if not os.path.basename(name):  # A `Path` would drop the slash.
        raise IsADirectoryError(f"cannot save to {name!r}: it names a folder")
    require_folder(path := Path(name))
    if not path.exists():
        _replace(path.resolve(), payload, None)
    elif not path.is_file():  # A pipe or a device.
        path.write_bytes(payload)
    else:
        _open_as_it_is(path).close()  # A rename would not ask for the file's permission.
        try:
            _replace(path.resolve(), payload, path.stat())
        except OSError as error:
            if error.errno not in _IRREPLACEABLE:
                raise
            _overwrite(path, payload)


def _open_as_it_is(path: Path) -> BinaryIO:
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC))


def _write_through(file: BinaryIO, payload: bytes) -> None:
    file.write(payload)
    file.flush()
    os.fsync(file.fileno())


def _replace(path: Path, payload: bytes, old: os.stat_result | None) -> None:
    temporary = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.tmp")
    mode = 0o600 if old else 0o666  # Nobody may open it before it has the old file's permissions.
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old:
                new = temporary.stat()
                if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
                    os.chown(temporary, old.st_uid, old.st_gid)
                shutil.copystat(path, temporary)
            _write_through(file, payload)
        temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def _overwrite(path: Path, payload: bytes) -> None:
    """The part past the old end goes first, so that a full disk leaves the old bytes whole."""
    size = path.stat().st_size
    try:
        with _open_as_it_is(path) as file:
            file.seek(size)
            _write_through(file, payload[size:])
    except BaseException:
        os.truncate(path, size)
        raise
    with _open_as_it_is(path) as file:
        file.truncate(len(payload))
        _write_through(file, payload[:size])
