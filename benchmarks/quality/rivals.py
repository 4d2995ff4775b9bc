"""The regularizers that mireg is compared with. None of this uses mireg."""

from collections.abc import Callable
from fnmatch import fnmatchcase

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .tasks import Task

Loss = Callable[[Tensor, Tensor], Tensor]


class HandWrittenVIB(nn.Module):
    """The usual lines: two linear maps, a sample, and the KL to N(0, I)."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.mean = nn.Linear(features, features)
        self.log_variance = nn.Linear(features, features)

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1)
        mean = self.mean(x).float()
        log_variance = self.log_variance(x).float()
        self.kl = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum(-1).mean()
        code = mean + (0.5 * log_variance).exp() * torch.randn_like(mean) if self.training else mean
        return code.movedim(-1, 1)


def affine_layers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, (nn.Linear, nn.Conv2d))]


def add_vib(task: Task, loss: Loss, beta: float) -> Loss:
    name = affine_layers(task.model)[-1]
    head = task.model.get_submodule(name)
    vib = HandWrittenVIB(head.weight.shape[1])
    task.model.set_submodule(name, nn.Sequential(vib, head))
    return lambda logits, y: loss(logits, y) + beta * vib.kl


def add_dropout(task: Task, rate: float) -> None:
    """Before every layer, at half the rate on a raw input. In a pretrained model, after each stage and at the head."""

    def before(name: str, rate: float) -> None:
        layer = task.model.get_submodule(name)
        layer.register_forward_pre_hook(lambda layer, args: F.dropout(args[0], rate, layer.training))

    *hidden, head = affine_layers(task.model)
    before(head, rate)
    if task.stages is None:
        for at, name in enumerate(hidden):
            before(name, rate if at else rate / 2)
        return
    for name, stage in task.model.named_modules():
        if fnmatchcase(name, task.stages) and name.count(".") == task.stages.count("."):
            stage.register_forward_hook(lambda stage, _, output: F.dropout(output, rate, stage.training))


class Mixup:
    """Mixes each batch with itself in reverse, and then the losses for the two labels."""

    def __init__(self, alpha: float) -> None:
        self.shares = torch.distributions.Beta(alpha, alpha)
        self.share = 0.0

    def inputs(self, x: Tensor) -> Tensor:
        self.share = self.shares.sample().item()
        return x.lerp(x.flip(0), self.share)

    def loss(self, loss: Loss, logits: Tensor, y: Tensor) -> Tensor:
        return (1 - self.share) * loss(logits, y) + self.share * loss(logits, y.flip(0))


def generalized_cross_entropy(q: float) -> Loss:
    """GCE, of Zhang and Sabuncu (2018): (1 − p^q) / q."""
    return lambda logits, y: (-torch.expm1(-q * F.cross_entropy(logits, y, reduction="none")) / q).mean()


class EarlyLearning:
    """The term that ELR, of Liu and others (2020), adds: it holds each prediction to its own running mean."""

    MOMENTUM = 0.7

    def __init__(self, task: Task) -> None:
        self.means = torch.zeros(len(task.train), task.classes)

    def __call__(self, logits: Tensor, rows: Tensor) -> Tensor:
        probs = logits.float().softmax(1).clamp(1e-4, 1 - 1e-4)
        self.means = self.means.to(probs.device)
        self.means[rows] = self.means[rows].lerp(F.normalize(probs.detach(), 1), 1 - self.MOMENTUM)
        return (1 - (self.means[rows] * probs).sum(1)).log().mean()
