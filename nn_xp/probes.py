"""Try a user's activations and costs on a few numbers, to see that they are what they claim."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from .activations import slope_of
from .backend import HOST, Array, Backend, is_array
from .checks import unexpected
from .costs import AnyCost
from .network import MLP
from .row_costs import RowCost

_ROWS = 5
_WAYS = (
    "use a RowCost for a row's outputs together, and for a loss over all rows "
    "minimize(function, ...) with net.vjp"
)


def require_separable(net: MLP, cost: AnyCost, targets: int, backend: Backend) -> None:
    """Refuse a function that mixes rows, or columns unless it is a `RowCost`.

    Its results would change with the size of a chunk, or not match its slope.
    """
    rng, xp = np.random.default_rng(0), backend.xp
    with backend.active():
        for f, width in zip((*net.activation, net.output), net.sizes[1:], strict=True):
            if not f.is_built_in:
                probe = _Probe(backend, f"activation {f.name!r}", [rng.normal(size=(_ROWS, width))])
                probe.require_elementwise("value", partial(f.value, xp))
                probe.require_elementwise("slope", partial(slope_of, xp, f))
        if cost.is_built_in:
            return
        a, y = (rng.uniform(0.1, 0.9, (_ROWS, width)) for width in (net.sizes[-1], targets))
        probe = _Probe(backend, f"cost {cost.name!r}", [a, y.clip(*cost.targets)])
        if not isinstance(cost, RowCost):
            probe.require_elementwise("value", partial(cost.value, xp))
            probe.require_elementwise("slope", partial(cost.slope, xp))
            return
        probe.require_rowwise("value", partial(cost.value, xp), (_ROWS,))
        probe.require_rowwise("slope", partial(cost.slope, xp), a.shape)
        if cost.curvature:
            probe.require_rowwise("curvature", partial(cost.curvature, xp), (*a.shape, a.shape[1]))


class _Probe:
    """Matrices of `_ROWS` rows, as the arguments of the functions of `owner`."""

    def __init__(self, backend: Backend, owner: str, arguments: list[Array]) -> None:
        self._backend, self._owner, self._arguments = backend, owner, arguments

    def _call(self, function: Callable[..., Array], arguments: list[Array]) -> Array:
        found = function(*(self._backend.floats(each, copy=True) for each in arguments))
        return HOST.floats(found) if is_array(found) else np.array(found, float)

    def _is_same(self, found: Array, expected: Array) -> bool:
        return np.allclose(found, expected, rtol=1e-4, atol=1e-6, equal_nan=True)

    def require_rowwise(
        self, name: str, function: Callable[..., Array], shape: tuple[int, ...]
    ) -> Array:
        """Returns its result, or None if that varies from call to call and so shows nothing."""
        whole, again = (self._call(function, self._arguments) for _ in range(2))
        if whole.shape != shape:
            expected = f"a {name} of shape {shape} for {_ROWS} rows"
            raise unexpected(self._owner, expected, f"shape {whole.shape}; {_WAYS}")
        if not np.array_equal(whole, again, equal_nan=True):
            return None
        for rows in slice(0, 2), slice(2, None):
            if not self._is_same(
                self._call(function, [a[rows] for a in self._arguments]), whole[rows]
            ):
                found = f"that it reads the other rows; {_WAYS}"
                raise unexpected(self._owner, f"a {name} of each row alone", found)
        return whole

    def require_elementwise(self, name: str, function: Callable[..., Array]) -> None:
        def of_entries(*arguments: Array) -> Array:
            found = function(*arguments)
            if (
                name == "slope" and len(getattr(found, "shape", ())) < 2
            ):  # A constant may broadcast.
                with suppress(ValueError, RuntimeError):
                    return found + self._backend.zeros(arguments[0].shape)
            return found

        whole = self.require_rowwise(name, of_entries, self._arguments[0].shape)
        if whole is None:
            return
        width = whole.shape[1]
        # Any two columns differ in some bit of their numbers.
        for bit in range((width - 1).bit_length()):
            for side in 0, 1:
                kept = (np.arange(width) >> bit) % 2 == side
                others = [
                    np.where(kept, each, np.roll(each, 1, axis=0)) for each in self._arguments
                ]
                if not self._is_same(self._call(of_entries, others)[:, kept], whole[:, kept]):
                    found = f"that it reads the other columns; {_WAYS}"
                    raise unexpected(self._owner, f"an elementwise {name}", found)
