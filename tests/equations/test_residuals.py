"""Residuals as users write them. Each must give what it gives for real arrays."""

import numpy as np
import pytest
from helpers import differences

import nn_xp as nn

NET = nn.MLP((2, 5, 2), "tanh")
PARAMS = NET.init(0) + 0.1 * np.random.default_rng(0).normal(size=NET.n_params)
MATRIX = np.array([[2.0, 0.3], [-0.5, 1.0]])


def accumulated(xp, x, u, du, d2u):
    total = xp.zeros(len(x))
    for i in range(x.shape[1]):
        total += d2u[:, 0, i, i]
    return total


def assigned(xp, x, u, du, d2u):
    misses = xp.zeros_like(u)
    misses[:, 0] = du[:, 1, 0]
    misses[:, 1] -= x[:, 1] * u[:, 0]
    return misses


def unpacked(xp, x, u, du, d2u):
    (a, b), (a_x, a_y) = u.T, du[:, 0].T
    return xp.stack([a_x - b, a_y + a * x[:, 0]]).T


RESIDUALS = {
    "laplacian": lambda xp, x, u, du, d2u: xp.linalg.trace(d2u) + xp.prod(x, axis=1, keepdims=True),
    "trace": lambda xp, x, u, du, d2u: xp.trace(d2u, axis1=2, axis2=3),
    "einsum": lambda xp, x, u, du, d2u: np.einsum("noii->no", d2u) + np.einsum("nj,nij->ni", u, du),
    "einsum with x": lambda xp, x, u, du, d2u: np.einsum("ni,noi->no", x, du),
    "diagonal": lambda xp, x, u, du, d2u: xp.linalg.diagonal(d2u).sum(axis=-1),
    "convection": lambda xp, x, u, du, d2u: (du @ u[:, :, None])[..., 0],
    "constant matrix": lambda xp, x, u, du, d2u: du[:, 0] @ MATRIX + (MATRIX @ du)[:, 1, :],
    "constant vector": lambda xp, x, u, du, d2u: du @ MATRIX[0] + MATRIX[1] @ du + u * MATRIX[0],
    "matrix of x": lambda xp, x, u, du, d2u: ((x[:, :, None] * x[:, None, :]) @ du.mT)[:, 0],
    "eikonal": lambda xp, x, u, du, d2u: xp.linalg.vector_norm(du, axis=-1) - 1,
    "norm": lambda xp, x, u, du, d2u: np.linalg.norm(du[:, 0], axis=1) + xp.vecdot(u, x),
    "monge-ampere": lambda xp, x, u, du, d2u: xp.linalg.det(d2u),
    "obstacle": lambda xp, x, u, du, d2u: xp.minimum(-d2u[:, :, 0, 0], u - 0.1),
    "choices": lambda xp, x, u, du, d2u: xp.where(x > 0, 2.0, 0.5) * xp.where(u > 0, u, du[..., 0]),
    "booleans": lambda xp, x, u, du, d2u: ((u > 0) & ~(x > 0.2)) * du[..., 1] + abs(u) * u,
    "where of x": lambda xp, x, u, du, d2u: xp.where(x[:, 0] > 0, u[:, 0], du[:, 1, 1]),
    "clip": lambda xp, x, u, du, d2u: xp.clip(u, -0.2, 0.3) + du.max(axis=2) + xp.sign(u) * u,
    "powers": lambda xp, x, u, du, d2u: u**3 + 2**u + (1 + u**2) ** -1.5 + (2 + x) ** u + u**1,
    "ratios": lambda xp, x, u, du, d2u: 1 / (3 + u) - u / (2 + x) + xp.mean(du, axis=1),
    "joined with x": lambda xp, x, u, du, d2u: xp.sum(xp.concat([x, u], axis=1) ** 2, axis=1),
    "reshaped": lambda xp, x, u, du, d2u: du.reshape(len(x), 4) + xp.reshape(u[:, 0], (-1, 1)),
    "any function of x": lambda xp, x, u, du, d2u: u[:, 0] * np.interp(x[:, 0], [-1, 1], [3, 4]),
    "hyperbolic": lambda xp, x, u, du, d2u: xp.sinh(u) + xp.cosh(u) * xp.tanh(du[..., 0]),
    "inverses": lambda xp, x, u, du, d2u: xp.asin(u / 9) * xp.acos(u / 9) + xp.atanh(u / 9),
    "more inverses": lambda xp, x, u, du, d2u: xp.asinh(u) * xp.acosh(9 + u) + xp.atan(u),
    "angles": lambda xp, x, u, du, d2u: xp.atan2(u, du[..., 0]) + xp.tan(u / 9) + xp.cos(u) + u % 3,
    "logarithms": lambda xp, x, u, du, d2u: xp.log(9 + u) * xp.log2(9 + u) * xp.log10(9 + u),
    "exponentials": lambda xp, x, u, du, d2u: xp.exp(u) * xp.expm1(u) + xp.log1p(xp.square(u)),
    "of two": lambda xp, x, u, du, d2u: xp.hypot(u, du[..., 1]) + xp.logaddexp(u, du[..., 0]),
    "casts": lambda xp, x, u, du, d2u: (u + 5).astype(bool) * u + ((u > 0) + (u > -9)) * u,
    "guarded root": lambda xp, x, u, du, d2u: (
        xp.sqrt(xp.maximum(u - 9, 0)) + (0 * x) ** (9 + u) + u
    ),
    "guarded pole": lambda xp, x, u, du, d2u: xp.where(x > 2, xp.inf * x * u, du[..., 0]),
    "anisotropic": lambda xp, x, u, du, d2u: np.einsum("ij,nkij->nk", MATRIX, d2u),
    "methods": lambda xp, x, u, du, d2u: du.transpose(0, 2, 1)[:, 0].std(1) + u[:, :1].flatten(),
    "differences": lambda xp, x, u, du, d2u: xp.diff(u, axis=1) * np.linalg.norm(u, 2, 1, True),
    **{each.__name__: each for each in (accumulated, assigned, unpacked)},
}


