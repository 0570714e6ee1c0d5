"""Finite differences: the numerical gradient, and the gradient check."""

import math
from dataclasses import dataclass

import numpy as np

from .backend import HOST, Array, Backend, to_numpy
from .checks import number
from .evaluation import Evaluator
from .objective import Objective

_DIRECTIONS = 3
_ATTEMPTS = 5
_FIRST_STEP = 1e-5
_JITTER = 1e-3


def _in_float64(backend: Backend) -> Backend:
    """Differences in float32 keep two or three digits at best."""
    return backend.at("float64") if backend.widest == "float64" else HOST


def _members(objective: Objective, params: Array) -> list[tuple[Objective, Array]]:
    if params.ndim == 1:
        return [(objective, params)]
    return [(objective.member(i), params[i, :]) for i in range(params.shape[0])]


def numerical_gradient(objective: Objective, params: Array, step: float | None = None) -> Array:
    """The flat gradient by central differences, taken in float64 and in chunks of parameters.

    It costs two evaluations for each parameter. To test a gradient, `check_gradient` is quicker.
    """
    step = 6e-6 if step is None else number("step", step, positive=True)
    with objective.evaluating(params) as (evaluator, params):
        precise = _in_float64(evaluator.backend)
        gradients = [
            _differences(own, precise, precise.floats(point), step)
            for own, point in _members(objective, params)
        ]
        gradient = precise.xp.reshape(precise.xp.stack(gradients), tuple(params.shape))
        return evaluator.backend.floats(gradient)


def _differences(objective: Objective, backend: Backend, params: Array, step: float) -> Array:
    xp, size = backend.xp, objective.net.n_params
    entries = size + min(int(objective.data.whole.rows), 64) * sum(objective.net.sizes)
    chunk = min(size, max(1, min(backend.chunk_size, 2**22) // entries))
    evaluator = Evaluator(objective, backend, (chunk,))
    slopes = []
    for start in range(0, size, chunk):
        shifts = backend.eye(chunk, size, start) * step
        above, below = evaluator.value(params + shifts), evaluator.value(params - shifts)
        slopes.append((above - below) / (2 * step))
    return xp.concat(slopes)[:size]


@dataclass(frozen=True)
class GradientCheck:
    """The verdict of `check_gradient`. It is true if the gradient is right."""

    ok: bool
    error: float
    """The largest of `layer_errors`."""
    layer: int | None
    """The last layer with a wrong gradient, as an index into `net.layers`, or None."""
    kinks: int
    """How often a layer's differences straddled a kink, and were taken again nearby."""
    layer_errors: tuple[float, ...]
    """Each layer's relative error, beyond what rounding explains."""

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "gradient ok" if self.ok else f"gradient wrong in layer {self.layer}"
        kinks = f", {self.kinks} kink(s) stepped around" if self.kinks else ""
        return f"{verdict}: relative error {self.error:.1e}{kinks}"


def check_gradient(
    objective: Objective, params: Array, tol: float = 1e-5, seed: int = 0
) -> GradientCheck:
    """Compare `objective.gradient` with differences along a few directions in each layer.

    The work is done in float64. A fault spreads backwards, so the last wrong layer is named: look
    at the activation that follows it, and for the last layer at the cost too.
    """
    tol, rng = number("tol", tol, positive=True), np.random.default_rng(seed)
    with objective.evaluating(params) as (evaluator, params):
        precise = _in_float64(evaluator.backend)
        errors, kinks = np.zeros(len(objective.net.sizes) - 1), 0
        for own, point in _members(objective.replace(backend=precise), params):
            found, stepped_around = _check_layers(own, HOST.floats(point), tol, rng)
            errors, kinks = np.maximum(errors, found), kinks + stepped_around
    wrong = np.flatnonzero(errors > tol)
    layer = int(wrong[-1]) if wrong.size else None
    return GradientCheck(layer is None, float(errors.max()), layer, kinks, tuple(errors.tolist()))


def _check_layers(
    objective: Objective, params: Array, tol: float, rng: np.random.Generator
) -> tuple[Array, int]:
    """Each layer's error, and the kinks. A wrong slope stays wrong nearby, but a kink does not."""
    backend, net = objective.backend, objective.net
    evaluator = Evaluator(objective, backend, (2 * _DIRECTIONS,))
    edges = np.cumsum([0] + [block.size for block in net.layers(params)])
    errors = np.full(len(edges) - 1, np.inf)
    steps, point, kinks = np.full(len(errors), _FIRST_STEP), params, 0
    for attempt in range(_ATTEMPTS):
        gradient = to_numpy(objective.gradient(backend.floats(point)))
        for layer in np.flatnonzero(errors > tol):
            own = slice(edges[layer], edges[layer + 1])
            directions = np.zeros((_DIRECTIONS, net.n_params))
            directions[:, own] = rng.standard_normal(directions[:, own].shape)
            # The gradient's own direction has the most signal, and random ones see what it lacks.
            if 0 < np.linalg.norm(gradient[own]) < math.inf:
                directions[0, own] = gradient[own]
            directions /= np.linalg.norm(directions, axis=1, keepdims=True)
            shifts = steps[layer] * np.concat([directions, -directions])
            values = to_numpy(evaluator.value(backend.floats(point + shifts)))
            measured = (values[:_DIRECTIONS] - values[_DIRECTIONS:]) / (2 * steps[layer])
            claimed = directions[:, own] @ gradient[own]

            # Outputs are rounded too, so a tiny objective is not known to its last bits.
            rounding = 8 * backend.eps * max(np.abs(values).max(), np.abs(values).max() ** 0.5)
            miss = np.linalg.norm(measured - claimed)
            size = max(np.linalg.norm(measured), np.linalg.norm(claimed), backend.tiny)
            error = np.maximum(miss - rounding / steps[layer], 0) / size
            errors[layer] = np.fmin(errors[layer], error)
            kinks += int(attempt > 0 and error <= tol)
            # A shorter step meets fewer kinks, but must not drown this miss in rounding.
            steps[layer] = np.fmin(steps[layer], np.fmax(steps[layer] / 10, 20 * rounding / miss))
        if errors.max() <= tol:
            break
        spread = np.sqrt(np.mean(params**2)) or 1.0
        point = params + _JITTER * (np.abs(params) + 0.1 * spread) * rng.standard_normal(
            params.size
        )
    return errors, kinks
