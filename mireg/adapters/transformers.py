"""Train with transformers' `Trainer`, and reload what `save_pretrained` wrote."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ..metrics import MutualInformation
from ..penalty import Beta, InformationPenalty
from ..saving import descriptions, restore
from ..tracking import bottlenecks, track

__all__ = ["InformationTrainer", "from_pretrained"]

_STATE = "information_penalty.pt"


class InformationTrainer(Trainer):
    """A `Trainer` that adds the penalty to an attached model's own loss.

    It logs `information`, `beta` and `eval_information`, leaves `eval_loss` as the task loss, steps the schedule,
    and keeps it in checkpoints. Padding is not charged.

    Args:
        *args: As for `Trainer`.
        beta: As for `InformationPenalty`.
        penalty_options: Its other keywords.
        **kwargs: As for `Trainer`.
    """

    def __init__(
        self,
        *args: Any,
        beta: Beta | Mapping[str, Beta] = 1e-3,
        penalty_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.model_init is not None:
            raise ValueError("`model_init` would replace the model that the penalty is built on. Pass `model=`.")
        self.criterion = InformationPenalty(None, self.model, beta, **(penalty_options or {}))
        self._information = {training: MutualInformation().to(self.args.device) for training in (True, False)}
        # Trainer leaves the division by the accumulation steps to a model that accepts loss keywords, and most
        # classifiers accept them without dividing. This way every loss is a batch mean, and Trainer divides it.
        self.model_accepts_loss_kwargs = False
        self.loss_is_scaled_for_ga = self.compute_loss_func is not None
        self.add_callback(_Stepper(self.criterion))

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if model.training:
            # A `compute_loss_func` has divided by the accumulation steps already.
            steps = self.current_gradient_accumulation_steps if self.loss_is_scaled_for_ga else 1
            loss = loss + self.criterion.penalty(outputs, task_loss=loss * steps) / steps
        self._information[model.training].update(outputs)
        return (loss, outputs) if return_outputs else loss

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        result = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        result.metrics.update(self._drain(f"{metric_key_prefix}_information", training=False))
        if self.is_in_train and metric_key_prefix.startswith("eval"):
            self.criterion.step(result.metrics.get(f"{metric_key_prefix}_loss"))
        return result

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self._drain("information", training=True))
            logs.update({name: beta.item() for name, beta in self.criterion.betas().items()})
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save:
            torch.save(self.criterion.state_dict(), Path(output_dir or self.args.output_dir) / _STATE)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        if folder:
            self.criterion.load_state_dict(torch.load(Path(folder) / _STATE, "cpu", weights_only=True))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _drain(self, key: str, training: bool) -> dict[str, float]:
        metric = self._information[training]
        logs = {key: metric.compute().item()} if metric.update_called else {}
        metric.reset()
        return logs


class _Stepper(TrainerCallback):
    def __init__(self, criterion: InformationPenalty) -> None:
        self.criterion = criterion

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.criterion.step()


def from_pretrained(model_class: Any, name: str | Path, **kwargs: Any) -> Any:
    """Load a model that was saved with its bottlenecks. `model_class.from_pretrained` alone would drop them.

    Args:
        model_class: Such as `AutoModelForSequenceClassification`.
        name: A folder that `save_pretrained` wrote, or its name on the Hub.
        **kwargs: For `model_class.from_pretrained`.
    """
    state = _bottleneck_tensors(name, kwargs)
    if not (saved := descriptions(state)):
        raise ValueError(f"{name} was saved without a bottleneck. Load it as usual, and call `mireg.attach`.")
    model = model_class.from_pretrained(name, **kwargs)
    list(restore(model, state))
    # transformers renames some modules as it saves, so a layer is found by the path that it was attached at.
    layers = {layer.attachment["path"]: path for path, layer in bottlenecks(model).items()}
    for saved_as, description in saved.items():
        for suffix in ["", "_map"] if description["options"].get("latent_features") else [""]:
            prefix = f"{saved_as}{suffix}."
            weights = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
            path = saved_as if saved_as in layers.values() else layers[description["path"]]
            model.get_submodule(path + suffix).load_state_dict(weights)
    return track(model)


def _bottleneck_tensors(name: str | Path, options: dict[str, Any]) -> dict[str, Tensor]:
    where = {key: options[key] for key in ("revision", "subfolder", "token", "cache_dir") if key in options}
    try:
        index = json.loads(Path(cached_file(name, SAFE_WEIGHTS_INDEX_NAME, **where)).read_text())
        files = set(index["weight_map"].values())
    except OSError:  # Not sharded.
        files = {SAFE_WEIGHTS_NAME}
    state = {}
    for file in files:
        with safe_open(cached_file(name, file, **where), "pt") as weights:
            keys = weights.keys()
            state.update({key: weights.get_tensor(key) for key in keys if "bottleneck" in key})
    return state
