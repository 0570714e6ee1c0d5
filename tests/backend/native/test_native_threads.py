"""Threads never change a result, keep to their limits, and get out of the way."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import problem, run_python
from native_helpers import threads

import nn_xp as nn
from nn_xp.backend.native import engine as native_engine
from nn_xp.backend.native import limits
from nn_xp.fitting.epochs import IDLE
from nn_xp.sklearn import MLPRegressor

POSIX = pytest.mark.skipif(os.name != "posix", reason="fork and signals")
CPUS = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
UNLIMITED = {name: value for name, value in os.environ.items() if name not in VARIABLES}
SCRIPT = """
import os, numpy as np, nn_xp as nn
x = np.random.default_rng(0).normal(size=(2048, 100)).astype("f")
net = nn.MLP((100, 256, 256, 1))
def fit(epochs=1, **options):
    objective = nn.Objective(net, x, x[:, 0])
    return nn.train(objective, net.init(0, x), nn.Adam(), epochs=epochs, batch_size=256, **options)
"""


def fit(members=None):
    net, _, x, y, weights = problem("relu", "softmax", sizes=(30, 70, 41, 5), rows=300)
    objective = nn.Objective(net, x.astype("f"), y, l2=0.1, sample_weight=weights)
    options = {
        "batch_size": 47,
        "dropout": 0.1,
        "clip_norm": 1.0,
        "average": 0.9,
        "validation": 0.2,
    }
    start = net.init(0, members=members).astype("f")
    return nn.train(objective, start, nn.Adam(0.01), epochs=5, **options)


@pytest.mark.parametrize("members", [None, 1, 3, 8])
@pytest.mark.parametrize("count", [2, 3, 7])
def test_the_number_of_threads_changes_no_bit(count, members):
    with threads(1):
        alone = fit(members)
    with threads(count):
        shared = fit(members)
    assert shared.engine == f"native code on {count} threads"
    np.testing.assert_equal((shared.state, shared.history), (alone.state, alone.history))


@pytest.mark.parametrize("n_networks", [1, 5])
def test_nor_does_it_in_an_estimator(n_networks):
    x, results = np.random.default_rng(0).normal(size=(400, 6)), []
    for count in 1, 4:
        with threads(count):
            model = MLPRegressor(max_iter=3, n_networks=n_networks, alpha=0.1, random_state=0)
            results.append(model.fit(x, x[:, 0] * x[:, 1]).result_.params)
    np.testing.assert_array_equal(*results)


def test_a_run_needs_none_of_its_helpers(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    expected = fit().params
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with threads(4):
        np.testing.assert_array_equal(fit().params, expected)


def test_runs_in_several_threads_do_not_disturb_each_other():
    with threads(2), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(fit, [None, 2] * 4))
    np.testing.assert_equal([each.params for each in found], [fit().params, fit(2).params] * 4)


def test_helpers_and_buffers_end_with_the_run_and_need_no_garbage_collection(monkeypatch):
    buffers, allocate = weakref.WeakValueDictionary(), native_engine.allocate

    def watched(*arguments):
        array = allocate(*arguments)
        buffers[id(array.base)] = array.base
        return array

    monkeypatch.setattr(native_engine, "allocate", watched)
    gc.collect()
    gc.disable()
    try:
        with threads(3):
            fit()
        IDLE.clear()  # A short run's wait there for the next.
        helpers = [each for each in threading.enumerate() if each.name.startswith("nn_xp")]
        for helper in helpers:
            helper.join(10)
        assert not buffers
    finally:
        gc.enable()
    assert not any(helper.is_alive() for helper in helpers)


@pytest.mark.skipif(len(CPUS) < 2, reason="one CPU, or no affinity")
@pytest.mark.parametrize(
    ("code", "variables", "count"),
    [
        ("", {"OMP_NUM_THREADS": "2"}, "2 threads"),
        ("", {"OMP_NUM_THREADS": "1"}, "1 thread"),
        ("", {"OMP_NUM_THREADS": "1,4"}, "1 thread"),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {}, "1 thread"),
        ("fit(); import threadpoolctl; threadpoolctl.threadpool_limits(1)", {}, "1 thread"),
        (
            "from threadpoolctl import threadpool_limits as at\nwith at(1): fit()\nat(2)",
            {},
            "2 threads",
        ),
    ],
)
def test_limits_are_obeyed(code, variables, count):
    output = run_python("-c", f"{SCRIPT}\n{code}\nprint(fit().engine)", env=UNLIMITED | variables)
    assert output == f"native code on {count}\n"


@POSIX
def test_a_forked_child_trains_even_in_mid_run():
    code = """
