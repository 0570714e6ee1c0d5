"""The GPU benchmark, at toy sizes."""

import importlib
import json
import subprocess
import sys

import pytest
from helpers import ROOT, run_python

BENCHMARKS = ROOT / "benchmarks"
# The benchmark with peers that go wrong. Its workers import this script too.
UNRELIABLE = """
import os, time
import gpu, gpu_cases

class Missing(gpu_cases.Ours):
    def __init__(self, *arguments):
        raise ImportError("not here")

class Unreliable(gpu_cases.Ours):
    def timed(self, case):
        if case.call == "value_and_gradient":
            raise ValueError("no gradient")
        if case.call == "own_loop":
            os._exit(3)
        if case.call == "lm":
            return gpu_cases.Timed(int, lambda: time.sleep(600))
        return super().timed(case)

gpu.CONTENDERS = {"nn_xp": gpu_cases.Ours, "absent": Missing, "flaky": Unreliable}
gpu.SECONDS_TO_HANG, os.cpu_count = 8, lambda: 1
if __name__ == "__main__":
    gpu.main()
"""


def test_the_gpu_benchmark_runs_to_its_end(emulator, tmp_path):
    pytest.importorskip("sklearn")
    raw = tmp_path / "raw.json"
    options = "--device", "cuda:1", "--json", raw, "--skip", "JAX", "torch"
    output = run_python(BENCHMARKS / "gpu.py", *options)
    found = json.loads(raw.read_text())["contenders"]
    assert [len(found[label]["cases"]) for label in ("nn_xp", "floor", "CPU")] == [21, 2, 2]
    for name, entry in found["nn_xp"]["cases"].items():
        assert min(entry["time"]["exact"], entry["time"]["tf32"]) > 0
        assert f"| {name} |" in output
    assert "failed" not in output


def test_a_peer_that_is_missing_fails_or_hangs_stops_nothing(tmp_path):
    script, raw = tmp_path / "unreliable.py", tmp_path / "raw.json"
    script.write_text(f"import sys; sys.path.insert(0, {str(BENCHMARKS)!r})\n{UNRELIABLE}")
    cases = "one row", "gradient, small", "LM step, small", "own loop"
    output = run_python(script, "--device", "cpu", "--toy", "--json", raw, "--cases", *cases)
    assert "absent is left out: ImportError: not here" in output
    assert "flaky, gradient, small: ValueError: no gradient" in output
    assert "flaky, own loop step: its process ended with code 3" in output
    assert "flaky, LM step, small: no answer by the deadline" in output
    assert "time" in json.loads(raw.read_text())["contenders"]["flaky"]["cases"]["predict one row"]


def test_the_emulators_times_are_not_written(emulator, tmp_path):
    command = [sys.executable, BENCHMARKS / "gpu.py", "--write", tmp_path / "page.md"]
    assert "needs a physical GPU" in subprocess.run(command, capture_output=True, text=True).stderr


def test_the_table_replaces_what_is_between_the_markers(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    gpu, page = importlib.import_module("gpu"), tmp_path / "page.md"
    found = {
        label: {"version": "", "cases": {"step, tiny": {"time": {"exact": time, "tf32": time / 2}}}}
        for label, time in (("nn_xp", 2e-5), ("JAX", 5e-5))
    }
    monkeypatch.setattr(gpu, "measure", lambda *_: found)
    monkeypatch.setattr(gpu, "find_spec", lambda _: None)
    page.write_text("Before\n<!-- benchmark -->\nStale\n<!-- /benchmark -->\nAfter\n")
    gpu.main(["--cases", "step, tiny", "--write", str(page)])
    text = page.read_text(encoding="utf-8")
    assert text.startswith("Before\n<!-- benchmark -->\n")
    assert text.endswith("| 20.0 µs | 2.50 |  | 10.0 µs | 2.50 |  |\n<!-- /benchmark -->\nAfter\n")
    assert "Stale" not in text