def points(rows):
    return np.random.default_rng(rows).uniform(-1, 1, (rows, 2))


def objective_of(residual, rows=30, **options):
    return nn.Objective.from_equations(NET, [nn.Equation(points(rows), residual, **options)])


def by_hand(residual, x):
    return lambda p: np.sum(residual(np, x, *NET.derivatives(p, x)) ** 2) / (2 * len(x))


@pytest.mark.parametrize("rows", [1, 2, 30])  # Two are as many as the inputs and the outputs.
@pytest.mark.parametrize("name", RESIDUALS)
def test_the_value_and_the_gradient(name, rows):
    expected = by_hand(RESIDUALS[name], points(rows))
    value, gradient = objective_of(RESIDUALS[name], rows).value_and_gradient(PARAMS)
    assert value == pytest.approx(expected(PARAMS), rel=1e-12)
    np.testing.assert_allclose(gradient, differences(expected, PARAMS), rtol=1e-6, atol=1e-7)


def test_every_residual_on_every_device(on):
    equations = [nn.Equation(on(points(3)), each) for each in RESIDUALS.values()]
    found = nn.Objective.from_equations(NET, equations).gradient(on(PARAMS))
    expected = sum(objective_of(each, 3).gradient(PARAMS) for each in RESIDUALS.values())
    on.assert_close(found, expected, float32=1e-3)


def test_it_may_read_an_array_with_a_number_for_each_point():
    measured = np.arange(30.0)

    def residual(xp, x, u, du, d2u):
        return measured * du[:, 0, 0]

    objective, x = objective_of(residual), points(30)
    misses = residual(np, x, *NET.derivatives(PARAMS, x))
    assert objective.subset([4, 7]).value(PARAMS) == pytest.approx(np.mean(misses[[4, 7]] ** 2) / 2)


def test_a_list_is_taken_as_columns():
    listed = objective_of(lambda xp, x, u, du, d2u: [u[:, 0], du[:, 1, 0]])
    stacked = objective_of(lambda xp, x, u, du, d2u: xp.stack([u[:, 0], du[:, 1, 0]], axis=1))
    assert listed.value(PARAMS) == stacked.value(PARAMS)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_it_is_called_once_with_derivatives_up_to_its_order(order):
    calls = []

    def residual(xp, x, *given):
        calls.append([each if each is None else each.shape for each in given])
        return given[0]

    objective_of(residual, order=order).gradient(PARAMS)
    assert calls == [[*[(30, 2), (30, 2, 2), (30, 2, 2, 2)][: order + 1], *[None] * (2 - order)]]


