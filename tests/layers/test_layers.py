"""Every kind of layer works wherever a dense one does."""

import pickle
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from own_layers import LAYERS, Halves, Linear, Snake, layered

import nn_xp as nn
from nn_xp.backend import HOST, to_numpy
from nn_xp.layers import GatedDense

EACH = pytest.mark.parametrize("name", LAYERS)


def test_an_mlp_is_the_all_dense_case():
    mlp = nn.MLP((4, 5, 3), "tanh", "softmax")
    net = nn.Sequential(4, [nn.Dense(5, "tanh"), nn.Dense(3)], "softmax")
    assert net == mlp == pickle.loads(pickle.dumps(net))
    assert len({net, mlp}) == 1
    np.testing.assert_array_equal(net.init(3, members=2), mlp.init(3, members=2))
    assert repr(net) == "Sequential(4, [Dense(5, 'tanh'), Dense(3)], output='softmax')"


def test_networks_are_equal_by_their_layers_settings():
    def net(width=3, gain=0.5):
        return nn.Sequential(4, [nn.Residual([Snake(gain)]), Linear(width), Halves()])

    assert net() == net() == pickle.loads(pickle.dumps(net()))
    assert net() != net(width=2)
    assert net() != net(gain=np.ones(4)) == net(gain=np.ones(4))


def test_the_blocks_are_in_order_and_start_as_documented():
    net = nn.Sequential(4, [Halves(), nn.Residual([nn.LayerNorm(), Snake()]), Linear(3)])
    params = net.init(0)
    norm, snake, linear = net.layers(params)
    assert (norm.shape, snake.shape, linear.shape) == ((2, 2), (1, 2), (3, 3))
    np.testing.assert_array_equal(np.concat([norm, snake, linear], axis=None), params)
    assert (norm.tolist(), linear[0].any(), linear[1:].all()) == ([[0, 0], [1, 1]], False, True)


def test_only_biases_are_spared_the_penalty():
    net, params, x, y = layered([nn.LayerNorm(), Snake(), Linear(3)])
    pull = nn.Objective(net, x, y, l2=7, penalize_bias=False).gradient(params)
    pull -= nn.Objective(net, x, y).gradient(params)
    norm, _, linear = net.layers(params)
    norm[0] = linear[0] = 0
    np.testing.assert_allclose(pull, params, atol=1e-14)


@EACH
@pytest.mark.libraries("numpy", "cupy", "strict", "torch")
def test_a_stack_on_any_device_is_its_members_on_numpy(on, name):
    net, params, x, y = layered(name, "softmax", members=2)
    objective, own = nn.Objective(net, x, y), nn.Objective(net, on(x), on(y))
    on.assert_close(net(on(params), on(x)), [net(each, x) for each in params])
    on.assert_close(own.gradient(on(params)), [objective.gradient(each) for each in params])
    on.assert_close(
        own.hvp(on(params), on(params)), [objective.hvp(p, p) for p in params], 1e-10, 2e-4
    )
    for wrt in "inputs", "params":
        expected = [net.jacobian(each, x, wrt) for each in params]
        on.assert_close(net.jacobian(on(params), on(x), wrt), expected)


@EACH
@pytest.mark.libraries("numpy", "strict")
def test_derivatives_over_many_chunks_of_rows_are_those_of_one(on, name, monkeypatch):
    net, params, x, y = layered(name)
    cotangent = np.cos(net(params, x))

    def derivatives(params, x, y, cotangent):
        objective = nn.Objective(net, x, y)
        jacobians = [net.jacobian(params, x, wrt) for wrt in ("inputs", "params")]
        return *net.vjp(params, x, cotangent), *jacobians, objective.gradient(params)

    expected = derivatives(params, x, y, cotangent)
    monkeypatch.setattr("nn_xp.backend.passes._FEW_ENTRIES", 0)
    monkeypatch.setattr("nn_xp.backend.Device.rows_per_chunk", lambda self, entries: 3)
    for found, wanted in zip(
        derivatives(*map(on, (params, x, y, cotangent))), expected, strict=True
    ):
        on.assert_close(found, wanted)


@pytest.mark.libraries("jax")
def test_on_jax(on):
    net, params, x, y = layered([Snake(), nn.Residual([nn.LayerNorm()]), nn.Dense(3)])
    found = nn.Objective(net, on(x), on(y)).gradient(on(params))
    on.assert_close(found, nn.Objective(net, x, y).gradient(params))


