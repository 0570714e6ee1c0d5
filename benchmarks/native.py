"""What the native step costs to start, how it shares a machine, and its product beside BLAS's."""

import json
import os
import signal
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from common import alternate, classification, hardware, in_process, print_table, seconds
from contenders import WORKLOADS, ours

ROUNDS = 5
# Rows, inputs and outputs of a thread's share of a layer.
LAYERS = [(32, 32, 32), (100, 128, 64), (64, 784, 256), (256, 1024, 1024), (1024, 2048, 2048)]


def first_fit() -> float:
    """Import nn_xp and llvmlite, compile the step of `table`, and run it once."""
    work = WORKLOADS["table"]
    x, y = classification(work.batch, work.sizes[0], work.sizes[-1])
    return seconds(lambda: ours(work, x, y, "cpu")[0](1))


def their_import() -> float:
    return seconds(lambda: __import__("sklearn.neural_network"))


def one_fit(name: str) -> float:
    if name == "estimator":
        from nn_xp.sklearn import MLPClassifier

        return seconds(lambda: MLPClassifier(random_state=0).fit(*classification(4000, 20, 3)))
    work = WORKLOADS[name]
    x, y = classification(work.steps * work.batch, work.sizes[0], work.sizes[-1])
    return seconds(lambda: ours(work, x, y, "cpu")[0](2 * work.epochs))


def four_at_once(name: str, **variables: str) -> float:
    with ThreadPoolExecutor(4) as pool:
        fits = [
            pool.submit(in_process, "native.py", "one_fit", name, **variables) for _ in range(4)
        ]
        return max(fit.result() for fit in fits)


def crowding(name: str) -> float:
    pairs = [(four_at_once(name), four_at_once(name, OMP_NUM_THREADS="1")) for _ in range(ROUNDS)]
    return statistics.median(default / single for default, single in pairs)


def answer_to_ctrl_c() -> float:
    work, sent = WORKLOADS["wide"], []
    fit, _ = ours(work, *classification(work.steps * work.batch, 256, 10), "cpu")

    def interrupt() -> None:
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    threading.Timer(2, interrupt).start()
    try:
        fit(10_000)
    except KeyboardInterrupt:
        return time.perf_counter() - sent[0]
    raise AssertionError("the fit ended by itself")


def products() -> list[list[object]]:
    """BLAS's time over ours, for the three products of a layer."""
    from nn_xp.backend import HOST
    from nn_xp.backend.native import NativeEngine

    engine, rng = NativeEngine(HOST.at("float32")), np.random.default_rng(0)

    def ratio(a: np.ndarray, b: np.ndarray) -> float:
        out = engine.buffer((len(a), b.shape[1]))
        replay = engine.record(lambda counter: engine.matmul(a, b, out), (), len(a))
        count = max(1, 10**8 // (out.size * len(b)))
        blas, own = alternate(
            lambda: [np.matmul(a, b, out) for _ in range(count)],
            lambda: replay(0, count),
            rounds=21,
        )
        return blas / own

    rows = []
    for batch, fan_in, fan_out in LAYERS:
        inputs, x = engine.padded_buffer((batch, fan_in))
        x[...] = rng.random(x.shape)
        weights, delta = (engine.copy(rng.random((n, fan_out))) for n in (1 + fan_in, batch))
        pairs = (inputs, weights), (delta, weights[1:].T), (inputs.T, delta)
        rows.append([f"{batch} x {fan_in} x {fan_out}", *(ratio(*pair) for pair in pairs)])
    return rows


def main() -> None:
    print(hardware())
    names = "first_fit", "their_import", "answer_to_ctrl_c"
    rounds = [[in_process("native.py", name) for name in names] for _ in range(ROUNDS)]
    first, theirs, answers = zip(*rounds, strict=True)
    figures = {
        "Seconds to import, compile and take the first step": statistics.median(first),
        "Seconds to import scikit-learn's MLP": statistics.median(theirs),
        "Most seconds to answer Ctrl-C, `wide`": max(answers),
    }
    for name in "table", "image", "estimator":
        figures[f"Four fits at once, over the same with one thread each: {name}"] = crowding(name)
    print_table("The native step", ["", "measured"], figures.items())
    rows = in_process("native.py", "products", OMP_NUM_THREADS="1")
    print_table("BLAS's time over ours, one thread", ["", "forward", "backward", "gradient"], rows)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:]))) if sys.argv[1:] else main()
