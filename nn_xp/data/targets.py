"""Checks of targets, derivative targets and their weights."""

import math
from collections.abc import Iterator
from numbers import Real

import numpy as np

from ..backend import Array, Device, precision_of, row_blocks
from ..checks import as_array, number, require_finite, require_place, unexpected
from ..costs import AnyCost
from ..row_costs import GAUSSIAN, RowCost


def _blocks(device: Device, array: Array) -> Iterator[Array]:
    """The array as floats, a block at a time: it may be a file that is larger than the memory."""
    rows = max(1, device.block_size // math.prod(array.shape[1:]))
    return map(device.floats, row_blocks(array, rows))


def _require_range(
    name: str, device: Device, array: Array, low: float, high: float, expected: str
) -> None:
    # NumPy and CuPy find the extremes of any type, with no copy.
    for block in [array] if device.in_place else _blocks(device, array):
        for extreme in device.extremes(block):
            if not low <= extreme <= high:
                raise unexpected(name, expected, f"{extreme:g}")


def _beside_x(name: str, value: Array, device: Device) -> Array:
    array = as_array(name, value, device)
    require_place(name, array, device, "x")
    return array


def _has_missing(device: Device, targets: Array) -> bool:
    return precision_of(targets) is not None and not device.all_finite(targets)


def _filled(name: str, device: Device, targets: Array, weights: Array, filler: Array) -> Array:
    """A copy with `filler` for the targets of weight 0, since 0 times NaN is not 0."""
    targets = device.xp.where(weights > 0, targets, filler)
    require_finite(name, targets, "finite numbers wherever the weight is above 0")
    return targets


def target_width(cost: AnyCost, outputs: int) -> int | None:
    """How many targets a row has, or None for any number."""
    if cost is not GAUSSIAN:
        return None if isinstance(cost, RowCost) else outputs
    if outputs % 2:
        expected = "a mean and then a log-variance for each target, with 'gaussian'"
        raise unexpected("net", expected, f"{outputs} output(s)")
    return outputs // 2


def checked_targets(
    y: Array, device: Device, count: int, outputs: int, cost: AnyCost, weights: Array
) -> Array:
    """`y` as a matrix of targets, or as a vector of labels."""
    xp, y = device.xp, _beside_x("y", y, device)
    shape = tuple(y.shape)
    width = target_width(cost, outputs) or (shape[1] if len(shape) == 2 and shape[1] else 1)
    is_column = shape == (count,) or (shape == (count, 1) and precision_of(y) is None)
    may_be_labels = width > 1 and not isinstance(cost, RowCost)
    if shape != (count, width) and not (is_column and (width == 1 or may_be_labels)):
        vector = f" or labels of shape {(count,)}" if may_be_labels else ""
        vector = f" or {(count,)}" if width == 1 else vector
        raise unexpected("y", f"shape {(count, width)}{vector}", f"shape {shape}")
    y = y[:, None] if y.ndim == 1 else y
    are_labels = y.shape[1] != width

    if weights is not None and _has_missing(device, y):
        weights = xp.reshape(device.floats(weights), (count, -1))
        weights = device.row_sum(weights) if are_labels else weights
        # A column's own targets are sure to suit the cost.
        filler = xp.max(xp.where(xp.isfinite(y), y, -math.inf), axis=0)
        filler = xp.where(xp.isfinite(filler), filler, max(0.0, cost.targets[0]))
        is_distribution = cost.output == "softmax" and not are_labels
        y = _filled("y", device, y, weights, 1 / width if is_distribution else filler)
    require_finite("y", y[:, 0] if len(shape) == 1 else y)

    if are_labels:
        expected = f"labels from 0 to {width - 1}, or targets of shape {(count, width)}"
        _require_range("y", device, y, 0, width - 1, expected)
        if precision_of(y) and any(bool(xp.any(b != xp.floor(b))) for b in _blocks(device, y)):
            raise unexpected("y", expected, "a vector with fractions")
        return y[:, 0]

    low, high = cost.targets
    if (low, high) != (-math.inf, math.inf):
        expected = f"targets from {low:g} to {high:g} for {cost.name!r}"
        _require_range("y", device, y, low, high, expected)
    if cost.output == "softmax":
        for block in _blocks(device, y):
            expected = f"rows that sum to 1 for {cost.name!r} (for multi-label data, use 'sigmoid')"
            _require_range("y", device, device.row_sum(block), 0.99, 1.01, expected)
    return y


def weight_width(cost: AnyCost, outputs: int) -> int:
    """How many weights a row may have: one for each target, if its cost is a sum over those."""
    return 1 if cost.output == "softmax" else target_width(cost, outputs) or 1


def checked_weights(
    sample_weight: Array, device: Device, count: int, width: int = 1, cost: AnyCost | None = None
) -> tuple[Array, float]:
    """The weights, and the sum of the rows' weights. That of a row with several is their mean."""
    weights = _beside_x("sample_weight", sample_weight, device)
    shape = tuple(weights.shape)
    if shape != (count,) and (cost is None or shape != (count, width)):
        why = f", as {cost.name!r} has one cost for a row" if cost and len(shape) == 2 else ""
        expected = f"shape {(count,)}" + (f" or {(count, width)}" if width > 1 else why)
        raise unexpected("sample_weight", expected, f"shape {shape}")
    require_finite("sample_weight", weights)
    _require_range("sample_weight", device, weights, 0, math.inf, "no negative weight")
    total = sum(float(device.xp.sum(block)) for block in _blocks(device, weights))
    return weights, total / math.prod(shape[1:])


def checked_slopes(
    dy_dx: Array, dy_dx_weight: Array, device: Device, shape: tuple[int, int, int], weights: Array
) -> tuple[Array, Array]:
    """`dy_dx` in this shape, and its weight: a float, or an array of the same shape."""
    xp, (count, outputs, inputs) = device.xp, shape

    def with_outputs(array: Array) -> Array:
        is_short = outputs == 1 and tuple(array.shape) == (count, inputs)
        return array[:, None, :] if is_short else array

    slopes = with_outputs(_beside_x("dy_dx", dy_dx, device))
    if tuple(slopes.shape) != shape:
        expected = f"shape {shape}, for the rows, outputs and inputs"
        raise unexpected("dy_dx", expected, f"shape {tuple(slopes.shape)}")
    if weights is not None and math.prod(weights.shape[1:]) not in (1, outputs):
        expected = f"one for each row or for each of {outputs} outputs, with dy_dx"
        raise unexpected("sample_weight", expected, f"shape {tuple(weights.shape)}")
    if isinstance(dy_dx_weight, Real):
        own = number("dy_dx_weight", dy_dx_weight)
    else:
        own = with_outputs(device.floats(_beside_x("dy_dx_weight", dy_dx_weight, device)))
        try:
            np.broadcast_to(np.broadcast_to(0, own.shape), shape)
        except ValueError:
            expected = f"a number, or an array that broadcasts to {shape}"
            raise unexpected("dy_dx_weight", expected, f"shape {tuple(own.shape)}") from None
        own = own + device.zeros(shape)
        require_finite("dy_dx_weight", own)
        _require_range("dy_dx_weight", device, own, 0, math.inf, "no negative weight")
    if _has_missing(device, slopes):
        of_rows = 1.0 if weights is None else xp.reshape(device.floats(weights), (count, -1, 1))
        slopes = _filled("dy_dx", device, slopes, of_rows * own + device.zeros((1,)), 0.0)
    return slopes, own
