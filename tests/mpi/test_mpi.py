"""Three real ranks with uneven shards, under a time limit."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import ROOT

MPIEXEC = shutil.which(
    "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
)
pytestmark = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="no MPI")


def ranks(*arguments, script=ROOT / "tests" / "mpi" / "mpi_ranks.py", **options):
    command = [MPIEXEC, "-n", "3", sys.executable, script, *arguments]
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": path}
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=240, env=environment, **options
    )
    if "detected an attempt to run as root" in done.stderr:
        pytest.skip("Open MPI does not run as root")
    return done


def assert_finished(done):
    assert (done.returncode, done.stdout.count("finished")) == (0, 3), done.stderr


@pytest.mark.parametrize("name", ["evaluations", "solvers", "equations", "training"])
def test_ranks_agree_with_one_process(name):
    assert_finished(ranks(name))


def test_ranks_may_finalize_mpi_themselves():
    assert_finished(ranks("finalizing"))


def test_a_checkpoint_knows_the_rows_of_all_ranks(tmp_path):
    done = ranks("other_rows", tmp_path)
    assert done.returncode != 0
    assert "went on" in done.stdout
    assert "other training targets" in done.stderr


def test_each_rank_touches_its_own_gpu_alone(gpu):
    assert_finished(ranks("on_gpus"))


def test_one_rank_writes_and_shows_progress(tmp_path):
    done = ranks("one_writer", tmp_path)
    assert_finished(done)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".rank0.lock", "rank0"]
    assert done.stderr.count(" 0/3 epochs") == 1


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("bad data", "x: expected finite numbers, found NaN"),
        ("caught", "the disk is gone"),
        ("exit", "rank 1 exited"),
        ("early exit", "no such shard"),
        ("finalize", "rank 1 exited or finalized MPI"),
        ("other dropout", "dropout: expected the same on every rank"),
        ("other shuffle", "shuffle: expected the same on every rank"),
        ("other validation", "validation: expected the same on every rank"),
        ("other seed", "seed: expected the same on every rank"),
        ("lone call", "out of step"),
        ("other params", "out of step"),
        ("other cost", "cost: expected the same on every rank"),
        ("other rates", "rates: expected the same on every rank"),
        ("other l2", "l2: expected the same on every rank"),
        ("other epochs", "epochs: expected the same on every rank"),
    ],
)
def test_a_fault_on_one_rank_ends_the_job(how, message):
    done = ranks("fail", how)
    assert done.returncode != 0
    assert message in done.stderr
    assert "finished" not in done.stdout


def test_the_example(tmp_path):
    done = ranks(script=ROOT / "examples" / "sharded.py", cwd=tmp_path)
    assert (done.returncode, done.stdout.count("Result(iterations=20")) == (0, 1), done.stderr
