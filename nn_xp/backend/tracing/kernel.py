"""A traced function as a kernel, once trials have shown that its graph stands for it.

A graph freezes all that the function reads besides its arguments. A function can also draw random
numbers, keep a state, or tell that it is being traced, with no other sign.
"""

import copy
from collections.abc import Hashable

import numpy as np

from ..device import Array, Device, Shape
from ..engine import Engine, Kernel, Unrecordable, are_built_in
from ..engines import eager_engine
from ..trials import agree, is_random, snapshot, trial_numbers
from .graph import Graph, Signature, trace
from .lowering import Lowering

_SAMPLES = 1021  # A prime, so that the rows that repeat them differ.


class _Untraceable(Unrecordable):
    """A function does what a graph cannot hold, though it does the same in each call."""


class TracedKernel:
    """For one run on an engine that records. `eager` is the same kernel with no graph."""

    def __init__(
        self, engine: Engine, stack: Shape, eager: Kernel, function: Kernel, *constants: Hashable
    ) -> None:
        self._engine, self._stack, self._eager = engine, stack, eager
        self._function, self._constants = function, constants
        self._graphs: dict[Signature, Graph] = {}
        self._memory: dict[Hashable, Array] = {}
        self._deferred: dict[Signature, tuple[str, int]] = {}  # Why, and how many results.

    def __call__(self, *arguments: Array) -> tuple[Array, ...]:
        matrices = [a if a is None else self._as_matrix(a) for a in arguments]
        signature = tuple(a if a is None else (a.shape[-2:], a.dtype.name) for a in matrices)
        if signature in self._deferred:
            reason, results = self._deferred[signature]
            self._engine.defer(self._eager, matrices, reason)
            return arguments[:results]
        try:
            if signature not in self._graphs:
                is_trusted = self._graphs or are_built_in(self._constants)
                self._graphs[signature] = (self._trace if is_trusted else self._tried)(signature)
            graph = self._graphs[signature]
            Lowering(self._engine, self._stack, self._memory, graph).run(matrices)
        except Unrecordable as error:
            owners = [each for each in self._constants if not are_built_in([each])]
            owners = owners or list(self._constants[:1])
            names = " or ".join(repr(getattr(each, "name", type(each).__name__)) for each in owners)
            reason = f"a function of {names} cannot be recorded ({error})"
            if not (isinstance(error, _Untraceable) and self._engine.defers_calls):
                raise Unrecordable(reason) from error
            device, constants = self._engine.device, copy.deepcopy(self._constants)
            inputs = _trial_inputs(device, signature, is_positive=True)
            self._deferred[signature] = reason, len(self._function(device.xp, *constants, *inputs))
            return self(*arguments)
        return arguments[: len(graph.outputs)]

    def is_stale(self) -> bool:
        """Whether the function has changed since it was recorded."""
        if are_built_in(self._constants):
            return False
        # Signatures that differ only in their rows run the same code.
        distinct = {tuple(a and a[0][1] for a in each): each for each in self._graphs}
        try:
            return any(self._trace(each) != self._graphs[each] for each in distinct.values())
        except Unrecordable:
            return True

    def _as_matrix(self, argument: Array) -> Array:
        if type(argument) is float:
            if argument not in self._memory:
                self._memory[argument] = self._engine.constant(np.full((1, 1), argument))
            return self._memory[argument]
        return argument if argument.ndim > 1 else argument.reshape(1, -1)

    def _trace(self, signature: Signature) -> Graph:
        try:
            constants = copy.deepcopy(self._constants)  # The function may change them.
            return trace(self._function, constants, signature, self._engine.device.precision)
        except Exception as error:  # A user's function can do anything.
            raise _Untraceable(str(error)) from error

    def _tried(self, signature: Signature) -> Graph:
        device = self._engine.device
        trials = [_trial_inputs(device, signature, is_positive) for is_positive in (False, True)]
        expected, states = [], set()
        try:
            constants = copy.deepcopy(self._constants)
            for inputs in trials:
                copies = [a if a is None else a.copy() for a in inputs]
                expected.append(self._function(device.xp, *constants, *copies))
                states.add(snapshot(constants))
        except Exception as error:
            raise Unrecordable(f"it fails in a trial: {error}") from error
        if len(states) > 1:
            raise Unrecordable("it changes its object's attributes")
        graph = self._trace(signature)
        if is_random(lambda: self._trace(signature)):
            raise Unrecordable("it reads other numbers on each call, such as random ones")
        for inputs, results in zip(trials, expected, strict=True):
            try:
                Lowering(eager_engine(device), (), {}, graph).run(inputs)
            except Exception as error:
                raise _Untraceable(str(error)) from error
            if not all(
                agree(*pair, device.eps**0.5) for pair in zip(inputs, results, strict=False)
            ):
                raise Unrecordable("it gives other values when it is traced")
        return graph


def _trial_inputs(device: Device, signature: Signature, is_positive: bool) -> list[Array]:
    """Probabilities, which suit roots and logarithms; or any numbers, with labels among them."""
    inputs = list[Array]()
    for seed, argument in enumerate(signature):
        if argument is None:
            inputs.append(None)
            continue
        (shape, dtype), values = argument, trial_numbers(_SAMPLES, seed=seed)
        mixed = np.where(np.abs(values) < 0.4, values > 0, 6 * np.roll(values, 1) ** 3)
        values = 0.5 + 0.45 * values if is_positive else mixed
        values = values * (1 if dtype.startswith("float") else 1e8)
        inputs.append(device.move(np.resize(values.astype(dtype), shape)))
    return inputs
