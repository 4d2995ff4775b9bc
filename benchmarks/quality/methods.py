"""One training run, with any of the compared methods."""

import math
from copy import deepcopy
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mireg

from ..common import Row, logits_for, train
from ..common.data import Split
from . import rivals
from .scores import post_processing, precision, scores
from .tasks import Task

# The values of each tuned rival, and where its search starts.
LADDERS = {
    "dropout": ((0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95), 0.2),
    "weight decay": ((0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0), 3.0),
    "label smoothing": ((0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 0.95, 0.98, 0.99), 0.4),
    "mixup": ((0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0), 1.0),
    "hand-written VIB": ((1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0), 1e-2),
    "GCE": ((0.1, 0.3, 0.5, 0.7, 0.85, 1.0), 0.7),
    "ELR": ((0.1, 0.3, 1.0, 3.0, 7.0, 15.0, 30.0), 3.0),
}
#: A rival with this ending trains through mireg's label channel, without a bottleneck.
WITH_CHANNEL = " with the channel"
# mireg's methods: whether each is deep, whether it is steered, and whether it has the label channel.
UNTUNED = {
    "three lines": (False, False, False),
    "AutoBeta": (False, True, False),
    "AutoBeta, deep": (True, True, False),
    "NoisyLabelLoss": (True, True, True),
}
FOLDS = 5  # cleanlab's default.


class Training:
    """A task's model, changed as a method needs, and what it is trained on."""

    def __init__(self, task: Task, method: str, value: float, device: torch.device) -> None:
        deep, steered, has_channel = UNTUNED.get(method, (False, False, method.endswith(WITH_CHANNEL)))
        method = method.removesuffix(WITH_CHANNEL)
        self.labels = task.train.y.to(device)
        self.channel = mireg.NoisyLabelLoss(task.classes) if has_channel else None
        self.mixup = rivals.Mixup(value) if method == "mixup" else None
        self.early_learning = rivals.EarlyLearning(task) if method == "ELR" else None
        self.value = value
        self.loss: rivals.Loss = nn.CrossEntropyLoss(label_smoothing=value if method == "label smoothing" else 0.0)
        if method == "GCE":
            self.loss = rivals.generalized_cross_entropy(value)
        if method in UNTUNED:
            mireg.attach(task.model, deep=deep, example_input=task.train.x[:2])
            self.loss = mireg.InformationPenalty(
                self.channel or self.loss, task.model, mireg.AutoBeta() if steered else None
            )
        elif has_channel:
            self.loss = self._through_the_channel(self.loss)
        if method == "dropout":
            rivals.add_dropout(task, value)
        if method == "hand-written VIB":
            self.loss = rivals.add_vib(task, self.loss, value)
        if self.channel is not None:
            self.channel.to(device)
        self.weight_decay = value if method == "weight decay" else 0.0

    def augment(self, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        return x if self.mixup is None else self.mixup.inputs(x), rows

    def __call__(self, logits: Tensor, rows: Tensor) -> Tensor:
        y = self.labels[rows]
        loss = self.loss(logits, y) if self.mixup is None else self.mixup.loss(self.loss, logits, y)
        return loss if self.early_learning is None else loss + self.value * self.early_learning(logits, rows)

    @torch.no_grad()
    def validate(self, logits: Tensor, y: Tensor) -> None:
        if isinstance(self.loss, mireg.InformationPenalty):
            self.loss.step(self.loss(logits.to(self.labels.device), y.to(self.labels.device)))

    def _through_the_channel(self, loss: rivals.Loss) -> rivals.Loss:
        def through(logits: Tensor, y: Tensor) -> Tensor:
            estimating = self.channel(logits, y)  # Its backward pass is what estimates the confusions.
            with torch.autocast(logits.device.type, enabled=False):
                given = (logits.float().softmax(1) @ self.channel.confusions).clamp_min(1e-12)
                return loss(given.log(), y) + 0 * estimating

        return through


def adamw(task: Task, weight_decay: float) -> torch.optim.Optimizer:
    matrices = [parameter for parameter in task.model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in task.model.parameters() if parameter.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(groups, task.lr, fused=True)


def fit(task: Task, method: str, value: float, bf16: bool, device: torch.device) -> Row:
    """Train once, and score the last epoch. Then score the best one with its post-processing, and keep its weights."""

    def logits(split: Split) -> Tensor:
        return logits_for(model, split.x, bf16).nan_to_num()

    bf16 = bf16 and task.stages is not None  # It saves time on pretrained backbones alone.
    training = Training(task, method, value, device)
    model = task.model.to(device)
    optimizer = adamw(task, training.weight_decay)
    steps = task.epochs * math.ceil(len(task.train) / task.batch_size)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    numbered = Split(task.train.x, torch.arange(len(task.train)))
    best = None
    for epoch in train(
        model, training, optimizer, numbered, task.epochs, task.batch_size, bf16, cosine.step, training.augment
    ):
        validation = logits(task.validation)
        training.validate(validation, task.validation.y)
        fitted = post_processing(validation, task.validation.y, task.wrong is not None)
        if best is None or fitted.validation < best.validation:
            best, best_epoch, best_weights = fitted, epoch, deepcopy(model.state_dict())
    test = logits(task.test)
    row = {"last": scores(test, task.test.y), "epoch": best_epoch, **best._asdict()}
    if training.channel is not None:
        row["error_rate"] = training.channel.error_rate
    if task.wrong is not None and method == "NoisyLabelLoss":
        errors = mireg.label_errors(model, task.train.batches(), training.channel, progress=False)
        row.update(precision=precision(errors.probability, task.wrong))
    if best_epoch != task.epochs:
        model.load_state_dict(best_weights)
        test = logits(task.test)
    if task.wrong is not None:
        losses = F.cross_entropy(logits(task.train) / best.temperature, task.train.y, reduction="none")
        row.setdefault("precision", precision(losses, task.wrong))
        row["wrong"] = task.wrong.float().mean().item()
    return {**row, "stopped": scores(test / best.temperature, task.test.y)}


def cross_validate(task: Task, bf16: bool, device: torch.device) -> Row:
    """cleanlab's ranking, from the probabilities that five plain runs give to the examples that they left out."""
    from cleanlab.rank import get_label_quality_scores

    probs = torch.zeros(len(task.train), task.classes)
    folds = torch.arange(len(task.train)) % FOLDS
    for fold in range(FOLDS):
        left_out = folds == fold
        part = replace(task, model=deepcopy(task.model), train=task.train[~left_out], test=task.test[:100])
        temperature = fit(replace(part, wrong=task.wrong[~left_out]), "plain", 0.0, bf16, device)["temperature"]
        probs[left_out] = (logits_for(part.model, task.train.x[left_out]) / temperature).softmax(1)
    quality = get_label_quality_scores(task.train.y.numpy(), probs.double().numpy())
    return {"precision": precision(-torch.tensor(quality), task.wrong)}
