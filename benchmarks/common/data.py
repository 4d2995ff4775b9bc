"""The data sets: read from a folder when it holds them, downloaded into it when it does not."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

CIFAR10N = "https://github.com/UCSC-REAL/cifar-10-100n/raw/main/data/CIFAR-10_human.pt"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_FROZEN = 4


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


def cifar10n(folder: Path) -> dict[str, Tensor]:
    """People's labels for CIFAR-10's training images (Wei and others, 2022; CC BY-NC 4.0), by the name of each set."""
    if (file := folder / "cifar10n.npz").exists():
        labels = np.load(file)
    else:
        # The authors' file is a pickle of NumPy arrays, so it is opened with those types alone.
        arrays = [(np._core.multiarray._reconstruct, "numpy.core.multiarray._reconstruct"), np.ndarray, np.dtype]
        with torch.serialization.safe_globals([*arrays, np.dtypes.Int64DType]):
            labels = torch.hub.load_state_dict_from_url(CIFAR10N, folder, weights_only=True)
    return {name: torch.tensor(labels[name]).long() for name in labels}


def resnet_maps(folder: Path) -> dict[str, Split]:
    """What a pretrained ResNet-18 makes of CIFAR-10 at 96 pixels: the maps of `layer3`, and the pooled features."""

    def build() -> dict[str, Split]:
        import timm

        backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
        train, test = images("cifar10", folder)
        sets = {}
        for name, part in {"train": train[:8000], "test": test[:3000]}.items():
            stages = (backbone(for_imagenet(batch, 96)) for batch in tqdm(part.x.split(100), "features"))
            maps, features = zip(*((each[3].half(), each[4].mean((2, 3))) for each in stages), strict=True)
            sets[f"{name} maps"] = Split(torch.cat(maps), part.y)
            sets[f"{name} features"] = Split(torch.cat(features), part.y)
        return sets

    return _cached(folder / "resnet18-maps.pt", build)


def minilm_states(folder: Path) -> dict[str, Split]:
    """SST-2 sentences, cut to 24 tokens, as they leave the fourth of MiniLM's six blocks. Padding is zero."""

    def build() -> dict[str, Split]:
        from transformers import AutoModel, AutoTokenizer

        tokenize = AutoTokenizer.from_pretrained(MINILM)
        backbone = AutoModel.from_pretrained(MINILM, num_hidden_layers=MINILM_FROZEN).eval()

        def encode(sentences: list[str], labels: Tensor) -> Split:
            ids = tokenize(sentences, padding=True, truncation=True, max_length=24, return_tensors="pt").input_ids
            states = [backbone(each, attention_mask=each != 0).last_hidden_state for each in tqdm(ids.split(100))]
            return Split((torch.cat(states) * (ids != 0)[..., None]).half(), labels)

        sets = sst2(folder)
        return {"train": encode(*(each[::2] for each in sets["train"])), "test": encode(*sets["test"])}

    return _cached(folder / "minilm-states.pt", build)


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
