"""What an output means: its task, its class axis, and the activation that it went through."""

from collections import deque
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._utils import checks
from .._utils.nested import tensors
from .._utils.precision import widen
from ..rates.hosts import is_transformers_model
from ..rates.losses import UNKNOWN_TASK
from ..rates.tracker import tracker_of

TASKS = "multiclass", "binary", "multilabel", "regression"

_KEPT_ALIVE = 16  # Of the latest results. The outputs are among them.
_PROBLEM_TYPES = {
    "single_label_classification": "multiclass",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}
_CLASSES_LAST = "linear", "bilinear", "matmul", "__matmul__", "addmm", "mm", "bmm"
_CLASSES_SECOND = "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"
_ACTIVATIONS = {"softmax": "softmax", "log_softmax": "log_softmax", "sigmoid": "sigmoid", "sigmoid_": "sigmoid"}
_COMPOSED = {("softmax", "log"): "log_softmax", ("log_softmax", "exp"): "softmax"}
# These move or average values, so a probability stays one.
_KEEPING = """
    __getitem__ adaptive_avg_pool2d cat clamp clone contiguous cpu detach double flatten float interpolate mean movedim
    permute reshape squeeze stack to transpose type_as unflatten unsqueeze view view_as
""".split()  # noqa: SIM905


class _Scores(NamedTuple):
    """What is known of a tensor that was computed from a linear layer or a convolution."""

    classes: int
    axis: int | None
    activation: str | None = None  # "other" for one that cannot be undone.


class OutputWatch(TorchFunctionMode):
    """Follows the class axis and the activation through a forward."""

    def __init__(self) -> None:
        super().__init__()
        self._scores = WeakIdKeyDictionary()
        self._latest: deque[Tensor] = deque(maxlen=_KEPT_ALIVE)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.ndim:
            name = getattr(func, "__name__", "")
            if (scores := self._after(name, args, kwargs or {}, result)) is not None:
                self._scores[result] = scores
                self._latest.append(result)
        return result

    def scores_of(self, output: Tensor) -> _Scores | None:
        if output in self._scores:
            return self._scores[output]
        # Under inference mode, the tracker hands out another tensor over the same memory.
        return next((self._scores[tensor] for tensor in reversed(self._latest) if tensor.is_set_to(output)), None)

    def _after(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> _Scores | None:
        if name.startswith("new_") or name.endswith("_like"):  # They take no values from their argument.
            return None
        if name in _CLASSES_LAST:
            return _Scores(result.shape[-1], result.ndim - 1)
        if name in _CLASSES_SECOND:
            return _Scores(result.shape[1], 1)
        if name in ("softmax", "log_softmax"):
            dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
            axis = 1 if dim is None else dim % result.ndim
            return _Scores(result.shape[axis], axis, name)
        known = [(tensor, self._scores[tensor]) for tensor in tensors((args, kwargs)) if tensor in self._scores]
        if not known:
            return _Scores(result.shape[-1], None, "sigmoid") if name in _ACTIVATIONS else None
        # A gate multiplies features, and the product is no probability.
        source, scores = next((pair for pair in known if pair[1].activation is None), known[0])
        return _Scores(scores.classes, _axis_after(source, scores, result), _activation_after(name, scores.activation))


def _activation_after(name: str, before: str | None) -> str | None:
    if before is None:
        return _ACTIVATIONS.get(name, "other" if name == "log_sigmoid" else None)
    return before if name in _KEEPING else _COMPOSED.get((before, name), "other")


def _axis_after(source: Tensor, scores: _Scores, result: Tensor) -> int | None:
    candidates = [axis for axis in range(1, result.ndim) if result.shape[axis] == scores.classes]
    if len(candidates) > 1 and scores.axis is not None:
        is_view = result.is_meta or result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
        if is_view:
            candidates = [axis for axis in candidates if result.stride(axis) == source.stride(scores.axis)]
        elif result.ndim == source.ndim and scores.axis in candidates:
            candidates = [scores.axis]
    return candidates[0] if len(candidates) == 1 else None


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
    model: nn.Module, output: Tensor, watch: OutputWatch, task: str | None = None, class_dim: int | None = None
) -> Meaning:
    """What the caller, the model or its penalty says that an output means. A conflict or a gap is refused."""
    scores = watch.scores_of(output)
    activation = None if scores is None else scores.activation
    declared = task or _declared_task(model)
    if declared == "regression":
        return Meaning("regression", None, None)
    if activation == "other":
        raise ValueError(
            "The model computes its output from a softmax or a sigmoid in a way that has no inverse. Return the logits "
            'or the probabilities, or pass `task="regression"` for the mean and the spread of the output as it is.'
        )
    axis = _class_axis(output, scores, declared) if class_dim is None else class_dim % output.ndim
    classes = 1 if axis is None else output.shape[axis]
    task = _task(declared, task is not None, classes, activation)
    return Meaning(task, axis, activation)


def _declared_task(model: nn.Module) -> str | None:
    for module in model.modules():
        if (tracker := tracker_of(module)) is not None and tracker.task is not None:
            return tracker.task
    host: Any = next(filter(is_transformers_model, model.modules()), None)
    if host is None:
        return None
    name = type(host).__name__
    if name.endswith("ForMultipleChoice"):
        return "multiclass"
    if host.config.problem_type is None and name.endswith(("SequenceClassification", "ImageClassification")):
        return "regression" if host.config.num_labels == 1 else None  # That is how transformers reads it.
    return _PROBLEM_TYPES.get(host.config.problem_type)


def _class_axis(output: Tensor, scores: _Scores | None, task: str | None) -> int | None:
    if output.ndim == 1:
        return None
    if scores is not None and scores.axis is not None:
        return scores.axis
    one_logit_each = scores is not None and scores.classes == 1
    if output.ndim == 2 and (not one_logit_each or task in ("multiclass", "multilabel")):
        return 1
    if one_logit_each and (output.ndim > 2 or task == "binary" or (scores and scores.activation == "sigmoid")):
        return 1 if output.shape[1] == 1 else None
    if one_logit_each:
        raise ValueError(
            f"Each of the {output.shape[1]} scores of an example comes from a head with one logit. Pass "
            '`task="multiclass"` if they compete, or `task="binary"` if they do not.'
        )
    raise ValueError(
        f"Cannot tell which axis of an output of shape {tuple(output.shape)} has the classes. Pass `class_dim=`."
    )


def _task(declared: str | None, explicit: bool, classes: int, activation: str | None) -> str:
    from_activation = None if activation is None else "multilabel" if activation == "sigmoid" else "multiclass"
    if declared == UNKNOWN_TASK and from_activation is None:
        raise ValueError(f"The penalty's loss does not say what the output means. Pass `task=`, one of {TASKS}.")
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
