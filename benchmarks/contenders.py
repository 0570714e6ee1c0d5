"""One contender on one workload, in its own process. `speed.py` runs it.

Each contender returns a function that trains for some epochs, and one that predicts a row.
"""

import json
import statistics
import sys
import warnings
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from common import classification, memory_mb, seconds


class Workload(NamedTuple):
    sizes: tuple[int, ...]
    batch: int
    steps: int  # In an epoch.
    epochs: int
    members: int | None = None
    rate: float | tuple[float, ...] = 1e-3  # Adam's, or each member's.


WORKLOADS = {
    "tiny": Workload((20, 32, 32, 3), 32, 500, 8),
    "table": Workload((54, 128, 64, 7), 200, 250, 8),
    "image": Workload((784, 256, 128, 10), 128, 200, 4),
    "wide": Workload((256, 1024, 1024, 10), 512, 30, 2),
    "uneven": Workload((200, 1024, 896, 10), 512, 30, 2),
    "huge": Workload((1024, 4096, 4096, 10), 8192, 16, 4),
    "table x10": Workload((54, 128, 64, 7), 200, 2500, 2),
    "stack": Workload((250, 96, 96, 96, 2), 128, 100, 8, members=6),
    "online": Workload((20, 32, 3), 1, 10_000, 3),
}
TITLES = {
    "step": "Microseconds per step",
    "setup": "Extra seconds in the first epoch, which compiles",
    "predict": "Microseconds to predict one row",
    "memory": "Peak resident memory of the process, MB",
}
Contender = tuple[Callable[[int], object], Callable[[], object]]


def ours(work: Workload, x: Any, y: Any, device: str) -> Contender:
    import nn_xp as nn

    if work.batch == 1:
        return online(work, x, y, device)
    x, y = nn.to_device(x, device), nn.to_device(y, device)
    net = nn.MLP(work.sizes, "relu", "softmax")
    params, row = net.init(0, like=x, members=work.members), x[:1]

    def fit(epochs: int) -> object:  # It waits for a GPU, since it reads each epoch's loss.
        options = {"epochs": epochs, "batch_size": work.batch, "progress": False}
        return nn.train(nn.Objective(net, x, y), params, nn.Adam(work.rate), **options)

    return fit, lambda: nn.to_device(net(params, row), "cpu")


def online(work: Workload, x: Any, y: Any, device: str) -> Contender:
    """Classic online training: sigmoid layers, squared error, and one row a step, in order."""
    import nn_xp as nn

    net = nn.MLP(work.sizes, "sigmoid", "sigmoid")
    params, optimizer = net.init(0, like=x), nn.SGD(1 / work.sizes[0])

    def fit(epochs: int) -> object:
        options = {"epochs": epochs, "batch_size": 1, "shuffle": False, "progress": False}
        return nn.train(nn.Objective(net, x, y, "squared_error"), params, optimizer, **options)

    return fit, lambda: net(params, x[:1])


def plain(work: Workload, x: Any, y: Any, device: str) -> Contender:
    """nn_xp as it is without the extra `fast`."""
    sys.modules["llvmlite"] = None
    return ours(work, x, y, device)


def sklearn(work: Workload, x: Any, y: Any, device: str) -> Contender:
    from sklearn.neural_network import MLPClassifier

    warnings.simplefilter("ignore")
    model = MLPClassifier(work.sizes[1:-1], alpha=0, batch_size=work.batch, n_iter_no_change=999)
    return lambda epochs: model.set_params(max_iter=epochs).fit(x, y), lambda: model.predict_proba(
        x[:1]
    )


def torch_problem(work: Workload, x: Any, y: Any, device: str) -> tuple[Any, Any, Any]:
    import torch

    layers = [f for n, m in pairwise(work.sizes) for f in (torch.nn.Linear(n, m), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers[:-1]).to(device)
    return model, torch.as_tensor(x, device=device), torch.as_tensor(y, device=device)


def pytorch(work: Workload, x: Any, y: Any, device: str) -> Contender:
    import torch

    model, x, y = torch_problem(work, x, y, device)

    def fit(epochs: int) -> None:
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
        for _ in range(epochs):
            total = torch.zeros((), device=device)
            for rows in torch.randperm(len(x), device=device).split(work.batch):
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(x[rows]), y[rows])
                loss.backward()
                optimizer.step()
                total += loss.detach()
            total.item()

    return fit, torch.inference_mode()(lambda: model(x[:1]).softmax(dim=1).cpu())


def torch_graph(step: Callable[[], Any], device: str) -> Callable[[], Any]:
    """`step` as a CUDA graph that its first call captures. Each call overwrites the last result."""
    import torch

    @cache
    def capture() -> tuple[Any, Any]:
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # PyTorch asks for a few steps there first.
            for _ in range(3):
                step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, stream=side):
            return graph, step()

    def replay() -> Any:
        graph, result = capture()
        graph.replay()
        return result

    return step if device == "cpu" else replay


