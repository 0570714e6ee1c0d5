"""A run that keeps itself in a file."""

import time
from pathlib import Path

import numpy as np

from ..backend import Array, backend_of, precision_of
from ..checks import as_array, number, unexpected
from ..network import MLP
from ..result import Result, Stop
from . import archive
from .archive import FilePath
from .networks import load_result, save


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
