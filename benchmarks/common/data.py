"""The data sets: read from a folder when it holds them, downloaded into it when it does not."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm


@dataclass
class Split:
    x: Tensor
    y: Tensor

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | Tensor) -> "Split":
        return Split(self.x[rows], self.y[rows])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Split":
        return Split(function(self.x), self.y)

    def batches(self, size: int = 500) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.x.split(size), self.y.split(size), strict=True))

    def draw(self, seed: int, *sizes: int) -> list["Split"]:
        """Disjoint random subsets of the given sizes."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return [self[rows] for rows in order[: sum(sizes)].split(sizes)]


def images(name: str, folder: Path) -> tuple[Split, Split]:
    """The training and test sets of "mnist" or "cifar10", as uint8 NCHW."""
    if (file := folder / f"{name}.npz").exists():
        arrays = np.load(file)
        parts = [(arrays[f"x_{part}"], arrays[f"y_{part}"]) for part in ("train", "test")]
    else:
        from torchvision import datasets

        source = {"mnist": datasets.MNIST, "cifar10": datasets.CIFAR10}[name]
        sets = [source(folder, train=train, download=True) for train in (True, False)]
        parts = [(np.asarray(each.data), np.asarray(each.targets)) for each in sets]
    train, test = (
        Split(torch.tensor(x).reshape(*x.shape[:3], -1).permute(0, 3, 1, 2), torch.tensor(y)) for x, y in parts
    )
    return train, test


def covertype(folder: Path) -> Split:
    if (file := folder / "covertype.npz").exists():
        arrays = np.load(file)
        x, y = arrays["x"], arrays["y"]
    else:
        from sklearn.datasets import fetch_covtype

        x, y = fetch_covtype(data_home=folder, return_X_y=True)
        y = y - 1
    return Split(torch.tensor(x).float(), torch.tensor(y).long())


def sst2(folder: Path) -> dict[str, tuple[list[str], Tensor]]:
    """Sentences and labels of the "train", "dev" and "test" splits."""
    if (file := folder / "sst2.tsv").exists():
        with file.open(encoding="utf-8", newline="") as lines:
            rows = [tuple(row) for row in csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)][1:]
    else:
        from datasets import load_dataset

        names = {"train": "train", "validation": "dev", "test": "test"}
        source = load_dataset("SetFit/sst2", cache_dir=str(folder))
        rows = [(ours, row["label"], row["text"]) for theirs, ours in names.items() for row in source[theirs]]
    return {
        split: ([row[2] for row in rows if row[0] == split], torch.tensor([int(r[1]) for r in rows if r[0] == split]))
        for split in ("train", "dev", "test")
    }


def standardize(train: Split, *others: Split) -> list[Split]:
    """Scale every column by the training set's moments. Constant columns are only centred."""
    std, mean = torch.std_mean(train.x, 0)
    std = torch.where(std > 0, std, 1.0)
    return [split.map(lambda x: (x - mean) / std) for split in (train, *others)]


def for_imagenet(x: Tensor, size: int) -> Tensor:
    """Turn uint8 images into what an ImageNet backbone expects."""
    x = torch.nn.functional.interpolate(x.expand(-1, 3, -1, -1) / 255, size, mode="bilinear")
    return (x - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[:, None, None]


def _cached(file: Path, build: Callable[[], dict[str, Split]]) -> dict[str, Split]:
    if not file.exists():
        with torch.no_grad():
            torch.save({name: (split.x, split.y) for name, split in build().items()}, file)
    return {name: Split(*pair) for name, pair in torch.load(file).items()}


def resnet_features(folder: Path) -> dict[str, Split]:
    """Pooled ResNet-18 features at 64 pixels of CIFAR-10 ("train", "test") and of MNIST ("foreign")."""

    def build() -> dict[str, Split]:
        import timm

        backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
        train, test = images("cifar10", folder)
        parts = {"train": train[:5000], "test": test[:3000], "foreign": images("mnist", folder)[1][:500]}
        return {
            name: part.map(lambda x: torch.cat([backbone(for_imagenet(b, 64)) for b in tqdm(x.split(100), "features")]))
            for name, part in parts.items()
        }

    return _cached(folder / "resnet18-features.pt", build)


def distilbert_features(folder: Path) -> dict[str, Split]:
    """DistilBERT's first-token features of SST-2, for every third training sentence and all others."""

    def build() -> dict[str, Split]:
        from transformers import AutoModel, AutoTokenizer

        name = "distilbert/distilbert-base-uncased"
        tokenize, backbone = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()

        def encode(sentences: list[str], labels: Tensor) -> Split:
            order = torch.tensor([len(sentence) for sentence in sentences]).argsort()  # Less padding.
            batches = [[sentences[row] for row in rows] for rows in order.split(64)]
            tokens = (tokenize(batch, padding=True, return_tensors="pt") for batch in tqdm(batches, "features"))
            return Split(torch.cat([backbone(**t).last_hidden_state[:, 0].clone() for t in tokens]), labels[order])

        return {
            split: encode(x[::step], y[::step])
            for (split, (x, y)), step in zip(sst2(folder).items(), (3, 1, 1), strict=True)
        }

    return _cached(folder / "distilbert-features.pt", build)
