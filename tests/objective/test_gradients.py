import numpy as np
import pytest
import scipy.optimize
from helpers import ACTIVATIONS, PAIRS, cases, differences, peak_bytes, problem, ridge, toy
from hypothesis import given
from hypothesis import strategies as st

import nn_xp as nn
from nn_xp.activations import as_activation
from nn_xp.backend import HOST


@pytest.mark.parametrize(("activation", "output", "cost"), cases(ACTIVATIONS, PAIRS))
def test_backpropagation_matches_differences(on, activation, output, cost):
    net, params, x, y, weights = problem(activation, output, cost)
    plain = nn.Objective(net, x, y, cost, 0.3, sample_weight=weights)
    objective = nn.Objective(net, on(x), on(y), cost, 0.3, sample_weight=on(weights))
    value, gradient = objective.value_and_gradient(on(params))
    on.assert_close(value, plain.value(params))
    on.assert_close(objective.value(on(params)), plain.value(params))
    on.assert_close(gradient, differences(plain.value, params), 1e-7)


@pytest.mark.libraries("numpy", "cupy", "strict", "torch")
@given(
    hidden=st.lists(
        st.tuples(st.integers(1, 5), st.sampled_from(["relu", "tanh", "gelu"])), max_size=4
    ),
    inputs=st.integers(1, 4),
    outputs=st.integers(2, 3),
    rows=st.integers(1, 6),
    members=st.integers(1, 3),
    pair=st.sampled_from(PAIRS),
    penalize_bias=st.booleans(),
)
def test_any_architecture(on, hidden, inputs, outputs, rows, members, pair, penalize_bias):
    sizes = (inputs, *(width for width, _ in hidden), outputs)
    net, params, x, y, _ = problem([name for _, name in hidden], *pair, sizes, rows)
    stack = params + 0.1 * net.init(1, members=members)
    plain = nn.Objective(net, x, y, pair[1], 0.5, penalize_bias)
    objective = nn.Objective(net, on(x), on(y), pair[1], 0.5, penalize_bias)
    expected = [differences(plain.value, member) for member in stack]
    on.assert_close(objective.gradient(on(stack)), expected, 1e-7)
    on.assert_close(nn.numerical_gradient(objective, on(stack)), expected, 1e-7)


@pytest.mark.parametrize("penalize_bias", [True, False])
def test_value_follows_the_definition_with_four_outputs(on, penalize_bias):
    net, params, x, y, weights = problem(sizes=(3, 4))
    block = params.reshape(4, 4)
    residuals, penalised = block[0] + x @ block[1:] - y, block * [[penalize_bias], [1], [1], [1]]
    value = weights @ (residuals**2).sum(axis=1) / 2 + 0.7 / 2 * (penalised**2).sum()
    gradient = np.c_[np.ones(12), x].T @ (weights[:, None] * residuals) + 0.7 * penalised
    objective = nn.Objective(net, on(x), on(y), None, 0.7, penalize_bias, on(weights))
    on.assert_close(objective.value(on(params)), value / weights.sum())
    on.assert_close(objective.gradient(on(params)), gradient.ravel() / weights.sum())


def test_a_vector_of_targets_is_one_column(on):
    net, params, x, y, _ = problem(sizes=(3, 4, 1))
    expected = nn.Objective(net, x, y).gradient(params)
    on.assert_close(nn.Objective(net, on(x), on(y[:, 0])).gradient(on(params)), expected)


@pytest.mark.parametrize("form", [np.asarray, np.uint8, np.float64, lambda labels: labels[:, None]])
def test_labels_are_one_hot_targets(on, form):
    net, params, x, _, _ = problem(output="softmax", sizes=(3, 4, 3))
    labels = np.arange(12) % 3
    expected = nn.Objective(net, x, np.eye(3)[labels]).gradient(params)
    on.assert_close(nn.Objective(net, on(x), on(form(labels))).gradient(on(params)), expected)


def test_weights_count_as_repeats(on):
    net, params, x, y, _ = problem()
    repeats = np.arange(12) % 3
    expected = nn.Objective(net, x.repeat(repeats, 0), y.repeat(repeats, 0), l2=2).gradient(params)
    objective = nn.Objective(net, on(x), on(y), l2=2, sample_weight=on(repeats))
    on.assert_close(objective.gradient(on(params)), expected)


def test_each_member_can_have_its_own_rows(on):
    net, _, x, y, weights = problem()
    rows, stack = np.array([[0, 3, 5, 5], [11, 2, 1, 7]]), net.init(0, members=2)
    objective = nn.Objective(net, on(x), on(y), l2=2, sample_weight=on(weights)).subset(rows)
    expected = [
        nn.Objective(net, x[own], y[own], l2=2, sample_weight=weights[own]).gradient(params)
        for own, params in zip(rows, stack, strict=True)
    ]
    on.assert_close(objective.gradient(on(stack)), expected)
    on.assert_close(nn.numerical_gradient(objective, on(stack)), expected, 1e-8)


