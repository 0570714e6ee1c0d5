"""What is minimised: a network's cost over its data, or any function of the parameters."""

from .batch_loss import BatchLoss
from .evaluation import Evaluator
from .functions import Function, ValueAndGradient, as_objective
from .objective import Objective, backpropagation

__all__ = [
    "BatchLoss",
    "Evaluator",
    "Function",
    "Objective",
    "ValueAndGradient",
    "as_objective",
    "backpropagation",
]
