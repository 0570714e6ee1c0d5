"""From a gradient to new parameters: what `train` and `Stepper` share."""

import inspect
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from ..backend import Array, Namespace, Shape, Workspace, precision_of, snapshot
from ..checks import as_array, require_members, unexpected
from ..communicator import described
from ..network import Sequential
from .optimizers import Optimizer
from .schedules import checked_rate, members_of
from .states import Tree, checked_array
from .trainable import Trainable


def _zero_frozen(xp: Namespace, gradient: Array, mask: Array) -> tuple[Array]:
    return (xp.where(mask > 0.0, gradient, 0.0),)


def _restore_frozen(xp: Namespace, params: Array, mask: Array, start: Array) -> tuple[Array]:
    return (xp.where(mask > 0.0, params, start),)


def _shorten(xp: Namespace, gradient: Array, square: Array, limit: float) -> tuple[Array]:
    gradient *= xp.minimum(limit / (xp.sqrt(square) + 1e-6), 1.0)
    return (gradient,)


def _fused_step(
    xp: Namespace, optimizer: Optimizer, kind: Any, count: int, params: Array, *arrays: Array
) -> tuple[Array, ...]:
    """`arrays` are the state's `count` fields, the gradient, the scalars and the operands."""
    state = kind(*arrays[:count]) if count else None
    params = optimizer.step(xp, params, arrays[count], state, *arrays[count + 1 :])
    return (params, *vars(state).values()) if count else (params,)


@dataclass(eq=False)
class _Block:
    """A user's optimizer on the whole vector, or on one layer. `work.call` deals in matrices."""

    optimizer: Optimizer
    shape: Shape
    kind: Any  # Of its state.
    shapes: dict[str, Shape]  # Of the state's fields.
    prefix: str  # Of their keys in a `Result`.
    is_built_in = False

    @property
    def name(self) -> str:
        return type(self.optimizer).__name__

    def as_matrix(self, xp: Namespace, name: str, array: Array, shape: Shape) -> Array:
        if (found := getattr(array, "shape", None)) is None and isinstance(array, int | float):
            array, found = xp.asarray(float(array)), ()
        if found is None or tuple(found) != shape:
            found = repr(array) if found is None else f"shape {tuple(found)}"
            raise unexpected(f"{self.name}.step", f"{name} of shape {shape}", found)
        return xp.reshape(array, _matrix(shape))


def _matrix(shape: Shape) -> Shape:
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def _users_step(xp: Namespace, block: _Block, params: Array, *matrices: Array) -> tuple[Array, ...]:
    """`matrices` are the state's fields, the gradient, the operands and a row of scalars."""
    state, own = object.__new__(block.kind) if block.kind else None, block.shapes.items()
    for (name, shape), matrix in zip(own, matrices, strict=False):
        object.__setattr__(state, name, xp.reshape(matrix, shape))
    *others, row = params, *matrices[len(own) :]
    params, gradient, *operands = (xp.reshape(each, block.shape) for each in others)
    scalars = (row[0, i, ...] for i in range(row.shape[1]))
    params = block.optimizer.step(xp, params, gradient, state, *scalars, *operands)
    for name in getattr(state, "__dict__", {}).keys() - block.shapes.keys():
        raise unexpected(f"{block.name}.step", "only the state's fields to be set", f"state.{name}")
    return (
        block.as_matrix(xp, "it to return the parameters, an array", params, block.shape),
        *(block.as_matrix(xp, f"state.{name}", getattr(state, name), each) for name, each in own),
    )


