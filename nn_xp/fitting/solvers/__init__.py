"""Full-batch solvers, for `minimize`."""

from .base import Solver
from .conjugate_gradient import ConjugateGradient
from .lbfgs import LBFGS
from .levenberg_marquardt import LevenbergMarquardt
from .rprop import Rprop

__all__ = ["LBFGS", "ConjugateGradient", "LevenbergMarquardt", "Rprop", "Solver"]
