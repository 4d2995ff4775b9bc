"""What mireg's metrics share."""

import math
import secrets
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from .._utils import checks
from .._utils.names import match_name
from .._utils.precision import in_widest_float, widest_float, without_narrowing
from .._utils.ranks import process_rank
from ..estimators.accumulator import Accumulator
from ..rates import lookup
from ..rates.reading import NO_RATE, Forward, MaskedCall, RateError

_NEWER_SHARE = 0.25  # The parts are merged once the newer ones are this large beside the first.


class InformationMetric(Metric):
    """A metric in nats or bits. Its state follows its input's device, in the widest float there, and ignores casts."""

    is_differentiable = False
    full_state_update = False
    plot_lower_bound = 0.0

    parts: Any  # Packed accumulators: a list of them, or their concatenation while the ranks are synced.

    def __init__(self, unit: str, layer: str | None, examples: int, seed: int, **kwargs: Any) -> None:
        checks.count("examples", examples, least=2)
        if not (layer is None or isinstance(layer, str)):
            raise TypeError(f"`layer` is a name from `mireg.bottlenecks(model)`, got {type(layer).__name__}.")
        with torch.device("cpu"):  # The default device may have no float64.
            super().__init__(**kwargs)
        checks.one_of("unit", unit, ("nats", "bits"))
        self.unit = unit
        self.layer = layer
        self.examples = examples
        self.seed = seed
        self._in_forward = False
        self._seen = 0  # Rows since the last reset. It deals out the folds, and seeds the sample.
        self.add_state("parts", [], "cat")
        self._device = torch.device("cpu")
        # MetricCollection merges metrics whose states are equal after one update, as those of two layers may be.
        self.add_state("identity", torch.tensor(list(secrets.token_bytes(8)), device="cpu"), "max")

    def add_sum(self, name: str, shape: tuple[int, ...] = (), dtype: torch.dtype = torch.float64) -> None:
        self.add_state(name, torch.zeros(shape, dtype=dtype, device="cpu"), "sum")

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one value or a sequence of them, by default `compute()`. Returns the figure and the axes."""
        return self._plot(val, ax)

    def _forward_behind(self, logits: Tensor) -> tuple[Forward, bool]:
        """And whether the logits are its output. A mean has no order, so any tensor of that shape will do."""
        tag = lookup.tag_of(logits)
        if tag is not None:
            return Forward(tag, tag.record.calls), True
        tags = lookup.tags_behind([logits])
        if len(tags) != 1 or tags[0].shape != logits.shape:
            cause = "This tensor does not have the shape of one output. Pass each output itself." if tags else NO_RATE
            raise RateError(
                f"{cause} A wrapper that picks rows, such as BootStrapper, cannot be used: wrap a `MeanMetric` of "
                "`mireg.rate(output)` instead."
            )
        return Forward(tags[0], tags[0].record.calls), False

    def _in_unit(self, nats: Tensor) -> Tensor:
        value = nats / math.log(2) if self.unit == "bits" else nats
        return value.to(torch.promote_types(torch.get_default_dtype(), torch.float32)).to(self.device)

    def _follow(self, x: Tensor) -> None:
        if x.device != self._device:
            self.to(x.device)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        # `forward` puts the state aside before the batch has shown its device.
        move = without_narrowing(lambda tensor: tensor.to(self.device))
        super()._reduce_states(
            {name: move(state) if isinstance(state, Tensor) else state for name, state in incoming_state.items()}
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Any = "") -> Any:
        return super()._apply(without_narrowing(fn), exclude_state)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Add a batch, and return its own value: NaN if it is too small for the estimator."""
        self._in_forward = True
        try:
            value = super().forward(*args, **kwargs)
        finally:
            self._in_forward = False
        self._merge_parts()
        return value

    def reset(self) -> None:
        self.parts = []  # A new list, because a wrapper such as `Running` may hold the old one.
        super().reset()
        if not self._in_forward:
            self._seen = 0

    def sync(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_synced and kwargs.get("should_sync", True) and self.distributed_available_fn():
            # An idle rank must send the same dtype, and every rank a tensor on its device.
            nothing = torch.empty(0, dtype=widest_float(self.device), device=self.device)
            self.parts = [in_widest_float(part, self.device) for part in self.parts] or [nothing]
        super().sync(*args, **kwargs)

    def _copy_state_dict(self) -> dict[str, Any]:
        states = {name: getattr(self, name) for name in self._defaults}
        return {name: state.clone() if isinstance(state, Tensor) else list(state) for name, state in states.items()}

    def _chosen(self, forward: Forward) -> list[MaskedCall]:
        """The calls of `layer`, or all."""
        if self.layer is None:
            return forward.calls
        name = match_name(self.layer, sorted({call.layer.name for call, _ in forward.calls}))
        return [each for each in forward.calls if each.call.layer.name == name]

    def _next_seed(self) -> int:
        return hash((self.seed, process_rank(), self._seen))

    def _add(self, accumulator: Accumulator, rows: int) -> None:
        self._seen += rows
        self.parts.append(accumulator.pack())
        self._merge_parts()

    def _merge_parts(self) -> None:
        if self._in_forward or len(self.parts) < 2:
            return
        if sum(map(len, self.parts[1:])) >= _NEWER_SHARE * len(self.parts[0]):
            merged = self._accumulator()
            self.parts = [] if merged is None else [merged._replace(sample=merged.sample.cut_to(self.examples)).pack()]

    def _accumulator(self) -> Accumulator | None:
        parts = [self.parts] if isinstance(self.parts, Tensor) else self.parts
        accumulators = [each for part in parts for each in Accumulator.unpack(part)]
        return reduce(lambda first, second: first.merge(second, self.examples), accumulators) if accumulators else None
