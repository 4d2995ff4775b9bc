"""Log the information and step the schedule in Lightning."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ..penalties import AutoBeta, InformationPenalty

__all__ = ["InformationCallback"]


class InformationCallback(Callback):
    """Serves the `InformationPenalty` that is an attribute of the LightningModule, and so is in its checkpoints.

    It logs `beta`, `train_information` and `train_task_loss`. If the validation or the test step calls the criterion,
    it logs the last two for that stage as well. It steps the schedule after each optimizer step and each validation.

    Args:
        monitor: The logged validation loss that `AutoBeta` follows. With several
            loaders, names end as Lightning's do, such as "val_task_loss/dataloader_idx_0".

    Examples:
        >>> from mireg.adapters.lightning import InformationCallback
        >>> InformationCallback().monitor
        'val_task_loss'
    """

    def __init__(self, monitor: str = "val_task_loss") -> None:
        self.monitor = monitor
        self._criterion: InformationPenalty | None = None
        self._global_step = 0
        self._before: object = None
        self._sums: dict[int, Tensor] = {}  # By loader: nats, examples, loss and terms.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._criterion = None  # It may be built only in `configure_model`, which comes later.

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._global_step = trainer.global_step
        self._start_batch(pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        criterion = self._find(pl_module)
        if criterion.latest is not self._before:
            means = {"train_information": criterion.rate, "train_task_loss": criterion.task_loss}
            logs = {name: mean for name, mean in means.items() if mean is not None}
            pl_module.log_dict(logs, on_step=True, on_epoch=True, sync_dist=True, batch_size=1)
        pl_module.log_dict({name: beta.clone() for name, beta in criterion.betas().items()}, batch_size=1)
        if trainer.global_step != self._global_step:  # Not while gradients accumulate.
            criterion.step()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        self._start_batch(pl_module)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        criterion = self._find(pl_module)
        if criterion.latest is self._before:
            return
        zero = torch.zeros((), dtype=torch.float32, device=pl_module.device)
        examples, terms = (zero + count for count in criterion.counts)
        nats = zero if criterion.rate is None else criterion.rate * examples
        if criterion.task_loss is None:
            loss = terms = torch.zeros_like(terms)
        else:
            loss = (criterion.task_loss * terms).where(terms > 0, 0)  # A batch with no label has a mean of NaN.
        sums = torch.stack([nats, examples, loss, terms])
        self._sums[dataloader_idx] = self._sums.get(dataloader_idx, 0) + sums

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._log_means(trainer, pl_module, "val", len(batches))

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_means(trainer, pl_module, "test", len(trainer.num_test_batches))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        criterion = self._find(pl_module)
        if trainer.state.fn != "fit" or not any(isinstance(each, AutoBeta) for each in criterion.schedules):
            return
        if self.monitor not in trainer.callback_metrics:
            raise ValueError(
                f"AutoBeta needs {self.monitor!r}, and the logs have {list(trainer.callback_metrics)}. "
                "Call the criterion in `validation_step`, or name the validation loss to follow with `monitor=`."
            )
        if not trainer.sanity_checking:
            criterion.step(trainer.callback_metrics[self.monitor])

    def _start_batch(self, module: LightningModule) -> None:
        self._before = self._find(module).latest  # A step that calls the criterion replaces it.

    def _log_means(self, trainer: Trainer, module: LightningModule, stage: str, loaders: int) -> None:
        for loader in range(loaders):
            sums = self._sums.pop(loader, torch.zeros(4, dtype=torch.float32, device=module.device))
            nats, examples, loss, terms = trainer.strategy.reduce(sums, reduce_op="sum")
            suffix = f"/dataloader_idx_{loader}" if loaders > 1 else ""
            if examples:
                module.log(f"{stage}_information{suffix}", nats / examples, sync_dist=True, add_dataloader_idx=False)
            if terms:
                module.log(f"{stage}_task_loss{suffix}", loss / terms, sync_dist=True, add_dataloader_idx=False)

    def _find(self, module: LightningModule) -> InformationPenalty:
        if self._criterion is None:
            found = [each for each in module.modules() if isinstance(each, InformationPenalty)]
            if len(found) != 1:
                raise ValueError(
                    f"Expected one InformationPenalty on the LightningModule, found {len(found)}. Assign it in "
                    "`__init__` or `configure_model`: `self.criterion = mireg.InformationPenalty(loss, self.model)`."
                )
            self._criterion = found[0]
        return self._criterion
