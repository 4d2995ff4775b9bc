"""What wrong labels cost, and the passes over a data set."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import timm
import torch
from torch import nn

import mireg

from ..common import data
from .timing import Case

IMAGES = 5000
STAGES = "layer1", "layer2", "layer3", "layer4"


def noisy_label_loss() -> Iterator[Case]:
    """The two losses alone, forward and backward, beside a whole step. Sixteen calls span one update of the matrix."""
    calls = 16
    for classes in 10, 1000:
        model, x = timm.create_model("resnet18", num_classes=classes), torch.randn(32, 3, 64, 64)
        y, logits = torch.randint(classes, (32,)), torch.randn(32, classes, requires_grad=True)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

        def step(model: nn.Module = model, optimizer: torch.optim.Optimizer = optimizer, x=x, y=y) -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

        def ours(loss: nn.Module = mireg.NoisyLabelLoss(classes), logits=logits, y=y) -> None:  # noqa: B008
            for _ in range(calls):
                loss(logits, y).backward()

        rival = {f"{calls} steps of ResNet-18 at 64 pixels": step}
        yield Case(
            f"{calls} calls of `NoisyLabelLoss`, {classes:,} classes",
            ours,
            rival,
            dict.fromkeys(rival, 1 / calls),
            counted=False,
        )


def passes(folder: Path) -> Iterator[Case]:
    images = data.images("cifar10", folder)[1][:IMAGES].map(partial(data.for_imagenet, size=32))
    stock = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).eval()

    @torch.no_grad()
    def one_pass() -> list[torch.Tensor]:
        return [stock(x) for x in images.x.split(100)]

    # The head is new, so the labels are drawn from its own predictions.
    logits = torch.cat(one_pass())
    loader = data.Split(images.x, torch.distributions.Categorical(logits=2 * logits).sample()).batches(100)
    loss = mireg.NoisyLabelLoss(10)
    loss(logits[:100].requires_grad_(), loader[0][1]).backward()
    rival = {"one pass of the model": one_pass}
    yield Case(
        "`label_errors`, 5,000 images",
        partial(mireg.label_errors, stock, loader, loss, progress=False),
        rival,
        counted=False,
    )
    yield Case("`calibrate`, 5,000 images", partial(mireg.calibrate, stock, loader), rival, counted=False)
    probe = partial(mireg.probe, stock, loader, prices=[1e-4], steps=10, progress=False)
    rival = {"four single probes": lambda: [probe(after=name) for name in STAGES]}
    yield Case("`probe` at four sites, one price, 5,000 images", partial(probe, after=STAGES), rival, counted=False)
