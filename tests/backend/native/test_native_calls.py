"""Predictions, gradients, Jacobians and Hessian products as recorded passes."""

import ctypes
import mmap
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import EXTENSIONS, PAIRS, extended, peak_bytes, problem
from own_layers import LAYERS, Linear, layered

import nn_xp as nn
from nn_xp.backend import native, passes


@pytest.fixture(autouse=True)
def kept(monkeypatch):
    monkeypatch.setattr(passes, "_kept", kept := {})
    monkeypatch.setattr(passes, "_LEAST_TRACED_ENTRIES", 0)
    return kept


def eagerly(call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "_kept", {})
        patch.setitem(sys.modules, "llvmlite", None)
        return call()


def flat(results):
    return np.concat([np.ravel(each) for each in results]) if type(results) is tuple else results


def assert_as_eager(call, tol=1e-11):
    found, expected = flat(call()), flat(eagerly(call))
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=tol, atol=tol * np.abs(expected).max())


def calls(net, params, x, y, **settings):
    objective = nn.Objective(net, x, y, **settings)
    cotangent = np.cos(np.arange(len(x) * net.n_outputs, dtype=x.dtype)).reshape(len(x), -1)
    return {
        "outputs": lambda: net(params, x),
        "logits": lambda: net.logits(params, x),
        "vjp": lambda: net.vjp(params, x, cotangent),
        "inputs": lambda: net.jacobian(params, x),
        "params": lambda: net.jacobian(
            params, x[: 1 + 10**6 // (params.size * net.n_outputs)], "params"
        ),
        "value": lambda: objective.value(params),
        "gradient": lambda: objective.value_and_gradient(params),
        "hvp": lambda: objective.hvp(params, np.sin(params)),
    }


def are_recorded(kept):
    return bool(kept) and all(each.is_recordable and each.idle for each in kept.values())


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_and_number_of_rows_gives_the_eager_values(seed, kept):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 2, 3, 8, 15, 16, 17, 40, 70], rng.integers(2, 5)).tolist()
    output, cost = PAIRS[seed % 10]
    sizes[-1] += output == "softmax"
    precision, members = ("float32", "float64")[seed % 2], (None, None, 1, 3)[seed // 2 % 4]
    for rows in 1, 2, *rng.integers(3, 100, 2), 512, rng.integers(2100, 5000):
        net, params, x, y, weights = problem("tanh", output, cost, sizes, rows, seed)
        params = params if members is None else np.stack([params * 0.8**i for i in range(members)])
        params, x = params.astype(precision), x.astype(precision)
        for call in calls(net, params, x, y, cost=cost, l2=0.1, sample_weight=weights).values():
            assert_as_eager(call, 1e-4 if precision == "float32" else 1e-11)
    assert are_recorded(kept)


@pytest.mark.parametrize("sizes", [(511, 512, 512), (512, 511, 1), (2, 300, 511), (64, 64, 64)])
def test_a_width_is_not_mistaken_for_the_rows_of_a_block(sizes, kept):
    for rows in 5, 515:
        net, params, x, y, _ = problem(sizes=sizes, rows=rows)
        for name, call in calls(net, params, x, y).items():
            if name != "params" and (name != "inputs" or rows == 5):
                assert_as_eager(call)
    assert are_recorded(kept)


@pytest.mark.parametrize("members", [None, 2])
@pytest.mark.parametrize("name", LAYERS)
def test_every_kind_of_layer(name, members, kept):
    for rows in 1, 9, 2100 if members else 4200:
        every = calls(*layered(name, "softmax", members, rows))
        for kind in {*every} - {"params"} - ({"hvp"} if name == "gated" else set()):
            assert_as_eager(every[kind])
    assert are_recorded(kept)


@pytest.mark.parametrize("kind", EXTENSIONS)
def test_row_costs_and_derivative_targets(kind, kept):
    for rows in 7, 4200:
        net, params, given = extended(kind, "identity" if "gauss" in kind else "softmax", rows=rows)
        given["cost"] = given["cost"] or "squared_error"
        objective = nn.Objective(net, **given)
        assert_as_eager(lambda: objective.value(params))  # noqa: B023
        assert_as_eager(lambda: objective.value_and_gradient(np.stack([params, -params])))  # noqa: B023
    assert are_recorded(kept)


def test_each_member_may_have_its_own_rows_and_cotangent(kept):
    net, params, x, y, weights = problem(rows=6000)
    stack, rows = np.stack([params, -params]), np.arange(12000).reshape(2, -1) // 2
    objective = nn.Objective(net, x, y, sample_weight=weights).subset(rows)
    assert_as_eager(lambda: objective.value_and_gradient(stack))
    assert_as_eager(lambda: net.vjp(stack, x, np.stack([y, y * y])))
    assert are_recorded(kept)


@pytest.mark.parametrize("layers", [[Linear(9)], [nn.Dense(5, "sin"), nn.LayerNorm(), nn.Dense(9)]])
def test_a_jacobian_of_more_outputs_than_inputs_is_that_of_vjp(layers):
    net, params, x, _ = layered(layers, "softmax")
    expected = [net.vjp(params, x, np.tile(unit, (len(x), 1)))[1] for unit in np.eye(9)]
    found = net.jacobian(params, x)
    assert found.flags.c_contiguous
    np.testing.assert_allclose(found, np.stack(expected, axis=1), atol=1e-13)


def test_a_jacobian_takes_forward_mode_where_outputs_outnumber_inputs():
    class Forwards(nn.Layer):
        def forward(self, xp, params, x):
            return 2 * x

        def backward(self, xp, params, x, grad_a):
            return None, 2 * grad_a

        def jvp(self, xp, params, x, d_params, dx):
            return 3 * dx  # Wrong, to show which rule ran.

    for outputs, slope in (2, 2), (3, 3):
        net = nn.Sequential(2, [Forwards(), nn.Dense(outputs)])
        assert (net.jacobian(np.ones(net.n_params), np.ones((4, 2))) == slope).all()


def test_the_layout_and_type_of_the_arguments_change_no_bit():
    net, params, x, y, _ = problem(sizes=(12, 9, 2), rows=40_000)
    x = np.round(9 * x)
    expected = flat(net.vjp(params, x, y))
    wide = np.repeat(x, 2, axis=1)
    for rows in (
        np.asfortranarray(x),
        wide[:, ::2],
        x[::-1].copy()[::-1],
        x.astype(int),
        x.astype(">f8"),
        x.astype("f4"),
    ):
        found = net.vjp(np.repeat(params, 2)[::2], rows, np.asfortranarray(y))
        np.testing.assert_array_equal(flat(found), expected)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(monkeypatch):
    net, params, x, y, _ = problem("gelu", "softmax", sizes=(30, 200, 100, 5), rows=3000)
    whole, every = net(params, x), calls(net, params, x[:700], y[:700])
    del every["params"]
    for rows in slice(1), slice(7, 9), slice(100, 1000):
        np.testing.assert_array_equal(net(params, x[rows]), whole[rows])
    expected = [flat(call()) for call in every.values()]
    for threads in 1, 3:
        monkeypatch.setattr(native.replay, "allowed_threads", lambda: threads)  # noqa: B023
        for call, bits in zip(every.values(), expected, strict=True):
            np.testing.assert_array_equal(flat(call()), bits)


@pytest.mark.skipif(sys.platform != "linux", reason="it calls mprotect")
@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_nothing_is_read_outside_of_a_callers_arrays(precision):
    def fenced(values, is_at_end):
        size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
        for start in 0, mmap.PAGESIZE + size:
            address = ctypes.c_void_p(pages.ctypes.data + start)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        start = mmap.PAGESIZE + (size - values.nbytes) * is_at_end
        array = pages[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
        array[...] = values
        return array

    for sizes, rows in ((3, 5, 2), 1), ((70, 70, 3), 7), ((2, 90, 1), 600):
        net, *arrays, _ = problem(sizes=sizes, rows=rows)
        arrays = [each.astype(precision) for each in arrays]
        for is_at_end in False, True:
            guarded = calls(net, *(fenced(each, is_at_end) for each in arrays))
            for name, call in calls(net, *arrays).items():
                np.testing.assert_array_equal(flat(guarded[name]()), flat(call()))


def test_equal_networks_share_a_recording_for_all_numbers_of_rows(kept):
    _, params, x, *_ = problem(rows=9000)
    for rows in [*range(1, 40), 9000]:
        nn.MLP((3, 5, 4, 2), "tanh")(params, x[:rows])
    assert [len(each.idle) for each in kept.values()] == [1, 1, 1]  # One row, a few, and many.


def test_hundreds_of_small_networks_keep_their_recordings(kept):
    for width in range(20, 320):
        net = nn.MLP((10, width, 3))
        net(net.init(0), np.ones((8, 10)))
    assert len(kept) == 300
    assert sum(each.bytes for each in kept.values()) < 2**26


def test_a_few_rows_through_very_large_weights():
    net, params, x, *_ = problem(sizes=(1100, 1001, 2), rows=40)
    np.testing.assert_array_equal(net(params, x[:5]), net(params, x)[:5])


def test_what_is_kept_is_bounded(kept, monkeypatch):
    monkeypatch.setattr(passes, "_MOST_KEPT", 6)
    monkeypatch.setattr(passes, "_MOST_KEPT_BYTES", 2**23)
    for width in *range(2, 12), *range(300, 310), 2000:
        net = nn.MLP((2, width, 1))
        net(net.init(0), np.ones((3, 2)))
        assert 0 < len(kept) <= 6
        assert sum(each.bytes for each in kept.values()) <= 2**23


def test_memory_does_not_grow_with_the_rows():
    net, params, x, y, _ = problem(sizes=(20, 64, 1), rows=400_000)
    x, peaks = x.astype("float32"), []  # It has to be converted, too.
    for rows in 40_000, 40_000, 400_000:
        objective = nn.Objective(net, x[:rows], y[:rows])
        peaks.append(peak_bytes(lambda: objective.value_and_gradient(params)))  # noqa: B023
    assert peaks[2] < 1.2 * peaks[1] < x.nbytes / 4
    assert peak_bytes(lambda: net(params, x)) < y.nbytes + x.nbytes / 4


def test_a_result_is_never_written_again():
    net, params, x, y, _ = problem()
    first = [call() for call in calls(net, params, x, y).values()]
    copies = [np.array(flat(each)) for each in first]
    for call in calls(net, -params, -x, y).values():
        call()
    for found, expected in zip(first, copies, strict=True):
        np.testing.assert_array_equal(flat(found), expected)


def test_threads_share_a_network_and_an_objective(kept):
    net, params, x, y, _ = problem(sizes=(20, 100, 50, 3), rows=1500)
    objective = nn.Objective(net, x, y)

    def work(i):
        return flat((net(params * i, x[: 1 + 37 * i]), *objective.value_and_gradient(params * i)))

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(work, range(40)))
    for i, each in enumerate(found):
        np.testing.assert_array_equal(each, work(i))
    assert max(len(each.idle) for each in kept.values()) <= 6


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_uses_the_recordings_of_its_parent(monkeypatch):
    monkeypatch.setattr(native.replay, "allowed_threads", lambda: 2)
    net, params, x, *_ = problem(sizes=(20, 100, 50, 3), rows=5000)
    expected = net(params, x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(not np.array_equal(net(params, x), expected))
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_users_function_may_change_between_calls(kept):
    gain = 2.0
    scaled = nn.Activation("scaled", lambda xp, z: gain * z, lambda xp, z, a: gain)
    net, x = nn.MLP((1, 1, 1), scaled), np.ones((5, 1))
    params = np.array([0.0, 1.0, 0.0, 1.0])
    assert (net(params, x) == 2).all()
    assert are_recorded(kept)
    for gain in 3.0, 4.0:
        assert (net(params, x) == gain).all()


def test_a_users_layer_may_count_or_transpose_its_rows():
    class Counting(Linear):
        def backward(self, xp, params, x, grad_a):
            grad_params, grad_x = super().backward(xp, params, x, grad_a)
            grad_params[0, :] = xp.mean(grad_a, axis=0) * x.shape[0]
            return grad_params, grad_x

    class Transposing(Linear):
        def forward(self, xp, params, x):
            return xp.tanh(params[1:, :].T @ x.T).T @ xp.eye(3)

    for layer in Counting(3), Transposing(3):
        net, params, x, y = layered([layer], rows=9)
        assert_as_eager(lambda: net.vjp(params, x, y))  # noqa: B023


@pytest.mark.parametrize("row", [0, 2999, 7000])
def test_a_number_that_is_not_finite_is_named_wherever_it_lies(row):
    net, params, x, *_ = problem(sizes=(3, 40, 2), rows=7001)
    expected, bad = net(params, x), x.copy()
    bad[row, 2] = np.inf  # It would vanish in a tanh.
    with pytest.raises(ValueError, match=rf"x: .* infinity at \[{row}, 2\]"):
        net(params, bad)
    np.testing.assert_array_equal(net(params, x), expected)
