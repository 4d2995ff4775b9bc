"""Find the bottleneck calls behind a tensor, or refuse. Nothing here guesses."""

from collections.abc import Collection
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from .record import KEY, Call, Record, Tracker

# One entry for each run of rows: a concatenation of two outputs has two.
Segments = tuple[tuple[Record, ...], ...]

_REORDERING = ("Index", "Gather", "Flip", "Roll", "Sort", "Take", "Topk", "MaskedSelect")
EXPLICIT_WAY = (
    "Take the rate from the model's own output instead, with `criterion.penalty(output)` or `mireg.rate(output)`, "
    "and choose examples with `mask=`."
)


def find_calls(tensor: Tensor, layers: Collection[nn.Module] = ()) -> list[list[Call]]:
    """The calls behind each run of rows of `tensor`: all of them, or those of `layers`."""
    record = _tag(tensor)
    searchable = not torch.compiler.is_compiling() and tensor.grad_fn is not None
    segments: Segments = ()
    if record is not None and not (searchable and _missing(record, layers)):
        segments = ((record,),)
    elif searchable:
        segments = _search(tensor.grad_fn, layers)
    if not segments:
        raise RuntimeError(
            "This tensor carries no rate. Either no bottleneck ran (the head was replaced or skipped, or attached "
            "after compiling), or the tensor was detached, or changed under no_grad or inside compiled code. "
            f"{EXPLICIT_WAY} For layers placed by hand, call `mireg.track(model)` first."
        )
    found = []
    for records in segments:
        calls: list[Call] = []
        for each in records:
            calls += [call for call in each.calls if call not in calls and (not layers or call.layer in layers)]
        if not calls:
            raise RuntimeError(
                "This output comes from another model, a copy, or nn.DataParallel's replicas. "
                "Build the penalty on the model that you call, and use DistributedDataParallel."
            )
        found.append(calls)
    return found


def _tag(tensor: Tensor) -> Record | None:
    record = getattr(tensor, KEY, None)
    if record is None and not torch.compiler.is_compiling() and tensor.grad_fn is None:
        base = tensor._base  # Without a graph, a reshaped view is the one thing that still knows its origin.
        if base is not None and base.numel() == tensor.numel():
            record = getattr(base, KEY, None)
    return record if isinstance(record, Record) else None


def _missing(record: Record, layers: Collection[nn.Module]) -> list[nn.Module]:
    """The wanted layers that did not run in this forward. They may have run in a module that came before it."""
    ran = [call.layer for call in record.calls]
    return [layer for layer in layers if layer not in ran]


def _search(root: Any, layers: Collection[nn.Module]) -> Segments:
    compiled = {
        call.code.anchor.grad_fn: record
        for tracker in list(Tracker.instances)
        if (record := tracker.compiled) is not None
        for call in record.calls
    }
    found: dict[Any, Segments] = {None: ()}
    stack = [root]
    while stack:
        node = stack[-1]
        own = node.metadata.get(KEY) or compiled.get(node)
        if own and own.whole:
            found[stack.pop()] = ((own, *_earlier(node, _missing(own, layers))),)
        elif waiting := [parent for parent, _ in node.next_functions if parent not in found]:
            stack += waiting
        else:
            branches = [found[parent] for parent, _ in node.next_functions]
            found[stack.pop()] = _join(node, [*branches, ((own,),)] if own else branches)
    return found[root]


def _earlier(node: Any, layers: list[nn.Module]) -> list[Record]:
    """The calls of `layers` anywhere behind `node`."""
    records, seen, stack = [], {None}, [node] if layers else []
    while stack:
        for parent, _ in stack.pop().next_functions:
            if parent not in seen:
                seen.add(parent)
                stack.append(parent)
                calls = parent.metadata[KEY].calls if KEY in parent.metadata else []
                records += [Record([call], whole=False) for call in calls if call.layer in layers]
    return records


def _join(node: Any, branches: list[Segments]) -> Segments:
    distinct = list(dict.fromkeys(branch for branch in branches if branch))
    if not distinct:
        return ()
    name = node.name()
    if name.startswith(_REORDERING):
        raise RuntimeError(f"The rows of this output were picked, reordered or gathered ({name}). {EXPLICIT_WAY}")
    if name.startswith("CatBackward") and node._saved_dim == 0:
        if not all(branches):
            raise RuntimeError(f"Part of this concatenation carries no rate. {EXPLICIT_WAY}")
        return sum(branches, ())
    if len(distinct) == 1:
        return distinct[0]
    records = tuple(dict.fromkeys(record for branch in distinct for record in branch[0]))
    if any(len(branch) > 1 for branch in distinct) or any(_rivals(*pair) for pair in combinations(records, 2)):
        raise RuntimeError(f"This tensor mixes the outputs of several forwards ({name}). {EXPLICIT_WAY}")
    return (records,)


def _rivals(a: Record, b: Record) -> bool:
    """Whether these are two forwards through the same layers."""
    same_layers = {call.layer for call in a.calls} & {call.layer for call in b.calls}
    return a.whole and b.whole and bool(same_layers) and set(a.calls).isdisjoint(b.calls)
