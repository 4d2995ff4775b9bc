"""What a forward leaves on its outputs."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from . import internals
from .internals import Edge

#: The attribute of a tensor, and the key in its node's metadata, that holds its `Tag`.
KEY = "_mireg_record"
#: How much a model's forwards without gradients may keep alive, beyond the latest one.
MEMORY_LIMIT = 48 * 2**20
_BYTES_PER_CALL = 4096  # For its Python objects.


class Layer(nn.Module):
    """What this package needs to know of a bottleneck."""

    name: str  # Its path in the model.
    dim: int
    out_features: int
    attachment: dict[str, Any]  # How `attach` placed it. Empty for a layer that was placed by hand.
    at_head: bool


class Call(ABC):
    """One run of one layer."""

    def __init__(self, layer: Layer, shape: torch.Size, device: torch.device, sampled: bool) -> None:
        self.layer = layer
        self.shape = shape  # That of the code, without its units: (batch, *positions).
        self.device = device
        self.sampled = sampled
        self.silent_by_default = False  # Whether it drew no noise only because of eval mode.
        self.prior_moves = False  # Whether its prior follows the batches.
        self.training = layer.training
        self.differentiable = torch.is_grad_enabled()
        self.edge: Edge | None = None  # Where the code is in the autograd graph.
        self.batch_axis: int | None = 0  # None if it cannot be told.
        self.padding_known = False  # Whether a host library has said which positions are in use.
        self.mask: Tensor | None = None  # Those positions, if they are not all.

    @abstractmethod
    def distribution(self) -> Distribution:
        """The posterior."""

    @abstractmethod
    def kl(self) -> Tensor:
        """The divergence at each position."""

    @abstractmethod
    def update_prior(self, mask: Tensor | None) -> None:
        """Let a marginal prior learn from the positions in `mask`, once."""

    @abstractmethod
    def nbytes(self) -> int:
        """The memory that this call keeps alive."""


class Record:
    """The calls of one forward."""

    def __init__(self, maker: object = None) -> None:
        self.calls: list[Call] = []
        #: Tells which tracked module ran. None for a layer that ran by itself.
        self.maker = maker
        #: Why the calls are gone, if they are.
        self.withdrawn: str | None = None
        #: The (time, batch) that a time-first module of the model was given.
        self.time_first: tuple[int, ...] | None = None
        #: Whether a host library defines how this model lays out its batch.
        self.from_host = False
        #: The positions that the host's own loss counts, and their number.
        self.host_labels: tuple[Tensor | None, Tensor | int] | None = None
        #: Stands for each criterion that has trained on this forward.
        self.readers: list[object] = []

    def withdraw(self, reason: str) -> None:
        self.calls = []
        self.withdrawn = reason


class Tag:
    """Says that a tensor is an output of a forward, as long as nobody has changed it."""

    def __init__(self, record: Record, output: Tensor) -> None:
        self.record = record
        self.version = internals.version(output) if internals.eager() else None
        self.owner = id(output) if internals.eager() else None  # fastai copies attributes to derived tensors.
        #: Compiled code cannot see versions or nodes. It leaves a tensor whose node is as old as the output's.
        self.timestamp = output[:0].sum() if torch.compiler.is_compiling() and output.requires_grad else None

    def __reduce__(self) -> tuple[Any, ...]:
        # A saved or copied tensor leaves its record behind, and still loads with `weights_only=True`.
        return OrderedDict, ()


def tag(output: Tensor, record: Record) -> Tensor:
    """Return `output`, or an alias of it, carrying `record`."""
    if not (output.is_floating_point() and output.ndim) or isinstance(output, nn.Parameter):
        return output
    if torch.compiler.is_compiling():
        setattr(output, KEY, Tag(record, output))
        return output
    if output.grad_fn is None:
        if output.requires_grad:  # One of the user's own inputs.
            return output
        output = internals.fresh_alias(output) if internals.eager() else output.detach()
    else:
        output = _with_a_node_of_its_own(output, record)
    own = Tag(record, output)
    setattr(output, KEY, own)
    if output.grad_fn is not None:
        Edge.of(output).node.metadata.setdefault(KEY, {})[output.output_nr] = own
    return output


def _with_a_node_of_its_own(output: Tensor, record: Record) -> Tensor:
    """A tag on a node that a call holds would keep the graph alive for good. A view loses its node when changed."""
    newest = next((call.edge for call in reversed(record.calls) if call.edge is not None), None)
    if newest is None:
        return output
    age = internals.creation_order(newest.node) - internals.creation_order(output.grad_fn)
    if age > 0:  # Features from before a bottleneck.
        return output.view_as(output)
    if age == 0 or record.maker is None:
        return output.clone()
    return internals.detached_from_its_base(output)


class Retention:
    """Bounds what kept outputs hold on to. With no graph, an output would otherwise cost far more than its own size."""

    _lock = threading.Lock()

    def __init__(self) -> None:
        self._records: deque[tuple[weakref.ref[Record], int]] = deque()
        self._bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Retention, ()

    def add(self, record: Record) -> None:
        size = sum(call.nbytes() + _BYTES_PER_CALL for call in record.calls)
        with self._lock:
            if self._bytes + size > MEMORY_LIMIT:
                self._make_room(size)
            self._records.append((weakref.ref(record), size))
            self._bytes += size

    def _make_room(self, needed: int) -> None:
        self._records = deque(entry for entry in self._records if entry[0]() is not None)
        self._bytes = sum(size for _, size in self._records)
        while self._records and self._bytes + needed > MEMORY_LIMIT:
            reference, size = self._records.popleft()
            self._bytes -= size
            if (oldest := reference()) is not None:
                oldest.withdraw(
                    f"This output's rate was dropped: forwards without gradients keep {MEMORY_LIMIT >> 20} MB in all. "
                    "Read the rate, or update the metric, before the next forward."
                )
