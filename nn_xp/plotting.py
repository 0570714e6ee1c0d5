"""The plot of the learning curves. It needs matplotlib, from the extra `plot`."""

from typing import TYPE_CHECKING

import numpy as np

from .result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_history(result: Result, ax: "Axes | None" = None) -> "Axes":
    """Draw the loss and the validation loss of each member, on `ax` or in a new figure."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots()[1]
    for index, (name, losses) in enumerate(result.history.items()):
        lines = ax.plot(np.arange(1, len(losses) + 1), losses, color=f"C{index}")
        lines[0].set_label(name.replace("_", " "))
    if not any((losses <= 0).any() for losses in result.history.values()):
        ax.set_yscale("log")
    ax.set_xlabel("epoch" if "moments" in result.state else "step")
    ax.legend()
    return ax