@pytest.mark.libraries("numpy", "cupy")
@pytest.mark.parametrize("members", [None, 2])
@pytest.mark.parametrize("name", [*LAYERS, [Linear(5), nn.Dense(5, "relu"), Linear(3)]], ids=str)
def test_the_recorded_step_trains_as_the_reference_does(on, name, members, monkeypatch):
    net, params, x, y = layered(name, "softmax", members, rows=31)
    options = {"epochs": 2, "batch_size": 8, "dropout": 0.2, "validation": 0.2}

    def run(on):
        return nn.train(
            nn.Objective(net, on(x), on(y), l2=0.1), on(params), nn.SGD(0.05), **options
        )

    found = run(on)
    assert ("from Python" in found.engine) == on.is_plain
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    expected = run(np.asarray)
    on.assert_close(found.state["params"], expected.state["params"], float32=2e-4)
    np.testing.assert_allclose(
        found.history["validation_loss"], expected.history["validation_loss"], 1e-4
    )


@EACH
@pytest.mark.parametrize(
    "solver", [nn.LBFGS(), nn.ConjugateGradient(), nn.Rprop(), nn.LevenbergMarquardt()], ids=repr
)
def test_every_solver_descends(name, solver):
    net, params, x, _ = layered(name)
    objective = nn.Objective(net, x, net(net.init(1), x))
    result = nn.minimize(objective, params, solver, max_steps=40)
    assert objective.value(result.params) < objective.value(params) / 5


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Dense(3), nn.Residual([nn.Dense(3, "tanh")]), nn.Dense(1)],
        # Over only a few units, a norm makes spikes where they are all alike.
        [Snake(), nn.Dense(12, "tanh"), nn.LayerNorm(), Linear(1)],
    ],
    ids=["dense ends", "other ends"],
)
def test_a_bayesian_fit_finds_the_noise_and_the_inputs_that_matter(layers):
    rng, net = np.random.default_rng(0), nn.Sequential(2, layers)
    x = rng.normal(0, 2, (120, 2))
    objective = nn.Objective(net, x, rng.normal(3 + np.tanh(x[:, 0] / 2), 0.1))
    result = nn.minimize(objective, net.init(0), nn.LevenbergMarquardt(bayesian=True))
    assert result.posterior.noise == pytest.approx(0.1, rel=0.25)
    assert result.posterior.relevance == pytest.approx([1.05, 0], abs=0.25)
    misses = net(result.params, x)[:, 0] - 3 - np.tanh(x[:, 0] / 2)
    assert np.mean(np.abs(misses) < 3 * result.posterior.std(x, noise=False)[:, 0]) > 0.9


class ShortIndices(Linear):
    def forward(self, xp, params, x):
        return x @ params[1:] + params[0]


class Doubling(nn.Layer):
    def outputs(self, inputs):
        return 2 * inputs

    def forward(self, xp, params, x):
        return xp.concat([x, x * x], axis=1)


@pytest.mark.parametrize("name", [*LAYERS, [Doubling(), nn.LayerNorm(), ShortIndices(2)]], ids=str)
@pytest.mark.parametrize("members", [None, 2])
def test_onnx(name, members):
    import onnxruntime

    net, params, x, _ = layered(name, "softmax", members)
    session = onnxruntime.InferenceSession(nn.to_onnx(net, params).SerializeToString())
    np.testing.assert_allclose(session.run(["y"], {"x": x})[0], net(params, x), atol=1e-9)


def test_a_gated_layer_folds_into_a_dense_one(on):
    plain, start, x, y = layered([Snake(), nn.Dense(5, "tanh"), nn.Dense(3)], members=2)
    gated = GatedDense(5, "tanh", [0, 0, 1, 2], [1, 0.4, 2.4, 0.5])
    net = nn.Sequential(4, [Snake(), gated, nn.Dense(3)])
    params = net.chain[1].unfold(HOST, start)
    np.testing.assert_allclose(net.chain[1].fold(HOST, params), start)
    expected = nn.Objective(plain, x, y, l2=3, penalize_bias=False).value(start)
    objective = nn.Objective(net, on(x), on(y), l2=3, penalize_bias=False)
    on.assert_close(objective.value(on(params)), expected)


