"""Does the bottleneck pay? Fourteen tasks, and rivals that are tuned on the same validation data."""

import time
import warnings
from functools import partial
from itertools import product

import torch
from tqdm import tqdm

from .. import common
from .methods import LADDERS, UNTUNED, fit
from .report import report
from .search import methods_for, tuned_runs
from .tasks import TASKS

METHODS = ["plain", *LADDERS, *UNTUNED]


def run(task: str, method: str, value: float, seed: int) -> common.Row:
    torch.manual_seed(seed)
    start = time.perf_counter()
    row = fit(TASKS[task](arguments.data, seed), method, value, arguments.bf16, arguments.device)
    return {**row, "seconds": time.perf_counter() - start}


if __name__ == "__main__":
    flags = common.parser(__doc__)
    flags.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    flags.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    arguments = common.parse(flags)
    warnings.filterwarnings("ignore", "The bottleneck has collapsed")  # Some of the swept values do that.
    results = common.Results(arguments.results, "quality")
    for task, method in tqdm(list(product(arguments.tasks, arguments.methods)), unit="method"):
        if method in methods_for(task):
            tuned_runs(partial(results.get, run), task, method)
    report(arguments, results)
