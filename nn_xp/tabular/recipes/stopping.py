"""Train a stack by minibatches, and keep the epoch that validates best."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ...backend import Array, to_numpy
from ...fitting.early_stopping import EarlyStopping
from ...fitting.epochs import DivergenceError
from ...fitting.optimizers import Adam, Optimizer, projected
from ...fitting.training import train
from ...layers import BoundGatedDense, Dense, GatedDense
from ...network import Sequential
from ...objective import Objective
from ...result import Result, Stop
from ..deadline import NEVER, Deadline

# Averaging networks cancels some of their overfitting, so the mean is at its best later than they
# are. Their loss may rise by this share of its least, or of what training gained if that is less.
_TOLERANCE = 0.04
_CHANCE = 2.0  # The best of many epochs gains about this many rows' loss by luck.
# As shares of the epochs: the shortest run, and how long it waits for the loss to come back.
_LEAST, _PATIENCE = 0.25, 0.1
GATE_DECAY = 0.96  # Added to the weight decay of the gates, so that those of idle inputs vanish.


def _stopping(validation: Objective, params: Array, epochs: float) -> EarlyStopping:
    """For the members' mean loss: one epoch for all is chosen from many more rows than each's."""
    first = float(to_numpy(validation.replace(l2=0.0).value(params)).mean())
    # Shares of a loss mean something only if a perfect fit has none, unlike that of counts.
    output, data = validation.cost.output, validation.data
    unit = {None: abs(first), "sigmoid": 1.0}.get(output, 0.0)  # Or one nat.
    return EarlyStopping(
        validation.device,
        params,
        baseline=first,
        patience=_PATIENCE * epochs,
        min_iterations=_LEAST * epochs,
        min_delta=unit * min(0.5, _CHANCE / data.count / (data.members or 1)),
        tolerance=_TOLERANCE * (output in (None, "sigmoid")) * (len(params) > 1),
    )


def train_to_the_best(
    objective: Objective,
    params: Array,
    validation: Objective | None,
    optimizer: Optimizer,
    may_stop: bool,
    deadline: Deadline = NEVER,
    bounds: Array = None,
    **options: Any,
) -> Result:
    """`train`, with a moving average. The starting `params` stay if no epoch validates better."""
    in_time, optimizer = deadline.callback(), projected(optimizer, bounds)
    if validation is None:
        return train(objective, params, optimizer, callback=in_time, **options)
    stopping = _stopping(validation, params, options["epochs"] if may_stop else math.inf)

    def stop(result: Result) -> Stop | None:
        loss = float(result.history["validation_loss"][-1].mean())
        stopping.update(result.state["average"], loss, result.iterations)
        if stopping.should_stop(result.iterations):
            return Stop.PATIENCE
        return in_time(result) if in_time else None

    try:
        result = train(
            objective, params, optimizer, validation=validation, callback=stop, **options
        )
    except DivergenceError as error:
        # With an `exp` output, overfitting can end in an overflow. That too is a time to stop.
        result = replace(vars(error)["result"], stopped=Stop.PATIENCE)
        if not (may_stop and result.iterations and objective.cost.output == "exp"):
            raise
    return replace(result, params=stopping.params)


def rate_multiplier(columns: int) -> float:
    """Adam moves each weight equally fast, so many columns together would move a unit too far."""
    return min(1.0, math.sqrt(64 / columns))


def train_with_gates(
    objective: Objective,
    params: Array,
    validation: Objective | None,
    optimizer: Optimizer,
    gates: Array,
    rates: Array,
    gate_decay: float = GATE_DECAY,
    bounds: Array = None,
    **options: Any,
) -> Result:
    """Each input has a learnt scale, its gate, and a multiplier of the rate. Both are folded in."""
    net, device = objective.net, objective.checked(params)[0]
    first, *rest = net.sequence
    assert isinstance(first, Dense)
    assert isinstance(optimizer, Adam)
    gated = GatedDense(first.width, first.activation, gates, rates)
    net = Sequential(net.n_inputs, [gated, *rest], net.output)
    layer = net.chain[0]
    assert isinstance(layer, BoundGatedDense)
    decays = np.full((1, net.n_params), optimizer.weight_decay)
    decays[:, layer.gates.start : layer.gates.stop] += gate_decay
    optimizer = replace(optimizer, weight_decay=decays)
    if bounds is not None:  # A negative gate would turn its weights' signs around.
        of_gates = np.repeat([[0], [np.inf]], layer.gates.rows, axis=1)
        options["bounds"] = np.insert(bounds, [layer.gates.start] * layer.gates.rows, of_gates, 1)
    with device.active():
        params = layer.unfold(device, params)
        validation = validation and validation.replace(net=net)
        result = train_to_the_best(
            objective.replace(net=net), params, validation, optimizer, **options
        )
        return replace(
            result, net=objective.net, params=layer.fold(device, result.params), state={}
        )
