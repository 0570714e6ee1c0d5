"""What the pickles of version 0.2.0 name."""

from .device import gpu_device as gpu_backend  # noqa: F401
