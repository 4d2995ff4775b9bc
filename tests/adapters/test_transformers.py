from copy import deepcopy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.testing import assert_close

import mireg
from mireg.adapters.transformers import InformationTrainer, from_pretrained
from tests.support import BETA, gradients

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "num_labels": 3}
TEXT = {**SMALL, "vocab_size": 30, "pad_token_id": 0, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def build(name):
    model_class = getattr(hf, name)
    options = {**SMALL, "image_size": 8, "patch_size": 4} if "Image" in name else TEXT
    return model_class(model_class.config_class(**options))


def inputs(name, size=8, padding=0):
    generator = torch.Generator().manual_seed(0)
    if "Image" in name:
        return {"pixel_values": torch.randn(size, 3, 8, 8, generator=generator)}
    ids = torch.randint(3, 30, (size, 5), generator=generator)
    ids[0, 3:] = 0
    ids = F.pad(ids, (0, padding))
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def dataset(name):
    return [{**{key: value[row] for key, value in inputs(name).items()}, "labels": row % 3} for row in range(8)]


def trainer_for(model, folder, beta=BETA, batch=8, steps=1, loss=None, **options):
    settings = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "use_cpu": True, "max_grad_norm": 0}
    settings.update(options, optim="sgd", learning_rate=0.5, lr_scheduler_type="constant")
    args = hf.TrainingArguments(folder, per_device_train_batch_size=batch, max_steps=steps, **settings)
    data = dataset(type(model).__name__)
    return InformationTrainer(model, args, beta=beta, train_dataset=data, eval_dataset=data, compute_loss_func=loss)


@pytest.mark.parametrize(
    ("name", "heads"),
    [
        ("BertForSequenceClassification", ["classifier"]),
        ("RobertaForSequenceClassification", ["classifier.out_proj"]),
        ("DistilBertForTokenClassification", ["classifier"]),
        ("GPT2ForSequenceClassification", ["score"]),
        ("LlamaForSequenceClassification", ["score"]),
        ("ViTForImageClassification", ["classifier"]),
        ("DeiTForImageClassificationWithTeacher", ["cls_classifier", "distillation_classifier"]),
    ],
)
def test_heads_padding_and_prediction(name, heads):
    stock = build(name).eval()
    model = mireg.attach(deepcopy(stock))
    assert list(mireg.bottlenecks(model)) == [f"{head}.bottleneck" for head in heads]
    output = model(**inputs(name))
    assert type(output) is type(stock(**inputs(name))) and torch.equal(output.logits, stock(**inputs(name)).logits)
    assert_close(mireg.rate(model(**inputs(name, padding=3))), mireg.rate(output), rtol=1e-4, atol=1e-4)
    runs = []
    model.base_model.register_forward_hook(lambda *_: runs.append(None))
    assert_close(mireg.predict(model, **inputs(name)).probs, output.logits.softmax(-1), atol=0.03, rtol=0)
    assert len(runs) == 1


def test_a_decoder_is_charged_for_its_last_token_alone():
    name = "GPT2ForSequenceClassification"
    model = mireg.attach(build(name), prior="standard").eval()
    hidden = model.transformer(**inputs(name)).last_hidden_state[range(8), [2, *[4] * 7]]
    assert_close(mireg.rate(model(**inputs(name))), mireg.rate(model.score.bottleneck(hidden)))


def test_a_bare_backbone_is_headless():
    with pytest.raises(ValueError, match="no classification head"):
        mireg.attach(build("BertModel"))


def test_gradient_checkpointing_around_deep_layers(kind):
    name = "BertForSequenceClassification"
    plain = mireg.attach(build(name), kind, after="bert.encoder.layer.*")
    model = deepcopy(plain)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for each in model, plain:
        torch.manual_seed(0)
        output = each(**inputs(name), labels=torch.arange(8) % 3)
        (output.loss + mireg.InformationPenalty(None, each, BETA).penalty(output)).backward()
    assert_close((gradients(model), model.state_dict()), (gradients(plain), plain.state_dict()))


