"""Each recipe runs."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import transformers
from timm.optim import create_optimizer_v2
from torchvision.utils import save_image

import mireg

RECIPES = Path(__file__).parents[1] / "integrations"


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    def run(name, *args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        variables = runpy.run_path(str(RECIPES / name), run_name="__main__")
        return variables, capsys.readouterr().out

    return run


@pytest.mark.network
@pytest.mark.parametrize("own_images", [False, True])
def test_quickstart(run, tmp_path, own_images):
    flags = ["--model", "test_resnet.r160_in1k", "--epochs", 2]
    if own_images:
        for at in range(80):
            (folder := tmp_path / "images" / str(at % 2)).mkdir(parents=True, exist_ok=True)
            save_image(torch.rand(3, 9, 12), folder / f"{at}.png")
        flags += ["--images", tmp_path / "images", "--layer", "rbm", "--beta", 0.01]
    printed = run("quickstart.py", *flags)[1]
    assert all(word in printed for word in ("accuracy", "NLL", "ECE", "information"))
    assert (tmp_path / "quickstart.png").stat().st_size > 10000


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
    assert "val_information" in run("with_lightning.py")[1]


def test_transformers(run, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(tmp_path / "tiny")
    config = transformers.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    transformers.BertModel(config).save_pretrained(tmp_path / "tiny")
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
    assert "epoch 5" in result.stdout, result.stderr
