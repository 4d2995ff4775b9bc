"""The comparisons of the speed benchmark. Each generator yields cases, and builds one only when it is its turn."""

import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal
from torch.testing import assert_close
from torchmetrics import MeanMetric

import mireg
from mireg.attaching import KINDS

from . import rivals
from .methods import HandWrittenVIB


@dataclass
class Case:
    name: str
    ours: Callable[[], Any]
    #: By name: what the rival runs, and the speed-up over it that is the target.
    rivals: dict[str, tuple[Callable[[], Any], float]]
    #: The share of its work that a slow rival is timed on.
    shares: dict[str, float] = field(default_factory=dict)
    #: How many times the usual time it takes to resolve the target.
    patience: float = 1.0


def _backward(forward: Callable[[], tuple[Tensor, Tensor]], x: Tensor, module: nn.Module) -> Callable[[], None]:
    """A step from a sample and its penalty, with a gradient that arrives from a head."""
    upstream = torch.randn_like(forward()[0])

    def step() -> None:
        x.grad = None
        module.zero_grad()
        torch.autograd.backward(forward(), (upstream, None))

    return step


def _ours(layer: nn.Module, x: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    criterion = mireg.InformationPenalty(None, layer, 1.0)
    return lambda: (out := layer(x), criterion.penalty(out))


def default_layers() -> Iterator[Case]:
    for kind, (rows, width) in product(["gaussian", "lognormal"], [(64, 512), (640, 512), (64, 5120), (6304, 768)]):
        x = torch.randn(rows, width, requires_grad=True)
        layer, vib = KINDS[kind](width), HandWrittenVIB(width, width)
        others = {"hand-written VIB": (_backward(lambda: (vib(x), vib.kl), x, vib), 3.0)}
        try:
            from ib_components.compressor.vib_compressor import LayerwiseVIBCompressor

            peer = LayerwiseVIBCompressor(width, width)
            others["ib-components"] = _backward(lambda: ((out := peer(x))[0], out[1]["kl"].mean()), x, peer), 3.0
        except ImportError:
            warnings.warn("Skipping a rival: pip install ib-components", stacklevel=1)
        yield Case(f"default {kind}, {rows}×{width}", _backward(_ours(layer, x), x, layer), others)


def latent_layers() -> Iterator[Case]:
    """With eight inputs, so that the time is that of sampling and the KL, not of the linear maps that both share."""
    for kind, (rows, width) in product(KINDS, [(64, 256), (4096, 512)]):
        x, layer = torch.randn(rows, 8, requires_grad=True), KINDS[kind](8, width, prior="standard")
        forwards = {
            "torch.distributions": (partial(rivals.with_distributions, kind, layer, x), 2.0),
            "hand-written": (partial(rivals.by_hand, kind, layer, x), 1.5),
            "hand-written, compiled": (partial(torch.compile(rivals.by_hand, dynamic=False), kind, layer, x), 1.5),
        }
        ours = _ours(layer, x)
        for forward, _ in forwards.values():
            assert_close(forward()[1], ours()[1], rtol=1e-2, atol=0)
        others = {name: (_backward(forward, x, layer), target) for name, (forward, target) in forwards.items()}
        yield Case(f"latent {kind}, {rows}×{width}", _backward(ours, x, layer), others)


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def _step(optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor]) -> Callable[[], None]:
    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def tiny_step() -> Iterator[Case]:
    x, y = torch.randn(32, 20), torch.randint(3, (32,))
    model = nn.Sequential(
        nn.Linear(20, 32), nn.ReLU(), mireg.GaussianBottleneck(32, 8, prior="standard"), nn.Linear(8, 3)
    )
    plain, criterion = deepcopy(model), mireg.InformationPenalty(nn.CrossEntropyLoss(), model)

    def loss() -> Tensor:
        code, kl = rivals.by_hand("gaussian", plain[2], plain[1](plain[0](x)))
        return F.cross_entropy(plain[3](code), y) + 1e-3 * kl

    yield Case(
        "whole step, tiny MLP",
        _step(_adamw(model), lambda: criterion(model(x), y)),
        {"hand-written": (_step(_adamw(plain), loss), 1.0)},
    )


