"""Every private torch API that mireg relies on. A new release of torch should break no other file."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.hooks import RemovableHandle

Node = Any  # A `torch.autograd.graph.Node`.


def creation_order(node: Node) -> int:
    return node._sequence_nr()


def version(tensor: Tensor) -> int:
    """How often a tensor, or a view of it, was changed in place."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def with_a_new_node(tensor: Tensor) -> Tensor:
    """The same memory, behind a node that outlasts in-place changes, as that of a view does not."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def fresh_alias(tensor: Tensor) -> Tensor:
    """The same memory, in a tensor whose views point back to it and whose changes are counted."""
    if not tensor.is_inference():
        return tensor.detach()
    with torch.inference_mode(False):  # Inference tensors do neither.
        if type(tensor) is not Tensor:
            return tensor.clone()
        storage = tensor.untyped_storage()
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def transforming() -> bool:
    """Whether this runs under `vmap`, `grad` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def eager() -> bool:
    """Whether tensors are ordinary ones, whose values Python may look at."""
    return not (torch.compiler.is_compiling() or transforming())


def may_overwrite(*tensors: Tensor) -> bool:
    """Whether results may be changed in place. Selective checkpointing keeps them, and batched gradients are larger."""
    if not eager() or any(map(torch._C._functorch.is_legacy_batchedtensor, tensors)):
        return False
    if not torch._C._len_torch_dispatch_stack():
        return True
    return all(type(mode).__module__ != "torch.utils.checkpoint" for mode in _get_current_dispatch_mode_stack())


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def keeps_the_graph() -> bool:
    """Whether the backward pass that is under way has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def in_reentrant_checkpoint() -> bool:
    """Unlike `no_grad`, the forward of an autograd function turns forward-mode gradients off as well."""
    return eager() and not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def exporting(x: object = None) -> bool:
    # Under torch.compile, older versions of torch answer `is_exporting` with a constant True. Their flag is right.
    exported = torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    return exported or torch.jit.is_tracing() or isinstance(x, torch.fx.Proxy)


def with_side_effects(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Let the compiler trace a change to a Python object inside a checkpoint. The backward pass does not repeat it."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, x)


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """Run a compiled model's own Python, so that hooks which were added after compiling take part."""
    with ExitStack() as stack:
        for module in filter(is_compiled, model.modules()):
            if module._compiled_call_impl is not None:
                stack.callback(setattr, module, "_compiled_call_impl", module._compiled_call_impl)
                module._compiled_call_impl = None
            if "_orig_mod" in module._modules:
                stack.callback(vars(module).__setitem__, "forward", vars(module)["forward"])
                vars(module)["forward"] = module._orig_mod
        yield


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` made this copy."""
    return vars(module).get("_is_replica", False)


def items_of(container: nn.Module) -> dict[str, nn.Module]:
    """A container's items. `named_children` would skip one that is listed twice."""
    return {name: item for name, item in container._modules.items() if item is not None}


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def run_last(module: nn.Module, forward_hook: RemovableHandle) -> None:
    if len(module._forward_hooks) > 1:
        module._forward_hooks.move_to_end(forward_hook.id)  # type: ignore[attr-defined]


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
