import lightning
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mireg
from integrations.with_lightning import Classifier, loaders
from mireg.adapters.lightning import InformationCallback


def fit(module, folder, epochs, checkpoint=None, **options):
    trainer = lightning.Trainer(
        max_epochs=epochs,
        callbacks=[InformationCallback()],
        default_root_dir=folder,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        **options,
    )
    trainer.fit(module, *loaders(), ckpt_path=checkpoint)
    return trainer


def quiet():
    """Without noise, so that two runs can be compared exactly."""
    torch.manual_seed(0)
    module = Classifier()
    module.model[2].bottleneck.sampling[0] = False
    return module


def test_logs_and_resumes(tmp_path):
    whole, resumed = quiet(), quiet()
    logs = fit(whole, tmp_path / "whole", 3).callback_metrics
    x, y = loaders()[1].dataset.tensors
    logits = whole.eval().model(x)
    assert_close(logs["val_information"], mireg.rate(logits).mean())
    assert_close(logs["val_task_loss"], nn.functional.cross_entropy(logits, y))
    assert logs["train_information"] > 0 and whole.criterion.schedules[0].steps == 3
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
