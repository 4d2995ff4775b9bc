"""A module whose state is a few tensors that it updates itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .precision import without_narrowing


class Stateful(nn.Module):
    """Its state is in its state dict, and follows its device.

    The tensors are not buffers, which FSDP would cast to 16 bits and DDP would overwrite with those of its first rank.
    """

    def __init__(self) -> None:
        super().__init__()
        self._state_names: list[str] = []

    def add_state(self, name: str, value: float | list[float] | Tensor) -> None:
        self._state_names.append(name)
        setattr(self, name, torch.as_tensor(value, dtype=torch.float32, device="cpu"))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with torch.inference_mode(False):  # Training must be able to change it later.
            for name in self._state_names:
                setattr(self, name, without_narrowing(fn)(getattr(self, name)))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: getattr(self, name) for name in self._state_names})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        saved = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        missing += [prefix + name for name in self._state_names if name not in saved]
        unexpected += [prefix + name for name in saved if name not in self._state_names]
        for name in saved.keys() & self._state_names:
            own = getattr(self, name)
            if saved[name].shape == own.shape:
                own.copy_(saved[name])
            else:
                errors.append(
                    f"{prefix}{name} was saved with the shape {tuple(saved[name].shape)}, not {tuple(own.shape)}."
                )
