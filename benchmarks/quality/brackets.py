"""How tight `measure` is on models that were trained with `AutoBeta`, at the head and with `deep=True`."""

import argparse
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from tqdm import tqdm

import mireg

from .. import common
from .methods import fit
from .tasks import TASKS

NAMES = "digits", "forest", "sentiment", "convnet"
METHODS = {"AutoBeta": "head", "AutoBeta, deep": "deep"}
EXAMPLES = 2000


def run(args: argparse.Namespace, task: str, method: str) -> common.Row:
    torch.manual_seed(0)
    job = TASKS[task](args.data, 0)
    fit(replace(job, test=job.test[:100]), method, 0.0, args.bf16, args.device)
    numbers = mireg.measure(job.model, job.test[:EXAMPLES].batches()).to_dict()
    return {name: value for name, value in numbers.items() if "/" not in name}


def cells(row: common.Row) -> list[str]:
    lower, upper = row["prediction_lower"], row["prediction_upper"]
    code = f"{row['lower']:.1f} to {row['upper']:,.1f}"
    return [
        f"{row['rate']:,.0f}",
        code,
        f"{lower:.1f} to {upper:.1f}",
        f"{1 - lower / upper:.0%}",
        f"{row['label']:.2f}",
    ]


if __name__ == "__main__":
    arguments = common.parse(common.parser(__doc__))
    results = common.Results(arguments.results, "brackets")
    rows = [
        [task, METHODS[method], *cells(results.get(partial(run, arguments), task=task, method=method))]
        for task, method in tqdm(list(product(NAMES, METHODS)), unit="run")
    ]
    header = ["task", "sites", "charged", "in the code", "in the prediction", "its width", "about the label"]
    common.publish(arguments, "brackets", common.table(header, rows), results.select())