class Sorted(Snake):
    def forward(self, xp, params, x):
        return super().forward(xp, params, x) + 0 * xp.sort(x, axis=1)


def test_a_layer_that_cannot_be_recorded_trains_eagerly_with_the_reason():
    def run(layer):
        net, params, x, y = layered([nn.Dense(3, "tanh"), layer])
        return nn.train(nn.Objective(net, x, y), params, nn.SGD(0.1), epochs=3, batch_size=4)

    found = run(Sorted())
    assert found.engine.endswith("a function of 'Sorted' cannot be recorded (it uses xp.sort)")
    np.testing.assert_allclose(found.params, run(Snake()).params)


@pytest.mark.libraries("numpy", "cupy")
def test_a_callback_may_change_a_layer_s_setting(on):
    class Changing(Snake):
        __setattr__ = object.__setattr__

    def run(layer, start, **options):
        net, params, x, y = layered([nn.Dense(3, "tanh"), layer])
        start = on(params) if start is None else start
        return nn.train(nn.Objective(net, on(x), on(y)), start, nn.SGD(0.1), **options).params

    layer = Changing()
    found = run(layer, None, epochs=2, callback=lambda result: setattr(layer, "gain", 2.0))
    on.assert_close(found, to_numpy(run(Snake(2.0), run(Snake(), None, epochs=1), epochs=1)))


def test_a_layer_may_write_over_what_it_gets(on):
    class InPlace(Snake):
        def forward(self, xp, params, x):
            params *= 1.0
            x += self.gain * xp.sin(params * x)
            return x

    net, params, x, y = layered([nn.Dense(3, "tanh"), InPlace()])
    expected = nn.Objective(layered([nn.Dense(3, "tanh"), Snake()])[0], x, y).gradient(params)
    on.assert_close(nn.Objective(net, on(x), on(y)).gradient(on(params)), expected)


def altered(**methods):
    return type("Faulty", (Linear,), methods)(3)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (altered(backward=nn.Layer.backward), "a method `backward`"),
        (altered(outputs=nn.Layer.outputs), r"shape \(5, 4\) from `forward`, found shape \(5, 3\)"),
        (altered(forward=lambda *_: None), "from `forward`, found None"),
        (altered(backward=lambda self, xp, p, x, g: x), r"\(grad_params, grad_x\) from `backward`"),
        (altered(backward=lambda self, xp, p, x, g: (x, p)), "from `backward`, found shape"),
        (altered(backward=lambda self, xp, p, x, g: (None, x)), "from `backward`, found None"),
        (altered(forward=lambda self, xp, p, x: (x - x.mean(0)) @ p[1:]), "the other rows"),
        (altered(forward=lambda self, xp, p, x: vars(self).update(x=x) or x @ p[1:]), "no state"),
        (altered(shape=lambda *_: (2, 2, 2)), "at most two sizes"),
        (altered(init=lambda *_: np.zeros(15)), r"shape \(5, 3\) from `init`"),
    ],
)
def test_a_faulty_layer_is_refused_by_name(layer, message):
    def use():
        net, _, x, y = layered([layer])
        nn.Objective(net, x, y)

    with pytest.raises(ValueError, match=f"^layer 'Faulty'.*{message}"):
        use()


def test_second_derivatives_name_the_method_that_they_lack():
    net, params, x, y = layered([Linear(3)])
    with pytest.raises(ValueError, match="layer 'Linear': expected a method `jvp`"):
        nn.Objective(net, x, y).hvp(params, params)
    with pytest.raises(ValueError, match="layer 'Linear': expected a method `jvp`"):
        nn.Objective(net, x, y, dy_dx=np.ones((7, 3, 4))).gradient(params)


def test_onnx_names_a_layer_that_it_cannot_hold():
    net, params, *_ = layered([altered(forward=lambda self, xp, p, x: np.sort(x) @ p[1:])])
    with pytest.raises(ValueError, match=r"^layer 'Faulty'.*ONNX"):
        nn.to_onnx(net, params)


