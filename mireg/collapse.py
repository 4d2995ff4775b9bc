"""Notice when the penalty has won: no information passes, and the loss is at chance."""

import warnings

from torch import Tensor

from .formulas import class_logits, entropy

_EVERY = 50


class CollapseWatch:
    """Looks at every 50th training batch, and warns once if two in a row have collapsed."""

    def __init__(self) -> None:
        self.batches = self.strikes = 0
        self.pending: Tensor | None = None

    def observe(self, logits: Tensor, rate: Tensor, loss: Tensor) -> None:
        self.batches += 1
        if self.batches % _EVERY or self.strikes >= 2 or logits.is_meta or logits.ndim != 2:
            return
        # The verdict is read one look later, when its copy has long arrived, so the device is never waited for.
        self.strikes = self.strikes + 1 if self.pending else 0
        # A model that ignores its input predicts the class frequencies, and their entropy is its loss.
        chance = entropy(class_logits(logits.detach().float()).softmax(1).mean(0))
        self.pending = ((rate < 0.5) & (loss > 0.9 * chance)).to("cpu", non_blocking=True)
        if self.strikes == 2:
            warnings.warn(
                "The bottleneck has collapsed: its rate is near zero and the loss is at chance. Restart with a "
                "β ten times lower, with `beta=mireg.AutoBeta()`, or with a floor such as `free_nats=10`.",
                stacklevel=2,
            )
