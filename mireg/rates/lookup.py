"""Follow a tensor back to the outputs that it was computed from, or refuse. Nothing here guesses."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import internals, operations
from .internals import Edge
from .operations import AlignmentError, Marks, Step
from .record import KEY, Call, Record, Tag
from .tracker import compiled_outputs

_VIEWS = "View", "Reshape", "ReshapeAlias", "UnsafeView", "AsStrided", "Alias", "Permute", "Transpose", "Squeeze"

NO_RATE = (
    "This tensor carries no rate. Either no bottleneck ran (the head was replaced or skipped, attached after "
    "compiling, or placed by hand in a model without `mireg.track`), or the tensor was detached, or computed from "
    "the output under no_grad or inside compiled code."
)
FOREIGN = "This output comes from another model, or a copy. Build the penalty on the model that you call."


class Output(NamedTuple):
    """A tensor that a tracked forward returned."""

    record: Record
    shape: tuple[int, ...]
    edge: Edge | None  # None without a graph that can be followed.
    strides: tuple[int, ...] | None = None


def as_output(tensor: Tensor) -> Output | None:
    """The tensor itself, if it is as the model returned it."""
    tag = getattr(tensor, KEY, None)
    if tag is None and not torch.compiler.is_compiling() and tensor.grad_fn is not None:
        return _tagged(internals.before_ddp(Edge.of(tensor)))
    if not isinstance(tag, Tag) or not _unchanged(tensor, tag):
        return None
    followable = tag.version is not None and not torch.compiler.is_compiling() and tensor.grad_fn is not None
    return Output(tag.record, tuple(tensor.shape), Edge.of(tensor) if followable else None, tensor.stride())


def _tagged(edge: Edge) -> Output | None:
    tag = edge.node.metadata.get(KEY, {}).get(edge.output)
    return None if tag is None else Output(tag.record, edge.shape, edge)


def _unchanged(tensor: Tensor, tag: Tag) -> bool:
    if torch.compiler.is_compiling():
        return True
    if tag.version is not None:
        # Without a graph or a tracker, an in-place activation behind a layer cannot be seen to be part of the model.
        behind_a_lone_layer = tag.record.maker is None and tensor.grad_fn is None
        return tag.owner == id(tensor) and (behind_a_lone_layer or tag.version == internals.version(tensor))
    if tag.timestamp is None or tag.timestamp.grad_fn is None:
        return True
    node = tensor.grad_fn
    while node is not None and internals.operation_name(node) in _VIEWS:  # The compiler replays views afterwards.
        node = internals.inputs_of(node)[0].node
    return node is None or internals.creation_order(node) <= internals.creation_order(tag.timestamp.grad_fn)


def trace(tensor: Tensor, marks: Marks, is_wanted: Callable[[Record], bool]) -> list[tuple[Output, Marks]]:
    """Take marks on `tensor` to each wanted output that it was computed from."""
    if torch.compiler.is_compiling():
        raise AlignmentError(NO_RATE)
    if tensor.grad_fn is None:
        base = internals.view_base(tensor)
        output = None if base is None else as_output(base)
        if base is None or output is None:
            raise AlignmentError(NO_RATE)
        return [(output, operations.through_view(marks, tensor, base))]
    search = _Search(is_wanted)
    ends = list(follow(Edge.of(tensor), marks, search.is_output, is_end=search.is_output))
    if not ends:
        raise AlignmentError(search.excuse)
    return [(search.outputs[edge], found) for edge, found in ends]


def follow(
    root: Edge, marks: Marks, is_goal: Callable[[Edge], bool], is_end: Callable[[Edge], bool], oldest: int = 0
) -> Iterator[tuple[Edge, Marks]]:
    """Walk the graph backwards on every path to a goal, and yield the marks wherever the walk ends."""
    on_a_path = _paths(root, is_goal, oldest)
    pending = {root: marks} if root in on_a_path else {}
    while pending:
        # The newest first, so that all the uses of a tensor are merged before it is left.
        edge = max(pending, key=lambda each: internals.creation_order(each.node))
        marks = pending.pop(edge)
        if is_end(edge):
            yield edge, marks
            continue
        for operand, source in enumerate(internals.inputs_of(edge.node)):
            if source in on_a_path:
                pulled = operations.pull_back(marks, Step(edge, operand, source.shape))
                pending[source] = operations.merge(pending[source], pulled) if source in pending else pulled


def _paths(root: Edge, is_goal: Callable[[Edge], bool], oldest: int) -> set[Edge]:
    """The tensors between `root` and the nearest goals, none of which was made before `oldest`."""
    leads_to_a_goal: dict[Edge, bool] = {}
    stack = [root]
    while stack:
        edge = stack.pop()
        if edge in leads_to_a_goal:
            continue
        if is_goal(edge):
            leads_to_a_goal[edge] = True
            continue
        sources = [source for source in internals.inputs_of(edge.node) if source.node is not None]
        sources = [source for source in sources if internals.creation_order(source.node) >= oldest]
        if unvisited := [source for source in sources if source not in leads_to_a_goal]:
            stack += [edge, *unvisited]
        else:
            leads_to_a_goal[edge] = any(leads_to_a_goal[source] for source in sources)
    return {edge for edge, leads in leads_to_a_goal.items() if leads}


class _Search:
    """Recognizes the outputs of tracked forwards in a graph."""

    def __init__(self, is_wanted: Callable[[Record], bool]) -> None:
        self.is_wanted = is_wanted
        self.outputs: dict[Edge, Output] = {}
        self.excuse = NO_RATE
        self._compiled = {Edge.of(tensor): found for tensor in compiled_outputs() if (found := as_output(tensor))}
        records = [output.record for output in self._compiled.values() if is_wanted(output.record)]
        self._compiled_weights = {
            id(each) for record in records for call in record.calls for each in call.layer.parameters()
        }

    def is_output(self, edge: Edge) -> bool:
        inside = internals.before_ddp(edge)
        output = _tagged(inside) or self._compiled.get(inside)
        if output is None:
            if id(getattr(edge.node, "variable", None)) in self._compiled_weights:
                raise AlignmentError("Part of this tensor comes from a compiled forward that is not the latest.")
            return False
        if not (output.record.withdrawn or self.is_wanted(output.record)):
            self.excuse = FOREIGN
            return False
        self.outputs[edge] = output
        return True


def earlier_calls(edge: Edge) -> list[Call]:
    """The calls of other forwards that an output was computed from, such as a backbone's behind a head."""
    calls: list[Call] = []
    seen = {None}
    stack = [edge.node]
    while stack:
        for source in internals.inputs_of(stack.pop()):
            if source.node not in seen:
                seen.add(source.node)
                stack.append(source.node)
                calls += [call for tag in source.node.metadata.get(KEY, {}).values() for call in tag.record.calls]
    return list(dict.fromkeys(reversed(calls)))
