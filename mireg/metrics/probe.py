"""How many nats a trained model needs at one site, found by fitting nothing but the noise there."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.hub import tqdm

from .._utils import checks
from .._utils.loaders import IGNORE_INDEX, Batch, Unpack, read
from .._utils.modes import mode, own_random_stream
from .._utils.nested import logits_of
from ..attaching.placing import beside_the_present_one, placing
from ..attaching.sites import Site, find_sites, geometry, tensors_at
from ..attaching.tracking import bottlenecks, track
from ..inference.meaning import Meaning, OutputWatch, meaning_of
from ..inference.replay import Prefix, Replayer, replaying
from ..layers import GaussianBottleneck
from ..rates.reading import Charge, Reading
from ..rates.tracker import remove_tracker, thread, tracker_of
from .repeats import Repeats, fingerprints, identities_of
from .streams import LayerStream

#: The most bytes that are remembered of what comes before the site.
MAX_BYTES = 2**32
# The default prices, times the number of scalars at the site. The first costs almost no accuracy.
_STRENGTHS = 0.1, 0.4, 1.6, 6.4, 25.0, 100.0
_MAX_PRICE = 0.5  # At a price of 1, passing nothing is as good as passing the label.
_RISK = 0.05
_LEARNING_RATE = 0.05
_PAIRWISE_EXAMPLES = 4096


@dataclass(frozen=True)
class Curve:
    """Information against accuracy at one site, with one entry for each price, from the lowest to the highest.

    Attributes:
        site: Where the noise was.
        prices: The price of one nat.
        information: An upper limit, at 95% confidence, for the nats that pass the site for each example.
        accuracy: That of the model with the noise on. Without labels, it is the agreement with the model itself.
        clean_accuracy: The same without noise.
        maps: The rate at each position of the first batch, of shape (prices, batch, *positions).

    Examples:
        >>> curve = mireg.probe(nn.Linear(4, 3), [torch.randn(100, 4)], prices=[0.01, 0.3], progress=False)
        >>> curve.information[0] > curve.information[1]
        True
    """

    site: str
    prices: list[float]
    information: list[float]
    accuracy: list[float]
    clean_accuracy: float
    maps: Tensor

    def needed(self, tolerance: float = 0.01) -> float:
        """The fewest nats at which the accuracy is within `tolerance` of the clean one. Infinite if it never is."""
        pairs = zip(self.information, self.accuracy, strict=True)
        return min((nats for nats, accuracy in pairs if accuracy >= self.clean_accuracy - tolerance), default=math.inf)

    def __str__(self) -> str:
        rows = zip(self.prices, self.information, self.accuracy, strict=True)
        lines = [f"Noise {self.site}. Without it, the accuracy is {self.clean_accuracy:.1%}."]
        lines += [f"{'price':>10}{'nats at most':>14}{'accuracy':>10}"]
        return "\n".join(lines + [f"{price:>10.2g}{nats:>14.2f}{accuracy:>10.1%}" for price, nats, accuracy in rows])


class _Remembered(NamedTuple):
    """One batch, with the clean model's prediction."""

    prefix: Prefix
    logits: Tensor
    target: Tensor
    hashes: Tensor


