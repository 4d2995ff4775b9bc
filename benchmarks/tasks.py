"""The tasks of the quality benchmark. Each builds its data and a fresh model for a seed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, pairwise
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

from . import data
from .data import Split


@dataclass
class Task:
    backbone: nn.Module
    width: int
    classes: int
    train: Split
    validation: Split
    test: Split
    foreign: Tensor | None = None  # Inputs from another distribution.
    lr: float = 1e-3
    epochs: int = 20
    batch_size: int = 64
    end_to_end: bool = False


def mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(module for pair in pairwise(widths) for module in (nn.Linear(*pair), nn.ReLU())))


def with_random_labels(split: Split, classes: int, share: float = 0.3) -> Split:
    return Split(split.x, torch.where(torch.rand(len(split)) < share, torch.randint_like(split.y, classes), split.y))


images, resnet_features, distilbert_features, covertype = map(
    cache, (data.images, data.resnet_features, data.distilbert_features, data.covertype)
)


def _fine_tuning(folder: Path, seed: int, name: str, lr: float, **options: int) -> Task:
    pool, test = images("cifar10", folder)
    splits = [split.map(lambda x: data.for_imagenet(x, 64)) for split in (*pool.draw(seed, 500, 250), test[:2000])]
    foreign = data.for_imagenet(images("mnist", folder)[1].x[:300], 64)
    backbone = timm.create_model(name, pretrained=True, num_classes=0, **options)
    return Task(
        backbone, backbone.head_hidden_size, 10, *splits, foreign, lr, epochs=10, batch_size=32, end_to_end=True
    )


def resnet(folder: Path, seed: int) -> Task:
    """ResNet-18 fine-tuned on 500 CIFAR-10 images."""
    return _fine_tuning(folder, seed, "resnet18.a1_in1k", 3e-3)


def vit(folder: Path, seed: int) -> Task:
    """ViT-Tiny fine-tuned on 500 CIFAR-10 images."""
    return _fine_tuning(folder, seed, "vit_tiny_patch16_224.augreg_in21k_ft_in1k", 2e-4, img_size=64)


def mobilenet(folder: Path, seed: int) -> Task:
    """MobileNetV3-Small fine-tuned on 500 CIFAR-10 images."""
    return _fine_tuning(folder, seed, "mobilenetv3_small_100.lamb_in1k", 1e-3)


def frozen(folder: Path, seed: int) -> Task:
    """A linear head on a frozen ResNet-18, 1,000 CIFAR-10 images."""
    sets = resnet_features(folder)
    return Task(
        nn.Identity(), 512, 10, *sets["train"].draw(seed, 1000, 1000), sets["test"], sets["foreign"].x, 1e-2, 30
    )


def _digits(folder: Path, seed: int, size: int) -> list[Split]:
    pool, test = images("mnist", folder)
    return [split.map(lambda x: x.flatten(1) / 255) for split in (*pool.draw(seed, size, 1000), test[:5000])]


def scratch(folder: Path, seed: int) -> Task:
    """An MLP from scratch on 1,000 MNIST images."""
    grey = images("cifar10", folder)[1].x[:1000, :, 2:30, 2:30].float().mean(1).flatten(1) / 255
    return Task(mlp(784, 256, 256), 256, 10, *_digits(folder, seed, 1000), grey, lr=2e-3, epochs=30)


def noisy_digits(folder: Path, seed: int) -> Task:
    """An MLP on 2,000 MNIST images, with 30% random training and validation labels."""
    train, validation, test = _digits(folder, seed, 2000)
    splits = with_random_labels(train, 10), with_random_labels(validation, 10), test
    return Task(mlp(784, 256, 256), 256, 10, *splits, lr=2e-3)


def noisy_features(folder: Path, seed: int) -> Task:
    """An MLP on frozen ResNet-18 features of 2,000 CIFAR-10 images, with 30% random training and validation labels."""
    sets = resnet_features(folder)
    splits = [with_random_labels(split, 10) for split in sets["train"].draw(seed, 2000, 1000)]
    return Task(mlp(512, 256), 256, 10, *splits, sets["test"], sets["foreign"].x, lr=2e-3)


def forest(folder: Path, seed: int) -> Task:
    """An MLP on 2,000 rows of Covertype."""
    rows = covertype(folder)
    splits = data.standardize(*rows[:-10000].draw(seed, 2000, 1000), rows[-10000:])
    return Task(mlp(54, 256, 256), 256, 7, *splits, lr=5e-3, epochs=40)


def sentiment(folder: Path, seed: int) -> Task:
    """An MLP on frozen DistilBERT features of 2,000 SST-2 sentences."""
    sets = distilbert_features(folder)
    splits = data.standardize(*sets["train"].draw(seed, 2000), sets["dev"], sets["test"])
    return Task(mlp(768, 256), 256, 2, *splits, epochs=10)


def plenty(folder: Path, seed: int) -> Task:
    """A small MLP on 40,000 rows of Covertype, which does not overfit."""
    rows = covertype(folder)
    splits = data.standardize(*rows[:-10000].draw(seed, 40000, 4000), rows[-10000:])
    return Task(mlp(54, 64, 64), 64, 7, *splits, lr=5e-3, epochs=10, batch_size=256)


class _FirstToken(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor) -> Tensor:
        return self.encoder(ids, attention_mask=ids != 0).last_hidden_state[:, 0]


def _sentences(folder: Path, seed: int, name: str, size: int, tests: int, lr: float, batch_size: int) -> Task:
    from transformers import AutoModel, AutoTokenizer

    tokenize = partial(AutoTokenizer.from_pretrained(name), padding=True, truncation=True, max_length=32)
    sets = {part: Split(torch.tensor(tokenize(x).input_ids), y) for part, (x, y) in data.sst2(folder).items()}
    backbone = _FirstToken(AutoModel.from_pretrained(name, add_pooling_layer=False))
    width = backbone.encoder.config.hidden_size
    splits = *sets["train"].draw(seed, size, 200), sets["test"][:tests]
    return Task(backbone, width, 2, *splits, lr=lr, epochs=10, batch_size=batch_size, end_to_end=True)


def minilm(folder: Path, seed: int) -> Task:
    """MiniLM fine-tuned on 400 SST-2 sentences, cut to 32 tokens."""
    return _sentences(folder, seed, "sentence-transformers/all-MiniLM-L6-v2", 400, 1821, 1e-4, 32)


def e5(folder: Path, seed: int) -> Task:
    """E5-small fine-tuned on 160 SST-2 sentences, cut to 32 tokens, and tested on 800."""
    return _sentences(folder, seed, "intfloat/e5-small-v2", 160, 800, 5e-5, 16)


def convnet(folder: Path, seed: int) -> Task:
    """A small CNN from scratch on 2,000 CIFAR-10 images."""
    pool, test = images("cifar10", folder)
    splits = [split.map(lambda x: x / 64 - 2) for split in (*pool.draw(seed, 2000, 1000), test[:4000])]
    stages = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in pairwise((3, 16, 32, 64))]
    backbone = nn.Sequential(*chain(*stages), nn.Flatten(), mlp(1024, 128))
    return Task(backbone, 128, 10, *splits, lr=2e-3, epochs=15)


def frozen_text(folder: Path, seed: int) -> Task:
    """A linear head on frozen DistilBERT features of 500 SST-2 sentences."""
    sets = distilbert_features(folder)
    splits = data.standardize(*sets["train"].draw(seed, 500), sets["dev"], sets["test"])
    return Task(nn.Identity(), 768, 2, *splits, lr=3e-3, epochs=30)


def noisy_forest(folder: Path, seed: int) -> Task:
    """An MLP on 2,000 rows of Covertype, with 30% random training and validation labels."""
    task = forest(folder, seed)
    return replace(task, train=with_random_labels(task.train, 7), validation=with_random_labels(task.validation, 7))


def plenty_digits(folder: Path, seed: int) -> Task:
    """A small MLP on 40,000 MNIST images, which hardly overfits."""
    return Task(mlp(784, 32, 32), 32, 10, *_digits(folder, seed, 40000), lr=2e-3, epochs=10, batch_size=256)


Builder = Callable[[Path, int], Task]
# mireg's defaults were chosen on the first group, without its test sets. The second had no part in that.
DEVELOPMENT: list[Builder] = [
    resnet,
    vit,
    minilm,
    frozen,
    scratch,
    forest,
    sentiment,
    noisy_digits,
    noisy_features,
    plenty,
]
HELD_OUT: list[Builder] = [mobilenet, e5, convnet, frozen_text, noisy_forest, plenty_digits]
TASKS = {builder.__name__: builder for builder in DEVELOPMENT + HELD_OUT}
