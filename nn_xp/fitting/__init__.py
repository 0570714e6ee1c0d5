"""Minibatch training and full-batch solvers."""
