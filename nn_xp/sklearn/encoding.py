"""The names by which pickles of release 0.1.0 know its classes. `files.migrations` reads them."""

from typing import Any, NamedTuple


class Encoder:
    pass


class TargetScale(NamedTuple):
    centre: Any
    scale: Any
    is_vector: bool
