"""Fine-tune a pretrained timm model on labels of which some are wrong, plainly and with mireg, and find those labels.

By default it learns scikit-learn's digits from 500 images, and corrupts 30% of the training and validation labels.
On your own images it corrupts nothing, and writes the suspects to a CSV file.
"""

import argparse
import csv
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, random_split
from torchvision import datasets, transforms
from tqdm import tqdm

import mireg

NORMALIZE = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
TEMPERATURES = torch.logspace(-1, 1, 41).tolist()
BATCH = 32
DEFAULT_WRONG = 0.3


class Data(NamedTuple):
    train: Dataset
    validation: Dataset
    test: Dataset
    classes: list[str]
    is_wrong: Tensor | None = None  # Which training labels were corrupted.
    paths: list[str] | None = None  # Of your own images, split by split.


def digits(size: int, share: float) -> Data:
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(y))
    x = F.interpolate(x[order].float().view(-1, 1, 8, 8) / 16, size, mode="bilinear")
    x, y = NORMALIZE(x.expand(-1, 3, -1, -1)), y[order]
    is_wrong = torch.rand(len(y)) < share
    is_wrong[800:] = False  # The test labels stay right.
    y = torch.where(is_wrong, (y + torch.randint_like(y, 1, 10)) % 10, y)
    splits = map(TensorDataset, x.tensor_split([500, 800]), y.tensor_split([500, 800]))
    return Data(*splits, list("0123456789"), is_wrong[:500])


def visible_folders(root: Path) -> list[str]:
    return sorted(each.name for each in root.iterdir() if each.is_dir() and not each.name.startswith((".", "__")))


class Images(datasets.ImageFolder):
    """One subfolder for each class. Hidden files are passed over, and those that cannot be read are named."""

    def __init__(self, root: Path, size: int, classes: list[str]) -> None:
        self.known = classes
        if unknown := set(visible_folders(root)) - set(classes):
            raise SystemExit(f"{root} has classes that the training images lack: {', '.join(sorted(unknown))}.")
        prepare = transforms.Compose([transforms.Resize((size, size)), transforms.ToTensor(), NORMALIZE])
        super().__init__(root, prepare, is_valid_file=lambda path: is_an_image(Path(path), root), allow_empty=True)

    def find_classes(self, directory: str) -> tuple[list[str], dict[str, int]]:
        return self.known, {name: index for index, name in enumerate(self.known)}


def is_an_image(path: Path, root: Path) -> bool:
    if any(part.startswith(".") for part in path.relative_to(root).parts):
        return False
    try:
        datasets.folder.pil_loader(path)
    except Exception as error:  # Each of Pillow's decoders has its own errors.
        print(f"Left out {str(path)!r}, which cannot be read: {type(error).__name__}")
        return False
    return True


def folder(root: Path, size: int) -> Data:
    """Class folders, either directly in `root` or in its train/, val/ and test/. Missing splits are drawn at random."""
    if not root.is_dir():
        raise SystemExit(f"{root} is not a folder.")
    names = {name.lower(): root / name for name in visible_folders(root)}
    train = next((names[name] for name in ("train", "training") if name in names), root)
    held_out = [names[name] for name in ("val", "valid", "validation", "test") if name in names and train != root]
    classes = visible_folders(train)
    if len(classes) < 2:
        raise SystemExit(f"{train} needs one subfolder for each class, and at least two. It has {classes}.")
    splits: list[Dataset] = [Images(each, size, classes) for each in [train, *held_out[:2]]]
    if len(splits) < 3:
        splits[:1] = random_split(splits[0], [0.6, 0.2, 0.2] if len(splits) == 1 else [0.8, 0.2])
    if len(splits[0]) < 2 or not all(map(len, splits)):
        raise SystemExit(f"{root} has too few images for training, validation and testing.")
    return Data(*splits, classes, paths=[path for split in splits for path in paths_of(split)])


def paths_of(split: Dataset) -> list[str]:
    if isinstance(split, Subset):
        return [split.dataset.samples[at][0] for at in split.indices]
    return [path for path, _ in split.samples]


