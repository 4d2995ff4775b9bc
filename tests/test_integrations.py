"""Each recipe runs."""

import csv
import os
import runpy
import socket
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import timm
import torch
import transformers
from timm.optim import create_optimizer_v2
from torch.testing import assert_close
from torchvision.utils import save_image

import mireg
from integrations import quickstart

RECIPES = Path(__file__).parents[1] / "integrations"


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    def run(name, *args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        variables = runpy.run_path(str(RECIPES / name), run_name="__main__")
        return variables, capsys.readouterr().out

    return run


SMALL = "--model", "test_resnet.r160_in1k"


@pytest.mark.network
def test_quickstart(run, tmp_path):
    printed = run("quickstart.py", *SMALL, "--epochs", 2)[1]
    assert all(words in printed for words in ("Classes: 0, 1", "corrupts 30%", "The code carries", "were corrupted"))
    assert (tmp_path / "quickstart.png").stat().st_size > 10000


@pytest.mark.network
@pytest.mark.parametrize(("splits", "sizes"), [([""], (24, 8, 8)), (["train", "val"], (32, 8, 40))])
def test_quickstart_on_folders_as_people_have_them(run, tmp_path, splits, sizes):
    for split, name, at in product(splits, ["cat", "dog", ".ipynb_checkpoints"], range(20)):
        folder = tmp_path / "images" / split / name
        folder.mkdir(parents=True, exist_ok=True)
        save_image(torch.rand(3, 9, 12), folder / f"{at}.png")
        (folder / f"._{at}.png").write_text("not an image")
    broken = tmp_path / "images" / splits[0] / "cat" / "broken.png"
    broken.write_bytes((folder / "0.png").read_bytes()[:60])
    printed = run("quickstart.py", *SMALL, "--epochs", 1, "--images", "images", "--layer", "rbm", "--beta", 0.01)[1]
    assert "Classes: cat, dog\n" in printed
    assert "Images: {} to train on, {} to validate on, {} to test on".format(*sizes) in printed
    assert "broken.png', which cannot be read" in printed and "corrupts" not in printed
    assert (tmp_path / "suspects.csv").exists()


def test_names_stay_text_in_the_list_of_suspects(tmp_path):
    errors = mireg.LabelErrors(torch.tensor([0.1, 0.9]), torch.tensor([0, 0]), torch.tensor([0, 1]))
    data = quickstart.Data(None, None, None, ["=1+1", "猫"], paths=["a.png", '=cmd,"b".png'])
    quickstart.write_suspects(tmp_path / "suspects.csv", errors, data)
    with (tmp_path / "suspects.csv").open(encoding="utf-8-sig", newline="") as stream:
        _, row = csv.reader(stream)
    assert row == [str(Path('=cmd,"b".png').absolute()), "'=1+1", "猫", "0.9"]


@pytest.mark.network
def test_probing_every_stage(run, tmp_path):
    curves = run("probe_stages.py", *SMALL, "--crops", 16, "--size", 64, "--steps", 5)[0]["curves"]
    assert len(curves) == 5 and all(curve.information[0] > curve.information[-1] for curve in curves.values())
    assert (tmp_path / "stages.png").stat().st_size > 10000


def test_skorch(run):
    variables, _ = run("with_skorch.py")
    search, x = variables["search"], variables["x"]
    scores = search.cv_results_["mean_test_score"]
    assert scores[2] < min(scores[:2]) - 0.1  # The highest β costs accuracy, so β reaches the loss.
    logits = search.best_estimator_.module_.eval()(torch.tensor(x))
    assert_close(torch.tensor(search.predict_proba(x)), logits.softmax(1))


def test_timm(run):
    variables, _ = run("with_timm.py")
    assert variables["accuracy"] > 0.6
    live, copy = (each.fc.bottleneck for each in (variables["model"], variables["ema"].module))
    assert copy is not live and 0 < copy.prior.batches < live.prior.batches


def test_timm_does_not_decay_a_learned_prior():
    model = mireg.attach(timm.create_model("test_vit"), prior="learned")
    for options in {}, {"layer_decay": 0.5}:
        groups = create_optimizer_v2(model, "adamw", weight_decay=0.1, **options).param_groups
        (group,) = (g for g in groups if any(p is model.head.bottleneck.prior.bias for p in g["params"]))
        assert group["weight_decay"] == 0 and group.get("lr_scale", 1) == 1


def test_lightning(run):
    variables, printed = run("with_lightning.py")
    assert "val_information" in printed and "train_task_loss" in printed
    trainer = variables["trainer"]
    assert trainer.checkpoint_callback.best_model_score <= trainer.callback_metrics["val_task_loss"] < 1


@pytest.fixture
def words(tmp_path):
    """The vocabulary of a BERT that is saved as "tiny"."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(tmp_path / "tiny")
    config = transformers.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    transformers.BertModel(config).save_pretrained(tmp_path / "tiny")
    return words


@pytest.mark.usefixtures("words")
def test_peft(run):
    variables, _ = run("with_peft.py", "--model", "tiny")
    assert variables["difference"] < 1e-5 and not mireg.bottlenecks(variables["stock"])


def test_transformers(run, words, tmp_path):
    rows = [f"{split}\t{label}\t{words[6 - label]} film" for split in ("train", "dev") for label in (0, 1)]
    (tmp_path / "sst2.tsv").write_text("\n".join(["split\tlabel\tsentence", *rows]))
    printed = run("with_transformers.py", "--model", "tiny", "--tsv", "sst2.tsv")[1]
    assert "eval_information" in printed and "Prediction(probs" in printed


@pytest.mark.parametrize("flags", [[], ["--fsdp"]])
def test_torchrun(flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    result = subprocess.run(
        [sys.executable, *launch, RECIPES / "with_torchrun.py", "--cpu", *flags],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert "epoch 5" in result.stdout
