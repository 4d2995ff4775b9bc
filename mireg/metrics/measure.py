"""Every estimator in one pass over a loader, and the confidence intervals that they give."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import checks
from .._utils.loaders import IGNORE_INDEX, Batch, Unpack, read
from .._utils.modes import own_random_stream
from .._utils.nested import logits_of
from ..attaching.tracking import bottlenecks
from ..inference.meaning import Meaning, OutputWatch, meaning_of
from ..inference.sampling import observing
from ..rates.losses import label_marks
from ..rates.reading import Reading
from .cuts import find_cuts
from .intervals import Bracket, Estimate
from .outputs import LabelStream, LinearReadout
from .repeats import Repeats, fingerprints, identities_of
from .report import LayerReport, Report
from .streams import LayerStream

_LEAST_EXAMPLES = 16


def measure(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    confidence: float = 0.95,
    examples: int = 8192,
    seed: int = 0,
    unpack: Unpack | None = None,
) -> Report:
    """Bracket the information in the code and in the prediction. The model and the random stream are left as they were.

    Args:
        model: A model with bottlenecks. It runs in eval mode with the noise on.
        loader: Gives inputs, `(inputs, targets)` pairs, or dicts of the model's keywords, in any order.
        confidence: The probability with which each bracket holds the truth.
        examples: The size of the sample for the pairwise estimators. It is reduced to fit a wide code in memory.
        seed: Seeds that sample and all the noise.
        unpack: Turns any other batch into `(inputs, targets)`.

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3))
        >>> report = mireg.measure(model, torch.randn(1000, 4).split(100))
        >>> 0 <= report.lower.value <= report.upper.value
        True
    """
    checks.count("examples", examples, least=2)
    if not 0.5 <= confidence < 1:
        raise ValueError(f"confidence is a probability from 0.5 up to 1, such as 0.95, got {confidence!r}.")
    with observing(model), own_random_stream(model, seed):
        measurement = _Measurement(model, examples, seed)
        for batch in read(model, loader, unpack):
            measurement.add(batch)
        return measurement.report(confidence)


class _Measurement:
    """The state of one pass."""

    def __init__(self, model: nn.Module, examples: int, seed: int) -> None:
        self.model = model
        self.examples = examples
        self.seed = seed
        self.streams: dict[str, LayerStream] = {}
        self.labels = LabelStream()
        self.hashes: list[Tensor] = []
        self.notes: dict[str, None] = {}
        self.meaning: Meaning | None = None
        self.readout: LinearReadout | None = None
        self.cuts: list[list[int]] | None = None
        self.nearest: list[int] = []
        self.last_code: Tensor | None = None

    def add(self, batch: Batch) -> None:
        first = self.cuts is None
        logits = self._run(batch, OutputWatch() if first else None)
        if not len(logits):
            return
        reading = Reading(logits, counted=label_marks(logits, batch.target, IGNORE_INDEX))
        if first:
            self._prepare(batch, reading)
        kept = reading.kept()
        hashes = fingerprints(batch, len(kept))
        self.hashes.append(hashes[kept.cpu()])
        self._add_codes(reading, identities_of(hashes))
        if self.meaning is not None:
            self._add_outputs(reading, batch.target, self.meaning, identities_of(hashes))

    def report(self, confidence: float) -> Report:
        hashes = torch.cat(self.hashes) if self.hashes else torch.zeros(0, device="cpu")
        if len(hashes) < _LEAST_EXAMPLES:
            raise ValueError(
                f"A report needs at least {_LEAST_EXAMPLES} examples, got {len(hashes)}. Use `mireg.rate` for a few."
            )
        repeats = Repeats.among(hashes)
        risk = (1 - confidence) / 2
        layers = {name: stream.report(risk / len(self.streams), repeats) for name, stream in self.streams.items()}
        label = self.labels.report(risk / 2, repeats)
        code_upper, proved = self._narrowest(list(layers.values()))
        prediction = self._prediction(code_upper if proved else Estimate(math.inf, 0.0), label, risk, repeats)
        code_lower = next(iter(layers.values())).lower if len(layers) == 1 else prediction.lower
        code = Bracket.between(code_lower if proved or len(layers) == 1 else Estimate(0.0, 0.0), code_upper)
        charged = [layer.estimates["kl"] for layer in layers.values()]
        about_label, label_entropy, accuracy = label or (None, None, None)
        return Report(
            Estimate(*map(sum, zip(*charged, strict=True))),
            code.lower,
            code.upper,
            prediction,
            about_label,
            label_entropy,
            accuracy,
            layers=layers,
            examples=len(hashes),
            distinct=repeats.distinct,
            population=repeats.population(),
            confidence=confidence,
            notes=list(self.notes),
        )

    def _run(self, batch: Batch, watch: OutputWatch | None) -> Tensor:
        with ExitStack() as stack:
            for layer in bottlenecks(self.model).values():
                stack.enter_context(layer.register_forward_hook(self._keep_code))
            if watch is not None:
                stack.enter_context(watch)
            logits = logits_of(self.model(*batch.args, **batch.kwargs))
        if watch is not None:
            try:
                self.meaning = meaning_of(self.model, logits, watch)
            except ValueError:  # The code is still measured, and it bounds the prediction.
                self.meaning = None
        return logits

    def _keep_code(self, layer: nn.Module, args: Any, code: Tensor) -> None:
        self.last_code = code.clone()

    def _prepare(self, batch: Batch, reading: Reading) -> None:
        self.cuts, self.nearest = find_cuts(self.model, batch)
        layers: list[Any] = [call.layer for call, _ in reading.charges]
        if self.meaning is not None:
            self.readout = LinearReadout(self.model, layers[-1], self.meaning, self.examples, self.seed)
        if untrained := [layer.name for layer in layers if layer.is_untrained()]:
            note = (
                f"{', '.join(untrained)} was never trained, so these numbers follow its initial noise. "
                "`mireg.probe` finds how many nats a trained model needs."
            )
            self.notes[note] = None

    def _add_codes(self, reading: Reading, identities: Tensor) -> None:
        runs: Counter[str] = Counter()
        for charge in reading.charges:
            name = charge.call.layer.name
            runs[name] += 1
            key = name if runs[name] == 1 else f"{name} (call {runs[name]})"
            stream = self.streams.setdefault(key, LayerStream(self.examples, self.seed))
            stream.add(charge, identities)

    def _add_outputs(self, reading: Reading, target: Tensor | None, meaning: Meaning, identities: Tensor) -> None:
        logits = reading.logits if meaning.task == "regression" else meaning.logits(reading.logits[None])[0]
        if target is not None and meaning.task in ("multiclass", "binary"):
            self.labels.add(logits, target)
        if self.readout is not None and self.last_code is not None:
            self.readout.add(reading.charges[-1], self.last_code, logits, identities)

    def _narrowest(self, layers: list[LayerReport]) -> tuple[Estimate, bool]:
        """The least upper limit of any cut, and whether there is a cut at all."""
        cuts = [cut for cut in self.cuts or [] if max(cut) < len(layers)]
        if not cuts and len(layers) > 1:
            self.notes["A path goes around the bottlenecks, so they do not bound what reaches the prediction."] = None
        sums = [
            Estimate(sum(layers[at].upper.value for at in cut), sum(layers[at].upper.error for at in cut))
            for cut in cuts or [self.nearest or list(range(len(layers)))]
        ]
        return min(sums), bool(cuts)

    def _prediction(
        self, upper: Estimate, label: tuple[Estimate, float, float] | None, risk: float, repeats: Repeats
    ) -> Bracket:
        """The prediction is a function of the code, and holds at least what it says of the label."""
        lower = Estimate(0.0, 0.0) if label is None else label[0]
        if self.readout is not None and (means := self.readout.means(repeats)) is not None:
            upper = min(upper, means[1].upper_limit(risk / 2))
            if len(self.streams) == 1:  # Behind other noise, a lower bound is about this layer's input, and not X.
                lower = max(lower, means[0].lower_limit(risk / 2))
        return Bracket.between(lower, upper)
