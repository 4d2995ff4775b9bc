"""What mireg's metrics share."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from .._utils import checks
from .._utils.precision import without_narrowing
from ..rates.operations import AlignmentError
from ..rates.reading import Reading


class InformationMetric(Metric):
    """A metric in nats or bits. Its state follows its input's device, in the widest float there, and ignores casts."""

    is_differentiable = False
    full_state_update = False
    plot_lower_bound = 0.0

    def __init__(self, unit: str, settings: tuple[Any, ...], **kwargs: Any) -> None:
        with torch.device("cpu"):  # The default device may have no float64.
            super().__init__(**kwargs)
        checks.one_of("unit", unit, ("nats", "bits"))
        self.unit = unit
        self._device = torch.device("cpu")
        # MetricCollection merges metrics whose states are equal after one update. A state named after the
        # settings tells apart two that only happen to agree, such as two layers or two estimators.
        label = "_".join(map(str, settings)).encode().hex()
        self.add_state(f"settings_{label}", torch.zeros((), device="cpu"), "max")

    def add_sum(self, name: str, shape: tuple[int, ...] = (), dtype: torch.dtype = torch.float64) -> None:
        self.add_state(name, torch.zeros(shape, dtype=dtype, device="cpu"), "sum")

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one value or a sequence of them, by default `compute()`. Returns the figure and the axes."""
        return self._plot(val, ax)

    def _read(self, *args: Any) -> Reading:
        try:
            return Reading(*args)
        except AlignmentError as error:
            raise AlignmentError(
                f"{error} A wrapper that picks rows, such as BootStrapper, cannot be used: wrap a `MeanMetric` of "
                "`mireg.rate(output)` instead."
            ) from None

    def _in_unit(self, nats: Tensor) -> Tensor:
        value = nats / math.log(2) if self.unit == "bits" else nats
        return value.to(torch.promote_types(torch.get_default_dtype(), torch.float32)).to(self.device)

    def _follow(self, x: Tensor) -> None:
        if x.device != self.device:
            self.to(x.device)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        # `forward` puts the state aside before the batch has shown its device.
        move = without_narrowing(lambda tensor: tensor.to(self.device))
        super()._reduce_states(
            {name: move(state) if isinstance(state, Tensor) else state for name, state in incoming_state.items()}
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Any = "") -> Any:
        return super()._apply(without_narrowing(fn), exclude_state)
