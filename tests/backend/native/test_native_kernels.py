"""The native primitives against NumPy, at every vector width, and compiled for other CPUs."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from helpers import ACTIVATIONS, PAIRS, problem
from hypothesis import given, settings
from hypothesis import strategies as st
from native_helpers import guarded_memory, threads

import nn_xp as nn
from nn_xp.activations import as_activation
from nn_xp.backend import HOST, Workspace, eager_engine
from nn_xp.backend.native import NativeEngine, compiler, product, replay
from nn_xp.backend.native import engine as native_engine
from nn_xp.backend.native.compiler import Processor
from nn_xp.costs import cost_for
from nn_xp.losses import loss_for

PRECISIONS = pytest.mark.parametrize("precision", ["float32", "float64"])
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-30, -1e-30, 1e30, -1e30, 1, -1, 0.3, -100, 100]


@pytest.fixture(
    params=[(16, 16), (16, 32), (32, 16), (64, 32)], ids=["sse", "neon", "avx", "avx512"]
)
def any_width(request, monkeypatch):
    """Another CPU's vectors and tiles. LLVM maps them onto this CPU's instructions."""
    shape = dict(zip(["vector_bytes", "registers"], request.param, strict=True))
    shape |= {"__hash__": lambda self: hash(request.param), "__eq__": lambda a, b: a is b}
    processor = type("Other", (Processor,), shape)(*compiler.this_processor())
    monkeypatch.setattr(native_engine, "this_processor", lambda: processor)


def natively(precision, work, *arrays):
    """`work(engine, *arrays)`, recorded and then played once."""
    results = []
    with guarded_memory(), threads(2), np.errstate(all="ignore"):
        engine = NativeEngine(HOST.at(precision))
        own = list(map(engine.constant, arrays))
        engine.record(lambda counter: results.append(work(engine, *own)), (), 2)(0, 1)
    return results[0]


def applied(name):
    def kernel(xp, out, x):
        return (getattr(xp, name)(x),)

    return lambda engine, x: engine.fuse(kernel)(engine.buffer(x.shape), x)[0]


@PRECISIONS
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "sqrt"])
def test_elementary_functions_are_right_to_a_few_last_places(name, precision, any_width):
    rng, info = np.random.default_rng(0), np.finfo(precision)
    any_size = rng.choice([-1, 1], 20_000) * 2.0 ** rng.uniform(
        info.minexp, info.maxexp - 1, 20_000
    )
    usual = [rng.uniform(-reach, reach, 20_000) for reach in (2, 20, np.log(info.max) * 1.2, 5e3)]
    x = np.concat([SPECIAL, any_size, *usual, np.pi / 2 * np.arange(999)]).astype(precision)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.longdouble)).astype(precision)
    found = natively(precision, applied(name), x)
    np.testing.assert_allclose(found, expected, rtol=4 * info.eps, atol=2 * info.tiny)


@PRECISIONS
@pytest.mark.parametrize("width", [3, 96, 171])
def test_a_product_with_hat_rows_interpolates(width, precision, any_width):
    rng, sizes = np.random.default_rng(0), [2, 3, 18, 19, 300]
    ends, knots = np.cumsum([2, *sizes]), np.full((5, 300), np.inf, precision)
    for own, size in zip(knots, sizes, strict=True):
        own[:size] = np.sort(rng.normal(size=size))
    shapes = (37, 2), (37, 5), (ends[-1], width)
    kept, x, table = (2 * rng.normal(size=shape).astype(precision) for shape in shapes)
    x[:2], x[2], x[3] = knots[:, :2].T, np.inf, -np.inf
    expected = kept @ table[:2]
    for i, size in enumerate(sizes):
        values = table[ends[i] : ends[i + 1]].T
        expected += np.array([np.interp(x[:, i], knots[i, :size], own) for own in values]).T

    def work(engine, kept, x, knots, table):
        rows = engine.hat_rows(kept, x, knots, ends)
        return engine.sparse_matmul(rows, table, engine.buffer((37, width)))

    arrays, tol = (kept, x, knots, table), 100 * np.finfo(precision).eps
    np.testing.assert_allclose(natively(precision, work, *arrays), expected, atol=tol)
    np.testing.assert_allclose(work(eager_engine(HOST.at(precision)), *arrays), expected, atol=tol)


@PRECISIONS
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_keep_nan_and_infinity(name, precision):
    f, z = as_activation(name), np.array(SPECIAL, precision)

    def both(xp, a, slope, z):
        a = f.value(xp, z)
        return a, f.slope(xp, z, a)

    def work(engine, z):
        return engine.fuse(both)(engine.buffer(z.shape), engine.buffer(z.shape), z)

    with np.errstate(all="ignore"):
        expected = work(eager_engine(HOST.at(precision)), z)
    found = natively(precision, work, z)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=4 * np.finfo(precision).eps)


@PRECISIONS
@pytest.mark.parametrize(("output", "cost"), PAIRS)
def test_losses_keep_nan_and_infinity(output, cost, precision):
    loss = loss_for(as_activation(output), cost_for(as_activation(output), cost))
    z = np.array([[a, b] for a in SPECIAL for b in SPECIAL], precision)

    def work(engine, z, y):
        return loss.costs_and_delta(Workspace(engine.device, (), len(z), engine), z, y, None, 0.5)

    y = np.resize(np.array([0, 1, 0.25, 0.75], precision), z.shape)
    with np.errstate(all="ignore"):
        expected = work(eager_engine(HOST.at(precision)), z.copy(), y)
    np.testing.assert_allclose(natively(precision, work, z, y), expected, rtol=1e-5, atol=1e-6)


SIZES = st.integers(1, 70) | st.sampled_from([257, 530])


@PRECISIONS
@settings(max_examples=40)
@given(shape=st.tuples(SIZES, SIZES, SIZES), turned=st.tuples(st.booleans(), st.booleans()))
def test_the_product_writes_its_own_entries_alone(any_width, precision, shape, turned):
    (rows, depth, columns), rng = shape, np.random.default_rng(0)
    # Small integers multiply exactly, in any order.
    a = rng.integers(-9, 9, (depth, rows) if turned[0] else (rows, depth)).astype(precision)
    b = rng.integers(-9, 9, (columns, depth) if turned[1] else (depth, columns)).astype(precision)

    def work(engine, a, b, frame):
        engine.matmul(a.T if turned[0] else a, b.T if turned[1] else b, frame[1:-1, 1:-1])
        return frame

    frame = np.full((rows + 2, columns + 2), 0.5, precision)
    found = natively(precision, work, a, b, frame)
    np.testing.assert_array_equal(found, work(eager_engine(HOST), a, b, frame))


@PRECISIONS
@pytest.mark.parametrize("turned", [(False, False), (False, True), (True, False)])
def test_a_products_bits_depend_on_no_tile_or_block(any_width, precision, turned):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(150, 600)), rng.normal(size=(600, 380))
    cuts = [(150, 380), (1, 380), (1, 50), (3, 380), (150, 1), (5, 1), (1, 1), (150, 3), (9, 40)]
    cuts += [(9, 65), (9, 100), *((rows, 64) for rows in range(2, 27))]

    def work(engine, a, b):
        a, b = a.T if turned[0] else a, b.T if turned[1] else b
        found = []
        for rows, columns in cuts:  # In two halves of the depth, the second added to the first.
            out = engine.matmul(a[:rows, :47], b[:47, :columns], engine.buffer((rows, columns)))
            found.append(engine.add_product(out, a[:rows, 47:], b[47:, :columns]))
        return engine.matmul(a, b, engine.buffer(cuts[0])), found

    whole, found = natively(precision, work, a.T if turned[0] else a, b.T if turned[1] else b)
    np.testing.assert_allclose(whole, a @ b, atol=1e4 * np.finfo(precision).eps)
    for part, (rows, columns) in zip(found, cuts, strict=True):
        np.testing.assert_array_equal(part, whole[:rows, :columns])


def calls_of_product(rows, depth, columns):
    engine = NativeEngine(HOST.at("float32"))
    a, b, out = map(engine.buffer, [(rows, depth), (depth, columns), (rows, columns)])
    return engine.record(lambda counter: engine.matmul(a, b, out), (), rows)._calls


def test_no_tile_wastes_a_vector(any_width):
    processor = native_engine.this_processor()
    lanes = processor.vector_bytes // 4
    for vectors in range(1, 15):
        calls = calls_of_product(9, 5, vectors * lanes - 1)
        widths = [call.operands[0].array.shape[-1] for call in calls]
        tiles = [product.tile_for(processor, lanes, 9, width) for width in widths]
        computed = [
            -(-n // (t.vectors * lanes)) * t.vectors for n, t in zip(widths, tiles, strict=True)
        ]
        assert sum(computed) == vectors


def test_threads_can_share_the_columns_of_one_row_if_the_weights_are_large():
    assert [call.rows for call in calls_of_product(1, 600, 380)] == [380]
    assert [call.rows for call in calls_of_product(1, 60, 380)] == [1]


@PRECISIONS
@pytest.mark.parametrize("columns", [1, 2, 3, 7, 16, 63, 70])
@pytest.mark.parametrize("rows", [1, 5, 1100])
def test_columns_and_numbers_broadcast_over_rows(any_width, precision, rows, columns):
    def kernel(xp, a, shift, factor, number):
        return ((a - shift) * factor + number,)

    def work(engine, a, both):
        return engine.fuse(kernel)(a, both[:, :1], both[:, 1:], 0.5)[0]

    rng = np.random.default_rng(0)
    a, both = (rng.integers(-9, 9, (rows, n)).astype(precision) for n in (columns, 2))
    expected = work(eager_engine(HOST.at(precision)), a.copy(), both)
    np.testing.assert_array_equal(natively(precision, work, a, both), expected)


@PRECISIONS
@pytest.mark.parametrize("columns", [1, 3, 16, 37])
def test_reductions_and_the_gather(any_width, precision, columns):
    a = np.random.default_rng(0).integers(-99, -1, (6, columns)).astype(precision)
    a[1, -1], a[2, 0], a[3, 0] = np.nan, np.inf, -np.inf

    def work(engine, a, rows, ends):
        return [
            engine.row_max(a),
            engine.row_sum(a),
            engine.row_dot(a, a),
            engine.gather(a, rows, engine.buffer((4, columns))),
            engine.sum_ranges(a[:, :1], ends, engine.buffer((3, 1))),
        ]

    arrays = a, np.array([5, 0, 5, 2]), np.array([0, 1, 3, 6])
    np.testing.assert_equal(
        natively(precision, work, *arrays), work(eager_engine(HOST.at(precision)), *arrays)
    )


def train_with_every_kernel():
    net, params, x, y, _ = problem(["gelu", "sin"], "softmax", sizes=(3, 70, 40, 3), rows=21)
    options = {"epochs": 1, "batch_size": 10, "dropout": 0.1, "clip_norm": 1.0}
    return nn.train(nn.Objective(net, x, y), params, nn.Adam(eps=1e-2), **options).params


USUAL = train_with_every_kernel()


def test_a_step_is_the_same_at_every_width(any_width):
    with guarded_memory():
        np.testing.assert_allclose(train_with_every_kernel(), USUAL, atol=1e-14)


@pytest.mark.parametrize(
    ("processor", "instruction"),
    [
        (Processor("x86_64-unknown-linux-gnu", "x86-64", ""), "mulpd"),
        (Processor("x86_64-pc-windows-msvc", "haswell", "+avx,+avx2,+fma"), "vfmadd231pd.*ymm"),
        (
            Processor("x86_64-unknown-linux-gnu", "icelake-server", "+avx,+avx512f"),
            "vfmadd231pd.*zmm",
        ),
        (Processor("aarch64-unknown-linux-gnu", "neoverse-v1", ""), "fmla.*2d"),
        (Processor("arm64-apple-darwin", "apple-m1", ""), "fmla.*2d"),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_a_step_compiles_for_other_cpus(processor, instruction, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    listings = []

    def assemble(text, processor):
        module, machine = compiler.parse(text, processor)
        listings.append(machine.emit_assembly(module))
        return compiler.Compiled(0, None)

    monkeypatch.setattr(native_engine, "this_processor", lambda: processor)
    monkeypatch.setattr(native_engine, "compiled", assemble)
    monkeypatch.setattr(replay, "compiled", assemble)
    monkeypatch.setattr(replay.Program, "__call__", lambda *_: None)
    try:
        train_with_every_kernel()
    finally:
        for cached in native_engine._primitive, replay._player:
            cached.cache_clear()
    assert len(listings) > 10
    for each in instruction, "pause" if processor.is_x86 else "isb":
        assert any(re.search(each, listing) for listing in listings)
