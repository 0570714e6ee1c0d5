"""Open a saved estimator to predict with it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..activations import Activation
from ..files import archive
from ..files.archive import FilePath
from ..files.faults import FormatError

if TYPE_CHECKING:
    from .classification import ClassPredictor
    from .values import ValuePredictor


def load_predictor(
    path: FilePath, activations: Iterable[Activation] = ()
) -> "ClassPredictor | ValuePredictor":
    """Read a saved estimator, to predict with the required packages alone: no scikit-learn.

    Args:
        path: A file that `nn_xp.sklearn.save` wrote, in this release or an earlier one.
        activations: Its custom activations, since a file holds no code.

    Returns:
        A frozen object with the estimator's `predict` and its kin, which threads may share. Its
            `X` is a frame, an array, a dict of one row's cells or of columns, or a list of dicts.
            Columns that have names are found by name, in any order.

    Raises:
        FormatError: The file is damaged, foreign or from a newer format.

    Examples:
        >>> from nn_xp.sklearn import MLPClassifier, save
        >>> table = {"size": [1, 2, 8, 9] * 10, "colour": ["red", "red", "red", "blue"] * 10}
        >>> model = MLPClassifier(random_state=0).fit(table, ["small", "small", "big", "big"] * 10)
        >>> save("model.safetensors", model)
        >>> nn.load_predictor("model.safetensors").predict({"colour": "red", "size": 8.5}).tolist()
        ['big']
    """
    from .storage import predictor_in  # So that `import nn_xp` stays light.

    activations = list(activations)
    with archive.reading(path) as tree:
        require_estimator(path, tree)
        return predictor_in(tree, activations)


def require_estimator(path: FilePath, tree: dict[str, Any]) -> None:
    if "estimator" not in tree:
        raise FormatError(f"{path} holds a network and no estimator: open it with nn_xp.load")
