"""The command line of every benchmark."""

import argparse
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--data", type=Path, default=Path("data"), help="where the data sets are, or go")
    flags.add_argument("--results", type=Path, help="runs found in this folder are not repeated")
    flags.add_argument("--docs", type=Path, default=ROOT / "docs", help="whose tables and figures are rewritten")
    flags.add_argument("--device", type=torch.device, default="cpu", help="such as cuda or mps")
    flags.add_argument("--threads", type=int, default=torch.get_num_threads())
    flags.add_argument("--bf16", action="store_true", help="train with bfloat16 matrix products")
    return flags


def parse(flags: argparse.ArgumentParser) -> argparse.Namespace:
    args = flags.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # Adam's moments for dead units would slow a CPU down.
    if args.results is None:
        args.results = ROOT / "benchmarks" / "results"
        if args.device.type != "cpu":
            args.results /= args.device.type
    args.figures = args.docs / "figures"
    for folder in args.data, args.results, args.figures:
        folder.mkdir(parents=True, exist_ok=True)
    return args
