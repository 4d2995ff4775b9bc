"""Many samples of a model's output, without running its backbone for each."""

from collections.abc import Iterator
from contextlib import ExitStack
from threading import get_ident
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._utils.nested import logits_of
from ..attaching.tracking import bottlenecks
from ..layers import StochasticBottleneck
from ..rates import lookup, record
from ..rates.hosts import is_transformers_model
from .replay import replaying

#: The most code values that one pass may hold. More samples than fit take more passes.
MAX_ELEMENTS = 2**25
#: The most bytes that are remembered of what comes before the first bottleneck.
MAX_PREFIX = 2**28


class Draws(NamedTuple):
    """The logits of one or more samples.

    Attributes:
        stacked: Of shape (samples, *the shape of the logits).
        first: The first of them, which carries the rate.
        as_returned: The tensor that the model returned.
    """

    stacked: Tensor
    first: Tensor
    as_returned: Tensor


def draw(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], samples: int) -> Iterator[Draws]:
    """Yield draws until there have been `samples`."""
    layers = list(bottlenecks(model).values())
    # A transformers head may pick rows by the length of the batch.
    may_stack = not any(map(is_transformers_model, model.modules()))
    may_stack = may_stack and all(layer.at_head or not layer.attachment for layer in layers)
    while may_stack and samples:
        draws = _Stacker(samples).run(model, layers, args, kwargs)
        if draws is None:
            break
        samples -= len(draws.stacked)
        yield draws
    if samples:
        with replaying(model, layers) as replayer:
            output, prefix = replayer.record(args, kwargs, MAX_PREFIX)
            yield _single(output)
            for _ in range(samples - 1):
                yield _single(model(*args, **kwargs) if prefix is None else replayer.replay(prefix))


def _single(output: Any) -> Draws:
    logits = logits_of(output)
    return Draws(logits.unsqueeze(0), logits, logits)


class _Stacker:
    """Draws many samples in one pass: each bottleneck stacks its draws along the batch axis for the head."""

    def __init__(self, wanted: int) -> None:
        self.wanted = wanted
        self.copies = 0
        self.rows = 0
        self.thread = get_ident()

    def run(
        self, model: nn.Module, layers: list[StochasticBottleneck], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Draws | None:
        """None if the rest of the model does not treat the stack as a larger batch."""
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(self._stack))
            try:
                logits = logits_of(model(*args, **kwargs))
            except (RuntimeError, ValueError):
                return None  # A fault that is not the stack's comes back in the plain pass.
        output = lookup.tag_of(logits)
        if output is None or output.record.time_first is not None or len(logits) != self.copies * self.rows:
            return None
        stacked = logits.unflatten(0, (self.copies, self.rows))
        return Draws(stacked, record.tag(stacked[0].clone(), output.record), logits)

    def _stack(self, layer: StochasticBottleneck, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        x = args[0]
        if get_ident() != self.thread:
            return output
        if not self.copies:
            self.copies = max(1, min(self.wanted, MAX_ELEMENTS // max(x.numel(), output.numel(), 1)))
            self.rows = len(x)
        if len(x) != self.rows or not (layer.at_head or x.ndim == 2):
            raise RuntimeError("This bottleneck is too deep in the model to stack its draws.")
        return layer.resample(x, self.copies)