def test_only_the_derivatives_that_it_reads_are_computed():
    objective = objective_of(lambda xp, x, u, du, d2u: [du + d2u[..., 1], d2u[:, 0, 0, 0]][1])
    assert objective.cost.derivatives.names == ((), (0,), (0, 0))


@pytest.mark.parametrize(
    ("residual", "cause"),
    [
        (lambda xp, x, u, du, d2u: u - xp.mean(u), "mixes rows"),
        (lambda xp, x, u, du, d2u: u - u[0], "mixes rows"),
        (lambda xp, x, u, du, d2u: u[::-1], "mixes rows"),
        (lambda xp, x, u, du, d2u: xp.cumsum(u, axis=0), "mixes rows"),
        (lambda xp, x, u, du, d2u: u[:10], "picks some rows"),
        (lambda xp, x, u, du, d2u: u[x[:, 0] > 0], "picks some rows"),
        (lambda xp, x, u, du, d2u: u[:, :1] - x[:, 0], r"\(rows, rows\)"),
        (lambda xp, x, u, du, d2u: u[:, 0] - x[:, :1], r"\(rows, rows\)"),
        (lambda xp, x, u, du, d2u: u[:, 0] - u[:, :1], r"\(rows, rows\)"),
        (lambda xp, x, u, du, d2u: u if u[:, 0] > 0 else -u, "use xp.where"),
        (lambda xp, x, u, du, d2u: np.array([u, u]), "xp.stack"),
        (lambda xp, x, u, du, d2u: np.cbrt(u), "cbrt to u"),
        (lambda xp, x, u, du, d2u: d2u[:, 0, 0, 2], r"index 2.*d2u \(30, 2, 2, 2\)"),
        (lambda xp, x, u, du, d2u: xp.linalg.inv(du)[:, 0], "xp.inv to u, but its slope"),
        (lambda xp, x, u, du, d2u: u.astype(int), "casts u to int"),
        (lambda xp, x, u, du, d2u: u * 1j, "real numbers"),
        (lambda xp, x, u, du, d2u: u * np.ma.masked_less(x, 0), "masked"),
        (lambda xp, x, u, du, d2u: du[..., 0] / (x - x[4]), "none at row 4, where x is"),
        (lambda xp, x, u, du: u, "takes 4 positional"),
        (lambda xp, x, u, du, d2u: du, r"shape \(30,\) or \(30, k\)"),
        (lambda xp, x, u, du, d2u: u.T, r"shape \(30,\) or \(30, k\)"),
        (lambda xp, x, u, du, d2u: x, "depends on u"),
        (lambda xp, x, u, du, d2u: xp.ones_like(u), "depends on u"),
        (lambda xp, x, u, du, d2u: u + xp.log(x), "finite numbers, found none at row"),
    ],
)
def test_a_fault_is_named(residual, cause):
    with pytest.raises(ValueError, match=rf"in equations\[0\]: residual: .*{cause}"):
        objective_of(residual)


@pytest.mark.parametrize("rows", [2, 10])
def test_a_column_and_a_vector_of_few_points_do_not_make_a_square(rows):
    with pytest.raises(ValueError, match=r"\(rows, rows\)"):
        objective_of(lambda xp, x, u, du, d2u: u[:, :1] - x[:, 0], rows)


def test_a_singular_point_may_have_no_weight():
    x = np.linspace(0, 1, 5)[:, None] * [1, 1]
    value, gradient = nn.Objective.from_equations(
        NET, [nn.Equation(x, lambda xp, x, u, du, d2u: du[..., 0] / x, weight=x > 0)]
    ).value_and_gradient(PARAMS)
    expected = by_hand(lambda xp, x, u, du, d2u: du[..., 0] / x, x[1:])
    assert value == pytest.approx(0.8 * expected(PARAMS))
    np.testing.assert_allclose(gradient, 0.8 * differences(expected, PARAMS), atol=1e-7)


def test_zeros_in_a_constant_matrix_spare_their_derivatives():
    objective = objective_of(lambda xp, x, u, du, d2u: np.einsum("ij,nkij->nk", np.eye(2), d2u))
    assert (0, 1) not in objective.cost.derivatives.names
