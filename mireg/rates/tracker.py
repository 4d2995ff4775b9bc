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
from .internals import Edge
from .record import Call, Layer, Record, Retention, tag

_ATTRIBUTE = "_mireg_tracker"
DATA_PARALLEL = "nn.DataParallel's replicas cannot be charged. Use DistributedDataParallel, as `torchrun` does."
_INSIDE = "This tensor comes from inside the model, or is a view of an output that was changed in place."


class _Token:
    """Stands for a tracker in its records. The tracker itself would form a cycle with compiled outputs."""


class _Forward:
    """A forward that is under way."""

    def __init__(self, tracker: "Tracker", module: nn.Module) -> None:
        self.tracker = tracker
        # Weak, because an interrupted forward is never closed. The compiler cannot trace that, and needs none.
        self.module = (lambda: module) if torch.compiler.is_compiling() else weakref.ref(module)
        self.record = Record(tracker.token)
        self.inner_records: list[Record] = []
        self.attention_masks: list[Tensor] = []  # Those that were given to transformers models inside.


#: By thread, from the outermost forward to the innermost.
_open_forwards: dict[int, list[_Forward]] = {}
#: The latest outputs of each compiled model, because compiled code cannot tag an autograd node.
_with_compiled_outputs: "weakref.WeakSet[Tracker]" = weakref.WeakSet()
_lone_calls = Retention()


def thread() -> int:
    """The compiler cannot trace threads, so compiled code counts as the main thread, which is 0."""
    if torch.compiler.is_compiling() or threading.current_thread() is threading.main_thread():
        return 0
    return threading.get_ident()


