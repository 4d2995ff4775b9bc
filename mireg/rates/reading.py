"""The calls behind a tensor, and which of their positions count."""

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._utils.axes import class_axis
from .._utils.nested import logits_of
from . import internals, lookup
from .record import TAG, Call, Tag

Count = Tensor | int

NO_RATE = (
    "This tensor carries no rate. Either no bottleneck ran (the head was replaced or skipped, attached after "
    "compiling, or placed by hand in a model without `mireg.track`), or the tensor was detached or computed without "
    "gradients. Pass the model's own output, and pick examples afterwards, as in `mireg.rate(output)[rows]`."
)


class RateError(RuntimeError):
    """A rate cannot be read as it was asked for. The message names a way that works."""


class MaskedCall(NamedTuple):
    """A call, and the positions of it that count. A mask of None keeps all."""

    call: Call
    mask: Tensor | None

    def nats(self) -> Tensor:
        return self.call.nats(self.mask)

    def positions(self) -> Count:
        return self.call.shape.numel() if self.mask is None else self.mask.sum()

    def by_example(self, values: Tensor, examples: int, trailing: int = 0) -> Tensor:
        """Values at the call's positions, as (examples, positions, ...). Frames in the batch axis become positions."""
        if self.call.batch_axis is None or self.call.shape[self.call.batch_axis] % max(examples, 1):
            raise RateError(f"It cannot be told which axis of {self.call.layer.name!r} has the examples.")
        shape = examples, self.call.shape.numel() // max(examples, 1), *values.shape[values.ndim - trailing :]
        return values.movedim(self.call.batch_axis, 0).reshape(shape)