def probe(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    before: str | None = None,
    after: str | None = None,
    prices: Sequence[float] | None = None,
    steps: int = 200,
    examples: int = 8192,
    task: str | None = None,
    seed: int = 0,
    unpack: Unpack | None = None,
    progress: bool = True,
    **layer_options: Any,
) -> Curve:
    """Find how much information a trained classifier needs at one site. The model is left as it was.

    At each price, Gaussian noise at the site is fitted to keep the model's own prediction for the fewest nats. What
    comes before the site runs once.

    Args:
        model: Any classifier. It runs in eval mode.
        loader: As for `measure`. Labels are used only for the accuracy.
        before: The module whose input gets the noise. The default is the head.
        after: Or the module whose output does.
        prices: Of one nat. The default is six, which fit the size of the site.
        steps: Of Adam, on one batch each, for each price. The first price gets twice as many.
        examples: Reading stops once there are this many.
        task: As for `predict`.
        seed: Seeds the noise.
        unpack: As for `measure`.
        progress: Show a progress bar.
        **layer_options: Keywords for the `GaussianBottleneck`, such as `dim` or `initial_noise`.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        >>> curve = mireg.probe(model, [torch.randn(100, 4)], after="0", steps=10, progress=False)
        >>> len(curve.information), len(curve.accuracy)
        (6, 6)
    """
    checks.module(model)
    checks.count("steps", steps)
    checks.count("examples", examples)
    for price in prices or ():
        checks.positive("A price", price)
    site = _only_site(model, before, after)
    with mode(model, training=False), own_random_stream(model, seed), torch.inference_mode(False), torch.no_grad():
        batches = read(model, loader, unpack)
        first = next(batches)
        with _noise_at(model, site, first, layer_options) as layer, replaying(model, [layer]) as replayer:
            prober = _Prober(layer, replayer, seed)
            prober.remember(chain([first], batches), examples, task)
            prices = sorted(prices or prober.default_prices())
            points = []
            with tqdm(total=steps * (len(prices) + 1), unit="step", disable=not progress) as bar:
                for at, price in enumerate(prices):
                    prober.fit(price, steps if at else 2 * steps, bar.update)
                    points.append(prober.evaluate())
    information, accuracy, maps = zip(*points, strict=True)
    return Curve(str(site), list(prices), list(information), list(accuracy), prober.clean_accuracy(), torch.stack(maps))


def _only_site(model: nn.Module, before: str | None, after: str | None) -> Site:
    sites = find_sites(model, before, after)
    if len(sites) > 1:
        raise ValueError(f"`probe` takes one site, got {', '.join(map(str, sites))}. Call it once for each.")
    return sites[0]


@contextmanager
def _noise_at(model: nn.Module, site: Site, batch: Batch, options: dict[str, Any]) -> Iterator[GaussianBottleneck]:
    """A temporary layer at the site, with the trackers that it needs."""
    untracked = [module for module in model.modules() if tracker_of(module) is None]
    width, dim = _geometry(model, site, batch, options)
    with ExitStack() as stack:
        stack.callback(_restore_tracking, model, untracked)
        stack.enter_context(beside_the_present_one(model.get_submodule(site.name), site.side))
        place = stack.enter_context(placing(model, keep=False))
        name = place(site, "gaussian", {**options, "in_features": width, "dim": dim})[0]
        layer: Any = track(model).get_submodule(name).float()
        yield layer


def _geometry(model: nn.Module, site: Site, batch: Batch, options: dict[str, Any]) -> tuple[int, int]:
    try:
        return geometry(model, site, None, options)
    except ValueError:  # The layers there do not declare it.
        return geometry(model, site, tensors_at(model, [site], batch.kwargs or batch.args)[0], options)


def _restore_tracking(model: nn.Module, untracked: list[nn.Module]) -> None:
    if bottlenecks(model):
        track(model)
    for module in untracked:
        remove_tracker(module)


