"""The progress bar."""

import sys
from typing import Any

import numpy as np

_QUIET_SECONDS = 2.0


class Progress:
    """A tqdm bar. With `show=None` it appears on a terminal, once a run has proved long."""

    def __init__(self, show: bool | None, total: int, unit: str) -> None:
        self._bar = None
        if show or (show is None and sys.stderr is not None and sys.stderr.isatty()):
            from tqdm import tqdm

            layout = (
                f"{{l_bar}}{{bar}}| {{n:.0f}}/{total} {unit} [{{elapsed}}<{{remaining}}{{postfix}}]"
            )
            self._bar = tqdm(total=total, delay=0 if show else _QUIET_SECONDS, bar_format=layout)

    def advance_to(self, done: float, losses: dict[str, Any] | None = None) -> None:
        if self._bar is not None:
            if losses:
                self._bar.set_postfix({k: np.mean(v) for k, v in losses.items()}, refresh=False)
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
