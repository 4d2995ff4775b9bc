"""The tasks of the quality benchmark. Each builds its data and a fresh model for a seed."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..common import data
from ..common.data import Split

RANDOM_LABELS = 0.3


@dataclass
class Task:
    model: nn.Module
    classes: int
    train: Split
    validation: Split
    test: Split
    foreign: Tensor | None = None  # Inputs from another distribution.
    lr: float = 1e-3
    epochs: int = 20
    batch_size: int = 64
    stages: str | None = None  # A pattern for the stages of a pretrained model.
    weight_decay: float = 0.0
    smoothing: float = 0.0
    augmented: bool = False


images = cache(data.images)
covertype = cache(data.covertype)
resnet_features = cache(data.resnet_features)
distilbert_features = cache(data.distilbert_features)


def mlp(*widths: int) -> nn.Sequential:
    layers = [module for pair in pairwise(widths) for module in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn(channels: tuple[int, ...], *widths: int) -> nn.Sequential:
    stages = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in pairwise(channels)]
    return nn.Sequential(*(module for stage in stages for module in stage), nn.Flatten(), *mlp(*widths))


def with_random_labels(task: Task) -> Task:
    def corrupt(split: Split) -> Split:
        replaced = torch.rand(len(split)) < RANDOM_LABELS
        return Split(split.x, torch.where(replaced, torch.randint_like(split.y, task.classes), split.y))

    return replace(task, train=corrupt(task.train), validation=corrupt(task.validation), foreign=None)


def _mnist(folder: Path, seed: int, size: int) -> tuple[list[Split], Tensor]:
    pool, test = images("mnist", folder)
    splits = [split.map(lambda x: x / 255) for split in (*pool.draw(seed, size, 1000), test[:5000])]
    grey_cifar = images("cifar10", folder)[1].x[:500, :, 2:30, 2:30].float().mean(1, keepdim=True) / 255
    return splits, grey_cifar


def _covertype(folder: Path, seed: int, size: int, validation: int) -> list[Split]:
    rows = covertype(folder)
    return data.standardize(*rows[:-10000].draw(seed, size, validation), rows[-10000:])


@cache
def _pretrained(name: str) -> nn.Module:
    with torch.random.fork_rng([]):  # The first run of a process must draw what later ones do.
        return timm.create_model(name, pretrained=True)


def _fine_tuning(folder: Path, seed: int, name: str, size: int, pixels: int, lr: float, stages: str) -> Task:
    pool, test = images("cifar10", folder)
    resize = partial(data.for_imagenet, size=pixels)
    splits = [split.map(resize) for split in (*pool.draw(seed, size, size // 2), test[:2000])]
    foreign = resize(images("mnist", folder)[1].x[:250])
    model = deepcopy(_pretrained(name))
    model.reset_classifier(10)
    return Task(model, 10, *splits, foreign, lr, epochs=10, batch_size=64, stages=stages)


def digits(folder: Path, seed: int, size: int = 1000) -> Task:
    """An MLP on 1,000 MNIST images."""
    splits, foreign = _mnist(folder, seed, size)
    flat = [split.map(lambda x: x.flatten(1)) for split in splits]
    return Task(mlp(784, 256, 256, 10), 10, *flat, foreign.flatten(1), lr=2e-3, epochs=30)


def noisy_digits(folder: Path, seed: int) -> Task:
    """An MLP on 2,000 MNIST images, with 30% random training and validation labels."""
    return replace(with_random_labels(digits(folder, seed, 2000)), epochs=20)


def forest(folder: Path, seed: int) -> Task:
    """An MLP on 2,000 rows of Covertype, whose classes are far from balanced."""
    return Task(mlp(54, 256, 256, 7), 7, *_covertype(folder, seed, 2000, 1000), lr=5e-3, epochs=30)


def noisy_forest(folder: Path, seed: int) -> Task:
    """An MLP on 2,000 rows of Covertype, with 30% random training and validation labels."""
    return with_random_labels(forest(folder, seed))


def plenty(folder: Path, seed: int) -> Task:
    """A small MLP on 40,000 rows of Covertype, which does not overfit."""
    return Task(mlp(54, 64, 64, 7), 7, *_covertype(folder, seed, 40000, 4000), lr=5e-3, epochs=10, batch_size=256)


def convnet(folder: Path, seed: int) -> Task:
    """A small CNN on 2,000 CIFAR-10 images."""
    pool, test = images("cifar10", folder)
    splits = [split.map(lambda x: x / 64 - 2) for split in (*pool.draw(seed, 2000, 1000), test[:4000])]
    return Task(cnn((3, 16, 32, 64), 1024, 128, 10), 10, *splits, lr=2e-3, epochs=15)


def digit_convnet(folder: Path, seed: int) -> Task:
    """A small CNN on 500 MNIST images."""
    splits, foreign = _mnist(folder, seed, 500)
    return Task(cnn((1, 16, 32), 32 * 7 * 7, 64, 10), 10, *splits, foreign, lr=3e-3, epochs=20, batch_size=32)


def segmenter(folder: Path, seed: int) -> Task:
    """Three convolutions that label each pixel of 300 noisy MNIST images as background, edge or stroke."""

    def pixels(split: Split) -> Split:
        ink = split.x / 255
        return Split(
            ink + 0.3 * torch.randn(ink.shape), torch.bucketize(ink[:, 0].contiguous(), torch.tensor([0.1, 0.7]))
        )

    pool, test = images("mnist", folder)
    layers = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 1)
    splits = map(pixels, (*pool.draw(seed, 300, 50), test[:300]))
    return Task(nn.Sequential(*layers), 3, *splits, lr=1e-2, epochs=10, batch_size=16)


def frozen(folder: Path, seed: int) -> Task:
    """A linear head on a frozen ResNet-18, with 1,000 CIFAR-10 images."""
    sets = resnet_features(folder)
    return Task(mlp(512, 10), 10, *sets["train"].draw(seed, 1000, 1000), sets["test"], sets["foreign"].x, 1e-2, 30)


def sentiment(folder: Path, seed: int) -> Task:
    """An MLP on frozen DistilBERT features of 2,000 SST-2 sentences."""
    sets = distilbert_features(folder)
    splits = data.standardize(*sets["train"].draw(seed, 2000), sets["dev"], sets["test"])
    return Task(mlp(768, 256, 2), 2, *splits, epochs=10)


def narrow(folder: Path, seed: int) -> Task:
    """timm's tiny `test_resnet`, fine-tuned on 1,000 CIFAR-10 images, which it cannot fit."""
    return _fine_tuning(folder, seed, "test_resnet.r160_in1k", 1000, 32, 3e-3, "layer*")


