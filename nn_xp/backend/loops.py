"""Compile a trace into one pass over memory, with Numba."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from .tracing import Trace


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


def _source(trace: Trace, ndim: int) -> str:
    count = len(trace.is_scalar)
    arrays = [k for k in range(count) if not trace.is_scalar[k]]
    lines = [(0, f"def loop({', '.join(f'a{k}' for k in range(count))}):")]
    lines += [(1, f"x{k} = real(a{k})") for k in range(count) if trace.is_scalar[k]]
    lines += [(1, "n = a0.shape[-1]")]
    lines += [(1 + axis, f"for i{axis} in range(a0.shape[{axis}]):") for axis in range(ndim - 1)]
    for k in arrays:
        # A row is made from its address, since Numba vectorises only what it knows is contiguous.
        offset = "".join(f" + i{axis} * a{k}.strides[{axis}]" for axis in range(ndim - 1))
        lines += [(ndim, f"row{k} = carray(pointer(intp(a{k}.ctypes.data){offset}), n, real)")]
    lines += [(ndim, "for j in range(n):")]
    body = [f"x{k} = row{k}[j]" for k in arrays] + trace.lines
    body += [f"row{k}[j] = {name}" for k, name in enumerate(trace.results)]
    lines += [(ndim + 1, line) for line in body] + [(1, f"return {len(trace.results)}")]
    return "\n".join("    " * depth + line for depth, line in lines)


def compile_loop(trace: Trace, precision: str, ndim: int) -> Callable[..., int]:
    """A function that writes the results into its leading arguments, and returns their number."""
    scope: dict[str, Any] = {
        "real": getattr(np, precision),
        "intp": np.intp,
        "carray": numba.carray,
        "pointer": _pointer,
        "sqrt": math.sqrt,
        "inf": math.inf,
        "nan": math.nan,
    }
    exec(_source(trace, ndim), scope)
    array = numba.types.Array(getattr(numba, precision), ndim, "A", readonly=True)
    signature = tuple(numba.float64 if is_scalar else array for is_scalar in trace.is_scalar)
    # No fastmath: it would reorder operations and lose NaN.
    loop: Callable[..., int] = numba.njit(signature, nogil=True, error_model="numpy")(scope["loop"])
    return loop
