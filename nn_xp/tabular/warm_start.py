"""Let a fitted predictor learn levels, words and groups that its first fit lacked."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..backend import Array, to_numpy
from ..fitting.minimizing import minimize
from ..fitting.solvers import LBFGS
from ..network import MLP
from ..objective import Objective
from .encoders.encoding import Role
from .encoders.inputs import Inputs
from .parsing.schema import Schema, Table
from .predictor import Predictor
from .targets import Targets
from .training import with_offsets


def extended(model: Predictor, schema: Schema, table: Table, rows: Array) -> Predictor:
    """The same with a table's new terms. Any new one-hot inputs start with weights of 0."""
    old, net, line = model.encoding, model.result.net, model.line
    new, known = old.extended(table, rows), model.known_groups
    model = replace(model, schema=schema, encoding=new)
    if places := old.one_hot.new_places(new.one_hot):
        assert isinstance(net, MLP)
        first = 1 + sum(old.role_counts[: Role.ONE_HOT]) + len(old.missing.column)
        ends = np.repeat(np.add(places, first) * net.sizes[1], net.sizes[1])
        net = MLP((len(new.roles), *net.sizes[1:]), net.activation, net.output)
        params = np.insert(model.result.params, ends, 0, axis=1)
        if line:  # It has each number again, and no bins.
            first += len(line.low) - len(old.bins.column)
            line = replace(line, weights=np.insert(line.weights, np.add(places, first), 0, axis=1))
        result = replace(model.result, net=net, params=params, state={})
        model = replace(model, line=line, result=result)
    return replace(model, known_groups=known and extended(known, schema, table, rows))


def with_new_levels(
    model: Predictor, inputs: Inputs, targets: Targets, train: Sequence[Array]
) -> Predictor:
    """Fit the linear skip's new one-hot inputs. Networks would forget old levels to learn them."""
    encoding, (net, params) = model.encoding, (model.result.net, model.result.params)
    is_new = ~net.layers(params)[0][:, 1:].any(axis=(0, 2)) & (encoding.roles == Role.ONE_HOT)
    if not (model.line and is_new.any()):
        return model
    places, parts = np.flatnonzero(is_new[encoding.is_plain]), []
    with inputs.device.active():
        for block in map(inputs.block, inputs.slices(params.size // net.n_inputs)):
            logits = model.forward(block, inputs.device.floats(params)).logits
            parts.append((to_numpy(block.plain())[:, places], to_numpy(logits).copy()))
    x, logits = (np.concat(each, axis=-2) for each in zip(*parts, strict=True))
    linear = MLP((len(places), net.n_outputs), output=net.output)
    objective = Objective(linear, x, targets.y, targets.cost, 0.1, sample_weight=targets.weights)
    rows, weights = np.resize(train, (len(params), len(train[0]))), model.line.weights.copy()
    objective = with_offsets(objective, logits).subset(rows)
    start = np.zeros((len(rows), linear.n_params))
    result = minimize(objective, start, LBFGS(), max_steps=30, progress=False)
    (found,) = linear.layers(result.params)
    weights[:, 1 + len(model.line.low) + places] += (found[:, 1:] + found[:, :1])[: len(weights)]
    return replace(model, line=replace(model.line, weights=weights))
