"""What a wrapped loss does with an output: which terms it counts, and what it divides their sum by.

The loss is watched while it runs. So a module, a `functools.partial` and a function of the user's own are all known in
the same way: by the loss of torch's that they call, or else by the mean that they take.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._utils.loaders import IGNORE_INDEX
from . import lookup
from .operations import AlignmentError, Marks
from .reading import EXPLICIT_WAY, Reading, visibly_all

_TASKS: dict[str, list[tuple[Callable[..., Tensor], type[nn.Module]]]] = {
    "multiclass": [
        (F.cross_entropy, nn.CrossEntropyLoss),
        (F.nll_loss, nn.NLLLoss),
        (F.kl_div, nn.KLDivLoss),
        (F.multi_margin_loss, nn.MultiMarginLoss),
    ],
    "multilabel": [
        (F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss),
        (F.binary_cross_entropy, nn.BCELoss),
        (F.soft_margin_loss, nn.SoftMarginLoss),
        (F.multilabel_soft_margin_loss, nn.MultiLabelSoftMarginLoss),
    ],
    "regression": [
        (F.mse_loss, nn.MSELoss),
        (F.l1_loss, nn.L1Loss),
        (F.smooth_l1_loss, nn.SmoothL1Loss),
        (F.huber_loss, nn.HuberLoss),
        (F.poisson_nll_loss, nn.PoissonNLLLoss),
        (F.gaussian_nll_loss, nn.GaussianNLLLoss),
    ],
}
_TASK_OF = {function: task for task, losses in _TASKS.items() for function, _ in losses}
_ONE_TERM_FOR_ALL_CLASSES = F.cross_entropy, F.nll_loss, F.multi_margin_loss, F.multilabel_soft_margin_loss
_LOG_SOFTMAX = F.log_softmax, torch.log_softmax, Tensor.log_softmax
_MEANS = torch.mean, Tensor.mean
_SUMS = torch.sum, Tensor.sum
_DIVISIONS = torch.div, Tensor.div, Tensor.__truediv__

#: The task of a loss that was watched, and called nothing that tells.
UNKNOWN_TASK = "unknown"


@dataclass
class Terms:
    """How a loss was reduced.

    Attributes:
        logits: The tensor that was scored.
        counted: Boolean marks on it, false where the target is ignored. None if none can be.
        count: The number of terms, if it is known.
        reduction: "mean", "sum" or "none".
        task: What the loss takes the logits to mean.
        per_prediction: Whether an unknown number of terms is one for each prediction, or one for each example.
    """

    logits: Tensor
    counted: Marks | None
    count: Tensor | int | None
    reduction: str
    task: str | None = None
    per_prediction: bool = False

    def number(self, reading: Reading) -> Tensor | int:
        if self.count is not None:
            return self.count
        return reading.predictions() if self.per_prediction else reading.examples()


class _LossCall(NamedTuple):
    function: Callable[..., Tensor]
    input: Tensor
    target: Tensor
    options: dict[str, Any]
    result: Tensor


class _Noting(TorchFunctionMode):
    def __init__(self, watch: "LossWatch") -> None:
        super().__init__()
        self.watch = watch

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.watch.note(func, args, kwargs or {}, result)
        return result


class LossWatch:
    """Notes the calls that say how a loss is reduced."""

    def __init__(self) -> None:
        self.calls: list[_LossCall] = []
        self.averaged: Tensor | None = None  # The first tensor whose mean was taken.
        self.last_sum: Tensor | None = None
        self.divided_sum = False  # Whether one of torch's losses was summed and then divided.
        self.took_log_softmax = False

    def run(self, criterion: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        with _Noting(self):
            return criterion(*args, **kwargs)

    def note(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if func in _TASK_OF:
            self.calls.append(_LossCall(func, args[0], args[1], kwargs, result))
        elif func in _MEANS and args and args[0].ndim and not result.ndim and self.averaged is None:
            self.averaged = args[0]
        elif func in _SUMS and not result.ndim:
            self.last_sum = result
        elif func in _DIVISIONS and self.calls and args and args[0] is self.calls[0].result:
            self.divided_sum = True
        elif func in _LOG_SOFTMAX:
            self.took_log_softmax = True

    def terms(self, criterion: Any, logits: Tensor, target: Any, loss: Tensor, reduction: str | None) -> Terms:
        """Say how `loss` was made. `reduction` is the user's own word on that."""
        if self.calls:
            terms = self._terms_of_a_known_loss(self.calls[0], logits, target)
        else:
            terms = _terms_of_another_loss(criterion, logits, target)
            terms.task = "multiclass" if self.took_log_softmax else UNKNOWN_TASK
        if loss.ndim:
            terms.reduction = "none"
            terms.count = terms.count if terms.counted is not None else loss.numel()
            return terms
        if terms.reduction == "none":  # The function reduced the terms itself.
            terms.reduction = "sum" if loss is self.last_sum else getattr(criterion, "reduction", "mean")
            if self.averaged is not None and loss is not self.last_sum:
                terms.count = self.averaged.numel()
        elif terms.reduction == "sum" and self.divided_sum:
            terms.reduction = "mean"
        terms.reduction = "sum" if (reduction or terms.reduction) == "sum" else "mean"
        return terms

    def _terms_of_a_known_loss(self, call: _LossCall, logits: Tensor, target: Any) -> Terms:
        scored = _with_provenance(call, logits, target)
        reduction = call.options.get("reduction", "mean")
        terms = Terms(scored, None, call.input.numel(), reduction, _TASK_OF[call.function])
        if reduction == "batchmean":
            terms.count = len(call.input)
        elif call.function in _ONE_TERM_FOR_ALL_CLASSES:
            terms.count = call.input.numel() // call.input.shape[min(1, call.input.ndim - 1)]
        if "ignore_index" in call.options and not call.target.is_floating_point() and call.target.ndim:
            counted = call.target != call.options["ignore_index"]
            terms.counted = counted.unsqueeze(1)
            if scored.shape != call.input.shape:
                terms.counted = label_marks(scored, target, call.options["ignore_index"])
            if visibly_all(counted):
                terms.counted = None
            else:
                terms.count = counted.sum()
        return terms

    @torch.no_grad()
    def share_of_chance(self) -> Tensor | None:
        """The loss over what it is when each output is scored against its neighbour's target."""
        if not self.calls or len(self.calls[0].input) < 2 or self.calls[0].function is F.gaussian_nll_loss:
            return None
        function, scored, target, options, result = self.calls[0]
        return result.mean() / function(scored.roll(1, 0), target, **options).mean()

    def plain_share(self, criterion: Any, logits: Tensor, target: Any) -> Tensor | None:
        """What the loss would be without class weights, smoothing and mixup, as a share of it. None if it has none."""
        if self.calls and self.calls[0].function is F.cross_entropy:
            _, logits, target, options, _ = self.calls[0]
            options = {name: options[name] for name in ("weight", "ignore_index", "label_smoothing")}
        elif not self.calls and self.took_log_softmax and logits.ndim == 2 and isinstance(target, Tensor):
            # timm's two losses for smoothed and soft targets.
            options = {
                "weight": None,
                "ignore_index": IGNORE_INDEX,
                "label_smoothing": getattr(criterion, "smoothing", 0),
            }
        else:
            return None
        soft = target.is_floating_point()
        if not (soft or options["label_smoothing"] or options["weight"] is not None):
            return None
        if target.shape != (logits.shape if soft else logits.shape[:1] + logits.shape[2:]):
            return None
        logits = logits.detach().float()
        target = target.detach()
        if soft:  # No prediction can do better than a soft target's own entropy.
            plain = F.cross_entropy(logits, target) - torch.special.entr(target).sum(1).mean()
        else:
            plain = F.cross_entropy(logits, target, ignore_index=options["ignore_index"])
        if options["weight"] is not None:
            options["weight"] = options["weight"].float()
        return plain / F.cross_entropy(logits, target, **options)


