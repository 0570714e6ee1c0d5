"""A network as an ONNX model. The graph is a trace of the one forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..backend import Array, NoBuffers, precision_of, to_numpy
from ..backprop import forward
from ..checks import unexpected
from ..network import Sequential
from ..outputs import outputs
from .results import checked_network

if TYPE_CHECKING:
    from onnx import ModelProto


def to_onnx(net: Sequential, params: Array) -> "ModelProto":
    """An ONNX model that computes `net(params, x)`. It needs the extra `onnx`.

    Args:
        net: The network. Your own activations and layers are exported, if written with `xp`.
        params: `(n_params,)` or `(members, n_params)`. The model has their float type.

    Returns:
        A model with the input `x`, `(rows, inputs)`, and the output `y`: `(rows, outputs)`, or
            `(members, rows, outputs)` for a stack.

    Examples:
        >>> import onnxruntime
        >>> model = nn.to_onnx(nn.MLP((2, 1)), np.array([0.5, 1.0, 2.0]))
        >>> session = onnxruntime.InferenceSession(model.SerializeToString())
        >>> session.run(["y"], {"x": np.ones((1, 2))})
        [array([[3.5]])]
    """
    params = to_numpy(checked_network(net, params))
    require_traceable(net)
    from ..backend.onnx import TRACER, Port, argument, model_of, trace_context

    tracer, (*stack, _) = TRACER.at(precision_of(params) or "float64"), params.shape
    x, work = argument(tracer.precision, net.n_inputs), NoBuffers(tracer, tuple(stack), 0)
    with trace_context():
        tape = forward(work, net.chain, tracer.floats(params), tracer.with_ones(x))
        y = tracer.floats(outputs(work, net.output, tape[-1].a))
    return model_of(
        {"x": Port(x, (None, net.n_inputs), "The network's inputs")},
        {"y": Port(y, (*stack, None, net.n_outputs), "The network's outputs")},
    )


def require_traceable(net: Sequential) -> None:
    """Name the missing extra, or an activation or a layer that a graph cannot hold."""
    try:
        from ..backend.onnx import TRACER, argument
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"to_onnx needs nn_xp's extra `onnx`: {error}") from error
    tracer, xp = TRACER.at("float64"), TRACER.xp
    for f, width in net.activations:
        if not f.is_built_in:
            with _naming(f"activation {f.name!r}"):
                f.value(xp, argument("float64", width)).unwrap_spox()
    for layer in net.leaves:
        if not layer.is_built_in:
            with _naming(f"layer {layer.name!r}"):
                params, inputs = (
                    tracer.zeros((net.n_params,)),
                    argument("float64", 1 + layer.fan_in),
                )
                layer.forward(NoBuffers(tracer, (), 0), params, inputs, None).a.unwrap_spox()


@contextmanager
def _naming(owner: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A user's function can do anything.
        expected = "functions of `xp` that the array API has, and no branch, for ONNX"
        raise unexpected(owner, expected, repr(error)) from error
