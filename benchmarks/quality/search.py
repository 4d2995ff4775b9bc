"""Tune a method on validation data, along a ladder of values."""

from collections.abc import Callable
from statistics import mean

from ..common import Row
from .methods import LADDERS, UNTUNED

# The seeds that a task is scored on, and how many of them its rivals are tuned on.
SEEDS = {"resnet": 3, "recipe": 3, "minilm": 3}
TUNING_SEEDS = {"resnet": 1, "recipe": 1, "minilm": 1, "convnet": 2, "segmenter": 2, "narrow": 2, "digit_convnet": 2}
USUAL_SEEDS = 5

Run = Callable[..., Row]


def methods_for(task: str) -> list[str]:
    methods = ["plain", *LADDERS, *UNTUNED]
    return [method for method in methods if (task, method) != ("minilm", "mixup")]  # Token ids cannot be mixed.


def best_value(run: Run, task: str, method: str) -> float:
    """Walk the ladder until the best value has a worse one on each side, or the ladder ends."""
    ladder, start = LADDERS[method]
    seeds = range(TUNING_SEEDS.get(task, USUAL_SEEDS))

    def validation_nll(at: int) -> float:
        return mean(run(task=task, method=method, value=ladder[at], seed=seed)["validation"] for seed in seeds)

    at = ladder.index(start)
    while True:
        best = min(range(max(at - 1, 0), min(at + 2, len(ladder))), key=validation_nll)
        if best == at:
            return ladder[at]
        at = best


def tuned_runs(run: Run, task: str, method: str) -> list[Row]:
    """One run for each seed, at the method's best value if it has one."""
    value = best_value(run, task, method) if method in LADDERS else 0.0
    return [run(task=task, method=method, value=value, seed=seed) for seed in range(SEEDS.get(task, USUAL_SEEDS))]
