"""How many nats does each stage of a pretrained timm model need, and where in an image are they?

Nothing is trained, and no labels are needed: the accuracy is the agreement with the model's own prediction.
"""

import argparse
from pathlib import Path

import timm
import torch
from matplotlib import pyplot
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision import transforms

import mireg

flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--model", default="resnet18.a1_in1k", help="a convolutional timm model")
flags.add_argument("--images", type=Path, nargs="*", help="files to crop from, instead of scikit-learn's two photos")
flags.add_argument("--crops", type=int, default=64)
flags.add_argument("--size", type=int, default=128)
flags.add_argument("--steps", type=int, default=40)
flags.add_argument("--plot", type=Path, default=Path("stages.png"))
args = flags.parse_args()

torch.manual_seed(0)
model = timm.create_model(args.model, pretrained=True)
photos = [Image.open(file).convert("RGB") for file in args.images or load_sample_images().filenames[::-1]]
normalize = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
crop = transforms.Compose([transforms.RandomResizedCrop(args.size, (0.4, 1)), transforms.ToTensor(), normalize])
images = torch.stack([crop(photos[at % len(photos)]) for at in range(args.crops)])

curves = mireg.probe(model, images.split(8), after=[stage["module"] for stage in model.feature_info], steps=args.steps)
for name, curve in curves.items():
    print(f"{name} needs at most {curve.needed(tolerance=0.2):.0f} nats to keep 80% of the predictions")

figure = pyplot.figure(figsize=(12, 6), layout="constrained")
top, bottom = figure.subfigures(2, height_ratios=[3, 2])
mireg.plot.curve(curves, ax=top.subplots())
for ax, (name, curve) in zip(bottom.subplots(1, len(curves)), curves.items(), strict=True):
    mireg.plot.rate_on_image(curve.maps[-4, 0], images[0], ax=ax).set_title(name)
figure.savefig(args.plot, dpi=80)
print(f"Saved {args.plot}")
