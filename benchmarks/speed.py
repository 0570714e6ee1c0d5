"""Time float32 Adam training beside scikit-learn, PyTorch, JAX and the bare matrix products."""

import argparse
import statistics
from importlib.util import find_spec

from common import hardware, in_process, print_table

import nn_xp as nn

# The label, the function in contenders.py, the module that it needs, and NN_XP_NUMBA.
CONTENDERS = [
    ("nn_xp", "ours", "nn_xp", "never"),
    ("nn_xp[fast]", "ours", "numba", "always"),
    ("scikit-learn", "sklearn", "sklearn", "never"),
    ("PyTorch", "pytorch", "torch", "never"),
    ("JAX", "jax", "jax", "never"),
    ("floor", "floor", "nn_xp", "never"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+")
    parser.add_argument("--skip", nargs="+", default=[], help="contenders to leave out, by label")
    options = parser.parse_args()
    on_gpu = options.device != "cpu"
    print(hardware())
    if on_gpu:
        index = nn.to_device([0.0], options.device).device.id
        import cupy

        print(cupy.cuda.runtime.getDeviceProperties(index)["name"].decode())
    main_ones = ["tiny", "table", "image", "wide", *["huge"] * on_gpu]
    workloads = options.workloads or [*main_ones, "table x10"]
    skipped = options.skip + ["nn_xp[fast]", "scikit-learn"] * on_gpu
    entered = [each for each in CONTENDERS if find_spec(each[2]) and each[0] not in skipped]

    runs: dict[tuple[str, str], list[dict[str, float]]] = {}
    for _ in range(options.rounds):
        for workload in workloads:
            for label, function, _, numba in entered:
                run = in_process(
                    "contenders.py", function, workload, options.device, NN_XP_NUMBA=numba
                )
                runs.setdefault((label, workload), []).append(run)

    def median(label: str, workload: str, figure: str) -> float:
        return statistics.median(run[figure] for run in runs[label, workload])

    labels = [each[0] for each in entered]
    titles = {
        "step": "Microseconds per step",
        "setup": "Extra seconds in the first epoch, which compiles",
        "predict": "Microseconds to predict one row",
        "memory": "Peak resident memory of the process on the host, MB",
    }
    for figure, title in titles.items():
        shown = [label for label in labels if label != "floor" or figure == "step"]
        rows = [[label, *(median(label, w, figure) for w in workloads)] for label in shown]
        if figure == "memory":
            rows.append(["the data alone", *(median(labels[0], w, "data") for w in workloads)])
        print_table(title, ["", *workloads], rows)

    compared = [workload for workload in workloads if workload in main_ones]
    rows = []
    for ours in (label for label in labels if label.startswith("nn_xp")):
        for peer in (label for label in labels if not label.startswith("nn_xp")):
            ratios = [median(peer, w, "step") / median(ours, w, "step") for w in compared]
            means = [statistics.geometric_mean(part or ratios) for part in (ratios, ratios[1:])]
            rows.append([f"{peer} / {ours}", *ratios, *means])
    header = ["", *compared, "geometric mean", f"without {compared[0]}"]
    print_table("The peer's time over ours: above 1, nn_xp is faster", header, rows)


if __name__ == "__main__":
    main()
