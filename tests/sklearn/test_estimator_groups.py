"""A known group or level keeps its accuracy, and a new one gets the variance between them."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, cross_validate

import nn_xp as nn
from nn_xp.sklearn import MLPClassifier, MLPRegressor, save, to_onnx
from nn_xp.tabular.folds import split_groups

SEED = 0
QUICK = {"hidden_layer_sizes": (8,), "n_networks": 2, "max_iter": 3, "random_state": 0}
TRAITS = {
    "measured": lambda rng, n: rng.normal(size=(n, 4)),
    "rounded": lambda rng, n: rng.normal([45, 170, 75], [12, 10, 12], (n, 3)).round(),
    "categories": lambda rng, n: np.char.add("k", rng.integers(20, size=(n, 4)).astype(str)),
    "yes or no": lambda rng, n: rng.integers(2, size=(n, 14)),
    "identifier": lambda rng, n: np.char.add("s", rng.permutation(n).astype(str))[:, None],
}


@pytest.fixture
def rng():
    return np.random.default_rng(SEED)


def study(rng, traits="measured", subjects=200):
    """Ten rows of each subject, three more, and a row each of new ones. No trait means anything."""
    fixed, levels = TRAITS[traits](rng, subjects + 2000), rng.normal(size=subjects + 2000)
    levels[:subjects] = (levels[:subjects] - levels[:subjects].mean()) / levels[:subjects].std()

    def rows(groups):
        x = rng.normal(size=len(groups))
        y = 0.5 * x + levels[groups] + 0.3 * rng.normal(size=len(groups))
        return pd.DataFrame(fixed[groups]).add_prefix("trait").assign(x=x), y, groups

    known = np.arange(subjects)
    return rows(known.repeat(10)), rows(known.repeat(3)), rows(np.arange(2000) + subjects)


def coverage(model, x, y, *_):
    mean, std = model.predict(x, return_std=True)
    return np.mean(abs(mean - y) < 1.96 * std)


@pytest.mark.filterwarnings("ignore:.*nearly all of its values")
@pytest.mark.parametrize(("traits", "is_told"), [("measured", True), *((t, False) for t in TRAITS)])
def test_new_subjects_are_covered_and_known_ones_stay_accurate(rng, traits, is_told):
    (x, y, groups), known, new = study(rng, traits)
    told = {"groups": groups} if is_told else {}
    model = MLPRegressor(random_state=0).fit(x, y, **told)
    assert 0.88 < coverage(model, *new) < 0.99
    assert 0.90 < coverage(model, *known) < 0.99
    assert np.std(model.predict(known[0]) - known[1]) < 0.36
    model = MLPClassifier(random_state=0).fit(x, y > 0, **told)
    assert log_loss(new[1] > 0, model.predict_proba(new[0])) < 0.68
    assert log_loss(known[1] > 0, model.predict_proba(known[0])) < 0.35


@pytest.mark.parametrize("of_new_subjects", [True, False])
def test_a_validation_set_speaks_only_for_its_kind_of_subject(rng, of_new_subjects):
    (x, y, _), known, new = study(rng)
    rows = np.arange(100).repeat(5)
    given = (new[0].iloc[rows], rng.normal(new[1][rows], 0.1)) if of_new_subjects else known
    model = MLPRegressor(random_state=0).fit(x, y, X_val=given[0], y_val=given[1])
    assert coverage(model, new[0][100:], new[1][100:]) > 0.85
    assert np.std(model.predict(known[0]) - known[1]) < 0.36


def test_patients_who_show_only_by_age_and_sex(rng):
    """A new one often has a known one's, as in Tsanas and Little's study of Parkinson's disease."""
    shares = []
    for _ in range(3):
        age, sex, level = (
            rng.normal(65, 9, 530).round(),
            rng.random(530) < 0.3,
            rng.normal(size=530),
        )
        who = np.r_[np.arange(30).repeat(35), np.arange(30, 530)]
        x = np.c_[age[who], sex[who], rng.normal(size=(len(who), 3))]
        y = level[who] + 0.2 * x[:, 2] + 0.1 * rng.normal(size=len(who))
        shares.append(
            coverage(MLPRegressor(random_state=0).fit(x[:1050], y[:1050]), x[1050:], y[1050:])
        )
    assert np.mean(shares) > 0.75


