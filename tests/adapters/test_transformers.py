from copy import deepcopy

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


def trainer_for(model, folder, beta=BETA, batch=8, steps=1, loss=None, held_out=None, **options):
    settings = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "use_cpu": True, "max_grad_norm": 0}
    settings.update(options, optim="sgd", learning_rate=0.5, lr_scheduler_type="constant")
    args = hf.TrainingArguments(folder, per_device_train_batch_size=batch, max_steps=steps, **settings)
    data = dataset(type(model).__name__)
    return InformationTrainer(
        model, args, beta=beta, train_dataset=data, eval_dataset=held_out or data, compute_loss_func=loss
    )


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


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "ViTForImageClassification"])
@pytest.mark.parametrize("own_loss", [False, True])
def test_accumulation_takes_the_step_of_one_large_batch(name, own_loss, tmp_path):
    def loss(output, labels, num_items_in_batch):
        return F.cross_entropy(output.logits, labels, reduction="sum") / num_items_in_batch

    model = mireg.attach(build(name), prior="standard")
    reference = deepcopy(model)
    for each in model, reference:
        each.classifier.bottleneck.request_sampling(False)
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


@pytest.mark.parametrize("case", ["variant", "stale index", "offloaded head", "pickled"])
def test_whatever_the_stock_loader_opens_is_opened(case, tmp_path):
    name = "BertForSequenceClassification"
    model, options = mireg.attach(build(name), latent_features=4).eval(), {}
    if case == "stale index":
        build(name).save_pretrained(tmp_path, max_shard_size="3KB")
        index = (tmp_path / "model.safetensors.index.json").read_text()
    if case == "variant":
        options = {"variant": "small"}
    model.save_pretrained(tmp_path, **options)
    if case == "stale index":
        (tmp_path / "model.safetensors.index.json").write_text(index)
    if case == "offloaded head":
        options = {"device_map": {"bert": "cpu", "classifier": "disk"}, "offload_folder": tmp_path / "disk"}
    if case == "pickled":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    ours, theirs = from_pretrained(type(model), tmp_path, **options)(**inputs(name)), model(**inputs(name))
    assert_close((ours.logits, mireg.rate(ours)), (theirs.logits, mireg.rate(theirs)))


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("name", ["BertForTokenClassification", "LlamaForSequenceClassification"])
def test_calling_forward_directly_knows_the_padding(name, grad):
    model, batch = mireg.attach(build(name), deep=True).eval(), inputs(name, padding=4)
    with torch.set_grad_enabled(grad):
        for each in model, deepcopy(model):
            assert_close(mireg.rate(each.forward(**batch)), mireg.rate(model(**inputs(name))), rtol=1e-4, atol=1e-4)
    assert "forward" not in vars(mireg.detach(model))


def test_a_users_model_takes_the_mask_that_it_gives_to_transformers():
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert, self.fc = build("BertModel"), torch.nn.Linear(16, 3)

        def forward(self, input_ids, attention_mask):
            return self.fc(self.bert(input_ids, attention_mask).last_hidden_state)

    model = mireg.attach(Tagger()).eval()
    assert_close(
        mireg.rate(model(**inputs("Bert", padding=3))), mireg.rate(model(**inputs("Bert"))), rtol=1e-4, atol=1e-4
    )


def test_each_side_of_an_encoder_decoder_has_its_own_mask():
    config = hf.T5Config(vocab_size=30, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1, decoder_start_token_id=0)
    model = mireg.attach(
        hf.T5ForConditionalGeneration(config), before="lm_head", after="encoder.block.0", dim=-1
    ).eval()
    batch = inputs("T5")
    output = model(**batch, labels=torch.ones(8, 5, dtype=torch.long))
    assert mireg.rate(output, layer="lm_head", positions=True).all()
    assert torch.equal(mireg.rate(output, layer="encoder", positions=True) > 0, batch["attention_mask"].bool())


