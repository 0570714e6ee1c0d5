"""PyTorch's own functions, autograd and optimizers as an outside oracle."""

import numpy as np
import pytest
from helpers import (
    ACTIVATIONS,
    EXTENSIONS,
    PAIRS,
    SMOOTH,
    SMOOTH_PAIRS,
    cases,
    extended,
    placed,
    problem,
)

import nn_xp as nn

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.libraries("numpy", "cupy")

FUNCTIONS = {
    "identity": lambda z: z,
    "gelu": lambda z: F.gelu(z, approximate="tanh"),
    "sin": torch.sin,
    "exp": torch.exp,
    "softmax": lambda z: F.softmax(z, dim=1),
}
EACH = {"reduction": "none"}
COSTS = {
    "squared_error": lambda a, y: F.mse_loss(a, y, **EACH) / 2,
    "absolute_error": lambda a, y: F.l1_loss(a, y, **EACH),
    "huber": lambda a, y: F.huber_loss(a, y, **EACH),
    "quantile": lambda a, y: F.l1_loss(a, y, **EACH) / 2,
    "poisson": lambda a, y: F.poisson_nll_loss(a, y, log_input=False, eps=0, **EACH),
    "gamma": lambda a, y: a.log() + y / a,
    "tweedie": lambda a, y: 2 * a.sqrt() + 2 * y / a.sqrt(),
    "binary_cross_entropy": lambda a, y: F.binary_cross_entropy(a, y, **EACH),
    "cross_entropy": lambda a, y: F.cross_entropy(a.log(), y, **EACH)[:, None],
}


def outputs(net, params, a):
    for f, fan_in, fan_out in zip(
        (*net.activation, net.output), net.sizes, net.sizes[1:], strict=False
    ):
        block, params = params.tensor_split([(1 + fan_in) * fan_out])
        block = block.reshape(1 + fan_in, fan_out)
        a = (FUNCTIONS.get(f.name) or getattr(F, f.name))(F.linear(a, block[1:].T, block[0]))
    return a


def loss(net, cost, x, y, weights, l2):
    x, y, weights = map(torch.tensor, (x, y, weights))

    def of(params):
        costs = COSTS[cost](outputs(net, params, x), y).sum(dim=1)
        return (weights @ costs + l2 / 2 * params.square().sum()) / weights.sum()

    return of


@pytest.mark.parametrize(("activation", "output", "cost"), cases(ACTIVATIONS, PAIRS))
def test_value_and_gradient(on, activation, output, cost):
    net, params, x, y, weights = problem(activation, output, cost)
    value, gradient = torch.autograd.functional.vjp(
        loss(net, cost, x, y, weights, 0.3), torch.tensor(params)
    )
    objective = nn.Objective(net, on(x), on(y), cost, 0.3, sample_weight=on(weights))
    on.assert_close(objective.value(on(params)), value.numpy())
    on.assert_close(objective.gradient(on(params)), gradient.numpy())


@pytest.mark.parametrize(("activation", "output", "cost"), cases(SMOOTH, SMOOTH_PAIRS))
def test_hvp_and_jacobians(on, activation, output, cost):
    net, params, x, y, weights = problem(activation, output, cost)
    point, v = torch.tensor(params), net.init(1)
    _, product = torch.autograd.functional.vhp(
        loss(net, cost, x, y, weights, 0.3), point, torch.tensor(v)
    )
    objective = nn.Objective(net, on(x), on(y), cost, 0.3, sample_weight=on(weights))
    on.assert_close(objective.hvp(on(params), on(v)), product.numpy(), float32=1e-4)
    by_params, by_inputs = torch.autograd.functional.jacobian(
        lambda params, x: outputs(net, params, x), (point, torch.tensor(x))
    )
    on.assert_close(net.jacobian(on(params), on(x), "params"), by_params.numpy())
    on.assert_close(net.jacobian(on(params), on(x)), by_inputs.sum(dim=2).numpy())


@pytest.mark.parametrize("clip_norm", [None, 0.3])
@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        (nn.SGD(0.1), "SGD", {}),
        (nn.SGD(0.1, 0.9), "SGD", {"momentum": 0.9}),
        (nn.SGD(0.1, 0.9, nesterov=True), "SGD", {"momentum": 0.9, "nesterov": True}),
        (nn.Adam(0.01), "Adam", {}),
        (
            nn.Adam(0.01, 0.8, 0.9, 1e-3, 0.2),
            "AdamW",
            {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2},
        ),
    ],
)
def test_optimizers_step_for_step(on, ours, name, options, clip_norm):
    net, params, x, y, _ = problem()
    point = torch.tensor(params, requires_grad=True)
    theirs = getattr(torch.optim, name)([point], lr=ours.rate, **options)
    objective, result = nn.Objective(net, on(x), on(y)), on(params)
    for _ in range(4):
        for rows in np.split(np.arange(12), [5, 10]):
            theirs.zero_grad()
            loss(net, "squared_error", x[rows], y[rows], np.ones(len(rows)), 0)(point).backward()
            torch.nn.utils.clip_grad_norm_(point, clip_norm or np.inf)
            theirs.step()
        result = nn.train(
            objective, result, ours, epochs=1, batch_size=5, shuffle=False, clip_norm=clip_norm
        )
        on.assert_close(result.params, point.detach().numpy())


