"""Whole models, beside the stock ones."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mireg

from .timing import Case, Run

NAMES = "resnet18", "mobilenetv3_small_100", "vit_tiny_patch16_224"
BATCH = 16
SAMPLES = 32


def _stock(name: str) -> tuple[nn.Module, Tensor]:
    size = 224 if "vit" in name else 128
    return timm.create_model(name, num_classes=10), torch.randn(BATCH, 3, size, size)


def _attached(stock: nn.Module, **sites: object) -> nn.Module:
    """The two share their weights: where those lie in memory matters more than 1%."""
    return mireg.attach(deepcopy(stock, {id(weight): weight for weight in stock.parameters()}), **sites)


def _training(name: str, where: str, stock: nn.Module, model: nn.Module, x: Tensor) -> Case:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model)
    y = torch.randint(10, (len(x),))

    def step(net: nn.Module, loss: Run) -> None:
        optimizer.zero_grad()
        loss(net.train()(x), y).backward()
        optimizer.step()

    rival = {"the stock model": partial(step, stock, F.cross_entropy)}
    return Case(f"training step, {name}, {where}", partial(step, model, criterion), rival, patience=6, counted=False)


def backbones() -> Iterator[Case]:
    for name in NAMES:
        stock, x = _stock(name)
        yield _training(name, "head", stock, _attached(stock), x)
        model = _attached(stock, deep=True)
        yield _training(name, "every stage", stock, model, x)
        ours, theirs = (torch.no_grad()(partial(each.eval(), x)) for each in (model, stock))
        yield Case(f"eval, {name}, every stage", ours, {"the stock model": theirs}, patience=4, counted=False)


def predictions() -> Iterator[Case]:
    stock, x = _stock("resnet18")
    passes = {f"{SAMPLES} passes": torch.no_grad()(partial(stock.eval(), x))}
    for where, sites in {"head": {}, "after layer3": {"after": "layer3"}}.items():
        ours = partial(mireg.predict, _attached(stock, **sites), x, samples=SAMPLES)
        yield Case(f"`predict`, resnet18, {where}", ours, passes, dict.fromkeys(passes, 1 / SAMPLES), counted=False)
    building = {"building it alone": partial(timm.create_model, "resnet18")}
    yield Case(
        "build and attach, resnet18", lambda: mireg.attach(timm.create_model("resnet18")), building, counted=False
    )
