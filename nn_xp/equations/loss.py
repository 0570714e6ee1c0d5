"""The equations' misses as a layer after the outputs' jet. The cost is their squared error."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..activations import IDENTITY
from ..backend import Array, Namespace, Workspace
from ..backprop import Jet, LayerCache, Outer, Tape, from_first_parameters
from ..costs import Cost, cost_for
from ..derivatives import Derivatives, to_outputs
from ..duals import Dual, Duals
from ..losses import Loss
from ..network import Sequential
from .formulas import Formula, Step, Unknown

_SQUARED = cost_for(IDENTITY, "squared_error")


@dataclass(frozen=True, init=False, repr=False)
class EquationCost(Cost):
    """Squared error, of the misses that each row's own formula gives."""

    formulas: tuple[Formula, ...] = ()
    is_built_in = True

    def __init__(self, formulas: tuple[Formula, ...]) -> None:
        vars(self).update(vars(_SQUARED), name="equations", formulas=formulas)

    __hash__ = Cost.__hash__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return EquationCost, (self.formulas,)

    @cached_property
    def digest(self) -> str:
        """What tells it from other equations, in a checkpoint or in another process."""
        steps = [[*map(tuple, each.steps), each.results] for each in self.formulas]
        return hashlib.sha256(repr(steps).encode()).hexdigest()[:16]

    @cached_property
    def derivatives(self) -> Derivatives:
        """Only those that the formulas read are computed."""
        return Derivatives.including(u.derivative for each in self.formulas for u in each.unknowns)

    @cached_property
    def width(self) -> int:
        """The most misses of a row. The other equations' are filled up with zeros."""
        return max(len(each.results) for each in self.formulas)

    def misses(self, xp: Duals, y: Array, jet: Jet, has_slopes: bool) -> list[Dual]:
        """As columns. `y` has each row's equation, and then that one's columns."""

        def read(step: Step) -> Dual:
            if step.kind == "column":
                return xp.dual(y[..., 1 + step.setting : 2 + step.setting])
            output, name = step.setting
            value = jet[self.derivatives.names.index(name)][..., output : output + 1]
            return Dual(xp, value, {step.setting: 1.0} if has_slopes else {})

        misses = [xp.dual(0.0)] * self.width
        for number, formula in enumerate(self.formulas):
            for k, miss in enumerate(formula(xp, read)):
                misses[k] = xp.where(y[..., :1] == float(number), miss, misses[k])
        return misses


def _joined(xp: Namespace, columns: list[Array], like: Array) -> Array:
    """Some may be constants, or lack the axis of members."""
    zeros = xp.zeros_like(like[..., :1])
    return xp.concat([zeros + each for each in columns], axis=-1)


def _misses(xp: Namespace, cost: EquationCost, out: Array, y: Array, *jet: Array) -> tuple[Array]:
    misses = cost.misses(Duals(xp, y.dtype), y, list(jet), has_slopes=False)
    return (_joined(xp, [each.value for each in misses], jet[0]),)


def _grad_jet(xp: Namespace, cost: EquationCost, *arrays: Array) -> tuple[Array, ...]:
    names = cost.derivatives.names
    grad_misses, y, *jet = arrays[len(names) :]
    grads: dict[Any, Array] = {}
    for k, miss in enumerate(cost.misses(Duals(xp, y.dtype), y, jet, has_slopes=True)):
        for unknown, slope in miss.slopes.items():
            grads[unknown] = grads.get(unknown, 0.0) + slope * grad_misses[..., k : k + 1]
    outputs = range(jet[0].shape[-1])
    columns = ([grads.get(Unknown(k, name), 0.0) for k in outputs] for name in names)
    return tuple(_joined(xp, each, grad_misses) for each in columns)


@dataclass(frozen=True)
class EquationLoss(Loss):
    """It is also the layer of the misses, with the rules that `vjp` asks for."""

    cost: EquationCost
    net: Sequential

    @property
    def passes(self) -> int:
        return len(self.cost.derivatives.names)

    def terms(self, outputs: int) -> int:
        return self.cost.width

    channels = terms

    def extended(self, work: Workspace, tape: Tape, y: Array) -> tuple[Tape, Array]:
        tape = from_first_parameters(
            self.cost.derivatives.carried(work, to_outputs(self.net, work, tape))
        )
        jet = tape[-1].a if self.passes > 1 else [tape[-1].a]
        (misses,) = work.call(_misses, self.cost)(work.buffer("misses", self.cost.width), y, *jet)
        return [*tape, LayerCache(self, None, None, misses, None, (y, *jet))], 0.0

    def delta(self, work: Workspace, cache: LayerCache, grad_a: Array) -> Array:
        return grad_a

    def grad_x(self, work: Workspace, cache: LayerCache, delta: Array) -> Any:
        outs = (work.buffer(("grad_jet", c), self.net.n_outputs) for c in range(self.passes))
        grads = work.call(_grad_jet, self.cost)(*outs, delta, *cache.saved)
        return list(grads) if self.passes > 1 else grads[0]

    def outers(self, *arguments: Any) -> Iterator[Outer]:
        """It has no parameters."""
        return iter(())

    grad_params = outers
