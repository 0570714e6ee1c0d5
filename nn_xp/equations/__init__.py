"""Differential equations as an objective: a physics-informed network (Raissi et al., 2019).

`symbols` turns a user's residual into a formula, `equation` joins the equations into one data set,
and `loss` puts the formulas after the network as a last layer.
"""

from .equation import Equation, cost_and_data
from .loss import EquationCost, EquationLoss

__all__ = ["Equation", "EquationCost", "EquationLoss", "cost_and_data"]