def test_a_subclass_of_dense_has_its_own_methods_called():
    @dataclass(frozen=True, init=False)
    class Zeroed(nn.Dense):
        def init(self, noise):
            return 0 * noise

    class Doubled(nn.Dense):
        def forward(self, xp, params, x):
            return 2 * x @ params[1:]

    assert not nn.Sequential(2, [Zeroed(3)]).init(0).any()
    assert nn.Sequential(1, [Doubled(1)])([0.0, 3.0], [[1.0]]) == 6


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Sequential(4, []), "one or more layers"),
        (lambda: nn.Sequential(4, nn.Dense(1)), "a list"),
        (lambda: nn.Sequential(4, [nn.LayerNorm]), "instances of Layer"),
        (lambda: nn.Sequential(4, [Halves()]), "at least one with parameters"),
        (lambda: nn.Sequential(0, [nn.Dense(1)]), "inputs: expected a whole number"),
        (lambda: nn.Sequential(4, [nn.Dense(1)], "softmax"), "two or more outputs"),
        (lambda: nn.Sequential(4, [nn.Residual([nn.Dense(5)])]), "inputs, 4, found 5"),
        (lambda: nn.Sequential(2, [GatedDense(1, None, [0, 10**9], [1, 1])]), "a rising group"),
        (lambda: nn.Dense(3, "softmax"), "which is an output"),
    ],
)
def test_a_network_that_cannot_be_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_dropout_with_no_layer_to_follow_is_refused():
    net, params, x, y = layered([nn.Dense(5), Snake(), nn.Dense(3, "tanh")])
    with pytest.raises(ValueError, match="dropout: expected 0, as no hidden Dense"):
        nn.train(nn.Objective(net, x, y), params, nn.Adam(), epochs=1, dropout=0.1)


@pytest.mark.parametrize(
    ("layers", "x_unit", "y_unit"),
    [([Snake(), nn.Dense(1)], 100, 1), ([nn.Dense(1), Snake()], 1, 1e-3)],
)
def test_a_bayesian_fit_refuses_units_that_no_layer_can_take_over(layers, x_unit, y_unit):
    net, params, x, y = layered(layers)
    objective = nn.Objective(net, x * x_unit, y * y_unit)
    with pytest.raises(ValueError, match=f"^{'xy'[x_unit == 1]}: expected standardised columns"):
        nn.minimize(objective, params, nn.LevenbergMarquardt(bayesian=True))


class Projection(nn.Layer):
    def __init__(self, matrix):
        self.matrix = matrix

    def forward(self, xp, params, x):
        return x @ xp.asarray(self.matrix, dtype=x.dtype, device=x.device)

    def backward(self, xp, params, x, grad_a):
        return None, grad_a @ xp.asarray(self.matrix.T, dtype=x.dtype, device=x.device)


@pytest.mark.libraries("numpy", "cupy", "strict")
def test_a_layer_s_own_array_serves_every_device(on):
    net, params, x, y = layered([nn.Dense(3, "tanh"), Projection(np.arange(9.0).reshape(3, 3))])
    found = nn.train(nn.Objective(net, on(x), on(y)), on(params), nn.SGD(1e-3), epochs=2)
    assert ("from Python" in found.engine) == (on.is_plain or on.library == "strict")
    on.assert_close(
        found.params, nn.train(nn.Objective(net, x, y), params, nn.SGD(1e-3), epochs=2).params
    )


def test_an_array_left_on_the_host_names_its_layer(gpu):
    layer = type("Left", (Projection,), {"forward": lambda self, xp, p, x: x @ self.matrix})
    net, params, x, _ = layered([nn.Dense(3), layer(np.eye(3))])
    with pytest.raises(TypeError, match="In layer 'Left', bring your own arrays"):
        net(nn.to_device(params, gpu), nn.to_device(x, gpu))


def test_a_layer_s_float64_array_does_not_widen_the_outputs():
    net, params, x, _ = layered([altered(forward=lambda self, xp, p, x: x @ np.ones((4, 3)))])
    assert net(params.astype("f"), x.astype("f")).dtype == "float32"


def test_a_call_of_a_dense_layer_s_forward_is_refused_by_name():
    net, params, x, _ = layered([altered(forward=lambda _, *given: nn.Dense(3).forward(*given))])
    with pytest.raises(ValueError, match="write their formula out"):
        net(params, x)


@pytest.mark.parametrize("name", ["_shift", "has_bias"])
def test_an_attribute_that_a_file_would_lose_is_refused(name, tmp_path):
    layer = Snake()
    vars(layer)[name] = 3.0
    with pytest.raises(ValueError, match="layer 'Snake': expected its class to make it again"):
        nn.save(tmp_path / "net", *layered([layer])[:2])
