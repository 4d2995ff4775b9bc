"""Collect the calls that are made during a module's forward, and tag its outputs with them."""

import inspect
import threading
import weakref
from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.nested import map_tensors, tensors
from . import hosts, internals
from .memory import Posteriors, Retention
from .record import CALL, Call, Layer, Record, tag

_ATTRIBUTE = "_mireg_tracker"
#: Compiled code cannot tag an autograd node, so the outputs of this many training forwards are kept to be recognized.
COMPILED_IN_FLIGHT = 8


class _Token:
    """Stands for a tracker in its records. The tracker itself would form a cycle with compiled outputs."""


class _Outputs:
    def __init__(self, *outputs: Tensor) -> None:
        self.tensors = outputs


class _Forward:
    """A forward that is under way."""

    def __init__(self, tracker: "Tracker", module: nn.Module) -> None:
        self.tracker = tracker
        # Weak, because an interrupted forward is never closed. The compiler cannot trace that, and needs none.
        self.module = (lambda: module) if torch.compiler.is_compiling() else weakref.ref(module)
        self.record = Record(tracker.token)
        self.posteriors = Posteriors()
        self.attention_masks: list[Tensor] = []  # Those that were given to transformers models inside.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.forwards: list[_Forward] = []  # From the outermost to the innermost.


_thread = _Thread()
_trackers: "weakref.WeakSet[Tracker]" = weakref.WeakSet()
_lone_calls = Retention()


