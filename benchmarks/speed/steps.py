"""Whole training steps, beside the same function by hand: on a small model, and compiled."""

from collections.abc import Callable, Iterator
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import MeanMetric

import mireg

from .rivals import SameFunction
from .timing import Case, Run

STRENGTH = 0.02


def first_model() -> tuple[nn.Sequential, Tensor]:
    """That of the manual."""
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), torch.rand(50, 64)


def other_model() -> tuple[nn.Sequential, Tensor]:
    """It took no part in profiling."""
    return nn.Sequential(
        nn.Linear(300, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    ), torch.rand(128, 300)


def convnet() -> tuple[nn.Sequential, Tensor]:
    stages = [(nn.Conv2d(inputs, 32, 3, 1, 1), nn.ReLU()) for inputs in (3, 32, 32)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*(each for stage in stages for each in stage), *head), torch.randn(32, 3, 32, 32)


class ByHand(nn.Module):
    """An attached `nn.Sequential`, written out. It returns the logits, the rate and the nats for each scalar."""

    def __init__(self, attached: nn.Sequential) -> None:
        super().__init__()
        sites = {
            str(at): SameFunction(each.bottleneck) for at, each in enumerate(attached) if hasattr(each, "bottleneck")
        }
        self.sites = nn.ModuleDict(sites)
        self.layers = mireg.detach(deepcopy(attached))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rates, per_scalar = [], []
        for at, layer in enumerate(self.layers):
            if str(at) in self.sites:
                x, kl = self.sites[str(at)](x)
                rates.append(kl)
                per_scalar.append(kl / x.shape[1:].numel())
            x = layer(x)
        return x, sum(rates[1:], rates[0]), sum(per_scalar[1:], per_scalar[0])


def _stepping(model: nn.Module, loss: Callable[[], Tensor]) -> Run:
    # With no learning, so that every round times the same numbers.
    optimizer = torch.optim.AdamW(model.parameters(), 0.0)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def _ours(model: nn.Module, call: Callable[[Tensor], Tensor], x: Tensor, y: Tensor, beta: object, metric: bool) -> Run:
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, beta)
    information = mireg.MutualInformation()

    def loss() -> Tensor:
        logits = call(x)
        value = criterion(logits, y)
        if metric:
            information.update(logits)
        return value

    step = _stepping(model, loss)
    for _ in range(5):
        step()
    return step


def _theirs(model: ByHand, call: Callable[[Tensor], tuple[Tensor, ...]], x: Tensor, y: Tensor, metric: bool) -> Run:
    information = MeanMetric()

    def loss() -> Tensor:
        logits, rate, per_scalar = call(x)
        task = F.cross_entropy(logits, y)
        if metric:
            information.update(rate.detach())
        return task + STRENGTH / len(model.sites) * task.detach() * per_scalar

    return _stepping(model, loss)


def small_steps() -> Iterator[Case]:
    for name, build in {"the first model": first_model, "a wider MLP": other_model}.items():
        for deep in False, True:
            stock, x = build()
            y = torch.randint(10, x.shape[:1])
            model = mireg.attach(deepcopy(stock), deep=deep)
            ours = _ours(model, model, x, y, None, metric=True)
            by_hand = ByHand(model)
            rivals = {
                "the same function by hand": _theirs(by_hand, by_hand, x, y, metric=True),
                "the stock model": _stepping(stock, lambda stock=stock, x=x, y=y: F.cross_entropy(stock(x), y)),
            }
            yield Case(f"{name}, {'every stage' if deep else 'head'}, with the metric", ours, rivals)


def operations() -> Iterator[Case]:
    """Without an optimizer, which fuses its own operations on a GPU."""
    for name, beta in {"the default β": None, "`AutoBeta`": mireg.AutoBeta()}.items():
        stock, x = first_model()
        y = torch.randint(10, x.shape[:1])
        model = mireg.attach(deepcopy(stock))

        def step(net: nn.Module, loss: Callable[..., Tensor], x: Tensor = x, y: Tensor = y) -> Run:
            return lambda: net.zero_grad() or loss(net(x), y).backward()

        ours = step(model, mireg.InformationPenalty(nn.CrossEntropyLoss(), model, beta))
        yield Case(
            f"the first model, head, {name}, no optimizer", ours, {"the stock model": step(stock, F.cross_entropy)}
        )


def compiled_steps() -> Iterator[Case]:
    for name, build in {"a small CNN": convnet, "a wider MLP": other_model}.items():
        stock, x = build()
        y = torch.randint(10, x.shape[:1])
        model, eager = (mireg.attach(deepcopy(stock), deep=True) for _ in range(2))
        uncompiled = _ours(eager, eager, x, y, None, metric=False)
        by_hand = ByHand(eager)
        rivals = {
            "the same model, uncompiled": uncompiled,
            "the same function by hand, compiled": _theirs(by_hand, torch.compile(by_hand), x, y, metric=False),
        }
        yield Case(
            f"{name}, every stage, compiled", _ours(model, torch.compile(model), x, y, None, metric=False), rivals
        )
