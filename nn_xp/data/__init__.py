"""Where an objective's rows come from."""

from .arrays import ArrayData, LazyRows
from .base import Batch, Data, Step, StepData
from .streams import StreamData

__all__ = ["ArrayData", "Batch", "Data", "LazyRows", "Step", "StepData", "StreamData"]
