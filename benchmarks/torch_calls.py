"""Training and the calls of `gpu.py` in `torch.compile`, each as one CUDA graph.

The graphs are captured by hand, which spares the checks of `mode="reduce-overhead"` in each call.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from call_cases import Case, Contender, Work
from contenders import Workload, torch_graph

torch._dynamo.config.recompile_limit = 100  # All the cases share a few functions.


def compiled(function: Callable[..., Any], device: str, *arguments: Any) -> Work:
    function = torch.compile(function, fullgraph=True, dynamic=False)
    return torch_graph(partial(function, *arguments), device)


def logits(params: list[Any], a: Any, activation: str) -> Any:
    """Biases and weights alternate in `params`, and may have a first axis of members."""
    for i in range(0, len(params) - 2, 2):
        a = getattr(torch, activation)(a @ params[i + 1] + params[i])
    return a @ params[-1] + params[-2]


def loss(params: list[Any], x: Any, y: Any, activation: str = "relu") -> Any:
    z = logits(params, x, activation)
    if y.is_floating_point():
        return 0.5 * ((z - y) ** 2).sum() / len(x)
    is_label = y[:, None] == torch.arange(
        z.shape[-1], device=y.device
    )  # Unlike a gather, it fuses.
    return -(z.log_softmax(-1) * is_label).sum() / len(x)


def adam_start(params: list[Any]) -> tuple[Any, ...]:
    first, second = ([torch.zeros_like(each) for each in params] for _ in range(2))
    return params, first, second, params[0].new_zeros(1, dtype=torch.int64)


def adam_step(state: tuple[Any, ...], x: Any, y: Any, rate: Any) -> Any:
    params, first, second, count = state
    gradient, value = torch.func.grad_and_value(loss)(params, x, y)
    count.add_(1)
    scale = rate * (1 - 0.999 ** count.float()).sqrt() / (1 - 0.9 ** count.float())
    for p, m, v, g in zip(params, first, second, gradient, strict=True):
        m.copy_(0.9 * m + 0.1 * g)
        v.copy_(0.999 * v + 0.001 * g * g)
        p.sub_(scale * m / (v.sqrt() + 1e-8))
    return value


def training(work: Workload, x: Any, y: Any, device: str) -> tuple[Callable[[int], object], None]:
    x, y = torch.as_tensor(x, device=device), torch.as_tensor(y, device=device)
    stack, params = (work.members,) if work.members else (), []
    for n, m in pairwise(work.sizes):
        params += [x.new_zeros(*stack, 1, m), x.new_empty(*stack, n, m).normal_(0, (2 / n) ** 0.5)]
    rate = x.new_tensor(work.rate).view(-1, 1, 1) if stack else x.new_tensor(work.rate)
    order, total = torch.arange(len(x), device=device).view(-1, work.batch), x.new_zeros(())

    def step(state: tuple[Any, ...]) -> None:
        rows = order[state[-1] % len(order)][0]  # So that the host only launches the graph.
        total.add_(adam_step(state, x[rows], y[rows], rate))

    replay = compiled(step, device, adam_start(params))

    def fit(epochs: int) -> None:
        for _ in range(epochs):
            order.copy_(torch.randperm(len(x), device=device).view_as(order))
            total.zero_()
            for _ in range(work.steps):
                replay()
            total.item()

    return fit, None


class Torch(Contender):
    def __init__(self, case: Case, precision: str, device: str) -> None:
        super().__init__(case, precision, device)
        move = partial(torch.tensor, device=device)
        self.x, self.y, self.params = move(self.x), move(self.y), move(self.params)
        self.layers = [move(each) for layer in self.layers for each in layer]

    def predict(self) -> list[Work]:
        def net(params: list[Any], x: Any, activation: str) -> Any:
            return logits(params, x, activation).softmax(-1)

        x = self.x.clone()  # A graph reads from one place, where new rows must be copied.
        replay = compiled(net, self.device, self.layers, x, self.case.activation)

        def call() -> Any:
            x.copy_(self.x)
            return replay()

        return [call]

    def value_and_gradient(self) -> list[Work]:
        def both(*arguments: Any) -> Any:
            return torch.func.grad_and_value(loss)(*arguments)

        return [compiled(both, self.device, self.layers, self.x, self.y, self.case.activation)]

    def lbfgs(self) -> list[Work]:
        flat, shapes = self.params.clone(), [tuple(each.shape) for each in self.layers]
        sizes, activation = [int(np.prod(shape)) for shape in shapes], self.case.activation

        def both(flat: Any, x: Any, y: Any) -> Any:
            params = [p.view(shape) for p, shape in zip(flat.split(sizes), shapes, strict=True)]
            gradient, value = torch.func.grad_and_value(loss)(params, x, y, activation)
            return torch.cat([each.flatten() for each in gradient]), value

        replay = compiled(both, self.device, flat, self.x, self.y)
        variable = flat.detach()  # The same memory, so that the compiled function sees no `grad`.

        def closure() -> Any:
            variable.grad, value = replay()
            return value

        def run() -> Any:
            flat.copy_(self.params)
            limits = {"max_iter": self.case.steps, "max_eval": 25 * self.case.steps}
            limits |= {"tolerance_grad": 0, "tolerance_change": 0, "history_size": 20}
            solver = torch.optim.LBFGS([variable], line_search_fn="strong_wolfe", **limits)
            solver.step(closure)
            self.steps = solver.state[variable]["n_iter"]
            return flat

        return [run]

    def own_loop(self) -> list[Work]:
        state, rate = adam_start(self.layers), self.x.new_tensor(1e-3)
        replay = compiled(adam_step, self.device, state, self.x, self.y, rate)
        return [lambda: [replay() for _ in range(self.steps)]]
