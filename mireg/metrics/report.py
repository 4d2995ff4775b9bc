"""What `measure` returns, and how it is printed."""

import math
from dataclasses import dataclass

from torch import Tensor

from .intervals import Bracket, Estimate

_ACTIVE = 0.01  # In nats.


@dataclass(frozen=True)
class LayerReport:
    """The information between one layer's input and its code.

    Attributes:
        lower: The lower end of the confidence interval.
        upper: Its upper end.
        estimates: By estimator, with no allowance for their errors. "contrastive" estimates a lower bound, and the
            others estimate upper bounds.
        per_unit: An upper bound on each unit's own information about these examples. None for a family that has none.
        at_ceiling: Whether the lower bound is limited by the number of examples.
        notes: Why an estimator is missing.

    Examples:
        >>> report = mireg.measure(mireg.attach(nn.Linear(4, 3)), [torch.randn(200, 4)])
        >>> report.layers["bottleneck"].active_units
        4
    """

    lower: Estimate
    upper: Estimate
    estimates: dict[str, Estimate]
    per_unit: Tensor | None
    at_ceiling: bool
    notes: list[str]

    @property
    def active_units(self) -> int | None:
        """The number of units with more than 0.01 nats."""
        return None if self.per_unit is None else int((self.per_unit > _ACTIVE).sum())


@dataclass(frozen=True)
class Report:
    """The information on its way from a model's input to its labels, in nats for each example. Print it.

    Attributes:
        rate: What the penalty charges.
        lower: The lower end of the confidence interval for what the code carries. With several layers, that is what
            can reach the output.
        upper: Its upper end.
        prediction: The interval for what reaches the prediction.
        label: A lower confidence limit for what the prediction says of each label. None without class labels.
        label_entropy: H(Y), which is the most that it could say.
        accuracy: That of the model with its noise on.
        layers: By name, in the order that they run.
        examples: How many the loader gave.
        distinct: How many of them differ.
        population: What the numbers are about.
        confidence: The probability with which each interval holds.
        notes: What to know before reading the numbers.

    Examples:
        >>> report = mireg.measure(mireg.attach(nn.Linear(4, 3)), [(torch.randn(200, 4), torch.randint(3, (200,)))])
        >>> report.label.value <= report.prediction.upper.value <= report.upper.value
        True
    """

    rate: Estimate
    lower: Estimate
    upper: Estimate
    prediction: Bracket
    label: Estimate | None
    label_entropy: float | None
    accuracy: float | None
    layers: dict[str, LayerReport]
    examples: int
    distinct: int
    population: str
    confidence: float
    notes: list[str]

    def __str__(self) -> str:
        chain = {
            "The penalty charges": f"{self.rate.value:.2f}",
            "The code carries": str(Bracket(self.lower, self.upper)),
            "The prediction keeps": str(self.prediction),
        }
        if not math.isfinite(self.prediction.upper.value):
            chain["The prediction keeps"] = f"at least {self.prediction.lower.value:.2f}"
        if self.label is not None:
            chain["About the label"] = f"at least {self.label.value:.2f}, of H(Y) = {self.label_entropy:.2f}"
            chain["Accuracy with noise"] = f"{self.accuracy:.1%}"
        lines = [f"Nats for each example, with {self.confidence * 100:g}% confidence, from {self.examples:,} examples."]
        lines += [f"They are about {self.population}.", *self.notes, ""]
        lines += [f"{name:<22}{value}" for name, value in chain.items()]
        for name, layer in self.layers.items():
            lines += ["", *_layer_lines(name, layer)]
        return "\n".join(lines)


def _layer_lines(name: str, layer: LayerReport) -> list[str]:
    active = "" if layer.per_unit is None else f", {layer.active_units} of {len(layer.per_unit)} units active"
    lines = [f"{name}: {Bracket(layer.lower, layer.upper)}{active}"]
    for estimator, estimate in layer.estimates.items():
        if estimator == "contrastive":
            side = "lower bound, at its ceiling" if layer.at_ceiling else "lower bound"
        else:
            side = "upper bound, the tightest" if estimate.error == layer.upper.error else "upper bound"
        lines.append(f"  {estimator:<14}{estimate!s:>16}  {side}")
    return lines + [f"  {note}" for note in layer.notes]