@pytest.mark.parametrize("count", [10, 24, 25, 100])
def test_a_new_shop_gets_the_deviation_between_shops(rng, count):
    shop, levels = np.arange(count).repeat(40), rng.normal(size=count)
    y = rng.normal(8.5 * levels[shop] / levels.std())
    x = {"shop": [f"s{each}" for each in shop], "x": rng.normal(size=len(y))}
    model = MLPRegressor(random_state=0).fit(x, y)
    std = model.predict({"shop": ["new", "s1"], "x": [0, 0]}, return_std=True)[1]
    np.testing.assert_allclose(std, [8.5, 1], rtol=0.3)


def test_integer_codes_are_learnt_as_if_they_were_declared(rng):
    x = np.c_[rng.integers(200, size=(3600, 2)), rng.normal(size=3600)]
    y = rng.normal(size=200)[x[:, :2].astype(int)].sum(axis=1) + rng.normal(0.5 * x[:, 2], 0.25)
    found, declared = (
        MLPRegressor(random_state=0, categorical_features=codes).fit(x[:2400], y[:2400])
        for codes in (None, [0, 1])
    )
    assert found.score(x[2400:], y[2400:]) > declared.score(x[2400:], y[2400:]) - 0.03
    assert {row["read as"][-6:] for row in found.columns_[:2]} <= {"groups", " codes"}


def test_independent_rows_and_smooth_grids_have_no_groups(rng):
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 30)] * 2), axis=-1).reshape(-1, 2)
    counts = rng.poisson(rng.lognormal(1, 1.5, (900, 1)), (900, 3))
    x = np.c_[grid, counts, 2 * grid[:, 0]]
    y = (
        np.sin(6 * x[:, 0]) * x[:, 1]
        + (x[:, 1] > 0.5)
        + rng.normal(size=900) * np.log1p(x[:, 2]) / 9
    )
    assert MLPRegressor(**QUICK).fit(x, y).encoder_.keys == []


def test_no_group_is_on_both_sides_of_a_fold(rng):
    keys = rng.random(30)[rng.zipf(1.5, 1000) % 30]
    folds = split_groups(np.arange(1000), keys, rng.integers(2, size=1000), 8, 0.125)
    for train, held in zip(*folds, strict=True):
        assert not set(keys[train]) & set(keys[held])
        assert len({*train, *held}) == 1000
    assert len(np.unique(folds.held)) == 1000


