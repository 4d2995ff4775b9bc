"""Every private torch API that mireg relies on. A new release of torch should break no other file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Node = Any  # A `torch.autograd.graph.Node`, whose attributes depend on its operation.

_UNSIGNED_RANGE = 2**64


class Edge(NamedTuple):
    """A tensor's place in the autograd graph: one output of one node."""

    node: Node
    output: int

    @staticmethod
    def of(tensor: Tensor) -> "Edge":
        return Edge(tensor.grad_fn, tensor.output_nr)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.node._input_metadata[self.output].shape)


def inputs_of(node: Node) -> list[Edge]:
    """The tensors that went into an operation. One that needs no gradient has no node."""
    return [Edge(*pair) for pair in node.next_functions]


def before_ddp(edge: Edge) -> Edge:
    """DistributedDataParallel may pass all of a model's outputs through one node, which changes none of them."""
    if operation_name(edge.node) != "_DDPSink":
        return edge
    sources = inputs_of(edge.node)
    if len(sources) == len(edge.node._input_metadata):
        return sources[edge.output]
    alike = [source for source in sources if source.node is not None and source.shape == edge.shape]
    return alike[0] if len(alike) == 1 else edge  # Some outputs were no tensors, and have no input.


def operation_name(node: Node) -> str:
    """Such as "Slice" for `SliceBackward0`."""
    return node.name().rpartition("::")[2].partition("Backward")[0]


def creation_order(node: Node) -> int:
    """Nodes are numbered as they are made."""
    return node._sequence_nr()


def argument(node: Node, name: str) -> Any:
    """What an operation was called with, or None if it takes no such argument or `backward` has freed it."""
    try:
        value = getattr(node, f"_saved_{name}")
    except (AttributeError, RuntimeError):
        return None
    return tuple(map(_signed, value)) if isinstance(value, tuple) else _signed(value)


def _signed(value: Any) -> Any:
    # Autograd reports a negative integer as an unsigned one.
    return value - _UNSIGNED_RANGE if isinstance(value, int) and value >= _UNSIGNED_RANGE // 2 else value


def in_place_operation(node: Node) -> Node | None:
    """The operation that a `CopySlices` node applied to a view."""
    return getattr(node, "_wrapped_node", None)


def version(tensor: Tensor) -> int:
    """How often a tensor, or a view of it, was changed in place."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def fresh_alias(tensor: Tensor) -> Tensor:
    """The same memory, in a tensor whose views point back to it and whose changes are counted."""
    if not tensor.is_inference():
        return tensor.detach()
    with torch.inference_mode(False):  # Inference tensors do neither.
        if type(tensor) is not Tensor:
            return tensor.clone()
        return tensor.new_empty(0).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )


def detached_from_its_base(tensor: Tensor) -> Tensor:
    """A linear layer returns token logits as a view. Its matrix product saves no result, so they need not be one."""
    base = tensor._base
    if base is None or base.grad_fn is None or operation_name(base.grad_fn) != "Addmm" or not eager():
        return tensor
    if not (tensor.is_contiguous() and base.is_contiguous() and tensor.numel() == base.numel()):
        return tensor
    return torch.ops.aten._unsafe_view(tensor, tensor.shape)


def transforming() -> bool:
    """Whether this runs under `vmap`, `grad` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def eager() -> bool:
    """Whether tensors are ordinary ones, whose values Python may look at."""
    return not (torch.compiler.is_compiling() or transforming())


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def exporting(x: object) -> bool:
    # Under torch.compile, older versions of torch answer `is_exporting` with a constant True. Their flag is right.
    exported = torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    return exported or torch.jit.is_tracing() or isinstance(x, torch.fx.Proxy)


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` made this copy."""
    return vars(module).get("_is_replica", False)


def items_of(container: nn.Module) -> dict[str, nn.Module]:
    """A container's items. `named_children` would skip one that is listed twice."""
    return {name: item for name, item in container._modules.items() if item is not None}


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


@contextmanager
def intercepting(module: nn.Module, wrapper: Callable[..., Any], *, with_hooks: bool) -> Iterator[None]:
    """Have `wrapper(run, *args, **kwargs)` called in place of the module's `forward`, or of that and its hooks."""
    name = "_call_impl" if with_hooks else "forward"
    overridden = name in vars(module)
    run = getattr(module, name)
    vars(module)[name] = lambda *args, **kwargs: wrapper(run, *args, **kwargs)
    try:
        yield
    finally:
        if overridden:
            vars(module)[name] = run
        else:
            del vars(module)[name]
