"""Log the information and step the schedule in Lightning."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ..penalty import InformationPenalty
from ..schedules import AutoBeta

__all__ = ["InformationCallback"]


class InformationCallback(Callback):
    """Serves the `InformationPenalty` that is an attribute of the LightningModule, and so is in its checkpoints.

    It logs `beta` and `train_information`. If the validation step calls the criterion, it also logs `val_information`
    and `val_task_loss`. It steps the schedule after each optimizer step and after each validation.

    Args:
        monitor: The logged validation loss that `AutoBeta` follows. It must not include the penalty.
    """

    def __init__(self, monitor: str = "val_task_loss") -> None:
        self.monitor = monitor
        self._step = 0
        self._logged: Tensor | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _criterion(pl_module)

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        criterion = _criterion(pl_module)
        if (rate := self._new_rate(criterion)) is not None:
            pl_module.log("train_information", rate, on_step=True, on_epoch=True, sync_dist=True)
        pl_module.log_dict({name: beta.clone() for name, beta in criterion.betas().items()})
        if trainer.global_step != self._step:  # Not while gradients accumulate.
            criterion.step()

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        criterion = _criterion(pl_module)
        if (rate := self._new_rate(criterion)) is not None:
            pl_module.log("val_information", rate, sync_dist=True)
            if criterion.task_loss is not None:
                pl_module.log("val_task_loss", criterion.task_loss, sync_dist=True)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        criterion = _criterion(pl_module)
        if trainer.state.fn != "fit" or not any(isinstance(each, AutoBeta) for each in criterion.schedules):
            return
        if self.monitor not in trainer.callback_metrics:
            raise ValueError(
                f"AutoBeta needs {self.monitor!r}, and the logs have {list(trainer.callback_metrics)}. "
                "Call the criterion in `validation_step`, or name your own validation loss with `monitor=`."
            )
        if not trainer.sanity_checking:
            criterion.step(trainer.callback_metrics[self.monitor])

    def _new_rate(self, criterion: InformationPenalty) -> Tensor | None:
        """The rate, if the step that just ended called the criterion."""
        before, self._logged = self._logged, criterion.rate
        return None if criterion.rate is before else criterion.rate


def _criterion(module: LightningModule) -> InformationPenalty:
    found = [child for child in module.children() if isinstance(child, InformationPenalty)]
    if len(found) != 1:
        raise ValueError(
            f"Expected one InformationPenalty on the LightningModule, found {len(found)}. "
            "Assign it in `__init__`: `self.criterion = mireg.InformationPenalty(loss, self.model)`."
        )
    return found[0]
