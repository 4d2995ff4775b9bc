"""Run a model again from its first bottleneck, with what came before it remembered."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.modes import own_random_stream
from .._utils.nested import logits_of, map_tensors, tensors
from ..attaching.placing import hooks_at
from ..layers import StochasticBottleneck
from ..rates import internals

_SMALL = 2**12  # A tensor of up to this many bytes is always remembered.


class Prefix:
    """One batch's inputs, and the outputs of the modules that finish before its first sampled bottleneck starts."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.inputs = args, kwargs
        self.outputs: list[tuple[nn.Module, Any]] = []

    def nbytes(self) -> int:
        held = tensors([self.inputs, [output for _, output in self.outputs]])
        return sum(tensor.nbytes for tensor in held if 0 not in tensor.stride())


class Replayer:
    """Records and replays prefixes on one thread. Use `replaying`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._thread = get_ident()
        self._recording: Prefix | None = None
        self._bytes_left = 0
        self._latest: tuple[int, Any] | None = None
        self._to_replay: list[tuple[nn.Module, Any]] = []

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any], limit: int) -> tuple[Any, Prefix | None]:
        """Run the model. Return its output, and a prefix if that is seen to give the same one."""
        with own_random_stream(self.model), self.recording(args, kwargs, limit) as prefix:
            expected = logits_of(self.model(*args, **kwargs))
        output = self.checked_replay(prefix, expected)  # With the same noise.
        return (self.model(*args, **kwargs), None) if output is None else (output, prefix)

    @contextmanager
    def recording(self, args: tuple[Any, ...], kwargs: dict[str, Any], limit: int) -> Iterator[Prefix]:
        """Fill a prefix from the forward in this block.

        Up to `limit` bytes are remembered, and the last module's output. Of the others only the shape is kept, because
        most go into nothing but the next module.
        """
        prefix = Prefix(args, kwargs)
        self._bytes_left = limit
        prefix.inputs = self._remembered(prefix.inputs)
        self._recording = prefix
        try:
            yield prefix
        finally:
            self._stop_recording()

    def checked_replay(self, prefix: Prefix, expected: Tensor) -> Any:
        """None unless it gives the expected logits."""
        with suppress(
            RuntimeError, ValueError, IndexError, TypeError
        ):  # The stock forward ran, so the replay is at fault.
            output = self.replay(prefix)
            if torch.allclose(logits_of(output), expected, rtol=1e-4, atol=1e-6):
                return output
        return None

    def replay(self, prefix: Prefix) -> Any:
        self._to_replay = prefix.outputs[::-1]
        args, kwargs = map_tensors(_copy, prefix.inputs)
        try:
            return self.model(*args, **kwargs)
        finally:
            self._to_replay = []

    def intercept(self, module: nn.Module, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if get_ident() != self._thread:
            return run(*args, **kwargs)
        if self._to_replay and self._to_replay[-1][0] is module:
            return map_tensors(_copy, self._to_replay.pop()[1])
        output = run(*args, **kwargs)
        if (prefix := self._recording) is not None:
            self._latest = len(prefix.outputs), map_tensors(torch.clone, output)
            prefix.outputs.append((module, self._remembered(self._latest[1], copied=True)))
        return output

    def reach_a_bottleneck(self, *_: Any) -> None:
        if get_ident() == self._thread:
            self._stop_recording()

    def _stop_recording(self) -> None:
        if self._recording is not None and self._latest is not None:
            at, output = self._latest
            self._recording.outputs[at] = self._recording.outputs[at][0], output
        self._recording = self._latest = None

    def _remembered(self, value: Any, copied: bool = False) -> Any:
        def keep(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point() and tensor.nbytes > max(self._bytes_left, _SMALL):
                return tensor.new_full((), math.nan).expand(tensor.shape)
            self._bytes_left -= tensor.nbytes
            return tensor if copied else tensor.clone()

        return map_tensors(keep, value)


@contextmanager
def replaying(model: nn.Module, layers: list[StochasticBottleneck]) -> Iterator[Replayer]:
    """Give a `Replayer` whose prefixes end at the first of `layers` to run."""
    replayer = Replayer(model)
    with ExitStack() as stack:
        for module, with_hooks in _free_of(model, layers).items():
            stack.enter_context(
                internals.intercepting(module, partial(replayer.intercept, module), with_hooks=with_hooks)
            )
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(replayer.reach_a_bottleneck))
        yield replayer


def _free_of(module: nn.Module, layers: list[StochasticBottleneck]) -> dict[nn.Module, bool]:
    """The largest modules whose `forward` runs none of the layers, and whether their hooks run none either."""
    inside = [each for each in module.modules() if each in layers]
    is_called = type(module).forward is not nn.Module.forward
    if is_called and not inside:
        return {module: True}
    if module in layers:
        return {}
    hooks = hooks_at(module)
    if is_called and list(hooks) == ["after"] and inside == [hooks["after"].layer(module)]:
        return {module: False}
    return {free: hooked for child in module.children() for free, hooked in _free_of(child, layers).items()}


def _copy(tensor: Tensor) -> Tensor:
    """The model may change a remembered tensor in place."""
    return tensor if 0 in tensor.stride() else tensor.clone()
