"""What the benchmarks share: flags, resumable results and the training loop."""

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .data import Split

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"

Row = dict[str, Any]


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--data", type=Path, default=Path("data"), help="where the data sets are, or go")
    flags.add_argument("--results", type=Path, default=RESULTS, help="runs found here are not repeated")
    flags.add_argument("--docs", type=Path, default=DOCS, help="whose tables and figures are brought up to date")
    flags.add_argument("--threads", type=int, default=torch.get_num_threads())
    flags.add_argument("--bf16", action="store_true", help="train with bfloat16 matrix products")
    return flags


def parse(flags: argparse.ArgumentParser) -> argparse.Namespace:
    args = flags.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # Adam's moments for dead units would slow a CPU down.
    args.figures = args.docs / "figures"
    for folder in args.data, args.results, args.figures:
        folder.mkdir(parents=True, exist_ok=True)
    return args


class Results:
    """One line of JSON for each finished run, so that an interrupted benchmark goes on where it stopped."""

    def __init__(self, folder: Path, name: str) -> None:
        self.file = folder / f"{name}.jsonl"

    def select(self, **settings: Any) -> list[Row]:
        rows = map(json.loads, self.file.read_text().splitlines() if self.file.exists() else [])
        return [row for row in rows if all(row.get(key) == value for key, value in settings.items())]

    def get(self, run: Callable[..., Row], **settings: Any) -> Row:
        """The result of `run(**settings)`, from the file if it is there."""
        if not self.select(**settings):
            rounded = json.loads(json.dumps(run(**settings)), parse_float=lambda text: float(f"{float(text):.6g}"))
            with self.file.open("a") as lines:
                lines.write(json.dumps({**settings, **rounded}) + "\n")
        return self.select(**settings)[0]


def autocast(bf16: bool) -> AbstractContextManager[Any]:
    return torch.autocast("cpu", torch.bfloat16, enabled=bf16)


def train(
    model: nn.Module,
    criterion: Callable[[Any, Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    data: Split,
    epochs: int,
    batch_size: int,
    bf16: bool = False,
    after_step: Callable[[], Any] = lambda: None,
) -> Iterator[int]:
    """Train, and yield the number of each finished epoch with the model in eval mode."""
    order = torch.Generator().manual_seed(torch.initial_seed())  # The same batches for every method.
    for epoch in tqdm(range(1, epochs + 1), unit="epoch", leave=False, disable=None):
        model.train()
        for rows in torch.randperm(len(data), generator=order).split(batch_size):
            with autocast(bf16):
                output = model(data.x.index_select(0, rows))
                loss = criterion(output, data.y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            after_step()
        model.eval()
        yield epoch


@torch.no_grad()
def logits_for(model: nn.Module, x: Tensor, bf16: bool = False) -> Tensor:
    with autocast(bf16):
        return torch.cat([model(batch).detach().float() for batch in x.split(500)])


def accuracy(scores: Tensor, y: Tensor) -> float:
    return (scores.argmax(1) == y).float().mean().item()


def table(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def publish(args: argparse.Namespace, name: str, text: str) -> None:
    """Print a table, and put it between its markers in the docs."""
    print(f"\n{name}\n{text}")
    start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
    for page in args.docs.glob("*.md"):
        before, found, rest = page.read_text(encoding="utf-8").partition(start)
        if found:
            page.write_text(f"{before}{start}\n{text}\n{end}{rest.partition(end)[2]}", encoding="utf-8")
