"""A linear model of any loss, whose L2 strength the evidence chooses (MacKay, 1992)."""

from typing import NamedTuple

import numpy as np

from ..backend import HOST, Array, NoBuffers
from ..losses import Loss
from .targets import effective

_STRENGTHS = np.logspace(-9, 3, 49)  # Per row, for standardised columns.
_STEPS = 25


class Ridge(NamedTuple):
    weights: Array  # (1 + columns, outputs). Row 0 is the intercept.
    scores: Array  # For each column, its weights over their standard errors, as a root mean square.
    residuals: Array  # Weighted and standardised.


def _delta(loss: Loss, z: Array, y: Array) -> tuple[Array, Array]:
    z = np.asfortranarray(z)  # A softmax then runs along the fast axis.
    return loss.costs_and_delta(NoBuffers(HOST, (), len(z)), z, y, None, 1.0)


def _spectrum(x: Array) -> tuple[Array, Array]:
    """The eigenvalues of `x.T @ x`, and its eigenvectors."""
    if len(x) >= x.shape[1]:
        values, vectors = np.linalg.eigh(x.T @ x)
        return values.clip(0), vectors
    values, vectors = np.linalg.eigh(x @ x.T)
    kept = values > 1e-12 * values[-1]
    return values[kept], x.T @ (vectors[:, kept] / np.sqrt(values[kept]))


def _by_evidence(
    values: Array, products: Array, squares: Array, rows: float
) -> tuple[float, Array]:
    """The L2 strength with the greatest marginal likelihood, and each output's noise variance."""
    strengths = rows * _STRENGTHS[:, None]
    left = np.maximum(squares - (1 / (values + strengths)) @ products**2, 1e-12 * squares + 1e-200)
    volume = products.shape[1] * np.log1p(values / strengths).sum(axis=1)
    best = np.argmin(volume + max(rows - 1, 0) * np.log(left).sum(axis=1))
    return float(strengths[best, 0]), left[best] / max(rows - 1, 1)


def fit_ridge(
    design: Array,
    y: Array,
    weights: Array,
    loss: Loss,
    start: Array,
    least_scale: Array = 0.0,
    l2: float = 0.0,
) -> Ridge:
    """`start` are about the logits of the best constant. `l2` adds to the strength.

    Columns are standardised, but divided by no less than `least_scale`.
    """
    from scipy.optimize import minimize

    w, y = effective(weights)[:, None], np.asfortranarray(y)  # As `_delta` has the logits.
    rows = float(w.sum())
    centre = np.average(design, axis=0, weights=w[:, 0])
    x = design - centre
    spread = np.sqrt(np.einsum("i,ij,ij->j", w[:, 0], x, x) / rows)
    factor = np.where(spread > 1e-6, 1 / np.maximum(spread, np.maximum(least_scale, 1e-6)), 0)
    x *= factor

    # One Newton step from the constant is a least-squares problem, whose evidence is known.
    at_start = np.zeros(y.shape) + start
    response = -_delta(loss, at_start.copy(), y)[1]
    response -= np.average(response, axis=0, weights=w[:, 0])
    values, vectors = _spectrum(x * np.sqrt(w))
    products = vectors.T @ (x.T @ (w * response))
    strength, noise = _by_evidence(values, products, (w * response**2).sum(axis=0), rows)
    step = vectors @ (products / (values + strength)[:, None])
    unseen = (1 - (vectors**2).sum(axis=1)).clip(0)  # With fewer rows than columns.
    variances = vectors**2 @ (1 / (values + strength)) + unseen / strength
    scores = np.sqrt((step**2 / noise).mean(axis=1) / variances)

    curvature = _curvature(loss, at_start, y, w)
    strength += l2 / curvature
    basis = vectors / np.sqrt(curvature * (values + strength))
    penalty = (strength / (values + strength))[:, None]
    # In this basis the Hessian starts as the identity, and for squared error stays so.
    first = np.vstack([start * np.sqrt(curvature * rows), np.zeros(products.shape)])

    def slopes_of(point: Array) -> tuple[Array, Array]:
        return point[0] / np.sqrt(curvature * rows), basis @ point[1:]

    def value_and_gradient(flat: Array) -> tuple[float, Array]:
        point = flat.reshape(first.shape)
        intercept, slopes = slopes_of(point)
        costs, delta = _delta(loss, x @ slopes + intercept, y)
        delta, pull = delta * w, penalty * point[1:]
        gradient = [delta.sum(axis=0) / np.sqrt(curvature * rows), basis.T @ (x.T @ delta) + pull]
        return float((costs * w).sum() + np.vdot(pull, point[1:]) / 2), np.vstack(gradient).ravel()

    tolerance = 1e-4 if loss.cost.name == "squared_error" else 0.02
    options = {"maxfun": _STEPS, "gtol": tolerance, "ftol": 0}
    with HOST.active():
        found = minimize(
            value_and_gradient, first.ravel(), jac=True, method="L-BFGS-B", options=options
        )
    intercept, slopes = slopes_of(found.x.reshape(first.shape))
    residuals = w * _delta(loss, x @ slopes + intercept, y)[1]
    residuals /= residuals.std(axis=0) + 1e-12
    slopes = slopes * factor[:, None]
    return Ridge(np.vstack([intercept - centre @ slopes, slopes]), scores, residuals)


def _curvature(loss: Loss, z: Array, y: Array, w: Array) -> float:
    """The loss's mean second derivative, by a wide difference, which a kink has too."""
    shift = np.zeros(y.shape)
    shift[np.arange(len(y)), np.arange(len(y)) % y.shape[1]] = 0.25
    change = (_delta(loss, z + shift, y)[1] - _delta(loss, z - shift, y)[1]) * (shift > 0)
    return max(float((change * w).sum() / (0.5 * w.sum())), 1e-6)