class Tracker:
    """The hooks on one module. They are bound methods, which follow the model through deepcopy and pickle."""

    def __new__(cls, *_: Any) -> "Tracker":
        self = super().__new__(cls)
        _trackers.add(self)  # Here, so that copies are listed too.
        return self

    def __init__(self, module: nn.Module) -> None:
        self.token = _Token()
        self.layers: list[Layer] = []
        self.irreplaceable: list[Layer] = []  # Those without which the model computes another function.
        self.tasks: set[str] = set()  # What the penalties' losses say that the outputs mean.
        self.confusions: Tensor | None = None  # Those of a `NoisyLabelLoss` that it was trained with.
        self.retention = Retention()
        self.compiled_outputs = (_Outputs(),) * COMPILED_IN_FLIGHT
        self.compiled_posteriors = Posteriors()
        self.batch_axes: dict[str, int] = {}  # By layer, for a batch that is as long as it is large.
        self.from_host = hosts.is_transformers_model(module)
        self.parameters = tuple(inspect.signature(module.forward).parameters)
        self.handles = [
            module.register_forward_hook(self.close, with_kwargs=True, always_call=True),
            module.register_forward_pre_hook(self.open, prepend=True),
        ]
        for each in module.modules():
            if isinstance(each, (nn.RNNBase, nn.MultiheadAttention)) and not each.batch_first:
                self.handles.append(each.register_forward_pre_hook(_declare_time_first))
        if self.from_host and "forward" not in vars(module):
            vars(module)["forward"] = MethodType(_tracked_forward(type(module).forward), module)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "compiled_outputs": (_Outputs(),) * COMPILED_IN_FLIGHT}

    def owns(self, layer: Layer, module: nn.Module) -> bool:
        """Whether `layer` is in `module` now. PEFT, for one, swaps layers for copies."""
        if layer not in self.layers:
            self.layers = [each for each in module.modules() if isinstance(each, Layer)]
        return layer in self.layers

    def open(self, module: nn.Module, args: Any) -> None:
        if internals.exporting():
            return
        if not torch.compiler.is_compiling():
            internals.run_last(module, self.handles[0])  # The hooks of FSDP and DeepSpeed replace the outputs.
        self._pop()  # Whatever an interrupted forward left.
        _thread.forwards.append(_Forward(self, module))

    def close(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        forward = None if internals.exporting() else self._pop()
        if forward is None or output is None:
            return None
        record = forward.record
        self._check_nothing_vanished(module, record)
        self._read_layout(forward, module, args, kwargs, output)
        if not record.calls:
            return None
        output = map_tensors(lambda tensor: tag(tensor, record), output)
        if torch.compiler.is_compiling():
            self._keep_compiled(forward, output)
        elif not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors(output)):
            self.retention.add(record)
        return output

    def _keep_compiled(self, forward: _Forward, output: Any) -> None:
        self.compiled_posteriors.items = []
        self.compiled_posteriors = forward.posteriors
        if torch.is_grad_enabled() and any(call.training for call in forward.record.calls):
            self.compiled_outputs = (*self.compiled_outputs[1:], _Outputs(*tensors(output)))

    def _pop(self) -> _Forward | None:
        """End this tracker's forward on this thread, and any that were left open inside it."""
        for depth, forward in enumerate(_thread.forwards):
            if forward.tracker is self:
                del _thread.forwards[depth:]
                return forward
        return None

    def _read_layout(
        self, forward: _Forward, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        record = forward.record
        if self.from_host:
            inputs = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
            hosts.describe(record, module, inputs, output)
            mask = hosts.attention_mask(module, inputs)
            for outer in _thread.forwards:
                outer.attention_masks += [] if mask is None else [mask]
                outer.record.from_host |= outer.record.calls == record.calls  # A wrapper, such as PEFT's.
        elif forward.attention_masks:
            hosts.share_attention_mask(record, forward.attention_masks)
        if record.time_first is not None:
            steps, examples = record.time_first
            for call in record.calls:
                if steps != examples or steps == 1 or len(call.shape) < 2:
                    self.batch_axes[call.layer.name] = int(call.shape[:2] == record.time_first)
                call.batch_axis = self.batch_axes.get(call.layer.name)

    def _check_nothing_vanished(self, module: nn.Module, record: Record) -> None:
        for layer in self.irreplaceable:
            ran = any(call.layer.name == layer.name or call.layer is layer for call in record.calls)
            if not ran and layer not in module.modules() and not internals.is_replica(module):
                raise RuntimeError(
                    f"The model's function depends on {layer.name!r}, and no bottleneck ran there: its site was "
                    "replaced or fused. Call `mireg.detach(model)` before that step, or attach to the new head."
                )


def posteriors() -> Posteriors:
    """Where a new call keeps its posterior."""
    return _thread.forwards[0].posteriors if torch.compiler.is_compiling() and _thread.forwards else Posteriors()


def record_call(call: Call, code: Tensor) -> Tensor:
    """Add a call to every forward of this thread that it is part of. Outside all, the layer is a model of its own."""
    compiling = torch.compiler.is_compiling()
    node: internals.Node = None if compiling else code.grad_fn
    if node is not None:
        node.metadata[CALL] = call
        call.order = internals.creation_order(node)
    recorded = False
    for forward in _thread.forwards:
        module = forward.module()
        if module is not None and (compiling or forward.tracker.owns(call.layer, module)):
            forward.record.calls.append(call)
            recorded = True
    if recorded:
        return code
    record = Record(None, call)
    if not (compiling or code.requires_grad):
        _lone_calls.add(record)
    return tag(code, record)


def compiled_outputs() -> list[Tensor]:
    return [output for tracker in list(_trackers) for each in tracker.compiled_outputs for output in each.tensors]


def tracker_of(module: nn.Module) -> Tracker | None:
    # `vars`, because compiled and PEFT wrappers pass attributes through to the model inside.
    return vars(module).get(_ATTRIBUTE)


def add_tracker(module: nn.Module) -> Tracker:
    if _ATTRIBUTE not in vars(module):
        vars(module)[_ATTRIBUTE] = Tracker(module)
    return vars(module)[_ATTRIBUTE]


def remove_tracker(module: nn.Module) -> None:
    if _ATTRIBUTE not in vars(module):
        return
    for handle in vars(module).pop(_ATTRIBUTE).handles:
        handle.remove()
    if hasattr(vars(module).get("forward"), _ATTRIBUTE):
        del vars(module)["forward"]


def _declare_time_first(module: nn.Module, args: tuple[Any, ...]) -> None:
    if not args or internals.exporting():
        return
    if isinstance(args[0], nn.utils.rnn.PackedSequence):
        shape = len(args[0].batch_sizes), int(args[0].batch_sizes[0])
    elif args[0].ndim == 3:
        shape = args[0].shape[0], args[0].shape[1]
    else:
        return
    for forward in _thread.forwards:
        forward.record.time_first = shape


def _tracked_forward(stock_forward: Callable[..., Any]) -> Callable[..., Any]:
    """PEFT and many users call a transformers model's `forward` directly, which runs no hook."""

    @wraps(stock_forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        tracker = tracker_of(module)
        if tracker is None:
            return stock_forward(module, *args, **kwargs)
        for current in _thread.forwards[-1:]:
            if current.tracker is tracker:  # The hooks did run, perhaps on a replica of this module.
                return stock_forward(current.module(), *args, **kwargs)
        tracker.open(module, args)
        output = None
        try:
            output = stock_forward(module, *args, **kwargs)
        finally:
            tagged = tracker.close(module, args, kwargs, output)
        return output if tagged is None else tagged

    setattr(forward, _ATTRIBUTE, True)
    return forward
