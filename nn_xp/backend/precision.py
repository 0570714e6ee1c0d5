"""Whether a GPU's float32 products may use tensor cores."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Literal

_precision: ContextVar[str | None] = ContextVar("matmul_precision", default=None)


def matmul_precision(precision: Literal["exact", "tf32"]) -> AbstractContextManager[None]:
    """A context in which this thread's float32 products on a CUDA GPU have this precision.

    It changes nothing for float64, on a CPU, or for arrays of other libraries than CuPy.

    Args:
        precision: "tf32" lets large products use tensor cores, which round their factors to about
            three digits. "exact" keeps all digits, and is the default unless `CUPY_TF32=1` is set.

    Examples:
        >>> with nn.matmul_precision("tf32"):
        ...     nn.MLP((2, 1))([0.5, 1.0, 2.0], [[1, 1]])
        array([[3.5]])
    """
    if precision not in ("exact", "tf32"):
        raise ValueError(f"precision: expected 'exact' or 'tf32', found {precision!r}")
    return _at(precision)


@contextmanager
def _at(precision: str) -> Iterator[None]:
    token = _precision.set(precision)
    try:
        yield
    finally:
        _precision.reset(token)


def allows_tf32() -> bool:
    precision = _precision.get()
    return precision == "tf32" if precision else int(os.environ.get("CUPY_TF32") or 0) > 0