@pytest.mark.parametrize(("output", "cost"), PAIRS)
def test_huge_logits_give_a_finite_loss_and_gradient(on, output, cost):
    net, _, _, y, _ = problem(output=output, cost=cost, sizes=(1, 2), rows=2)
    objective = nn.Objective(net, on([[1e4], [-1e4]]), on(y), cost)
    for result in objective.value_and_gradient(on([0.0, 0.0, 1.0, -1.0])):
        assert np.isfinite(on.get(result)).all()


def test_cross_entropies_are_exact_at_huge_logits(on):
    x, params = on([[1e4]]), on([0.0, 0.0, 1.0, -1.0])
    for output in "softmax", "sigmoid":
        objective = nn.Objective(nn.MLP((1, 2), output=output), x, on([1]))
        on.assert_close(objective.value(params), 2e4)
        on.assert_close(objective.gradient(params), [1, -1, 1e4, -1e4])


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_no_activation_overflows(name, precision):
    f, z = as_activation(name), np.array([-1e37, -1e4, -100, 0, 100, 1e4, 1e37], precision)
    with np.errstate(all="raise", under="ignore"):
        a = f.value(np, z)
        for result in a, f.slope(np, z, a) + 0 * a, f.curvature(np, z, a) + 0 * a:
            assert result.dtype == precision
            assert np.isfinite(result).all()


def test_a_custom_activation_and_cost_that_cannot_be_fused(on):
    hard = nn.Activation(
        "hard_tanh",
        lambda xp, z: xp.clip(z, -1.0, 1.0),
        lambda xp, z, a: xp.where(xp.abs(z) < 1, xp.ones_like(z), xp.zeros_like(z)),
    )
    cubic = nn.Cost(
        "cubic",
        lambda xp, a, y: xp.abs(a - y) ** 3 / 3,
        lambda xp, a, y: xp.sign(a - y) * (a - y) ** 2,
    )
    net, params, x, y, _ = problem(hard)
    expected = differences(nn.Objective(net, x, y, cubic).value, params)
    on.assert_close(nn.Objective(net, on(x), on(y), cubic).gradient(on(params)), expected, 1e-7)


def test_a_solver_s_gradients_are_not_overwritten_by_its_later_ones(on):
    net, params, x, y, _ = problem()
    first, _ = nn.Objective(net, on(x), on(y)).evaluate(
        lambda own, at: [own.value_and_gradient(each)[1] for each in (at, 2 * at)], on(params)
    )
    on.assert_close(first, nn.Objective(net, x, y).gradient(params))


def test_a_user_s_gradient_may_reuse_its_buffer():
    net, params, x, y, _ = problem()
    buffer = np.empty(net.n_params)

    def reusing(objective, params):
        buffer[:] = nn.backpropagation(objective, params)
        return buffer

    found, expected = (
        nn.minimize(nn.Objective(net, x, y, gradient=gradient), params, nn.LBFGS(), max_steps=5)
        for gradient in (reusing, nn.backpropagation)
    )
    np.testing.assert_allclose(found.params, expected.params)


@pytest.mark.libraries("numpy", "cupy")
def test_an_epoch_s_result_is_not_overwritten_by_later_epochs(on):
    net, params, x, y, _ = problem()
    objective, seen = nn.Objective(net, on(x), on(y)), []
    nn.train(objective, on(params), nn.Adam(), epochs=2, callback=seen.append)
    alone = nn.train(objective, on(params), nn.Adam(), epochs=1)
    on.assert_close(seen[0].params, on.get(alone.params), 0, 0)
    on.assert_close(
        seen[0].state["moments"]["first"], on.get(alone.state["moments"]["first"]), 0, 0
    )


def test_chunks_add_up_to_the_whole(monkeypatch):
    net, params, x, y, weights = problem(output="softmax", rows=50)
    objective = nn.Objective(net, x, y, l2=1, sample_weight=weights)

    def everything():
        trained = nn.train(objective, params, nn.SGD(0.1), epochs=2, batch_size=20).params
        return np.r_[objective.gradient(params), objective.hvp(params, params), trained]

    whole = everything()
    monkeypatch.setattr(HOST, "chunk_size", 7)
    np.testing.assert_allclose(everything(), whole, atol=1e-13)


def test_a_gradient_over_a_million_rows_needs_bounded_memory():
    net, x = nn.MLP((8, 64, 10), output="softmax"), np.ones((1_000_000, 8), np.float32)
    labels, params = np.zeros(len(x), int), net.init(0, like=x)
    assert peak_bytes(lambda: nn.Objective(net, x, labels).gradient(params)) < 16e6


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_scipy_minimizes_it(precision):
    x, y = (array.astype(precision) for array in toy())
    objective = nn.Objective(nn.MLP((4, 1)), x, y, l2=30)
    found = scipy.optimize.minimize(objective.value_and_gradient, objective.net.init(0), jac=True)
    assert found.success
    np.testing.assert_allclose(found.x, ridge(x, y, 30), atol=1e-4)
