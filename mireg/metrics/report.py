"""What `measure` returns, and how it is printed."""

import math
import textwrap
from dataclasses import dataclass

from torch import Tensor

from .intervals import Bracket, Estimate

_ACTIVE = 0.01  # In nats.
_WIDTH = 100


@dataclass(frozen=True)
class LayerReport:
    """The information between one layer's input and its code.

    Attributes:
        lower: The lower end of the confidence interval.
        upper: Its upper end.
        estimates: By estimator, with no allowance for their errors. "contrastive" estimates a lower bound, and the
            others estimate upper bounds.
        tightest: The estimator that gave `upper`.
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
    tightest: str
    per_unit: Tensor | None
    at_ceiling: bool
    notes: list[str]

    @property
    def active_units(self) -> int | None:
        """The number of units with more than 0.01 nats."""
        return None if self.per_unit is None else int((self.per_unit > _ACTIVE).sum())


@dataclass(frozen=True)
class Report:
    """The information on its way from a model's input to its labels, in nats for each example.

    Print it, or its `details()`.

    Attributes:
        rate: What the penalty charges.
        lower: The lower end of the confidence interval for what the code carries. With several layers, that is what
            can reach the output.
        upper: Its upper end.
        prediction: The interval for what reaches the prediction.
        label: A lower confidence limit for what the prediction says of each label. None without class labels.
        label_entropy: H(Y), given the position of a token or a pixel, which is the most that it could say.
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

    def to_dict(self) -> dict[str, float]:
        """Its numbers under flat names, for JSON, CSV or a logger. One that is missing or infinite is left out."""
        numbers: dict[str, Estimate | float | None] = {
            "rate": self.rate,
            "lower": self.lower,
            "upper": self.upper,
            "prediction_lower": self.prediction.lower,
            "prediction_upper": self.prediction.upper,
            **{name: getattr(self, name) for name in ("label", "label_entropy", "accuracy", "examples", "confidence")},
        }
        for name, layer in self.layers.items():
            own = {"lower": layer.lower, "upper": layer.upper, **layer.estimates, "active_units": layer.active_units}
            numbers.update({f"{name}/{key}": value for key, value in own.items()})
        return {name: float(value) for name, value in numbers.items() if value is not None and math.isfinite(value)}

    def details(self) -> str:
        """The report, then what it assumes, and each layer's estimators."""
        rare = (
            f"Inputs too rare to be among the examples are taken to carry at most log {self.examples:,} nats each, "
            "which rare outliers under little noise can exceed."
        )
        lines = [str(self), textwrap.fill(rare, _WIDTH)]
        for name, layer in self.layers.items():
            lines += ["", *_layer_lines(name, layer)]
        return "\n".join(lines)

    def __str__(self) -> str:
        chain = {
            "The penalty charges": f"{self.rate.value:.2f}",
            "The code carries": str(Bracket(self.lower, self.upper)),
            "The prediction keeps": str(self.prediction),
        }
        if self.label is not None:
            chain["About the label"] = f"at least {self.label.value:.2f}, of H(Y) = {self.label_entropy:.2f}"
            chain["Accuracy with noise"] = f"{self.accuracy:.1%}"
        method = (
            f"These are nats for each example, with {self.confidence * 100:g}% confidence, from {self.examples:,} "
            f"examples. They are about {self.population}. They assume that the examples are otherwise independent, and "
            "that rare inputs carry little."
        )
        paragraphs = [textwrap.fill(text, _WIDTH) for text in (self._meaning(), *self.notes, method)]
        return "\n".join([*(f"{name:<22}{value}" for name, value in chain.items()), "", *paragraphs])

    def _meaning(self) -> str:
        lower, upper = (end.value for end in self.prediction)
        if self.prediction.is_crossed or upper == math.inf:
            return "It is not known how much the prediction keeps about the input."
        if self.label is None or self.label_entropy is None:
            return f"The prediction keeps between {lower:.1f} and {upper:.1f} nats about the input."
        return (
            f"The prediction keeps at most {upper:.1f} nats about the input, and at least {self.label.value:.1f} of "
            f"them are about the label, so at most {upper - self.label.value:.1f} are about anything else."
        )


def _layer_lines(name: str, layer: LayerReport) -> list[str]:
    active = "" if layer.per_unit is None else f", {layer.active_units} of {len(layer.per_unit)} units active"
    lines = [f"{name}: {Bracket(layer.lower, layer.upper)}{active}"]
    for estimator, estimate in layer.estimates.items():
        if estimator == "contrastive":
            side = "lower bound, at its ceiling" if layer.at_ceiling else "lower bound"
        else:
            side = "upper bound, the tightest" if estimator == layer.tightest else "upper bound"
        lines.append(f"  {estimator:<14}{estimate!s:>16}  {side}")
    return lines + [f"  {note}" for note in layer.notes]
