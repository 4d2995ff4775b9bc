"""Time every public interface beside its rivals, interleaved in one run, with the peak of torch's allocations."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import accumulate
from statistics import median
from typing import Any

import torch
from tqdm import tqdm

from . import cases, common, rbm_speed

GROUPS = {
    each.__name__: each
    for each in (cases.default_layers, cases.latent_layers, cases.tiny_step, cases.backbones, cases.estimators)
}
_SLOW = 5.0  # Seconds for one round.


def timed(run: Callable[[], Any]) -> float:
    cuda = torch.get_default_device().type == "cuda"
    start = time.perf_counter()
    run()
    if cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def interleave(runs: list[Callable[[], Any]], seconds: float) -> list[list[float]]:
    """Each run's time in each round. The first warms up, the order alternates, and a very slow case is timed once."""
    first = [timed(run) for run in runs]
    if sum(first) > _SLOW and sum(first := [timed(run) for run in runs]) > _SLOW:
        return [[each] for each in first]
    times: list[list[float]] = [[] for _ in runs]
    order, end = list(range(len(runs))), time.perf_counter() + seconds
    while len(times[0]) < 21 or time.perf_counter() < end:
        for at in order:
            times[at].append(timed(runs[at]))
        order.reverse()
    return times


def memory(run: Callable[[], Any]) -> tuple[int, int]:
    """The peak of what one run allocates, and the activations that it saves for the backward pass."""
    saved = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor._base if tensor._base is not None else tensor, torch.nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with (
        torch.profiler.profile(profile_memory=True) as profile,
        torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t),
    ):
        run()
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    # From the lowest point so far, because a step starts by freeing the last one's gradients.
    rise = accumulate((size for _, size in events), lambda height, size: max(height + size, 0), initial=0)
    return max(rise), sum(saved.values())


def import_times() -> tuple[list[float], list[float]]:
    code = "from time import time; a = time(); import torchmetrics; b = time(); import mireg; print(time() - a, b - a)"
    ours, theirs = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split()
    return [float(ours)], [float(theirs)]


def row(
    name: str, rival: str, ours: list[float], theirs: list[float], target: float, sizes: tuple[str, ...] = ("", "", "")
) -> list[str]:
    """Times are compared within a round, which cancels the machine's drift."""
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    ratio = median(ratios)
    # The standard error of a median, from the median absolute deviation.
    error = 1.86 * median(abs(each / ratio - 1) for each in ratios) / len(ratios) ** 0.5
    speed_up = f"**{ratio:#.3g}×**" + (f" ± {error:.1%}" if len(ratios) > 1 else "")
    verdict = "met" if ratio >= target else "missed"
    return [name, rival, f"{1000 * median(ours):.4g}", speed_up, f"{target:.2g}× {verdict}", *sizes]


def measure(case: cases.Case, seconds: float) -> list[list[str]]:
    runs = [case.ours, *(run for run, _ in case.rivals.values())]
    ours, *others = interleave(runs, seconds * case.patience)
    (peak, saved), *footprints = map(memory, runs)
    rows = []
    for (name, (_, target)), theirs, (their_peak, their_saved) in zip(
        case.rivals.items(), others, footprints, strict=True
    ):
        sizes = (
            f"{peak / 2**20:.1f}",
            f"{peak / max(their_peak, 1):.2f}",
            f"{saved / their_saved:.2f}" if their_saved else "",
        )
        rows.append(row(case.name, name, ours, [each / case.shares.get(name, 1) for each in theirs], target, sizes))
    return rows


if __name__ == "__main__":
    flags = common.parser(__doc__)
    flags.add_argument("--device", default="cpu")
    flags.add_argument("--only", nargs="+", choices=[*GROUPS, "rbm", "import"], default=[*GROUPS, "rbm", "import"])
    flags.add_argument("--seconds", type=float, default=2.0, help="the least time that is spent on a case")
    arguments = common.parse(flags)
    torch.manual_seed(0)
    table = []
    # The device context slows every call down a little, so the CPU does without it.
    with nullcontext() if arguments.device == "cpu" else torch.device(arguments.device):
        for case in tqdm((case for name in arguments.only if name in GROUPS for case in GROUPS[name]()), unit="case"):
            table += measure(case, arguments.seconds)
    if "rbm" in arguments.only:  # On the CPU, where scikit-learn runs.
        table += [row(name, rival, [a], [b], 2.0) for name, rival, a, b in rbm_speed.compare(arguments.data)]
    if "import" in arguments.only:
        table.append(row("`import mireg`", "torch and torchmetrics", *import_times(), 1 / 1.1))
    header = ["case", "rival", "ms", "speed-up", "target", "peak MB", "peak ratio", "saved ratio"]
    common.publish(arguments, f"speed_{torch.device(arguments.device).type}", common.table(header, table))
