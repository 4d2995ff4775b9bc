"""What `measure` keeps of a model's outputs: how much reaches the prediction, and how much is about the label."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._utils.loaders import IGNORE_INDEX
from .._utils.precision import in_float64
from ..attaching.heads import CONVOLUTIONS
from ..attaching.placing import MAP, hooks_at
from ..estimators.codes import Codes
from ..estimators.kernels import correlated_normal
from ..inference.meaning import Meaning
from ..layers import StochasticBottleneck
from ..layers.gaussian import NormalPosterior
from ..rates.reading import Charge
from .intervals import Estimate, Mean
from .repeats import Repeats
from .streams import pairwise_means

# Any decoder gives a lower bound, so the best of a few temperatures does too.
_TEMPERATURES = 0.5, 0.7, 1.0, 1.5, 2.5
#: The most directions that a head may read for its pairwise bounds, whose cost grows with the square.
MAX_DIRECTIONS = 48
_RANK_TOLERANCE = 1e-5


class LabelStream:
    """The sampled model's losses on class labels."""

    def __init__(self) -> None:
        self._losses: list[Tensor] = []  # For each example and temperature, summed over its labels.
        self._labels: list[Tensor] = []  # How many each example has.
        self._counts: Any = 0
        self._correct = 0

    def add(self, logits: Tensor, target: Tensor) -> None:
        """`logits` have the classes last. Targets that are not class indices are passed over."""
        if target.shape == (*logits.shape[:-1], 1):
            target = target.squeeze(-1)
        if target.shape != logits.shape[:-1] or (target.is_floating_point() and (target != target.round()).any()):
            return
        target = target.long().to(logits.device).unsqueeze(1).flatten(1)
        labelled = target != IGNORE_INDEX
        if ((target[labelled] < 0) | (target[labelled] >= logits.shape[-1])).any():
            return
        logits = logits.reshape(*target.shape, -1).movedim(-1, 1)
        losses = [F.cross_entropy(logits / each, target, reduction="none").sum(1) for each in _TEMPERATURES]
        self._losses.append(in_float64(torch.stack(losses, 1)).cpu())
        self._labels.append(labelled.sum(1).cpu())
        self._counts = self._counts + target[labelled].cpu().bincount(minlength=logits.shape[1])
        self._correct += int((logits.argmax(1) == target).sum())

    def report(self, risk: float, repeats: Repeats) -> tuple[Estimate, float, float] | None:
        """A lower limit for I(prediction; Y), the entropy of the labels, and the accuracy."""
        if not self._labels or not self._counts.sum():
            return None
        labels = torch.cat(self._labels)
        losses = torch.cat(self._losses)[labels > 0]
        labels = labels[labels > 0].double()
        independent = repeats.independent_of(len(labels))
        frequencies = self._counts[self._counts > 0].double() / self._counts.sum()
        entropy = torch.special.entr(frequencies).sum().item()
        entropy_error = math.sqrt((frequencies @ (frequencies.log() + entropy).square()).item() / independent)
        limits = []
        for loss in losses.T:
            ratio = loss.sum() / labels.sum()
            mean = Mean.of(entropy - ratio - (loss - ratio * labels) / labels.mean(), independent)
            mean = mean._replace(estimate=mean.estimate._replace(error=mean.estimate.error + entropy_error))
            limits.append(mean.lower_limit(risk / len(_TEMPERATURES)))
        best = max(limits)
        return best._replace(value=max(best.value, 0.0)), entropy, self._correct / labels.sum().item()


