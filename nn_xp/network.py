"""Networks: their layers, their initial parameters and their predictions."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import FrozenInstanceError, dataclass
from functools import cached_property
from itertools import product
from typing import Any, ClassVar, Literal

import numpy as np

from .activations import ACTIVATIONS, SOFTMAX, Activation, as_activation, sigmoid
from .backend import (
    HOST,
    Array,
    Device,
    NotFinite,
    Pass,
    are_built_in,
    device_of,
    is_array,
    precision_of,
    snapshot,
    to_numpy,
)
from .checks import (
    as_array,
    choices,
    common_precision,
    require_finite,
    require_inputs,
    require_params,
    require_place,
    require_untracked,
    stated_precision,
    unexpected,
    whole_number,
)
from .layers import Block, BoundLayer, Dense, Layer, Output, Site, bind_all, checked_layers
from .predictions import passes_of
from .user_functions import probe_activations, probe_layers

_FLOATS = {np.dtype(name): HOST.at(name) for name in ("float32", "float64")}


class Sequential:
    """A network of any layers. It holds no arrays: the parameters are passed to each call.

    In its methods `x` is `(rows, inputs)`, and `params` is a flat vector `(n_params,)`. Parameters
    of shape `(members, n_params)` are a stack of independent networks, and add a leading axis of
    members to every result. Results have the library, device and float type of the arguments.

    Args:
        inputs: The columns of `x`.
        layers: Such as `Dense`, `LayerNorm`, `Residual` or your own `Layer`. One that is listed
            twice has parameters of its own in each place.
        output: The activation after the last layer: one that `MLP` takes, or "softmax".

    Attributes:
        n_inputs: The columns of `x`.
        sequence: The layers, as a tuple.

    Examples:
        >>> layers = [nn.Dense(16, "relu"), nn.LayerNorm(), nn.Dense(3)]
        >>> net = nn.Sequential(4, layers, output="softmax")
        >>> params, x = net.init(seed=0), np.ones((10, 4))
        >>> net(params, x).shape, net.jacobian(params, x).shape
        ((10, 3), (10, 3, 4))
    """

    n_inputs: int
    sequence: tuple[Layer, ...]
    output: Activation
    _STATE: ClassVar = "n_inputs", "sequence", "output"  # All else is derived, and is not pickled.

    def __init__(
        self, inputs: int, layers: Sequence[Layer], output: str | Activation = "identity"
    ) -> None:
        state = whole_number("inputs", inputs), checked_layers(layers)
        vars(self).update(zip(self._STATE, (*state, as_activation(output, "output")), strict=True))
        if not self.n_params:
            raise unexpected("layers", "at least one with parameters", list(self.sequence))
        if self.output is SOFTMAX and self.n_outputs == 1:
            raise unexpected("layers", "two or more outputs for 'softmax'", "1; use 'sigmoid'")

    def __repr__(self) -> str:
        return f"Sequential({self.n_inputs}, {list(self.sequence)}, output={self.output.name!r})"

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self._STATE}

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Sequential):
            return self is other
        if self.key == other.key:  # Much the quicker test.
            return True
        ours, theirs = (
            (each.n_inputs, each.output, _by_value(each.sequence)) for each in (self, other)
        )
        return ours == theirs

    def __hash__(self) -> int:
        return hash((self.n_inputs, self.n_params, self.output))

    @cached_property
    def chain(self) -> tuple[BoundLayer, ...]:
        """The layers in their places."""
        return bind_all(self.sequence, 0, self.n_inputs, is_nested=False)

    @cached_property
    def leaves(self) -> tuple[BoundLayer, ...]:
        """The same, with the layers of a `Residual` in its place."""
        return tuple(leaf for layer in self.chain for leaf in layer.leaves)

    @cached_property
    def output_layer(self) -> BoundLayer:
        return Output(self.output).bind(Site(self.n_params, self.n_outputs, True, False))

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(block for layer in self.chain for block in layer.blocks)

    @cached_property
    def activations(self) -> tuple[tuple[Activation, int], ...]:
        """Each with its width, and the output's last."""
        inner = [(layer.activation, layer.fan_out) for layer in self.leaves if layer.activation]
        return *inner, (self.output, self.n_outputs)

    @cached_property
    def is_built_in(self) -> bool:
        return are_built_in([*self.leaves, *(f for f, _ in self.activations)])

    @cached_property
    def n_outputs(self) -> int:
        """The columns of the outputs."""
        return self.chain[-1].fan_out

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The widths, from the inputs to the outputs."""
        return self.n_inputs, *(layer.fan_out for layer in self.chain)

    @property
    def ends(self) -> tuple[int, int]:
        return self.n_inputs, self.n_outputs

    @cached_property
    def entries_per_row(self) -> int:
        """About the activations that a pass holds for each row."""
        return self.n_inputs + sum(layer.fan_out for layer in {*self.chain, *self.leaves})

    @cached_property
    def n_params(self) -> int:
        """The length of the flat parameters."""
        return sum(layer.size for layer in self.chain)

    @cached_property
    def key(self) -> Hashable:
        """Equal for networks that may share recordings. A user's layer may hide a state."""
        return (
            snapshot((self.n_inputs, self.sequence, self.output)) if self.is_built_in else object()
        )

    @cached_property
    def _passes(self) -> dict[str, Pass]:
        return passes_of(self)

    @cached_property
    def _probed(self) -> set[Device]:
        return set()

    def require_differentiable(self, device: Device) -> None:
        """Try the user's functions, once for each device."""
        if not self.is_built_in and device not in self._probed:
            probe_activations(self.activations, device)
            probe_layers(self.leaves, device)
            self._probed.add(device)

    def layers(self, params: Array) -> list[Array]:
        """Each layer's block of `params` as a matrix, which is a view where the library has those.

        A dense layer's is `(1 + fan_in, fan_out)`, with the bias in row 0. A `Residual` has those
        of its layers, and a layer with no parameters has none.

        Examples:
            >>> nn.MLP((2, 1)).layers(np.array([5, 6, 7]))[0].tolist()
            [[5], [6], [7]]
        """
        require_untracked("params", params)
        params = as_array("params", params)
        require_params(params, self.n_params)
        device = device_of(params)
        with device.active():
            return [block.of(device, params) for block in self.blocks]

    def init(self, seed: int, like: Array = None, members: int | None = None) -> Array:
        """Starting parameters. Dense layers get normal weights that suit their activations.

        Args:
            seed: It draws the same numbers on every device.
            like: An array whose library, device and float type to use. By default, NumPy's float64.
            members: The size of a stack, or None for one network.

        Examples:
            >>> nn.MLP((2, 1)).init(seed=0, members=5).shape
            (5, 3)
        """
        stack = () if members is None else (whole_number("members", members),)
        rng = np.random.default_rng(whole_number("seed", seed, least=0))
        params = rng.standard_normal((*stack, self.n_params))
        for member, layer in product(np.atleast_2d(params), self.leaves):
            if (own := member[layer.start : layer.start + layer.size]).size:
                own[:] = layer.initial(own)
        if like is None:
            return params
        like = as_array("like", like)
        return common_precision(device_of(like), precision_of(like)).floats(params)

    def __call__(self, params: Array, x: Array) -> Array:
        """The outputs for the rows `x` at `params`: `(rows, outputs)`. Memory is bounded.

        Examples:
            >>> nn.MLP((2, 1))([0.5, 1.0, 2.0], [[1, 1]])
            array([[3.5]])
        """
        return self.run(self._passes["outputs"], *self.checked(params, x))[0]

    def logits(self, params: Array, x: Array) -> Array:
        """The outputs for the rows `x` at `params`, before their activation: `(rows, outputs)`.

        Examples:
            >>> nn.MLP((1, 1), output="sigmoid").logits([0.0, 2.0], [[3]])
            array([[6.]])
        """
        return self.run(self._passes["logits"], *self.checked(params, x))[0]

    def classify(self, params: Array, x: Array) -> tuple[Array, Array]:
        """The index and value of the largest output for the rows `x` at `params`: two `(rows,)`.

        One sigmoid output stands for two classes.

        Examples:
            >>> index, value = nn.MLP((1, 1), output="sigmoid").classify([0.0, 1.0], [[-2], [3]])
            >>> index, value.round(2)
            (array([0, 1]), array([0.88, 0.95]))
        """
        if self.n_outputs == 1 and self.output is not ACTIVATIONS["sigmoid"]:
            expected = "several outputs, or one with 'sigmoid'"
            raise unexpected("classify", expected, f"one with {self.output.name!r}")

        device, params, x = self.checked(params, x)
        # Large logits tie at a sigmoid of exactly 1.
        xp, is_sigmoid, parts = device.xp, self.output is ACTIVATIONS["sigmoid"], []
        source = self._passes["logits" if is_sigmoid else "outputs"]
        step = device.rows_per_chunk(math.prod(params.shape[:-1]) * self.n_outputs)
        with device.active():
            for start in range(0, x.shape[0], step):
                rows = slice(start, min(start + step, x.shape[0]))
                (a,) = self.run(source, device, params, x, rows=rows)
                a = xp.concat([-a, a], axis=-1) if self.n_outputs == 1 else a
                value = xp.max(a, axis=-1)
                parts.append((xp.argmax(a, axis=-1), sigmoid(xp, value) if is_sigmoid else value))
            if len(parts) == 1:
                return parts[0]
            index, value = (xp.concat(each, axis=-1) for each in zip(*parts, strict=True))
        return index, value

    def jacobian(
        self, params: Array, x: Array, wrt: Literal["inputs", "params"] = "inputs"
    ) -> Array:
        """The outputs' derivatives for the rows `x` at `params`.

        With `wrt="inputs"` they are `(rows, outputs, inputs)`, and with `wrt="params"`
        `(rows, outputs, n_params)`. A result that exceeds the memory raises at once.

        Examples:
            >>> nn.MLP((2, 1)).jacobian([0.5, 1.0, 2.0], [[7, 8]])
            array([[[1., 2.]]])
        """
        if wrt not in ("inputs", "params"):
            raise unexpected("wrt", choices(["inputs", "params"]), repr(wrt))

        device, params, x = self.checked(params, x)
        self.require_differentiable(device)
        source = self._passes[wrt]
        shape = (*params.shape[:-1], x.shape[0], *source.rows[0])
        device.require_room("the Jacobian", shape, "Pass fewer rows at a time")
        return self.run(source, device, params, x)[0]

    def derivatives(self, params: Array, x: Array) -> tuple[Array, Array, Array]:
        """The outputs for the rows `x` at `params`, and their derivatives by the inputs.

        Returns:
            `u` of shape `(rows, outputs)`, `du` of shape `(rows, outputs, inputs)`, and `d2u` of
                shape `(rows, outputs, inputs, inputs)`.

        Examples:
            >>> net = nn.MLP((1, 1), output="exp")  # exp(2 * x)
            >>> net.derivatives([0.0, 2.0], [[0.0]])
            (array([[1.]]), array([[[2.]]]), array([[[[4.]]]]))
        """
        device, params, x = self.checked(params, x)
        self.require_differentiable(device)
        source = self._passes["derivatives"]
        shape = (*params.shape[:-1], x.shape[0], *source.rows[-1])
        device.require_room("d2u", shape, "Pass fewer rows at a time")
        u, du, d2u = self.run(source, device, params, x)
        return u, du, d2u

    def vjp(self, params: Array, x: Array, cotangent: Array) -> tuple[Array, Array]:
        """The gradients of `sum(cotangent * net(params, x))`, by `params` and by `x`.

        With your loss's derivative by the outputs as `cotangent`, `(rows, outputs)`, they are that
        loss's gradients. Each member of a stack has its own of both, and may have its own
        `cotangent`.

        Examples:
            >>> nn.MLP((2, 1)).vjp([0.5, 1.0, 2.0], [[7, 8]], cotangent=[[1.0]])
            (array([1., 7., 8.]), array([[1., 2.]]))
        """
        require_untracked("cotangent", cotangent)
        device, params, x = self.checked(params, x)
        self.require_differentiable(device)
        cotangent, shape = as_array("cotangent", cotangent, device), (x.shape[0], self.n_outputs)
        require_place("cotangent", cotangent, device, "params")
        if tuple(cotangent.shape) not in (shape, whole := (*params.shape[:-1], *shape)):
            found = f"shape {tuple(cotangent.shape)}"
            raise unexpected("cotangent", f"the outputs' shape, {whole}", found)
        if cotangent.ndim <= params.ndim:
            cotangent = device.xp.broadcast_to(cotangent, (*params.shape[:-1], *shape))
        grad_params, grad_x = self.run(self._passes["vjp"], device, params, x, cotangent)
        return grad_params, grad_x

    def checked(self, params: Array, x: Array) -> tuple[Device, Array, Array]:
        """The device to predict on, `params` in its float type, and `x` as an array."""
        if type(params) is type(x) is np.ndarray and params.dtype == x.dtype and x.dtype in _FLOATS:
            device, flat, rows = _FLOATS[x.dtype], params, x  # The usual case, kept quick.
        else:
            require_untracked("params", params)
            require_untracked("x", x)
            given = params if is_array(params) else x
            device = device_of(given) if is_array(given) else HOST
            flat, rows = as_array("params", params, device), as_array("x", x, device)
            require_place("x", rows, device, "params")
            precisions = stated_precision(params, flat), stated_precision(x, rows)
            device = common_precision(device, *precisions)
            flat = device.floats(flat)
        is_right = flat.shape == (self.n_params,) and rows.shape[1:] == (self.n_inputs,)
        if not (is_right and rows.shape[0]):
            require_params(flat, self.n_params)
            require_inputs(rows, self.n_inputs)
        return device, flat, rows

    def run(
        self,
        source: Pass,
        device: Device,
        params: Array,
        x: Array,
        *more: Array,
        rows: slice | None = None,
    ) -> Sequence[Array]:
        """The results of a pass that starts with `checked_forward`, for `x` or some `rows`."""
        try:
            return source(device, (params,), (x if rows is None else x[rows, :], *more))
        except NotFinite:
            pass
        require_finite("x", x)
        require_finite("params", params)
        raise FloatingPointError(f"the outputs overflow {device.precision}; scale x")


