"""A fit from top to bottom: parse, split, encode, train, calibrate, assess, freeze."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..backend import Array, is_array, to_numpy
from ..checks import unexpected, warn
from ..result import Result
from . import folds
from .classification import Classification
from .deadline import Deadline
from .encoders.categorical import are_known, with_keys
from .encoders.encoding import Encoding, Role, require_usable_numbers
from .encoders.inputs import Inputs
from .explanations.background import Background
from .explanations.explainer import with_base_value
from .groups import find_keys
from .intervals.calibration import calibrate
from .intervals.sensitivity import collision_variance, unknown_variance
from .linear_skip import LinearModels, LinearSkip
from .pairs import with_differences
from .parsing.schema import Schema, Table
from .parsing.sources import Source
from .predictor import Predictor
from .recipes import RECIPES
from .recipes.recipe import Recipe, has_linear_model
from .recipes.settings import Settings, chosen
from .recurring import recurring_rows
from .regression import Regression
from .report.out_of_fold import assess
from .stacks import in_parts, searched, trained_with_skip, untrained
from .surrogates.choice import with_evidence
from .targets import Targets
from .training import Job, ValidationRows
from .values import ValuePredictor
from .warm_start import extended, with_new_levels

_ROWS_TO_VALIDATE = 20
_TRAINING_SHARE = 0.85  # Of the time that is left when it begins.


class Data(NamedTuple):
    """The arguments of `fit`, checked."""

    source: Source
    y: Array
    weights: Array
    groups: Array = None  # A number from 0 to 1 for each row, which a group's rows share.


class Examples(NamedTuple):
    """The same, parsed."""

    table: Table
    targets: Targets
    groups: Array = None


class Fit:
    """Its methods return a new predictor, and change none that they are given."""

    def __init__(
        self, settings: Settings, task: Classification | Regression, earlier: Result | None = None
    ) -> None:
        """`earlier` is a Gaussian process, whose hyperparameters a warm start begins from."""
        self.settings, self.task, self.recipe = settings, task, RECIPES[settings.solver]
        self._deadline, self._earlier = Deadline.after(settings.time_limit), earlier

    def begin(
        self,
        data: Data,
        codes: Collection[int],
        directions: Array,
        seed: int,
        validates: bool,
        is_stream: bool,
    ) -> tuple[Predictor, Examples]:
        """An untrained predictor, and the data as it reads it.

        `codes` are the declared categories, and `directions` each column's monotonic constraint.
        """
        settings, recipe, task = self.settings, self.recipe, self.task
        head: Any = task.head(data.y, data.weights)
        targets = task.targets(head, data.y, data.weights)
        if not len(rows := targets.used):
            raise unexpected("class_weight", "a weight above zero for some row", "only zeros")

        constrained = set(np.flatnonzero(directions).tolist())
        schema = Schema.inferred(data.source, rows, codes, is_stream, constrained)
        kind = recipe.kind(settings)
        table = schema.read(data.source)
        require_usable_numbers(kind, schema, table)
        # A target encoding is learnt once, from a whole table. One-hot inputs go on learning.
        responses = targets.responses * (recipe.target_encoding and not is_stream)
        has_bins = recipe.piecewise_linear
        encoding = Encoding.fitted(kind, schema, table, rows, has_bins, responses, directions)
        if not len(encoding.roles):
            names = ", ".join(map(schema.name, range(schema.width)))
            raise unexpected("X", "a column to learn from", f"none among {names}")

        if recipe.differences and not is_stream and not encoding.sparse:
            encoding = with_differences(Inputs(encoding, table, "float64"), targets)

        group = None
        if is_stream and kind:
            encoding = encoding.unbounded()
        elif kind and recipe.finds_groups and not encoding.sparse:
            inputs = Inputs(encoding, table, "float64")
            keys, group = find_keys(schema, inputs, targets, data.groups, validates)
            encoding, table = encoding.keyed(keys, responses), with_keys(table, keys)
        if isinstance(task, Regression) and recipe.log_link and kind == "robust" and not is_stream:
            head = task.with_log_link(head, data.y, rows, table.terms)
            targets = task.targets(head, data.y, data.weights)

        net = recipe.network(settings, encoding, targets)
        on_gpu = not is_stream and settings._is_on_gpu(table)
        members = chosen(settings.n_networks, recipe.stack_size(net, encoding, targets, on_gpu))
        result = untrained(recipe, net, encoding, targets, members, seed, is_stream)
        model = task.predictor(schema, encoding, None, result, seed, head)
        model = replace(model, known_groups=model) if group else model
        model = replace(model, background=Background.fitted(schema.layout, table, rows))
        return model, Examples(table, targets, data.groups)

    def resume(
        self, model: Predictor, data: Data, learns_terms: bool
    ) -> tuple[Predictor, Examples]:
        """A fitted predictor, with room for new levels and words if asked, and more data."""
        targets = self.task.targets(model.head, data.y, data.weights)
        targets = targets._replace(output=model.result.net.output.name)
        schema = model.schema.extended(data.source, targets.used) if learns_terms else model.schema
        table = schema.read(data.source)
        require_usable_numbers(model.encoding.kind, schema, table)
        if model.encoding.sparse and is_array(table.numbers):  # It trains on sparse rows.
            from scipy.sparse import csr_array

            table = table._replace(numbers=csr_array(to_numpy(table.numbers)))
        if learns_terms:
            background = Background.fitted(schema.layout, table, targets.used)
            model = replace(extended(model, schema, table, targets.used), background=background)
        return model, Examples(with_keys(table, model.encoding.keys), targets, data.groups)

    def trained(
        self, model: Predictor, data: Examples, given: Examples | None, is_warm: bool
    ) -> Predictor:
        """`given` is the user's validation set."""
        if model.known_groups is None:
            model = self._stack(model, data, given, is_warm, self._deadline)
        else:
            model = self._both_stacks(model, data, given, is_warm)
        return with_base_value(model, data.table, data.targets.used, self.sent)

    def _both_stacks(
        self, model: Predictor, data: Examples, given: Examples | None, is_warm: bool
    ) -> Predictor:
        """One stack validates on whole groups, and another serves the known ones.

        Networks learn a group's level from any column that shows the group, and are then too sure
        of a new one.
        """
        assert model.known_groups
        key = model.encoding.keys[-1]
        groups = key.of_rows(data.table) if data.groups is None else data.groups
        of_new = given and _only(given._replace(groups=key.of_rows(given.table)), known=False)
        new = self._stack(
            model, data._replace(groups=groups), of_new, is_warm, self._deadline.share(0.5)
        )
        of_known = given and _only(given, known=True)
        by_row = data._replace(groups=None)
        known = self._stack(model.known_groups, by_row, of_known, is_warm, self._deadline)
        variance = key.collisions * collision_variance(new, known, data.table, data.targets.used)
        return replace(new, known_groups=replace(known, collision_variance=variance))

    def _stack(
        self,
        model: Predictor,
        data: Examples,
        given: Examples | None,
        is_warm: bool,
        deadline: Deadline,
    ) -> Predictor:
        settings, recipe, (table, targets, groups) = self.settings, self.recipe, data
        members, precision = len(model.result.params), recipe.precision(table)
        model, at_first = replace(model, unknown_variance=None, recurring=None), deadline.left
        validates = bool(given) or recipe.holds_out(settings, len(targets.used))
        size = min(members, recipe.members) if validates and recipe.variants() else members

        # Split.
        if not given and settings.n_iter_no_change and not recipe.holds_out(settings, math.inf):
            found = settings.n_iter_no_change
            raise unexpected("n_iter_no_change", "None without early stopping", found)
        keys = folds.row_keys(Inputs(model.encoding, table, "float64"), targets, groups, model.seed)
        split = None
        if validates and not given:
            splitter = folds.split if groups is None else folds.split_groups
            split = splitter(targets.used, keys, targets.labels, size, settings.validation_fraction)
        if groups is not None and (recipe.uses_evidence or not (split or given)):
            warn("groups has no effect on this fit's uncertainty, as no groups are held out for it")
        train = split.train if split else [targets.used]

        # Encode.
        model, own = _with_target_encoding(model, data, precision, train, keys)
        on_host = Inputs(model.encoding, table, precision, own)
        has_noise = np.all(getattr(self.task, "noise", None))  # Then copies are replicates.
        if _weighs_evidence(recipe, targets) and not (split or has_noise):
            targets = folds.without_copies(targets, on_host)
        sent = self.sent(model, table)
        inputs = on_host if sent is table else Inputs(model.encoding, sent, precision, own)
        held = self._in_turns(model, given, precision, size) if given else None
        if split:
            held = ValidationRows(inputs, targets, split.held, keys, groups is not None)

        # Train.
        job = Job(settings, inputs, targets, split and split.train, held, is_warm)
        skips = linear = None
        if is_warm:
            model = with_new_levels(model, Inputs(model.encoding, table, "float64"), targets, train)
        has_skip = not is_warm and recipe.has_skip(model.encoding, targets, size)
        if has_skip or (held and has_linear_model(model.encoding, targets, size)):
            l2 = chosen(settings.alpha, recipe.l2)
            both = LinearModels(on_host, targets).skips(train, model.is_trend, l2)
            skips, linear = both if has_skip else None, both[1]
        if deadline.is_set:  # What follows training takes about as long as what came before it.
            deadline = Deadline(deadline.share(_TRAINING_SHARE).at - (at_first - deadline.left))
        model = self._networks(model, job, size, skips, deadline)
        inputs = inputs if own is None else Inputs(model.encoding, sent, precision)
        return self._calibrated(model, data, job, inputs, linear)

    def _in_turns(
        self, model: Predictor, given: Examples, precision: str, size: int
    ) -> ValidationRows:
        """The user's validation set. Each row counts once, by `size` members in turn."""
        inputs = Inputs(model.encoding, self.sent(model, given.table), precision)
        used = given.targets.used
        turns = np.resize(used, (size, math.ceil(len(used) / size)))
        keys = folds.row_keys(inputs, given.targets, given.groups, model.seed)
        return ValidationRows(inputs, given.targets, turns, keys, given.groups is not None)

    def _networks(
        self,
        model: Predictor,
        job: Job,
        size: int,
        skips: list[LinearSkip] | None,
        deadline: Deadline,
    ) -> Predictor:
        """Train them in stacks of `size` members."""
        recipe = self.recipe
        if isinstance(self.task, Regression) and _weighs_evidence(recipe, job.targets):
            assert isinstance(model, ValuePredictor)
            networks = partial(trained_with_skip, model, recipe, skips=skips, deadline=deadline)
            job = job._replace(noises=self.task.noises(model.head))
            return with_evidence(model, job, deadline, self._earlier, networks)
        if len(model.result.params) == size:
            return trained_with_skip(model, recipe, job, skips, deadline)
        if job.is_warm:
            return in_parts(model, recipe, job, size, deadline)
        return searched(model, recipe, job, skips, deadline)

    def _calibrated(
        self, model: Predictor, data: Examples, job: Job, inputs: Inputs, linear: LinearSkip | None
    ) -> Predictor:
        """With its uncertainty, its recurring rows and its scores. `inputs` are as in `predict`."""
        held, effects = job.held, None
        if isinstance(model, ValuePredictor) and isinstance(self.task, Regression):
            intervals = None
            if held and not model.result.posterior:
                intervals = calibrate(model, held, data.targets, self.task.loss)
            model = replace(model, intervals=intervals)
        model = replace(model, unknown_variance=unknown_variance(model, inputs, data.targets))
        is_free = model.encoding.kind == "robust" and model.encoding.directions is None
        if held and data.groups is None and self.recipe.recurring_rows and is_free:
            alone, table = replace(model, known_groups=None), inputs.table
            recurring, effects = recurring_rows(alone, table, job.targets, held) or (None, None)
            model = replace(model, recurring=recurring)
        cost = self.task.cost if isinstance(self.task, Regression) else None
        assessment = assess(model, held, data.targets, cost, linear, effects) if held else None
        return replace(model, assessment=assessment)

    def sent(self, model: Predictor, table: Table) -> Table:
        return model.sent(table, partial(self.settings._device_for, table))


def _with_target_encoding(
    model: Predictor, data: Examples, precision: str, train: Sequence[Array], keys: Array
) -> tuple[Predictor, Array]:
    """Also each member's own encodings of the rows, which are cross-fitted; or None."""
    if Role.TARGET not in model.encoding.roles:
        return model, None
    inputs, target = Inputs(model.encoding, data.table, precision), model.encoding.target
    residuals = LinearModels(inputs, data.targets).residuals
    target, own = target.fit_transform(inputs.terms, data.targets, residuals, train, keys)
    if data.groups is not None:
        target = target.for_new_groups(inputs.terms, data.groups, own)
    return replace(model, encoding=replace(model.encoding, target=target)), own


def _weighs_evidence(recipe: Recipe, targets: Targets) -> bool:
    return recipe.uses_evidence and targets.cost == "squared_error"


def _only(given: Examples, known: bool) -> Examples | None:
    """The validation rows of known groups or of new ones, if there are enough."""
    table, targets, _ = given
    weights = targets.weights_of(np.arange(table.length)) * (are_known(table) == known)
    is_enough = np.count_nonzero(weights) >= min(_ROWS_TO_VALIDATE, len(targets.used))
    return given._replace(targets=targets._replace(weights=weights)) if is_enough else None
