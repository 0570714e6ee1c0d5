"""The objective: a network, its data, a cost and the L2 penalty."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from ..activations import curvature_of
from ..backend import HOST, Array, Device, device_named, device_of, is_array
from ..checks import (
    as_array,
    checked_copy,
    common_precision,
    is_tracked,
    per_member,
    require_concrete,
    require_finite,
    require_members,
    require_params,
    require_place,
    require_untracked,
    stated_precision,
    unexpected,
)
from ..communicator import Communicator
from ..costs import AnyCost, cost_for
from ..data import ArrayData, Data, StreamData, Totals
from ..data.streams import Batches
from ..equations import Equation, cost_and_data
from ..network import Sequential
from ..user_functions import probe_cost
from .evaluation import Evaluator, Terms

T = TypeVar("T")
GradientFunction: TypeAlias = Callable[["Objective", Array], Array]


def backpropagation(objective: "Objective", params: Array) -> Array:
    """The gradient of `objective` by the backward pass, in the shape of `params`.

    It is the default `gradient` of an `Objective`, and one of your own can build on it.

    Examples:
        >>> objective = nn.Objective(nn.MLP((1, 1)), [[0.0], [1.0]], [1.0, 3.0])
        >>> nn.backpropagation(objective, [0.0, 0.0])
        array([-2. , -1.5])
    """
    return objective.evaluate(Evaluator.total_and_gradient, params)[1]


class Objective(Terms):
    """`(sum_i w_i cost_i + l2 / 2 * sum(params**2)) / sum_i w_i`, as a function of `params`.

    The arrays are checked once and not copied, so leave them unchanged while it is in use. In its
    methods `params` is `(n_params,)`, or `(members, n_params)` for a stack.

    Args:
        net: The network.
        x: The inputs, `(rows, inputs)`, of about unit size. Their device is where the work runs.
        y: The targets: `(rows, outputs)`, or `(rows,)` for one output or for integer labels.
        cost: A name, a `Cost` or a `RowCost`. The default is "cross_entropy" for the output
            "softmax", "binary_cross_entropy" for "sigmoid", "poisson" for "exp", and otherwise
            "squared_error". The other names are "absolute_error", "huber", "quantile", "gamma",
            "tweedie" and "gaussian".
        l2: The strength of the penalty, or a sequence with one for each member of a stack.
        penalize_bias: Whether the penalty covers the biases.
        sample_weight: `(rows,)`, where 2 counts like two copies of the row. Or a weight for each
            target, whose mean along a row is `w_i`, except with "cross_entropy" or your own
            `RowCost`. A target of weight 0 may be NaN.
        gradient: `backpropagation`, `numerical_gradient`, or your own `f(objective, params)`.
        device: A GPU to work on, such as "cuda", while the rows stay on the host.
        dy_dx: Targets for the Jacobian: `(rows, outputs, inputs)`, or `(rows, inputs)` for one
            output. An output's `sample_weight` applies to them too. Not for `dropout` or `hvp`.
        dy_dx_weight: Half of it times their squared misses is added to a row's cost. It is a
            number, or an array that broadcasts to them. Where it is 0, they may be NaN.

    Examples:
        >>> objective = nn.Objective(nn.MLP((1, 1)), [[0.0], [1.0]], [1.0, 3.0])
        >>> objective.value_and_gradient([0.0, 0.0])
        (np.float64(2.5), array([-2. , -1.5]))
    """

    device: Device  # Where the work is done.
    _tracked: Array = None  # One of the arrays that PyTorch's autograd follows.

    def __init__(
        self,
        net: Sequential,
        x: Array,
        y: Array,
        cost: str | AnyCost | None = None,
        l2: float | Sequence[float] = 0.0,
        penalize_bias: bool = True,
        sample_weight: Array = None,
        gradient: GradientFunction = backpropagation,
        device: str | None = None,
        dy_dx: Array = None,
        dy_dx_weight: Array = 1.0,
    ) -> None:
        self._define(net, cost, l2, penalize_bias, gradient)
        data = ArrayData(x, y, sample_weight, net.ends, self.cost, dy_dx, dy_dx_weight)
        self._attach(data, device)
        self._tracked = next(filter(is_tracked, (x, y, sample_weight, dy_dx)), None)
        if data.has_slopes:
            for f, _ in net.activations:
                curvature_of(f, "dy_dx")

    @classmethod
    def from_batches(
        cls,
        net: Sequential,
        batches: Batches,
        cost: str | AnyCost | None = None,
        l2: float | Sequence[float] = 0.0,
        penalize_bias: bool = True,
        gradient: GradientFunction = backpropagation,
        device: str | None = None,
    ) -> Self:
        """The same objective over batches of `(x, y)` or `(x, y, sample_weight)`.

        `batches` is a re-iterable, or a function that returns an iterator. It is read once here,
        to check and count the rows, and once for each epoch or evaluation. The other arguments are
        the constructor's.

        Examples:
            >>> batches = [([[0.0]], [1.0]), ([[1.0]], [3.0])]
            >>> float(nn.Objective.from_batches(nn.MLP((1, 1)), batches).value([0.0, 0.0]))
            2.5
        """
        self = cls.__new__(cls)
        self._define(net, cost, l2, penalize_bias, gradient)
        self._attach(StreamData(batches, net.ends, self.cost), device)
        return self

    @classmethod
    def from_equations(
        cls, net: Sequential, equations: Sequence[Equation], l2: float | Sequence[float] = 0.0
    ) -> Self:
        """The sum over the `equations` of `weight / 2` times the mean squared miss.

        The mean is over an equation's points, and a point's `k` squared misses are summed. The
        rows of the objective are the points of all the equations, in order, so the penalty `l2` is
        divided by their number. `net` needs smooth activations, such as "tanh".

        Examples:
            >>> rising = nn.Equation([[0.0], [1.0]], lambda xp, x, u, du, d2u: du[:, 0], target=3)
            >>> nn.Objective.from_equations(nn.MLP((1, 1)), [rising]).value_and_gradient([0.0, 1.0])
            (np.float64(2.0), array([ 0., -2.]))
        """
        self = cls.__new__(cls)
        self._define(net, None, l2, True, backpropagation)
        self.cost, data = cost_and_data(net, equations)
        self._attach(data, None)
        if self.loss.passes > 1:
            for f, _ in net.activations:
                curvature_of(f, "an equation")
        return self

    def _define(
        self,
        net: Sequential,
        cost: str | AnyCost | None,
        l2: float | Sequence[float],
        penalize_bias: bool,
        gradient: GradientFunction,
    ) -> None:
        if not isinstance(net, Sequential):
            raise unexpected("net", "an MLP or a Sequential", type(net).__name__)
        if not callable(gradient):
            raise unexpected("gradient", "a function such as backpropagation", repr(gradient))
        self.net, self.cost, self.gradient_function = net, cost_for(net.output, cost), gradient
        self.l2, self.penalize_bias = per_member("l2", l2), bool(penalize_bias)

    def _attach(self, data: Data, name: str | None) -> None:
        self.data, self.comm = _with_weight(data), Communicator()
        self.device = data.device if name is None else device_named(name)
        self.net.require_differentiable(self.device)
        probe_cost(self.cost, self.net.n_outputs, data.target_width, self.device)

    def require_own_methods(self) -> None:
        """A run works from the terms, so it would pass over a subclass's own value or gradient."""
        for name in "value", "gradient", "value_and_gradient":
            if getattr(getattr(self, name), "__func__", None) is not vars(Objective)[name]:
                ways = "pass its value_and_gradient to minimize as a function, or use a Stepper"
                found = f"{type(self).__name__}, which overrides it; {ways}"
                raise unexpected("objective", f"one with Objective's own {name}", found)

    def replace(self, **changes: Any) -> Self:
        """A copy with some attributes changed, unchecked."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def subset(self, rows: Array) -> Self:
        """The objective over some rows, given by their numbers. Nothing is copied.

        With `rows` of shape `(members, count)` each member of a stack has its own, which makes
        folds and bootstrap samples.

        Examples:
            >>> objective = nn.Objective(nn.MLP((1, 1)), [[0.0], [1.0]], [1.0, 3.0])
            >>> objective.subset([[0], [1]]).value(np.zeros((2, 2)))
            array([0.5, 4.5])
        """
        return self.over(self.data.subset(rows))

    def over(self, data: Data) -> Self:
        """The same objective over other data. With MPI, each process gives its own part."""
        if self.comm.size > 1:
            shards = self.comm.gather((data.count, data.weight, data.precision, data.members))
            counts, weights, precisions, members = zip(*shards, strict=True)
            if any(members):
                raise unexpected("objective", "the same rows for every member", "rows for each")
            whole = Totals.of(sum(counts), math.fsum(weights))
            data = data.within(whole, max(filter(None, precisions), default=None))
        return self.replace(data=_with_weight(data))

    def member(self, index: int) -> Self:
        """The objective that one member of a stack has."""
        l2 = self.l2[index] if isinstance(self.l2, tuple) else self.l2
        return self.replace(data=self.data.member(index), l2=l2)

    def checked(self, params: Array, name: str = "params") -> tuple[Device, Array]:
        """The device for work with these parameters, and the parameters in its float type."""
        device, data = self.device, self.data
        is_usual = type(params) is np.ndarray and params.shape == (self.net.n_params,)
        if is_usual and type(device) is type(HOST) and not data.members:  # This is kept quick.
            device = device.at(data.precision or "float64")
            if (
                params.dtype == device.dtype
                and type(self.l2) is float
                and device.all_finite(params)
            ):
                return device, params
        # A DataLoader's tensors are only the wrapping of host rows.
        streamed = isinstance(self.data, StreamData) and device.on_host
        if streamed and is_array(params) and device_of(params) is HOST:
            device = HOST
        flat = as_array(name, params, device)
        require_params(flat, self.net.n_params, name)
        require_place(name, flat, device, "the objective")
        require_finite(name, flat)
        if isinstance(self.l2, tuple):
            require_members("l2", len(self.l2), tuple(flat.shape[:-1]))
        members = self.data.members
        if members and tuple(flat.shape[:-1]) != (members,):
            expected = f"a stack of {members}, one for each set of rows"
            raise unexpected(name, expected, f"shape {tuple(flat.shape)}")
        device = common_precision(device, self.data.precision, stated_precision(params, flat))
        return device, device.floats(flat)

    def evaluate(self, method: Callable[[Evaluator, Array], T], params: Array) -> T:
        """Check the parameters, and call one of `Evaluator`'s methods."""
        with self.comm.guarded(params):
            device, params = self.checked(params)
            with device.active():
                return method(Evaluator(self, device, tuple(params.shape[:-1])), params)

    def value(self, params: Array) -> Array:
        """The objective at `params`: a scalar, or `(members,)` for a stack."""
        self._require_untracked(params)
        return self.evaluate(Evaluator.value, params)

    def gradient(self, params: Array) -> Array:
        """The gradient, in the shape of `params`."""
        if self.gradient_function is backpropagation:
            return backpropagation(self, params)
        with self.comm.guarded():
            device, params = self.checked(params)
            return checked_copy("gradient", self.gradient_function(self, params), device, params)

    def value_and_gradient(self, params: Array) -> tuple[Array, Array]:
        """Both, as `scipy.optimize.minimize(..., jac=True)` takes them."""
        self._require_untracked(params)
        if self.gradient_function is not backpropagation:
            return self.value(params), self.gradient(params)
        return self.evaluate(Evaluator.value_and_gradient, params)

    def _require_untracked(self, params: Array) -> None:
        require_untracked("params", params)
        if self._tracked is not None:
            require_untracked("the objective's arrays", self._tracked)

    def hvp(self, params: Array, v: Array) -> Array:
        """The exact Hessian at `params` times `v`, of their shape. SciPy's `hessp=` takes it.

        Examples:
            >>> objective = nn.Objective(nn.MLP((1, 1)), [[0.0], [1.0]], [1.0, 3.0])
            >>> objective.hvp([0.0, 0.0], [1.0, 0.0])
            array([1. , 0.5])
        """
        require_concrete("v", v)
        if name := self.reads_derivatives:
            raise unexpected("hvp", "an objective of the outputs alone", f"one with {name}")

        def product(evaluator: Evaluator, params: Array) -> Array:
            along = evaluator.device.floats(self.checked(v, "v")[1])
            if along.shape != params.shape:
                raise unexpected("v", f"shape {tuple(params.shape)}", f"shape {tuple(along.shape)}")
            return evaluator.hvp(params, along)

        return self.evaluate(product, params)


def _with_weight(data: Data) -> Data:
    if np.count_nonzero(data.whole.weight <= 0):
        raise unexpected("sample_weight", "at least one weight above zero", "only zeros")
    return data
