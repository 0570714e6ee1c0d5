"""The file format, checkpoints, and export to ONNX."""

from .checkpoints import Checkpoint
from .export import to_onnx
from .faults import FormatError
from .networks import load, load_result, save

__all__ = ["Checkpoint", "FormatError", "load", "load_result", "save", "to_onnx"]