class LinearReadout:
    """Behind Gaussian noise and a linear head, the logits are Gaussian too, and have fewer directions than the code.

    Whether the model's logits are that linear map of the sampled code is checked on every batch.
    """

    def __init__(
        self, model: nn.Module, layer: StochasticBottleneck, meaning: Meaning, examples: int, seed: int
    ) -> None:
        self.examples = examples
        self.seed = seed
        self._generator = torch.Generator("cpu").manual_seed(seed)
        self._meaning = meaning
        self._offset: Tensor | None = None
        self._rows: list[Tensor] = []  # A random key, the identity, the mean and the covariance.
        self._weight = _weight_behind(model, layer)
        self._basis = None
        if self._weight is not None:
            if meaning.task == "binary":
                self._weight = F.pad(self._weight, (0, 0, 1, 0))
            self._weight = self._as_read(self._weight.T).T
            _, sizes, directions = torch.linalg.svd(self._weight, full_matrices=False)
            self._basis = directions[sizes > _RANK_TOLERANCE * sizes[0]]
            if not 0 < len(self._basis) <= MAX_DIRECTIONS:
                self._basis = None

    def add(self, charge: Charge, code: Tensor, logits: Tensor, identities: Tensor) -> None:
        if self._basis is None or self._weight is None:
            return
        posterior = charge.call.distribution()
        is_normal = isinstance(posterior, NormalPosterior) or type(posterior) is torch.distributions.Normal
        codes = Codes.of(posterior) if is_normal else None
        if codes is None or codes.fields[0].shape[1] != 1 or not self._explains(code, logits):
            self._basis = None
            return
        loc, scale = (in_float64(field[:, 0]) for field in codes.fields)
        scaled = self._basis * scale[:, None]
        keys = torch.rand(len(loc), generator=self._generator, device="cpu")
        labels = torch.stack([keys, identities.to(keys)], 1).to(loc)
        rows = torch.cat([labels, loc @ self._basis.T, (scaled @ scaled.mT).flatten(1)], 1)
        self._rows.append(rows if charge.mask is None else rows[charge.mask.flatten().to(rows.device)])
        if sum(map(len, self._rows)) > 2 * self.examples:
            self._rows = [self._sample()]

    def means(self, repeats: Repeats) -> tuple[Mean, Mean] | None:
        """A lower and an upper bound on the information between the layer's input and the prediction."""
        if self._basis is None or not self._rows:
            return None
        directions = len(self._basis)
        _, identities, loc, covariance = self._sample().split([1, 1, directions, directions**2], 1)
        try:
            kernel = correlated_normal(loc, covariance.unflatten(1, (directions, directions)), self.seed)
        except torch.linalg.LinAlgError:  # Some direction has no noise that float64 can show.
            return None
        return pairwise_means(kernel, repeats.groups(identities.flatten().long()))

    def _sample(self) -> Tensor:
        rows = torch.cat(self._rows)
        return rows[rows[:, 0].argsort()[: self.examples]]

    def _as_read(self, logits: Tensor) -> Tensor:
        """A softmax reads only the differences of its logits."""
        return logits - logits.mean(-1, keepdim=True) if self._meaning.task in ("multiclass", "binary") else logits

    def _explains(self, code: Tensor, logits: Tensor) -> bool:
        assert self._weight is not None
        tolerance = max(1e-3, 8 * torch.finfo(code.dtype).eps)
        code, logits = in_float64(code.flatten(1)), in_float64(logits.flatten(1))
        if (len(logits), logits.shape[1], code.shape[1]) != (len(code), *self._weight.shape):
            return False
        expected = code @ self._weight.T
        residual = self._as_read(logits) - expected
        if not len(residual):
            return True
        if self._offset is None:
            self._offset = residual[0]
        return bool((residual - self._offset).abs().max() <= tolerance * (1 + expected.abs().max()))


def _weight_behind(model: nn.Module, layer: StochasticBottleneck) -> Tensor | None:
    """The matrix of the linear layer that follows a bottleneck, in float64."""
    modules = list(model.modules())
    for module in modules:
        hook = hooks_at(module).get("before")
        if hook is not None and hook.layer(module) is layer and isinstance(module, (nn.Linear, *CONVOLUTIONS)):
            weight = in_float64(module.weight).flatten(1)
            if not hook.mapped:
                return weight
            restore = in_float64(hook.layer(module, MAP).weight)
            return weight @ restore if weight.shape[1] == len(restore) else None
    later = modules[modules.index(layer) + len(list(layer.modules())) :]
    head = next((module for module in later if isinstance(module, nn.Linear)), None)
    return None if head is None else in_float64(head.weight)
