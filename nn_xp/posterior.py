"""Error bars from the Gaussian approximation around a fit."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from .backend import Array, backend_of, is_array, precision_of, row_blocks
from .checks import (
    as_array,
    common_precision,
    is_tracked,
    require_finite,
    require_inputs,
    require_untracked,
    stated_precision,
)
from .network import MLP


@dataclass(frozen=True, eq=False)
class Posterior:
    """The uncertainty of a fit. For a stack, every array has a leading axis of members."""

    net: MLP
    params: Array = field(repr=False)
    root: Array = field(repr=False)
    """The parameters' covariance is `root @ root.T`."""
    l2: Array
    """The one L2 strength that would give the prior's penalty, on standardised data."""
    noise: Array
    """The targets' deviation around the true function, for `squared_error`; otherwise 0.

    It is a number for one output, and a vector for several.
    """
    effective_parameters: Array
    """How many parameters the data determine."""
    relevance: Array = None
    """For each input, the outputs' root mean square slope along it, in standard deviations."""
    log_evidence: Array = None
    """Up to a constant of the data. Of two fits to the same data, prefer the higher."""

    def std(self, x: Array, noise: bool = True) -> Array:
        """The predictive standard deviation, in the shape of `net(params, x)`.

        It is that of a new observation, or with `noise=False` that of the fitted function.
        """
        require_untracked("x", is_tracked(x))
        backend = backend_of(self.params)
        given, x, xp = x, as_array("x", x, backend), backend.xp
        if stated_precision(given, x) is None:
            x = common_precision(backend, precision_of(self.params)).floats(x)
        require_inputs(x, self.net.sizes[0])
        require_finite("x", x)
        members = self.params.shape[0] if self.params.ndim == 2 else 1
        step = backend.rows_per_chunk(members * self.net.sizes[-1] * self.net.n_params)
        parts = []
        with backend.active():
            for chunk in row_blocks(x, step):
                jacobian = self.net.jacobian(self.params, chunk, wrt="params")
                flat = xp.reshape(jacobian, (*self.params.shape[:-1], -1, self.net.n_params))
                spread = backend.matmul(flat, xp.astype(self.root, flat.dtype, copy=False))
                parts.append(xp.reshape(xp.sum(spread * spread, axis=-1), jacobian.shape[:-1]))
            variance = xp.concat(parts, axis=-2)
            if noise:
                variance += xp.reshape(self.noise, (*self.params.shape[:-1], 1, -1)) ** 2
            return xp.sqrt(variance)

    def arrays(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if is_array(value)}

    def moved(self, move: Callable[[Array], Array]) -> "Posterior":
        return replace(self, **{name: move(value) for name, value in self.arrays().items()})
