"""Bayesian regression: a Gaussian process beside the networks, and the evidence that chooses."""
