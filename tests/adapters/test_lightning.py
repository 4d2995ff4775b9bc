import lightning
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mireg
from integrations.with_lightning import Classifier, loaders
from mireg.adapters.lightning import InformationCallback


def trainer_for(folder, epochs, monitor="val_task_loss", **options):
    return lightning.Trainer(
        max_epochs=epochs,
        callbacks=[InformationCallback(monitor)],
        default_root_dir=folder,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        **options,
    )


def fit(module, folder, epochs, checkpoint=None, **options):
    trainer = trainer_for(folder, epochs, **options)
    trainer.fit(module, *loaders(), ckpt_path=checkpoint)
    return trainer


def quiet():
    """Without noise, so that two runs can be compared exactly."""
    torch.manual_seed(0)
    module = Classifier()
    module.model[2].bottleneck.request_sampling(False)
    return module


def test_logs_and_resumes(tmp_path):
    whole, resumed = quiet(), quiet()
    logs = fit(whole, tmp_path / "whole", 3).callback_metrics
    x, y = loaders()[1].dataset.tensors
    logits = whole.eval().model(x)
    assert_close(logs["val_information"], mireg.rate(logits).mean())
    assert_close(logs["val_task_loss"], nn.functional.cross_entropy(logits, y))
    assert logs["train_information"] > 0 and 0 < logs["train_task_loss"] < 1
    assert_close(whole.criterion.schedules[0].validation_loss, logs["val_task_loss"])
    assert not [key for key in whole.criterion.state_dict() if "model" in key]
    first = fit(quiet(), tmp_path / "parts", 2)
    fit(resumed, tmp_path / "parts", 3, first.checkpoint_callback.best_model_path)
    assert_close(resumed.state_dict(), whole.state_dict())


@pytest.mark.parametrize("schedule", [mireg.Warmup(1.0, 1000), mireg.TargetRate(1.0)])
def test_a_schedule_steps_with_the_optimizer(tmp_path, schedule):
    module = Classifier()
    module.criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), module.model, schedule)
    start = module.criterion.beta
    assert fit(module, tmp_path, 2, accumulate_grad_batches=4).global_step == schedule.steps == 10
    assert module.criterion.beta > start


def test_auto_beta_without_a_validation_loss_raises(tmp_path):
    class Silent(Classifier):
        def validation_step(self, batch):
            pass

    with pytest.raises(ValueError, match="`monitor=`"):
        fit(Silent(), tmp_path, 1)


class Flexible(Classifier):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.training_step(batch)

    test_step = validation_step


def test_several_validation_loaders(tmp_path):
    train, held_out = loaders()
    with pytest.raises(ValueError, match="dataloader_idx_1"):
        trainer_for(tmp_path, 1).fit(Flexible(), train, [train, held_out])
    module, trainer = Flexible(), trainer_for(tmp_path, 1, monitor="val_task_loss/dataloader_idx_1")
    trainer.fit(module, train, [train, held_out])
    x, y = held_out.dataset.tensors
    assert_close(module.criterion.schedules[0].validation_loss, nn.functional.cross_entropy(module.eval().model(x), y))


def test_late_construction_custom_batches_and_any_order_of_stages(tmp_path):
    class Pair:
        def __init__(self, rows):
            self.tensors = torch.utils.data.default_collate(rows)

    class Late(Flexible):
        def __init__(self):
            lightning.LightningModule.__init__(self)

        def configure_model(self):
            if not hasattr(self, "model"):
                stock = Classifier()
                self.model, self.criterion = stock.model, stock.criterion

        def training_step(self, batch):
            return super().training_step(batch.tensors)

    train, held_out = (torch.utils.data.DataLoader(each.dataset, 64, collate_fn=Pair) for each in loaders())
    module, trainer = Late(), trainer_for(tmp_path, 2)
    before = trainer.validate(module, held_out, verbose=False)[0]["val_task_loss"]
    assert trainer.test(module, held_out, verbose=False)[0]["test_task_loss"] == before
    trainer.fit(module, train, held_out)
    assert trainer.test(module, held_out, verbose=False)[0]["test_task_loss"] < before / 2


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "16-true", "64-true"])
def test_a_schedule_is_exact_in_every_precision(tmp_path, precision):
    trainer = trainer_for(tmp_path, 15, precision=precision, limit_val_batches=0, enable_checkpointing=False)
    with trainer.init_module():
        module = Classifier()
        module.criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), module.model, mireg.Warmup(1e-3, 400))
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 1e-2)
    trainer.fit(module, loaders()[0])
    assert module.criterion.beta == pytest.approx(0.75e-3) and module.model[2].bottleneck.prior.batches == 300