def resnet(folder: Path, seed: int) -> Task:
    """ResNet-18, fine-tuned on 500 CIFAR-10 images."""
    return _fine_tuning(folder, seed, "resnet18.a1_in1k", 500, 32, 3e-3, "layer*")


def recipe(folder: Path, seed: int) -> Task:
    """MobileNetV3-Small, fine-tuned on 500 CIFAR-10 images with crops, flips, weight decay and label smoothing."""
    task = _fine_tuning(folder, seed, "mobilenetv3_small_100.lamb_in1k", 500, 64, 1e-3, "blocks.*")
    return replace(task, batch_size=32, weight_decay=0.05, smoothing=0.1, augmented=True)


class _Sentences(nn.Module):
    """A transformers classifier that takes padded token ids, and returns logits."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, ids: Tensor) -> Tensor:
        return self.net(ids, attention_mask=ids != 0).logits


def minilm(folder: Path, seed: int) -> Task:
    """MiniLM, fine-tuned on 320 SST-2 sentences that are cut to 24 tokens."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenize = partial(AutoTokenizer.from_pretrained(name), padding=True, truncation=True, max_length=24)
    sets = {part: Split(torch.tensor(tokenize(x).input_ids), y) for part, (x, y) in data.sst2(folder).items()}
    model = _Sentences(AutoModelForSequenceClassification.from_pretrained(name))
    splits = *sets["train"].draw(seed, 320, 200), sets["test"][:1000]
    return Task(model, 2, *splits, lr=1e-4, epochs=6, batch_size=32, stages="net.bert.encoder.layer.*")


def crop_and_flip(x: Tensor, margin: int = 6) -> Tensor:
    size = x.shape[-1]
    padded = F.pad(x, (margin,) * 4, mode="reflect")
    corners = torch.randint(2 * margin + 1, (len(x), 2)).tolist()
    crops = [image[:, top : top + size, left : left + size] for image, (top, left) in zip(padded, corners, strict=True)]
    return torch.stack([crop.flip(-1) if torch.rand(()) < 0.5 else crop for crop in crops])


Builder = Callable[[Path, int], Task]
# mireg's defaults are chosen on the first group. The second has no part in that.
DEVELOPMENT: list[Builder] = [digits, noisy_digits, forest, convnet, segmenter, narrow, resnet, plenty]
HELD_OUT: list[Builder] = [frozen, sentiment, noisy_forest, digit_convnet, recipe, minilm]
TASKS = {builder.__name__: builder for builder in DEVELOPMENT + HELD_OUT}
