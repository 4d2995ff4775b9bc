"""What mireg's metrics share."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from .. import checks
from ..runtime import moving_only


class InformationMetric(Metric):
    """A metric in nats or bits, whose float64 state follows its input's device and ignores casts."""

    is_differentiable = False
    full_state_update = False
    plot_lower_bound = 0.0

    def __init__(self, unit: str, settings: tuple[Any, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        checks.one_of("unit", unit, ("nats", "bits"))
        self.unit = unit
        # MetricCollection merges metrics whose states are equal after one update. A state named after the
        # settings tells apart two that only happen to agree, such as two layers or two estimators.
        label = "_".join(map(str, settings)).encode().hex()
        self.add_state(f"settings_{label}", torch.zeros(()), "max")

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one value or a sequence of them, by default `compute()`. Returns the figure and the axes."""
        return self._plot(val, ax)

    def _in_unit(self, nats: Tensor) -> Tensor:
        return (nats / math.log(2) if self.unit == "bits" else nats).to(torch.get_default_dtype())

    def _follow(self, x: Tensor) -> None:
        if x.device != self.device:
            self.to(x.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Any = "") -> Any:
        return super()._apply(moving_only(fn), exclude_state)
