"""The recipes of `adam` and `sgd`, whose rules depend on the size of the data and the device."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...backend import Array
from ...fitting.optimizers import SGD, Adam, Optimizer
from ...fitting.schedules import CosineDecay, Schedule
from ...network import MLP
from ...result import Result
from ..encoders.encoding import Encoding, Role
from ..monotonic import weight_bounds, within_bounds
from ..parsing.schema import Table
from ..targets import Targets
from .recipe import LARGE, Recipe, Run, with_random_biases
from .settings import Settings, chosen
from .stopping import GATE_DECAY, rate_multiplier, train_to_the_best, train_with_gates


@dataclass(frozen=True, kw_only=True)
class MinibatchRecipe(Recipe):
    averaging: bool = True
    rate: float
    clip_norm: float | None = None
    dropout: float = 0.0
    length: float = 1.0  # A multiplier of the epochs.
    steps: int = 1750
    least_steps: int = 320
    most_epochs: int = 32
    many_outputs: int = 8  # From which a wider network and a longer run pay.
    # The cosine is cut off before its end. The average removes the noise that annealing would, and
    # overfits less.
    cosine_length: float = 1.25

    @abstractmethod
    def optimizer(
        self, settings: Settings, rate: float | Schedule, is_stream: bool
    ) -> Optimizer: ...

    def hidden_sizes(self, rows: int, encoding: Encoding, outputs: int) -> tuple[int, ...]:
        usual = (128, 128, 128) if outputs >= self.many_outputs else (96, 64, 64)
        return (48, 48) if encoding.sparse else usual if rows < LARGE else (256, 128, 128)

    def activations(self, depth: int, must_rise: bool) -> list[str]:
        """The first layer's kinks suit sharp rules, and the smooth ones after it the rest."""
        smooth = "softplus" if must_rise else "silu"
        return [smooth if layer else "relu" for layer in range(depth)]

    def precision(self, table: Table) -> str:
        return "float32"  # The noise of minibatches is far above its rounding.

    def initial_params(
        self, net: MLP, encoding: Encoding, members: int, bias: Array, seed: int
    ) -> Array:
        params = super().initial_params(net, encoding, members, bias, seed)
        last = net.layers(with_random_biases(net, params, seed))[-1]
        last[:, 0], last[:, 1:] = bias, 0
        bounds = weight_bounds(net, encoding)
        return params if bounds is None else within_bounds(net, params, bounds)

    def train(self, settings: Settings, encoding: Encoding, run: Run) -> Result:
        optimizer, options = self._plan(settings, encoding, run, self.rate)
        return train_to_the_best(*run[:3], optimizer, **options)

    def _options(self, settings: Settings, rows: int, batch_factor: int = 1) -> dict[str, Any]:
        size = min(96, max(16, rows // 6)) if rows < LARGE else 256 if rows < 10 * LARGE else 512
        even = math.ceil(rows / math.ceil(rows / (batch_factor * size)))  # No small last batch.
        return {
            "batch_size": int(chosen(settings.batch_size, even)),
            "shuffle": settings.shuffle,
            "dropout": chosen(settings.dropout, self.dropout),
            "clip_norm": self.clip_norm,
        }

    def _plan(
        self,
        settings: Settings,
        encoding: Encoding,
        run: Run,
        rate: float,
        batch_factor: int = 1,
        is_long: bool = False,
    ) -> tuple[Optimizer, dict[str, Any]]:
        rows, outputs = run.objective.data.count, run.objective.net.n_outputs
        options = run.options | self._options(settings, rows, batch_factor)
        per_epoch = math.ceil(rows / options["batch_size"])
        # Small tables overfit long before the usual steps are up, and large ones need more.
        usual = max(min(self.steps / per_epoch, self.most_epochs), self.least_steps / per_epoch)
        usual *= 2 if is_long or outputs >= self.many_outputs else 1
        usual = max(usual, min(16, 4000 / math.sqrt(rows)))
        epochs = chosen(settings.max_iter, math.ceil(self.length * usual))
        rate = rate / 10 if run.is_warm else rate * math.sqrt(batch_factor)
        rate = chosen(settings.learning_rate_init, rate)
        options |= {"epochs": epochs, "average": 0.998 if self.averaging else 1e-9}
        options |= {"deadline": run.deadline, "bounds": weight_bounds(run.objective.net, encoding)}
        options["may_stop"] = settings.max_iter is None and settings.n_iter_no_change is None
        schedule = CosineDecay(rate, self.cosine_length * epochs, 0.05 * epochs)
        return self.optimizer(settings, schedule, False), options


@dataclass(frozen=True, kw_only=True)
class SgdRecipe(MinibatchRecipe):
    rate: float = 0.03
    clip_norm: float | None = 10.0
    honours = "batch_size", "learning_rate_init", "dropout", "momentum", "monotonic_cst"

    def optimizer(self, settings: Settings, rate: float | Schedule, is_stream: bool) -> Optimizer:
        momentum = chosen(settings.momentum, 0.9)
        return SGD(rate, momentum, nesterov=momentum > 0)


@dataclass(frozen=True, kw_only=True)
class AdamRecipe(MinibatchRecipe):
    gates: bool = True
    differences: bool = True
    rate: float = 0.003
    gated_rate: float = 0.02
    rate_of_bins: float = 0.4  # Their weights move more slowly than others, since they are many.
    weight_decay: float = 0.04
    gate_decay: float = GATE_DECAY
    rows_to_double: int = 5000  # From which a GPU doubles the batch. Fewer have few steps to save.
    cheap_parameters: int = 500_000  # Up to which more members cost a GPU little.
    honours = "batch_size", "learning_rate_init", "dropout", "weight_decay", "monotonic_cst"

    def optimizer(self, settings: Settings, rate: float | Schedule, is_stream: bool) -> Optimizer:
        beta2, decay = (0.99, 0.0) if is_stream else (0.97, self.weight_decay)
        return Adam(rate, beta2=beta2, weight_decay=chosen(settings.weight_decay, decay))

    def variants(self) -> list[Recipe]:
        """The most useful first, as a time limit may leave out the last ones."""
        return [
            self,
            replace(self, length=2, dropout=0.15),
            replace(self, gain_of_bins=0, rate_of_bins=1e-6),  # For smooth functions.
            replace(self, gain_of_bins=3, rate_of_bins=1.2),  # For sharp ones.
            replace(self, length=0.5, gate_decay=3),  # For few columns that matter.
            replace(self, length=3, gated_rate=0.012, weight_decay=0.12),
            replace(self, gated_rate=0.04, weight_decay=0.01, gate_decay=0.3),
            replace(self, length=1.5, gated_rate=0.01, weight_decay=0.4, gate_decay=2),
        ]

    def stack_size(self, net: MLP, encoding: Encoding, targets: Targets, on_gpu: bool) -> int:
        # More members are not free if each needs target encodings, which the host fits, and its own
        # copy of the inputs. Nor may they make the linear skip connections too large to keep.
        is_small = net.n_params <= self.cheap_parameters and not encoding.sparse
        is_cheap = on_gpu and is_small and Role.TARGET not in encoding.roles
        if is_cheap and self.has_skip(encoding, targets, self.members):
            return self.members
        return super().stack_size(net, encoding, targets, on_gpu)

    def train(self, settings: Settings, encoding: Encoding, run: Run) -> Result:
        # Gates take passes over all the first layer's weights, which a sparse step mostly spares.
        if not self.gates or encoding.kind is None or encoding.sparse:
            return super().train(settings, encoding, run)
        rows, net = run.objective.data.count, run.objective.net
        rate = self.gated_rate * (2 if rows < 1500 else 1)  # In a short run, gates must fade fast.
        rate *= min(1.0, 128 / max((layer.fan_out for layer in net.chain[:-1]), default=1))
        rate /= 2 if net.output.name == "exp" else 1
        # A larger batch needs more epochs and a higher rate, so a given length keeps the usual one.
        is_default = settings.batch_size in (None, "auto") and settings.max_iter is None
        doubles = run.on_gpu and is_default and not run.is_warm and rows >= self.rows_to_double
        # With gates and early stopping, a long run helps clean tables and costs noisy ones little.
        is_long = run.validation is not None and not run.is_warm and rows < LARGE
        optimizer, options = self._plan(settings, encoding, run, rate, 2 if doubles else 1, is_long)
        roles, sources = encoding.roles, encoding.sources
        gates = np.concat([[0], np.cumsum((np.diff(sources) != 0) | (np.diff(roles) != 0))])
        rates = rate_multiplier(sources.max() + 1) * np.where(
            roles == Role.BIN, self.rate_of_bins, 1
        )
        return train_with_gates(*run[:3], optimizer, gates, rates, self.gate_decay, **options)
