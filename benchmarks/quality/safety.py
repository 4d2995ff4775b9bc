"""Do the defaults hold up under other losses, other families and other habits? Each is paired with plain training."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count, product
from pathlib import Path
from statistics import mean

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import mireg

from .. import common
from ..common import Row
from ..common.data import Split
from . import rivals, tasks
from .methods import adamw
from .report import Difference
from .tasks import Task

SEEDS = 3
METHODS = "plain", "default β", "AutoBeta"
TARGET_STD = 0.05


def elevation(folder: Path, seed: int) -> Task:
    """Covertype's first column, predicted from the others."""
    task = tasks.forest(folder, seed)
    splits = (Split(each.x[:, 1:], TARGET_STD * each.x[:, :1]) for each in (task.train, task.validation, task.test))
    return Task(tasks.mlp(53, 256, 256, 1), 1, *splits, lr=task.lr, epochs=task.epochs)


@dataclass
class Case:
    task: tasks.Builder
    sites: dict[str, object] = field(default_factory=dict)
    loss: Callable[[Task], Callable[[Tensor, Tensor], Tensor]] = lambda task: F.cross_entropy
    test_loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    mixup: float = 0.0
    validate_every: int | None = None  # In steps. The default is one epoch.


def _small(logits: Tensor, y: Tensor) -> Tensor:
    return 0.01 * F.cross_entropy(logits, y)


def _weighted(task: Task) -> nn.Module:
    return nn.CrossEntropyLoss(task.train.y.bincount(minlength=task.classes).clamp_min(1).float().rsqrt())


CASES = {
    "forest, cross-entropy × 0.01": Case(tasks.forest, loss=lambda task: _small, test_loss=_small),
    "forest, class weights": Case(tasks.forest, loss=_weighted),
    "regression, targets of s.d. 0.05": Case(elevation, loss=lambda task: F.mse_loss, test_loss=F.mse_loss),
    "digits, label smoothing 0.1": Case(tasks.digits, loss=lambda task: nn.CrossEntropyLoss(label_smoothing=0.1)),
    "digits, mixup 0.2": Case(tasks.digits, mixup=0.2),
    "digits, validated every 4 steps": Case(tasks.digits, validate_every=4),
    "digits, validated every 120 steps": Case(tasks.digits, validate_every=120),
    "digits, log-normal": Case(tasks.digits, {"kind": "lognormal"}),
    "digits, RBM": Case(tasks.digits, {"kind": "rbm"}),
}


def run(args: argparse.Namespace, case: Case, method: str, seed: int) -> Row:
    torch.manual_seed(seed)
    task = case.task(args.data, seed)
    model = task.model.to(args.device)
    bf16 = args.bf16 and task.stages is not None
    criterion = case.loss(task)
    if method != "plain":
        mireg.attach(model, **case.sites)
        criterion = mireg.InformationPenalty(criterion, model, mireg.AutoBeta() if method == "AutoBeta" else None)
    if isinstance(criterion, nn.Module):
        criterion.to(args.device)
    optimizer = adamw(task, 0.0)
    steps_in_an_epoch = math.ceil(len(task.train) / task.batch_size)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.epochs * steps_in_an_epoch)
    steps = count(1)

    def after_step() -> None:
        cosine.step()
        if next(steps) % (case.validate_every or steps_in_an_epoch) == 0 and method == "AutoBeta":
            logits = common.logits_for(model.eval(), task.validation.x, bf16)
            criterion.step(criterion(logits.to(args.device), task.validation.y.to(args.device)))
            model.train()

    def augment(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if not case.mixup:
            return x, y
        mixup = rivals.Mixup(case.mixup)
        mixed, soft = mixup.inputs(x), F.one_hot(y, task.classes).float()
        return mixed, soft.lerp(soft.flip(0), mixup.share)

    list(common.train(model, criterion, optimizer, task.train, task.epochs, task.batch_size, bf16, after_step, augment))
    output = common.logits_for(model, task.test.x, bf16)
    loss = case.test_loss(output, task.test.y).item()
    score = 1 - loss / task.test.y.var().item() if task.classes == 1 else common.accuracy(output, task.test.y)
    return {"score": score, "loss": loss}


def cell(ours: list[Row], plain: list[Row]) -> str:
    pairs = list(zip(ours, plain, strict=True))
    points = Difference.of([100 * (one["score"] - other["score"]) for one, other in pairs])
    loss = Difference.of([100 * (one["loss"] / other["loss"] - 1) for one, other in pairs])
    return f"{points if points.is_harmless() else f'**{points}**'}<br>{loss}%"


if __name__ == "__main__":
    arguments = common.parse(common.parser(__doc__))
    results = common.Results(arguments.results, "safety")
    for name, chosen, number in tqdm(list(product(CASES, METHODS, range(SEEDS))), unit="run"):
        results.get(
            lambda case, method, seed: run(arguments, CASES[case], method, seed), case=name, method=chosen, seed=number
        )
    rows = []
    for name in CASES:
        baseline, *others = (results.select(case=name, method=method) for method in METHODS)
        rows.append(
            [name, f"{100 * mean(row['score'] for row in baseline):.1f}", *(cell(each, baseline) for each in others)]
        )
    common.publish(arguments, "safety", common.table(["case", *METHODS], rows), results.select())
