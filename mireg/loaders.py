"""Read the batches of a user's loader."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

Unpack = Callable[[Any], tuple[Any, Tensor | None]]


def read(
    model: nn.Module, loader: Iterable[Any], unpack: Unpack | None
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any], Tensor | None]]:
    """Yield the model's arguments, its keywords and the targets, on the model's device."""
    weight = next(model.parameters(), None)

    def move(value: Any) -> Any:
        return value.to(weight.device) if isinstance(value, Tensor) and weight is not None else value

    empty = True
    for batch in loader:
        inputs, target = (unpack or _unpack)(batch)
        args, kwargs = as_arguments(inputs)
        empty = False
        yield tuple(map(move, args)), {key: move(value) for key, value in kwargs.items()}, move(target)
    if empty:
        raise ValueError("The loader gave no batch. If it is a generator, it may have been used up.")


def as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A model's inputs are a tensor, a tuple of arguments or a mapping of keywords."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)), {}


def _unpack(batch: Any) -> tuple[Any, Tensor | None]:
    if isinstance(batch, Mapping):
        return {key: value for key, value in batch.items() if key != "labels"}, batch.get("labels")
    if isinstance(batch, (tuple, list)) and len(batch) > 1:
        return (batch[0] if len(batch) == 2 else batch[:-1]), batch[-1]
    return batch, None
