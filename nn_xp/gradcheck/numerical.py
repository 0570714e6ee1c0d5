"""Objectives and plain functions as subjects of differences, and the numerical gradient."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from ..backend import HOST, Array, Device, to_numpy
from ..checks import number, unexpected
from ..objective import Evaluator, Function, Objective
from .differences import Differences, norm


def in_float64(device: Device) -> Device:
    """Differences in float32 keep two or three digits at best."""
    return device.at("float64") if device.widest == "float64" else HOST


def _stack_size(objective: Objective, device: Device) -> int:
    """How many parameter vectors to evaluate at once, in bounded memory."""
    net, rows = objective.net, min(int(objective.data.whole.rows), 64)
    return max(1, min(device.chunk_size, 2**22) // (net.n_params + rows * net.entries_per_row))


def of_objective(objective: Objective) -> Differences:
    device, most = objective.device, _stack_size(objective, objective.device)
    evaluator = lru_cache(3)(lambda members: Evaluator(objective, device, (members,)))

    def values(points: Iterable[Array]) -> Array:
        points, found = iter(points), []
        while stack := list(islice(points, most)):
            found.append(to_numpy(evaluator(len(stack)).value(device.floats(np.stack(stack)))))
        return np.concat(found)

    return Differences(values)


def of_function(function: Function, device: Device, start: Array) -> Differences:
    def outputs(point: Array) -> tuple[Array, ...]:
        try:
            return function.outputs(device.floats(point))
        except (ArithmeticError, ValueError):  # A step has left its domain, as for `math.log`.
            return (math.nan,)

    function.outputs(device.floats(start))  # Here an error is the function's own.
    is_float32 = _is_float32(lambda point: np.hstack(outputs(point)), start)
    eps = (device.at("float32") if is_float32 else device).eps
    return Differences(lambda points: np.array([outputs(each)[0] for each in points]), 1e-3, eps)


def _is_float32(outputs: Callable[[Array], Array], start: Array) -> bool:
    """Whether a function's values are all float32, or it jumps where float32 rounds up.

    The jump shows float32 work that goes on in float64, such as a loss with a penalty added.
    """
    rng, values = np.random.default_rng(0), []
    for share in np.geomspace(1e-3, 1, 6):
        low = np.float32(start + share * np.where(start, start, 1) * rng.random(start.size))
        gap = np.spacing(low).astype(float)
        a, b, c = (outputs(low + part * gap) for part in (0.497, 0.499, 0.501))
        if norm(c - b) > 100 * norm(b - a) + 1e-10 * norm(b):
            return True
        values.append(b[0])
    return np.array_equal(values, np.array(values, np.float32), equal_nan=True)


def numerical_gradient(
    objective: Objective | Callable[[Array], Any], params: Array, step: float | None = None
) -> Array:
    """The gradient by central differences, taken in float64 and in chunks of parameters.

    It costs two evaluations for each parameter, or more where it searches for the step. To test a
    gradient, `check_gradient` is quicker.

    Args:
        objective: An `Objective`, or any `function(params)` that returns its value or
            `(value, gradient)`.
        params: `(n_params,)` or `(members, n_params)`. The result has their shape.
        step: How far each parameter is moved to either side. By default it is 6e-6 for an
            `Objective`, and for a function it is searched for, parameter by parameter.

    Examples:
        >>> objective = nn.Objective(nn.MLP((1, 1)), [[0.0], [1.0]], [1.0, 3.0])
        >>> nn.numerical_gradient(objective, [0.0, 0.0]).round(6)
        array([-2. , -1.5])
        >>> nn.numerical_gradient(lambda p: p @ p, [1.0, 2.0]).round(6)
        array([2., 4.])
    """
    step = None if step is None else number("step", step, positive=True)
    if not isinstance(objective, Objective) and not callable(objective):
        raise unexpected("objective", "an Objective or a function", type(objective).__name__)
    subject = objective if isinstance(objective, Objective) else Function(objective)
    with subject.comm.guarded(params):
        device, params = subject.checked(params)
        precise = in_float64(device)
        with device.active():
            stack = device.xp.reshape(params, (-1, params.shape[-1]))
            gradients = [
                precise.floats(_of_each_entry(subject, device, HOST.floats(stack[i, :]), step))
                if isinstance(subject, Function)
                else _in_chunks(subject.member(i), precise, stack[i, :], step or 6e-6)
                for i in range(stack.shape[0])
            ]
            return device.floats(precise.xp.reshape(precise.xp.stack(gradients), params.shape))


def _in_chunks(objective: Objective, device: Device, params: Array, step: float) -> Array:
    xp, size = device.xp, objective.net.n_params
    chunk = -(-size // -(-2 * size // _stack_size(objective, device)))  # They are equally long.
    evaluator, slopes = Evaluator(objective, device, (2 * chunk,)), []
    copies = xp.broadcast_to(device.floats(params), (2 * chunk, size))
    shifts = (device.eye(2 * chunk, chunk) - device.eye(2 * chunk, chunk, -chunk)) * step
    for start in range(0, size, chunk):
        stop = min(start + chunk, size)
        moved = copies[:, start:stop] + shifts[:, : stop - start]
        values = evaluator.value(xp.concat([copies[:, :start], moved, copies[:, stop:]], axis=1))
        slopes.append((values[:chunk] - values[chunk:]) / (2 * step))
    return xp.concat(slopes)[:size]


def _of_each_entry(function: Function, device: Device, point: Array, step: float | None) -> Array:
    subject = of_function(function, device.at(device.widest), point)
    entries, one = np.arange(point.size)[:, None], np.ones((1, 1))
    if step is None:
        return np.concat([subject.slopes(point, i, one, 1e-6).values for i in entries])
    changes = [np.subtract(*subject.around(point, i, one, step)) for i in entries]
    return np.concat(changes) / (2 * step)
