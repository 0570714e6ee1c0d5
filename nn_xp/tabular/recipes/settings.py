"""What a user has asked of a fit. `sklearn/settings.py` explains and checks each setting."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

from ...activations import Activation
from ...backend import Device, device_named
from ..parsing.schema import Table

T = TypeVar("T")


def chosen(setting: T | None, default: T) -> T:
    return default if setting is None or setting == "auto" else setting


@dataclass(repr=False, eq=False)
class Settings:
    """A setting that is None is chosen from the solver and the size of the data."""

    hidden_layer_sizes: int | Sequence[int] | None = None
    activation: str | Activation | None = None
    _: KW_ONLY
    solver: str = "adam"
    alpha: float | None = None
    batch_size: int | str | None = None
    learning_rate_init: float | None = None
    max_iter: int | None = None
    tol: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    dropout: float | None = None
    shuffle: bool = True
    early_stopping: bool | None = None
    validation_fraction: float = 0.125
    n_iter_no_change: int | None = None
    n_networks: int | None = None
    time_limit: float | None = None
    encoding: str | None = "auto"
    categorical_features: Any = "from_dtype"
    monotonic_cst: Any = None
    warm_start: bool = False
    device: str | None = None
    random_state: Any = None
    verbose: bool = False

    def _device_for(self, table: Table) -> Device:
        return table.device if self.device is None else device_named(self.device)

    def _is_on_gpu(self, table: Table) -> bool:
        return not self._device_for(table).on_host
