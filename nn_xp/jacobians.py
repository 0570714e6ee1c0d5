"""Derivatives of the outputs, row by row: one backward pass for each output."""

from collections.abc import Iterator, Sequence

from .backend import Array
from .backprop import Pass
from .output import unsettle


def row_jacobians(
    state: Pass, layers: Sequence[Array], z: Array, slopes: Array, wrt: str
) -> Iterator[Array]:
    """For each output `k`, every row's derivative by the inputs or the parameters.

    `z` is the settled result of the forward pass in `state`. What is differentiated has the slope
    `slopes[..., k]` by `z[..., k]`.
    """
    backend, xp = state.backend, state.backend.xp
    slopes = slopes + backend.zeros(z.shape)  # A constant slope may be a Python float.
    for k in range(z.shape[-1]):
        seed = slopes * backend.eye(1, z.shape[-1], k)
        deltas = state.backward(layers, unsettle(backend, state.net.output, z, seed))
        if wrt == "inputs":
            yield backend.matmul(deltas[0], layers[0][..., 1:, :].mT)
        else:
            pairs = zip(state.inputs, deltas, strict=True)
            yield backend.flatten([xp.multiply(a[..., None], d[..., None, :]) for a, d in pairs])
