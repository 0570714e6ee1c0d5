"""Runs each test that takes `on` over the array libraries, devices and float types found here."""

import importlib
import os
import re
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import numpy as np
import pytest

import nn_xp as nn
from nn_xp.backend import device_of, passes, to_numpy
from nn_xp.fitting.epochs import IDLE

os.environ["SCIPY_ARRAY_API"] = "1"  # Without it, scikit-learn skips its array-API checks.
os.environ["MPLBACKEND"] = "Agg"
os.environ.setdefault("JAX_PLATFORMS", "cpu")  # JAX would claim most of a GPU's memory.
# JAX compiles each tiny operation, twice as fast so. Another version may abort on these flags.
if find_spec("jaxlib") and version("jaxlib").startswith("0.10."):
    flags = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)

NO_GRAPH = "the step runs without a CUDA graph"
# A test, or a whole file, that imports one of these is skipped where it is missing.
OPTIONAL = {
    *("hypothesis", "llvmlite", "matplotlib", "ndonnx", "onnx", "onnxruntime", "pandas"),
    *("polars", "scipy", "shap", "sklearn", "spox", "threadpoolctl"),
}

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        max_examples=10,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
    settings.load_profile("quick")


@contextmanager
def skipping_what_is_not_installed():
    try:
        yield
    except Exception as error:
        # The message is matched, since the import may have failed in a subprocess.
        for name in OPTIONAL & set(re.findall(r"No module named '(\w+)", str(error))):
            if not find_spec(name):
                pytest.skip(f"{name} is not installed", allow_module_level=True)
        raise


class Module(pytest.Module):
    def collect(self):
        with skipping_what_is_not_installed():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_what_is_not_installed():
        return (yield)


pytest_runtest_setup = pytest_runtest_call


@dataclass(frozen=True)
class Place:
    """Called with values, it gives an array of one library, device and float type."""

    library: str
    device: Any = None
    precision: str = "float64"
    is_plain: bool = False  # NumPy as it is without the extra `fast`.

    def __str__(self):
        if self.is_plain:
            return f"plain-{self.precision}"
        return "-".join(filter(None, [self.library, self.device, self.precision]))

    def __call__(self, values):
        array = np.array(values)
        if array.dtype.kind == "f":
            array = array.astype(self.precision)
        if self.library == "numpy":
            array.flags.writeable = False  # So that a change to a caller's array raises.
            return array
        if self.library == "cupy":
            return nn.to_device(array, self.device)
        if self.library == "strict":
            xp = importlib.import_module("array_api_strict")
            return xp.asarray(array, device=xp.Device(self.device))
        if self.library == "jax":
            jax = importlib.import_module("jax")
            jax.config.update("jax_enable_x64", True)
            return jax.numpy.asarray(array)
        return importlib.import_module("torch").asarray(array)

    def get(self, array):
        """The values of a result, which must be in this place and float type."""
        like = self(0.0)
        assert device_of(array).place == device_of(like).place
        assert array.dtype == like.dtype
        return to_numpy(array)

    def tol(self, float64, float32):
        return float64 if self.precision == "float64" else float32

    def assert_close(self, array, expected, float64=1e-10, float32=2e-5):
        tol, found = self.tol(float64, float32), self.get(array)
        assert found.shape == np.shape(expected)
        np.testing.assert_allclose(found, expected, rtol=tol, atol=tol, equal_nan=False)


@cache
def gpus():
    usable = []
    for name in nn.devices()[1:]:
        with suppress(RuntimeError):  # Such as a GPU that another user holds alone.
            nn.to_device([0.0], name)
            usable.append(name)
    return usable


def why_no_gpu():
    with pytest.raises(RuntimeError) as caught:
        nn.to_device([0.0], "cuda")
    return str(caught.value)


def places(libraries):
    found = [("numpy", None), *(("cupy", name) for name in gpus()), ("strict", "device1")]
    found += [(library, None) for library in ("torch", "jax") if find_spec(library)]
    every = [Place(*each, precision) for each in found for precision in ("float32", "float64")]
    every += [Place("numpy", None, precision, True) for precision in ("float32", "float64")]
    every.append(Place("strict", "no_float64", "float32"))
    chosen = [pytest.param(each, id=str(each)) for each in every if each.library in libraries]
    return chosen + (no_gpu() if "cupy" in libraries else [])


def no_gpu():
    return [] if gpus() else [pytest.param(None, id="cupy", marks=pytest.mark.skip("no GPU"))]


@pytest.fixture(autouse=True)
def _without_recordings_of_other_tests():
    IDLE.clear()


@pytest.fixture(autouse=True)
def _hide_llvmlite_from_plain_numpy(request):
    on = getattr(request.node, "callspec", None) and request.node.callspec.params.get("on")
    with pytest.MonkeyPatch.context() as patch:
        if on and on.is_plain:
            patch.setitem(sys.modules, "llvmlite", None)
            patch.setattr(passes, "_kept", {})
        yield


@pytest.fixture
def emulator():
    """`cupy_on_cpu`, which runs CuPy without a GPU and counts what it is asked to do."""
    return pytest.importorskip("cupy_on_cpu", reason="it takes the emulator's counts")


@pytest.fixture
def only_cublas(gpu, monkeypatch):
    """Even small products go where large ones do."""
    from nn_xp.backend.cuda import products

    monkeypatch.setattr(products, "_MOST_FUSED_WEIGHTS", 0)
    monkeypatch.setattr(products, "_MOST_TILED_WORK", 2**14)
    monkeypatch.setattr(passes, "_kept", {})


def pytest_addoption(parser):
    reason = "fail if no GPU is usable, or if a step cannot run as a CUDA graph"
    parser.addoption("--require-gpu", action="store_true", help=reason)


def pytest_configure(config):
    config.addinivalue_line("markers", "libraries(*names): run `on` over these libraries alone")
    if not config.getoption("--require-gpu"):
        config.addinivalue_line("filterwarnings", f"default:{NO_GRAPH}")
    elif not gpus():
        raise pytest.UsageError(f"--require-gpu: {why_no_gpu()}")
    else:  # Warnings are errors here, and this one is in the processes that tests start too.
        os.environ["PYTHONWARNINGS"] = f"error:{NO_GRAPH}"


def pytest_report_header():
    optional = ("torch", "jax", "llvmlite", "mpi4py")
    return [
        f"devices: {', '.join(nn.devices())}" + ("" if gpus() else f" ({why_no_gpu()})"),
        f"found: {', '.join(['numpy', 'array-api-strict', *filter(find_spec, optional)])}",
    ]


def pytest_generate_tests(metafunc):
    if "on" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("libraries")
        every = ("numpy", "cupy", "strict", "torch", "jax")
        metafunc.parametrize("on", places(marker.args if marker else every))
    if "gpu" in metafunc.fixturenames:
        cases = [pytest.param(name, id=f"cupy-{name}") for name in gpus()]
        metafunc.parametrize("gpu", cases + no_gpu())