@pytest.mark.parametrize("output", ["identity", "tanh", "softmax"])
def test_vjp(on, output):
    net, params, x, _, _ = problem(output=output)
    cotangent = np.random.default_rng(1).normal(size=(12, 2))
    _, expected = torch.autograd.functional.vjp(
        lambda *given: outputs(net, *given),
        (torch.tensor(params), torch.tensor(x)),
        torch.tensor(cotangent),
    )
    for ours, theirs in zip(net.vjp(on(params), on(x), on(cotangent)), expected, strict=True):
        on.assert_close(ours, theirs.numpy())


def extended_loss(net, x, y, cost, l2, sample_weight, dy_dx=None, dy_dx_weight=1):
    x, y, weights = (torch.tensor(each).nan_to_num() for each in (x, y, sample_weight))
    weights, name = weights.reshape(len(x), -1), nn.costs.cost_for(net.output, cost).name

    def of(params):
        a = outputs(net, params, x)
        if name == "coupled":
            squares = ((a - y[:, :1]) ** 2).sum(1) / (2 + 2 * y[:, 1] ** 2)
            costs = (a.logsumexp(1) + squares + y[:, 2])[:, None]
        elif name == "gaussian":
            costs = F.gaussian_nll_loss(a[:, :2], y, a[:, 2:].exp(), **EACH)
        else:
            costs = COSTS[name](a, y)
        total = (weights * costs).sum() + l2 / 2 * params.square().sum()
        if dy_dx is not None:
            slopes = torch.func.jacrev(lambda x: outputs(net, params, x).sum(0))(x).transpose(0, 1)
            squares = (slopes - torch.tensor(dy_dx).nan_to_num()) ** 2
            total = (
                total
                + (weights[..., None] * torch.tensor(dy_dx_weight * np.ones(3)) * squares).sum() / 2
            )
        return total / weights.mean(1).sum()

    return of


@pytest.mark.parametrize(
    ("kind", "output", "activation"),
    [
        *((kind, "identity", "tanh") for kind in EXTENSIONS),
        *((kind, "softmax", "silu") for kind in ("row cost", "slopes")),
        *((kind, "sigmoid", "relu") for kind in ("row cost", "weights", "slope weights")),
    ],
)
def test_row_costs_output_weights_and_derivative_targets(on, kind, output, activation):
    net, params, given = extended(kind, output, activation)
    theirs, point, v = extended_loss(net, **given), torch.tensor(params), net.init(1)
    objective = nn.Objective(net, **placed(on, given))
    value, gradient = torch.autograd.functional.vjp(theirs, point)
    on.assert_close(objective.value(on(params)), value.numpy())
    for found, expected in zip(
        objective.value_and_gradient(on(params)), (value, gradient), strict=True
    ):
        on.assert_close(found, expected.numpy())
    if "slope" not in kind:
        product = torch.autograd.functional.vhp(theirs, point, torch.tensor(v))[1]
        on.assert_close(objective.hvp(on(params), on(v)), product.numpy(), float32=1e-4)


@pytest.mark.parametrize("kind", EXTENSIONS)
def test_training_with_those_and_frozen_parameters(on, kind):
    net, params, given = extended(kind)
    mask, point = np.arange(net.n_params) % 3 > 0, torch.tensor(params)
    free = point[mask].clone().requires_grad_()
    optimizer, of = torch.optim.AdamW([free], 0.01, weight_decay=0.2), extended_loss(net, **given)
    for _ in range(3):
        optimizer.zero_grad()
        of(point.masked_scatter(torch.tensor(mask), free)).backward()
        torch.nn.utils.clip_grad_norm_(free, 0.3)
        optimizer.step()
    objective, ours = nn.Objective(net, **placed(on, given)), nn.Adam(0.01, weight_decay=0.2)
    result = nn.train(objective, on(params), ours, epochs=3, clip_norm=0.3, trainable=mask)
    on.assert_close(result.params, point.masked_scatter(torch.tensor(mask), free.detach()).numpy())


@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        (nn.SGD(0.1, 0.9, nesterov=True), "SGD", {"momentum": 0.9, "nesterov": True}),
        (nn.Adam(0.1, weight_decay=0.2), "AdamW", {"weight_decay": 0.2}),
    ],
)
def test_a_stepper(on, ours, name, options):
    start, *gradients = np.random.default_rng(0).normal(size=(5, 2, 7))
    point, stepper = torch.tensor(start, requires_grad=True), nn.Stepper(ours, on(start))
    theirs = getattr(torch.optim, name)([point], lr=0.1, **options)
    for gradient in gradients:
        point.grad = torch.tensor(gradient)
        theirs.step()
        on.assert_close(stepper.step(on(gradient)), point.detach().numpy())
