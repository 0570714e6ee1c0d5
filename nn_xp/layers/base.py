"""`Layer`: the settings and the methods that a user writes."""

import math
import reprlib
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any

from ..backend import Array, Namespace
from ..checks import unexpected
from .bound import BoundLayer, Site


class Layer:
    """The base of a layer of your own. Write `forward` and `backward`; the rest is optional.

    A layer holds its settings, and no parameters or state. Its methods are in ordinary operations
    of the namespace `xp`, and are for one network, also in a stack. `params` has the layer's
    `shape`, `x` is `(rows, inputs)`, and a row's results depend on that row alone.

    Attributes:
        has_bias: Whether row 0 of its parameters is a bias, which `penalize_bias=False` spares.

    Examples:
        >>> class Scale(nn.Layer):
        ...     def shape(self, inputs):
        ...         return (inputs,)
        ...     def forward(self, xp, params, x):
        ...         return x * params
        ...     def backward(self, xp, params, x, grad_a):
        ...         return xp.sum(grad_a * x, axis=0), grad_a * params
        >>> nn.Sequential(2, [Scale()])([3.0, 4.0], [[1, 2]])
        array([[3., 8.]])
    """

    has_bias = False

    def shape(self, inputs: int) -> tuple[int, ...] | None:
        """The shape of its parameters for this many inputs, with up to two axes; or None."""
        return None

    def outputs(self, inputs: int) -> int:
        """Its width for this many inputs. By default it has as many."""
        return inputs

    def init(self, noise: Array) -> Array:
        """Its starting parameters, from NumPy's standard normal `noise` of their shape.

        By default they are the noise over the root of its first axis's length, with a bias of 0.
        """
        params = noise / math.sqrt(len(noise) if noise.ndim else 1)
        if self.has_bias:
            params[0] = 0
        return params

    def forward(self, xp: Namespace, params: Array, x: Array) -> Array:
        """Its outputs `a`, of shape `(rows, outputs)`."""
        raise self._lacks("forward", "every pass")

    def backward(
        self, xp: Namespace, params: Array, x: Array, grad_a: Array
    ) -> tuple[Array, Array]:
        """The gradients of `sum(grad_a * a)` by `params`, or None if it has none, and by `x`."""
        raise self._lacks("backward", "a derivative")

    def jvp(self, xp: Namespace, params: Array, x: Array, d_params: Array, dx: Array) -> Array:
        """The change of `a` along `d_params` and `dx`. `hvp`, `dy_dx` and equations need it.

        With it, a Jacobian of more outputs than inputs takes the quicker forward mode.
        """
        raise self._lacks("jvp", "hvp, dy_dx or an equation")

    def backward_jvp(
        self, xp: Namespace, params: Array, x: Array, grad_a: Array, d_params: Array, dx: Array
    ) -> tuple[Array, Array]:
        """The change of what `backward` returns along `d_params` and `dx`, with `grad_a` fixed."""
        raise self._lacks("backward_jvp", "hvp, dy_dx or an equation")

    def _lacks(self, method: str, purpose: str) -> ValueError:
        if type(self).bind is not Layer.bind:
            found = "a call of a Dense's or Residual's, which have none; write their formula out"
            return unexpected(f"layer {type(self).__name__!r}", f"your own `{method}`", found)
        expected = f"a method `{method}`, which {purpose} needs"
        return unexpected(f"layer {type(self).__name__!r}", expected, "none")

    @property
    def settings(self) -> dict[str, Any]:
        """What tells it from others of its class: its dataclass fields or public attributes."""
        if is_dataclass(self):
            return {each.name: getattr(self, each.name) for each in fields(self) if each.init}
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @property
    def is_built_in(self) -> bool:
        """Whether its class is. It may still hold a user's activation or layer."""
        return type(self).__module__.startswith(f"{__package__}.")

    @property
    def has_jvp(self) -> bool:
        return type(self).jvp is not Layer.jvp

    def bind(self, site: Site) -> BoundLayer:
        return BoundLayer(self, site)

    def __repr__(self) -> str:
        settings = (f"{name}={reprlib.repr(value)}" for name, value in self.settings.items())
        return f"{type(self).__name__}({', '.join(settings)})"


def checked_layers(layers: Any) -> tuple[Layer, ...]:
    if not isinstance(layers, Iterable) or not (found := tuple(layers)):
        raise unexpected("layers", "a list of one or more layers", reprlib.repr(layers))
    for layer in found:
        if not isinstance(layer, Layer):
            raise unexpected("layers", "instances of Layer, such as Dense(8)", reprlib.repr(layer))
    return found
