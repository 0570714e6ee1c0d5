"""A pickled estimator holds its predictor as a file's versioned tree, and so lasts as long."""

from typing import Any

from ..files.custom import custom_activations
from ..files.faults import interpreting
from ..files.migrations import FORMAT_VERSION, require_known, upgrade, upgrade_pickle
from ..tabular.trees import predictor_in, tree_of


def stored(state: dict[str, Any]) -> dict[str, Any]:
    if (predictor := state.get("predictor_")) is None:
        return state
    custom = custom_activations(predictor.result.net)
    kept = {"version": FORMAT_VERSION, "tree": tree_of(predictor), "activations": custom}
    return state | {"predictor_": kept}


def restored(state: dict[str, Any]) -> dict[str, Any]:
    with interpreting("the pickle"):
        state = upgrade_pickle(state)
        if (kept := state.get("predictor_")) is None:
            return state
        require_known("the pickle", kept["version"])
        upgrade(kept["tree"], kept["version"])
        return state | {"predictor_": predictor_in(kept["tree"], kept["activations"])}
