"""What `measure` keeps of a model's outputs: how much reaches the prediction, and how much is about the label."""

import math
from collections.abc import Iterable
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import MultivariateNormal

from .._utils.loaders import IGNORE_INDEX
from .._utils.precision import in_float64
from ..attaching.heads import CONVOLUTIONS
from ..attaching.placing import MAP, hooks_at
from ..estimators.codes import Codes, EstimatorError
from ..estimators.kernels import correlated_normal
from ..estimators.sample import Sample
from ..inference.meaning import Meaning
from ..layers import StochasticBottleneck
from ..layers.gaussian import NormalPosterior
from ..rates.reading import Forward, MaskedCall
from .intervals import Estimate, Mean
from .labels import MAX_COUNTS, add_counts, by_example, count_by_position, entropy_given_position
from .layers import groups_of, pairwise_means
from .repeats import Repeats

# Any decoder gives a lower bound, so the best of a few temperatures does too.
_TEMPERATURES = 0.5, 0.7, 1.0, 1.5, 2.5
#: The most directions that a head may read for its pairwise bounds, whose cost grows with the square.
MAX_DIRECTIONS = 48
_MOST_COMPONENT_VALUES = 2**24  # Of the covariances from one batch's further passes.
_RANK_TOLERANCE = 1e-5


