"""The criterion's state dict in each release."""

import torch
from torch import Tensor

from .relative import AutoBeta, DefaultBeta
from .schedules import Schedule

VERSION = 3
_NAMES = "beta", "strength", "batches", "initial_loss", "validation_loss"


def migrated(schedule: Schedule, saved: dict[str, Tensor]) -> tuple[Schedule, dict[str, Tensor]]:
    """The schedule that goes on from a state without a version, and its state. Only version 2 has a strength."""
    if type(schedule) is DefaultBeta and saved:
        # A run that was saved with a plain number goes on with it. In version 1, the default was one.
        return (schedule, {}) if "strength" in saved else (Schedule(0.0), saved)
    if isinstance(schedule, AutoBeta) and "training_loss" in saved:
        loss, recent = saved["training_loss"], saved["recent"]
        # The strength was relative to the validation loss.
        ratio = torch.where(loss > 0, saved["scale"] / loss, 1)
        state = {name: saved[name] for name in _NAMES}
        changed = {"strength": saved["strength"] * ratio, "batches": saved["batches"] - recent}
        return schedule, {**state, **changed, "totals": torch.stack([loss * recent, recent, recent])}
    if isinstance(schedule, AutoBeta) and "opening" in saved:
        # Version 1 held β itself, and the sums of the batches, their rates and their losses since the last validation.
        recent, _, loss = saved["totals"]
        fresh = AutoBeta(beta=saved["beta"].item()).state_dict()
        return schedule, {**fresh, "totals": torch.stack([loss, recent, recent])}
    return schedule, saved