def graphed_pytorch(work: Workload, x: Any, y: Any, device: str) -> Contender:
    """The whole step as one CUDA graph. Unlike ours, it is captured once for all the fits."""
    import torch

    model, x, y = torch_problem(work, x, y, device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True, capturable=device != "cpu")
    rows, total = torch.arange(work.batch, device=device), torch.zeros((), device=device)

    def step() -> None:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x[rows]), y[rows])
        loss.backward()
        optimizer.step()
        total.add_(loss.detach())

    replay = torch_graph(step, device)

    def fit(epochs: int) -> None:
        for _ in range(epochs):
            total.zero_()
            for batch in torch.randperm(len(x), device=device).split(work.batch):
                rows.copy_(batch)
                replay()
            total.item()

    return fit, torch.inference_mode()(lambda: model(x[:1]).softmax(dim=1).cpu())


def jax_fit(
    logits: Callable[[Any, Any], Any], start: Any, batch: int, x: Any, y: Any, rate: Any = 1e-3
) -> Callable[[int], None]:
    """Adam on the cross-entropy of `logits(params, x)`, with each epoch as one jitted scan.

    With a tuple of rates, `start` has a first axis of members.
    """
    import jax
    import jax.numpy as jnp

    rng = np.random.default_rng(0)

    def loss(params: Any, x: Any, y: Any) -> Any:
        return -jnp.take_along_axis(jax.nn.log_softmax(logits(params, x)), y[:, None], 1).mean()

    def scan(rate: Any, state: Any, order: Any, x: Any, y: Any) -> Any:
        def step(state: Any, rows: Any) -> Any:
            params, first, second, count = state
            value, gradient = jax.value_and_grad(loss)(params, x[rows], y[rows])
            first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradient)
            second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradient)
            scale = rate * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
            params = jax.tree.map(
                lambda p, m, v: p - scale * m / (jnp.sqrt(v) + 1e-8), params, first, second
            )
            return (params, first, second, count + 1), value

        state, values = jax.lax.scan(step, state, order)
        return state, values.mean()

    if isinstance(rate, tuple):
        axes = 0, 0, 0, None  # The members share the count of steps.
        scan, rate = jax.vmap(scan, (0, axes, None, None, None), (axes, 0)), np.float32(rate)
    epoch = jax.jit(lambda *arguments: scan(rate, *arguments))

    def fit(epochs: int) -> None:
        zeros = jax.tree.map(jnp.zeros_like, start)
        state = start, zeros, zeros, jnp.float32(1)
        for _ in range(epochs):
            state, value = epoch(state, rng.permutation(len(x)).reshape(-1, batch), x, y)
            np.asarray(value)

    return fit


def use_jax(device: str) -> None:
    import jax

    platform, _, index = device.partition(":")
    jax.config.update("jax_platforms", platform)
    jax.config.update("jax_default_device", jax.devices()[int(index or 0)])


def jax(work: Workload, x: Any, y: Any, device: str) -> Contender:
    import jax
    import jax.numpy as jnp

    use_jax(device)
    rng, x, y = np.random.default_rng(0), jnp.asarray(x), jnp.asarray(y)
    stack = (work.members,) if work.members else ()
    start = [
        (jnp.float32(rng.normal(0, (2 / n) ** 0.5, (*stack, n, m))), jnp.zeros((*stack, m)))
        for n, m in pairwise(work.sizes)
    ]

    def logits(params: Any, a: Any) -> Any:
        for weights, bias in params[:-1]:
            a = jax.nn.relu(a @ weights + bias)
        return a @ params[-1][0] + params[-1][1]

    predict, row = jax.jit(lambda params, x: jax.nn.softmax(logits(params, x))), x[:1]
    fit = jax_fit(logits, start, work.batch, x, y, work.rate)
    return fit, lambda: np.asarray(predict(start, row))


def step_products(work: Workload, device: str) -> list[tuple[Any, Any, Any]]:
    """The two factors of each matrix product of a step, and a buffer for its result."""
    import nn_xp as nn

    def matrix(*shape: int) -> Any:
        return nn.to_device(np.random.default_rng(0).random(shape, dtype=np.float32), device)

    products = []
    for layer, (n, m) in enumerate(pairwise(work.sizes)):
        a, weights, z = matrix(work.batch, n), matrix(n, m), matrix(work.batch, m)
        products += [(a, weights, z), (a.T, z, matrix(n, m))]
        products += [(z, weights.T, matrix(work.batch, n))] if layer else []
    return products


def floor(work: Workload, x: Any, y: Any, device: str) -> Contender:
    """The matrix products of the steps, into ready buffers, and nothing else."""
    products = step_products(work, device)

    def fit(epochs: int) -> None:
        for _ in range(epochs * work.steps):
            for left, right, out in products:
                np.matmul(left, right, out=out)

    return fit, lambda: None


def measure(name: str, work: Workload) -> dict[str, float]:
    x, y = classification(work.steps * work.batch, work.sizes[0], work.sizes[-1])
    contenders = (ours, plain, sklearn, pytorch, jax, floor)
    fit, predict = {each.__name__: each for each in contenders}[name](work, x, y, "cpu")
    first = seconds(lambda: fit(1))
    epoch = seconds(lambda: fit(work.epochs)) / work.epochs
    return {
        "step": 1e6 * epoch / work.steps,
        "setup": max(0.0, first - epoch),
        "predict": 1e6 * statistics.median(seconds(predict) for _ in range(300)),
        "memory": memory_mb(),
        "data": (x.nbytes + y.nbytes) / 2**20,
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], WORKLOADS[sys.argv[2]])))
