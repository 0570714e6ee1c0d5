"""Error bars from the Gaussian approximation around a fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .backend import Array, Pass, Workspace, device_of, is_array, precision_of, to_numpy
from .backprop import Tape, multiplied_out, vjp
from .checks import unexpected
from .network import Sequential
from .outputs import output_cotangents
from .predictions import checked_forward

_MAX_ROOT = 5000


@dataclass(frozen=True, eq=False)
class Posterior:
    """The uncertainty of a fit by `LevenbergMarquardt(bayesian=True)`, as `result.posterior`.

    For a stack, every array has a leading axis of members.

    Examples:
        >>> x = np.linspace(-1, 1, 200)[:, None]
        >>> y = np.random.default_rng(0).normal(np.sin(2 * x), 0.1)
        >>> net, solver = nn.MLP((1, 4, 1), "tanh"), nn.LevenbergMarquardt(bayesian=True)
        >>> posterior = nn.minimize(nn.Objective(net, x, y), net.init(seed=0), solver).posterior
        >>> float(posterior.noise.round(1)), posterior.std([[0.0]]).round(1)
        (0.1, array([[0.1]]))
    """

    net: Sequential
    params: Array = field(repr=False)
    factor: Array = field(repr=False)  # `root`, unless there is a `scale`.
    l2: Array
    """The one L2 strength that would give the prior's penalty, on standardised data."""
    noise: Array
    """The targets' deviation around the true function, for `squared_error`; otherwise 0.

    It is a number for one output, and a vector for several.
    """
    effective_parameters: Array
    """How many parameters the data determine. Near `net.n_params`, try a wider network."""
    relevance: Array = None
    """For each input, the outputs' root mean square slope along it, in standard deviations."""
    log_evidence: Array = None
    """Up to a constant of the data. Of two fits to the same data, prefer the higher."""
    # With fewer residuals than parameters, `factor` has a column for each residual, and `root` is
    # `scale * (I - factor @ factor.T)` on centred inputs. `centre` is `[0, mean of x]`.
    scale: Array = field(default=None, repr=False)
    centre: Array = field(default=None, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Releases up to 0.2.0 pickled `factor` as `root`."""
        vars(self).update({"factor" if name == "root" else name: v for name, v in state.items()})

    @property
    def root(self) -> Array:
        """The parameters' covariance is `root @ root.T`. It has a column for each trainable one.

        A fit with fewer residuals than parameters keeps a smaller form, and computes this from it.
        """
        if self.scale is None:
            return self.factor
        device, size = device_of(self.factor), self.net.n_params
        device, xp = device.at(precision_of(self.factor) or device.widest), device.xp
        trainable = np.flatnonzero(to_numpy(self.scale).reshape(-1, size).any(axis=0))
        if len(trainable) > _MAX_ROOT:
            expected = f"at most {_MAX_ROOT:,} trainable parameters"
            raise unexpected("root", expected, f"{len(trainable):,}; std needs no root")
        with device.active():
            picked = xp.take(self.factor, device.move(trainable), axis=self.factor.ndim - 2)
            columns = device.one_hot(trainable, size) - device.matmul(picked, self.factor.mT)
            columns *= self.scale[..., None, :]
            if self.centre is None:
                return columns.mT
            # Centring moves each unit's bias by its weights.
            _, height, units = self.net.blocks[0]
            weights = xp.reshape(columns[..., : height * units], (*columns.shape[:-1], -1, units))
            moves = xp.sum(weights * self.centre[..., None, :, None], axis=-2)
            return xp.concat([columns[..., :units] - moves, columns[..., units:]], axis=-1).mT

    def std(self, x: Array, noise: bool = True) -> Array:
        """The predictive standard deviation, `(rows, outputs)`.

        Args:
            x: The inputs, `(rows, inputs)`.
            noise: True for that of a new observation, and False for that of the fitted function.
        """
        net, entries = self.net, self.net.entries_per_row + 2 * self.net.n_params

        def of_block(work: Workspace, outs: list[Array], *given: Array) -> tuple[Array]:
            work.require_eager("a posterior's variance")  # Its time goes to large products.
            return (
                work.device.xp.sqrt(self.variance(work, checked_forward(net, work, *given), noise)),
            )

        source = Pass(Posterior, of_block, (), ((net.n_outputs,),), entries, is_built_in=False)
        return net.run(source, *net.checked(self.params, x))[0]

    def variance(self, work: Workspace, tape: Tape, noise: bool) -> Array:
        """The square of `std`, for a forward pass at `params`."""
        device = work.device
        variance = device.xp.concat(list(self._variances(work, tape)), axis=-1)
        of_noise = device.xp.reshape(device.floats(self.noise), (*work.stack, 1, -1)) ** 2
        return variance + of_noise if noise else variance

    def _variances(self, work: Workspace, tape: Tape) -> Iterator[Array]:
        return (work.device.row_dot(each, each) for each in self._roots(work, tape))

    def covariances(self, work: Workspace, tape: Tape) -> Iterator[Array]:
        """For each output, that of the function between the rows of a forward pass."""
        return (work.device.matmul(each, each.mT) for each in self._roots(work, tape))

    def _roots(self, work: Workspace, tape: Tape) -> Iterator[Array]:
        """For each output, the rows' gradients times `root`."""
        device, factor = work.device, work.device.floats(self.factor)
        room = device.empty((*work.stack, work.rows, self.net.n_params))
        for cotangent in output_cotangents(work, self.net.output, tape[-1].a, 1.0):
            first, *rest = vjp(work, tape, cotangent).outers()
            if self.centre is not None:
                first = first._replace(left=first.left - device.floats(self.centre)[..., None, :])
            gradients = multiplied_out(work, [first, *rest], room)
            if self.scale is None:
                spread = device.matmul(gradients, factor)
            else:  # Subtracting vectors, not squares, keeps a variance far below the prior's exact.
                gradients *= device.floats(self.scale)[..., None, :]
                spread = device.matmul(device.matmul(gradients, factor), factor.mT)
                spread -= gradients
            yield spread

    def arrays(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if is_array(value)}

    def moved(self, move: Callable[[Array], Array]) -> "Posterior":
        return replace(self, **{name: move(value) for name, value in self.arrays().items()})
