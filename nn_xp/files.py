"""Saving and loading networks and runs."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from . import archive
from .activations import Activation
from .archive import FilePath, FormatError
from .backend import Array, backend_named, backend_of, precision_of
from .checks import as_array, number, require_finite, require_params, unexpected
from .network import MLP
from .posterior import Posterior
from .result import Result, Stop, map_arrays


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
        shapes = {"params": params.shape, "root": (*params.shape, net.n_params)}
        for name, array in posterior.arrays().items():
            _require_shape(name, array, shapes.get(name, stack))
    return Result(net, params, run["history"], Stop[run["stopped"]], run["state"], posterior)


def _require_shape(name: str, array: Array, shape: tuple[int, ...]) -> None:
    if np.shape(array) != shape:
        raise unexpected(name, f"shape {shape}", f"shape {np.shape(array)}")


class Checkpoint:
    """Keeps a run in one file. Pass it to `train` or `minimize` as `checkpoint=`.

    It is written after the first iteration, then after those that end at least `seconds` after
    the last write, and when the run ends or is interrupted.
    """

    def __init__(self, path: FilePath, seconds: float = 60.0) -> None:
        self.path, self.seconds = Path(path), number("seconds", seconds)
        self._due = time.monotonic()

    def resume(self, net: MLP, params: Array) -> Result:
        """The run in the file, on the device of `params`; without a file, a new run from them."""
        if not self.path.exists():
            return Result(net, params)
        result = load_result(self.path, activations=(*net.activation, net.output))
        params = as_array("params", params)
        wanted = f"{net} in {precision_of(params)}, shape {tuple(params.shape)}"
        found = f"{result.net} in {precision_of(result.params)}, shape {result.params.shape}"
        if wanted != found:
            raise unexpected(str(self.path), f"a run of {wanted}", f"one of {found}")
        return result.moved(backend_of(params).move)

    def begin(self, start: Result) -> None:
        if not self.path.exists():
            return
        with archive.reading(self.path) as tree:
            saved = tree.get("run", {}).get("history", {}).get("loss")
        if saved is None or not np.array_equal(saved, start.history["loss"][: len(saved)]):
            raise FileExistsError(
                f"this run would overwrite another in {self.path}: start from "
                "checkpoint.resume(net, params), or delete the file"
            )

    def offer(self, result: Result) -> None:
        if result.stopped is not Stop.RUNNING or time.monotonic() >= self._due:
            if result.iterations:  # A run that did nothing must not replace one that did.
                save(self.path, result.net, result)
            self._due = time.monotonic() + self.seconds
