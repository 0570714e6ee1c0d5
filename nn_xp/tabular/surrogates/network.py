"""Fitted Gaussian processes as a stack of networks, with their posterior."""

import math

import numpy as np

from ...backend import Array
from ...gaussian_process import JITTER, Kernel, KernelPosterior
from ...layers import Dense
from ...network import Sequential
from ...result import Result, Stop
from .evidence import AMPLITUDE, WARP, Process, Solved
from .search import Found

# The posterior takes the hyperparameters as known, and the kernel as right. So its deviations are
# widened by this factor over the share of rows that the hyperparameters leave, as in generalised
# cross-validation. Without both, the 95% intervals of the test functions cover 75 to 93%.
_WIDENING, _LEAST_SHARE = 1.4, 0.3


def as_network(found: Found, size: int, may_shrink: bool) -> Result:
    """A stack of `size` members, each with an optimum for each output; or one, if all are equal."""
    x, processes = found.rows.x, found.processes
    members = list(zip(*(_drawn(each, size) for each in found.optima), strict=True))
    thetas = np.array([[at.point.theta for at in each] for each in members])
    if may_shrink and (thetas == thetas[0]).all():
        members, thetas = members[:1], thetas[:1]
    (rows, inputs), count = x.shape, len(processes)
    net = Sequential(inputs, [Kernel(rows, count), Dense(count, "elu"), Dense(count)])
    params, parts = np.zeros((len(members), net.n_params)), []
    for own, optima in zip(params, members, strict=True):
        kernel, hidden, last = net.layers(own)
        kernel[:rows] = x
        for i, (process, at) in enumerate(zip(processes, optima, strict=True)):
            scales, shares = process.scales_and_shares(at.point.theta)
            own_rows = slice(rows + 2 * i, rows + 2 * i + 2)
            kernel[own_rows, process.varies] = scales / process.x_spread, shares
            weights, ends, part = _of_one(process, at)
            hidden[0, i], hidden[1 + i * rows : 1 + (i + 1) * rows, i] = weights[0], weights[1:]
            last[[0, 1 + i], i] = ends
            parts.append(part)
    arrays = {
        name: np.reshape([each[name] for each in parts], (len(members), count, *np.shape(value)))
        for name, value in parts[0].items()
    }
    evidence = arrays["log_evidence"].sum(axis=1)
    posterior = KernelPosterior(
        net,
        params,
        factor=arrays["factor"].reshape(len(members), -1, rows),
        l2=arrays["l2"].mean(axis=1),
        noise=arrays["noise"] if count > 1 else arrays["noise"][:, 0],
        effective_parameters=arrays["effective_parameters"].sum(axis=1),
        relevance=np.sqrt(np.mean(arrays["relevance"] ** 2, axis=1)),
        log_evidence=evidence,
        scale=arrays["scale"],
    )
    history = {"loss": -evidence[None] / (rows * count)}
    return Result(net, params, history, Stop.CONVERGED, {"hyperparameters": thetas}, posterior)


def _drawn(optima: list[Solved], count: int) -> list[Solved]:
    """So many of them, each as often as its share of the evidence says."""
    shares = np.exp([optima[0].point.loss - each.point.loss for each in optima])
    places = np.searchsorted(shares.cumsum() / shares.sum(), (np.arange(count) + 0.5) / count)
    return [optima[place] for place in places]


def _of_one(process: Process, at: Solved) -> tuple[Array, Array, dict[str, Array]]:
    """Its unit's weights, its output's bias and weight, and its parts of the posterior.

    The warp's inverse is an exponential. The unit's `elu` is that up to a knee, as far beyond the
    targets as their range is wide, and goes on straight where an exponential would run away.
    """
    theta, y = at.point.theta, process.y
    at = process.solved(theta, at.point.factors)
    amplitude, curvature = math.exp(theta[AMPLITUDE]), process.curvature(theta[WARP])
    knee = y.max() + np.ptp(y) if curvature > 0 else y.min() - np.ptp(y)
    z, slope = process.warped(knee, theta[WARP])
    # The bias is the weights' sum, but is found from the fit, where it makes up for their rounding.
    weights = curvature * amplitude * at.alpha
    bias = np.mean(curvature * (at.z - at.noises * at.alpha - z) - at.kernel @ weights / amplitude)
    ends = np.array([knee, 1 / (slope * curvature)]) * process.y_spread + [process.y_centre, 0]

    gain = curvature * _WIDENING / max(1 - process.learnt(at) / process.rows, _LEAST_SHARE)
    noise, relevance = process.new_noise(at.point), np.zeros(len(process.varies))
    relevance[process.varies] = process.relevance(at)
    unexplained = (at.noises + JITTER * amplitude) @ at.cholesky.inverse_diagonal
    posterior = {
        "factor": gain * amplitude * process.root(at),
        "scale": gain**2 * amplitude,
        "l2": noise / amplitude,
        "noise": math.sqrt(noise) * process.y_spread,
        "effective_parameters": process.rows - unexplained,
        "relevance": relevance,
        "log_evidence": at.point.evidence,
    }
    return np.r_[bias, weights], ends, posterior
