"""A LightningModule with a bottleneck. The callback logs the information and steps AutoBeta."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import mireg
from mireg.adapters.lightning import InformationCallback


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = mireg.attach(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))
        self.criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), self.model, mireg.AutoBeta())

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        return self.criterion(self.model(x), y)

    validation_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


def loaders() -> list[DataLoader]:
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    return [DataLoader(TensorDataset(x[rows].float() / 16, y[rows]), 64) for rows in (slice(1280), slice(1280, None))]


if __name__ == "__main__":
    # The criterion's own value includes a penalty that moves, so the best epoch is chosen by the task loss.
    callbacks = [InformationCallback(), ModelCheckpoint(monitor="val_task_loss")]
    trainer = lightning.Trainer(max_epochs=10, callbacks=callbacks, log_every_n_steps=10)
    trainer.fit(Classifier(), *loaders())  # Add `ckpt_path=` to resume: β comes back with the weights.
    print({name: round(value.item(), 4) for name, value in trainer.callback_metrics.items()})
