"""Every public name explains its arguments and has an example, which runs."""

import doctest
import importlib
import inspect
import re
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from helpers import ROOT, run_python

import nn_xp as nn
from nn_xp import sklearn

NAMES = [(module.__name__, name) for module in (nn, sklearn) for name in module.__all__]
# What a run returns. Their fields are explained one by one, and nobody calls them.
RETURNED = (nn.GradientCheck, nn.Posterior, nn.Result, nn.Stop, nn.FormatError, nn.DivergenceError)
REFERENCE = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))


def check(module, name):
    public = getattr(importlib.import_module(module), name)
    assert re.search(rf"^::: {module}\.{name}$", REFERENCE, re.MULTILINE)
    for argument in [] if public in RETURNED else inspect.signature(public).parameters:
        assert re.search(rf"^ +{argument}: \S|`{argument}`", public.__doc__, re.MULTILINE), argument
    assert ">>>" in public.__doc__
    runner = doctest.DocTestRunner(verbose=False)
    for test in doctest.DocTestFinder().find(public, globs={"nn": nn, "np": np}):
        runner.run(test)
    assert runner.tries > runner.failures == 0


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_a_public_name(module, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check(module, name)


@pytest.mark.skipif(not find_spec("mpi4py"), reason="no MPI")
def test_the_names_of_mpi():
    """In a process of its own, since an import starts MPI."""
    assert run_python(__file__).split() == ["ShardedObjective", "local_device"]


if __name__ == "__main__":
    for name in importlib.import_module("nn_xp.mpi").__all__:
        check("nn_xp.mpi", name)
        sys.stdout.write(f"{name}\n")
