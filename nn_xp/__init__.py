"""Feed-forward networks with hand-derived derivatives, on NumPy and CuPy.

An `MLP` or a `Sequential` and its data make an `Objective`, which `train` or `minimize` turns into
a `Result`. For a raw table, start with `nn_xp.sklearn`. The examples in these docstrings take `nn`
for `nn_xp` and `np` for NumPy.
"""

from .activations import Activation
from .backend import devices, matmul_precision, to_device
from .costs import Cost, huber, quantile, tweedie
from .equations import Equation
from .files import Checkpoint, FormatError, load, load_result, save, to_onnx
from .fitting.epochs import DivergenceError
from .fitting.minimizing import minimize
from .fitting.optimizers import SGD, Adam, Optimizer
from .fitting.plotting import plot_history
from .fitting.schedules import CosineDecay, StepDecay
from .fitting.solvers import LBFGS, ConjugateGradient, LevenbergMarquardt, Rprop
from .fitting.stepper import Stepper
from .fitting.training import train
from .gradcheck import GradientCheck, check_gradient, numerical_gradient
from .layers import Dense, Layer, LayerNorm, Residual
from .network import MLP, Sequential
from .objective import Objective, backpropagation
from .posterior import Posterior
from .result import Result, Stop
from .row_costs import RowCost
from .tabular.loading import load_predictor

__all__ = [
    "LBFGS",
    "MLP",
    "SGD",
    "Activation",
    "Adam",
    "Checkpoint",
    "ConjugateGradient",
    "CosineDecay",
    "Cost",
    "Dense",
    "DivergenceError",
    "Equation",
    "FormatError",
    "GradientCheck",
    "Layer",
    "LayerNorm",
    "LevenbergMarquardt",
    "Objective",
    "Optimizer",
    "Posterior",
    "Residual",
    "Result",
    "RowCost",
    "Rprop",
    "Sequential",
    "StepDecay",
    "Stepper",
    "Stop",
    "backpropagation",
    "check_gradient",
    "devices",
    "huber",
    "load",
    "load_predictor",
    "load_result",
    "matmul_precision",
    "minimize",
    "numerical_gradient",
    "plot_history",
    "quantile",
    "save",
    "to_device",
    "to_onnx",
    "train",
    "tweedie",
]
