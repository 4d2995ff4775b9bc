"""Lightning's and transformers' own distributed strategies, in two gloo processes on loopback."""

import os
import socket
import time

import lightning
import torch
import transformers as hf
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import mireg
from integrations.with_lightning import Classifier, loaders
from mireg.adapters.lightning import InformationCallback
from mireg.adapters.transformers import InformationTrainer, from_pretrained
from tests.adapters.test_transformers import build, dataset, inputs
from tests.rates.test_distributed import gather

BERT = "BertForSequenceClassification"


class Sharded(Classifier):
    def configure_model(self):
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])


def with_lightning(module, strategy, folder):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=2,
        callbacks=[InformationCallback()],
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        use_distributed_sampler=True,
    )
    start = module.criterion.beta
    trainer.fit(module, *loaders())
    logs = trainer.callback_metrics
    assert_close(*gather(module.criterion.state_dict()))
    assert_close(module.criterion.schedules[0].validation_loss, logs["val_task_loss"])
    x, y = loaders()[1].dataset.tensors
    with torch.no_grad():
        logits = module.eval().model(x)
    # The sampler repeats one example, to give both ranks as many.
    assert_close(logs["val_task_loss"], torch.nn.functional.cross_entropy(logits, y), rtol=0.01, atol=0)
    assert_close(logs["val_information"], mireg.rate(logits).mean(), rtol=0.01, atol=0)
    assert module.criterion.beta != start


def with_the_trainer(folder):
    args = hf.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=2,
        eval_strategy="epoch",
        disable_tqdm=True,
    )
    data = dataset(BERT)
    model = mireg.attach(build(BERT))
    trainer = InformationTrainer(model, args, beta=mireg.AutoBeta(), train_dataset=data, eval_dataset=data)
    trainer.train()
    trainer.save_model()
    assert_close(*gather(trainer.criterion.state_dict()))
    loaded = from_pretrained(getattr(hf, BERT), folder)
    assert_close(mireg.rate(loaded(**inputs(BERT))), mireg.rate(model.eval()(**inputs(BERT))))


def worker(rank, port, folder):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with_lightning(Classifier(), "ddp", folder)
    with_lightning(Sharded(), ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1), folder)
    with_the_trainer(folder)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    time.sleep(1)  # gloo's threads outlive the group, and abort the process if it exits while they free tensors.


def test_hosts_on_two_ranks(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.spawn(worker, (port, str(tmp_path)), nprocs=2)
