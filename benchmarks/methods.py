"""The regularizers that the quality benchmark compares, and one training run with any of them."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torchmetrics.functional.classification import multiclass_calibration_error

import mireg

from .common import Row, accuracy, autocast, logits_for, train
from .tasks import Task

# Each tuned method gets three values, and so three runs to AutoBeta's one.
GRIDS = {
    "plain": (0.0,),
    "dropout": (0.2, 0.5, 0.8),
    "label smoothing": (0.03, 0.1, 0.3),
    "weight decay": (0.1, 1.0, 5.0),
    "hand-written VIB": (1e-3, 1e-2, 1e-1),
    "fixed β": (1e-3, 1e-2, 1e-1),
    "AutoBeta": (0.0,),
    "AutoBeta, every layer": (0.0,),
}


class HandWrittenVIB(nn.Module):
    """The usual lines: two linear maps, a sample, and the KL to N(0, I)."""

    def __init__(self, features: int, latent: int) -> None:
        super().__init__()
        self.mean, self.log_variance = nn.Linear(features, latent), nn.Linear(features, latent)

    def forward(self, x: Tensor) -> Tensor:
        mean, log_variance = self.mean(x).float(), self.log_variance(x).float()
        self.kl = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).flatten(1).sum(1).mean()
        return mean + (0.5 * log_variance).exp() * torch.randn_like(mean) if self.training else mean


def build(task: Task, method: str, value: float) -> tuple[nn.Module, Callable[[Tensor, Tensor], Tensor]]:
    head = nn.Linear(task.width, task.classes)
    middle: nn.Module = nn.Dropout(value) if method == "dropout" else nn.Identity()
    if method == "hand-written VIB":
        middle = HandWrittenVIB(task.width, task.width)
    model = nn.Sequential(OrderedDict(backbone=task.backbone, middle=middle, head=head))
    loss = nn.CrossEntropyLoss(label_smoothing=value if method == "label smoothing" else 0.0)
    if method == "hand-written VIB":
        return model, lambda logits, y: loss(logits, y) + value * middle.kl
    if method == "fixed β" or method.startswith("AutoBeta"):
        beta = value if method == "fixed β" else mireg.AutoBeta()
        linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        mireg.attach(model, before=linear if method.endswith("every layer") else None)
        return model, mireg.InformationPenalty(loss, model, beta)
    return model, loss


def fit(task: Task, method: str, value: float, bf16: bool) -> Row:
    """Train once, and score the last epoch and the best one on the validation set, with and without a temperature."""
    bf16 = bf16 and task.end_to_end
    model, criterion = build(task, method, value)
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": value * (method == "weight decay")}, {"params": vectors}]
    optimizer = torch.optim.AdamW(groups, task.lr, weight_decay=0, fused=True)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.epochs * -(-len(task.train) // task.batch_size))
    best: tuple[float, Any, Any] = (torch.inf, None, None)
    for _ in train(model, criterion, optimizer, task.train, task.epochs, task.batch_size, bf16, cosine.step):
        validation = logits_for(model, task.validation.x, bf16)
        loss = F.cross_entropy(validation, task.validation.y).item()
        if isinstance(criterion, mireg.InformationPenalty):
            criterion.step(loss)
        if best[1] is None or loss < best[0]:
            best = loss, validation, {key: tensor.clone() for key, tensor in model.state_dict().items()}
    test = logits_for(model, task.test.x, bf16)
    row = {"last": scores(task, validation, test), "ood": out_of_distribution(task, model, test, bf16)}
    if isinstance(criterion, mireg.InformationPenalty):
        with autocast(bf16):
            averaged = [
                torch.cat([mireg.predict(model, x).probs.clamp_min(1e-30).log() for x, _ in split.batches()])
                for split in (task.validation, task.test)
            ]
        row.update(beta=criterion.beta, rate=criterion.rate.item(), predict=scores(task, *averaged))
    if best[1] is not validation:
        model.load_state_dict(best[2])
        test = logits_for(model, task.test.x, bf16)
    return {**row, "early": scores(task, best[1], test)}


def scores(task: Task, validation: Tensor, test: Tensor) -> Row:
    """Validation NLL, then test accuracy, NLL and ECE. The same again under the best validation temperature."""
    validation, test = validation.nan_to_num(), test.nan_to_num()
    temperature = min(torch.logspace(-1, 1.5, 126), key=lambda t: F.cross_entropy(validation / t, task.validation.y))
    return {
        name: {
            "validation": F.cross_entropy(validation / t, task.validation.y).item(),
            "accuracy": accuracy(test, task.test.y),
            "nll": F.cross_entropy(test / t, task.test.y).item(),
            "ece": multiclass_calibration_error((test / t).softmax(1), task.test.y, task.classes).item(),
        }
        for name, t in {"raw": 1.0, "scaled": temperature}.items()
    }


def out_of_distribution(task: Task, model: nn.Module, test: Tensor, bf16: bool) -> Row:
    """AUROC for telling foreign inputs from as many test inputs."""
    if task.foreign is None:
        return {}
    size = len(task.foreign)
    logits = torch.cat([test[:size], logits_for(model, task.foreign, bf16)]).nan_to_num()
    signals = {"max softmax": -logits.softmax(1).amax(1)}
    if mireg.bottlenecks(model):
        with autocast(bf16):
            predictions = [mireg.predict(model, x) for x in (task.test.x[:size], task.foreign)]
        signals.update({name: torch.cat([getattr(p, name) for p in predictions]) for name in ("rate", "entropy")})
    return {name: roc_auc_score(torch.arange(2 * size) >= size, signal) for name, signal in signals.items()}
