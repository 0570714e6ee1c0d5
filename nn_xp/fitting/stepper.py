"""An optimizer's steps, for a training loop of the user's own."""

import math
from collections.abc import Callable
from typing import Any

from ..backend import Array, Workspace, eager_engine, fastest_engine
from ..checks import (
    checked_copy,
    checked_like,
    checked_params,
    number,
    require_finite,
    require_params,
    unexpected,
    whole_number,
)
from ..network import Sequential
from .optimizers import Optimizer
from .schedules import rates_at
from .states import Tree
from .trainable import Trainable, checked_mask
from .updater import Updater

# A user's optimizer, or one that replaces another, is recorded once it has lasted this many steps.
# Settings may change in every step, and compiling takes far longer than one.
_TRIAL_STEPS = 100
# A user's step is traced again each time, to see that it has not changed. That pays from this many
# parameters on, for each call of it.
_LEAST_TRACED = 2**17


class Stepper:
    """An optimizer for a loop of your own. It holds the parameters and the optimizer's state.

    Args:
        optimizer: `Adam(...)`, `SGD(...)` or your own `Optimizer`.
        params: The start, `(n_params,)` or `(members, n_params)`. It is copied.
        steps_per_epoch: A schedule is called with the steps so far over this.
        trainable: Booleans, `(n_params,)`. Where they are false, parameters keep their bits.
        clip_norm: The most that a gradient may measure, for each member.
        net: The network, which an optimizer that is `per_layer` needs.

    Examples:
        >>> stepper = nn.Stepper(nn.SGD(0.25), [4.0])
        >>> for _ in range(2):
        ...     params = stepper.step(2 * stepper.params)
        >>> params
        array([1.])
    """

    def __init__(
        self,
        optimizer: Optimizer,
        params: Array,
        *,
        steps_per_epoch: int = 1,
        trainable: Array = None,
        clip_norm: float | None = None,
        net: Sequential | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise unexpected("optimizer", "SGD(...), Adam(...) or an Optimizer", repr(optimizer))
        self.optimizer, self.steps = optimizer, 0
        self._steps_per_epoch = whole_number("steps_per_epoch", steps_per_epoch)
        self._device, params = checked_params(params)
        device, size = self._device, params.shape[-1]
        self._trainable = Trainable(device, checked_mask(trainable, size), size)
        if clip_norm is not None:
            clip_norm = number("clip_norm", clip_norm, positive=True)
        if net is not None:
            if not isinstance(net, Sequential):
                raise unexpected("net", "a network", type(net).__name__)
            require_params(params, net.n_params)
        self._clip_norm, self._net = clip_norm, net
        self._record_at = 0 if optimizer._elementwise() else _TRIAL_STEPS
        self._begin(params, {})

    def _begin(self, params: Array, saved: Tree) -> None:
        device, stack = self._device, tuple(params.shape[:-1])
        # On a GPU an update is a kernel or two, so a graph would save nothing.
        engine = fastest_engine(device) if device.on_host else None
        work = Workspace(device, stack, params.shape[-1], engine)
        with device.active():
            settings = self._net, self._clip_norm, self._trainable, self.optimizer
            self._update = _Update(work, Updater(work, *settings, params, saved), params)

    def __getstate__(self) -> dict[str, Any]:
        with self._device.active():  # Kernels do not pickle.
            arrays = {"_params": self.params, "_moments": self._update.updater.saved()}
        return vars(self) | arrays | {"_update": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arrays = state.pop("_params"), state.pop("_moments")
        vars(self).update(state)
        self._begin(*arrays)

    @property
    def params(self) -> Array:
        """A copy of the current parameters. Assign to it to change them and keep the state."""
        return self._device.floats(self._update.params, copy=True)

    @params.setter
    def params(self, given: Array) -> None:
        device, update, updater = self._device, self._update, self._update.updater
        with device.active():
            params = checked_copy("params", given, device, update.params)
            require_finite("params", params)
            if updater.start is not None:
                updater.start = device.assign(updater.start, device.floats(params, copy=True))
            update.params = device.assign(update.params, params)

    def step(self, gradient: Array) -> Array:
        """The parameters after a step by `gradient`, of their shape. A refusal changes nothing."""
        device, update, updater = self._device, self._update, self._update.updater
        with device.active():
            gradient = checked_like("gradient", gradient, device, update.params)
            gradient = device.floats(gradient, copy=not device.in_place)
            if not device.all_finite(gradient):
                require_finite("gradient", self._trainable.with_frozen(gradient, 0.0))
            if self.optimizer is not updater.optimizer and not updater.adopts(self.optimizer):
                self._begin(update.params, updater.saved())
                update, self._record_at = self._update, self.steps + _TRIAL_STEPS
            (rate,) = rates_at(update.updater.rate, [self.steps / self._steps_per_epoch])
            update(gradient, rate, self.steps + 1, may_record=self.steps >= self._record_at)
            self.steps += 1
            return device.floats(update.params, copy=True)


class _Update:
    """An update's buffers. They suit both the engine of `work` and the eager one."""

    def __init__(self, work: Workspace, updater: Updater, params: Array) -> None:
        engine, self._work, self.updater = work.engine, work, updater
        self.params, self._gradient = engine.copy(params), engine.buffer(params.shape)
        self._row = engine.buffer((*updater.members, updater.width))
        self._is_built_in = updater.optimizer._elementwise() is not None
        pays = self._is_built_in or math.prod(params.shape) >= _LEAST_TRACED * len(updater.blocks)
        self._recorder = engine if engine.records and pays else None  # Until it has had its turn.
        self._replay: Callable[..., None] | None = None
        work.engine = eager_engine(work.device)

    def __call__(self, gradient: Array, rate: Array, count: int, may_record: bool) -> None:
        work, device = self._work, self._work.device
        self._row = self.updater.write_scalars(self._row, rate, count)
        self._gradient = device.assign(self._gradient, gradient)
        if may_record and self._recorder:
            work.engine, self._recorder = self._recorder, None
            replay = work.record(self._run, work.rows)
            self._replay = replay if work.engine.records else None
        elif self._replay and not self._is_built_in and work.is_stale():
            work.engine, self._replay = eager_engine(device), None  # It may change in every step.
        if self._replay:  # With `arrays`, it obeys the limit on threads of this moment.
            return self._replay(0, 1, arrays=[self.params])
        before = self.params if self._is_built_in else device.floats(self.params, copy=True)
        try:
            self._run()
        except BaseException:  # A user's step may fail in any layer.
            self.params = device.assign(self.params, before)
            raise

    def _run(self, *_: object) -> None:
        self.params = self.updater(self.params, self._gradient, self._row)
