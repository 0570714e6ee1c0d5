"""scikit-learn estimators that take a raw table. They need the extra `sklearn`."""

from .classifier import MLPClassifier
from .conversion import from_sklearn
from .files import load, save, to_onnx
from .regressor import MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor", "from_sklearn", "load", "save", "to_onnx"]
