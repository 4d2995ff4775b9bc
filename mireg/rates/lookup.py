"""Find the forwards behind a tensor: by its tag, or else by plain reachability in the autograd graph."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from . import internals
from .internals import Node
from .record import CALL, TAG, Call, Record, Tag
from .tracker import COMPILED_IN_FLIGHT, compiled_outputs


def tag_of(tensor: Tensor) -> Tag | None:
    """The tag of an output that is as the model returned it, or of a reshaped view of all of it."""
    tag = getattr(tensor, TAG, None)
    if torch.compiler.is_compiling():
        return tag
    holder = tensor
    if tag is None:
        holder = internals.view_base(tensor)
        tag = getattr(holder, TAG, None)
    if tag is None:
        return _before_ddp(holder, tensor)
    # fastai copies attributes to derived tensors.
    if not isinstance(tag, Tag) or not (tag.compiled or id(holder) in tag.owners):
        return None
    # Without a graph or a tracker, an in-place activation behind a layer cannot be seen to be part of the model.
    behind_a_lone_layer = tag.record.maker is None and tensor.grad_fn is None
    unchanged = behind_a_lone_layer or tensor.is_inference() or tag.version == internals.version(tensor)
    return tag if unchanged and tensor.numel() == tag.shape.numel() else None


def _before_ddp(base: Tensor, view: Tensor) -> Tag | None:
    """DistributedDataParallel may copy all of a model's outputs in one node."""
    node = base.grad_fn
    if node is None or node.name() != "_DDPSinkBackward" or internals.version(base) or view.numel() != base.numel():
        return None
    compiled = _compiled_tags()
    tags = [tag for source in _inputs(node) for tag in _tags_on(source, compiled)]
    return next((tag for tag in tags if tag.shape == base.shape), None)


def walk(roots: Iterable[Tensor], ends_at: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """The autograd nodes behind some tensors, nearest first."""
    queue: list[Node] = [tensor.grad_fn for tensor in roots]
    seen: set[Node] = {None}
    for node in queue:
        if node not in seen:
            seen.add(node)
            yield node
            if ends_at is None or not ends_at(node):
                queue += [source for source, _ in node.next_functions]


def calls_behind(roots: Iterable[Tensor]) -> Iterator[Call]:
    return filter(None, (node.metadata.get(CALL) for node in walk(roots)))


@torch.compiler.disable
def tags_behind(
    roots: list[Tensor],
    is_whole: Callable[[Record], bool] = lambda record: record.maker is not None,
    wanted: Callable[[Record], list[Call]] = lambda record: record.calls,
) -> list[Tag]:
    """A tag for each forward that the tensors were computed from. The search ends at records that are whole."""
    compiled = _compiled_tags()
    whole: dict[Record, Tag] = {}
    loose: dict[Call, None] = {}

    def is_an_output(node: Node) -> bool:
        found = [tag for tag in _tags_on(node, compiled) if is_whole(tag.record)]
        whole.update({tag.record: whole.get(tag.record, tag) for tag in found})
        return any(not tag.compiled for tag in found)  # A compiled output may have been changed in place.

    for node in walk(roots, is_an_output):
        loose.update(dict.fromkeys(call for tag in _tags_on(node, compiled) for call in tag.record.calls))
        loose.update(dict.fromkeys(filter(None, [node.metadata.get(CALL)])))
    if sum(tag.compiled for tag in whole.values()) >= COMPILED_IN_FLIGHT:
        raise RuntimeError(
            f"A tensor can be traced to at most {COMPILED_IN_FLIGHT - 1} forwards of a compiled model. "
            "Add `criterion.penalty(output)` for each output instead."
        )
    taken = {call for record in whole for call in record.calls}
    records = _as_records(call for call in wanted(Record(None, *loose)) if call not in taken)
    return [*whole.values(), *(Tag(record, _as_its_output(roots[0], record)) for record in records)]


def _as_its_output(tensor: Tensor, record: Record) -> Tensor:
    """Calls outside a tracked forward have no output. The tensor stands for one, unless it has other rows."""
    shape = record.calls[-1].shape
    return tensor if tensor.shape[:1] in ((shape[0],), (shape.numel(),)) else torch.empty((), device="meta")


def _as_records(calls: Iterable[Call]) -> list[Record]:
    """Where a model's parts were called one by one, the k-th call of each layer belongs to the k-th forward."""
    records: list[Record] = []
    runs: Counter[object] = Counter()
    for call in sorted(calls, key=lambda call: call.order):
        if runs[call.layer] == len(records):
            records.append(Record())
        records[runs[call.layer]].calls.append(call)
        runs[call.layer] += 1
    return records


def _inputs(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def _compiled_tags() -> dict[Node, list[Tag]]:
    tags: dict[Node, list[Tag]] = {}
    for output in compiled_outputs():
        if hasattr(output, TAG):
            tags.setdefault(output.grad_fn, []).append(getattr(output, TAG))
    return tags


def _tags_on(node: Node, compiled: dict[Node, list[Tag]]) -> list[Tag]:
    return [node.metadata[TAG]] if TAG in node.metadata else compiled.get(node, [])
