"""A network and its run as a tree of JSON values and arrays."""

from typing import Any

from ..backend import Array
from ..checks import as_array, require_finite, require_params, unexpected, whole_number
from ..gaussian_process import KernelPosterior, has_kernel
from ..network import Sequential
from ..posterior import Posterior
from ..result import Result, Stop
from .custom import Custom
from .faults import require_tensor
from .parts import from_tree, to_tree


def checked_network(net: Sequential, params: Array) -> Array:
    """The parameters as an array, if the two make a model."""
    if not isinstance(net, Sequential):
        raise unexpected("net", "an MLP or a Sequential", type(net).__name__)
    params = as_array("params", params)
    require_params(params, net.n_params)
    require_finite("params", params)
    return params


def pack(net: Sequential, params: Array | Result) -> dict[str, Any]:
    run = params if isinstance(params, Result) else None
    params = checked_network(net, run.params if run else params)
    if run and run.net != net:
        raise unexpected("params", f"a Result of {net}", f"one of {run.net}")
    tree = {"net": to_tree(net), "params": params}
    if run:
        tree["run"] = {"history": run.history, "stopped": run.stopped.name, "state": run.state}
    if run and run.posterior:
        tree["posterior"] = run.posterior.arrays()
    return tree


def unpack(tree: dict[str, Any], custom: Custom) -> Result:
    net, params = from_tree(tree["net"], custom), tree["params"]
    custom.require_unambiguous()
    require_tensor("params", params, *params.shape, kinds="fiub")
    checked_network(net, params)
    if "run" not in tree:
        return Result(net, params)

    history, state = tree["run"]["history"], tree["run"]["state"]
    iterations = len(history["loss"])
    for name, rows in history.items():
        is_blank = not iterations and rows.ndim == 1  # A run with no epochs knows no stack yet.
        require_tensor(name, rows, iterations, *(() if is_blank else params.shape[:-1]))
    _require_state(state, params.shape)
    posterior = _posterior_in(tree["posterior"], net, params.shape) if "posterior" in tree else None
    return Result(net, params, history, Stop[tree["run"]["stopped"]], state, posterior)


def _require_state(state: dict[str, Any], shape: tuple[int, ...]) -> None:
    """The rest is the method's own, which checks it when it resumes."""
    for name in {"params", "average"} & set(state):
        require_tensor(name, state[name], *shape)
    for name in "steps", "split_seed":
        whole_number(name, state.get(name, 0), least=0)


def _posterior_in(arrays: dict[str, Array], net: Sequential, shape: tuple[int, ...]) -> Posterior:
    stack, (inputs, outputs) = shape[:-1], net.ends
    shapes: dict[str, Any] = {"factor": (*shape, None), "relevance": (*stack, inputs)}
    shapes |= {"params": shape, "scale": shape, "centre": (*stack, 1 + inputs)}
    if has_kernel(net):
        width = net.chain[0].fan_out
        shapes |= {"factor": (*stack, width, width // outputs), "scale": (*stack, outputs)}
    if arrays["noise"].ndim > len(stack):
        shapes["noise"] = (*stack, outputs)
    for name, array in arrays.items():
        require_tensor(name, array, *shapes.get(name, stack))
    return (KernelPosterior if has_kernel(net) else Posterior)(net, **arrays)
