"""Bayesian fits: priors and noise levels by the evidence, and the posterior that they give."""

from .fit import LIKELIHOODS, BayesianFit
from .priors import INPUT_GAIN

__all__ = ["INPUT_GAIN", "LIKELIHOODS", "BayesianFit"]
