"""Record a function that is written in ordinary array operations, such as a user's layer.

`graph` calls it on stand-ins that note each operation, `lowering` runs those notes as an engine's
own operations, and `kernel` checks that they do what the function does.
"""

from .composites import Composites
from .graph import OPERATORS
from .kernel import TracedKernel

__all__ = ["OPERATORS", "Composites", "TracedKernel"]
