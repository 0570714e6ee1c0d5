"""The objective: a network, its data, a cost and the L2 penalty."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeAlias

import numpy as np

from .backend import HOST, Array, Backend, backend_named, backend_of, is_array
from .checks import (
    as_array,
    common_precision,
    number,
    require_finite,
    require_params,
    require_place,
    stated_precision,
    unexpected,
)
from .costs import Cost, cost_for
from .data import ArrayData, Data, StreamData, Totals
from .data.streams import Batches
from .evaluation import Evaluator, Terms
from .network import MLP
from .team import Team

GradientFunction: TypeAlias = Callable[["Objective", Array], Array]


def backpropagation(objective: "Objective", params: Array) -> Array:
    """The flat gradient of the objective, by the backward pass."""
    with objective.evaluating(params) as (evaluator, params):
        return evaluator.value_and_gradient(params)[1]


class Objective(Terms):
    """`(sum_i w_i cost_i + l2 / 2 * sum(params**2)) / sum_i w_i`, as a function of `params`.

    `y` is a matrix of targets, a vector for one output, or integer labels. The default `cost`
    suits the network's output. `gradient` is `backpropagation`, `numerical_gradient` or a function
    like them. With a `device`, the work is done there, and the rows are sent in batches.

    The arrays are checked once and not copied, so leave them unchanged while it is in use.
    """

    backend: Backend  # Where the work is done.

    def __init__(
        self,
        net: MLP,
        x: Array,
        y: Array,
        cost: str | Cost | None = None,
        l2: float = 0.0,
        penalize_bias: bool = True,
        sample_weight: Array = None,
        gradient: GradientFunction = backpropagation,
        device: str | None = None,
    ) -> None:
        self._define(net, cost, l2, penalize_bias, gradient)
        self._attach(ArrayData(x, y, sample_weight, net.sizes, self.cost), device)

    @classmethod
    def from_batches(
        cls,
        net: MLP,
        batches: Batches,
        cost: str | Cost | None = None,
        l2: float = 0.0,
        penalize_bias: bool = True,
        gradient: GradientFunction = backpropagation,
        device: str | None = None,
    ) -> Self:
        """The same objective over batches of `(x, y)` or `(x, y, sample_weight)`.

        `batches` is a re-iterable, or a function that returns an iterator. It is read once here,
        to check and count the rows, and once for each epoch or evaluation.
        """
        self = cls.__new__(cls)
        self._define(net, cost, l2, penalize_bias, gradient)
        self._attach(StreamData(batches, net.sizes, self.cost), device)
        return self

    def _define(
        self,
        net: MLP,
        cost: str | Cost | None,
        l2: float,
        penalize_bias: bool,
        gradient: GradientFunction,
    ) -> None:
        if not isinstance(net, MLP):
            raise unexpected("net", "an MLP", type(net).__name__)
        if not callable(gradient):
            raise unexpected("gradient", "a function such as backpropagation", repr(gradient))
        self.net, self.cost, self.gradient_function = net, cost_for(net.output, cost), gradient
        self.l2, self.penalize_bias = number("l2", l2), bool(penalize_bias)

    def _attach(self, data: Data, device: str | None) -> None:
        self.data, self.team = _with_weight(data), Team()
        self.backend = data.home if device is None else backend_named(device)

    def replace(self, **changes: Any) -> Self:
        """A copy with some attributes changed, unchecked."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def subset(self, rows: Array) -> Self:
        """The objective over some rows, given by their numbers. Nothing is copied.

        With `rows` of shape `(members, count)` each member of a stack has its own, which makes
        folds and bootstrap samples.
        """
        return self.over(self.data.subset(rows))

    def over(self, data: Data) -> Self:
        """The same objective over other data. In a team, each process gives its own part."""
        if self.team.size > 1:
            shards = self.team.gather((data.count, data.weight, data.precision, data.members))
            counts, weights, precisions, members = zip(*shards, strict=True)
            if any(members):
                raise unexpected("objective", "the same rows for every member", "rows for each")
            whole = Totals.of(sum(counts), math.fsum(weights))
            data = data.within(whole, max(filter(None, precisions), default=None))
        return self.replace(data=_with_weight(data))

    def member(self, index: int) -> Self:
        """The objective that one member of a stack has."""
        return self.replace(data=self.data.member(index))

    def checked(self, params: Array, name: str = "params") -> tuple[Backend, Array]:
        """The back end for work with these parameters, and the parameters in its float type."""
        backend = self.backend
        # A DataLoader's tensors are only the wrapping of host rows.
        streamed = isinstance(self.data, StreamData) and backend.on_host
        if streamed and is_array(params) and backend_of(params) is HOST:
            backend = HOST
        flat = as_array(name, params, backend)
        require_params(flat, self.net.n_params, name)
        require_place(name, flat, backend, "the objective")
        require_finite(name, flat)
        members = self.data.members
        if members and tuple(flat.shape[:-1]) != (members,):
            expected = f"a stack of {members}, one for each set of rows"
            raise unexpected(name, expected, f"shape {tuple(flat.shape)}")
        backend = common_precision(backend, self.data.precision, stated_precision(params, flat))
        return backend, backend.floats(flat)

    @contextmanager
    def evaluating(self, params: Array) -> Iterator[tuple[Evaluator, Array]]:
        """Check the parameters, and enter the context for work with them."""
        with self.team.guarded(params):
            backend, params = self.checked(params)
            with backend.active():
                yield Evaluator(self, backend, tuple(params.shape[:-1])), params

    def value(self, params: Array) -> Array:
        """The objective: a scalar, or one for each member of a stack."""
        with self.evaluating(params) as (evaluator, params):
            return evaluator.value(params)

    def gradient(self, params: Array) -> Array:
        """The gradient, in the shape of `params`."""
        with self.team.guarded():
            backend, params = self.checked(params)
            gradient = as_array("gradient", self.gradient_function(self, params), backend)
            if gradient.shape != params.shape:
                expected = f"a result of shape {tuple(params.shape)}"
                raise unexpected("gradient", expected, f"shape {tuple(gradient.shape)}")
            return backend.floats(gradient)

    def value_and_gradient(self, params: Array) -> tuple[Array, Array]:
        """Both, as `scipy.optimize.minimize(..., jac=True)` takes them."""
        if self.gradient_function is not backpropagation:
            return self.value(params), self.gradient(params)
        with self.evaluating(params) as (evaluator, params):
            return evaluator.value_and_gradient(params)

    def hvp(self, params: Array, v: Array) -> Array:
        """The exact Hessian times `v`, as `scipy.optimize.minimize(..., hessp=)` takes it."""
        with self.evaluating(params) as (evaluator, params):
            v = evaluator.backend.floats(self.checked(v, "v")[1])
            if v.shape != params.shape:
                raise unexpected("v", f"shape {tuple(params.shape)}", f"shape {tuple(v.shape)}")
            return evaluator.hvp(params, v)


def _with_weight(data: Data) -> Data:
    if not np.all(data.whole.weight > 0):
        raise unexpected("sample_weight", "at least one weight above zero", "only zeros")
    return data
