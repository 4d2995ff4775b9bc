"""Fine-tune a pretrained timm model with and without a bottleneck, and compare the two.

Both runs get the same validation data, early stopping and a temperature. By default they learn scikit-learn's digits
from 300 images.
"""

import argparse
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split
from torchvision import datasets, transforms
from tqdm import tqdm

import mireg

NORMALIZE = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
TEMPERATURES = torch.logspace(-1, 1, 81).tolist()
BATCH = 32


@dataclass
class Data:
    train: Dataset
    validation: Dataset
    test: Dataset
    classes: list[str]


def digits(size: int) -> Data:
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = F.interpolate(x.float().view(-1, 1, 8, 8) / 16, size, mode="bilinear")
    everything = TensorDataset(NORMALIZE(x.expand(-1, 3, -1, -1)), y)
    return Data(*random_split(everything, [300, 300, len(y) - 600]), classes=list("0123456789"))


def visible_folders(root: Path) -> list[str]:
    return sorted(each.name for each in root.iterdir() if each.is_dir() and not each.name.startswith((".", "__")))


class Images(datasets.ImageFolder):
    """One subfolder for each class. Hidden files and folders are passed over."""

    def __init__(self, root: Path, size: int, classes: list[str]) -> None:
        def is_image(path: str) -> bool:
            hidden = any(part.startswith(".") for part in Path(path).relative_to(root).parts)
            return not hidden and datasets.folder.is_image_file(path)

        self.known = classes
        if unknown := set(visible_folders(root)) - set(classes):
            raise SystemExit(f"{root} has classes that the training images lack: {', '.join(sorted(unknown))}.")
        prepare = transforms.Compose([transforms.Resize((size, size)), transforms.ToTensor(), NORMALIZE])
        super().__init__(root, prepare, is_valid_file=is_image, allow_empty=True)

    def find_classes(self, directory: str) -> tuple[list[str], dict[str, int]]:
        return self.known, {name: index for index, name in enumerate(self.known)}


def folder(root: Path, size: int) -> Data:
    """Class folders, either directly in `root` or in its train/, val/ and test/. Missing splits are drawn at random."""
    if not root.is_dir():
        raise SystemExit(f"{root} is not a folder.")
    names = {name.lower(): root / name for name in visible_folders(root)}
    train = next((names[name] for name in ("train", "training") if name in names), root)
    held_out = (
        [] if train == root else [names[name] for name in ("val", "valid", "validation", "test") if name in names]
    )
    classes = visible_folders(train)
    if len(classes) < 2:
        raise SystemExit(f"{train} needs one subfolder for each class, and at least two. It has {classes}.")
    splits: list[Dataset] = [Images(each, size, classes) for each in [train, *held_out[:2]]]
    if len(splits) < 3:
        splits[:1] = random_split(splits[0], [0.6, 0.2, 0.2] if len(splits) == 1 else [0.8, 0.2])
    if len(splits[0]) < 2 or not all(map(len, splits)):
        raise SystemExit(f"{root} has too few images for training, validation and testing.")
    return Data(*splits, classes=classes)


@torch.no_grad()
def logits_and_labels(model: nn.Module, data: Dataset, device: str) -> tuple[Tensor, Tensor]:
    batches = [(model.eval()(x.to(device)).cpu().detach(), y) for x, y in DataLoader(data, 128)]
    logits, labels = zip(*batches, strict=True)
    return torch.cat(logits), torch.cat(labels)


@dataclass
class Run:
    model: nn.Module
    validation_losses: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    best: tuple[float, float, nn.Module] | None = None  # The validation loss, the temperature and the model.

    def keep_if_best(self, logits: Tensor, labels: Tensor) -> None:
        loss, temperature = min((F.cross_entropy(logits / each, labels).item(), each) for each in TEMPERATURES)
        if self.best is None or loss < self.best[0]:
            self.best = loss, temperature, deepcopy(self.model)

    def scores(self, test: Dataset, device: str) -> dict[str, float]:
        _, temperature, stopped = self.best
        last, labels = logits_and_labels(self.model, test, device)
        best = logits_and_labels(stopped, test, device)[0] / temperature
        return {
            "accuracy, last epoch": (last.argmax(1) == labels).float().mean().item(),
            "NLL, last epoch": F.cross_entropy(last, labels).item(),
            "accuracy, best epoch": (best.argmax(1) == labels).float().mean().item(),
            "NLL, best epoch and temperature": F.cross_entropy(best, labels).item(),
        }


