"""Saving and loading networks and runs."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..activations import Activation
from ..backend import Array, backend_named
from ..checks import as_array, require_finite, require_params, unexpected
from ..network import MLP
from ..posterior import Posterior
from ..result import Result, Stop, map_arrays
from . import archive
from .archive import FilePath, FormatError


def save(path: FilePath, net: MLP, params: Array | Result) -> None:
    """Write a network and its parameters. A crash or a full disk leaves the old file whole.

    A `Result` in place of the parameters adds its history, its error bars and the state that is
    needed to go on. `load_result` reads those.
    """
    archive.write(path, pack(net, params))


def load(
    path: FilePath, device: str = "cpu", activations: Iterable[Activation] = ()
) -> tuple[MLP, Array]:
    """Read `(net, params)`. A file holds no code, so pass its custom `activations`."""
    backend, result = backend_named(device), load_result(path, activations=activations)
    return result.net, backend.move(result.params)


def load_result(
    path: FilePath, device: str = "cpu", activations: Iterable[Activation] = ()
) -> Result:
    """Read all that a file holds, as a `Result` that `train` or `minimize` can go on from."""
    backend = backend_named(device)
    with archive.reading(path) as tree:
        if "estimator" in tree:
            raise FormatError(f"{path} holds an estimator: open it with nn_xp.sklearn.load")
        result = unpack(tree, activations)
    return result.moved(backend.move)


def pack(net: MLP, params: Array | Result) -> dict[str, Any]:
    if not isinstance(net, MLP):
        raise unexpected("net", "an MLP", type(net).__name__)
    run = params if isinstance(params, Result) else None
    if run and run.net != net:
        raise unexpected("params", f"a Result of {net}", f"one of {run.net}")
    params = as_array("params", run.params if run else params)
    require_params(params, net.n_params)
    require_finite("params", params)
    names = [f.name if f.is_built_in else {"custom": f.name} for f in (*net.activation, net.output)]
    tree = {"net": {"sizes": net.sizes, "activations": names}, "params": params}
    if run:
        tree["run"] = {"history": run.history, "stopped": run.stopped.name, "state": run.state}
    if run and run.posterior:
        tree["posterior"] = run.posterior.arrays()
    return tree


def unpack(tree: dict[str, Any], activations: Iterable[Activation]) -> Result:
    custom = {f.name: f for f in activations}
    functions = []
    for entry in tree["net"]["activations"]:
        if isinstance(entry, dict) and entry["custom"] not in custom:
            name = entry["custom"]
            raise FormatError(
                f"the file uses the custom activation {name!r}: pass it in activations="
            )
        functions.append(custom[entry["custom"]] if isinstance(entry, dict) else entry)
    net, params = MLP(tree["net"]["sizes"], functions[:-1], functions[-1]), tree["params"]
    require_params(params, net.n_params)
    require_finite("params", params)
    if "run" not in tree:
        return Result(net, params)

    run, posterior = tree["run"], None
    stack, iterations = params.shape[:-1], len(run["history"]["loss"])
    for name, rows in run["history"].items():
        _require_shape(name, rows, (iterations, *stack) if iterations else rows.shape)
    shaped_like_params = {key: run["state"].get(key) for key in ("params", "average", "moments")}
    map_arrays(lambda array: _require_shape("state", array, params.shape), shaped_like_params)
    if "posterior" in tree:
        posterior = Posterior(net, **tree["posterior"])
        shapes = {"params": params.shape, "root": (*params.shape, posterior.root.shape[-1])}
        shapes["relevance"] = (*stack, net.sizes[0])
        if posterior.noise.shape != stack:
            shapes["noise"] = (*stack, net.sizes[-1])
        for name, array in posterior.arrays().items():
            _require_shape(name, array, shapes.get(name, stack))
    return Result(net, params, run["history"], Stop[run["stopped"]], run["state"], posterior)


def _require_shape(name: str, array: Array, shape: tuple[int, ...]) -> None:
    if np.shape(array) != shape:
        raise unexpected(name, f"shape {shape}", f"shape {np.shape(array)}")
