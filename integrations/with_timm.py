"""timm's own training parts around an attached model: mixup, EMA, layer decay and the optimizer factory."""

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3

import mireg

torch.manual_seed(0)
x, y = map(torch.tensor, load_digits(return_X_y=True))
x = F.interpolate(x.float().view(-1, 1, 8, 8) / 16, 32, mode="bilinear")

# Attach first, so that the optimizer and the EMA copy include the layer.
model = mireg.attach(timm.create_model("test_resnet", in_chans=1, num_classes=10))
criterion = mireg.InformationPenalty(SoftTargetCrossEntropy(), model)
optimizer = create_optimizer_v2(model, "adamw", lr=1e-2, weight_decay=0.05, layer_decay=0.9)
ema = ModelEmaV3(model, decay=0.8)
mixup = Mixup(mixup_alpha=0.2, num_classes=10)

for _ in range(4):
    for rows in torch.randperm(1280).split(64):
        images, soft_targets = mixup(x[rows], y[rows])
        optimizer.zero_grad()
        criterion(model(images), soft_targets).backward()
        optimizer.step()
        ema.update(model)

logits = ema.module(x[1280:])
accuracy = (logits.argmax(1) == y[1280:]).float().mean().item()
print(f"EMA accuracy {accuracy:.3f}, rate {mireg.rate(logits).mean():.1f} nats")
