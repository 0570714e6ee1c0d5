import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import problem, run_python

import nn_xp as nn

RUN = """
import sys, numpy as np, nn_xp as nn
x = np.random.default_rng(0).normal(size=(2000, 5))
net, checkpoint = nn.MLP((5, 30, 1)), nn.Checkpoint(sys.argv[1], seconds=float(sys.argv[2]))
start = checkpoint.resume(net, net.init(0))
nn.train(
    nn.Objective(net, x, np.sin(x.sum(axis=1))), start, nn.Adam(nn.CosineDecay(0.01, 150)),
    epochs=150 - start.iterations, batch_size=32, dropout=0.1, validation=0.1,
    checkpoint=checkpoint, callback=lambda result: print(result.iterations, flush=True),
)
"""


def stop_after(epochs, how, delay, *arguments):
    """Send a signal to a real run, and return its exit code and the last epoch that it reported."""
    command = [sys.executable, "-c", RUN, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        lines = [process.stdout.readline() for _ in range(epochs)]
        time.sleep(delay)
        process.send_signal(how)
        lines += process.stdout.readlines()
    return process.returncode, int(lines[-1])


@pytest.mark.skipif(os.name != "posix", reason="POSIX signals")
def test_a_killed_or_interrupted_run_ends_where_the_unbroken_one_does(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    run_python("-c", RUN, whole, 1000)
    for delay in 0, 0.002, 0.005, 0.011:
        assert stop_after(3, signal.SIGKILL, delay, broken, 0)[0] == -signal.SIGKILL
        assert nn.load_result(broken).stopped is nn.Stop.RUNNING

    code, finished = stop_after(5, signal.SIGINT, 0, broken, 1000)
    assert code == -signal.SIGINT
    assert nn.load_result(broken).stopped is nn.Stop.INTERRUPTED
    assert finished <= nn.load_result(broken).iterations < 150

    run_python("-c", RUN, broken, 1000)
    found, expected = nn.load_result(broken), nn.load_result(whole)
    assert found.iterations == 150
    np.testing.assert_equal(
        (found.params, found.state, found.history),
        (expected.params, expected.state, expected.history),
    )


def test_ctrl_c_carries_the_finished_epochs(on):
    net, params, x, y, _ = problem()
    objective = nn.Objective(net, on(x), on(y))

    def rate(epoch):
        if epoch > 2:
            raise KeyboardInterrupt
        return 0.01

    with pytest.raises(KeyboardInterrupt) as caught:
        nn.train(objective, on(params), nn.Adam(rate), epochs=5, batch_size=4)
    found = nn.train(objective, caught.value.result, nn.Adam(0.01), epochs=3, batch_size=4)
    expected = nn.train(objective, on(params), nn.Adam(0.01), epochs=5, batch_size=4)
    np.testing.assert_array_equal(on.get(found.params), on.get(expected.params))


def test_a_checkpoint_resumes_on_the_device_of_the_parameters(on, tmp_path):
    net, params, x, y, _ = problem()
    checkpoint, objective = nn.Checkpoint(tmp_path / "run"), nn.Objective(net, on(x), on(y))
    for _ in range(2):
        start = checkpoint.resume(net, on(params))
        result = nn.minimize(objective, start, nn.LBFGS(), max_steps=2, checkpoint=checkpoint)
    on.assert_close(
        result.params, on.get(nn.minimize(objective, on(params), nn.LBFGS(), max_steps=4).params)
    )
    other = nn.MLP((3, 2))
    with pytest.raises(ValueError, match=r"expected a run of MLP\(\(3, 2\)"):
        checkpoint.resume(other, other.init(0))


def test_any_exception_keeps_the_finished_epochs(tmp_path):
    net, params, x, y, _ = problem()
    checkpoint = nn.Checkpoint(tmp_path / "run")
    optimizer = nn.SGD(lambda epoch: 0.01 if epoch < 4 else 1e200)
    with pytest.raises(nn.DivergenceError) as caught:
        nn.train(
            nn.Objective(net, x, y),
            params,
            optimizer,
            epochs=9,
            batch_size=4,
            checkpoint=checkpoint,
        )
    assert caught.value.result.iterations == checkpoint.resume(net, params).iterations == 4

    with pytest.raises(FileExistsError, match="would overwrite another"):
        nn.train(nn.Objective(net, x, y), params, nn.Adam(), epochs=1, checkpoint=checkpoint)
    other = nn.train(nn.Objective(net, x, y), params, nn.Adam(), epochs=9)
    with pytest.raises(FileExistsError, match="would overwrite another"):
        nn.train(nn.Objective(net, x, y), other, nn.Adam(), epochs=1, checkpoint=checkpoint)
    assert checkpoint.resume(net, params).iterations == 4