def _by_value(setting: object) -> object:
    """What `==` can compare, for layers of any class, and settings that may be arrays."""
    if isinstance(setting, Layer):
        return type(setting), {name: _by_value(each) for name, each in setting.settings.items()}
    if isinstance(setting, tuple | list):
        return list(map(_by_value, setting))
    return to_numpy(setting).tolist() if is_array(setting) else setting


@dataclass(frozen=True, init=False, repr=False, eq=False)
class MLP(Sequential):
    """A fully connected network: the `Sequential` whose layers are all `Dense`.

    Args:
        sizes: The widths, from the inputs to the outputs.
        activation: A name or an `Activation`, or one for each hidden layer. The names are
            "relu", "leaky_relu", "elu", "selu", "gelu", "silu", "softplus", "tanh", "sigmoid",
            "sin", "exp" and "identity".
        output: The last layer's activation: one of those, or "softmax".

    Examples:
        >>> net = nn.MLP((4, 16, 3), activation="tanh", output="softmax")
        >>> net == nn.Sequential(4, [nn.Dense(16, "tanh"), nn.Dense(3)], output="softmax")
        True
    """

    sizes: tuple[int, ...]
    activation: tuple[Activation, ...]
    output: Activation
    _STATE: ClassVar = "sizes", "activation", "output"

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str | Activation | Sequence[str | Activation] = "relu",
        output: str | Activation = "identity",
    ) -> None:
        if not isinstance(sizes, Iterable) or len(sizes := tuple(sizes)) < 2:
            raise unexpected("sizes", "at least the numbers of inputs and of outputs", sizes)
        sizes = tuple(whole_number("sizes", size) for size in sizes)
        depth = len(sizes) - 2
        if isinstance(activation, str) or not isinstance(activation, Sequence):
            activation = [as_activation(activation)] * depth
        hidden, output = tuple(map(as_activation, activation)), as_activation(output, "output")
        if len(hidden) != depth:
            raise unexpected("activation", f"one for each of {depth} hidden layers", len(hidden))
        if output is SOFTMAX and sizes[-1] == 1:
            raise unexpected("sizes", "two or more outputs for 'softmax'", "1; use 'sigmoid'")
        self.__setstate__({"sizes": sizes, "activation": hidden, "output": output})

    def __setstate__(self, state: dict[str, Any]) -> None:
        inputs, *widths = state["sizes"]
        sequence = tuple(map(Dense, widths, (*state["activation"], None)))
        vars(self).update({name: state[name] for name in self._STATE})
        vars(self).update(n_inputs=inputs, sequence=sequence)

    def __repr__(self) -> str:
        names = tuple(f.name for f in self.activation)
        return f"MLP({self.sizes}, activation={names}, output={self.output.name!r})"
