"""Where an objective's rows come from."""

from .arrays import ArrayData
from .base import Batch, Data, LazyRows, Totals
from .reading import Reader
from .streams import StreamData

__all__ = ["ArrayData", "Batch", "Data", "LazyRows", "Reader", "StreamData", "Totals"]