class _Prober:
    def __init__(self, layer: GaussianBottleneck, replayer: Replayer, seed: int) -> None:
        self.layer = layer
        self.replayer = replayer
        self.seed = seed
        self.batches: list[_Remembered] = []
        self.meaning = Meaning("multiclass", 1, None)

    def remember(self, batches: Iterable[Batch], examples: int, task: str | None) -> None:
        """Run what comes before the site, without noise."""
        limit = 0
        for batch in batches:
            watch = OutputWatch()
            with ExitStack() if self.batches else watch:
                output, prefix = self.replayer.record(batch.args, batch.kwargs, limit)
                if prefix is None and not limit:  # More than the last module's output goes past the site.
                    limit = MAX_BYTES
                    output, prefix = self.replayer.record(batch.args, batch.kwargs, limit)
            if not self.batches:
                self._read_meaning(logits_of(output), watch, task)
            self._keep(batch, self._logits(output), prefix or Prefix(batch.args, batch.kwargs))
            if sum(len(each.logits) for each in self.batches) >= examples:
                break

    def default_prices(self) -> list[float]:
        charge = self._run(self.batches[0])[1]
        scalars = int(charge.positions()) * self.layer.out_features / len(self.batches[0].logits)
        highest = min(_STRENGTHS[-1] / scalars, _MAX_PRICE)
        return [highest * strength / _STRENGTHS[-1] for strength in _STRENGTHS]

    def fit(self, price: float, steps: int, count_step: Callable[[int], Any]) -> None:
        parameters = list(self.layer.parameters())
        optimizer = torch.optim.Adam(parameters, _LEARNING_RATE)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        self.layer.train()
        with torch.enable_grad():
            for at in torch.randint(len(self.batches), (steps,), device="cpu").tolist():
                batch = self.batches[at]
                logits, charge = self._run(batch)
                charge.call.update_prior(charge.mask)
                loss = (self._distortion(logits, batch) + price * charge.kl().sum().to(logits.device)) / len(logits)
                optimizer.zero_grad()
                loss.backward(inputs=parameters)
                optimizer.step()
                decay.step()
                count_step(1)
        self.layer.eval()

    def evaluate(self) -> tuple[float, float, Tensor]:
        stream = LayerStream(_PAIRWISE_EXAMPLES, self.seed)
        self.layer.sampling[thread()] = True
        predictions: list[Tensor] = []
        maps: list[Tensor] = []
        for batch in self.batches:
            logits, charge = self._run(batch)
            stream.add(charge, identities_of(batch.hashes))
            predictions.append(self._decide(logits))
            maps = maps or [charge.kl().cpu()]
        report = stream.report(_RISK, Repeats.among(torch.cat([batch.hashes for batch in self.batches])))
        return report.upper.value, self._accuracy(predictions), maps[0]

    def clean_accuracy(self) -> float:
        return self._accuracy([self._decide(batch.logits) for batch in self.batches])

    def _read_meaning(self, output: Tensor, watch: OutputWatch, task: str | None) -> None:
        self.meaning = meaning_of(self.replayer.model, output, watch, task)
        if self.meaning.task == "regression":
            raise ValueError(
                "`probe` measures accuracy, so it takes a classifier. Train a regressor with `mireg.attach`."
            )

    def _keep(self, batch: Batch, logits: Tensor, prefix: Prefix) -> None:
        decided = self._decide(logits)
        target = decided if batch.target is None else batch.target.to(decided.device)
        if target.numel() != decided.numel():
            raise ValueError(
                f"Targets of shape {tuple(target.shape)} do not fit predictions of shape {tuple(decided.shape)}. "
                "Give class indices, or a loader without targets."
            )
        self.batches.append(_Remembered(prefix, logits, target.view_as(decided), fingerprints(batch, len(logits))))
        if sum(each.prefix.nbytes() for each in self.batches) > MAX_BYTES:
            fitting = sum(len(each.logits) for each in self.batches[:-1])
            raise ValueError(
                f"What reaches this site takes more than {MAX_BYTES >> 30} GB. Pass `examples={fitting}` or fewer."
            )

    def _run(self, batch: _Remembered) -> tuple[Tensor, Charge]:
        output = self.replayer.replay(batch.prefix)
        charges = [charge for charge in Reading(output).charges if charge.call.layer is self.layer]
        if len(charges) != 1:
            raise ValueError(f"The site runs {len(charges)} times in a forward. Name a module that runs once.")
        return self._logits(output), charges[0]

    def _logits(self, output: Any) -> Tensor:
        return self.meaning.logits(logits_of(output)[None])[0]

    def _distortion(self, logits: Tensor, batch: _Remembered) -> Tensor:
        """The cross-entropy from the clean model's prediction, summed over the labelled predictions."""
        if self.meaning.task == "multilabel":
            return F.binary_cross_entropy_with_logits(logits, batch.logits.sigmoid(), reduction="sum")
        losses = -(batch.logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
        return losses.where(batch.target != IGNORE_INDEX, 0).sum()

    def _decide(self, logits: Tensor) -> Tensor:
        return (logits > 0).long() if self.meaning.task == "multilabel" else logits.argmax(-1)

    def _accuracy(self, predictions: list[Tensor]) -> float:
        correct = sum(int((each == batch.target).sum()) for each, batch in zip(predictions, self.batches, strict=True))
        return correct / sum(int((batch.target != IGNORE_INDEX).sum()) for batch in self.batches)
