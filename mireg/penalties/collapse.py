"""Notice when the penalty has won: almost no information passes, and the loss is where it started."""

import warnings
from collections.abc import Callable

from torch import Tensor

_LOOK_EVERY = 50  # In training batches.
_LOOKS_IN_A_ROW = 2
_FEW_NATS = 0.5  # For each term of the loss.
_ALMOST_NO_NATS = 0.05
_NEAR_THE_START = 0.9


class CollapseWarning:
    """Looks at a training batch now and then, and warns once."""

    def __init__(self) -> None:
        self.batches = 0
        self.collapsed_looks = 0
        self.first_loss: Tensor | None = None
        self.verdict: Tensor | None = None

    def observe(self, nats: Callable[[], Tensor], loss: Tensor | None) -> None:
        """Take the nats for each term at the narrowest layer, and the mean loss."""
        if not self.batches:
            self.first_loss = loss
        self.batches += 1
        if self.batches % _LOOK_EVERY or self.collapsed_looks >= _LOOKS_IN_A_ROW:
            return
        # A verdict is read one look later, when its copy has long arrived, so the device is never waited for.
        self.collapsed_looks = self.collapsed_looks + 1 if self.verdict else 0
        collapsed = nats() < _ALMOST_NO_NATS
        if loss is not None and self.first_loss is not None:
            collapsed |= (nats() < _FEW_NATS) & (loss > _NEAR_THE_START * self.first_loss.to(loss.device))
        self.verdict = None if collapsed.is_meta else collapsed.to("cpu", non_blocking=True)
        if self.collapsed_looks == _LOOKS_IN_A_ROW:
            warnings.warn(
                "The bottleneck has collapsed: its rate is near zero and the loss is at chance. Restart with a "
                "β ten times lower, with `beta=mireg.AutoBeta()`, or with a floor such as `free_nats=10`.",
                stacklevel=2,
            )