class Tracker:
    """The hooks on one module. They are bound methods, which follow the model through deepcopy and pickle."""

    def __new__(cls, *_: Any) -> "Tracker":
        self = super().__new__(cls)
        _with_compiled_outputs.add(self)  # Here, so that copies are listed too.
        return self

    def __init__(self, module: nn.Module) -> None:
        self.token = _Token()
        self.layers: list[Layer] = []
        self.irreplaceable: list[Layer] = []  # Those without which the model computes another function.
        self.task: str | None = None  # What the penalty's loss says that the outputs mean.
        self.retention = Retention()
        self.compiled_outputs: list[Tensor] = []
        self.batch_axes: dict[str, int] = {}  # By layer, for a batch that is as long as it is large.
        self.from_host = hosts.is_transformers_model(module)
        self.parameters = tuple(inspect.signature(module.forward).parameters)
        self.handles = [
            module.register_forward_pre_hook(self.open, prepend=True),
            module.register_forward_hook(self.close, with_kwargs=True, always_call=True),
        ]
        for each in filter(_is_time_first, module.modules()):
            self.handles.append(each.register_forward_pre_hook(_note_time_first))
        if self.from_host and "forward" not in vars(module):
            vars(module)["forward"] = MethodType(_tracked_forward(type(module).forward), module)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "compiled_outputs": []}

    def owns(self, layer: Layer, module: nn.Module) -> bool:
        """Whether `layer` is in `module` now. PEFT, for one, swaps layers for copies."""
        if layer not in self.layers:
            self.layers = [each for each in module.modules() if isinstance(each, Layer)]
        return layer in self.layers

    def open(self, module: nn.Module, args: Any) -> None:
        if internals.exporting(None):
            return
        self._pop()  # Whatever an interrupted forward left.
        self.compiled_outputs = []
        _open_forwards.setdefault(thread(), []).append(_Forward(self, module))

    def close(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        forward = None if internals.exporting(None) else self._pop()
        if forward is None or output is None:
            return None
        record = forward.record
        self._check_nothing_vanished(module, record)
        self._read_layout(forward, module, {**dict(zip(self.parameters, args, strict=False)), **kwargs}, output)
        if not record.calls:
            return None
        for inner in forward.inner_records:
            inner.withdraw(_INSIDE)
        for outer in _enclosing():
            if all(call in outer.record.calls for call in record.calls):
                outer.inner_records.append(record)
        if internals.is_replica(module):
            record.withdraw(DATA_PARALLEL)
        output = map_tensors(lambda tensor: tag(tensor, record), output)
        if torch.compiler.is_compiling():
            self.compiled_outputs = [tensor for tensor in tensors(output) if tensor.requires_grad]
        if not any(tensor.requires_grad for tensor in tensors(output)):
            _retain(self.retention, record)
        return output

    def _pop(self) -> _Forward | None:
        """End this tracker's forward on this thread, and any that were left open inside it."""
        forwards = _enclosing()
        for depth, forward in enumerate(forwards):
            if forward.tracker is self:
                if depth:
                    _open_forwards[thread()] = forwards[:depth]
                else:
                    del _open_forwards[thread()]
                return forward
        return None

    def _read_layout(self, forward: _Forward, module: nn.Module, inputs: dict[str, Any], output: Any) -> None:
        record = forward.record
        if self.from_host:
            hosts.describe(record, module, inputs, output)
            if (mask := hosts.attention_mask(module, inputs)) is not None:
                for outer in _enclosing():
                    outer.attention_masks.append(mask)
        elif forward.attention_masks:
            hosts.share_attention_mask(record, forward.attention_masks)
        if record.time_first is not None:
            for call in record.calls:
                call.batch_axis = self._batch_axis(call, record.time_first)

    def _batch_axis(self, call: Call, time_first: tuple[int, ...]) -> int | None:
        if len(call.shape) < 2:
            return 0
        steps, examples = time_first
        if steps != examples or steps == 1:
            self.batch_axes[call.layer.name] = 1 if call.shape[:2] == time_first else 0
        return self.batch_axes.get(call.layer.name)

    def _check_nothing_vanished(self, module: nn.Module, record: Record) -> None:
        for layer in self.irreplaceable:
            ran = any(call.layer.name == layer.name or call.layer is layer for call in record.calls)
            if not ran and layer not in module.modules() and not internals.is_replica(module):
                raise RuntimeError(
                    f"The model's function depends on {layer.name!r}, and no bottleneck ran there: its site was "
                    "replaced or fused. Call `mireg.detach(model)` before that step, or attach to the new head."
                )


def note(call: Call, code: Tensor) -> bool:
    """Add a call to every forward of this thread that it is part of, and say whether there was one."""
    compiling = torch.compiler.is_compiling()
    if not compiling and code.grad_fn is not None:
        call.edge = Edge.of(code)
    recorded = False
    for forward in _enclosing():
        module = forward.module()
        if module is not None and (compiling or forward.tracker.owns(call.layer, module)):
            forward.record.calls.append(call)
            recorded = True
    return recorded


def tag_lone_call(call: Call, code: Tensor) -> Tensor:
    """Treat a layer that ran outside any tracked forward as a model of its own."""
    record = Record()
    record.calls.append(call)
    if not code.requires_grad:
        _retain(_lone_calls, record)
    return tag(code, record)


def compiled_outputs() -> list[Tensor]:
    return [output for tracker in list(_with_compiled_outputs) for output in tracker.compiled_outputs]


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


def _enclosing() -> list[_Forward]:
    return _open_forwards.get(thread(), [])


def _retain(retention: Retention, record: Record) -> None:
    if internals.eager():
        retention.add(record)


def _is_time_first(module: nn.Module) -> bool:
    return isinstance(module, (nn.RNNBase, nn.MultiheadAttention)) and not module.batch_first


def _note_time_first(module: nn.Module, args: tuple[Any, ...]) -> None:
    if not args or internals.exporting(None):
        return
    if isinstance(args[0], nn.utils.rnn.PackedSequence):
        shape = len(args[0].batch_sizes), int(args[0].batch_sizes[0])
    elif args[0].ndim == 3:
        shape = args[0].shape[0], args[0].shape[1]
    else:
        return
    for forward in _enclosing():
        forward.record.time_first = shape


def _tracked_forward(stock_forward: Callable[..., Any]) -> Callable[..., Any]:
    """PEFT and many users call a transformers model's `forward` directly, which runs no hook."""

    @wraps(stock_forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        tracker = tracker_of(module)
        if tracker is None:
            return stock_forward(module, *args, **kwargs)
        for current in _enclosing()[-1:]:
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