def test_a_model_with_groups_is_saved_exported_and_trained_on(rng, tmp_path):
    import onnxruntime

    (x, y, groups), known, new = study(rng, "rounded", subjects=60)
    x, rows = (
        each.assign(site=each["trait0"].astype(int).map("n{}".format).str[:2])
        for each in (x, pd.concat([known[0][:9], new[0][:9]]))
    )
    model = MLPRegressor(**QUICK, warm_start=True).fit(x, y, groups=groups)
    expected = model.predict(rows, return_std=True)
    assert "marks 60 groups" in str(model.columns_)
    save(tmp_path / "model", model)
    for copy in nn.load_predictor(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(copy.predict(rows, return_std=True), expected)
    np.testing.assert_allclose([model.predict(rows[i : i + 1])[0] for i in range(18)], expected[0])
    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
    np.testing.assert_allclose(session.run(["mean", "std"], model.onnx_inputs(rows)), expected)
    model.fit(pd.concat([x, rows]), np.r_[y, expected[0]]).partial_fit(x, y)
    assert "marks 69 groups" in str(model.columns_)


@pytest.mark.libraries("numpy", "cupy")
def test_groups_are_known_on_every_device(on, rng):
    (x, y, groups), known, new = study(rng, subjects=30)
    rows = np.r_[known[0][:9], new[0][:9]]
    model = MLPRegressor(**QUICK).fit(on(x.to_numpy()), on(y), groups=groups)
    assert model.predictor_.known_groups
    on.assert_close(model.predict(on(rows), True)[1], model.predict(rows, True)[1], float32=1e-3)


def test_groups_are_routed_as_metadata(rng):
    (x, y, groups), _, _ = study(rng, subjects=20)
    x = x.assign(trait0=groups, trait1=0.0, trait2=0.0, trait3=0.0)
    with sklearn.config_context(enable_metadata_routing=True):
        options = {"cv": GroupKFold(2), "params": {"groups": groups}, "return_estimator": True}
        found = cross_validate(MLPRegressor(**QUICK), x, rng.normal(size=len(y)), **options)
    assert all(model.predictor_.known_groups for model in found["estimator"])


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([1, 2], "a label for each of 9 rows"),
        ([1] * 9, "one group"),
        ([*"abcdefgh", None], "missing"),
    ],
)
def test_groups_that_cannot_be_used_are_named(groups, message):
    with pytest.raises(ValueError, match=f"groups: expected .*{message}"):
        MLPRegressor().fit(np.eye(9), np.arange(9), groups=groups)


@pytest.mark.parametrize("settings", [{"solver": "bayesian"}, {"early_stopping": False}])
def test_a_fit_that_holds_no_group_out_says_so(settings):
    with pytest.warns(UserWarning, match="groups has no effect"):
        MLPRegressor(max_iter=1, **settings).fit(np.c_[:9], np.arange(9), groups=np.arange(9) // 3)


@pytest.mark.parametrize("has_label", [False, True])
def test_known_subjects_whose_traits_are_missing_or_change(rng, has_label):
    (x, y, groups), known, _ = study(rng, subjects=100)
    x, rows = x.mask(rng.random(x.shape) < [0.02] * 4 + [0]), known[0]
    if has_label:  # Then it alone decides. It looks like a range.
        labels = np.array([f"{101 + i // 20}-{40 + i % 20}" for i in range(100)])
        x, rows = x.assign(id=labels[groups]), rows.assign(id=labels[known[2]], trait0=np.nan)
    model = MLPRegressor(random_state=0).fit(x, y, groups=groups)
    assert np.std(model.predict(rows) - known[1]) < 0.5
    assert np.std(model.predict(x) - y) < 0.5


def test_groups_are_found_for_many_classes_and_for_one_output_of_several(rng):
    (x, y, _), _, _ = study(rng, subjects=100)
    classes, outputs = np.digitize(y, [-1, -0.5, 0, 0.5, 1]), np.c_[rng.normal(size=(1000, 3)), y]
    assert MLPClassifier(**QUICK).fit(x, classes).predictor_.known_groups
    assert MLPRegressor(**QUICK).fit(x, outputs).predictor_.known_groups


def test_a_new_series_is_like_the_others_in_size(rng):
    sizes, shop = np.exp(4 + np.linspace(-2, 2, 40)), np.arange(40).repeat(4)
    y = np.r_[-1, rng.lognormal(np.log(sizes[shop]), 0.1)[1:]]  # With one refund.
    with pytest.warns(UserWarning, match="such as -1, count as 0"):
        model = MLPRegressor(random_state=0).fit({"shop": [f"s{i}" for i in shop]}, y)
    assert model.predict({"shop": "new"}) == pytest.approx(sizes.mean(), rel=0.4)
    low, median, high = model.predict_quantiles({"shop": "new"}, [0.025, 0.5, 0.975])[0]
    assert 2 < low < 20 < median < 120 < 200 < high
