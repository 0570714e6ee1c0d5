"""A Bayesian fit: rounds of damped steps, each followed by new priors and noise levels."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np

from ....backend import HOST, Array
from ....checks import unexpected
from ....objective import Objective
from ....objective.derivative_targets import Slopes
from ....objective.gauss_newton import residual_count
from ....result import Stop
from ...states import Tree, Vector, from_tree
from ..base import Descent, Problem
from ..damping import damped_step
from .evidence import Evidence, Hyperparameters
from .linearised import Linearised
from .units import is_used

LIKELIHOODS = ("squared_error", "binary_cross_entropy", "cross_entropy", "poisson")
_STEPS_PER_ROUND, _MAX_ROUNDS, _SETTLING = 15, 16, 6
# It ends after this many rounds that do not raise the log-evidence by this much for each target.
_PATIENCE, _GAIN = 4, 0.01


class _Opening(NamedTuple):
    """Short fits from several guesses at `l2`, of which the one with the most evidence goes on.

    A strong prior can take a wiggly signal for noise, and a weak one noise for a signal.
    """

    guesses: tuple[float, ...]  # The last is the one for a run that skips the opening.
    rounds: int
    further_rounds: int  # For the one that goes on.
    is_shared: bool  # Whether all parameters have one prior in it.
    judged: int = 1  # A short fit ends at the best of this many last rounds.


_USUAL = _Opening((0.3, 0.01), 2, 0, is_shared=False)
# From a weak prior, a wide network is slow to shed its random initial weights, which count against
# its evidence. That also swings from round to round, as the layers trade their sizes.
_FOR_WIDE, _WIDE = _USUAL._replace(rounds=4, judged=3), 50  # Parameters for each target.
# The same holds for few targets, among which only a still weaker prior finds a fast wave.
_FOR_FEW_TARGETS, _FEW = _FOR_WIDE._replace(guesses=(0.3, 1e-5, 0.01)), 100
# One hidden layer needs large weights for sharp features. It would never find them if each input's
# prior shrank from the start.
_FOR_ONE_LAYER = _Opening((1.0, 0.03, 0.001), 6, 10, is_shared=True)


@dataclass(frozen=True)
class Best:
    """The end of the round with the most evidence."""

    params: Vector
    priors: Vector
    noises: Annotated[Array, None]
    evidence: float


@dataclass(frozen=True)
class State:
    params: Vector
    priors: Vector  # These two are the `Hyperparameters`, on the device.
    noises: Annotated[Array, None]
    damping: float
    loss: float = math.inf
    steps: int = 0  # In this round.
    rounds: int = 0
    stale: int = 0  # Rounds since the evidence rose.
    best: Best | None = None
    patience: int | None = None  # If it is not the usual one.

    @property
    def has_ended(self) -> bool:
        return self.stale == (self.patience or _PATIENCE) or self.rounds == _MAX_ROUNDS


class BayesianFit(Descent):
    """Its `problem`, `point` and `state` are in standard units, and `given` is in the user's."""

    state: State

    def __init__(
        self, objective: Objective, given: Problem, saved: Tree, tol: float, noises: Array = None
    ) -> None:
        """`noises` are the outputs' known deviations."""
        _require_likelihood(objective)
        self._objective, self._net, self._given, self._tol = objective, objective.net, given, tol
        shape = self._net.n_params, min(given.trainable.count, residual_count(given.evaluator))
        given.device.require_room("the posterior", shape, "Use a smaller network or fewer rows")
        self._evidence = Evidence(objective, given, noises)
        if self._evidence.units.counts.sum() < 2:
            raise unexpected("y", "two or more targets with bayesian=True", "one sample")
        # With other data it must start afresh, or it would take itself to be finished.
        state = from_tree(State, saved, given.trainable.count)
        has_same_channels = state and state.noises.shape == self._evidence.units.counts.shape
        if has_same_channels:
            self._go_to(state)
        if not has_same_channels or not self._is_as_left(state.loss):
            self._start(self._opening().guesses[-1])
            # A fit that still explains most of the targets needs no opening, and few rounds.
            if has_same_channels and self._evidence.explains(self.point.params, self._hyper):
                kept = {"priors": state.priors, "noises": state.noises, "damping": state.damping}
                self._go_to(replace(self.state, rounds=1, patience=1, **kept))

    def _is_as_left(self, loss: float) -> bool:
        """Other rows show in the loss, and other units in the parameters."""
        now, before = (
            np.append(HOST.floats(p), value)
            for p, value in [(self.params, self.point.loss), (self._given.start, loss)]
        )
        return np.allclose(now, before, rtol=self.problem.device.eps ** (1 / 3), atol=0)

    def _start(self, l2: float) -> None:
        """Initial weights are meant for standardised data, and fitted ones for the user's."""
        given, start = self._given, HOST.floats(self._given.start)
        priors, noises = map(given.device.floats, self._evidence.first_hyperparameters(l2))
        damping = 1 / self._objective.data.whole.rows
        self._go_to(state := State(given.trainable.part(given.start), priors, noises, damping))
        if any(block[0].any() for block in self._net.layers(start)):  # `net.init` has no biases.
            converted = given.trainable.part(self._evidence.units.standardised(given.start))
            if self.problem.at(converted).loss < self.point.loss:
                self._go_to(replace(state, params=converted))

    def _go_to(self, state: State, hyper: Hyperparameters | None = None) -> None:
        """Move to `state`, with `hyper` in place of its own."""
        if hyper:
            priors, noises = map(self._given.device.floats, hyper)
            state = replace(state, priors=priors, noises=noises)
        self._hyper = Hyperparameters(HOST.floats(state.priors), HOST.floats(state.noises))
        self.problem = self._evidence.problem(self._hyper)
        self.point = self.problem.at(state.params)
        self.state = replace(state, loss=self.point.loss)

    @property
    def params(self) -> Array:
        params = self._evidence.units.in_user_units(super().params)
        return self._given.trainable.with_frozen(params, self._given.start)

    def step(self) -> Stop | None:
        state = self.state
        if state.has_ended:
            return Stop.CONVERGED
        if not state.rounds:
            self._open(self._opening())
            self._end_round()
        elif not self._descend() or self.state.steps == _STEPS_PER_ROUND:
            self._end_round()
        return None

    def _opening(self) -> _Opening:
        targets, count = self._evidence.targets, self._given.trainable.count
        opening = _FOR_WIDE if count > _WIDE * targets else _USUAL
        if targets < _FEW:
            opening = _FOR_FEW_TARGETS
        if len(self._net.leaves) == 2 and targets > 2 * count:
            opening = _FOR_ONE_LAYER
        l2 = self._objective.l2
        assert not isinstance(l2, tuple)  # It is one member's.
        return opening._replace(guesses=(l2,)) if l2 else opening

    def _descend(self) -> bool:
        """Take a damped step, if one gains anything."""
        state = self.state
        if self.point.steepest <= self._tol * self._evidence.strength(self._hyper):
            return False
        if found := damped_step(self.problem, self.point, state.damping, state.priors):
            self.point, damping = found
            params, loss = self.point.params, self.point.loss
            self.state = replace(
                state, params=params, loss=loss, damping=damping, steps=state.steps + 1
            )
        return found is not None

    def _descend_for_a_round(self) -> None:
        for _ in range(_STEPS_PER_ROUND):
            if not self._descend():
                break

    def _tune(self, is_shared: bool) -> None:
        model, optimum = self._evidence.around(self.point.params, self._hyper)
        hyper = self._evidence.tuned(model, optimum, self._hyper, is_shared)
        self._go_to(self.state, hyper)

    def _settle(self) -> None:
        """Learn the hyperparameters that suit the weights as they are."""
        for _ in range(_SETTLING):
            before = self._evidence.strength(self._hyper)
            self._tune(is_shared=False)
            if 0.5 < self._evidence.strength(self._hyper) / before < 2:
                break

    def _open(self, opening: _Opening) -> None:
        fits = [self._short_fit(guess, opening) for guess in opening.guesses]
        self._go_to(self._best_of(fits)[1])
        for _ in range(opening.further_rounds):
            self._tune(opening.is_shared)
            self._descend_for_a_round()

    def _short_fit(self, l2: float, opening: _Opening) -> tuple[float, State]:
        """Its log-evidence, and where it ends."""
        evidence, ends = self._evidence, []
        self._start(l2)
        self._descend_for_a_round()
        for left in reversed(range(opening.rounds - 1)):
            self._tune(opening.is_shared)
            is_far_off = evidence.strength(self._hyper) < opening.guesses[-1] < l2
            if is_far_off and not opening.is_shared:
                return -math.inf, self.state  # Its priors shrank under noise that is not there.
            self._descend_for_a_round()
            if left < opening.judged:
                model, optimum = evidence.around(self.point.params, self._hyper)
                ends.append((evidence.logarithm(model, optimum, self._hyper), self.state))
        return self._best_of(ends)

    def _best_of(self, fits: list[tuple[float, State]]) -> tuple[float, State]:
        """The one with the most log-evidence, and the earliest in a tie."""
        best = fits[0]
        for fit in fits[1:]:
            if self._is_gain(fit[0] - best[0]):
                best = fit
        return best

    def _is_gain(self, gain: float) -> bool:
        """Fits that collapse to a constant tie under unlike priors: rounding must not choose."""
        return gain > self._evidence.targets * math.pow(self._given.device.eps, 2 / 3)

    def _end_round(self) -> None:
        state, evidence, hyper = self.state, self._evidence, self._hyper
        model, optimum = evidence.around(self.point.params, hyper)
        found, best = evidence.logarithm(model, optimum, hyper), state.best
        gain = found - best.evidence if best else math.inf
        if self._is_gain(gain) or not best:
            best = Best(state.params, state.priors, state.noises, found)
        stale = 0 if gain > _GAIN * evidence.targets else state.stale + 1
        state = replace(state, steps=0, rounds=state.rounds + 1, stale=stale, best=best)
        if state.has_ended:  # A late round may have diverged.
            self._go_to(replace(state, params=best.params, priors=best.priors, noises=best.noises))
        else:
            self._go_to(state, evidence.tuned(model, optimum, hyper))

    def posterior(self, params: Array) -> dict[str, Array]:
        if not self.state.best:  # No round has learnt the hyperparameters on these rows.
            self._settle()
        evidence, hyper, trainable = self._evidence, self._hyper, self._given.trainable
        units, outputs = evidence.units, self._net.n_outputs
        model, optimum = evidence.around(trainable.part(units.standardised(params)), hyper)
        determined, deviation, noises = model.determined().sum(), 1.0, np.zeros(outputs)
        if evidence.has_noise:
            guess = (model.misfit + optimum.penalty) / evidence.targets
            variance = float(evidence.noise(model.misfit, evidence.targets, determined, guess))
            noises = hyper.noises[:outputs] * variance / evidence.strength(hyper)
            if evidence.known is not None:  # Any misfit beyond it is the function's error.
                noises, variance = evidence.known, max(variance, optimum.strength)
            noises = np.where(units.counts[:outputs] > 0, noises, np.nan)
            deviation = float(variance**0.5 * evidence.widening)
            evidence.make_cautious(model, optimum, hyper, deviation)
        on_host = {
            "l2": optimum.penalty / (optimum.params @ optimum.params or 1.0),
            "noise": np.squeeze(np.sqrt(noises) * units.y.spread),
            "effective_parameters": determined,
            "relevance": self._relevance(model),
            "log_evidence": evidence.logarithm(model, optimum, hyper),
        }
        arrays = {name: self._given.device.floats(np.array(v)) for name, v in on_host.items()}
        return arrays | {"params": params} | self._in_user_units(*model.root(deviation))

    def _in_user_units(self, scale: Array, factor: Array) -> dict[str, Array]:
        """A root of the covariance, as `Posterior` holds it."""
        units, whole = self._evidence.units, self._given.trainable.whole
        factor = whole(factor.mT, 0.0)
        if scale is None:
            return {"factor": units.in_user_units(factor, is_change=True).mT}
        return {"factor": factor.mT} | units.scale_and_centre(whole(scale, 0.0))

    def _relevance(self, model: Linearised) -> Array:
        evaluator, net = model.problem.evaluator, model.problem.objective.net
        units = self._evidence.units
        device, xp, squares, count = evaluator.device, evaluator.device.xp, 0.0, 0.0
        for work, tape, batch in evaluator.passes(model.whole):
            used = device.floats(is_used(device, batch))
            of_outputs = (Slopes(work, tape, net.output, k).values for k in range(net.n_outputs))
            squares += xp.stack([xp.sum(each**2 * used, axis=0) for each in of_outputs])
            count += xp.sum(used)
        squares, count = map(HOST.floats, evaluator.comm.sum(device, squares, count))
        mean_squares = np.mean(squares / count / units.y_spread[:, None] ** 2, axis=0)
        return np.sqrt(mean_squares) * units.x_spread


def _require_likelihood(objective: Objective) -> None:
    cost, weight = objective.cost, objective.data.whole.weight
    if cost.name not in LIKELIHOODS:
        raise unexpected("cost", f"one of {LIKELIHOODS} with bayesian=True", repr(cost.name))
    if cost.name != "squared_error" and weight < 1.5:
        expected = f"counts of observations for a Bayesian {cost.name!r}, two or more in all"
        raise unexpected("sample_weight", expected, f"a sum of {weight:g}")
