"""The calls of `calls.py` in compiled JAX, each in its best form."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from call_cases import Case, Contender, Work, distance
from contenders import use_jax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_factor, cho_solve

jax.config.update("jax_cpu_enable_async_dispatch", False)  # Handing over to a thread takes time.


def compiled(function: Callable[..., Any], *arguments: Any) -> Work:
    function, arguments = jax.jit(function), jax.device_put(arguments)

    def work() -> Any:
        result = function(*arguments)
        # One program makes all the results, so waiting for one array is enough.
        leaf = result
        while isinstance(leaf, tuple | list):
            leaf = leaf[0]
        leaf.block_until_ready()
        return result

    return work


class Jax(Contender):
    def __init__(self, case: Case, precision: str, device: str = "cpu") -> None:
        super().__init__(case, precision, device)
        use_jax(device)
        is_wide = precision == "float64" or case.call == "numerical_gradient"
        jax.config.update("jax_enable_x64", is_wide)
        self.data = self.layers, self.x, self.y

    def logits(self, layers: Any, a: Any) -> Any:
        def dense(i: int, a: Any) -> Any:
            return a @ layers[i][1] + layers[i][0]

        def norm(i: int, a: Any) -> Any:
            return jax.nn.standardize(a) * layers[i][1] + layers[i][0]

        f = getattr(jax.nn, self.case.activation)
        if self.case.is_residual:
            a = dense(0, a)
            for i in range(1, len(layers) - 2, 3):
                a += dense(i + 2, f(dense(i + 1, norm(i, a))))
            return dense(-1, norm(-2, a))
        for i in range(len(layers) - 1):
            a = f(dense(i, a))
        return dense(-1, a)

    def net(self, layers: Any, x: Any) -> Any:
        return getattr(jax.nn, self.case.output)(self.logits(layers, x))

    def loss(self, layers: Any, x: Any, y: Any) -> Any:
        z = self.logits(layers, x)
        if self.case.output == "softmax":
            return -jnp.take_along_axis(jax.nn.log_softmax(z), y[:, None], 1).mean()
        return 0.5 * jnp.sum((z - y) ** 2) / len(x)

    def predict(self) -> list[Work]:
        return [compiled(self.net, self.layers, self.x)]

    def vjp(self) -> list[Work]:
        def pullback(layers: Any, x: Any, cotangent: Any) -> Any:
            return jax.vjp(self.net, layers, x)[1](cotangent)

        return [compiled(pullback, self.layers, self.x, self.cotangent)]

    def value(self) -> list[Work]:
        return [compiled(self.loss, *self.data)]

    def value_and_gradient(self) -> list[Work]:
        return [compiled(jax.value_and_grad(self.loss), *self.data)]

    def _jacobian(self, mode: Any, argument: int) -> Any:
        return jax.vmap(mode(self.net, argument), (None, 0))

    def jacobian(self) -> list[Work]:
        modes = jax.jacfwd, jax.jacrev
        return [compiled(self._jacobian(mode, 1), self.layers, self.x) for mode in modes]

    def jacobian_by_params(self) -> list[Work]:
        return [compiled(self._jacobian(jax.jacrev, 0), self.layers, self.x)]

    def hvp(self) -> list[Work]:
        def product(layers: Any, x: Any, y: Any, v: Any) -> Any:
            return jax.jvp(lambda at: jax.grad(self.loss)(at, x, y), [layers], [v])[1]

        return [compiled(product, *self.data, self.layers)]

    def numerical_gradient(self) -> list[Work]:
        def differences(chunk: int, layers: Any, x: Any, y: Any) -> Any:
            flat, unravel = ravel_pytree(jax.tree.map(jnp.float64, layers))  # As ours does.

            def slope(i: Any) -> Any:
                above, below = (
                    self.loss(unravel(flat.at[i].add(step)), x, y) for step in (6e-6, -6e-6)
                )
                return (above - below) / 12e-6

            return jax.lax.map(slope, jnp.arange(len(flat)), batch_size=chunk)

        return [compiled(partial(differences, chunk), *self.data) for chunk in (16, 256)]

    def row_cost(self) -> list[Work]:
        def loss(layers: Any, x: Any, y: Any) -> Any:
            return distance(jnp, self.net(layers, x), y).mean()

        return [compiled(jax.value_and_grad(loss), *self.data)]

    def dy_dx(self) -> list[Work]:
        def loss(mode: Any, layers: Any, x: Any, y: Any, slopes: Any) -> Any:
            misses = self._jacobian(mode, 1)(layers, x) - slopes
            return self.loss(layers, x, y) + 0.5 * jnp.sum(misses**2) / len(x)

        losses = partial(loss, jax.jacfwd), partial(loss, jax.jacrev)
        return [compiled(jax.value_and_grad(each), *self.data, self.slopes) for each in losses]

    def lbfgs(self) -> list[Work]:
        solver = optax.lbfgs(memory_size=20)

        def run(is_flat: bool, layers: Any, x: Any, y: Any) -> Any:
            start, unravel = ravel_pytree(layers) if is_flat else (layers, lambda same: same)

            def loss(params: Any) -> Any:
                return self.loss(unravel(params), x, y)

            def step(_: Any, carry: Any) -> Any:
                params, state = carry
                value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
                move, state = solver.update(
                    grad, state, params, value=value, grad=grad, value_fn=loss
                )
                return optax.apply_updates(params, move), state

            return jax.lax.fori_loop(0, self.steps, step, (start, solver.init(start)))[0]

        return [compiled(partial(run, is_flat), *self.data) for is_flat in (False, True)]

    def lm(self) -> list[Work]:
        def run(layers: Any, x: Any, y: Any) -> Any:
            start, unravel = ravel_pytree(layers)

            def misses(params: Any) -> Any:
                return (self.net(unravel(params), x) - y).ravel()

            def step(_: Any, carry: Any) -> Any:
                params, r, damping = carry
                blocks = jax.tree.leaves(self._jacobian(jax.jacrev, 0)(unravel(params), x))
                j = jnp.concat([block.reshape(y.size, -1) for block in blocks], axis=1)
                is_wide = j.shape[0] < j.shape[1]  # It solves in the smaller space.
                matrix, right = (j @ j.T, r) if is_wide else (j.T @ j, r @ j)

                def attempt(last: Any) -> Any:
                    damping = 3 * last[2]
                    solved = cho_solve(cho_factor(matrix + damping * jnp.eye(len(right))), right)
                    moved = params - (solved @ j if is_wide else solved)
                    return moved, misses(moved), damping

                def has_failed(last: Any) -> Any:
                    return ~(last[1] @ last[1] < r @ r) & (last[2] < 1e30)

                first = attempt((params, r, damping / 9))
                return jax.lax.while_loop(has_failed, attempt, first)

            carry = start, misses(start), jnp.asarray(y.size, x.dtype)
            return jax.lax.fori_loop(0, self.steps, step, carry)[0]

        return [compiled(run, *self.data)]

    def own_loop(self) -> list[Work]:
        adam, (x, y) = optax.adam(1e-3), jax.device_put(self.data[1:])

        def step(state: Any, x: Any, y: Any) -> Any:
            move, moments = adam.update(jax.grad(self.loss)(state[0], x, y), state[1])
            return optax.apply_updates(state[0], move), moments

        def loop(step: Any, state: list[Any]) -> Any:
            for _ in range(self.steps):
                state[0] = step(state[0], x, y)
            return jax.block_until_ready(state[0][0])

        steps = jax.jit(step), jax.jit(step, donate_argnums=0)
        start = self.layers, adam.init(self.layers)
        return [partial(loop, each, [jax.tree.map(jnp.array, start)]) for each in steps]
