"""Argument checks that name the cause and the remedy."""

import math
from collections.abc import Collection
from numbers import Integral

from torch import nn


def module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected the model, an nn.Module, got {type(model).__name__}.")


def one_of(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Use one of: {', '.join(map(repr, choices))}.")


def count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")


def non_negative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value!r}.")


def positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be finite and positive, got {value!r}.")


def comes_from(value: object, library: str, class_name: str) -> bool:
    """`isinstance` for a class of an optional library, without importing it."""
    return any(base.__name__ == class_name and base.__module__.startswith(library) for base in type(value).__mro__)
