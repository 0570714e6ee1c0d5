"""Activation functions, each beside its derivatives."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .backend import Array, Namespace
from .checks import choices, unexpected
from .duals import Dual, Duals


@dataclass(frozen=True)
class Activation:
    """An elementwise function of the pre-activation `z`, written against the namespace `xp`.

    Its functions take and give arrays of any one shape, and must not change their arguments.

    Args:
        name: What files and messages call it.
        value: `value(xp, z)` is the activation `a`.
        slope: `slope(xp, z, a)` is its derivative by `z`.
        curvature: The second derivative, likewise. `Objective.hvp`, `dy_dx`, `net.derivatives`
            and equations need it.
        gain: The weights that feed it start with a deviation of `gain / sqrt(fan_in)`.

    Examples:
        >>> square = nn.Activation("square", lambda xp, z: z * z, lambda xp, z, a: 2 * z)
        >>> nn.MLP((1, 1), output=square)([0.0, 1.0], [[3.0]])
        array([[9.]])
    """

    name: str
    value: Callable[[Namespace, Array], Array] = field(repr=False)
    slope: Callable[[Namespace, Array, Array], Array] = field(repr=False)
    curvature: Callable[[Namespace, Array, Array], Array] | None = field(default=None, repr=False)
    gain: float = 1.0

    @property
    def is_built_in(self) -> bool:
        return ACTIVATIONS.get(self.name) is self

    def __hash__(self) -> int:
        return hash(self.name)  # It keys kernels in every step, so it is kept cheap.

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Built-in ones are pickled and copied by name, which lambdas cannot be.
        return (
            (as_activation, (self.name,)) if self.is_built_in else super().__reduce_ex__(protocol)
        )


def sigmoid(xp: Namespace, z: Array) -> Array:
    # No exponent is positive, and both tails keep their relative precision.
    small = xp.exp(-xp.abs(z))
    return xp.maximum(positive(xp, z), small) / (1.0 + small)


def softplus(xp: Namespace, z: Array) -> Array:
    return xp.maximum(z, 0.0) + xp.log1p(xp.exp(-xp.abs(z)))


def capped_exp(xp: Namespace, z: Array) -> Array:
    """The exponential, held at 1e26 so that sums of it stay finite in float32."""
    return xp.exp(xp.minimum(z, 60.0))


def positive(xp: Namespace, z: Array) -> Array:
    """1 where `z > 0` and 0 elsewhere, in the float type of `z`."""
    return xp.astype(z > 0.0, z.dtype)


def clamp(xp: Namespace, z: Array, limit: float) -> Array:
    # array-api-compat's `clip` waits for a GPU.
    return xp.minimum(xp.maximum(z, -limit), limit)


def _straight(xp: Namespace, z: Array, a: Array) -> Array:
    return 0.0


def _exponential_linear(name: str, alpha: float, scale: float, gain: float) -> Activation:
    def below(xp: Namespace, z: Array, a: Array) -> Array:
        return scale * alpha * xp.exp(xp.minimum(z, 0.0))

    return Activation(
        name,
        lambda xp, z: scale * (xp.maximum(z, 0.0) + alpha * xp.expm1(xp.minimum(z, 0.0))),
        lambda xp, z, a: xp.where(z > 0.0, scale, below(xp, z, a)),
        lambda xp, z, a: xp.where(z > 0.0, 0.0, below(xp, z, a)),
        gain,
    )


def _gated(name: str, linear: float, cubic: float) -> Activation:
    """`z * sigmoid(u)` with `u = linear * z + cubic * z**3`."""

    def gate(xp: Namespace, z: Array) -> tuple[Array, Array]:
        z = clamp(xp, z, 1e3)  # The gate is exactly 0 or 1 by then, and the cube stays finite.
        return z, sigmoid(xp, z * (linear + cubic * z * z) if cubic else z * linear)

    def slope(xp: Namespace, z: Array, a: Array) -> Array:
        z, s = gate(xp, z)
        return s + s * (1.0 - s) * z * (linear + 3 * cubic * z * z)

    def curvature(xp: Namespace, z: Array, a: Array) -> Array:
        z, s = gate(xp, z)
        du = linear + 3 * cubic * z * z
        return s * (1.0 - s) * (2.0 * du + z * ((1.0 - 2.0 * s) * du * du + 6 * cubic * z))

    return Activation(name, lambda xp, z: z * gate(xp, z)[1], slope, curvature, math.sqrt(2))


IDENTITY = Activation("identity", lambda xp, z: z, lambda xp, z, a: 1.0, _straight)
# Elementwise because `losses` first turns `z` into log-probabilities.
SOFTMAX = Activation("softmax", lambda xp, z: xp.exp(z), lambda xp, z, a: a, lambda xp, z, a: a)

_BUILT_IN = (
    IDENTITY,
    Activation(
        "sigmoid",
        sigmoid,
        lambda xp, z, a: a * (1.0 - a),
        lambda xp, z, a: a * (1.0 - a) * (1.0 - 2.0 * a),
        gain=2.0,
    ),
    Activation(
        "tanh",
        lambda xp, z: xp.tanh(z),
        lambda xp, z, a: 1.0 - a * a,
        lambda xp, z, a: 2.0 * a * (a * a - 1.0),
    ),
    Activation(
        "relu",
        lambda xp, z: xp.maximum(z, 0.0),
        lambda xp, z, a: positive(xp, z),
        _straight,
        gain=math.sqrt(2),
    ),
    Activation(
        "leaky_relu",
        lambda xp, z: xp.maximum(z, 0.01 * z),
        lambda xp, z, a: xp.maximum(positive(xp, z), 0.01),
        _straight,
        gain=math.sqrt(2),
    ),
    _exponential_linear("elu", 1.0, 1.0, gain=1.25),
    _exponential_linear("selu", 1.6732632423543772, 1.0507009873554805, gain=1.0),
    # The tanh form of GELU, since the array API has no `erf`.
    _gated("gelu", math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)),
    _gated("silu", 1.0, 0.0),
    Activation(
        "softplus",
        softplus,
        lambda xp, z, a: sigmoid(xp, z),
        lambda xp, z, a: sigmoid(xp, z) * sigmoid(xp, -z),
        gain=math.sqrt(2),
    ),
    Activation("sin", lambda xp, z: xp.sin(z), lambda xp, z, a: xp.cos(z), lambda xp, z, a: -a),
    Activation("exp", capped_exp, lambda xp, z, a: a, lambda xp, z, a: a),
    SOFTMAX,
)
ACTIVATIONS = {each.name: each for each in _BUILT_IN}


def as_activation(activation: str | Activation, argument: str = "activation") -> Activation:
    if isinstance(activation, Activation):
        return activation
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise unexpected(argument, f"an Activation or {choices(ACTIVATIONS)}", repr(activation))
    return ACTIVATIONS[activation]


def slope_of(xp: Namespace, f: Activation, z: Array) -> Array:
    return f.slope(xp, z, f.value(xp, z))


def curvature_of(function: Any, purpose: str) -> Callable[..., Array]:
    """The second derivative of an `Activation` or a `Cost`."""
    if function.curvature is None:
        kind = "activation" if isinstance(function, Activation) else "cost"
        found = f"{function.name!r}, which has none"
        raise unexpected(kind, f"one with a `curvature`, which {purpose} needs", found)
    curvature: Callable[..., Array] = function.curvature
    return curvature


def third_derivative(xp: Namespace, f: Activation, z: Array, a: Array) -> Array:
    """The slope of its `curvature`, by dual numbers."""
    duals, curvature = Duals(xp, z.dtype), curvature_of(f, "an equation")
    try:
        found = curvature(duals, Dual(duals, z, {0: 1.0}), Dual(duals, a, {0: f.slope(xp, z, a)}))
    except (AttributeError, TypeError) as error:
        expected = "a `curvature` in operations of `xp`, which an equation differentiates"
        raise unexpected(f"activation {f.name!r}", expected, f"that {error}") from error
    return duals.dual(found).slopes.get(0, 0.0)


# Elementwise kernels for `work.fuse`.


def activate(xp: Namespace, f: Activation, a: Array, z: Array) -> tuple[Array]:
    return (f.value(xp, z),)


def times_slope(
    xp: Namespace, f: Activation, out: Array, change: Array, z: Array, a: Array
) -> tuple[Array]:
    return (change * f.slope(xp, z, a),)
