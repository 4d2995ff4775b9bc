"""Tensors inside tuples, lists, mappings and dataclasses."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from copy import copy
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor


def tensors(value: Any) -> Iterator[Tensor]:
    """The tensors in `value`, in order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors(item)
    elif isinstance(value, Mapping):
        yield from tensors(list(value.values()))
    elif is_dataclass(value):
        yield from tensors([getattr(value, name) for name in value.__dataclass_fields__])


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value`, in containers of the same types, with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (tuple, list)):
        return like_sequence(value, [map_tensors(function, item) for item in value])
    if isinstance(value, MutableMapping):
        mapping = copy(value)
        for key, item in value.items():
            mapping[key] = map_tensors(function, item)
        return mapping
    if is_dataclass(value) and not isinstance(value, type):
        instance = copy(value)
        for name in value.__dataclass_fields__:
            object.__setattr__(instance, name, map_tensors(function, getattr(value, name)))  # It may be frozen.
        return instance
    return value


def like_sequence(sequence: Any, items: list[Any]) -> Any:
    """`items` in a list, tuple or named tuple of the same type as `sequence`."""
    return sequence._make(items) if hasattr(sequence, "_make") else type(sequence)(items)


def logits_of(output: Any) -> Tensor:
    """The entry named "logits", or else the first tensor that is not a scalar loss, or else the first."""
    if isinstance(output, Tensor):
        return output
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    found = list(tensors(output if named is None else named))
    for tensor in [each for each in found if each.ndim] or found:
        return tensor
    raise TypeError(f"Expected the model's output, with a batch of logits in it, got {type(output).__name__}.")
