"""The training loop."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .data import Split

Augment = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

EVAL_BATCH = 250


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def autocast(model: nn.Module, bf16: bool) -> AbstractContextManager[Any]:
    return torch.autocast(device_of(model).type, torch.bfloat16, enabled=bf16)


def train(
    model: nn.Module,
    criterion: Callable[[Any, Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    data: Split,
    epochs: int,
    batch_size: int,
    bf16: bool = False,
    after_step: Callable[[], Any] = lambda: None,
    augment: Augment = lambda x, y: (x, y),
) -> Iterator[int]:
    """Train, and yield the number of each finished epoch with the model in eval mode."""
    order = torch.Generator().manual_seed(torch.initial_seed())  # The same batches for every method.
    device = device_of(model)
    for epoch in tqdm(range(1, epochs + 1), unit="epoch", leave=False, disable=None):
        model.train()
        for rows in torch.randperm(len(data), generator=order).split(batch_size):
            x, y = augment(data.x.index_select(0, rows), data.y[rows])
            with autocast(model, bf16):
                loss = criterion(model(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            after_step()
        model.eval()
        yield epoch


@torch.no_grad()
def logits_for(model: nn.Module, x: Tensor, bf16: bool = False) -> Tensor:
    device = device_of(model)
    with autocast(model, bf16):
        return torch.cat([model(batch.to(device)).detach().float().cpu() for batch in x.split(EVAL_BATCH)])


def accuracy(scores: Tensor, y: Tensor) -> float:
    return (scores.argmax(1) == y).float().mean().item()