class Updater:
    """An optimizer's state in the buffers of `work`. `saved` is its tree, or empty at first."""

    def __init__(
        self,
        work: Workspace,
        net: Sequential | None,
        clip_norm: float | None,
        trainable: Trainable,
        optimizer: Optimizer,
        params: Array,
        saved: Tree,
    ) -> None:
        self.optimizer, self._clip_norm, self._work = optimizer, clip_norm, work
        self._kernel, self._name = optimizer._elementwise(), type(optimizer).__name__
        self._split: Callable[[Array], Sequence[Array]] = lambda flat: [flat]
        if optimizer.per_layer:
            if net is None:
                raise unexpected("net", f"the network, as {self._name} is per_layer", None)
            self._split = net.layers
        self._must_compare, self.changes_itself = not self._kernel, False
        self._mask = self.start = None  # Frozen parameters keep their values in `start`.
        if trainable.count < params.shape[-1]:
            self._mask = work.engine.constant(trainable.mask.astype(float))
            self.start = work.engine.copy(params)

        self.members = members_of(self.rate)
        if self.members:
            require_members("rate", self.members[0], work.stack)
        operands = [self._operand(*each, params.shape) for each in optimizer._operands().items()]
        self.is_search = bool(self.members) or any(each.ndim == 2 for each in operands)
        self._operands = [work.engine.constant(each) for each in operands]
        self.width = self.scalars(np.ones((0, *self.members)), np.ones(0)).shape[-1]
        count = self.width + len(operands)
        try:
            if not self._kernel:
                inspect.signature(optimizer.step).bind(*range(4 + count))
        except TypeError:
            expected = f"(self, xp, params, gradient, state, {'*scalars' if count > 1 else 'rate'})"
            raise unexpected(f"{self._name}.step", expected, "other arguments") from None

        self.blocks: list[_Block] = []
        self.moments: dict[str, Array] = {}  # A user's are kept as matrices.
        self._shapes: dict[str, Shape] = {}
        for index, block in enumerate(self._split(params)):
            self._init(block, f"{index}." if optimizer.per_layer else "", saved)

    @property
    def rate(self) -> Any:
        """A user may assign to the rate of their own optimizer."""
        if (rate := getattr(self.optimizer, "rate", None)) is None:
            raise unexpected(self._name, "an attribute `rate`, which its __init__ sets", "none")
        return rate if self._kernel else checked_rate(rate)

    @property
    def attributes(self) -> int:
        """A checksum of what the optimizer keeps outside its state."""
        own = {name: value for name, value in vars(self.optimizer).items() if name != "rate"}
        return zlib.crc32(described(own).encode())

    def adopts(self, optimizer: Optimizer) -> bool:
        """Go on with a built-in optimizer that differs only in its scalars, such as its rate."""
        is_same_kernel = self._kernel and self._kernel == optimizer._elementwise()
        if not is_same_kernel or self._operands or optimizer._operands():
            return False
        row = members_of(optimizer.rate), len(optimizer.scalars(1.0, 1.0))
        if is_alike := row == (self.members, self.width):
            self.optimizer = optimizer
        return is_alike

    def _operand(self, name: str, values: Array, shape: Shape) -> Array:
        if values.ndim == 1 and self._work.stack != values.shape == shape[-1:]:
            raise unexpected(name, f"shape {(1, shape[-1])} for each parameter's own", values.shape)
        if values.ndim == 1:
            require_members(name, len(values), self._work.stack)
            values = values[:, None]
        rows, columns = whole = (1, *shape)[-2:]
        if len(values) not in (1, rows) or values.shape[1] not in (1, columns):
            raise unexpected(name, f"a shape that broadcasts to {whole}", values.shape)
        if not self._kernel:  # It may be cut into layers.
            values = np.broadcast_to(values, (len(values), columns)).copy()
        return values[0] if len(values) == 1 else values

    def _init(self, params: Array, prefix: str, saved: Tree) -> None:
        """Make the state of one block."""
        device, where = self._work.device, f"{self._name}.init"
        stack = () if self._kernel else self._work.stack  # A built-in one takes a whole stack.
        copies = (device.floats(params[*i, ...], copy=True) for i in np.ndindex(stack))
        states = [self.optimizer.init(device.xp, each) for each in copies]
        kind = None if states[0] is None else type(states[0])
        if kind and not is_dataclass(kind):
            raise unexpected(where, "it to return a dataclass of arrays, or None", kind.__name__)
        shapes = {}
        for name in [each.name for each in fields(kind)] if kind else []:
            key = prefix + name
            own = [as_array(f"{where}: {name}", getattr(each, name)) for each in states]
            if own[0].ndim and precision_of(own[0]) is None:
                raise unexpected(f"{where}: {name}", "an array of floats", own[0].dtype)
            own = list(map(device.floats, own))
            array = device.xp.stack(own) if stack else own[0]
            shapes[name], self._shapes[key] = tuple(own[0].shape), tuple(array.shape)
            if key in saved:
                array = self._checked(saved, key)
            if not self._kernel:
                array = device.xp.reshape(array, (*stack, *_matrix(shapes[name])))
            self.moments[key] = self._work.engine.copy(array)
        shape = tuple(params.shape[len(stack) :])
        self.blocks.append(_Block(self.optimizer, shape, kind, shapes, prefix))

    def saved(self) -> Tree:
        """A copy of the state."""
        device = self._work.device
        copies = {key: device.floats(array, copy=True) for key, array in self.moments.items()}
        if self._kernel:
            return copies
        return {key: device.xp.reshape(array, self._shapes[key]) for key, array in copies.items()}

    def load(self, saved: Tree) -> None:
        """What `saved` lacks starts from 0, as a built-in optimizer's state does."""
        device = self._work.device
        for key, buffer in self.moments.items():
            values = self._checked(saved, key) if key in saved else device.zeros(self._shapes[key])
            values = device.floats(
                device.xp.reshape(values, buffer.shape), copy=not device.in_place
            )
            self.moments[key] = device.assign(buffer, values)

    def _checked(self, saved: Tree, key: str) -> Array:
        return checked_array(f"state['moments'][{key!r}]", saved[key], self._shapes[key])

    def scalars(self, rates: Array, counts: Array, *extra: Array) -> Array:
        """A row for each step, and for each member if they have their own rates."""
        if self.members:
            counts, extra = counts[:, None], tuple(each[:, None] for each in extra)
        columns = *self.optimizer.scalars(rates, counts), *extra
        table = np.empty((*rates.shape, len(columns)))
        for index, values in enumerate(columns):
            table[..., index] = values
        return table

    def write_scalars(self, row: Array, rate: Array, count: int) -> Array:
        """One step's scalars, in the buffer `row` if it is NumPy's. Otherwise they are new."""
        device = self._work.device
        if self._kernel and not self.members:  # Numbers are faster than arrays.
            scalars = self.optimizer.scalars(rate, float(count))
            if type(row) is not np.ndarray:  # They become the kernel's arguments.
                return tuple(map(float, scalars))
            row[:] = scalars
            return row
        sent = device.send(self.scalars(np.array([rate]), np.array([float(count)]))[0])
        return device.assign(row, sent) if device.on_host else sent

    def __call__(self, params: Array, gradient: Array, row: Array) -> Array:
        """The parameters after a step. `row` starts with its scalars. The others may be changed."""
        work = self._work
        if self._mask is not None:
            (gradient,) = work.fuse(_zero_frozen)(gradient, self._mask)
        if self._clip_norm is not None:
            square = work.engine.row_dot(gradient, gradient)
            (gradient,) = work.fuse(_shorten)(gradient, square, self._clip_norm)
        params = (self._call_kernel if self._kernel else self._call_users)(params, gradient, row)
        if self._mask is not None:  # Weight decay and momentum move them without a gradient.
            (params,) = work.fuse(_restore_frozen)(params, self._mask, self.start)
        return params

    def _call_kernel(self, params: Array, gradient: Array, row: Array) -> Array:
        work, moments = self._work, self.moments
        scalars = row if type(row) is tuple else [column(row, i) for i in range(self.width)]
        step = work.fuse(_fused_step, self._kernel, self.blocks[0].kind, len(moments))
        params, *new = step(params, *moments.values(), gradient, *scalars, *self._operands)
        if not work.device.in_place:
            moments.update(zip(moments, new, strict=True))
        return params

    def _call_users(self, params: Array, gradient: Array, row: Array) -> Array:
        work, moments, moved = self._work, self.moments, []
        before = snapshot(self.optimizer) if self._must_compare else None
        parts = map(self._split, (params, gradient, *self._operands))
        for block, *arrays in zip(self.blocks, *parts, strict=True):
            own, *others = arrays if self.optimizer.per_layer else (a[..., None, :] for a in arrays)
            keys = [block.prefix + name for name in block.shapes]
            step = work.call(_users_step, block)
            own, *new = step(own, *map(moments.get, keys), *others, row[..., None, : self.width])
            moments.update(zip(keys, new, strict=True))
            moved.append(own)
        self.changes_itself |= before is not None and before != snapshot(self.optimizer)
        if self.changes_itself and work.stack:
            found = "a change of the optimizer's attributes, which a stack's members would share"
            raise unexpected(f"{self._name}.step", "all that changes to be in its state", found)
        self._must_compare = False
        return params if work.device.in_place else work.device.flatten(moved)


def column(row: Array, index: int) -> Array:
    """One of a step's scalars, in a shape that broadcasts to the parameters."""
    return row[index, ...] if row.ndim == 1 else row[:, index : index + 1]
