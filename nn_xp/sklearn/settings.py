"""The estimators' settings, as scikit-learn's `get_params` sees them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import numpy as np

from ..activations import Activation
from ..checks import choices, number, unexpected, whole_number
from ..fitting.solvers import LBFGS, ConjugateGradient, LevenbergMarquardt, Rprop, Solver
from ..tables.encoding import KINDS

T = TypeVar("T")

FULL_BATCH: dict[str, Solver] = {
    "lbfgs": LBFGS(),
    "cg": ConjugateGradient(),
    "rprop": Rprop(),
    "lm": LevenbergMarquardt(),
    "bayesian": LevenbergMarquardt(bayesian=True),
}
_SOLVERS = ("adam", "sgd", *FULL_BATCH)
_ENCODINGS = ("auto", *KINDS)

# The settings that only some solvers can honour.
_ONLY_FOR = {
    "batch_size": ("adam", "sgd"),
    "learning_rate_init": ("adam", "sgd"),
    "dropout": ("adam", "sgd"),
    "weight_decay": ("adam",),
    "momentum": ("sgd",),
    "tol": tuple(FULL_BATCH),
}


def chosen(setting: T | None, default: T) -> T:
    return default if setting is None or setting == "auto" else setting


@dataclass(repr=False, eq=False)
class Settings:
    """A setting that is None is chosen from the solver and the size of the data."""

    hidden_layer_sizes: int | Sequence[int] | None = None
    activation: str | Activation | None = None
    _: KW_ONLY
    solver: str = "adam"
    alpha: float | None = None
    batch_size: int | str | None = None
    learning_rate_init: float | None = None
    max_iter: int | None = None
    tol: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    dropout: float | None = None
    shuffle: bool = True
    early_stopping: bool | None = None
    validation_fraction: float = 0.125
    n_iter_no_change: int | None = None
    n_networks: int | None = None
    encoding: str | None = "auto"
    categorical_features: Any = "from_dtype"
    warm_start: bool = False
    device: str | None = None
    random_state: Any = None
    verbose: bool = False

    def _check_settings(self) -> None:
        if self.solver not in _SOLVERS:
            raise unexpected("solver", choices(_SOLVERS), repr(self.solver))
        if self.encoding not in _ENCODINGS:
            raise unexpected("encoding", f"one of {_ENCODINGS}", repr(self.encoding))
        for name, solvers in _ONLY_FOR.items():
            value = getattr(self, name)
            if value not in (None, 0, "auto") and self.solver not in solvers:
                expected = f"None with solver={self.solver!r} (it is for {', '.join(solvers)})"
                raise unexpected(name, expected, repr(value))
        for name in "max_iter", "n_iter_no_change", "n_networks", "batch_size":
            if (value := getattr(self, name)) is not None and (name, value) != (
                "batch_size",
                "auto",
            ):
                whole_number(name, value)
        if self.alpha is not None:
            number("alpha", self.alpha)
        if self.learning_rate_init is not None:
            number("learning_rate_init", self.learning_rate_init, positive=True)
        number("validation_fraction", self.validation_fraction, below=1, positive=True)
        if self.early_stopping not in (None, True, False):
            raise unexpected("early_stopping", "True, False or None", repr(self.early_stopping))

    def _declared(self, names: list[Any] | None, width: int) -> set[int]:
        """The columns that `categorical_features` names, by their places."""
        given = self.categorical_features
        if given is None or (isinstance(given, str) and given == "from_dtype"):
            return set()
        listed = np.asarray(given)
        if listed.ndim == 1 and listed.dtype == bool and len(listed) == width:
            return set(np.flatnonzero(listed).tolist())
        if listed.ndim == 1 and listed.dtype.kind in "iu" and (abs(listed + 0.5) < width).all():
            return set((listed % width).tolist())
        if listed.ndim == 1 and listed.dtype != bool and set(listed.tolist()) <= set(names or ()):
            return {(names or []).index(name) for name in listed.tolist()}
        expected = f"a list of names of X's columns, places below {width}, or a mask of that length"
        raise unexpected("categorical_features", expected, repr(given))