@torch.no_grad()
def logits_and_labels(model: nn.Module, data: Dataset, device: str) -> tuple[Tensor, Tensor]:
    batches = [(model.eval()(x.to(device)), y.to(device)) for x, y in DataLoader(data, 128)]
    logits, labels = zip(*batches, strict=True)
    return torch.cat(logits), torch.cat(labels)


def train(
    args: argparse.Namespace, data: Data, model: nn.Module, criterion: nn.Module, name: str
) -> Iterator[tuple[Tensor, Tensor]]:
    """An ordinary loop. After each epoch it yields the validation logits and labels."""
    order = torch.Generator().manual_seed(args.seed)
    loader = DataLoader(data.train, min(BATCH, len(data.train)), shuffle=True, drop_last=True, generator=order)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    for _ in tqdm(range(args.epochs), name, unit="epoch"):
        model.train()
        for x, y in loader:
            optimizer.zero_grad()
            criterion(model(x.to(args.device)), y.to(args.device)).backward()
            optimizer.step()
            cosine.step()
        yield logits_and_labels(model, data.validation, args.device)


def pretrained(args: argparse.Namespace, data: Data) -> nn.Module:
    torch.manual_seed(args.seed)
    return timm.create_model(args.model, pretrained=True, num_classes=len(data.classes)).to(args.device)


def train_with_mireg(args: argparse.Namespace, data: Data) -> tuple[nn.Module, mireg.NoisyLabelLoss]:
    model = mireg.attach(pretrained(args, data), args.layer, deep=args.layer != "rbm")
    loss = mireg.NoisyLabelLoss(len(data.classes))
    criterion = mireg.InformationPenalty(loss, model, mireg.AutoBeta() if args.beta is None else args.beta)
    for logits, labels in train(args, data, model, criterion, "with mireg"):
        criterion.step(criterion(logits, labels))
    return model, loss


def train_plainly(args: argparse.Namespace, data: Data) -> tuple[nn.Module, float]:
    """The best epoch's model, and a temperature. Both allow for a share of wrong validation labels."""
    model, others = pretrained(args, data), len(data.classes) - 1
    shares = torch.linspace(0, 0.45, 16, device=args.device)
    least = torch.inf
    for logits, labels in train(args, data, model, nn.CrossEntropyLoss(), "plain     "):
        for temperature in TEMPERATURES:
            right = (logits / temperature).softmax(1).gather(1, labels[:, None])
            nll = -right.lerp((1 - right) / others, shares).clamp_min(1e-30).log().mean(0).max()
            if nll < least:
                least, best = nll, (deepcopy(model.state_dict()), temperature)
    model.load_state_dict(best[0])
    return model, best[1]


def scores(model: nn.Module, data: Dataset, device: str, temperature: float = 1.0) -> dict[str, float]:
    logits, labels = logits_and_labels(model, data, device)
    accuracy = (logits.argmax(1) == labels).float().mean().item()
    return {"accuracy": accuracy, "NLL": F.cross_entropy(logits / temperature, labels).item()}


def write_suspects(file: Path, errors: mireg.LabelErrors, data: Data) -> None:
    def as_text(name: str) -> str:
        """A spreadsheet would run a cell that starts like a formula."""
        return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name

    with file.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as stream:
        rows = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
        rows.writerow(["path", "given", "suggested", "probability"])
        for at in errors.suspects().tolist():
            given, suggested = (as_text(data.classes[labels[at]]) for labels in (errors.given, errors.suggested))
            rows.writerow(
                [str(Path(data.paths[at]).absolute()), given, suggested, round(errors.probability[at].item(), 3)]
            )


def conclusion(plain: dict[str, float], ours: dict[str, float], errors: mireg.LabelErrors, data: Data) -> str:
    suspects, points = errors.suspects(), 100 * (ours["accuracy"] - plain["accuracy"])
    comparison = f"{abs(points):.1f} points {'more' if points > 0 else 'less'} accurate than"
    comparison = "as accurate as" if abs(points) < 0.05 else comparison
    text = f"In this run, mireg's last epoch is {comparison} the plain model's best."
    text += f"\nIt suspects {len(suspects)} of {len(errors.given)} labels."
    if data.is_wrong is not None and data.is_wrong.any():
        text += f" Of those, {data.is_wrong[suspects].sum()} are among the {data.is_wrong.sum()} that were corrupted."
    return text


