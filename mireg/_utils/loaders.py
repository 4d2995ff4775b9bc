"""Read the batches of a user's loader."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from .nested import map_tensors

Unpack = Callable[[Any], tuple[Any, Tensor | None]]

IGNORE_INDEX = -100  # The target that torch and transformers give to padding.


class Batch(NamedTuple):
    """A model's arguments and keywords, and the targets if there are any."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Tensor | None


def read(model: nn.Module, loader: Iterable[Any], unpack: Unpack | None) -> Iterator[Batch]:
    """Yield each batch on the device of the model's first weight."""
    weight = next(model.parameters(), None)
    empty = True
    for item in loader:
        inputs, target = (unpack or _unpack)(item)
        batch = Batch(*as_arguments(inputs), target)
        empty = False
        yield batch if weight is None or weight.is_meta else map_tensors(lambda x: x.to(weight.device), batch)
    if empty:
        raise ValueError("The loader gave no batch. If it is a generator, it may have been used up.")


def as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A model's inputs are a tensor, a tuple of arguments or a mapping of keywords."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, (tuple, list)):
        return tuple(inputs), {}
    return (inputs,), {}


def _unpack(batch: Any) -> tuple[Any, Tensor | None]:
    if isinstance(batch, Mapping):
        return {key: value for key, value in batch.items() if key != "labels"}, batch.get("labels")
    if isinstance(batch, (tuple, list)) and len(batch) > 1:
        *inputs, target = batch
        return (inputs[0] if len(inputs) == 1 else inputs), target
    return batch, None
