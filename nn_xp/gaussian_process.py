"""An infinitely wide layer of sines, which is a Gaussian process, and its exact posterior.

Each unit `sin(w @ x + b)` has a uniform phase. It sees input `j` with probability `share[j]`, by a
normal weight of deviation `scale[j]`. The mean product of the units at two points is then the
kernel (Rahimi and Recht, 2007)

    k(x, c) = prod_j (1 - share[j] + share[j] * exp(-(scale[j] * (x[j] - c[j]))**2 / 2))

Shares of 1 give the squared exponential, and small ones a sum of functions of few inputs each. A
fit is a sum of the kernels at its training rows, so the layer needs only one output for each row.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .backend import Array, Namespace, Workspace
from .backprop import Tape, vjp
from .checks import unexpected
from .layers import Layer
from .network import Sequential
from .posterior import Posterior
from .tags import stored

JITTER = 1e-14  # Of a process's variance, a little more than the kernel's rounding.


@stored("Kernel")
@dataclass(frozen=True)
class Kernel(Layer):
    """`k(x, c)` at each centre `c`, for each of some processes in turn.

    Its block has the centres, and then a row of scales and a row of shares for each process.
    """

    centres: int
    processes: int

    @property
    def is_built_in(self) -> bool:
        return True

    def shape(self, inputs: int) -> tuple[int, ...]:
        return self.centres + 2 * self.processes, inputs

    def outputs(self, inputs: int) -> int:
        return self.centres * self.processes

    def _scales_and_shares(self, params: Array, process: int) -> tuple[Array, Array]:
        first = self.centres + 2 * process
        return params[..., first : first + 1, :], params[..., first + 1 : first + 2, :]

    def between(self, xp: Namespace, params: Array, x: Array, others: Array, process: int) -> Array:
        scales, shares = self._scales_and_shares(params, process)
        origin = params[..., :1, :]  # Far from 0, the products would round the distances away.
        x, others, rests = (x - origin) * scales, ((others - origin) * scales).mT, 1 - shares
        kernel: Array = 1.0
        for j in range(params.shape[-1]):
            # In place: new arrays of this size take longer to get than to fill.
            factor = _bump(xp, x[..., j : j + 1] - others[..., j : j + 1, :])
            factor *= shares[..., j : j + 1]
            factor += rests[..., j : j + 1]
            factor *= kernel
            kernel = factor
        return kernel

    def forward(self, xp: Namespace, params: Array, x: Array) -> Array:
        centres = params[..., : self.centres, :]
        kernels = [self.between(xp, params, x, centres, i) for i in range(self.processes)]
        return xp.concat(kernels, axis=-1) if self.processes > 1 else kernels[0]

    def backward(
        self, xp: Namespace, params: Array, x: Array, grad_a: Array
    ) -> tuple[Array, Array]:
        count, grad_log = self.centres, grad_a * self.forward(xp, params, x)
        grad_centres: Array = 0.0
        grad_x: Array = 0.0
        of_processes = []
        for i in range(self.processes):
            own, sums = grad_log[..., i * count : (i + 1) * count], []
            scales, shares = self._scales_and_shares(params, i)
            for j in range(params.shape[-1]):
                scale, share = scales[..., j : j + 1], shares[..., j : j + 1]
                offset = x[..., j : j + 1] - params[..., :count, j : j + 1].mT
                bump = _bump(xp, offset * scale)
                # Where a factor underflows, so does the kernel.
                grad = own / (bump * share + (1 - share + 1e-30))
                pull = grad * bump * offset * (share * scale)
                rest = [xp.sum(e, axis=(-2, -1)) for e in (-pull * offset, grad * (bump - 1))]
                pull = pull * scale
                sums.append(
                    (xp.sum(pull, axis=-2), -xp.sum(pull, axis=-1), xp.stack(rest, axis=-1))
                )
            of_centres, of_x, of_own = (xp.stack(e, axis=-1) for e in zip(*sums, strict=True))
            grad_centres, grad_x = grad_centres + of_centres, grad_x + of_x
            of_processes.append(of_own)
        return xp.concat([grad_centres, *of_processes], axis=-2), grad_x


def _bump(xp: Namespace, distance: Array) -> Array:
    """`exp(-distance**2 / 2)`. It may write over `distance`."""
    distance *= distance
    distance *= -0.5
    return xp.exp(distance)


def has_kernel(net: Sequential) -> bool:
    return isinstance(net.sequence[0], Kernel)


@dataclass(frozen=True, eq=False)
class KernelPosterior(Posterior):
    """Of a `Kernel`, a dense unit for each process, and a diagonal layer to the outputs.

    The covariance of a unit's `z` at two rows is `scale * (1 + k(x, x'))` less the product of their
    `(1 + k(x, centres)) @ factor`. Each process has an entry of `scale` and a square of `factor`.
    """

    @property
    def root(self) -> Array:
        raise unexpected("root", "a network of finite width", "a Gaussian process; use return_cov")

    def _processes(self, work: Workspace, tape: Tape) -> Iterator[tuple[Array, Array, Array]]:
        """For each output: its slope by `z`, the prior's scale, and the root of what is known."""
        device, layer = work.device, self._layer
        factor, scale = device.floats(self.factor), device.floats(self.scale)
        slopes = vjp(work, tape[1:], 0 * tape[-1].a + 1).deltas[0]
        for i in range(layer.processes):
            own = slice(i * layer.centres, (i + 1) * layer.centres)
            known = device.matmul(1 + tape[0].a[..., own], factor[..., own, :])
            yield slopes[..., i : i + 1], scale[..., None, i : i + 1], known

    @property
    def _layer(self) -> Any:
        return self.net.sequence[0]

    def _variances(self, work: Workspace, tape: Tape) -> Iterator[Array]:
        for slope, scale, known in self._processes(work, tape):
            left = 2 * scale - work.device.row_dot(known, known)
            yield slope * slope * (work.device.xp.maximum(left, 0.0) + JITTER * scale)

    def covariances(self, work: Workspace, tape: Tape) -> Iterator[Array]:
        device, x = work.device, tape[0].inputs[..., 1:]
        block = self.net.blocks[0].of(device, tape[0].params)
        step = max(1, device.block_size // (4 * math.prod(work.stack) * work.rows))
        for i, (slope, scale, known) in enumerate(self._processes(work, tape)):
            bands = []
            for start in range(0, work.rows, step):  # So that a band stays in the cache.
                rows = slice(start, min(start + step, work.rows))
                band = self._layer.between(device.xp, block, x[rows, :], x, i)
                band = scale * (1 + band) - device.matmul(known[..., rows, :], known.mT)
                bands.append(slope[..., rows, :] * band * slope.mT)
            yield device.xp.concat(bands, axis=-2)
