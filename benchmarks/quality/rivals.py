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


def mixup(x: Tensor, y: Tensor, classes: int, alpha: float) -> tuple[Tensor, Tensor]:
    share = torch.distributions.Beta(alpha, alpha).sample().item()
    soft = F.one_hot(y, classes).float().movedim(-1, 1)
    return x.lerp(x.flip(0), share), soft.lerp(soft.flip(0), share)