def fine_tune(args: argparse.Namespace, data: Data, bottleneck: bool) -> Run:
    torch.manual_seed(args.seed)
    model = timm.create_model(args.model, pretrained=True, num_classes=len(data.classes)).to(args.device)
    criterion: nn.Module = nn.CrossEntropyLoss()
    if bottleneck:
        mireg.attach(model, args.layer)
        criterion = mireg.InformationPenalty(criterion, model, mireg.AutoBeta() if args.beta is None else args.beta)
        information = mireg.MutualInformation()
    order = torch.Generator().manual_seed(args.seed)
    loader = DataLoader(data.train, min(BATCH, len(data.train)), shuffle=True, drop_last=True, generator=order)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    run = Run(model)
    for _ in tqdm(range(args.epochs), "with mireg" if bottleneck else "plain     ", unit="epoch"):
        model.train()
        for x, y in loader:
            logits = model(x.to(args.device))
            optimizer.zero_grad()
            criterion(logits, y.to(args.device)).backward()
            optimizer.step()
            cosine.step()
            if bottleneck:
                information.update(logits)
        logits, labels = logits_and_labels(model, data.validation, args.device)
        run.validation_losses.append(F.cross_entropy(logits, labels).item())
        run.keep_if_best(logits, labels)
        if bottleneck:
            criterion.step(run.validation_losses[-1])
            run.rates.append(information.compute().item())
            information.reset()
    return run


def draw(runs: dict[str, Run], report: mireg.Report, file: Path) -> None:
    figure, axes = pyplot.subplots(1, 3, figsize=(12, 3.2), layout="constrained", width_ratios=[1, 1, 1.4])
    ours = runs["with mireg"]
    epochs = range(1, len(ours.rates) + 1)
    # mireg first, so that it has the same colour in all three panels.
    losses = {name: run.validation_losses for name, run in reversed(runs.items())}
    mireg.plot.sweep(epochs, losses, xlabel="epoch", ylabel="validation NLL", log=False, ax=axes[0]).set_yscale("log")
    mireg.plot.sweep(epochs, {"rate": ours.rates}, xlabel="epoch", ylabel="training rate (nats)", log=False, ax=axes[1])
    mireg.plot.chain(report, ax=axes[2])
    figure.savefig(file, dpi=90)


def main(args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    data = folder(args.images, args.size) if args.images else digits(args.size)
    print(f"Classes: {', '.join(data.classes)}")
    print(f"Images: {len(data.train)} to train on, {len(data.validation)} to validate on, {len(data.test)} to test on")
    runs = {"plain": fine_tune(args, data, bottleneck=False), "with mireg": fine_tune(args, data, bottleneck=True)}
    plain, ours = (run.scores(data.test, args.device) for run in runs.values())
    print(f"\n{'test set':<32}{'plain':>8}{'with mireg':>12}")
    for name in plain:
        print(f"{name:<32}{plain[name]:>8.3f}{ours[name]:>12.3f}")
    # A report needs 16 examples.
    measured = data.test if len(data.test) >= 16 else data.test + data.validation + data.train
    report = mireg.measure(runs["with mireg"].model, DataLoader(measured, 128))
    print(f"\n{report}")
    draw(runs, report, args.plot)
    print(f"\nSaved {args.plot}")


def parser() -> argparse.ArgumentParser:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--model", default="resnet18.a1_in1k", help="a timm name")
    flags.add_argument("--layer", default="gaussian", choices=["gaussian", "lognormal", "rbm"])
    flags.add_argument("--beta", type=float, help="a fixed β instead of AutoBeta")
    flags.add_argument(
        "--images", type=Path, help="your own images: class folders, or train/ and val/ with such folders"
    )
    flags.add_argument("--size", type=int, default=32, help="the side of the images, in pixels")
    flags.add_argument("--epochs", type=int, default=15)
    flags.add_argument("--lr", type=float, default=3e-3)
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--device", default="cpu" if accelerator is None else accelerator.type)
    flags.add_argument("--plot", type=Path, default=Path("quickstart.png"))
    return flags


if __name__ == "__main__":
    main(parser().parse_args())
