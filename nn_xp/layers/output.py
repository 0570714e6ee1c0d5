"""A network's output activation as a last layer, so that jets can pass through it."""

from dataclasses import dataclass

from ..activations import SOFTMAX, Activation, curvature_of, slope_of
from ..backend import Array, Namespace
from .base import Layer


@dataclass(frozen=True)
class Output(Layer):
    f: Activation

    @property
    def is_built_in(self) -> bool:
        return self.f.is_built_in

    def forward(self, xp: Namespace, params: Array, x: Array) -> Array:
        if self.f is not SOFTMAX:
            return self.f.value(xp, x)
        powers = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
        return powers / xp.sum(powers, axis=-1, keepdims=True)

    def _centred(self, xp: Namespace, x: Array, v: Array) -> Array:
        """`v` less its mean under the softmax."""
        return v - xp.sum(self.forward(xp, None, x) * v, axis=-1, keepdims=True)

    def jvp(self, xp: Namespace, params: Array, x: Array, d_params: Array, dx: Array) -> Array:
        if self.f is SOFTMAX:
            return self.forward(xp, None, x) * self._centred(xp, x, dx)
        return dx * slope_of(xp, self.f, x)

    def backward(
        self, xp: Namespace, params: Array, x: Array, grad_a: Array
    ) -> tuple[Array, Array]:
        return None, self.jvp(xp, None, x, None, grad_a)  # The Jacobian is symmetric.

    def backward_jvp(
        self, xp: Namespace, params: Array, x: Array, grad_a: Array, d_params: Array, dx: Array
    ) -> tuple[Array, Array]:
        if self.f is SOFTMAX:
            both = self._centred(xp, x, grad_a) * self._centred(xp, x, dx)
            return self.backward(xp, None, x, both)
        curvature = curvature_of(self.f, "an equation")(xp, x, self.f.value(xp, x))
        return None, grad_a * dx * curvature
