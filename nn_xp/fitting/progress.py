"""The progress bar."""

import sys
from typing import Any

import numpy as np

from ..result import Stop

_QUIET_SECONDS = 2.0


class Progress:
    """A tqdm bar. With `show=None` it appears on a terminal, once a run has proved long."""

    def __init__(self, show: bool | None, total: int, unit: str, labels: dict[str, str]) -> None:
        """`labels` are what the bar calls each curve of the history."""
        self._bar, self._labels = None, labels
        if show or (show is None and sys.stderr is not None and sys.stderr.isatty()):
            from tqdm import tqdm

            self._count = f"{{n:.0f}}/{total} {unit}"
            layout = f"{{l_bar}}{{bar}}| {self._count} [{{elapsed}}<{{remaining}}{{postfix}}]"
            self._bar = tqdm(total=total, delay=0 if show else _QUIET_SECONDS, bar_format=layout)

    def advance_to(self, done: float, losses: dict[str, Any] | None = None) -> None:
        if self._bar is not None:
            if losses:
                parts = (f"{self._labels[k]} {np.mean(v):.3g}" for k, v in losses.items())
                self._bar.set_postfix_str(", ".join(parts), refresh=False)
            self._bar.update(done - self._bar.n)

    def close(self, stopped: Stop) -> None:
        if self._bar is None:
            return
        if stopped is not Stop.LIMIT:  # In place of a bar that would look unfinished.
            self._bar.bar_format = f"{self._count} [{{elapsed}}{{postfix}}] Stopped: {stopped}."
            self._bar.ncols = None  # Or a narrow terminal would cut off the reason.
        self._bar.close()