expected, children = fit(3).params, []
def fork_once(result):
    if result.iterations == 1:
        children.append(os.fork())
same = np.array_equal(fit(3, callback=fork_once).params, expected)
same = same and np.array_equal(fit(3).params, expected)
if children == [0]:
    raise SystemExit(not same)
print(same, os.waitpid(children[0], 0)[1])
"""
    assert run_python("-c", SCRIPT + code, env=UNLIMITED) == "True 0\n"


@POSIX
def test_a_child_trains_though_another_thread_was_compiling_at_the_fork():
    code = """
import signal, threading, time
def compile_often():
    for rate in np.linspace(0.1, 0.5, 10**4):
        nn.train(nn.Objective(net, x[:2], x[:2, 0]), net.init(0), nn.Adam(), epochs=1, dropout=rate)
        if len(codes) == 5:
            return
codes, thread = [], threading.Thread(target=compile_often)
thread.start()
for _ in range(5):
    time.sleep(0.05)
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit("native" not in fit(dropout=0.05).engine)
    codes.append(os.waitpid(child, 0)[1])
print(codes)
"""
    assert run_python("-c", SCRIPT + code) == "[0, 0, 0, 0, 0]\n"


@POSIX
def test_ctrl_c_is_answered_inside_a_block_of_steps():
    # One block of these steps would take minutes.
    code = """
from nn_xp.backend.native.threads import ThreadPool
play = ThreadPool.play
ThreadPool.play = lambda *arguments: (print("playing", flush=True), play(*arguments))
x, net = np.ones((40_000, 1), "f"), nn.MLP((1, 6000, 6000, 1))
try:
    nn.train(nn.Objective(net, x, x), net.init(0, x), nn.SGD(1e-9), epochs=1, batch_size=40)
except KeyboardInterrupt as error:
    print(error.result.stopped.name)
"""
    command = [sys.executable, "-c", SCRIPT + code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=UNLIMITED) as child:
        try:
            assert child.stdout.readline() == "playing\n"
            time.sleep(0.2)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=20)[0] == "INTERRUPTED\n"
        finally:
            child.kill()


def test_a_process_s_first_fits_may_start_in_many_threads():
    code = """
import gc, threading
from nn_xp.backend.native import compiler, engine as native_engine, replay
def forget(result):  # As a full cache would.
    for cached in compiler.compiled, native_engine._primitive, replay._player:
        cached.cache_clear()
    gc.collect()
def run():
    barrier.wait()
    results.append(fit(3, callback=forget).params)
barrier, results = threading.Barrier(4), []
workers = [threading.Thread(target=run) for _ in range(4)]
[each.start() for each in workers], [each.join() for each in workers]
print(len(results), len({each.tobytes() for each in results}))
"""
    assert run_python("-c", SCRIPT + code, env=UNLIMITED) == "4 1\n"


@pytest.mark.parametrize(
    "start",
    [
        "atexit.register(late)",
        "threading.Thread(target=lambda: (threading.main_thread().join(), late())).start()",
    ],
)
def test_a_first_fit_may_come_after_the_main_thread_has_ended(start, tmp_path):
    code = """
import atexit, threading
def late():
    print(fit(checkpoint=nn.Checkpoint("run"), progress=True).engine)
"""
    output = run_python("-c", SCRIPT + code + start, env=UNLIMITED, cwd=tmp_path)
    assert output.startswith("native code")


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000", "own": "0::/a/b"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_cgroup_s_quota_is_obeyed(files, count, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_cgroup_quotas", limits._cgroup_quotas.__wrapped__)
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delitem(sys.modules, "threadpoolctl", raising=False)
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert limits.allowed_threads() == count
