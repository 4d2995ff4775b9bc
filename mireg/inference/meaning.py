"""What an output means: its task, its class axis, and the activation that it went through."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._utils import checks
from .._utils.axes import class_axis
from .._utils.precision import widen
from ..attaching.heads import CONVOLUTIONS, find_heads, own_modules
from ..penalties.declared import UNKNOWN_TASK
from ..rates.hosts import is_transformers_model
from ..rates.tracker import tracker_of

TASKS = "multiclass", "binary", "multilabel", "regression"

_PROBLEM_TYPES = {
    "single_label_classification": "multiclass",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}
SUM_TOLERANCE = 0.02  # For a softmax in 16 bits.


class Scores(NamedTuple):
    """What a head returned, with the classes last."""

    values: Tensor
    from_a_linear_layer: bool


@contextmanager
def head_scores(model: nn.Module) -> Iterator[dict[nn.Module, Scores]]:
    """Keep the latest result of each head, or else of the last linear layer."""
    affine = [name for name, each in own_modules(model).items() if isinstance(each, (nn.Linear, *CONVOLUTIONS))]
    latest: dict[nn.Module, Scores] = {}
    thread = get_ident()

    def keep(head: nn.Module, args: Any, output: Tensor) -> None:
        if get_ident() == thread:
            is_linear = not isinstance(head, CONVOLUTIONS)
            latest[head] = Scores(output.detach().movedim(-1 if is_linear else 1, -1).clone(), is_linear)

    with ExitStack() as hooks:
        for name in find_heads(model) or affine[-1:]:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(keep))
        yield latest


class Meaning(NamedTuple):
    """How to read a model's output. The class axis is None if there is one value for each prediction."""

    task: str
    class_axis: int | None
    activation: str | None

    def logits(self, draws: Tensor) -> Tensor:
        """Outputs on a new first axis of draws, as logits with the classes last. One logit gives two classes."""
        values = widen(draws.unsqueeze(-1) if self.class_axis is None else draws.movedim(self.class_axis + 1, -1))
        if self.activation == "sigmoid":
            values = values.logit(torch.finfo(values.dtype).eps / 2)
        elif self.activation == "softmax":
            values = values.clamp_min(torch.finfo(values.dtype).tiny).log()
        return F.pad(values, (1, 0)) if self.task == "binary" else values


def meaning_of(
    model: nn.Module,
    output: Tensor,
    heads: dict[nn.Module, Scores],
    task: str | None = None,
    class_dim: int | None = None,
) -> Meaning:
    """What the caller, the model or its penalty says that an output means. A conflict or a gap is refused."""
    declared = task or _declared_task(model)
    if declared == "regression":
        return Meaning("regression", None, None)
    # Of several heads, the main one has the output's size, or else runs last.
    scores = min(reversed(heads.values()), key=lambda each: each.values.numel() != output.numel(), default=None)
    axis = _class_axis(output, scores, declared) if class_dim is None else class_dim % output.ndim
    classes = 1 if axis is None else output.shape[axis]
    activation = _activation(model, widen(output), axis, scores, declared)
    return Meaning(_task(declared, task is not None, classes, activation), axis, activation)


def _activation(
    model: nn.Module, output: Tensor, axis: int | None, scores: Scores | None, task: str | None
) -> str | None:
    """Log-probabilities are logits too, so only an output between 0 and 1 may need to be undone."""
    if output.is_meta or not output.numel():
        return None
    low, high = output.aminmax()
    one_of_several = axis is not None and output.shape[axis] > 1
    if (
        one_of_several
        and ((output.logsumexp(axis or 0).abs() < SUM_TOLERANCE).all() and high <= 0)
        and task != "multilabel"
    ):
        return "log_softmax"
    if low < 0 or high > 1 + SUM_TOLERANCE:
        return None
    raw = None if scores is None else widen(scores.values)
    if raw is not None and _has_the_values(output, raw):
        return None
    if raw is not None and _has_the_values(output, raw.sigmoid()):
        return "sigmoid"
    if one_of_several and ((output.sum(axis) - 1).abs() < SUM_TOLERANCE).all():
        return "softmax"
    if (
        raw is not None
        and not raw.sigmoid().min() - SUM_TOLERANCE <= low <= high <= raw.sigmoid().max() + SUM_TOLERANCE
    ):
        return None  # No average of sigmoids leaves their range.
    if task in ("binary", "multilabel") or isinstance(list(own_modules(model).values())[-1], nn.Sigmoid):
        return "sigmoid"
    if task == "multiclass":
        return None
    raise ValueError(
        'These outputs lie between 0 and 1, so they could be logits or probabilities. Pass `task="multiclass"` for '
        'class logits, `task="binary"` or `task="multilabel"` for probabilities, or `task="regression"`.'
    )


def _has_the_values(output: Tensor, values: Tensor) -> bool:
    """In any order."""
    if output.numel() != values.numel():
        return False
    return torch.allclose(output.flatten().sort().values, values.flatten().sort().values.to(output), atol=4e-3)


def _declared_task(model: nn.Module) -> str | None:
    tasks = {task for module in model.modules() if (tracker := tracker_of(module)) for task in tracker.tasks}
    if tasks:
        return tasks.pop() if len(tasks) == 1 else UNKNOWN_TASK
    host: Any = next(filter(is_transformers_model, model.modules()), None)
    if host is None:
        return None
    name = type(host).__name__
    if name.endswith("ForMultipleChoice"):
        return "multiclass"
    if host.config.problem_type is None and name.endswith(("SequenceClassification", "ImageClassification")):
        return "regression" if host.config.num_labels == 1 else None  # That is how transformers reads it.
    return _PROBLEM_TYPES.get(host.config.problem_type)


def _class_axis(output: Tensor, scores: Scores | None, task: str | None) -> int | None:
    if output.ndim == 1:
        return None
    if scores is None:
        if output.ndim > 2:
            raise ValueError(
                f"Cannot tell which axis of the shape {tuple(output.shape)} has the classes. Pass `class_dim=`."
            )
        return 1
    *positions, classes = scores.values.shape
    if classes == 1 and 1 not in output.shape[1:]:
        if output.ndim > 2 or task == "binary" or _has_the_values(widen(output), scores.values.sigmoid()):
            return None
        if task not in ("multiclass", "multilabel"):
            raise ValueError(
                f"Each of the {output.shape[1]} scores of an example comes from a head with one logit. Pass "
                '`task="multiclass"` if they compete, or `task="binary"` if they do not.'
            )
        return 1
    if output.ndim > 2 and classes not in output.shape[1:]:
        return _class_axis(output, None, task)
    return class_axis(output.shape, output.stride(), positions, scores.from_a_linear_layer, classes)


def _task(declared: str | None, explicit: bool, classes: int, activation: str | None) -> str:
    from_activation = None if activation is None else "multilabel" if activation == "sigmoid" else "multiclass"
    if declared == UNKNOWN_TASK and from_activation is None:
        raise ValueError(
            f"The penalties' losses do not say what the output means, or disagree. Pass `task=`, one of {TASKS}."
        )
    task = (declared if explicit else from_activation or declared) or "multiclass"
    checks.one_of("task", task, TASKS)
    if classes == 1:
        return task if explicit and task == "multilabel" else "binary"
    if task == "binary" and classes == 2 and from_activation != "multilabel":
        return "multiclass"
    if task == "binary" or from_activation not in (None, task):
        raise ValueError(
            f"The output has {classes} classes and {activation or 'no'} activation, which does not fit task={task!r}. "
            "Pass another `task=`, or leave it out."
        )
    return task
