from copy import deepcopy

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import mireg
from mireg.adapters import transformers as adapter
from mireg.adapters.peft import from_pretrained
from tests.adapters.test_transformers import build, inputs

BERT = "BertForSequenceClassification"


def lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, **options))


def assert_same(model, name, expected):
    with torch.no_grad():
        output = model.eval()(**inputs(name))
    assert_close((output.logits, mireg.rate(output)), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("attach_first", [True, False])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (BERT, {}),
        (BERT, {"latent_features": 4}),
        (BERT, {"deep": True}),
        (BERT, {"deep": True, "latent_features": 4}),
        ("RobertaForSequenceClassification", {"latent_features": 4}),
        ("LlamaForSequenceClassification", {"deep": True}),
    ],
)
def test_a_bottleneck_is_trained_saved_reloaded_and_merged(name, options, attach_first, tmp_path):
    stock = build(name)
    if attach_first:
        saved = ["bottleneck_after", "bottleneck_after_map"] if "deep" in options else None
        model = lora(mireg.attach(deepcopy(stock), **options), modules_to_save=saved)
    else:
        model = mireg.attach(lora(deepcopy(stock)), **options)
    layers = mireg.bottlenecks(model)
    assert len(layers) == 1 + ("deep" in options)
    criterion, optimizer = mireg.InformationPenalty(None, model, 0.01), torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(3):
        output = model.train()(**inputs(name), labels=torch.arange(8) % 3)
        (output.loss + criterion.penalty(output)).backward()
        optimizer.step()
    assert all(layer.noise.bias.grad.any() for layer in layers.values())
    output = model.eval()(**inputs(name))
    expected = output.logits, mireg.rate(output)
    model.save_pretrained(tmp_path)
    assert_same(from_pretrained(deepcopy(stock), tmp_path), name, expected)
    assert_same(peft.PeftModel.from_pretrained(mireg.attach(deepcopy(stock), **options), tmp_path), name, expected)
    merged = model.merge_and_unload()
    assert_same(merged, name, expected)
    assert_same(mireg.load(deepcopy(stock), merged.state_dict()), name, expected)
    if len(options) < 2:
        stock.load_state_dict(mireg.detach(merged).state_dict())
        assert_close(stock.eval()(**inputs(name)).logits, expected[0], rtol=1e-3, atol=1e-4)


def test_the_transformers_loader_opens_an_adapter(tmp_path):
    build(BERT).save_pretrained(tmp_path / "base")
    stock = type(build(BERT))
    model = mireg.attach(lora(stock.from_pretrained(tmp_path / "base")), latent_features=4).eval()
    model.save_pretrained(tmp_path / "adapter")
    output = model(**inputs(BERT))
    assert_same(adapter.from_pretrained(stock, tmp_path / "adapter"), BERT, (output.logits, mireg.rate(output)))


def test_a_layer_that_peft_would_lose_is_refused():
    model = lora(mireg.attach(build(BERT), deep=True))
    with pytest.raises(ValueError, match=r"bert\.encoder\.layer\.0\.bottleneck_after.*after `get_peft_model`"):
        mireg.InformationPenalty(None, model)


def test_no_adapter_goes_around_a_bottleneck():
    config = peft.LoraConfig(target_modules=["query", "classifier"])
    with pytest.raises(ValueError, match=r"'classifier'.*modules_to_save"):
        mireg.attach(peft.get_peft_model(build(BERT), config))
    with pytest.raises(ValueError, match=r"'classifier'.*modules_to_save"):
        mireg.InformationPenalty(None, peft.get_peft_model(mireg.attach(build(BERT)), config))
    config = peft.LoraConfig(target_modules=["query"], modules_to_save=["classifier"])
    assert mireg.rate(mireg.attach(peft.get_peft_model(build(BERT), config))(**inputs(BERT))).all()


def test_detaching_before_merging_is_refused():
    with pytest.raises(ValueError, match="merge_and_unload"):
        mireg.detach(mireg.attach(lora(build(BERT))))


def test_the_trainer_charges_only_the_labelled_tokens_of_an_adapted_model(tmp_path):
    config = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9)
    config_of_lora = peft.LoraConfig(task_type="TOKEN_CLS", target_modules=["query"])
    model = mireg.attach(
        peft.get_peft_model(transformers.BertForTokenClassification(config), config_of_lora), prior="standard"
    )
    labels = torch.tensor([[0, 1] + [-100] * 6])
    trainer = adapter.InformationTrainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True), beta=1.0)
    loss, output = trainer.compute_loss(model.train(), {"input_ids": torch.arange(8)[None], "labels": labels}, True)
    torch.testing.assert_close(loss - output.loss, mireg.rate(output, positions=True)[0, :2].mean())
