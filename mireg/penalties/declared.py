"""What a loss declares: in the keywords of its call, in those of a `functools.partial`, or in its attributes."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from .._utils.loaders import IGNORE_INDEX
from ..noisy_labels import NoisyLabelLoss

#: The task of a loss that does not say what the outputs mean.
UNKNOWN_TASK = "unknown"

# By task, and by whether there is a term for each element, or one for all the classes on the second axis.
_KNOWN_LOSSES: dict[tuple[str, bool], tuple[Any, ...]] = {
    ("multiclass", False): (
        *(F.cross_entropy, F.nll_loss, F.multi_margin_loss),
        *(nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss, NoisyLabelLoss),
    ),
    ("multiclass", True): (F.kl_div, nn.KLDivLoss),
    ("multilabel", False): (F.multilabel_soft_margin_loss, nn.MultiLabelSoftMarginLoss),
    ("multilabel", True): (
        *(F.binary_cross_entropy_with_logits, F.binary_cross_entropy, F.soft_margin_loss),
        *(nn.BCEWithLogitsLoss, nn.BCELoss, nn.SoftMarginLoss),
    ),
    ("regression", True): (
        *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss, F.gaussian_nll_loss),
        *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss, nn.GaussianNLLLoss),
    ),
}
_OTHER_TASKS = {
    "timm.loss.cross_entropy": "multiclass",
    "timm.loss.jsd": "multiclass",
    "timm.loss.binary_cross_entropy": "multilabel",
}


class Declared(NamedTuple):
    """What does not change between the calls of a loss.

    Attributes:
        task: What it takes the outputs to mean.
        elementwise: Whether it has a term for each element. None unless it is one of torch's.
        takes_logits: Whether it takes one tensor, and not the model's output as it is.
        takes_mask: Whether it has a parameter of that name.
    """

    task: str
    elementwise: bool | None
    takes_logits: bool
    takes_mask: bool

    @staticmethod
    def by(loss: Callable[..., Any] | None) -> "Declared":
        function = loss.func if isinstance(loss, partial) else loss
        home = getattr(function, "__module__", None) or ""
        takes_logits = home.startswith("torch.nn.")
        takes_mask = "mask" in _parameters(getattr(function, "forward", function))
        for (task, elementwise), known in _KNOWN_LOSSES.items():
            # A subclass with a `forward` of its own may count anything.
            if any(getattr(each, "forward", each) is getattr(type(function), "forward", function) for each in known):
                return Declared(task, elementwise, True, takes_mask)
        task = "multiclass" if isinstance(function, nn.CrossEntropyLoss) else _OTHER_TASKS.get(home, UNKNOWN_TASK)
        return Declared(task, None, takes_logits, takes_mask)

    def terms(self, logits: Tensor, reduction: str) -> int | None:
        """How many terms one of torch's losses has, before any is ignored."""
        if self.elementwise is None or not logits.ndim:
            return None
        if reduction == "batchmean":
            return len(logits)
        return logits.numel() if self.elementwise else logits.numel() // max(logits.shape[min(1, logits.ndim - 1)], 1)


def reduction_of(loss: Any, keywords: dict[str, Any]) -> str:
    return _setting(loss, keywords, "reduction", "mean")


def ignore_index_of(loss: Any, keywords: dict[str, Any]) -> int | None:
    index = _setting(loss, keywords, "ignore_index", IGNORE_INDEX)
    return index if isinstance(index, int) else None


def _setting(loss: Any, keywords: dict[str, Any], name: str, default: Any) -> Any:
    if name in keywords:
        return keywords[name]
    if isinstance(loss, partial):
        return _setting(loss.func, loss.keywords, name, default)
    return getattr(loss, name, default)


def _parameters(function: Any) -> Any:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # None, or a function that is written in C.
        return ()
