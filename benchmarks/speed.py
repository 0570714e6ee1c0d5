"""Time float32 Adam training beside scikit-learn, PyTorch, JAX and the bare matrix products."""

import argparse
import math
import statistics
from importlib.util import find_spec

import gpu
from common import hardware, in_process, print_table
from contenders import TITLES, WORKLOADS

# The label, the function in contenders.py, and the module that it needs.
OURS, PLAIN, EARLIER = "nn_xp", "nn_xp without `fast`", "the earlier nn_xp"
CONTENDERS = [
    (OURS, "ours", "nn_xp"),
    (PLAIN, "plain", "nn_xp"),
    (EARLIER, "ours", "nn_xp"),
    ("scikit-learn", "sklearn", "sklearn"),
    ("PyTorch", "pytorch", "torch"),
    ("JAX", "jax", "jax"),
    ("floor", "floor", "nn_xp"),
]
COLOURS = {OURS: "#1f6fb4", "JAX": "#9aa5ad", "PyTorch": "#9aa5ad", "scikit-learn": "#9aa5ad"}
OURS_ALONE = ["stack", "online"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="with a GPU, it runs gpu.py")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+")
    parser.add_argument("--skip", nargs="+", default=[], help="contenders to leave out, by label")
    parser.add_argument("--earlier", help="a checkout of another version, to time as well")
    parser.add_argument("--picture", help="where to save the chart of a step's time")
    options = parser.parse_args()
    if options.device != "cpu":
        cases = options.workloads or []
        gpu.main(["--device", options.device, "--skip", *options.skip, "--cases", *cases])
        return
    print(hardware())
    main_ones = ["tiny", "table", "image", "wide"]
    workloads = options.workloads or [*main_ones, "uneven", "table x10", *OURS_ALONE]
    skipped = options.skip + [EARLIER] * (not options.earlier)
    entered = [each for each in CONTENDERS if find_spec(each[2]) and each[0] not in skipped]

    runs: dict[tuple[str, str], list[dict[str, float]]] = {}
    for _ in range(options.rounds):
        for workload in workloads:
            for label, function, _ in entered:
                if workload in OURS_ALONE and label not in (OURS, PLAIN, EARLIER):
                    continue
                path = {"PYTHONPATH": options.earlier} if label == EARLIER else {}
                run = in_process("contenders.py", function, workload, **path)
                runs.setdefault((label, workload), []).append(run)

    def median(label: str, workload: str, figure: str) -> float:
        figures = [run[figure] for run in runs.get((label, workload), [])]
        return statistics.median(figures or [math.nan])

    labels = [each[0] for each in entered]
    for figure, title in TITLES.items():
        shown = [label for label in labels if label != "floor" or figure == "step"]
        rows = [[label, *(median(label, w, figure) for w in workloads)] for label in shown]
        if figure == "memory":
            rows.append(["the data alone", *(median(labels[0], w, "data") for w in workloads)])
        print_table(title, ["", *workloads], rows)

    rows = []
    for peer in labels[1:]:
        ratios = {w: median(peer, w, "step") / median(labels[0], w, "step") for w in workloads}
        compared = [ratios[w] for w in workloads if w in main_ones]
        rows.append(
            [peer, *ratios.values(), statistics.geometric_mean(compared) if compared else ""]
        )
    header = ["", *workloads, f"geometric mean, {main_ones[0]} to {main_ones[-1]}"]
    print_table(f"Their time over that of {labels[0]}, which is faster above 1", header, rows)
    if options.picture:
        drawn = [label for label in COLOURS if label in labels]
        steps = {label: [median(label, w, "step") for w in main_ones] for label in drawn}
        draw(steps, main_ones, options.picture)


def draw(steps: dict[str, list[float]], workloads: list[str], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.3), layout="constrained")
    figure.suptitle("Time of a training step, over that of nn_xp. Shorter is faster")
    for place, ax in enumerate(figure.subplots(1, len(workloads), sharey=True)):
        work, ours = WORKLOADS[workloads[place]], steps[OURS][place]
        ratios = [times[place] / ours for times in steps.values()]
        bars = ax.barh(list(steps), ratios, color=[COLOURS[label] for label in steps])
        ax.bar_label(bars, fmt="%.1f", padding=3)
        sizes = "-".join(map(str, work.sizes))
        ax.set_title(f"{sizes}, batch {work.batch}\nnn_xp: {ours:,.0f} µs", fontsize=10)
        ax.set(xticks=[], xlim=(0, 1.2 * max(ratios)), ylim=(len(steps) - 0.5, -0.5))
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
