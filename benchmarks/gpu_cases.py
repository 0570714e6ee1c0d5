"""The cases that `gpu.py` times, and how each contender's process runs them."""

import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import call_cases
import contenders
import numpy as np
from call_cases import SMOOTH, Case, Work
from common import classification
from contenders import WORKLOADS, Workload

SWEEP = {"members": 256, "rate": tuple(np.geomspace(1e-4, 1e-2, 256).tolist()), "epochs": 4}
# Enough for a run of about 0.1 s or more. Ours includes the few ms that `train` takes to record.
EPOCHS = {"tiny": 16, "table": 16, "image": 16, "wide": 32, "huge": 4}
CALLS = call_cases.CASES
CASES: dict[str, Workload | Case] = {
    **{f"step, {name}": WORKLOADS[name]._replace(epochs=n) for name, n in EPOCHS.items()},
    **{f"sweep of 256, {name}": WORKLOADS[name]._replace(**SWEEP) for name in ("tiny", "table")},
    "predict one row": CALLS["predict one row"][0],
    "predict 20,000 rows": CALLS["predict many rows"][1],
    "gradient, small": CALLS["value_and_gradient"][0],
    "gradient, large": CALLS["value_and_gradient"][1],
    "Jacobian, large": CALLS["jacobian by inputs"][1],
    "Jacobian, 300 outputs": CALLS["jacobian, many outputs"][1],
    "Hessian product, large": CALLS["hvp"][1],
    "L-BFGS step, small": CALLS["L-BFGS step"][0],
    "L-BFGS step, large": CALLS["L-BFGS step"][1],
    "LM step, small": CALLS["LM step"][0],
    "LM step, large": Case("lm", (8, 40, 40, 1), 10_000, steps=8, **SMOOTH),
    "own loop step": CALLS["own loop"][0],
    "estimator, fit 50,000 rows": Case("fit", (20, 3), 50_000),
    "estimator, 100,000 probabilities": Case("predict_proba", (20, 3), 100_000),
}


class Timed(NamedTuple):
    first: Work  # It compiles, and may be shorter than `work`.
    work: Work  # It returns when its result is ready.
    steps: Callable[[], int] = lambda: 1  # In the last call of `work`.


class Library:
    """A contender in its own process. Making one raises if it cannot use the device."""

    cases: tuple[str, ...]  # How the names of those that it enters begin.
    processes = 1  # That compile at once, on 16 cores.
    version = ""
    training: Callable[..., Any]  # As in contenders.py.
    calls: Callable[..., call_cases.Contender]

    def __init__(self, device: str, is_toy: bool) -> None:
        self.device, self.is_toy = device, is_toy

    def precision(self, name: str) -> AbstractContextManager[object]:
        raise NotImplementedError

    def wait(self) -> None:
        """For the device, unless the calls do that themselves."""

    def timed(self, case: Workload | Case) -> Timed:
        if isinstance(case, Workload):
            x, y = classification(case.steps * case.batch, case.sizes[0], case.sizes[-1])
            fit, steps = self.training(case, x, y, self.device)[0], case.epochs * case.steps
            return Timed(partial(fit, 1), partial(fit, case.epochs), lambda: steps)
        own, wait = self.calls(case, "float32", self.device), self.wait
        call = getattr(own, case.call)()[-1]  # The last way has the fewest kernels and copies.

        def work() -> None:
            call()
            wait()

        return Timed(work, work, lambda: own.steps)


class Ours(Library):
    cases, processes = ("",), 3
    training = staticmethod(contenders.ours)
    fitted: Any = None

    def __init__(self, device: str, is_toy: bool) -> None:
        super().__init__(device, is_toy)
        import nn_xp as nn

        self.move = partial(nn.to_device, name=device)
        if device != "cpu":
            import cupy

            cupy.cuda.Device(int(device.partition(":")[2])).use()
            self.wait, self.version = (
                cupy.cuda.runtime.deviceSynchronize,
                f"CuPy {cupy.__version__}",
            )
        self.move([0.0])

    def precision(self, name: str) -> AbstractContextManager[object]:
        import nn_xp as nn

        return nn.matmul_precision(name)

    def calls(self, *arguments: Any) -> call_cases.Contender:
        import calls

        own = calls.Ours(*arguments)
        own.x, own.y, own.params = map(self.move, (own.x, own.y, own.params))
        return own

    def timed(self, case: Workload | Case) -> Timed:
        if isinstance(case, Workload) or case.call not in ("fit", "predict_proba"):
            return super().timed(case)
        from nn_xp.sklearn import MLPClassifier

        x, y = classification(case.rows, *case.sizes)
        toy = {"hidden_layer_sizes": (4,), "max_iter": 2} if self.is_toy else {}

        def fit(**options: Any) -> None:
            model = MLPClassifier(device=self.device, random_state=0, **toy | options)
            self.fitted = model.fit(x[:50_000], y[:50_000])

        if case.call == "fit":  # On the CPU, a second whole fit would take too long.
            return Timed(partial(fit, max_iter=2) if self.device == "cpu" else fit, fit)
        if self.fitted is None:
            fit()
        predict = partial(self.fitted.predict_proba, x)
        return Timed(predict, predict)


