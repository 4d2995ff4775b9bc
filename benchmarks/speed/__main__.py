"""Time every public interface beside its rivals, interleaved in one run."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from tqdm import tqdm

from .. import common
from ..common import Results, Row
from . import estimators, labels, layers, models, rbm, steps, timing

CASES = {
    each.__name__: each
    for each in (
        steps.small_steps,
        steps.operations,
        steps.compiled_steps,
        labels.noisy_label_loss,
        layers.same_width_layers,
        layers.other_shapes,
        layers.latent_layers,
        models.backbones,
        models.predictions,
        estimators.estimators,
    )
}
GROUPS = [*CASES, "passes", "rbm", "import"]
TABLES = {
    "speed_steps": ["small_steps", "operations", "compiled_steps"],
    "speed_layers": ["same_width_layers", "other_shapes", "latent_layers"],
    "speed_models": ["backbones"],
    "speed_others": ["noisy_label_loss", "passes", "predictions", "estimators", "rbm", "import"],
}


def import_times() -> tuple[list[float], list[float]]:
    code = "from time import time; a = time(); import torchmetrics; b = time(); import mireg; print(time() - a, b - a)"
    ours, theirs = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split()
    return [float(ours)], [float(theirs)]


def run_group(args: argparse.Namespace, group: str) -> Iterator[tuple[str, str, Row]]:
    if group == "import":
        yield "`import mireg`", "torch and torchmetrics alone", timing.compare(*import_times())
    elif group == "rbm":  # On the CPU, where scikit-learn runs.
        for case, rival, ours, theirs in rbm.compare(args.data):
            yield case, rival, timing.compare([ours], [theirs])
    else:
        # The device context slows every call down a little, so the CPU does without it.
        with nullcontext() if args.device.type == "cpu" else args.device:
            for case in tqdm(labels.passes(args.data) if group == "passes" else CASES[group](), group, unit="case"):
                for rival, row in timing.measure(case, args.seconds).items():
                    yield case.name, rival, row


def cells(name: str, row: Row) -> dict[str, str]:
    error = f" ± {row['error']:.1%}" if row["rounds"] > 2 else ""
    if name == "speed_models":
        return {
            "case": row["case"],
            "ms": f"{row['ms']:,.0f}",
            "over the stock model": f"{1 / row['speed-up'] - 1:+.1%}{error}",
        }
    shown = {
        "case": row["case"],
        "rival": row["rival"],
        "ms": f"{row['ms']:,.0f}" if row["ms"] >= 1000 else f"{row['ms']:.3g}",
        "speed-up": f"{row['speed-up']:#.3g}".rstrip(".") + f"×{error}",
    }
    if name == "speed_layers":
        shown["peak"] = f"{row['peak'] / max(row['rival peak'], 1):.2f}"
    if name in ("speed_layers", "speed_steps"):
        shown["saved"] = f"{row['saved'] / row['rival saved']:.2f}"
        shown["operations"] = f"{row['operations']} to {row['rival operations']}"
    return shown


def report(args: argparse.Namespace, results: Results) -> None:
    for name, groups in TABLES.items():
        by_group = [results.select(group=group) for group in groups]
        if runs := [row for rows in by_group for row in rows]:
            rows = [cells(name, row) for row in runs]
            text = common.table(list(rows[0]), [list(row.values()) for row in rows])
            common.publish(args, name, text, runs, whole=all(by_group))


if __name__ == "__main__":
    flags = common.parser(__doc__)
    flags.add_argument("--only", nargs="*", choices=GROUPS, default=GROUPS, help="the others keep their stored rows")
    flags.add_argument("--seconds", type=float, default=2.0, help="the least time that is spent on a case")
    arguments = common.parse(flags)
    torch.manual_seed(0)
    stored = Results(arguments.results, "speed")
    for chosen in arguments.only:
        measured = list(run_group(arguments, chosen))
        stored.forget(group=chosen)
        for case_name, rival_name, result in measured:
            stored.add(
                {"group": chosen, "case": case_name, "rival": rival_name}, {**result, "threads": arguments.threads}
            )
    report(arguments, stored)
