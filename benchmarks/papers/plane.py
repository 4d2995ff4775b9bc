"""The information plane of the paper's Gaussian encoder on MNIST, and the information in each of its units."""

import torch
from matplotlib import pyplot
from torchmetrics import MetricCollection

import mireg

from .. import common
from ..common import data
from .encoders import dense

if __name__ == "__main__":
    arguments = common.parse(common.parser(__doc__))
    torch.manual_seed(0)
    splits = data.images("mnist", arguments.data)[0].draw(0, 5000, 2000)
    train, held_out = (split.map(lambda x: x.flatten(1) / 255) for split in splits)
    model = dense("normal", 784).to(arguments.device)
    criterion = mireg.InformationPenalty(torch.nn.CrossEntropyLoss(), model, 0.01)
    plane, history = MetricCollection({"x": mireg.MutualInformation("covariance"), "y": mireg.LabelInformation(10)}), []
    for _ in common.train(model, criterion, torch.optim.Adam(model.parameters()), train, 25, 100, arguments.bf16):
        plane.reset()
        with mireg.sampling(model), torch.no_grad():
            plane.update(model(held_out.x.to(arguments.device)), held_out.y)
        history.append(plane.compute())
    figure, axes = pyplot.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    mireg.plot.information_plane(*([point[axis] for point in history] for axis in "xy"), ax=axes[0])
    mireg.plot.information_per_unit(mireg.measure(model, held_out.batches()), ax=axes[1])
    figure.savefig(arguments.figures / "plane.png", dpi=80)
