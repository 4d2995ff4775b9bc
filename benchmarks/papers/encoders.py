"""The models and the recipes of the variational-classifiers paper, and one run of them."""

from copy import deepcopy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mireg

from ..common import Row, accuracy, logits_for, train
from ..common.data import Split


@dataclass(frozen=True)
class Recipe:
    """The defaults are the paper's. It does not give its input scaling, so pixels are in [0, 1]."""

    centred: bool = False
    mirror: bool = False
    steps: int = 1
    lr: float = 1e-3
    rbm_lr: float = 0.1
    epochs: int = 200
    batch_size: int = 100


def classifier(backbone: list[nn.Module], layer: mireg.StochasticBottleneck, classes: int = 10) -> nn.Sequential:
    return mireg.track(nn.Sequential(*backbone, layer, nn.Linear(layer.out_features, classes)))


def dense(encoder: str, features: int) -> nn.Sequential:
    """Sections 5.1 to 5.3."""
    if encoder == "normal":
        return classifier([nn.Linear(features, 512), nn.ReLU()], mireg.GaussianBottleneck(512, 256, prior="standard"))
    if encoder == "lognormal":
        layer = mireg.LogNormalBottleneck(256, 256, prior="learned")
        return classifier([nn.Linear(features, 256), nn.Softplus()], layer)
    rbm = mireg.BernoulliRBMBottleneck(features, 256)
    nn.init.normal_(rbm.weight, std=0.01)
    return classifier([], rbm)


def convolutional(name: str) -> nn.Sequential:
    """Appendix D.2."""
    if name == "mnist":
        stages = [[nn.Conv2d(a, b, 3), nn.ReLU(), nn.MaxPool2d(2)] for a, b in [(1, 32), (32, 64)]]
    else:
        stages = [[nn.Conv2d(a, b, 4, 2, 1), nn.ReLU()] for a, b in [(3, 64), (64, 128), (128, 512)]]
    layer = mireg.GaussianBottleneck(64 * 5 * 5 if name == "mnist" else 512 * 4 * 4, 1024, prior="standard")
    return classifier([*(module for stage in stages for module in stage), nn.Flatten()], layer)


def tabular() -> nn.Sequential:
    """Appendix D.3."""
    return classifier([nn.Linear(54, 50), nn.ReLU()], mireg.GaussianBottleneck(50, 35, prior="standard"), classes=7)


def prepare(recipe: Recipe, train: Split, *others: Split) -> list[Split]:
    """Turn uint8 images into flat inputs."""
    if recipe.mirror:
        train = Split(torch.cat([train.x, train.x.flip(-1)]), train.y.repeat(2))
    mean = (train.x.flatten(1) / 255).mean(0) if recipe.centred else 0
    return [split.map(lambda x: x.flatten(1) / 255 - mean) for split in (train, *others)]


def fit(model: nn.Sequential, beta: float, data: Split, validation: Split, recipe: Recipe, bf16: bool) -> Row:
    """Train to the last epoch. Return the epoch that did best on the validation set, and the model as it was then."""
    if isinstance(model[0], mireg.BernoulliRBMBottleneck):
        torch.set_float32_matmul_precision("medium" if bf16 else "highest")
        model[0].fit(
            data.x,
            epochs=recipe.epochs,
            lr=recipe.rbm_lr,
            momentum=lambda epoch: 0.5 if epoch < 5 else 0.9,
            weight_decay=beta,
            steps=recipe.steps,
            progress=False,
        )
        torch.set_float32_matmul_precision("highest")
        # The frozen RBM's probabilities are computed once, and the softmax sees fresh samples of them.
        head, probs = model[1], data.map(lambda x: logits_for(model[0].eval(), x))
        sampled = nn.Sequential(_Coins(), head)
        optimizer = torch.optim.Adam(head.parameters(), 1e-3, fused=True)
        epochs = train(sampled, F.cross_entropy, optimizer, probs, recipe.epochs * 5 // 2, recipe.batch_size)
    else:
        criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, beta)
        optimizer = torch.optim.Adam(model.parameters(), recipe.lr, fused=True)
        epochs = train(model, criterion, optimizer, data, recipe.epochs, recipe.batch_size, bf16)
    best = {"validation": -1.0}
    for epoch in epochs:
        if epoch % (1 + epoch // 20) == 0:  # Checks thin out as the model settles.
            score = accuracy(logits_for(model.eval(), validation.x, bf16), validation.y)
            if score > best["validation"]:
                best = {"validation": score, "epoch": epoch, "model": deepcopy(model)}
    return best


class _Coins(nn.Module):
    def forward(self, probs: Tensor) -> Tensor:
        return torch.rand_like(probs).lt_(probs)


def outcome(model: nn.Module, best: Row, data: Split, test: Split) -> Row:
    """Test accuracy (eq. 4) at the chosen epoch. Risks and training-set information at the last, as in the paper."""
    device = next(model.parameters()).device
    probs = torch.cat([mireg.predict(best["model"], x.to(device), samples=16).probs.cpu() for x, _ in test.batches()])
    (layer,) = mireg.measure(model, data[:10000].batches(), examples=4096).layers.values()
    rbm = isinstance(model[0], mireg.BernoulliRBMBottleneck)
    return {
        "epoch": best["epoch"],
        "validation": best["validation"],
        "accuracy": accuracy(probs, test.y),
        "train_risk": mireg.bounds.risk(model, data[:20000].batches(), samples=4),
        "test_risk": mireg.bounds.risk(model, test.batches(), samples=4),
        "paper_kl": layer.estimates["marginal" if rbm else "kl"].value,
        "upper": min(each.value for name, each in layer.estimates.items() if name != "contrastive"),
        "lower": layer.estimates["contrastive"].value,
        "interval": [layer.lower.value, layer.upper.value],
    }