def draw(file: Path, errors: mireg.LabelErrors, images: Dataset, classes: list[str], report: mireg.Report) -> None:
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(12, 4), layout="constrained", width_ratios=[3, 2])
    mireg.plot.suspects(errors, images, classes, count=24, ax=left).set_title("The likeliest errors: given → suggested")
    mireg.plot.chain(report, ax=right).set(yscale="symlog", title="The information, from the penalty to the label")
    figure.savefig(file, dpi=90)


def main(args: argparse.Namespace) -> dict[str, object]:
    torch.manual_seed(args.seed)
    data = folder(args.images, args.size) if args.images else digits(args.size, args.wrong)
    print(f"Classes: {', '.join(data.classes)}")
    print(f"Images: {len(data.train)} to train on, {len(data.validation)} to validate on, {len(data.test)} to test on")
    if not args.images:
        print(
            f"This script corrupts {args.wrong:.0%} of the training and validation labels. `--wrong 0` corrupts none."
        )
    stopped, temperature = train_plainly(args, data)
    model, loss = train_with_mireg(args, data)
    plain, ours = scores(stopped, data.test, args.device, temperature), scores(model, data.test, args.device)
    print(f"\n{'test set':<40}{'accuracy':>9}{'NLL':>7}")
    for name, each in {"plain, best epoch with a temperature": plain, "with mireg, last epoch": ours}.items():
        print(f"{name:<40}{each['accuracy']:>9.1%}{each['NLL']:>7.3f}")

    everything = data.train + data.validation + data.test
    checked = everything if args.images else data.train
    errors = mireg.label_errors(model, DataLoader(checked, 128), loss)
    # A report needs 16 examples. With few further passes it takes seconds.
    report = mireg.measure(
        model, DataLoader(data.test if len(data.test) >= 16 else everything, 128), examples=512, samples=4
    )
    print(f"\n{report}\n")
    draw(args.plot, errors, checked, data.classes, report)
    print(f"Saved {args.plot}")
    if args.images:
        write_suspects(args.csv, errors, data)
        print(f"Saved {args.csv}")
    print(f"\nAbout {loss.error_rate:.0%} of the training labels seem to be wrong.")
    print(conclusion(plain, ours, errors, data))
    return {"plain": plain, "with mireg": ours}


def parser() -> argparse.ArgumentParser:
    def share(text: str) -> float:
        if not 0 <= float(text) <= 0.8:
            raise argparse.ArgumentTypeError(f"use a share from 0 to 0.8, not {text}")
        return float(text)

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    flags = argparse.ArgumentParser(description=__doc__)
    source = flags.add_mutually_exclusive_group()
    source.add_argument("--wrong", type=share, default=DEFAULT_WRONG, help="the share of the digits' labels to corrupt")
    source.add_argument(
        "--images", type=Path, help="your own images: class folders, or train/ and val/ with such folders"
    )
    flags.add_argument("--model", default="resnet18.a1_in1k", help="a timm name")
    flags.add_argument("--layer", default="gaussian", choices=["gaussian", "lognormal", "rbm"])
    flags.add_argument("--beta", type=float, help="a fixed β instead of AutoBeta")
    flags.add_argument("--size", type=int, default=32, help="the side of the images, in pixels")
    flags.add_argument("--epochs", type=int, default=10)
    flags.add_argument("--lr", type=float, default=1e-2)
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--device", default="cpu" if accelerator is None else accelerator.type)
    flags.add_argument("--plot", type=Path, default=Path("quickstart.png"))
    flags.add_argument("--csv", type=Path, default=Path("suspects.csv"), help="where your own images' suspects go")
    return flags


if __name__ == "__main__":
    main(parser().parse_args())
