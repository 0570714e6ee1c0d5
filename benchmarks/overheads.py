"""Calls that Python's own speed decides, timed in turns in one process.

On a shared machine such calls vary almost twofold from process to process, and far less in pairs.
"""

import argparse
import importlib.util
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import classification, hardware, print_table, seconds
from contenders import WORKLOADS, ours, pytorch

import nn_xp as nn


def paired(first: Callable[[], object], second: Callable[[], object], rounds: int) -> float:
    return statistics.median(seconds(first) / seconds(second) for _ in range(rounds))


def one_row(name: str) -> float:
    work = WORKLOADS[name]
    x, y = classification(work.batch, work.sizes[0], work.sizes[-1])

    def often(contender: Any) -> Callable[[], object]:
        predict = contender(work, x, y, "cpu")[1]
        return lambda: [predict() for _ in range(1000)]

    return paired(often(pytorch), often(ours), rounds=21)


def other_version(folder: Path) -> Any:
    spec = importlib.util.spec_from_file_location("earlier", folder / "nn_xp" / "__init__.py")
    sys.modules["earlier"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def epoch(library: Any, name: str) -> Callable[[], object]:
    work = WORKLOADS[name]
    x, y = classification(work.steps // 5 * work.batch, work.sizes[0], work.sizes[-1])
    net = library.MLP(work.sizes, "relu", "softmax")
    start = library.Objective(net, x, y), net.init(0, x, work.members), library.Adam()
    return lambda: library.train(*start, epochs=1, batch_size=work.batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--earlier", type=Path, help="a checkout of another version")
    options, names = parser.parse_args(), ["tiny", "table", "image", "wide"]
    print(hardware())
    rows = []
    if options.earlier:
        sys.modules["llvmlite"] = None  # Numba needs it too.
        earlier = other_version(options.earlier)
        ratios = [paired(epoch(earlier, name), epoch(nn, name), rounds=41) for name in names]
        rows.append(["The earlier version: an epoch without `fast`", *ratios])
    rows.append(["PyTorch: predicting one row", *map(one_row, names)])
    print_table("Their time over ours", ["", *names], rows)


if __name__ == "__main__":
    main()
