"""Train with transformers' `Trainer`, and reload what `save_pretrained` wrote."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
from transformers.utils import cached_file, find_adapter_config_file

from ..attaching import track
from ..attaching.checkpoint import descriptions, restore
from ..attaching.placing import placing
from ..metrics import MutualInformation
from ..penalties import AutoBeta, InformationPenalty
from ..penalties.finding import DATA_PARALLEL
from ..penalties.penalty import Beta
from ..rates.hosts import counted_labels, is_transformers_model
from ._hub import download_options

__all__ = ["InformationTrainer", "from_pretrained"]

_STATE = "information_penalty.pt"
_FORMATS = ("model", "safetensors"), ("pytorch_model", "bin")


class InformationTrainer(Trainer):
    """A `Trainer` that adds the penalty to an attached model's own loss.

    It logs `information`, `beta` and `eval_information`, leaves `eval_loss` as the task loss, steps the schedule,
    and keeps it in checkpoints. Padding is not charged.

    Args:
        *args: As for `Trainer`. A `model_init` must return an attached model.
        beta: As for `InformationPenalty`.
        penalty_options: Its other keywords.
        **kwargs: As for `Trainer`.

    Examples:
        >>> from transformers import BertConfig, BertForSequenceClassification, TrainingArguments
        >>> from mireg.adapters.transformers import InformationTrainer
        >>> model = BertForSequenceClassification(BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9))
        >>> InformationTrainer(mireg.attach(model), TrainingArguments(folder), beta=0.01).criterion.beta
        0.01
    """

    def __init__(
        self,
        *args: Any,
        beta: Beta | Mapping[str, Beta] = None,
        penalty_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._beta = beta
        self._penalty_options = dict(penalty_options or {})
        super().__init__(*args, **kwargs)
        if self.args.n_gpu > 1:
            raise ValueError(f"On several GPUs, Trainer would use nn.DataParallel. {DATA_PARALLEL}")
        if self.model_init is None:
            self.criterion = InformationPenalty(None, self.model, beta, **self._penalty_options)
        self._information = {training: MutualInformation().to(self.args.device) for training in (True, False)}
        # Trainer leaves the division by the accumulation steps to a model that accepts loss keywords, and most
        # classifiers accept them without dividing. This way every loss is a batch mean, and Trainer divides it.
        self.model_accepts_loss_kwargs = False
        self.loss_is_scaled_for_ga = self.compute_loss_func is not None
        self._followed_prefix = self._prefix_to_follow()
        self._resume_from: Path | None = None
        self.add_callback(_Stepper(self))

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        self.criterion = InformationPenalty(None, model, deepcopy(self._beta), **self._penalty_options)
        return model

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        count = self._count_labels(inputs)  # First, because Trainer may take the labels out.
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if model.training:
            # A `compute_loss_func` has divided by the accumulation steps already.
            steps = self.current_gradient_accumulation_steps if self.loss_is_scaled_for_ga else 1
            loss = loss + self.criterion.penalty(outputs, task_loss=loss * steps, count=count) / steps
        self._information[model.training].update(outputs)
        return (loss, outputs) if return_outputs else loss

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        result = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        result.metrics.update(self._drain(f"{metric_key_prefix}_information", training=False))
        if self.is_in_train and metric_key_prefix == self._followed_prefix:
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
            folder = Path(output_dir or self.args.output_dir)
            folder.mkdir(parents=True, exist_ok=True)  # FSDP writes a sharded model only later.
            torch.save(self.criterion.state_dict(), folder / _STATE)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._resume_from = Path(folder) if folder else None
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        try:
            super()._load_optimizer_and_scheduler(checkpoint)
        except ValueError:
            if checkpoint is None or (Path(checkpoint) / _STATE).exists():
                raise
            with _without_bottlenecks(self.optimizer, self.model):  # The run was saved before they were attached.
                super()._load_optimizer_and_scheduler(checkpoint)

    def _resume_the_schedule(self) -> None:
        """A checkpoint of the stock `Trainer` has none, and the schedule then starts afresh."""
        if self._resume_from is not None and (self._resume_from / _STATE).exists():
            self.criterion.load_state_dict(torch.load(self._resume_from / _STATE, "cpu", weights_only=True))

    def _count_labels(self, inputs: dict[str, Any]) -> Tensor | int | None:
        host = next(filter(is_transformers_model, self.model.modules()), None)
        labels = inputs.get("labels")
        return counted_labels(host, labels)[1] if host is not None and isinstance(labels, Tensor) else None

    def _prefix_to_follow(self) -> str | None:
        """Of the evaluation set whose loss steers `AutoBeta`."""
        if not isinstance(self.eval_dataset, Mapping):
            return "eval"
        prefixes = [f"eval_{name}" for name in self.eval_dataset]
        metric = f"eval_{(self.args.metric_for_best_model or '').removeprefix('eval_')}"
        named = prefixes if len(prefixes) == 1 else [each for each in prefixes if metric.startswith(f"{each}_")]
        if not named and any(isinstance(schedule, AutoBeta) for schedule in self.criterion.schedules):
            raise ValueError(
                "AutoBeta follows one of the evaluation sets. Name it in `metric_for_best_model`, "
                f"as in '{prefixes[0]}_loss'."
            )
        return max(named, key=len, default=None)

    def _drain(self, key: str, training: bool) -> dict[str, float]:
        metric = self._information[training]
        logs = {key: metric.compute().item()} if metric.update_called else {}
        metric.reset()
        return logs


class _Stepper(TrainerCallback):
    def __init__(self, trainer: InformationTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.trainer._resume_the_schedule()

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.criterion.step()


@contextmanager
def _without_bottlenecks(optimizer: Any, model: nn.Module) -> Iterator[None]:
    added = {weight for name, weight in model.named_parameters() if ".bottleneck" in f".{name}"}
    groups = [group["params"] for group in optimizer.param_groups]
    try:
        for group, weights in zip(optimizer.param_groups, groups, strict=True):
            group["params"] = [weight for weight in weights if weight not in added]
        yield
    finally:
        for group, weights in zip(optimizer.param_groups, groups, strict=True):
            group["params"] = weights


def from_pretrained(model_class: Any, name: str | Path, **kwargs: Any) -> Any:
    """Load a model that was saved with its bottlenecks. `model_class.from_pretrained` alone would drop them.

    Args:
        model_class: Such as `AutoModelForSequenceClassification`.
        name: A folder that `save_pretrained` wrote, or its name on the Hub. A PEFT adapter gives a `PeftModel`.
        **kwargs: For `model_class.from_pretrained`.

    Examples:
        >>> from transformers import BertConfig, BertForSequenceClassification as Bert
        >>> from mireg.adapters.transformers import from_pretrained
        >>> mireg.attach(Bert(BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9))).save_pretrained(folder)
        >>> list(mireg.bottlenecks(from_pretrained(Bert, folder)))
        ['classifier.bottleneck']
    """
    where = download_options(kwargs)
    if name is not None and find_adapter_config_file(str(name), **where) is not None:
        return _with_an_adapter(model_class, name, where, kwargs)
    loaded = model_class.from_pretrained(name, **kwargs)
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    state = kwargs.get("state_dict") or _bottleneck_tensors(_weight_files(str(name), where, kwargs))
    if not descriptions(state):
        raise ValueError(f"{name} was saved without a bottleneck. Load it as usual, and call `mireg.attach`.")
    with placing(model) as place:
        # A model class that attaches by itself has its layers already, and transformers has filled them.
        for saved_as, path in restore(model, state, place).items():
            weights = {
                key.removeprefix(f"{saved_as}."): value
                for key, value in state.items()
                if key.startswith(f"{saved_as}.")
            }
            model.get_submodule(path).load_state_dict(weights)
    track(model)
    return loaded


def _with_an_adapter(model_class: Any, name: str | Path, where: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    from peft import PeftConfig

    from . import peft

    base = PeftConfig.from_pretrained(str(name), **where).base_model_name_or_path
    for_the_base = {key: value for key, value in kwargs.items() if key not in ("revision", "subfolder")}
    return peft.from_pretrained(model_class.from_pretrained(base, **for_the_base), name, **where)


def _weight_files(name: str, where: dict[str, Any], kwargs: dict[str, Any]) -> list[str]:
    """The files with bottlenecks in them, of the first format that transformers would load."""

    def find(file: str) -> str | None:
        with suppress(OSError):
            return cached_file(name, file, **where)
        return None

    formats = {True: _FORMATS[:1], False: _FORMATS[1:], None: _FORMATS}[kwargs.get("use_safetensors")]
    variant = f".{kwargs['variant']}" if kwargs.get("variant") else ""
    for stem, ending in formats:
        if (whole := find(f"{stem}{variant}.{ending}")) is not None:
            return [whole]
        if (index := find(f"{stem}.{ending}.index{variant}.json")) is not None:
            shards = json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"]
            return list(filter(None, map(find, {file for key, file in shards.items() if "bottleneck" in key})))
    return []


def _bottleneck_tensors(files: list[str]) -> dict[str, Tensor]:
    state = {}
    for file in map(str, files):
        if file.endswith(".safetensors"):
            with safe_open(file, "pt") as weights:
                keys = weights.keys()
                state.update({key: weights.get_tensor(key) for key in keys if "bottleneck" in key})
        elif file.endswith(".bin"):
            state.update(
                {key: value for key, value in torch.load(file, "cpu", weights_only=True).items() if "bottleneck" in key}
            )
    return state
