"""The estimators' settings, as scikit-learn's `get_params` sees them."""

import re
from textwrap import indent
from typing import Any, TypeVar

import numpy as np

from ..backend import Array
from ..checks import choices, number, unexpected, whole_number
from ..tabular.encoders.numeric import KINDS
from ..tabular.recipes import RECIPES
from ..tabular.recipes.settings import Settings

T = TypeVar("T")
_ENCODINGS = ("auto", *KINDS)

# The part of the estimators' docstrings that they share.
_SETTINGS = """
hidden_layer_sizes: The widths of the hidden layers. By default three of 96, and more for
    large data or many outputs. Full-batch solvers have smaller ones. Without it and
    `activation`, a "bayesian" regressor may choose a Gaussian process.
activation: A name that `nn_xp.MLP` takes, "logistic", or an `Activation`. By default "relu"
    in the first layer and then "silu", or smooth ones for full-batch solvers.
solver: "adam" suits most tables, and "bayesian" a few hundred rows of a smooth function. The
    others are "sgd", and the full-batch "lbfgs", "cg", "rprop" and "lm".
alpha: The L2 strength on the weights, which is divided by the number of rows. By default 0,
    or 1e-4 for "lbfgs", "cg" and "rprop".
batch_size: The rows in a step of "adam" or "sgd". By default about 96, and up to 512. On a
    GPU "adam" doubles it from 5,000 training rows, unless `max_iter` is set.
learning_rate_init: The peak of a warm-up and cosine schedule; by default about 0.02. A rate
    that you set is used as it is by `partial_fit` and by a warm start, so lower it first.
max_iter: The epochs, which the schedule spans, or a full-batch solver's most steps. By
    default about 1,750 steps of "adam" or "sgd", and 300 of the others.
tol: A full-batch solver ends once no entry of the gradient exceeds this. By default 1e-10.
momentum: Nesterov's, for "sgd". By default 0.9.
weight_decay: The decoupled decay of "adam". By default 0.04.
dropout: The share of hidden units that "adam" or "sgd" drops for each row. By default 0.
shuffle: Whether each epoch takes the rows in a new order.
early_stopping: Whether each network holds out rows of its own, which choose the epoch and
    give a regressor its intervals. By default it does from six rows on, unless "bayesian".
validation_fraction: The share of the rows that a network holds out, up to 20,000 rows.
n_iter_no_change: End the run after this many epochs with no gain on those rows. Without it
    and `max_iter`, the run ends once it overfits.
n_networks: How many networks are trained and averaged. By default 8; 3 from 30,000 rows or
    for "bayesian"; 1 for wide sparse data or above two million parameters. On a GPU most large
    tables keep 8. Above 8, "adam" tries another recipe with each 8, and keeps the best mix.
time_limit: The most seconds for `fit`, which then returns the best model so far. Reading and
    encoding the table, one epoch and the intervals always take their time.
encoding: "robust" scales by quantiles, clips softly, and adds bins and a linear skip.
    "standard" scales by the mean and deviation alone. None leaves `X` and `y` as they are.
    "auto" is "robust" for "adam" and "sgd", and otherwise "standard".
categorical_features: The columns whose numbers are codes, as names, places or a mask. Text
    and categorical types are found without it.
monotonic_cst: For each column, 1 if predictions may only rise with it, -1 if they may only fall,
    and 0 for neither; or a dict of some columns by name. It is for "adam" and "sgd", and for
    numeric targets or two classes, where it constrains the probability of `classes_[1]`.
warm_start: Whether the next `fit` starts from the weights, at a tenth of the default rate. It
    keeps the scaling, learns new levels, and keeps the weights if no epoch validates better. A
    Bayesian fit also starts from its hyperparameters, so that one more row costs little.
device: A GPU to train on, such as "cuda", which also predicts large tables where it is usable.
    By default, where `X` is.
random_state: An integer or a `RandomState`, which fixes the whole fit.
verbose: Whether to show a progress bar.
"""


def with_settings(estimator: type[T]) -> type[T]:
    """Put the shared settings into a class's docstring, where it says `Args:`."""
    estimator.__doc__ = re.sub(
        r"(?m)^( *)Args:\n",
        lambda found: found[0] + indent(_SETTINGS.lstrip(), found[1] + "    "),
        estimator.__doc__ or "",
    )
    return estimator


class CheckedSettings(Settings):
    def _check_settings(self) -> None:
        if self.solver not in RECIPES:
            raise unexpected("solver", choices(RECIPES), repr(self.solver))
        if self.encoding not in _ENCODINGS:
            raise unexpected("encoding", f"one of {_ENCODINGS}", repr(self.encoding))
        for name in dict.fromkeys(name for recipe in RECIPES.values() for name in recipe.honours):
            value = getattr(self, name)
            solvers = [solver for solver, recipe in RECIPES.items() if name in recipe.honours]
            is_given = value not in (0, "auto") if np.isscalar(value) else value is not None
            if is_given and self.solver not in solvers:
                expected = f"None with solver={self.solver!r} (it is for {', '.join(solvers)})"
                raise unexpected(name, expected, repr(value))
        for name in "max_iter", "n_iter_no_change", "n_networks":
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        if self.batch_size not in (None, "auto"):
            whole_number("batch_size", self.batch_size)
        if self.alpha is not None:
            number("alpha", self.alpha)
        for name in "learning_rate_init", "time_limit":
            if getattr(self, name) is not None:
                number(name, getattr(self, name), positive=True)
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

    def _directions(self, names: list[Any] | None, width: int) -> Array:
        """`monotonic_cst` as a number for each column."""
        given = self.monotonic_cst
        if given is None:
            return np.zeros(width, np.int64)
        if hasattr(given, "keys"):  # A dict or a Series.
            given, names = dict(given), names or list(range(width))
            if strangers := [name for name in given if name not in names]:
                raise unexpected("monotonic_cst", "columns of X", f"none named {strangers}")
            given = [given.get(name, 0) for name in names]
        if (listed := np.asarray(given, dtype=object)).shape != (width,):
            expected = f"a dict, or an entry for each of {width} columns"
            raise unexpected("monotonic_cst", expected, f"shape {listed.shape}")
        if others := [each for each in listed.tolist() if each not in (-1, 0, 1)]:
            raise unexpected("monotonic_cst", "-1, 0 or 1", repr(others[0]))
        return listed.astype(np.int64)
