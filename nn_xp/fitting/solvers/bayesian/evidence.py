"""MacKay's evidence approximation: the priors and the noise levels from the data alone."""

import math
from typing import NamedTuple

import numpy as np

from ....backend import Array
from ....objective import Objective, backpropagation
from ..base import Problem
from .linearised import Linearised, Optimum
from .priors import Groups
from .units import Standardised, Units

_LEAST_NOISE, _UPDATES, _MOST_WIDENING = 1e-14, 10, 8.0


class Hyperparameters(NamedTuple):
    """Variances in standard units, as NumPy vectors."""

    priors: Array  # Of each trainable parameter.
    noises: Array  # Of each channel. That of an output is 1 unless the cost is the squared error.


class Evidence:
    """For an objective. `given` is its problem, and `noises` the outputs' deviations if they are
    known, both in the user's units."""

    def __init__(self, objective: Objective, given: Problem, noises: Array) -> None:
        net, mask = objective.net, given.trainable.mask
        self._objective, self._given, self._outputs = objective, given, net.n_outputs
        self.units = Units(objective, given.device, mask)
        self._start = self.units.standardised(given.start)  # For the frozen parameters.
        self.targets = float(self.units.counts.sum())
        self.has_noise = objective.cost.name == "squared_error"
        self._groups = Groups(net, objective.penalize_bias, mask)
        self._is_learnt = self.units.counts > 0
        self._is_learnt[: self._outputs] &= self.has_noise
        self.known: Array = None if noises is None else (noises / self.units.y.spread) ** 2

    def first_hyperparameters(self, l2: float) -> Hyperparameters:
        """`l2` is a guess at the noise variance over the priors'."""
        units = self.units
        spreads = np.concat(
            [units.y_spread, np.repeat(units.y_spread, self._objective.net.n_inputs)]
        )
        noises = l2 * spreads[: len(units.counts)] ** 2
        noises = noises if self.known is None else np.maximum(noises, self.known)
        priors = self._groups.first_variances(1.0 if self.has_noise else l2)
        return Hyperparameters(priors, np.where(self._is_learnt, noises, 1.0))

    def strength(self, hyper: Hyperparameters) -> float:
        """The noise variance that all channels are measured against: the outputs' usual one."""
        outputs = slice(self._outputs)
        return _geometric_mean(hyper.noises[outputs], self.units.counts[outputs])

    def problem(self, hyper: Hyperparameters, is_penalised: bool = True) -> Problem:
        """Minus the log-posterior in standard units, times `strength` over the rows."""
        given, data, strength = self._given, self._objective.data, self.strength(hyper)
        # Weights are relative precisions where there is a noise level, and counts elsewhere.
        means = np.where(self._is_learnt, self.units.usual_weights, 1 / data.whole.mean_weight)
        view = Standardised(data, self.units, strength / hyper.noises / means)
        objective = self._objective.replace(data=view, l2=0.0, gradient_function=backpropagation)
        problem = Problem(objective, given.device, given.trainable, self._start)
        if is_penalised:
            decay = given.device.floats(strength / data.whole.rows / hyper.priors)
            problem.evaluator.decay = given.trainable.whole(decay, 0.0)
        return problem

    def around(self, params: Array, hyper: Hyperparameters) -> tuple[Linearised, Optimum]:
        model = Linearised(self.problem(hyper, is_penalised=False), params, self._groups.numbers)
        return model, model.optimum(hyper.priors, self.strength(hyper))

    def explains(self, params: Array, hyper: Hyperparameters) -> bool:
        """Whether the misfit is under half of the targets' variance."""
        loss = self.problem(hyper, is_penalised=False).at(params).loss
        return self.has_noise and 2 * loss * self._objective.data.whole.rows < self.targets / 2

    def logarithm(self, model: Linearised, optimum: Optimum, hyper: Hyperparameters) -> float:
        """The misfit is the network's own, since the linear model may promise too much."""
        if self.known is not None:  # Even while the steps take the noise to be greater.
            optimum = model.optimum(hyper.priors, self.strength(self._nearer(hyper, 0.0)))
        squares = (model.misfit + optimum.penalty) / optimum.strength
        if (
            self.has_noise and self.known is None
        ):  # With the best common factor on all the variances.
            squares = self.targets * (1 + math.log(max(squares / self.targets, _LEAST_NOISE)))
        noises = hyper.noises * optimum.strength / self.strength(hyper)
        return float(optimum.log_volume - (squares + self.units.counts @ np.log(noises)) / 2)

    def _nearer(self, hyper: Hyperparameters, factor: float) -> Hyperparameters:
        """Steps cannot start from next to no noise, so a known one is approached from above."""
        noises = np.maximum(hyper.noises * factor, np.maximum(self.known, _LEAST_NOISE))
        return hyper._replace(noises=noises)

    def noise(self, misfit: Array, targets: Array, determined: Array, guess: float) -> Array:
        """The variance that residuals imply. `guess` counts as one, in case none is left free."""
        return (misfit + guess) / (np.maximum(targets - determined, 0) + 1)

    @property
    def widening(self) -> float:
        """A factor on the posterior's deviations, since few targets overfit the variances too."""
        learnt = self._groups.count + self._is_learnt.sum()
        return min(1 + 3 * (learnt / self.targets) ** 2, _MOST_WIDENING)

    def make_cautious(
        self, model: Linearised, optimum: Optimum, hyper: Hyperparameters, deviation: float
    ) -> None:
        """For error bars. Under two rows for each input cannot show that one does nothing.

        So the inputs' priors get a floor, at which they could explain a share of the variance.
        """
        is_input, rows = self._groups.is_of_an_input, self.targets / self._outputs
        share = 1 - rows / (2 * self._objective.net.n_inputs)
        sensitivity = model.diagonal[is_input].sum() / self.targets
        if share > 0 and sensitivity:
            floor = share / sensitivity * optimum.strength / deviation**2
            model.optimum(np.maximum(hyper.priors, floor * is_input), optimum.strength)

    def tuned(
        self, model: Linearised, optimum: Optimum, hyper: Hyperparameters, is_shared: bool = False
    ) -> Hyperparameters:
        """The updates, with the linear model's parameters solved anew after each.

        Updates from the network's own parameters would lag, and end by interpolating the noise.
        Only a shared prior, with rows to spare, does better with those.
        """
        if self.known is not None:
            hyper = self._nearer(hyper, 0.5**_UPDATES)
            optimum = model.optimum(hyper.priors, self.strength(hyper))
        priors, strength = hyper.priors, optimum.strength
        for _ in range(_UPDATES):
            determined = model.determined()
            if is_shared:
                priors = self._groups.shared(priors, model.params, determined)
            else:
                priors = self._groups.updated(priors, optimum.params, determined)
            if self.has_noise and self.known is None:
                found = self.noise(optimum.misfit, self.targets, determined.sum(), strength)
                strength = max(np.clip(found, strength / 2, strength * 2), _LEAST_NOISE)
            optimum = model.optimum(priors, strength)
        if self.known is not None:
            return hyper._replace(priors=priors)
        factors = np.full(len(hyper.noises), optimum.strength / self.strength(hyper))
        if self._is_learnt.sum() > self.has_noise:
            factors *= self._proportions(model, optimum)
        noises = np.maximum(hyper.noises * factors, _LEAST_NOISE)
        return Hyperparameters(priors, np.where(self._is_learnt, noises, hyper.noises))

    def _proportions(self, model: Linearised, optimum: Optimum) -> Array:
        """How far each channel's noise is off, beyond what is common to all."""
        (misfits, determined), counts = model.by_channel(), self.units.counts
        own = self.noise(misfits, counts, determined, optimum.strength) / optimum.strength
        common = _geometric_mean(own, counts) if self.has_noise else 1.0
        return np.clip(own / common, 0.01, 100)


def _geometric_mean(values: Array, weights: Array) -> float:
    return math.exp(np.average(np.log(values), weights=weights))