@pytest.mark.parametrize("grad", [True, False])
def test_multiple_choice_has_one_rate_for_each_question(grad):
    model, flat = mireg.attach(build("BertForMultipleChoice"), deep=True, prior="standard").eval(), inputs("Bert")
    with torch.set_grad_enabled(grad):
        each_choice = mireg.rate(model(**{key: value[:, None] for key, value in flat.items()}))
        output = model(**{key: value.view(2, 4, 5) for key, value in flat.items()}, labels=torch.tensor([1, 3]))
        assert_close(mireg.rate(output), each_choice.view(2, 4).sum(1))
        criterion = mireg.InformationPenalty(None, model, BETA)
        assert criterion.penalty(output) == 0 and criterion.counts == (2, 2)
        assert_close(criterion.rate, each_choice.sum() / 2)


@pytest.mark.parametrize("name", ["BertForTokenClassification", "GPT2LMHeadModel"])
def test_the_penalty_is_divided_by_the_labels_that_the_models_own_loss_counts(name):
    model, batch = mireg.attach(build(name), prior="standard"), inputs(name)
    labels = (
        (batch["input_ids"] % 3).masked_fill(torch.rand(8, 5) < 0.3, -100).masked_fill(batch["input_ids"] == 0, -100)
    )
    output = model(**batch, labels=labels)
    rates = mireg.rate(output, positions=True)
    expected = rates[labels >= 0] if "Bert" in name else rates[:, :-1][labels[:, 1:] >= 0]
    assert_close(mireg.InformationPenalty(None, model, BETA).penalty(output), BETA * expected.mean())


def test_auto_beta_follows_the_set_that_the_best_model_is_chosen_on(tmp_path, monkeypatch):
    name, followed = "BertForSequenceClassification", []
    monkeypatch.setattr(mireg.AutoBeta, "step", lambda self, loss, _: followed.append(loss))
    sets = {"a": dataset(name)[:2], "a_b": dataset(name)[2:]}
    with pytest.raises(ValueError, match="metric_for_best_model"):
        trainer_for(mireg.attach(build(name)), tmp_path, mireg.AutoBeta(), held_out=sets)
    options = {"eval_strategy": "steps", "metric_for_best_model": "a_b_loss"}
    trainer = trainer_for(mireg.attach(build(name)), tmp_path, mireg.AutoBeta(), held_out=sets, **options)
    trainer.train()
    assert list(filter(None, followed)) == [
        log["eval_a_b_loss"] for log in trainer.state.log_history if "eval_a_b_loss" in log
    ]


def test_model_init_starts_each_run_afresh(tmp_path):
    name = "BertForSequenceClassification"
    args = hf.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, disable_tqdm=True, save_strategy="no")
    trainer = InformationTrainer(
        args=args, model_init=lambda: mireg.attach(build(name)), beta=mireg.Warmup(1.0, 4), train_dataset=dataset(name)
    )
    for _ in range(2):
        trainer.train()
        assert trainer.criterion.beta == 0.5 and trainer.criterion.model is trainer.model


@pytest.mark.parametrize("attached_then", [False, True])
def test_resuming_from_the_stock_trainer(tmp_path, attached_then):
    name = "BertForSequenceClassification"
    args = hf.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, disable_tqdm=True, save_steps=1)
    hf.Trainer(mireg.attach(build(name)) if attached_then else build(name), args, train_dataset=dataset(name)).train()
    trainer = InformationTrainer(mireg.attach(build(name)), args, train_dataset=dataset(name))
    trainer.train(str(tmp_path / "checkpoint-1"))
    head = trainer.model.classifier
    steps = [trainer.optimizer.state[weight]["step"] for weight in (head.weight, head.bias, head.bottleneck.noise.bias)]
    assert steps == [2, 2, 1 + attached_then]


def test_several_gpus_without_torchrun_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(hf.TrainingArguments, "n_gpu", 2)
    with pytest.raises(ValueError, match="torchrun"):
        trainer_for(mireg.attach(build("BertForSequenceClassification")), tmp_path)


def test_the_schedule_is_saved_where_fsdp_has_written_nothing_yet(tmp_path, monkeypatch):
    monkeypatch.setattr(hf.Trainer, "save_model", lambda *_, **__: None)
    trainer_for(mireg.attach(build("BertForSequenceClassification")), tmp_path).save_model(tmp_path / "new")
    assert_close(torch.load(tmp_path / "new" / "information_penalty.pt")["schedules.0.beta"], torch.tensor(BETA))
