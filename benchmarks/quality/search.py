"""Tune on validation data: first the learning rate, for plain training, and then each rival along its ladder."""

import argparse
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from statistics import mean

import torch
from tqdm import tqdm

from ..common import Results, Row
from .methods import LADDERS, WITH_CHANNEL, cross_validate, fit
from .tasks import FINE_TUNED, TASKS, Builder

LEARNING_RATES = 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1
FIRST_LEARNING_RATE = 1e-3
# The seeds that a task is scored on, and how many of them it is tuned on.
SEEDS = 5, 2
FINE_TUNING_SEEDS = 3, 1


def run(args: argparse.Namespace, task: str, method: str, value: float, lr: float, seed: int) -> Row:
    torch.manual_seed(seed)
    job = replace(TASKS[task](args.data, seed), lr=lr)
    start = time.perf_counter()
    if method == "cleanlab":
        row = cross_validate(job, args.bf16, args.device)
    else:
        row = fit(job, method, value, args.bf16, args.device)
    return {**row, "seconds": time.perf_counter() - start}


def climb(ladder: Sequence[float], start: float, loss: Callable[[float], float]) -> float:
    """Walk until the best value has a worse one on each side, or the ladder ends."""
    at = ladder.index(start)
    while True:
        best = min(range(max(at - 1, 0), min(at + 2, len(ladder))), key=lambda step: loss(ladder[step]))
        if best == at:
            return ladder[at]
        at = best


class Search:
    """One task's runs. Those that are not stored yet are made when they are asked for."""

    def __init__(self, args: argparse.Namespace, results: Results, task: str, half: str) -> None:
        self.task = task
        self.half = half
        self.title = f"{task}†" if half == "held out" else task
        self.seeds, self.tuning_seeds = FINE_TUNING_SEEDS if task in FINE_TUNED else SEEDS
        self._get = cache(partial(results.get, partial(run, args), task=task))

    @cached_property
    def lr(self) -> float:
        return climb(LEARNING_RATES, FIRST_LEARNING_RATE, lambda lr: self._validation("plain", 0.0, lr))

    def value(self, method: str) -> float:
        rival = method.removesuffix(WITH_CHANNEL)
        if rival not in LADDERS:
            return 0.0
        ladder, start = LADDERS[rival]
        start = start if rival == method else self.value(rival)
        return climb(ladder, start, lambda value: self._validation(method, value, self.lr))

    def best(self, methods: Sequence[str]) -> str:
        """The method that validates best, when each is tuned."""
        return min(methods, key=lambda method: self._validation(method, self.value(method), self.lr))

    def runs(self, method: str, value: float | None = None) -> list[Row]:
        """One for each seed, at the tuned value unless one is given."""
        value = self.value(method) if value is None else value
        return [self._run(method, value, self.lr, seed) for seed in range(self.seeds)]

    def _validation(self, method: str, value: float, lr: float) -> float:
        return mean(self._run(method, value, lr, seed)["validation"] for seed in range(self.tuning_seeds))

    def _run(self, method: str, value: float, lr: float, seed: int) -> Row:
        return self._get(method=method, value=value, lr=lr, seed=seed)


def searches(args: argparse.Namespace, results: Results, halves: dict[str, list[Builder]]) -> Iterable[Search]:
    """For the tasks that `--tasks` names, or for all."""
    known = {task.__name__: half for half, tasks in halves.items() for task in tasks}
    if unknown := set(args.tasks or ()) - set(known):
        raise SystemExit(f"Unknown tasks: {', '.join(sorted(unknown))}. Use some of: {', '.join(known)}.")
    return tqdm([Search(args, results, task, known[task]) for task in args.tasks or known], unit="task")