def declared_task(criterion: Any) -> str | None:
    """The task of one of torch's losses, before it has run."""
    function = getattr(criterion, "func", criterion)  # Through a `functools.partial`.
    for task, losses in _TASKS.items():
        if any(function is known or isinstance(criterion, module) for known, module in losses):
            return task
    return None


def label_marks(logits: Tensor, target: Any, ignore_index: int | None) -> Marks | None:
    """Boolean marks on the logits, from class indices whose classes may lie on any axis."""
    if ignore_index is None or not isinstance(target, Tensor) or not target.ndim:
        return None
    if target.is_floating_point() or target.dtype in (torch.bool, torch.uint8):
        return None
    counted = target.to(logits.device) != ignore_index
    if target.shape == logits.shape:
        return counted
    axes = [axis for axis in range(1, logits.ndim) if logits.shape[:axis] + logits.shape[axis + 1 :] == target.shape]
    if len(axes) > 1 and (output := lookup.as_output(logits)) is not None and output.record.calls:
        head = output.record.calls[-1].layer
        axes = [head.dim % logits.ndim] if head.at_head and logits.is_contiguous() else axes
    if len(axes) == 1 or (axes and target.shape[1:].numel() == 1):
        return counted.unsqueeze(axes[0])
    if not counted.is_meta and not counted.all():
        raise AlignmentError(
            f"Some targets are ignored, and it cannot be told how targets of shape {tuple(target.shape)} line up with "
            f"logits of shape {tuple(logits.shape)}. {EXPLICIT_WAY}"
        )
    return None


def _terms_of_another_loss(criterion: Any, logits: Tensor, target: Any) -> Terms:
    """Unless it is seen to do otherwise, a loss is taken to average over its labels, or else over its examples."""
    counted = label_marks(logits, target, getattr(criterion, "ignore_index", IGNORE_INDEX))
    return Terms(logits, counted, None if counted is None else counted.sum(), "none", UNKNOWN_TASK)


def _with_provenance(call: _LossCall, logits: Tensor, target: Any) -> Tensor:
    """The tensor that a loss scored, or the one that it was given if only that still knows where it came from."""
    if call.input is logits or (call.input.grad_fn is not None and not torch.compiler.is_compiling()):
        return call.input
    same_targets = isinstance(target, Tensor) and target.numel() == call.target.numel()
    return logits if same_targets or "ignore_index" not in call.options else call.input
