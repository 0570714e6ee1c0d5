"""The file format, and checkpoints."""

from .archive import FormatError
from .checkpoints import Checkpoint
from .networks import load, load_result, save

__all__ = ["Checkpoint", "FormatError", "load", "load_result", "save"]
