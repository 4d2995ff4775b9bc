"""How a rate gets from a layer to the loss.

The rule: **an output carries the bottleneck calls of the forward that made it.** Nothing is kept on the layer, so
any number of forwards may be in flight, and a record dies with its output. A tracked model tags the tensors that it
returns, and leaves the same record on their autograd nodes, where `mireg.lookup` finds it for derived tensors.
"""

import inspect
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from .codes import Code
from .masks import positions_in_use
from .priors import Snapshot
from .runtime import exporting

if TYPE_CHECKING:
    from .layers import StochasticBottleneck

KEY = "_mireg_record"


class Call:
    """One run of one layer. Its KL is worked out at the loss, where the padding is known."""

    def __init__(self, layer: "StochasticBottleneck", code: Code, prior: Snapshot | None, kl: Tensor | None) -> None:
        self.layer, self.code, self.prior, self.kl = layer, code, prior, kl
        self.shape = code.anchor.shape[:-1]  # (batch, *positions)
        self.mask: Tensor | None = None
        self.training = layer.training
        self.sampled = layer.training if layer.sampling is None else layer.sampling
        self.differentiable = torch.is_grad_enabled()


class Record:
    """The calls of a whole forward, or one call alone."""

    def __init__(self, calls: list[Call], whole: bool) -> None:
        self.calls, self.whole = calls, whole

    def __reduce__(self) -> tuple[Any, ...]:
        # A saved or copied tensor leaves its record behind, and still loads with `weights_only=True`.
        return OrderedDict, ()


class _Forward:
    """A forward under way: its calls so far, and their autograd nodes."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.nodes: list[Any] = []
        self.compiled = False


class Tracker:
    """Collects the calls made during a module's forward, and tags its outputs with them."""

    instances: ClassVar["weakref.WeakSet[Tracker]"] = weakref.WeakSet()

    def __new__(cls, *_: Any) -> "Tracker":
        self = super().__new__(cls)
        cls.instances.add(self)  # Here, so that copies are listed too.
        return self

    def __init__(self, module: nn.Module) -> None:
        self.layers: list[StochasticBottleneck] = []
        self.open_forwards: dict[int, _Forward] = {}  # By thread.
        #: A compiled forward cannot reach its autograd node, so its record waits here until the next forward.
        self.compiled: Record | None = None
        self.parameters = tuple(inspect.signature(module.forward).parameters)
        # Bound methods, unlike closures, follow the model through deepcopy and pickle.
        self.handles = [
            module.register_forward_pre_hook(self.open, prepend=True),
            module.register_forward_hook(self.close, with_kwargs=True, always_call=True),
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "open_forwards": {}, "compiled": None}

    def open(self, module: nn.Module, args: Any) -> None:
        if not exporting(None):
            self.open_forwards[_thread()], self.compiled = _Forward(), None

    def close(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if exporting(None):
            return
        forward = self.open_forwards.pop(_thread(), None)
        if forward is None or not forward.calls:
            return
        outputs = [tensor for tensor in tensors(output) if not isinstance(tensor, nn.Parameter)]
        inputs = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        for call in forward.calls:
            if call.mask is None and len(call.shape) == 2:
                call.mask = positions_in_use(module, inputs, outputs, call)
        record = Record(forward.calls, whole=True)
        compiled = forward.compiled or torch.compiler.is_compiling()
        if compiled:
            self.compiled = record
        else:
            outputs = _not_upstream(outputs, forward.nodes)
        for tensor in outputs:
            setattr(tensor, KEY, record)
            if not compiled and tensor.grad_fn is not None:
                _anchor(tensor.grad_fn, record)


def note(call: Call, output: Tensor, trackers: Iterable[Tracker]) -> bool:
    """Add a call to every forward that is under way, and say whether there was one."""
    node = None if torch.compiler.is_compiling() else output.grad_fn
    if node is not None:
        _anchor(node, Record([call], whole=False))
    heard = False
    for tracker in trackers:
        if (forward := tracker.open_forwards.get(_thread())) is not None:
            forward.calls.append(call)
            forward.compiled |= torch.compiler.is_compiling()
            if node is not None:
                forward.nodes.append(node)
            heard = True
    return heard


def tensors(output: Any) -> Iterator[Tensor]:
    """The tensors in a tensor, sequence, mapping or dataclass, in order."""
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, (tuple, list)):
        for item in output:
            yield from tensors(item)
    elif isinstance(output, Mapping):
        yield from tensors(list(output.values()))
    elif is_dataclass(output):
        yield from tensors([getattr(output, name) for name in output.__dataclass_fields__])


def logits_of(output: Any) -> Tensor:
    """The entry named "logits", or else the first tensor that is not a scalar loss."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    for tensor in tensors(output if named is None else named):
        if tensor.ndim:
            return tensor
    raise TypeError(f"Expected the model's output, with a batch of logits in it, got {type(output).__name__}.")


def _anchor(node: Any, record: Record) -> None:
    node.metadata[KEY] = record


def _thread() -> int:
    """The compiler cannot trace thread-local state, so compiled code counts as the main thread."""
    return (
        0
        if torch.compiler.is_compiling() or threading.current_thread() is threading.main_thread()
        else threading.get_ident()
    )


def _not_upstream(outputs: list[Tensor], nodes: list[Any]) -> list[Tensor]:
    """Drop the outputs that a bottleneck was computed from: a record on them would keep its own graph alive."""
    # Nodes are numbered as they are made, so the search ends at once unless an output is older than a call.
    oldest = min((tensor.grad_fn._sequence_nr() for tensor in outputs if tensor.grad_fn is not None), default=None)
    upstream = set()
    while nodes and oldest is not None:
        for parent, _ in nodes.pop().next_functions:
            if parent is not None and parent not in upstream and parent._sequence_nr() >= oldest:
                upstream.add(parent)
                nodes.append(parent)
    return [tensor for tensor in outputs if tensor.grad_fn not in upstream]
