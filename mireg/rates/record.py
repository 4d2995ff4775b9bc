"""What a forward leaves on its outputs."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from . import internals

#: The attribute of an output, and the key in its node's metadata, that holds its `Tag`.
TAG = "_mireg_record"
#: The key in the metadata of a code's node that holds its `Call`.
CALL = "_mireg_call"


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
        self.training = layer.training
        self.differentiable = torch.is_grad_enabled()
        self.reentrant = not self.differentiable and internals.in_reentrant_checkpoint()
        self.compiled = torch.compiler.is_compiling()
        self.order = -1  # When the code's autograd node was made.
        self.batch_axis: int | None = 0  # None if it cannot be told.
        self.padding_known = False  # Whether a host library has said which positions are in use.
        self.mask: Tensor | None = None  # Those positions, if they are not all.
        #: The positions that the host's own loss counts, and their number.
        self.host_labels: tuple[Tensor | None, Tensor | int] | None = None

    @abstractmethod
    def distribution(self) -> Distribution:
        """The posterior."""

    @abstractmethod
    def kl(self, mask: Tensor | None = None) -> Tensor:
        """The divergence at each position, and zero outside `mask`."""

    @abstractmethod
    def nats(self, mask: Tensor | None, by_row: bool = False) -> Tensor:
        """Its sum, or that for each index on the batch axis."""

    @abstractmethod
    def update_prior(self, mask: Tensor | None) -> None:
        """Let a marginal prior learn from the positions in `mask`, once."""

    @abstractmethod
    def nbytes(self) -> int:
        """The memory that this call keeps alive."""

    @abstractmethod
    def release(self) -> None:
        """Keep no more than a number for each row."""


class Record:
    """The calls of one forward."""

    def __init__(self, maker: object = None, *calls: Call) -> None:
        self.maker = maker  # Tells which tracked module ran. None for a layer that ran by itself.
        self.calls = list(calls)
        self.from_host = False  # Whether a host library defines how this model lays out its batch.
        self.time_first: tuple[int, ...] | None = None  # The (time, batch) that a time-first module was given.


class Tag:
    """Says that a tensor is an output of a forward, as long as nobody has changed it."""

    def __init__(self, record: Record, output: Tensor) -> None:
        self.record = record
        self.shape = output.shape
        self.strides = output.stride()
        self.compiled = torch.compiler.is_compiling()
        self.version = 0 if self.compiled else internals.version(output)
        self.owners = () if self.compiled else (id(output), id(internals.view_base(output)))

    def __reduce__(self) -> tuple[Any, ...]:
        # A saved or copied tensor leaves its record behind, and still loads with `weights_only=True`.
        return OrderedDict, ()


def tag(output: Tensor, record: Record) -> Tensor:
    """Return `output`, or an alias of it, carrying `record`."""
    if not output.is_floating_point() or isinstance(output, nn.Parameter):
        return output
    if torch.compiler.is_compiling():
        setattr(output, TAG, Tag(record, output))
        return output
    node = output.grad_fn
    if node is None and output.requires_grad:  # One of the user's own inputs.
        return output
    # A call holds the graph that led to it. So a tag on an earlier node would hold itself, and never be freed.
    if node is not None and _is_before_a_call(node, record):
        output = output.view_as(output)
    elif node is None:
        output = internals.fresh_alias(output) if internals.eager() else output.detach()
    own = Tag(record, output)
    setattr(output, TAG, own)
    if node is not None:
        cast(internals.Node, output.grad_fn).metadata[TAG] = own
        base = internals.view_base(output)  # A linear layer returns token logits as a view.
        if base.grad_fn is not None and not _is_before_a_call(base.grad_fn, record):
            setattr(base, TAG, own)
    return output


def _is_before_a_call(node: internals.Node, record: Record) -> bool:
    return any(internals.creation_order(node) < call.order for call in record.calls)
