"""Find the forwards that a criterion charges, and refuse training that none of its bottlenecks reaches."""

import torch
from torch import Tensor, nn

from ..rates import internals, lookup
from ..rates.reading import Forward
from ..rates.record import Call, Record, Tag
from ..rates.tracker import add_tracker

DATA_PARALLEL = "nn.DataParallel's replicas cannot be charged. Use DistributedDataParallel, as `torchrun` does."


def find_forwards(model: nn.Module, scored: list[Tensor], others: list[Tensor]) -> tuple[list[Forward], bool]:
    """The forwards of `model` behind a loss's first argument, or else behind its others, and whether any is trained."""
    tracker = add_tracker(model)

    def own(record: Record) -> list[Call]:
        if record.maker is tracker.token:
            return record.calls
        return [call for call in record.calls if tracker.owns(call.layer, model)]

    found = [lookup.tag_of(each) for each in scored]
    tags: list[Tag] = []
    for tag in found:
        if tag is not None and own(tag.record) and not any(tag.record is each.record for each in tags):
            tags.append(tag)
    roots = [each for each in (*scored, *others) if each.requires_grad] if torch.is_grad_enabled() else []
    derived = any(tag is None and each.grad_fn is not None for tag, each in zip(found, scored, strict=True))
    is_complete = tags and _has_every_layer(tags[0].record, model) and (torch.compiler.is_compiling() or not derived)
    if roots and not is_complete:
        for group in scored, others:
            behind = lookup.tags_behind(group, lambda record: record.maker is tracker.token, own)
            if behind:
                tags = behind
                break
    forwards = [Forward(tag, own(tag.record)) for tag in tags]
    if not roots:
        return forwards, False
    trained = [each for each in forwards if any(_is_trained(call) for call, _ in each.calls)]
    # Neither kind of call can mark its place in the graph.
    unmarked = any(call.compiled or call.reentrant for each in trained for call, _ in each.calls)
    if unmarked or (trained and _reaches(roots, model)):
        return trained, True
    _refuse_if_training(model, roots, forwards)
    return forwards, False


def _has_every_layer(record: Record, model: nn.Module) -> bool:
    tracker = add_tracker(model)
    ran = [call.layer for call in record.calls]
    return record.maker is tracker.token or all(layer in ran for layer in tracker.layers)


def _is_trained(call: Call) -> bool:
    return call.training and (call.differentiable or call.reentrant)


def _reaches(roots: list[Tensor], model: nn.Module) -> bool:
    tracker = add_tracker(model)
    return any(call.training and tracker.owns(call.layer, model) for call in lookup.calls_behind(roots))


@torch.compiler.disable
def _refuse_if_training(model: nn.Module, roots: list[Tensor], forwards: list[Forward]) -> None:
    """Nothing goes unregularized with the layers in eval mode or frozen, or behind a model in eval mode."""
    calls = [*lookup.calls_behind(roots), *(call for forward in forwards for call, _ in forward.calls)]
    if calls and not any(call.training for call in calls):
        return
    if not any(layer.training and not _is_frozen(layer) for layer in add_tracker(model).layers):
        return
    if any(internals.is_replica(call.layer) for call in calls):
        raise RuntimeError(DATA_PARALLEL)
    names = {weight: name.rpartition(".")[0] for name, weight in model.named_parameters()}
    sites = (names[node.variable] for node in lookup.walk(roots) if getattr(node, "variable", None) in names)
    site = next(sites, None)
    remedy = (
        "It is detached from the model, or comes from another model or a copy. Build the penalty on the model that you "
        "call, and give this tensor a plain loss."
        if site is None
        else f"Its last layer is {site!r}: call `mireg.attach(model, before={site!r})`, after any change of the head "
        "and before compiling. If it needs no bottleneck, give it a plain loss."
    )
    raise RuntimeError(f"This tensor is trained on, and no bottleneck ran on its path. {remedy}")


def _is_frozen(layer: nn.Module) -> bool:
    trainable = [weight.requires_grad for weight in layer.parameters()]
    return bool(trainable) and not any(trainable)
