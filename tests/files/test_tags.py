"""Tags and keys are the file format. A rename keeps them, and any other change is a new version."""

import sys
from dataclasses import dataclass

import numpy as np
import pytest

import nn_xp as nn
import nn_xp.tabular.storage
from nn_xp import tags
from nn_xp.files.custom import Custom
from nn_xp.files.faults import interpreting
from nn_xp.files.parts import from_tree, to_tree

LEVELS = "levels expects_new is_literal is_numeric spellings keeps_case aliases has_rare_digits"
PREDICTOR = (
    "schema encoding line result seed head gap_variance known_groups collision_variance recurring "
    "background assessment"
)
KEYS = {
    "Dense": "width activation",
    "Kernel": "centres processes",
    "LayerNorm": "",
    "Residual": "layers",
    "Schema": "width names special_index special labels",
    "Number": "decimal unit",
    "Duration": "omits_hours",
    "Pattern": "count patterns slots decimal",
    "Time": "spelling zone parts slots years has_placeholders",
    "Category": LEVELS,
    "Ordinal": LEVELS + " ranks seen",
    "Text": "terms rarity whole separator",
    "Encoding": "scaling bins missing one_hot target sparse keys window differences directions",
    "Differences": "first second slope centre spread low high",
    "Scaling": "kind centre scale low high constant limits",
    "PiecewiseLinear": "column start width",
    "MissingIndicator": "column",
    "OneHot": "counts",
    "TargetEncoding": "effects counts intercept",
    "SparseBlock": "is_dense column scale",
    "Key": "numbers terms known collisions",
    "RecurringRows": "key effects",
    "Background": "places numbers terms base_value",
    "Assessment": "rows names scores calibration coverage quantile has_class_weights",
    "Line": "weights low high",
    "Classes": "labels is_multilabel",
    "Units": "centre scale is_vector are_counts floor has_log_link",
    "Spread": (
        "sizes log_variance shape errors factor disagreement curvature is_trend is_bounded rates"
    ),
    "RateNoise": "log_variance process heterogeneity shape",
    "RateShape": "zero events step",
    "ConstantSpread": "noise",
    "Sizes": "anchors zero",
    "Helper": "net params line",
    "ClassPredictor": PREDICTOR,
    "ValuePredictor": f"{PREDICTOR} spread outliers",
}


def test_the_tags_and_keys_are_those_of_the_format():
    found = sorted((form.tag, sorted(form.keys.values())) for form in tags.FORMS.values())
    assert found == sorted((tag, sorted(keys.split())) for tag, keys in KEYS.items())


def test_a_renamed_class_and_field_keep_their_stored_form(monkeypatch):
    @dataclass
    class Homoscedastic:
        deviation: np.ndarray

    monkeypatch.setitem(tags.CLASSES, "ConstantSpread", None)  # So that both are put back.
    monkeypatch.setitem(tags.FORMS, Homoscedastic, None)
    tags.stored("ConstantSpread", deviation="noise")(Homoscedastic)
    tree = {"part": "ConstantSpread", "noise": np.ones(1)}
    assert from_tree(tree, Custom()) == Homoscedastic(np.ones(1))
    assert to_tree(from_tree(tree, Custom())) == tree


@pytest.mark.parametrize(
    "tree",
    [
        {"part": "colorsys.rgb_to_hsv"},
        {"part": "Result"},
        {"part": "ConstantSpread"},
        {"part": "ConstantSpread", "noise": "loud"},
        {"part": "ConstantSpread", "noise": np.ones(1), "more": 1},
    ],
)
def test_only_a_tagged_class_with_its_own_fields_is_built(tree):
    modules = set(sys.modules)
    with pytest.raises(nn.FormatError, match="inconsistent"), interpreting("the file"):
        from_tree(tree, Custom())
    assert set(sys.modules) == modules