class Forward:
    """One forward's calls, without its padding.

    Attributes:
        size: The number of its examples.
        kept: Those that count. None means all.
    """

    def __init__(self, tag: Tag, calls: list[Call]) -> None:
        self.tag = tag
        self.calls = [MaskedCall(call, call.mask) for call in calls]
        self.size = _count_examples(tag, calls)
        self.kept: Tensor | None = None
        self._labelled: Tensor | None = None

    def examples(self) -> Count:
        return self.size if self.kept is None else self.kept.sum()

    def predictions(self) -> int:
        """How many examples, tokens or pixels the output scores."""
        shape, last = self.tag.shape, self.calls[-1].call
        if not shape:
            by_hand = not last.layer.attachment and last.layer.dim == -1
            return last.shape.numel() if last.layer.at_head or by_hand else self.size
        axis = class_axis(shape, self.tag.strides, last.shape, last.layer.dim == -1)
        return math.prod([size for at, size in enumerate(shape) if at != axis])

    def kept_share(self) -> Tensor | int:
        """Of those predictions."""
        head = self.calls[-1]
        if head.mask is None and self.kept is None:
            return 1
        kept = head.mask if self._scores_each_position(head.call, self.predictions()) else self._labelled
        kept = self.kept if kept is None else kept
        return 1 if kept is None else kept.sum() / max(kept.numel(), 1)

    def keep(self, mask: Tensor, optional: bool = False) -> None:
        """Keep what a user's mask keeps. An `optional` one that does not fit is meant for something else."""
        shapes = {(self.size,)} | {_batch_first(call) for call, _ in self.calls if self._rows(call) == self.size}
        if tuple(mask.shape) not in shapes:
            if optional:
                return
            raise ValueError(
                f"The mask has shape {tuple(mask.shape)}. It describes the forward's batch, so use one of "
                f"{sorted(shapes)}, True where it counts."
            )
        mask = mask.bool()
        fitting = [call for call, _ in self.calls if mask.ndim > 1 and mask.shape == _batch_first(call)]
        self._narrow({call: mask.movedim(0, _batch_axis(call)) for call in fitting}, _any_in_each_row(mask))

    def keep_labelled(self, labelled: Tensor) -> None:
        """`labelled` has an entry for each of the output's predictions, in the order of their memory."""
        # Deeper in the model, a token without a label still informs those that have one.
        heads = {
            call: labelled.reshape(call.shape)
            for call, _ in self.calls
            if self._scores_each_position(call, labelled.numel())
        }
        last = self.calls[-1].call
        if last in heads and self._rows(last) == self.size:
            by_example = heads[last].movedim(last.batch_axis or 0, 0)
        elif self.tag.shape[:1] in ((self.size,), ()) and self.size and self.tag.record.time_first is None:
            by_example = labelled.reshape(self.size, -1)
        else:
            return
        if all(call in heads or self._has_whole_examples(call) for call, _ in self.calls):
            self._labelled = labelled
            self._narrow(heads, _any_in_each_row(by_example))

    def rates(self, layers: Collection[nn.Module] = ()) -> Tensor:
        """The rate of each example in `layers`, or in all."""
        rates = []
        for call, mask in self.calls:
            if not layers or call.layer in layers:
                self._require_whole_examples(call)
                rows = call.nats(mask, by_row=True).to(self.calls[-1].call.device)
                rates.append(rows if len(rows) == self.size else rows.view(self.size, -1).sum(1))
        return total(rates)

    def has_whole_examples(self) -> bool:
        return all(self._has_whole_examples(call) for call, _ in self.calls)

    def _narrow(self, masks: dict[Call, Tensor], examples: Tensor) -> None:
        for at, (call, old) in enumerate(self.calls):
            mask = masks.get(call)
            if mask is None:
                self._require_whole_examples(call)
                rows = examples[:, None].expand(-1, self._rows(call) // max(self.size, 1)).flatten()
                mask = rows.view([-1 if axis == call.batch_axis else 1 for axis in range(len(call.shape))])
            mask = mask.to(call.device)
            self.calls[at] = MaskedCall(call, (mask if old is None else mask & old).expand(call.shape))
        self.kept = examples if self.kept is None else examples & self.kept.to(examples.device)

    def _scores_each_position(self, call: Call, predictions: int) -> bool:
        placed_last_by_hand = call is self.calls[-1].call and not call.layer.attachment
        in_memory = tuple(self.tag.shape[axis] for axis in memory_order(self.tag.strides)[:2])
        transposed = len(call.shape) > 1 and in_memory == (call.shape[1], call.shape[0]) != tuple(call.shape[:2])
        return (call.layer.at_head or placed_last_by_hand) and call.shape.numel() == predictions and not transposed

    def _has_whole_examples(self, call: Call) -> bool:
        """Several rows for each example are in an order that a host library or the output itself shows."""
        rows = self._rows(call)
        if rows == self.size:
            return call.batch_axis is not None
        last = self.calls[-1].call
        shown = self.tag.record.from_host or (last.shape == (rows,) and self.predictions() == rows)
        return shown and self.size > 0 and rows % self.size == 0

    def _require_whole_examples(self, call: Call) -> None:
        if not self._has_whole_examples(call):
            _batch_axis(call)
            raise RateError(
                f"{call.layer.name!r} saw {tuple(call.shape)} positions, and it cannot be told which of them belong to "
                f"which of {self.size} examples. Their mean needs no order: use the criterion or "
                "`mireg.MutualInformation()` without a mask, or `mireg.rate(output, positions=True)`."
            )

    @staticmethod
    def _rows(call: Call) -> int:
        return call.shape[call.batch_axis or 0]


def read(output: Any, mask: Tensor | None = None) -> Forward:
    """The forward of an output, or of a reshaped view of all of it."""
    logits = logits_of(output)
    tag = lookup.tag_of(logits)
    if tag is None:
        if not (lookup.tags_behind([logits]) or hasattr(internals.view_base(logits), TAG)):
            raise RateError(NO_RATE)
        raise RateError(
            "This tensor was computed from an output, and one rate for each example needs the output itself. Use "
            "`mireg.rate(output)[rows]`. If the model's parts are called one by one, `mireg.track` the last of them."
        )
    forward = Forward(tag, tag.record.calls)
    if mask is not None:
        forward.keep(mask)
    return forward


def labelled_in(logits: Tensor, target: Any, ignore_index: int | None, axis: int | None = None) -> Tensor | None:
    """Which class indices are not ignored, in the order of the logits' memory. None if all, or if they are none."""
    if not isinstance(target, Tensor) or target.is_floating_point() or ignore_index is None or not target.ndim:
        return None
    if target.dtype in (torch.bool, torch.uint8) and ignore_index < 0:
        return None
    labelled = target != ignore_index
    if labelled.is_cpu and internals.eager() and labelled.all():  # On another device, looking would wait for it.
        return None
    if axis is None:
        axis = class_axis(logits.shape, logits.stride(), target.shape)
    axes = [at for at in range(logits.ndim) if at != axis]
    shape = [logits.shape[at] for at in axes]
    if math.prod(shape) != labelled.numel():
        return None
    return labelled.reshape(shape).permute(memory_order([logits.stride(at) for at in axes]))


def memory_order(strides: Any) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def total(values: Iterable[Any]) -> Any:
    """A sum that adds no leading zero, which would cost an operation."""
    first, *others = values
    return sum(others, first)


def _count_examples(tag: Tag, calls: list[Call]) -> int:
    shape = tag.shape
    for call in reversed(calls):
        if not shape:
            return call.shape[call.batch_axis or 0]
        for axes in range(2, len(call.shape) + 1):
            flattened = math.prod(call.shape[:axes]) == shape[0]
            if flattened or (len(shape) > 2 and call.shape[:2] == (shape[1], shape[0])):
                return call.shape[call.batch_axis or 0]
    has_tokens = len(shape) > 2 or shape == calls[-1].shape
    if has_tokens and shape[:2] == tag.record.time_first:
        return shape[1]
    squeezed = len(shape) == 1 and calls[-1].shape == (1,)  # One example's logits.
    return 1 if squeezed else shape[0]


def _any_in_each_row(mask: Tensor) -> Tensor:
    return mask if mask.ndim == 1 else mask.flatten(1).any(1)


def _batch_first(call: Call) -> tuple[int, ...]:
    shape = tuple(call.shape)
    return (shape[1], shape[0], *shape[2:]) if call.batch_axis else shape


def _batch_axis(call: Call) -> int:
    if call.batch_axis is None:
        raise RateError(
            f"The model is time-first, and {call.layer.name!r} saw as many steps as examples, so it cannot be told "
            "which axis is which. Use `batch_first=True`."
        )
    return call.batch_axis
