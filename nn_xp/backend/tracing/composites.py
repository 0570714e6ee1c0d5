"""Functions of the array API that are written in its others, for a namespace of stand-ins."""

import math
from types import SimpleNamespace
from typing import Any


class Composites:
    """The namespace has `maximum`, `minimum`, `sum`, `max` and `sqrt`, and its arrays operators."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def clip(self, x: Any, min: Any = None, max: Any = None) -> Any:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def min(self, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        return -self.max(-x, axis=axis, keepdims=keepdims)

    def mean(self, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        total = self.sum(x, axis=axis, keepdims=keepdims)
        return total / (math.prod(x.shape) // math.prod(total.shape))

    def var(self, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        centred = x - self.mean(x, axis, keepdims=True)
        return self.mean(centred * centred, axis, keepdims)

    def std(self, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        return self.sqrt(self.var(x, axis, keepdims))

    def vecdot(self, a: Any, b: Any, axis: int = -1) -> Any:
        return self.sum(a * b, axis=axis)

    def norm(self, x: Any, *, axis: Any = None, keepdims: bool = False) -> Any:
        return self.sqrt(self.sum(x * x, axis=axis, keepdims=keepdims))

    vector_norm = matrix_norm = norm

    @property
    def linalg(self) -> Any:
        return _Linalg(norm=self.norm, vector_norm=self.norm, matrix_norm=self.norm)


class _Linalg(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"it uses xp.linalg.{name}")
