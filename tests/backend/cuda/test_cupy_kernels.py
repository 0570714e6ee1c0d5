"""Each operation of a fused kernel beside NumPy, and passes on the arrays of a caller."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from helpers import launches, problem

import nn_xp as nn
from nn_xp.backend import SparseRows, Workspace, device_named, fastest_engine, passes
from nn_xp.backend.tracing.graph import ELEMENTWISE

PRECISIONS = pytest.mark.parametrize("precision", ["float32", "float64"])


def recorded(gpu, precision, function, *arrays):
    """What `function(engine, *buffers)` returns once its recording has run."""
    device = device_named(gpu).at(precision)
    with device.active():
        engine, found = fastest_engine(device), []
        buffers = [engine.copy(device.floats(array)) for array in arrays]
        engine.record(lambda _: found.extend(function(engine, *buffers)), (), 1)(0, 1)
        return [each.get() for each in found]


def assert_close(found, expected, precision, scale=1):
    assert (found.shape, found.dtype) == (expected.shape, precision)
    tolerance = 20 * np.finfo(precision).eps * scale
    np.testing.assert_allclose(found, expected, tolerance, tolerance)


@PRECISIONS
@pytest.mark.parametrize("members", [(), (3,)])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (5, 7, 3), (70, 33, 132), (2, 700, 18), (3, 9, 1100), (37, 300, 200)]
)
def test_products_of_any_layout(gpu, precision, members, shape):
    (rows, depth, width), rng = shape, np.random.default_rng(0)
    a, b = rng.normal(size=(rows, depth)), rng.normal(size=(*members, depth, width))
    total = rng.normal(size=(*members, rows, width))

    def products(engine, a, a_turned, b, b_turned, b_shifted, total):
        pairs = (a, b), (a_turned.mT, b), (a, b_turned.mT), (a_turned.mT, b_shifted[..., 1:])
        found = [engine.matmul(*pair, engine.buffer(total.shape)) for pair in pairs]
        return [*found, engine.add_product(total, a, b)]

    shifted = np.concat([b[..., :1] * np.nan, b], axis=-1)
    *found, added = recorded(gpu, precision, products, a, a.mT, b, b.mT, shifted, total)
    for each in *found, added - total.astype(precision):
        assert_close(each, a @ b, precision, depth**0.5)


@PRECISIONS
@pytest.mark.parametrize("shape", [(1, 1), (2, 300, 3), (70, 10), (9, 200), (3, 600), (2, 40_000)])
def test_reductions(gpu, precision, shape):
    a, b = np.random.default_rng(0).normal(size=(2, *shape))

    def reductions(engine, a, b):
        return engine.row_max(a), engine.row_sum(a), engine.row_dot(a, b), engine.matrix_sum(a)

    sums = [each.sum(-1, keepdims=True) for each in (a, a * b)]
    expected = a.max(-1, keepdims=True), *sums, a.sum((-2, -1), keepdims=True)
    for pair in zip(recorded(gpu, precision, reductions, a, b), expected, strict=True):
        assert_close(*pair, precision, a.size**0.5)


def every_function(xp, *arrays):
    *_, a, b = arrays
    tests = {"logical_not": (a > 0,), "where": (a > b, a, -np.inf)}
    tests |= dict.fromkeys(("logical_and", "logical_or", "logical_xor"), (a > 0, b > 0))
    arguments = [tests.get(name) or (a, b)[: getattr(np, name).nin] for name in FUNCTIONS]
    return tuple(getattr(xp, name)(*each) for name, each in zip(FUNCTIONS, arguments, strict=True))


FUNCTIONS = sorted(ELEMENTWISE - {"astype", "broadcast"})


@PRECISIONS
def test_every_elementwise_function_keeps_nan_and_infinity(gpu, precision):
    values = np.array([-np.inf, -30, -2, -0.5, 0, 1e-5, 1, 2, 7.5, np.inf, np.nan], precision)
    a, b = np.meshgrid(values, values)

    def apply(engine, a, b):
        return engine.fuse(every_function)(*(engine.buffer(a.shape) for _ in FUNCTIONS), a, b)

    with np.errstate(all="ignore"):
        expected = every_function(np, a, b)
    found = recorded(gpu, precision, apply, a, b)
    for name, ours, theirs in zip(FUNCTIONS, found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 8 * np.finfo(precision).eps, 1e-37, err_msg=name)


@PRECISIONS
@pytest.mark.parametrize("members", [(), (2,)])
def test_sparse_products_with_unsorted_and_repeated_columns(gpu, precision, members):
    rng, device = np.random.default_rng(0), device_named(gpu).at(precision)
    starts = np.cumsum([0, *rng.integers(6, size=90)])
    stored = rng.normal(size=starts[-1]), rng.integers(50, size=starts[-1]), starts
    x, numbers = scipy.sparse.csr_array(stored, (90, 70)), rng.integers(90, size=(*members, 300))
    dense = np.c_[np.ones(90), x.toarray()][numbers]
    weights, delta = rng.normal(size=(*members, 71, 5)), rng.normal(size=(*members, 300, 5))
    rows = SparseRows.of(x, device).picking(device.move(numbers))

    def products(engine, weights, delta):
        forward = engine.sparse_matmul(rows, weights, engine.buffer(delta.shape))
        return forward, engine.sparse_matmul(rows.mT, delta, engine.buffer(weights.shape))

    found = recorded(gpu, precision, products, weights, delta)
    with device.active():
        eager = Workspace(device, members, 300).engine
        found += [a.get() for a in products(eager, *map(device.floats, (weights, delta)))]
    for pair in zip(found, [dense @ weights, dense.mT @ delta] * 2, strict=True):
        assert_close(*pair, precision, 10)


def test_every_kernel_compiles_for_the_h100(gpu, monkeypatch):
    """To machine code, which also checks their shared memory and their arguments' size."""
    import cupy

    from nn_xp.backend.cuda import fused

    def noting(index, precision, text, compiled=fused._compiled):
        sources.add(fused._source(precision, text))
        return compiled(index, precision, text)

    sources = set()
    monkeypatch.setattr(fused, "_compiled", noting)
    monkeypatch.setattr(passes, "_kept", {})
    test_sparse_products_with_unsorted_and_repeated_columns(gpu, "float64", ())
    layers = [nn.layers.GatedDense(4, "gelu", [0, 0, 1], [1, 1, 1]), nn.Dense(3)]
    net, x = nn.Sequential(3, layers, "softmax"), nn.to_device(np.eye(3, dtype="f"), gpu)
    nn.train(nn.Objective(net, x, x), net.init(0, x), nn.Adam(), epochs=1, dropout=0.1)
    nn.MLP((3, 2)).jacobian(x.ravel()[:8], x, wrt="params")
    bodies = "".join(source.partition("nn_xp_fused")[2] for source in sources)
    for name in ["gather", "outer", "sum_ranges", "flag_unless_finite", "reduce", "product"]:
        assert f"\n{name}<" in bodies
    for source in sources:
        program = cupy.cuda.nvrtc.createProgram(source, "kernel.cu", [], [])
        cupy.cuda.nvrtc.compileProgram(program, ["-std=c++17", "-arch=sm_90", "-default-device"])
        assert cupy.cuda.nvrtc.getCUBIN(program).startswith(b"\x7fELF")


