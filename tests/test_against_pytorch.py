"""PyTorch's own functions, autograd and optimizers as an outside oracle."""

import numpy as np
import pytest
from helpers import ACTIVATIONS, PAIRS, SMOOTH, SMOOTH_PAIRS, cases, problem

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
