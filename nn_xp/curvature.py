"""Second derivatives of the objective: exact Hessian products, and the Gauss-Newton matrix."""

from collections.abc import Callable

from .activations import SOFTMAX, Activation
from .backend import Array
from .backprop import Pass, rows_per_chunk, split
from .checks import unexpected
from .costs import Cost
from .data import Batch
from .evaluation import Evaluator
from .jacobians import row_jacobians
from .output import cost_link, unsettle


def curvature_of(function: Activation | Cost, purpose: str) -> Callable[..., Array]:
    if function.curvature is None:
        kind = "cost" if isinstance(function, Cost) else "activation"
        found = f"{function.name!r}, which has none"
        raise unexpected(kind, f"one with a `curvature`, which {purpose} needs", found)
    return function.curvature


def hessian_product(evaluator: Evaluator, params: Array, v: Array) -> Array:
    """The Hessian times `v`, by Pearlmutter's method. `dq` is the change of `q` along `v`."""
    backend, net, data = evaluator.backend, evaluator.net, evaluator.data
    bends = [curvature_of(f, "hvp") for f in net.activation]
    xp, matmul = backend.xp, backend.matmul
    layers, d_layers = evaluator.layers(params), split(xp, net.sizes, v)
    product = backend.zeros(params.shape)
    for batch in evaluator.chunks():
        state, z = evaluator.forward(params, batch)
        dz, da, slopes = [matmul(batch.inputs, d_layers[0])], [], []
        for i, f in enumerate(net.activation):
            slopes.append(f.slope(xp, state.z[i], state.a[i]))
            da.append(dz[i] * slopes[i])
            through_weights = matmul(state.inputs[i + 1], d_layers[i + 1])
            dz.append(through_weights + matmul(da[i], layers[i + 1][..., 1:, :]))

        delta, d_delta = _output_tangent(evaluator, z, dz[-1], batch)
        deltas = [backend.floats(d, copy=True) for d in state.backward(layers, delta)]
        # The deltas' changes obey the backward pass too, with these terms added in each layer.
        sources = [
            matmul(deltas[i + 1], d_layers[i + 1][..., 1:, :].mT) * slopes[i]
            + matmul(deltas[i + 1], layers[i + 1][..., 1:, :].mT)
            * (dz[i] * bend(xp, state.z[i], state.a[i]))
            for i, bend in enumerate(bends)
        ]
        blocks = state.gradients(state.backward(layers, d_delta, sources), [None] * len(layers))
        for i, change in enumerate(da, start=1):
            d_inputs = xp.concat([backend.zeros((*change.shape[:-1], 1)), change], axis=-1)
            blocks[i] += matmul(d_inputs.mT, deltas[i])
        product += backend.flatten(blocks)
    (product,) = data.total(backend, product)
    return product if evaluator.decay is None else product + evaluator.decay * v


def _output_tangent(evaluator: Evaluator, z: Array, dz: Array, batch: Batch) -> tuple[Array, Array]:
    """The output delta, and its change when the logits change by `dz`."""
    backend, cost, output = evaluator.backend, evaluator.cost, evaluator.net.output
    xp, link, scale = backend.xp, cost_link(cost, output), 1 / evaluator.data.count
    if output is SOFTMAX:
        dz = dz - backend.row_sum(xp.exp(z) * dz)
    a = link.value(xp, z)
    second = curvature_of(cost, "hvp")(xp, a, batch.targets) * link.slope(xp, z, a) ** 2
    second = second + cost.slope(xp, a, batch.targets) * curvature_of(link, "hvp")(xp, z, a)
    d_delta = second * dz * (scale if batch.weight is None else scale * batch.weight)
    _, delta = evaluator.output_delta(z, batch, scale)
    d_delta = unsettle(backend, output, z, d_delta)
    if output is SOFTMAX:
        d_delta -= xp.exp(z) * dz * backend.row_sum(delta)
    return unsettle(backend, output, z, delta), d_delta


def gauss_newton(evaluator: Evaluator, params: Array) -> Array:
    """The mean of `J.T @ H @ J`, with `J` a row's Jacobian and `H` the cost's curvature there.

    It leaves out the penalty, and is built in chunks of rows.
    """
    backend, net, data = evaluator.backend, evaluator.net, evaluator.data
    matrix = backend.zeros((net.n_params, net.n_params))
    for batch in data.chunks(backend, rows_per_chunk(backend, net.n_params)):
        state, z = evaluator.forward(params, batch)
        for rows in _weighted_jacobians(evaluator, state, params, z, batch):
            matrix += backend.matmul(rows.mT, rows)
    return data.total(backend, matrix)[0] / data.count


def _weighted_jacobians(
    evaluator: Evaluator, state: Pass, params: Array, z: Array, batch: Batch
) -> Array:
    xp, link = evaluator.backend.xp, cost_link(evaluator.cost, evaluator.net.output)
    a = link.value(xp, z)
    second = curvature_of(evaluator.cost, "LevenbergMarquardt")(xp, a, batch.targets)
    second = xp.maximum(second + evaluator.backend.zeros(z.shape), 0.0)
    root = xp.sqrt(second if batch.weight is None else second * batch.weight)
    return row_jacobians(state, evaluator.layers(params), z, root * link.slope(xp, z, a), "params")
