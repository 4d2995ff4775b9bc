"""Time runs beside each other, and count their memory and their operations."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import median
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..common import Row

Run = Callable[[], Any]

_SLOW = 5.0  # Seconds for one round.
_LEAST_ROUNDS = 21
_MEDIAN_ERROR = 1.86  # The standard error of a median, over the median absolute deviation and √n.


@dataclass
class Case:
    """One thing that users do, and what they would do instead."""

    name: str
    ours: Run
    rivals: dict[str, Run]
    #: The share of its work that a slow rival is timed on.
    shares: dict[str, float] = field(default_factory=dict)
    #: How many times the usual time it takes to resolve the difference.
    patience: float = 1.0
    #: Whether memory and operations are worth counting.
    counted: bool = True


def timed(run: Run) -> float:
    start = time.perf_counter()
    run()
    if torch.get_default_device().type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def interleave(runs: list[Run], seconds: float) -> list[list[float]]:
    """Each run's time in each round. The first warms up, the order alternates, and a slow case gets fewer rounds."""
    first = sum(timed(run) for run in runs)
    rounds = max(1, min(_LEAST_ROUNDS, round(3 * _SLOW / first)))
    times: list[list[float]] = [[] for _ in runs]
    order = list(range(len(runs)))
    end = time.perf_counter() + seconds
    while len(times[0]) < rounds or time.perf_counter() < end:
        for at in order:
            times[at].append(timed(runs[at]))
        order.reverse()
    return times


def compare(ours: list[float], theirs: list[float]) -> Row:
    """Times are compared within a round, which cancels the machine's drift."""
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    ratio = median(ratios)
    error = _MEDIAN_ERROR * median(abs(each / ratio - 1) for each in ratios) / len(ratios) ** 0.5
    times = {"ms": 1000 * median(ours), "rival ms": 1000 * median(theirs)}
    return {**times, "speed-up": ratio, "error": error, "rounds": len(ratios)}


def measure(case: Case, seconds: float) -> dict[str, Row]:
    """A row for each rival."""
    ours, *others = interleave([case.ours, *case.rivals.values()], seconds * case.patience)
    footprint = _footprint(case.ours) if case.counted else {}
    rows = {}
    for (name, run), theirs in zip(case.rivals.items(), others, strict=True):
        rows[name] = compare(ours, [each / case.shares.get(name, 1) for each in theirs]) | footprint
        if case.counted:
            rows[name] |= {f"rival {key}": value for key, value in _footprint(run).items()}
    return rows


class _Operations(TorchDispatchMode):
    """Counts what is dispatched, without the views, which launch nothing on a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (func.is_view or func is torch.ops.aten._unsafe_view.default)
        return func(*args, **(kwargs or {}))


def _count_operations(run: Run) -> int:
    with _Operations() as operations, torch.compiler.set_stance("force_eager"):
        run()
    return operations.count


def _footprint(run: Run) -> Row:
    """The peak of what one run allocates, the activations that it saves for the backward, and its operations."""
    saved = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor._base if tensor._base is not None else tensor, torch.nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    with torch.profiler.profile(profile_memory=True) as profile, hooks:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    # From the lowest point so far, because a step starts by freeing the last one's gradients.
    heights = accumulate(sizes, lambda height, size: max(height + size, 0), initial=0)
    # The median of three, because one step in fifty also looks for a collapse.
    operations = median(_count_operations(run) for _ in range(3))
    return {"peak": max(heights), "saved": sum(saved.values()), "operations": operations}
