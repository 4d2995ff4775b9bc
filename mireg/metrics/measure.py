"""Every estimator in one pass over a loader, and the confidence intervals that they give."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import checks, loaders
from .._utils.loaders import IGNORE_INDEX, Batch, Unpack
from .._utils.modes import own_random_stream
from .._utils.nested import logits_of
from ..attaching.tracking import bottlenecks
from ..inference.meaning import TASKS, Meaning, head_scores, meaning_of
from ..inference.sampling import observing
from ..rates.reading import Forward, MaskedCall, labelled_in, read
from .cuts import find_cuts
from .intervals import Bracket, Estimate
from .layers import LayerMeasurement
from .outputs import LabelLosses, LinearReadout
from .repeats import Repeats, fingerprints, hashes_of_groups, identities_of
from .report import LayerReport, Report

_LEAST_EXAMPLES = 16
_SAMPLES = 2, 128
_SAMPLED_SCALARS = 2**18  # For each example, in all the further passes.


def measure(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    groups: Iterable[Hashable] | Tensor | None = None,
    confidence: float = 0.95,
    examples: int = 8192,
    samples: int | None = None,
    task: str | None = None,
    seed: int = 0,
    unpack: Unpack | None = None,
) -> Report:
    """Bracket the information in the code and in the prediction. The model and the random stream are left as they were.

    Args:
        model: A model with bottlenecks. It runs in eval mode with the noise on.
        loader: Gives inputs, `(inputs, targets)` pairs, or dicts of the model's keywords, in any order.
        groups: An id for each example, in the loader's order. Examples with one id are not independent, such as the
            crops of one image. Without it, copies and small clusters of near-copies are looked for.
        confidence: The probability with which each bracket holds the truth.
        examples: The size of the sample for the pairwise estimators. It is reduced to fit a wide code in memory.
        samples: With several bottlenecks, the further passes of each batch that bracket the prediction. The default
            is 128 for small codes, and down to 2 for large ones. 0 skips them.
        task: As in `mireg.predict`, where neither the model nor its loss says what the output means.
        seed: Seeds that sample and all the noise.
        unpack: Turns any other batch into `(inputs, targets)`.

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3))
        >>> report = mireg.measure(model, torch.randn(1000, 4).split(100))
        >>> 0 <= report.lower.value <= report.upper.value
        True
    """
    checks.count("examples", examples, least=2)
    checks.count("samples", samples or 0, least=0)
    if task is not None:
        checks.one_of("task", task, TASKS)
    if not 0.5 <= confidence < 1:
        raise ValueError(f"confidence is a probability from 0.5 up to 1, such as 0.95, got {confidence!r}.")
    with observing(model), own_random_stream(model, seed):
        measurement = _Measurement(model, groups, examples, samples, task, seed)
        for batch in loaders.read(model, loader, unpack):
            measurement.add(batch)
        return measurement.report(confidence)


class _Measurement:
    """The state of one pass."""

    def __init__(
        self, model: nn.Module, groups: Any, examples: int, samples: int | None, task: str | None, seed: int
    ) -> None:
        self.model = model
        self.groups = None if groups is None else hashes_of_groups(groups)
        self.examples = examples
        self.samples = samples
        self.task = task
        self.seed = seed
        self.seen = 0
        self.layers: dict[str, LayerMeasurement] = {}
        self.labels = LabelLosses()
        self.hashes: list[Tensor] = []
        self.notes: dict[str, None] = {}
        self.meaning: Meaning | None = None
        self.readout: LinearReadout | None = None
        self.cuts: list[list[int]] | None = None
        self.nearest: list[int] = []
        self.last_code: Tensor | None = None

    def add(self, batch: Batch) -> None:
        logits = self._run(batch)
        if not len(logits):
            return
        forward = read(logits)
        if (labelled := labelled_in(logits, batch.target, IGNORE_INDEX)) is not None:
            forward.keep_labelled(labelled)
        if self.cuts is None:
            self._prepare(batch, forward)
        hashes = fingerprints(batch, forward.size) if self.groups is None else self.groups[self.seen :][: forward.size]
        self.seen += forward.size
        self._check_groups(finished=False)
        self.hashes.append(hashes if forward.kept is None else hashes[forward.kept.cpu()])
        self._add_codes(forward, identities_of(hashes))
        if self.meaning is not None:
            self._add_outputs(logits, forward, batch, self.meaning, identities_of(hashes))

    def report(self, confidence: float) -> Report:
        self._check_groups(finished=True)
        hashes = torch.cat(self.hashes) if self.hashes else torch.zeros(0, device="cpu")
        if len(hashes) < _LEAST_EXAMPLES:
            raise ValueError(
                f"A report needs at least {_LEAST_EXAMPLES} examples, got {len(hashes)}. Use `mireg.rate` for a few."
            )
        repeats = Repeats.among(hashes, self.groups is not None)
        risk = (1 - confidence) / 2
        layers = {name: layer.report(risk / len(self.layers), repeats) for name, layer in self.layers.items()}
        apart = min(layer.share_apart for layer in self.layers.values())
        if apart < 1:
            self._say(
                f"The examples come in clusters of near-copies, about {1 / apart:.1f} in each, and those count as "
                "copies. Some may have been missed, so pass `groups=` for crops, frames or augmented copies."
            )
        label = self.labels.report(risk / 2, apart * repeats.independent / repeats.examples)
        code_upper, proved = self._narrowest(list(layers.values()))
        prediction = self._prediction(code_upper if proved else Estimate(math.inf, 0.0), label, risk, repeats)
        code_lower = next(iter(layers.values())).lower if len(layers) == 1 else Estimate(0.0, 0.0)
        code = Bracket.between(max(code_lower, prediction.lower) if proved else code_lower, code_upper)
        if any(
            each.is_crossed
            for each in (code, prediction, *(Bracket(each.lower, each.upper) for each in layers.values()))
        ):
            self._say(
                "A lower bound lies above an upper one, so an assumption has failed. The examples may not be "
                "independent, or a path may go around the bottlenecks for some inputs."
            )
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

    def _say(self, note: str) -> None:
        self.notes[note] = None

    def _check_groups(self, finished: bool) -> None:
        if self.groups is not None and (self.seen > len(self.groups) or (finished and self.seen < len(self.groups))):
            raise ValueError(
                f"`groups` has {len(self.groups)} ids, and the loader gave {self.seen}{'' if finished else ' or more'} "
                "examples. Pass one id for each."
            )

    def _run(self, batch: Batch) -> Tensor:
        with ExitStack() as stack:
            for layer in bottlenecks(self.model).values():
                stack.enter_context(layer.register_forward_hook(self._keep_code))
            heads = stack.enter_context(head_scores(self.model)) if self.cuts is None else None
            logits = logits_of(self.model(*batch.args, **batch.kwargs))
        if heads is not None:
            try:
                self.meaning = meaning_of(self.model, logits, heads, self.task)
            except ValueError:  # The code is still measured, and it bounds the prediction.
                if batch.target is not None:
                    self._say("It is unclear what the output means, so the label has no bound. Pass `task=`.")
        return logits

    def _further_passes(self, batch: Batch, calls: int) -> Iterator[MaskedCall]:
        for _ in range(self.samples or 0 if calls > 1 else 0):
            yield read(self.model(*batch.args, **batch.kwargs)).calls[-1]

    def _keep_code(self, layer: nn.Module, args: Any, code: Tensor) -> None:
        self.last_code = code.clone()

    def _prepare(self, batch: Batch, forward: Forward) -> None:
        self.cuts, self.nearest = find_cuts(self.model, batch)
        if self.samples is None:
            scalars = sum(call.shape.numel() * call.layer.out_features for call, _ in forward.calls) // forward.size
            self.samples = min(max(_SAMPLED_SCALARS // max(scalars, 1), _SAMPLES[0]), _SAMPLES[1])
        layers: list[Any] = [call.layer for call, _ in forward.calls]
        if self.meaning is not None:
            self.readout = LinearReadout(self.model, layers[-1], self.meaning, self.examples, self.seed)
        if untrained := [layer.name for layer in layers if layer.is_untrained()]:
            self._say(
                f"{', '.join(untrained)} was never trained, so these numbers follow its initial noise. "
                "`mireg.probe` finds how many nats a trained model needs."
            )

    def _add_codes(self, forward: Forward, identities: Tensor) -> None:
        runs: Counter[str] = Counter()
        for masked in forward.calls:
            name = masked.call.layer.name
            runs[name] += 1
            key = name if runs[name] == 1 else f"{name} (call {runs[name]})"
            self.layers.setdefault(key, LayerMeasurement(self.examples, self.seed)).add(masked, identities)

    def _add_outputs(
        self, output: Tensor, forward: Forward, batch: Batch, meaning: Meaning, identities: Tensor
    ) -> None:
        logits = output if meaning.task == "regression" else meaning.logits(output[None])[0]
        if batch.target is not None and meaning.task in ("multiclass", "binary"):
            self.labels.add(logits, batch.target, forward)
        if self.readout is not None and self.last_code is not None:
            further = self._further_passes(batch, len(forward.calls))
            self.readout.add(forward.calls[-1], self.last_code, logits, identities, further)

    def _narrowest(self, layers: list[LayerReport]) -> tuple[Estimate, bool]:
        """The least upper limit of any cut, and whether there is a cut at all."""
        cuts = [cut for cut in self.cuts or [] if max(cut) < len(layers)]
        if not cuts:
            self._say(
                "A path goes around the bottlenecks: with their codes held fixed, another input gave another output. "
                "So they put no upper bound on the prediction. Attach one at the head for that."
            )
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
        if upper.value < math.inf and self.readout is not None and (means := self.readout.means(repeats)) is not None:
            upper = min(upper, means[1].upper_limit(risk / 2))
            if len(self.layers) == 1 or self.samples:  # Otherwise it is about the last layer's input, and not X.
                lower = max(lower, means[0].lower_limit(risk / 2))
        return Bracket.between(lower, upper)
