"""A recipe for each family of solvers: the defaults of a fit, and how its networks train."""

from ...fitting.solvers import LBFGS, ConjugateGradient, LevenbergMarquardt, Rprop
from .full_batch import Bayesian, BayesianRecipe, FullBatchRecipe, LevenbergMarquardtRecipe
from .minibatch import AdamRecipe, SgdRecipe
from .recipe import Recipe

RECIPES: dict[str, Recipe] = {
    "adam": AdamRecipe(),
    "sgd": SgdRecipe(),
    "lbfgs": FullBatchRecipe(solver=LBFGS()),
    "cg": FullBatchRecipe(solver=ConjugateGradient()),
    "rprop": FullBatchRecipe(solver=Rprop()),
    "lm": LevenbergMarquardtRecipe(solver=LevenbergMarquardt()),
    "bayesian": BayesianRecipe(solver=Bayesian()),
}