# Passes.


@pytest.mark.parametrize("members", [None, 2])
def test_a_call_takes_three_launches_for_arrays_of_any_layout(gpu, emulator, members):
    net, _, x, _, _ = problem("tanh", "softmax", rows=12)
    params = net.init(0, members=members)
    on_gpu, rows = nn.to_device(params, gpu), nn.to_device(x, gpu)
    spaced = nn.to_device(np.repeat(params, 2, axis=-1), gpu)[..., ::2]
    for given in on_gpu, spaced:
        for part in rows[:6], rows[6:], rows[::-2], nn.to_device(x.T, gpu).T[3:9]:
            net(given, part)
            with emulator.count() as counts:
                found = net(given, part)
            assert (launches(counts), counts.to_host, counts.to_device) == (3, 0, 0)
            np.testing.assert_allclose(found.get(), net(params, part.get()), atol=1e-14)


@pytest.mark.parametrize("members", [None, 2])
def test_many_blocks_of_rows_give_what_one_does(gpu, monkeypatch, members):
    monkeypatch.setattr(passes, "_MOST_GPU_ROWS", 4)
    net, _, x, y, weights = problem("tanh", "softmax", rows=11)
    params = net.init(0, members=members)

    def results(params, x, y, weights):
        objective = nn.Objective(net, x, y, l2=0.1, sample_weight=weights)
        jacobians = [net.jacobian(params, x, wrt) for wrt in ("inputs", "params")]
        derivatives = *objective.value_and_gradient(params), objective.hvp(params, params)
        return net(params, x), *net.vjp(params, x, y), *jacobians, *derivatives

    found = results(*(nn.to_device(array, gpu) for array in (params, x, y, weights)))
    for ours, expected in zip(found, results(params, x, y, weights), strict=True):
        np.testing.assert_allclose(ours.get(), expected, atol=1e-13)


