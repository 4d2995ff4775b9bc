"""Autograd functions with a backward pass written by hand.

On a large batch, the time goes into allocating temporaries, and autograd makes one or two for every operation.
"""

import inspect
from typing import Any

import torch
from torch import Tensor


class Fused(torch.autograd.Function):
    """Saves its inputs. The backward pass must be differentiable, and work under `vmap`."""

    generate_vmap_rule = True

    def __init_subclass__(cls) -> None:
        # `apply` looks the signature up on every call, which takes longer than the formula does on a small batch.
        vars(cls.forward)["__signature__"] = inspect.signature(cls.forward)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs)


def evaluate(formula: type[Fused], *inputs: Tensor) -> Any:
    # The compiler fuses and differentiates the plain formula itself.
    plain = torch.compiler.is_compiling() or not torch.is_grad_enabled()
    return formula.forward(*inputs) if plain else formula.apply(*inputs)


def times(temporary: Tensor, factor: Tensor) -> Tensor:
    """In place, unless the product is being differentiated."""
    return temporary * factor if torch.is_grad_enabled() else temporary.mul_(factor)