class LabelLosses:
    """The sampled model's losses on class labels."""

    def __init__(self) -> None:
        self._losses: list[Tensor] = []  # For each example and temperature, summed over its labels.
        self._labels: list[Tensor] = []  # How many each example has.
        self._counts = torch.zeros(0, 0, dtype=torch.long, device="cpu")
        self._correct = 0

    def add(self, logits: Tensor, target: Tensor, forward: Forward) -> None:
        """`logits` have the classes last. Targets that are not class indices are passed over."""
        if target.shape == (*logits.shape[:-1], 1):
            target = target.squeeze(-1)
        if target.shape != logits.shape[:-1] or (target.is_floating_point() and (target != target.round()).any()):
            return
        logits = by_example(logits.flatten(0, -2), forward)
        target = by_example(target.flatten().long().to(logits.device), forward)
        labelled = target != IGNORE_INDEX
        if (
            target.shape[1] * logits.shape[-1] > MAX_COUNTS
            or ((target[labelled] < 0) | (target[labelled] >= logits.shape[-1])).any()
        ):
            return
        logits = logits.movedim(-1, 1)
        losses = [F.cross_entropy(logits / each, target, reduction="none").sum(1) for each in _TEMPERATURES]
        self._losses.append(in_float64(torch.stack(losses, 1)).cpu())
        self._labels.append(labelled.sum(1).cpu())
        counts = count_by_position(target.cpu(), logits.shape[1], IGNORE_INDEX)
        self._counts = add_counts(self._counts, counts) if len(self._counts) else counts
        self._correct += int((logits.argmax(1) == target).sum())

    def report(self, risk: float, independent_share: float) -> tuple[Estimate, float, float] | None:
        """A lower limit for I(prediction; Y), the entropy of the labels at their positions, and the accuracy."""
        if not self._labels or not self._counts.sum():
            return None
        labels = torch.cat(self._labels)
        losses = torch.cat(self._losses)[labels > 0]
        labels = labels[labels > 0].double()
        independent = math.ceil(independent_share * len(labels))
        counts = self._counts.double()
        entropy = entropy_given_position(counts).item()
        surprises = -(counts / counts.sum(1, keepdim=True)).log().nan_to_num(0, 0, 0)
        entropy_error = math.sqrt(
            (counts * (surprises - entropy).square()).sum().item() / counts.sum().item() / independent
        )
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

    Behind other noise too, they are a mixture of Gaussians. Further passes then show some of its components. A Gaussian
    that is fitted to those serves as the critic of the lower bound. Their mean density, with that of the component that
    drew the logits, bounds the true density from above (Sobolev and Vetrov, 2019).
    """

    def __init__(
        self, model: nn.Module, layer: StochasticBottleneck, meaning: Meaning, examples: int, seed: int
    ) -> None:
        self.examples = examples
        self.seed = seed
        self._batches = 0
        self._meaning = meaning
        self._offset: Tensor | None = None
        self._sample = Sample()  # The mean and the covariance. Behind other noise, also the draw and its excess.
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

    def add(
        self, masked: MaskedCall, code: Tensor, logits: Tensor, identities: Tensor, further: Iterable[MaskedCall]
    ) -> None:
        """`further` are the layer's calls in further passes of the batch. They are run only if they are of use."""
        if self._basis is None:
            return
        component = self._component(masked)
        if component is None or not self._explains(code, logits):
            self._basis = None
            return
        loc, covariance = component
        columns = [loc, covariance.flatten(1)]
        further = islice(further, max(_MOST_COMPONENT_VALUES // covariance.numel(), 2))
        if others := [each for each in map(self._component, further) if each is not None]:
            try:
                columns = _of_a_mixture(in_float64(code.flatten(1)) @ self._basis.T, component, others)
            except torch.linalg.LinAlgError:
                self._basis = None
                return
        rows = torch.cat(columns, 1)
        kept = slice(None) if masked.mask is None else masked.mask.flatten().to(rows.device)
        self._batches += 1
        new = Sample.of(rows[kept], hash((self.seed, self._batches)), identities.to(rows.device)[kept])
        self._sample = self._sample.merge(new, self.examples)

    def means(self, repeats: Repeats) -> tuple[Mean, Mean] | None:
        """A lower and an upper bound on the information in the prediction: about the layer's input, or else about X."""
        if self._basis is None or not self._sample.size:
            return None
        directions = len(self._basis)
        identities, rows = self._sample.rows(self.examples)
        loc, covariance, rest = rows.tensor_split([directions, directions + directions**2], 1)
        code, excess = (rest[:, :-1], rest[:, -1]) if rest.shape[1] else (None, 0.0)
        groups = groups_of(identities, loc, repeats)[0]
        try:
            kernel = correlated_normal(loc, covariance.unflatten(1, (directions, directions)), self.seed, groups, code)
        except (torch.linalg.LinAlgError, EstimatorError):  # Some direction has no noise that float64 can show.
            return None
        return pairwise_means(kernel, groups, excess)

    def _component(self, masked: MaskedCall) -> tuple[Tensor, Tensor] | None:
        """The mean and the covariance of the directions that the head reads."""
        posterior = masked.call.distribution()
        is_normal = isinstance(posterior, NormalPosterior) or type(posterior) is torch.distributions.Normal
        if self._basis is None or not is_normal or masked.call.shape[1:].numel() != 1:
            return None
        loc, scale = (in_float64(field[:, 0]) for field in Codes.of(posterior).fields)
        scaled = self._basis * scale[:, None]
        return loc @ self._basis.T, scaled @ scaled.mT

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


def _of_a_mixture(drawn: Tensor, own: tuple[Tensor, Tensor], others: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """The critic's mean and covariance, the draw, and how far the bound on its log-density lies above the critic's."""

    def log_density(loc: Tensor, covariance: Tensor) -> Tensor:
        return MultivariateNormal(loc, scale_tril=torch.linalg.cholesky(covariance), validate_args=False).log_prob(
            drawn
        )

    locs, covariances = (torch.stack(each) for each in zip(own, *others, strict=True))
    bound = log_density(locs, covariances).logsumexp(0) - math.log(len(locs))
    loc = locs[1:].mean(0)
    shifts = (locs[1:] - loc).transpose(0, 1)
    between = shifts.mT @ shifts * (len(others) + 1) / (len(others) * max(len(others) - 1, 1))
    # A covariance from few draws is too narrow in some direction, so it borrows from the batch's.
    covariance = covariances[1:].mean(0) + between.lerp(between.mean(0), loc.shape[1] / (loc.shape[1] + len(others)))
    return [loc, covariance.flatten(1), drawn, (bound - log_density(loc, covariance))[:, None]]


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