def test_a_refused_call_leaves_no_trace_and_results_are_never_overwritten(gpu):
    net, params, x, _, _ = problem(rows=8)
    given, rows = nn.to_device(params, gpu), nn.to_device(x, gpu)
    first, spoilt = net(given, rows), nn.to_device(np.vstack([x[:7], x[7] * np.nan]), gpu)
    with pytest.raises(ValueError, match="x: expected finite"):
        net(given, spoilt)
    doubled = nn.to_device(2 * params, gpu)
    np.testing.assert_allclose(net(doubled, rows[:7]).get(), net(2 * params, x[:7]))
    np.testing.assert_allclose(first.get(), net(params, x))


@pytest.mark.parametrize("members", [None, 2])
def test_calls_of_any_size_share_a_few_graphs_and_their_memory(gpu, emulator, monkeypatch, members):
    import cupy

    monkeypatch.setattr(passes, "_kept", {})
    net, _, x, y, _ = problem("tanh", "softmax", rows=130)
    params = net.init(0, members=members)
    given, rows, cotangent = (nn.to_device(array, gpu) for array in (params, x, y))
    net(given, rows[:65])
    with emulator.count() as counts:
        for count in 128, 66, 101:
            np.testing.assert_allclose(net(given, rows[:count]).get(), net(params, x[:count]))
    assert launches(counts) == 3 * 3

    monkeypatch.setattr("nn_xp.backend.cuda.recording._MOST_SHAPES", 2)
    used = []
    with device_named(gpu).active():
        for count in range(65, 75):
            net.vjp(given, rows[:count], cotangent[:count])
            used.append(cupy.get_default_memory_pool().used_bytes())
    assert max(used[5:]) <= max(used[:5])


@pytest.mark.usefixtures("only_cublas")
def test_what_is_kept_for_many_streams_stays_within_the_limit(gpu, monkeypatch):
    import cupy

    monkeypatch.setattr(passes, "_MOST_KEPT_BYTES", 2**26)
    net, x = nn.MLP((64, 64)), nn.to_device(np.ones((64, 64)), gpu)
    params, pool = net.init(0, like=x), cupy.get_default_memory_pool()
    with device_named(gpu).active():
        before = pool.used_bytes()
        for stream in [cupy.cuda.Stream() for _ in range(8)]:
            with stream:
                net(params, x)
        assert 2**25 < pool.used_bytes() - before <= 2**26


def test_a_deep_network_s_equal_products_share_their_code(gpu):
    net, params, x, y, _ = problem("tanh", sizes=(3, *[5] * 10, 2))
    found = nn.Objective(net, x, y, device=gpu).gradient(nn.to_device(params, gpu))
    np.testing.assert_allclose(found.get(), nn.Objective(net, x, y).gradient(params), atol=1e-14)


def test_a_spare_row_that_overflows_refuses_nothing(gpu):
    net, x = nn.MLP((1, 1)), nn.to_device([[1.0], [2.0], [3.0], [1e300]], gpu)
    net(nn.to_device([0.0, 1.0], gpu), x)
    found = net(nn.to_device([0.0, 1e100], gpu), x[:3])
    np.testing.assert_allclose(found.get(), [[1e100], [2e100], [3e100]])


def test_a_changed_constant_compiles_nothing(gpu):
    from nn_xp.backend.cuda import fused

    net, params, x, y, _ = problem()
    x, y, params = (nn.to_device(array, gpu) for array in (x, y, params))
    compiled = []
    for threshold in 0.3, 0.7:
        found = nn.Objective(net, x, y, nn.huber(threshold)).gradient(params).get()
        expected = nn.Objective(net, x.get(), y.get(), nn.huber(threshold)).gradient(params.get())
        np.testing.assert_allclose(found, expected, atol=1e-14)
        compiled.append(fused._compiled.cache_info().misses)
    assert compiled[0] == compiled[1]


def test_threads_call_one_network_on_their_own_streams(gpu):
    import cupy

    net, params, x, y, _ = problem(rows=9)
    objective = nn.Objective(net, *(nn.to_device(array, gpu) for array in (x, y)))

    def gradients(scale):
        with device_named(gpu).active(), cupy.cuda.Stream(scale % 2 == 0, scale % 2 == 1):
            given = nn.to_device(scale * params, gpu)
            return [each.get() for each in [objective.gradient(given) for _ in range(20)]]

    with ThreadPoolExecutor(4) as pool:
        for scale, found in enumerate(pool.map(gradients, range(4))):
            expected = nn.Objective(net, x, y).gradient(scale * params)
            np.testing.assert_allclose(found, [expected] * 20, atol=1e-12)
