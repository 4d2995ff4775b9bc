"""One layer with its penalty, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close

import mireg
from mireg.attaching.placing import KINDS
from mireg.rates import internals

from . import rivals
from .timing import Case, Run

BETA = 1e-3
CLASSES = 10
SHAPES = {"32×384": (32, 384), "4,096×384": (4096, 384), "NCHW 32×64×28×28": (32, 64, 28, 28)}
SHAPES["channels-last 32×64×28×28"] = SHAPES["NCHW 32×64×28×28"]
# These took no part in profiling.
OTHER_SHAPES = {"200×1,000": (200, 1000), "40,960×384": (40960, 384), "NCHW 12×96×40×40": (12, 96, 40, 40)}


def _step(loss: Callable[[], Tensor], *leaves: Tensor) -> Run:
    def step() -> None:
        for leaf in leaves:
            leaf.grad = None
        loss().backward()

    return step


def _through_autograd(run: Run) -> Run:
    """The same formulas without the hand-written backward: the ablation that justifies it."""

    def patched() -> None:
        with patch.object(internals, "may_overwrite", lambda *_: False):
            run()

    return patched


class _Head(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x if x.ndim == 2 else x.mean((2, 3)))


def _same_width(kind: str, name: str, shape: tuple[int, ...]) -> Case:
    x = torch.randn(shape)
    x = x.contiguous(memory_format=torch.channels_last) if name.startswith("channels-last") else x
    y = torch.randint(CLASSES, shape[:1])
    head = _Head(shape[1], CLASSES)
    model = nn.Sequential(KINDS[kind](shape[1], dim=-1 if len(shape) == 2 else 1), head)
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, BETA)
    for _ in range(10):
        criterion(model(x), y)
    by_hand = rivals.SameFunction(model[0])
    assert_close(by_hand(x)[1], mireg.rate(model(x)).mean(), rtol=1e-3, atol=0)

    def hand_written_loss() -> Tensor:
        code, kl = by_hand(x)
        return F.cross_entropy(head(code), y) + BETA * kl

    ours = _step(lambda: criterion(model(x), y), x.requires_grad_(), *model.parameters())
    others = {"the same function by hand": _step(hand_written_loss, x, *head.parameters(), *by_hand.parameters())}
    if name == "4,096×384":
        others["mireg without its hand-written backward"] = _through_autograd(ours)
    return Case(f"{kind}, {name}", ours, others)


def same_width_layers() -> Iterator[Case]:
    for kind, (name, shape) in product(["gaussian", "lognormal"], SHAPES.items()):
        yield _same_width(kind, name, shape)


def other_shapes() -> Iterator[Case]:
    for kind, (name, shape) in product(["gaussian", "lognormal"], OTHER_SHAPES.items()):
        yield _same_width(kind, name, shape)


def _latent(kind: str, rows: int, width: int) -> Case:
    """With eight inputs, so that the time is that of sampling and the KL, not of the linear maps that both share."""
    x = torch.randn(rows, 8, requires_grad=True)
    y = torch.randint(CLASSES, (rows,))
    model = nn.Sequential(KINDS[kind](8, width, prior="standard"), nn.Linear(width, CLASSES))
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, BETA)

    def loss_with(lines: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
        code, kl = lines(kind, model[0], x)
        return F.cross_entropy(model[1](code), y) + BETA * kl

    assert_close(rivals.by_hand(kind, model[0], x)[1], mireg.rate(model(x)).mean(), rtol=1e-2, atol=0)
    ours = _step(lambda: criterion(model(x), y), x, *model.parameters())
    others = {"the usual lines": _step(partial(loss_with, rivals.by_hand), x, *model.parameters())}
    if rows > 1000:
        others["mireg without its hand-written backward"] = _through_autograd(ours)
    return Case(f"latent {kind}, {rows:,}×{width}", ours, others)


def latent_layers() -> Iterator[Case]:
    for kind, (rows, width) in product(KINDS, [(64, 256), (4096, 512)]):
        yield _latent(kind, rows, width)
