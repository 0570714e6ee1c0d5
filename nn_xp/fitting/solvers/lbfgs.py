"""Limited-memory BFGS, in the compact form of Byrd, Nocedal and Schnabel (1994).

A step's move is `s`, and the gradient's change over it is `y`. A step needs two products with the
stored vectors, however many there are, and the rest is small work on the host.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np

from ...backend import Array, Device, to_numpy
from ...checks import unexpected, whole_number
from ..states import CACHE, checked_array
from .base import Point, Problem, Solver
from .line_search import line_search, steepest_descent

_FLATNESS = 0.9
_FIRST_ROOM = 64  # Rows, which take no memory on the host until they are written.


@dataclass(frozen=True)
class State:
    vectors: Annotated[Array, None, "params"]  # `s` and `y` of each step in turn.
    products: Annotated[Array, None, None]  # `vectors @ Y.T`
    inverse: Array = None  # Of `S @ Y.T`. Older files have none.
    along: Array = field(default=None, metadata=CACHE)  # `vectors @ gradient`
    room: Array = field(default=None, metadata=CACHE)  # The vectors, and free rows after them.

    def __post_init__(self) -> None:
        if self.along is not None:  # A step has made it, so it needs no checks.
            return
        rows, steps = self.products.shape
        if not self.vectors.shape[0] == rows == 2 * steps > 0:
            found = f"shapes {tuple(self.vectors.shape)} and {(rows, steps)}"
            raise unexpected("state", "two vectors and two rows of products for each step", found)
        if self.inverse is not None:
            checked_array("state['inverse']", self.inverse, (steps, steps))


@dataclass(frozen=True)
class LBFGS(Solver):
    """Quasi-Newton steps from the last changes of the gradient, with a line search.

    The first choice for a smooth network that is too large for `LevenbergMarquardt`.

    Args:
        memory: How many steps it remembers. Each takes two vectors like the parameters.

    Examples:
        >>> objective = nn.Objective(nn.MLP((1, 1)), [[0.0], [1.0]], [1.0, 3.0])
        >>> nn.minimize(objective, [0.0, 0.0], nn.LBFGS(memory=5)).params.round(4)
        array([1., 2.])
    """

    memory: int = 20
    state_type = State

    def __post_init__(self) -> None:
        whole_number("memory", self.memory)

    def step(
        self, problem: Problem, point: Point, state: State | None
    ) -> tuple[Point, State | None] | None:
        found = None
        if state:
            state = _resumed(problem, state, point) if state.along is None else state
            found = line_search(problem, point, _direction(problem, state, point), 1.0, _FLATNESS)
        if found is None:
            state, found = None, steepest_descent(problem, point, _FLATNESS)
        return found and (found[0], _remember(problem, state, point, found[0], self.memory))


def _resumed(problem: Problem, state: State, point: Point) -> State:
    products = to_numpy(state.products)
    inverse = np.linalg.inv(products[::2]) if state.inverse is None else to_numpy(state.inverse)
    return State(state.vectors, products, inverse, problem.dot(state.vectors, point.gradient))


def _direction(problem: Problem, state: State, point: Point) -> Array:
    """The inverse Hessian's estimate times `-gradient`."""
    products, inverse, along = state.products, state.inverse, state.along
    s_y, y_y, s_g, y_g = products[::2], products[1::2], along[::2], along[1::2]
    scale, shares = s_y[-1, -1] / y_y[-1, -1], inverse.dot(s_g)
    weights = np.empty_like(along)
    weights[::2] = (scale * (y_g - y_y.dot(shares)) - s_y.diagonal() * shares).dot(inverse)
    weights[1::2] = scale * shares
    mixture = problem.mixture(weights, state.vectors)
    return problem.device.add_scaled(mixture, -float(scale), point.gradient)


def _remember(
    problem: Problem, state: State | None, old: Point, new: Point, most: int
) -> State | None:
    """The state with one step more, and at most `most`, unless that step shows no curvature."""
    vectors, room = _appended(problem.device, state, old, new, most)
    last, along = problem.dots((vectors[-2:, :], vectors[-1, :]), (vectors, new.gradient))
    (curvature, square), kept = last.tolist(), vectors.shape[0] // 2 - 1
    if not (square > 0 and curvature > problem.device.eps * abs(along.item(-2) - curvature)):
        return state and replace(state, along=None)
    # No `s` is needed with a `y` from before it, so `S @ Y.T` and its inverse are triangular.
    products = np.zeros((2 * kept + 2, kept + 1), along.dtype)
    inverse = np.zeros((kept + 1, kept + 1), along.dtype)
    if state and kept:
        with_y = along[:-2] - state.along[-2 * kept :]  # `y` is the gradients' difference.
        products[:-2, :-1] = state.products[-2 * kept :, -kept:]
        products[:-2, -1], products[-1, :-1] = with_y, with_y[1::2]
        inverse[:-1, :-1] = earlier = state.inverse[-kept:, -kept:]
        inverse[:-1, -1] = earlier.dot(with_y[::2]) / -curvature
    products[-2, -1], products[-1, -1], inverse[-1, -1] = curvature, square, 1 / curvature
    return State(vectors, products, inverse, along, room)


def _appended(
    device: Device, state: State | None, old: Point, new: Point, most: int
) -> tuple[Array, Array]:
    """The vectors of this step and those before it, `most` steps at most, and their `room`."""
    older = state.vectors if state else device.zeros((0, new.params.shape[0]))
    rows = min(older.shape[0] + 2, 2 * most)
    dropped = older.shape[0] + 2 - rows
    if not device.in_place:
        pair = (new.params - old.params)[None, :], (new.gradient - old.gradient)[None, :]
        return device.xp.concat([older[dropped:, :], *pair] if rows > 2 else pair), None
    # Results hold earlier states, so rows are only ever added. They move once the room is used up.
    if state and state.room is not None and len(state.room) >= dropped + rows:
        room = state.room[dropped:]
    else:
        room = device.empty((min(3 * most, max(_FIRST_ROOM, 2 * rows)), older.shape[1]))
        room[: rows - 2] = older[dropped:]
    device.xp.subtract(new.params, old.params, room[rows - 2])
    device.xp.subtract(new.gradient, old.gradient, room[rows - 1])
    return room[:rows], room
