"""Fine-tune a pretrained timm model with and without a bottleneck, and compare the two.

By default it learns scikit-learn's digits from 300 images.
"""

import argparse
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from torchmetrics.functional.classification import multiclass_calibration_error
from torchvision import datasets, transforms
from tqdm import tqdm

import mireg

NORMALIZE = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)


def digits(size: int) -> tuple[list[Dataset], int]:
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(y))
    x = NORMALIZE(F.interpolate(x[order].float().view(-1, 1, 8, 8) / 16, size, mode="bilinear").expand(-1, 3, -1, -1))
    y = y[order]
    return [TensorDataset(x[rows], y[rows]) for rows in (slice(300), slice(300, 500), slice(500, None))], 10


def folder(path: Path, size: int) -> tuple[list[Dataset], int]:
    steps = [transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor(), NORMALIZE]
    images = datasets.ImageFolder(path, transforms.Compose(steps))
    if len(images) < 80 or len(images.classes) < 2:
        raise SystemExit(f"{path} needs at least 80 images in two or more subfolders, one for each class.")
    splits: list[Subset] = torch.utils.data.random_split(images, [0.6, 0.2, 0.2])
    return list(splits), len(images.classes)


@torch.no_grad()
def evaluate(model: nn.Module, data: Dataset, device: str) -> dict[str, float]:
    model.eval()
    pairs = [(model(x.to(device)).cpu(), y) for x, y in DataLoader(data, 128)]
    logits, y = map(torch.cat, zip(*pairs, strict=True))
    return {
        "accuracy": (logits.argmax(1) == y).float().mean().item(),
        "NLL": F.cross_entropy(logits, y).item(),
        "ECE": multiclass_calibration_error(logits.softmax(1), y, logits.shape[1]).item(),
    }


def fine_tune(
    args: argparse.Namespace, train: Dataset, validation: Dataset, classes: int, bottleneck: bool
) -> tuple[nn.Module, list[dict[str, float]]]:
    torch.manual_seed(args.seed)
    model = timm.create_model(args.model, pretrained=True, num_classes=classes).to(args.device)
    criterion: nn.Module = nn.CrossEntropyLoss()
    if bottleneck:
        mireg.attach(model, args.layer)
        criterion = mireg.InformationPenalty(criterion, model, mireg.AutoBeta() if args.beta is None else args.beta)
        information = mireg.MutualInformation()
    loader = DataLoader(train, 32, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    history = []
    for _ in (bar := tqdm(range(args.epochs), "with mireg" if bottleneck else "plain     ", unit="epoch")):
        model.train()
        for x, y in loader:
            logits = model(x.to(args.device))
            optimizer.zero_grad()
            criterion(logits, y.to(args.device)).backward()
            optimizer.step()
            cosine.step()
            if bottleneck:
                information.update(logits)
        history.append(evaluate(model, validation, args.device))
        if bottleneck:
            criterion.step(history[-1]["NLL"])
            history[-1]["rate"] = information.compute().item()
            information.reset()
        bar.set_postfix(history[-1])
    return model, history


def main(args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    (train, validation, test), classes = folder(args.images, args.size) if args.images else digits(args.size)
    runs = {"plain": fine_tune(args, train, validation, classes, False)}
    runs["with mireg"] = model, history = fine_tune(args, train, validation, classes, True)
    scores = [evaluate(each, test, args.device) for each, _ in runs.values()]
    report = mireg.measure(model, DataLoader(test, 128))

    print(f"\n{'test set':<22}{'plain':>10}{'with mireg':>16}")
    for name in scores[0]:
        print(f"{name:<22}{scores[0][name]:>10.3f}{scores[1][name]:>16.3f}")
    print(f"{'information (nats)':<22}{'no bound':>10}{f'{report.lower.value:.1f} to {report.upper.value:.1f}':>16}")
    print(f"\n{report}")

    figure, axes = pyplot.subplots(1, 3, figsize=(11, 3), layout="constrained")
    epochs = range(1, args.epochs + 1)
    losses = {name: [row["NLL"] for row in rows] for name, (_, rows) in runs.items()}
    mireg.plot.sweep(epochs, losses, xlabel="epoch", ylabel="validation NLL", log=False, ax=axes[0])
    axes[0].set_yscale("log")
    rates = {"rate": [row["rate"] for row in history]}
    mireg.plot.sweep(epochs, rates, xlabel="epoch", ylabel="training rate (nats)", log=False, ax=axes[1])
    mireg.plot.information_per_unit(report, ax=axes[2])
    figure.savefig(args.plot, dpi=90)
    print(f"\nSaved {args.plot}")


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--model", default="mobilenetv3_small_100.lamb_in1k", help="a timm name")
    flags.add_argument("--layer", default="gaussian", choices=["gaussian", "lognormal", "rbm"])
    flags.add_argument("--beta", type=float, help="a fixed β instead of AutoBeta")
    flags.add_argument("--images", type=Path, help="your own images, in one subfolder for each class")
    flags.add_argument("--size", type=int, default=64, help="the side of the images, in pixels")
    flags.add_argument("--epochs", type=int, default=15)
    flags.add_argument("--lr", type=float, default=1e-3)
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    flags.add_argument("--plot", type=Path, default=Path("quickstart.png"))
    main(flags.parse_args())
