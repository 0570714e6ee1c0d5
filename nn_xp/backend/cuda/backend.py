"""What the pickles of version 0.2.0 name."""

from .device import gpu_device

gpu_backend = gpu_device
