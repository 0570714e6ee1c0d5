"""Bring what an earlier release saved or pickled into today's shape."""

from typing import Any

import numpy as np

from .custom import custom_activations
from .faults import FormatError
from .results import pack

FORMAT_VERSION = 3
_FAR, _SHEER = 1e9, 1e-25


def require_known(name: object, version: int) -> None:
    if version > FORMAT_VERSION:
        raise FormatError(
            f"{name} is from a newer format: it has version {version}, and this nn_xp reads up "
            f"to {FORMAT_VERSION}. Upgrade nn_xp"
        )


def upgrade(tree: dict[str, Any], version: int) -> None:
    """Change a tree of this format version in place."""
    if version < 2:
        _memories(tree)
        if "run" in tree:
            tree["identity"] = {}  # It may be a checkpoint, which did not know its data.
        if "estimator" in tree:
            _estimator(tree)
    if version < 3:
        _networks(tree)
        _numbers(tree)
        if "predictor" in tree:
            tree["predictor"]["encoding"] = _encoders(tree["predictor"]["encoding"])
        if "root" in tree.get("posterior", {}):
            tree["posterior"]["factor"] = tree["posterior"].pop("root")


def upgrade_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """An estimator's attributes. Release 0.1.0 pickled those of its fit, and no tree."""
    if "encoder_" not in state:
        return state
    state = dict(state)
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
    stored = {"version": 1, "tree": tree, "activations": custom_activations(result.net)}
    return state | {"predictor_": stored}


def _networks(tree: dict[str, Any]) -> None:
    net = tree["net"]
    if "part" not in net:  # That of a first release's pickle was packed just now.
        names = [{"activation": f} if isinstance(f, str) else f for f in net["activations"]]
        net.update(part="MLP", activations=names)
    spread = tree.get("predictor", {}).get("spread") or {}
    for net in (spread[key]["net"] for key in ("log_variance", "shape") if key in spread):
        if net is not None:  # It had its sizes alone.
            names = [{"activation": "relu"}] * (len(net["sizes"]) - 2)
            net["activations"] = [*names, {"activation": "identity"}]


def _numbers(tree: dict[str, Any]) -> None:
    for column in tree.get("predictor", {}).get("schema", {}).get("special", []):
        column.pop("may_be_codes", None)  # Any column of numbers now takes a stray as missing.


def _encoders(old: dict[str, Any]) -> dict[str, Any]:
    """Format 2 has the fields of all the encoders in two parts."""
    scaling, columns, sparse = old["scaling"], old["sparse_column"], None
    if len(columns):
        is_dense = ~np.isin(np.arange(len(scaling["centre"]) + len(columns)), columns)
        sparse = {"part": "SparseBlock", "is_dense": is_dense, "column": columns}
        sparse["scale"] = old["sparse_scale"]
    rows = old.get("effect_rows", 0)  # It did not know each term's. A view takes no memory.
    counts = [np.broadcast_to(rows / max(len(t), 1), len(t)) for t in old["effects"]]
    own = {name: scaling[name] for name in ("part", "centre", "scale", "low", "high", "constant")}
    bins = {name: scaling[f"piece_{name}"] for name in ("column", "start", "width")}
    return {
        "part": "Encoding",
        "scaling": own | {"kind": old["kind"]},
        "bins": bins | {"part": "PiecewiseLinear"},
        "missing": {"part": "MissingIndicator", "column": scaling["gap_column"]},
        "one_hot": {"part": "OneHot", "counts": old["flags"]},
        "target": {"part": "TargetEncoding", "effects": old["effects"], "counts": counts},
        "sparse": sparse,
        "keys": [],
        "window": old["window"],
    }


def _memories(tree: dict[str, Any]) -> None:
    for memory in tree.get("run", {}).get("state", {}).get("memories", []):
        if "l2" in memory:  # A Bayesian fit's one prior. It goes on from its weights alone.
            memory.clear()
        # Format 1 has a list `[s, y, s @ y, scale]` for each step.
        if pairs := memory.pop("pairs", None):
            vectors = np.stack([vector for pair in pairs for vector in pair[:2]])
            products = vectors @ vectors[1::2].T
            products[::2] = np.triu(products[::2])
            memory.update(vectors=vectors, products=products)


def _estimator(tree: dict[str, Any]) -> None:
    old = tree["estimator"]
    encoder, settings = old["encoder"], old["settings"]
    categories, none = encoder["categories"], np.zeros(0, np.int64)
    schema = {
        "part": "Schema",
        "width": len(encoder["centre"]) + len(categories),
        "names": old["columns"] or None,
        "special_index": list(map(int, encoder["category_column"])),
        # Its rare levels were left out, so many that seem new are not.
        "special": [
            {"part": "Category", "levels": each, "expects_new": True, "is_literal": True}
            for each in categories
        ],
    }
    encoding = {
        "part": "Encoding",
        "kind": encoder["kind"],
        "scaling": _scaling(encoder),
        "flags": list(map(len, categories)),
        "effects": [np.zeros((len(each), 0), np.float32) for each in categories],
        "sparse_column": none,
        "sparse_scale": none,
        "window": 0.0,
    }
    predictor = {"schema": schema, "encoding": encoding, "line": None, "seed": old["seed"]}
    if "classes" in old:
        labels = {"dtype": old["classes"]["dtype"], "values": old["classes"]["labels"]}
        predictor["head"] = {
            "part": "Classes",
            "labels": labels,
            "is_multilabel": old["multilabel"],
        }
    else:
        are_counts = settings["loss"] == "poisson"
        predictor["head"] = {"part": "Units", "are_counts": are_counts, **old["target"]}
        if old["noise"] is not None and "posterior" not in tree:
            predictor["spread"] = {"part": "ConstantSpread", "noise": np.array(old["noise"])}
    tree.update(predictor=predictor, estimator={"settings": settings})


def _scaling(encoder: dict[str, Any]) -> dict[str, Any]:
    """A step at a jump of the target is a bin of next to no width."""
    far, jump_at = np.full(len(encoder["centre"]), _FAR), encoder["jump_at"]
    widths = encoder["piece_stop"] - encoder["piece_start"]
    return {name: encoder[name] for name in ("centre", "scale", "constant", "gap_column")} | {
        "part": "Scaling",
        "low": -far,
        "high": far,
        "piece_column": np.concat([encoder["piece_column"], encoder["jump_column"]]),
        "piece_start": np.concat([encoder["piece_start"], jump_at]),
        "piece_width": np.concat([widths, np.full(len(jump_at), _SHEER)]),
    }
