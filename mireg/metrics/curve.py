"""What `probe` returns."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

TOLERANCE = 0.01


@dataclass(frozen=True)
class Curve:
    """Information against accuracy at one site, with one entry for each price, from the lowest to the highest.

    The noise is fitted to half of the examples, and the numbers come from the other half.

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

    def needed(self, tolerance: float = TOLERANCE) -> float:
        """The fewest nats at which the accuracy is within `tolerance` of the clean one. Infinite if it never is."""
        pairs = zip(self.information, self.accuracy, strict=True)
        return min((nats for nats, accuracy in pairs if accuracy >= self.clean_accuracy - tolerance), default=math.inf)

    def to_dict(self) -> dict[str, Any]:
        """All but the maps, as plain numbers and lists for JSON or a data frame."""
        return {name: value for name, value in vars(self).items() if name != "maps"}

    def __str__(self) -> str:
        rows = zip(self.prices, self.information, self.accuracy, strict=True)
        lines = [f"Noise {self.site}. Without it, the accuracy is {self.clean_accuracy:.1%}."]
        lines += [f"{'price':>10}{'nats at most':>14}{'accuracy':>10}"]
        return "\n".join(lines + [f"{price:>10.2g}{nats:>14.2f}{accuracy:>10.1%}" for price, nats, accuracy in rows])