class OursOnCpu(Ours):
    cases, processes = ("estimator",), 1

    def __init__(self, device: str, is_toy: bool) -> None:
        super().__init__("cpu", is_toy)


class Floor(Ours):
    cases, processes = ("step, wide", "step, huge"), 1

    def precision(self, name: str) -> AbstractContextManager[object]:
        self.is_tf32 = name == "tf32"
        return nullcontext()

    def timed(self, case: Workload) -> Timed:
        """A step's matrix products alone, as a graph so that their launches do not count."""
        import cupy
        from nvmath.bindings import cublas

        products = contenders.step_products(case, self.device)
        stream, handle, workspace = cupy.cuda.Stream(), cublas.create(), cupy.empty(2**25, "u1")
        cublas.set_stream(handle, stream.ptr)
        cublas.set_workspace(handle, workspace.data.ptr, workspace.nbytes)
        if self.is_tf32:
            cublas.set_math_mode(handle, cublas.Math.TF32_TENSOR_OP_MATH)
        one, zero = np.ones(1, np.float32), np.zeros(1, np.float32)

        def step() -> None:
            for left, right, out in products:  # cuBLAS is column-major, so the factors swap.
                flips = [int(not each.flags.c_contiguous) for each in (right, left)]
                a, b, c = ((each.data.ptr, max(each.strides) // 4) for each in (right, left, out))
                sizes = *out.shape[::-1], len(right)
                cublas.sgemm(handle, *flips, *sizes, one.ctypes.data, *a, *b, zero.ctypes.data, *c)

        step()  # cuBLAS loads its kernels outside the capture.
        stream.begin_capture()
        step()
        graph = stream.end_capture()

        def work(kept: object = (products, workspace)) -> None:
            for _ in range(case.steps):
                graph.launch(stream)
            stream.synchronize()

        return Timed(work, work, lambda: case.steps)


class Jax(Library):
    cases = "step", "sweep", "predict", "gradient", "Jacobian", "Hessian", "L-BFGS", "LM", "own"
    processes = 4
    training = staticmethod(contenders.jax)

    def __init__(self, device: str, is_toy: bool) -> None:
        super().__init__(device, is_toy)
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        os.nice(5)  # XLA compiles on every core, which would starve the others' single threads.
        contenders.use_jax(device)
        import jax
        import jax_calls

        self.calls, self.version = jax_calls.Jax, f"JAX {jax.__version__}"

    def precision(self, name: str) -> AbstractContextManager[object]:
        import jax

        return jax.default_matmul_precision("tensorfloat32" if name == "tf32" else "highest")


class GraphedTorch(Library):
    cases = ("step",)
    training = staticmethod(contenders.graphed_pytorch)

    def __init__(self, device: str, is_toy: bool) -> None:
        super().__init__(device, is_toy)
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        warnings.filterwarnings("ignore", r"TensorFloat32 tensor cores|\s*Online softmax")
        import torch

        self.version = f"PyTorch {torch.__version__}"
        if device != "cpu":
            torch.zeros(1, device=device)  # Of the ways to fail without CUDA, it says most.
            torch.cuda.set_device(device)
            self.wait = torch.cuda.current_stream().synchronize

    def precision(self, name: str) -> AbstractContextManager[object]:
        import torch

        torch.set_float32_matmul_precision("high" if name == "tf32" else "highest")
        return nullcontext()


class CompiledTorch(GraphedTorch):
    cases, processes = ("step", "sweep", "predict", "gradient", "L-BFGS", "own"), 7

    def __init__(self, device: str, is_toy: bool) -> None:
        super().__init__(device, is_toy)
        import torch_calls

        self.training, self.calls = torch_calls.training, torch_calls.Torch


def toy(case: Workload | Case) -> Workload | Case:
    sizes = tuple(min(size, 6) for size in case.sizes)
    if isinstance(case, Case):
        return case._replace(sizes=sizes, rows=min(case.rows, 60), steps=min(case.steps, 2))
    return Workload(sizes, 4, 3, 2, *((2, (1e-3, 1e-2)) if case.members else ()))
