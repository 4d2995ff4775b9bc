"""Train on several processes: `torchrun --nproc-per-node 2 integrations/with_torchrun.py [--fsdp]`."""

import argparse
import os
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import mireg

flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--fsdp", action="store_true", help="shard with FSDP2 instead of replicating with DDP")
flags.add_argument("--cpu", action="store_true", help="even if there are GPUs")
args = flags.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available() and not args.cpu:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)

# Attach, then wrap or shard, then build the optimizer.
model = mireg.attach(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))).to(device)
criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, mireg.TargetRate(10))
information = mireg.MutualInformation().to(device)
mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
wrapped = fully_shard(model, mesh=mesh) if args.fsdp else DistributedDataParallel(model)
optimizer = torch.optim.AdamW(wrapped.parameters(), 3e-3)

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
data = TensorDataset(pixels.float() / 16, labels)
sampler = DistributedSampler(data)
for epoch in range(5):
    sampler.set_epoch(epoch)
    information.reset()
    for x, y in DataLoader(data, 32, sampler=sampler):
        logits = wrapped(x.to(device))
        optimizer.zero_grad()
        criterion(logits, y.to(device)).backward()
        optimizer.step()
        criterion.step()
        information.update(logits)
    nats = information.compute()  # On every rank, because it synchronizes them.
    if dist.get_rank() == 0:
        print(f"epoch {epoch + 1}: {nats:.1f} nats, β = {criterion.beta:.2g}")
dist.barrier()
dist.destroy_process_group()
time.sleep(1)  # gloo's threads outlive the group, and abort the process if it exits while they free tensors.
