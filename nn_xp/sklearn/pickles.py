"""A pickled estimator holds its predictor as a file's versioned tree, and so lasts as long."""

from typing import Any

from ..files.archive import FormatError
from ..files.migrations import FORMAT_VERSION, upgrade
from ..files.networks import pack
from ..network import MLP
from ..tables.trees import predictor_in, tree_of


def _with_activations(version: int, tree: dict[str, Any], net: MLP) -> dict[str, Any]:
    custom = [f for f in (*net.activation, net.output) if not f.is_built_in]
    return {"version": version, "tree": tree, "activations": custom}


def stored(state: dict[str, Any]) -> dict[str, Any]:
    if (predictor := state.get("predictor_")) is None:
        return state
    return state | {
        "predictor_": _with_activations(FORMAT_VERSION, tree_of(predictor), predictor.result.net)
    }


def restored(state: dict[str, Any]) -> dict[str, Any]:
    state = _of_first_release(dict(state)) if "encoder_" in state else state
    if (kept := state.get("predictor_")) is None:
        return state
    if kept["version"] > FORMAT_VERSION:
        raise FormatError(f"the pickle is from a newer format, {kept['version']}. Upgrade nn_xp")
    upgrade(kept["tree"], kept["version"])
    return state | {"predictor_": predictor_in(kept["tree"], kept["activations"])}


def _of_first_release(state: dict[str, Any]) -> dict[str, Any]:
    """Its attributes, as the tree of a file of format 1."""
    result, _ = state.pop("result_"), state.pop("n_features_in_")
    estimator = {
        "settings": {"loss": state.get("loss")},
        "encoder": vars(state.pop("encoder_")),
        "columns": list(map(str, state.pop("feature_names_in_", []))),
        "seed": state.pop("_seed"),
    }
    if (labels := state.pop("classes_", None)) is None:
        estimator |= {"target": state.pop("_target")._asdict(), "noise": state.pop("_noise")}
    else:
        estimator["classes"] = {"dtype": labels.dtype.str, "labels": labels}
        estimator["multilabel"] = state.pop("_multilabel")
    tree = pack(result.net, result) | {"estimator": estimator}
    return state | {"predictor_": _with_activations(1, tree, result.net)}