def _backbone(name: str) -> tuple[nn.Module, Tensor]:
    if name == "DistilBERT":
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        return DistilBertForSequenceClassification(DistilBertConfig()), torch.randint(1, 1000, (16, 32))
    size = 224 if "vit" in name else 128
    return timm.create_model(name, num_classes=10), torch.randn(8, 3, size, size)


def backbones() -> Iterator[Case]:
    for name in "resnet18", "resnet50", "vit_tiny_patch16_224", "DistilBERT":
        stock, x = _backbone(name)
        # The two share their weights and optimizer: where those lie in memory matters more than 1%.
        model = mireg.attach(deepcopy(stock, {id(weight): weight for weight in stock.parameters()}))
        optimizer, y = _adamw(model), torch.randint(2, (len(x),))
        criterion, metric = mireg.InformationPenalty(nn.CrossEntropyLoss(), model), mireg.MutualInformation()

        def loss() -> Tensor:
            value = criterion(output := model(x), y)
            metric.update(output)
            return value

        plain = _step(optimizer, lambda: F.cross_entropy(getattr(out := stock(x), "logits", out), y))
        yield Case(f"training step, {name}", _step(optimizer, loss), {"without mireg": (plain, 1 / 1.01)}, patience=30)
        infer = [torch.no_grad()(partial(each.eval(), x)) for each in (model, stock)]
        yield Case(f"eval, {name}", infer[0], {"without mireg": (infer[1], 1 / 1.01)}, patience=10)
        if name == "resnet18":
            yield Case(
                "predict, 32 samples, resnet18",
                partial(mireg.predict, model, x),
                {"32 passes": (infer[1], 25.0)},
                {"32 passes": 1 / 32},
            )
            building = {"building it alone": (partial(timm.create_model, name), 1 / 1.1)}
            yield Case("build and attach, resnet18", lambda: mireg.attach(timm.create_model(name)), building)


def estimators() -> Iterator[Case]:
    def stream(estimator: str, posterior: Normal, examples: int = 4096) -> Tensor:
        metric = mireg.MutualInformation(estimator, examples=examples)
        for loc, scale in zip(posterior.loc.split(1000), posterior.scale.split(1000), strict=True):
            metric.update(Normal(loc, scale, validate_args=False))
        return metric.compute()

    for size, rows in (2048, 256), (20000, 20):
        posterior = Normal(0.1 * torch.randn(size, 256), 0.9 + 0.01 * torch.rand(size, 256), validate_args=False)
        if size == 2048:
            assert_close(
                rivals.broadcast_contrastive(posterior, size), stream("contrastive", posterior), rtol=0.12, atol=0
            )
        rival = {"broadcast log_prob": (partial(rivals.broadcast_contrastive, posterior, rows), 50.0)}
        yield Case(
            f"pairwise, N = {size}",
            partial(stream, "contrastive", posterior, size),
            rival,
            {"broadcast log_prob": rows / size},
        )
    for estimator in "covariance", "leave_one_out":
        short, long = (Normal(torch.randn(size, 32), 1.0) for size in (10**5, 10**6))
        rival = {"10 streams of 10⁵": (partial(stream, estimator, short), 1.0)}
        yield Case(f"{estimator}, a stream of 10⁶", partial(stream, estimator, long), rival, {"10 streams of 10⁵": 0.1})
    output = mireg.attach(nn.Linear(512, 10))(torch.randn(64, 512))
    rates, mean = mireg.rate(output).detach(), MeanMetric().to(output.device)
    yield Case(
        "metric update",
        partial(mireg.MutualInformation().update, output),
        {"MeanMetric": (partial(mean.update, rates), 1.0)},
    )