@pytest.mark.parametrize("attach_first", [True, False])
@pytest.mark.parametrize("name", ["BertForSequenceClassification", "LlamaForSequenceClassification"])
def test_beside_lora(attach_first, name):
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2)
    model = (
        peft.get_peft_model(mireg.attach(build(name)), config)
        if attach_first
        else mireg.attach(peft.get_peft_model(build(name), config))
    )
    criterion = mireg.InformationPenalty(None, model)
    criterion.penalty(output := model(**inputs(name))).backward()
    trained = [
        key for key, parameter in model.named_parameters() if parameter.grad is not None and parameter.grad.any()
    ]
    assert any("lora_B" in key for key in trained) and any("bottleneck" in key for key in trained)
    (call,) = output.logits._mireg_record.record.calls
    assert call.mask is None or call.mask.sum() == 8


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "ViTForImageClassification"])
@pytest.mark.parametrize("own_loss", [False, True])
def test_accumulation_takes_the_step_of_one_large_batch(name, own_loss, tmp_path):
    def loss(output, labels, num_items_in_batch):
        return F.cross_entropy(output.logits, labels, reduction="sum") / num_items_in_batch

    model = mireg.attach(build(name), prior="standard")
    model.classifier.bottleneck.sampling[0] = False
    reference = deepcopy(model)
    trainer = trainer_for(model, tmp_path, batch=2, gradient_accumulation_steps=4, loss=loss if own_loss else None)
    trainer.train()
    output = reference(**inputs(name), labels=torch.arange(8) % 3)
    (output.loss + BETA * mireg.rate(output).mean()).backward()
    torch.optim.SGD(reference.parameters(), 0.5).step()
    assert_close(model.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-5)
    assert trainer.state.log_history[0]["information"] == pytest.approx(mireg.rate(output).mean().item(), rel=1e-4)
    output, logs = model.eval()(**inputs(name), labels=torch.arange(8) % 3), trainer.evaluate()
    assert logs["eval_loss"] == pytest.approx(output.loss.item(), rel=1e-4)
    assert logs["eval_information"] == pytest.approx(mireg.rate(output).mean().item(), rel=1e-4)


@pytest.mark.parametrize("schedule", [mireg.Warmup(0.1, 10), mireg.TargetRate(1.0), mireg.AutoBeta()])
def test_schedules_step_and_resume(schedule, tmp_path):
    stock, states = mireg.attach(build("BertForSequenceClassification")), []
    for checkpoint in None, str(tmp_path / "checkpoint-2"):
        options = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 2}
        trainer = trainer_for(deepcopy(stock), tmp_path, deepcopy(schedule), steps=4, **options)
        trainer.train(checkpoint)
        states.append(trainer.criterion.state_dict())
    assert_close(*states)
    assert trainer.criterion.beta != pytest.approx(schedule.beta.item())


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "ViTForImageClassification"])
@pytest.mark.parametrize("shard", ["1GB", "3KB"])
def test_save_pretrained_and_reload(kind, name, shard, tmp_path):
    model = mireg.attach(build(name), kind, latent_features=4)
    blocks = next(key for key, module in model.named_modules() if isinstance(module, torch.nn.ModuleList))
    mireg.rate(mireg.attach(model, after=f"{blocks}.0")(**inputs(name)))
    model.eval().save_pretrained(tmp_path, max_shard_size=shard)
    loaded = from_pretrained(type(model), tmp_path)
    assert_close(loaded.state_dict(), model.state_dict())
    assert_close(mireg.rate(loaded(**inputs(name))), mireg.rate(model(**inputs(name))))


def test_peft_saves_a_bottleneck_that_was_attached_first(tmp_path):
    name = "BertForSequenceClassification"
    stock = build(name)
    model = peft.get_peft_model(mireg.attach(deepcopy(stock)), peft.LoraConfig(task_type="SEQ_CLS", r=2))
    mireg.rate(model(**inputs(name)))
    model.eval().save_pretrained(tmp_path)
    loaded = mireg.track(peft.PeftModel.from_pretrained(mireg.attach(stock), tmp_path))
    assert_close(mireg.rate(loaded(**inputs(name))), mireg.rate(model(**inputs(name))))
