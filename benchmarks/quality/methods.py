"""One training run, with any of the compared methods."""

import math
from collections.abc import Callable
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical

import mireg

from ..common import Row, autocast, logits_for, train
from . import rivals
from .scores import best_temperature, detection, scores
from .tasks import Task, crop_and_flip

MEASURED = 4000  # Test examples.
# The values of each tuned method, and where its search starts.
LADDERS = {
    "dropout": ((0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95), 0.2),
    "weight decay": ((0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0), 1.0),
    "label smoothing": ((0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 0.95, 0.98, 0.99), 0.2),
    "mixup": ((0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0), 0.3),
    "hand-written VIB": ((1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0), 1e-3),
    "fixed β": ((1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0), 1e-3),
}
RIVALS = [method for method in LADDERS if method != "fixed β"]
# Each of these is one run, with the same settings on every task: whether it is deep, and whether it is steered.
UNTUNED = {
    "default β": (False, False),
    "default β, deep": (True, False),
    "AutoBeta": (False, True),
    "AutoBeta, deep": (True, True),
}


def build(task: Task, method: str, value: float) -> Callable[[Tensor, Tensor], Tensor]:
    """Change the task's model as the method needs, and return the criterion."""
    loss = nn.CrossEntropyLoss(label_smoothing=value if method == "label smoothing" else task.smoothing)
    if method == "dropout":
        rivals.add_dropout(task, value)
    if method == "hand-written VIB":
        return rivals.add_vib(task, loss, value)
    if method == "fixed β":
        return mireg.InformationPenalty(loss, mireg.attach(task.model), value)
    if method in UNTUNED:
        deep, steered = UNTUNED[method]
        mireg.attach(task.model, deep=deep, example_input=task.train.x[:2])
        return mireg.InformationPenalty(loss, task.model, mireg.AutoBeta() if steered else None)
    return loss


def adamw(task: Task, weight_decay: float) -> torch.optim.Optimizer:
    matrices = [parameter for parameter in task.model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in task.model.parameters() if parameter.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(groups, task.lr, fused=True)


def fit(task: Task, method: str, value: float, bf16: bool, device: torch.device) -> Row:
    """Train once. Score the last epoch, and the one that validates best under its own temperature."""

    def augment(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        x = crop_and_flip(x) if task.augmented else x
        return rivals.mixup(x, y, task.classes, value) if method == "mixup" else (x, y)

    def logits(x: Tensor) -> Tensor:
        return logits_for(model, x, bf16).nan_to_num()

    bf16 = bf16 and task.stages is not None  # It saves time on pretrained backbones alone.
    criterion = build(task, method, value)
    model = task.model.to(device)
    optimizer = adamw(task, value if method == "weight decay" else task.weight_decay)
    steps = task.epochs * math.ceil(len(task.train) / task.batch_size)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    best: Row = {"validation": math.inf}
    for epoch in train(
        model, criterion, optimizer, task.train, task.epochs, task.batch_size, bf16, cosine.step, augment
    ):
        validation = logits(task.validation.x)
        if isinstance(criterion, mireg.InformationPenalty):
            criterion.step(F.cross_entropy(validation, task.validation.y))
        temperature, loss = best_temperature(validation, task.validation.y)
        if epoch == 1 or loss < best["validation"]:
            best = {"validation": loss, "epoch": epoch, "temperature": temperature}
            best_weights = deepcopy(model.state_dict())
    test = logits(task.test.x)
    row = {"last": scores(test, task.test.y), "last, scaled": scores(test / temperature, task.test.y)}
    if task.foreign is not None and method == "plain":
        entropies = [Categorical(logits=each).entropy() for each in (test, logits(task.foreign))]
        row["detection"] = {"entropy": detection(*entropies)}
    if method == "AutoBeta":
        with autocast(model, bf16):
            row.update(_what_it_measures(task, device))
    if best["epoch"] != task.epochs:
        model.load_state_dict(best_weights)
        test = logits(task.test.x)
    return {**row, "stopped": scores(test / best["temperature"], task.test.y), **best}


def _what_it_measures(task: Task, device: torch.device) -> Row:
    """The report on the test set, and how well `predict` tells foreign inputs from familiar ones."""
    report = mireg.measure(task.model, task.test[:MEASURED].batches(250))
    ends = {"code": (report.lower, report.upper), "prediction": report.prediction}
    row: Row = {name: [end.value for end in bracket] for name, bracket in ends.items()}
    row.update(rate=report.rate.value, label=report.label.value)
    if task.foreign is not None:
        familiar = task.test.x[: len(task.foreign)]
        predictions = [mireg.predict(task.model, x.to(device)) for x in (familiar, task.foreign)]
        row["detection"] = {
            name: detection(*(getattr(each, name) for each in predictions)) for name in ("entropy", "rate")
        }
    return row
