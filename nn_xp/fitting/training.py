"""Minibatch training."""

from collections.abc import Sequence
from dataclasses import is_dataclass
from functools import partial

from ..backend import Array
from ..checks import number, per_member, unexpected, whole_number
from ..files import Checkpoint
from ..objective import Objective, backpropagation
from ..result import Result, Stop
from .checkpointing import Callback
from .driver import Run, Validation
from .epochs import DivergenceError, Epochs
from .history import History
from .optimizers import Optimizer
from .step import Recipe
from .trainable import Trainable


def train(
    objective: Objective,
    params: Array | Result,
    optimizer: Optimizer,
    *,
    epochs: int,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    dropout: float | Sequence[float] = 0.0,
    clip_norm: float | None = None,
    average: float = 0.0,
    trainable: Array = None,
    validation: Validation = None,
    patience: int | None = None,
    callback: Callback | None = None,
    checkpoint: Checkpoint | None = None,
    progress: bool | None = None,
) -> Result:
    """Train by minibatches.

    Args:
        objective: The network, its data and its cost.
        params: The start, `(n_params,)` or `(members, n_params)`. Or a `Result`, to go on bit for
            bit as if that run had never stopped.
        optimizer: `Adam(...)`, `SGD(...)` or your own `Optimizer`.
        epochs: How many to run in this call.
        batch_size: The rows in a step. None means all of them, or each batch of a stream.
        shuffle: Whether each epoch has a new order. A stream keeps its own.
        seed: Fixes the order, the dropout masks and the validation split.
        dropout: The share of hidden units that is dropped for each row, or a sequence with one
            for each member.
        clip_norm: The most that a step's gradient may measure, for each member.
        average: The decay per step, such as 0.99, of a moving average of the parameters, which is
            then what is validated and returned.
        trainable: Booleans, `(n_params,)`. Where they are false, parameters keep their bits.
        validation: `(x, y)`, `(x, y, sample_weight)`, an `Objective`, or the fraction of the rows
            to hold out. The result then has each member's parameters of the lowest cost there.
        patience: Stop after this many epochs without a lower validation cost.
        callback: Called with the `Result` after each epoch. To stop, it returns True or a `Stop`.
        checkpoint: A `Checkpoint`, to keep the run in a file.
        progress: Whether to show a bar. None shows one on a terminal when the run is long.

    Returns:
        The run. An exception that ends it, Ctrl-C included, has the finished epochs as `result`.

    Examples:
        >>> objective = nn.Objective(nn.MLP((1, 1)), [[0.0], [1.0]], [1.0, 3.0])
        >>> nn.train(objective, [0.0, 0.0], nn.Adam(0.1), epochs=300, batch_size=1).params.round(2)
        array([1., 2.])
    """
    if not isinstance(objective, Objective):
        found = "a function; use minimize or a Stepper" if callable(objective) else None
        raise unexpected("objective", "an Objective", found or type(objective).__name__)
    objective.require_own_methods()
    run = Run(
        objective,
        start=params,
        iterations=whole_number("epochs", epochs, least=0),
        unit="epochs",
        trainable=trainable,
        seed=seed,
        validation=validation,
        patience=patience,
        callback=callback,
        checkpoint=checkpoint,
        progress=progress,
        changes_state=False,
    )
    recipe = checked_recipe(
        objective, optimizer, batch_size, shuffle, seed, dropout, clip_norm, average
    )
    settings = dict(vars(recipe))
    if not is_dataclass(optimizer):  # Checkpoints and ranks compare a dataclass by its fields.
        settings["optimizer's attributes"] = (type(optimizer).__name__, *vars(optimizer).items())
    return run.go(settings, partial(Epochs.begin, recipe, callback is not None))


def train_one_epoch(objective: Objective, start: Result, recipe: Recipe) -> Result:
    """As `train` does it, but without the driver, which takes longer than a few steps do.

    It is for one process on the host, and for a start in the data's float type that needs no check.
    """
    device = objective.device.at(objective.data.precision or "float64")
    with device.active():
        trainable = Trainable(device, None, objective.net.n_params)
        epochs = Epochs.begin(recipe, False, objective, device, start, trainable)
        split = {"split_seed": start.state.get("split_seed", recipe.seed)}
        history = History(device, start, None, None, split)
        try:
            history.add(epochs.iterate(start.iterations, lambda fraction: None))
        except DivergenceError as error:
            vars(error)["result"] = start
            raise
        return epochs.finish(history.close(Stop.LIMIT))


def checked_recipe(
    objective: Objective,
    optimizer: Optimizer,
    batch_size: int | None,
    shuffle: bool,
    seed: int,
    dropout: float | Sequence[float],
    clip_norm: float | None,
    average: float = 0.0,
) -> Recipe:
    if not isinstance(optimizer, Optimizer):
        expected = "SGD(...), Adam(...) or an Optimizer; solvers go to minimize"
        raise unexpected("optimizer", expected, repr(optimizer))
    dropped = per_member("dropout", dropout, below=1)
    drops = any(dropped) if isinstance(dropped, tuple) else dropped > 0
    if drops and objective.gradient_function is not backpropagation:
        raise unexpected("dropout", "0 with a gradient other than backpropagation", dropout)
    if drops and objective.reads_derivatives:
        raise unexpected("dropout", f"0 with {objective.reads_derivatives}", dropout)
    layers = objective.net.leaves
    if drops and layers[1:] and not any(layer.has_dropout for layer in layers):
        raise unexpected("dropout", "0, as no hidden Dense layer has an activation", dropout)
    return Recipe(
        optimizer,
        None if batch_size is None else whole_number("batch_size", batch_size),
        bool(shuffle),
        seed,
        dropped,
        None if clip_norm is None else number("clip_norm", clip_norm, positive=True),
        number("average", average, below=1),
    )
