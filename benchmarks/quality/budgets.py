"""How near `TargetRate` ends to its budget, on three tasks of the quality benchmark."""

import torch
from torch import nn
from tqdm import tqdm

import mireg

from .. import common
from .tasks import TASKS

BUDGETS = 2, 5, 20, 100
NAMES = "frozen", "digits", "forest"


def final_rate(task: str, nats: float) -> common.Row:
    """The mean training rate in the last epoch of 1,000 steps, at a constant learning rate."""
    torch.manual_seed(0)
    job = TASKS[task](arguments.data, 0)
    model = mireg.attach(job.model).to(arguments.device)
    criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, mireg.TargetRate(nats))
    optimizer, rates = torch.optim.Adam(model.parameters(), job.lr, fused=True), []

    def step() -> None:
        criterion.step()
        rates.append(criterion.rate.item())

    batches = len(job.train) // 50
    list(common.train(model, criterion, optimizer, job.train, 1000 // batches, 50, after_step=step))
    return {"rate": sum(rates[-batches:]) / batches, "beta": criterion.beta}


def cell(row: common.Row) -> str:
    return f"{row['rate']:.1f}" + (
        " (β at its cap)" if row["beta"] >= 1 else " (β near 0)" if row["beta"] < 1e-5 else ""
    )


if __name__ == "__main__":
    arguments = common.parse(common.parser(__doc__))
    results = common.Results(arguments.results, "budgets")
    rows = [[name, *(cell(results.get(final_rate, task=name, nats=n)) for n in BUDGETS)] for name in tqdm(NAMES)]
    text = common.table(["task", *(f"{nats} nats" for nats in BUDGETS)], rows)
    common.publish(arguments, "budgets", text, results.select())
