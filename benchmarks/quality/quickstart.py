"""The quickstart with five seeds, and its bracket beside that of version 0.1.0 on the same model."""

from statistics import mean

import timm
import torch
from torch.utils.data import DataLoader

import mireg
from integrations import quickstart

from .. import common
from ..common.release import released
from .report import Difference

SEEDS = 5


def run(seed: int) -> common.Row:
    args = quickstart.parser().parse_args(["--seed", str(seed), "--device", str(arguments.device)])
    torch.manual_seed(seed)
    data = quickstart.digits(args.size)
    plain, ours = (quickstart.fine_tune(args, data, bottleneck) for bottleneck in (False, True))
    loader = DataLoader(data.test, 128)
    report = mireg.measure(ours.model, loader)
    same = released().load(timm.create_model(args.model, num_classes=10), ours.model.state_dict())
    return {
        "plain": plain.scores(data.test, args.device),
        "with mireg": ours.scores(data.test, args.device),
        "nats": {
            "the penalty charges": report.rate.value,
            "the code carries at most, by version 0.1.0": released().measure(same, loader).upper.value,
            "the code carries at most": report.upper.value,
            "the code carries at least": report.lower.value,
            "the prediction keeps at most": report.prediction.upper.value,
            "the prediction keeps at least": report.prediction.lower.value,
            "about the label, at least": report.label.value,
        },
    }


if __name__ == "__main__":
    arguments = common.parse(common.parser(__doc__))
    results = common.Results(arguments.results, "quickstart")
    runs = [results.get(run, seed=seed) for seed in range(SEEDS)]
    rows = []
    for name in runs[0]["plain"]:
        means = (f"{mean(each[side][name] for each in runs):.3f}" for side in ("plain", "with mireg"))
        difference = Difference.of([each["with mireg"][name] - each["plain"][name] for each in runs])
        rows.append([name, *means, "{:+.3f} ± {:.3f}".format(*difference)])
    common.publish(arguments, "quickstart", common.table(["test set", "plain", "with mireg", "difference"], rows), runs)
    rows = [[name, f"{mean(each['nats'][name] for each in runs):.2f}"] for name in runs[0]["nats"]]
    common.publish(arguments, "quickstart_bracket", common.table(["", "nats"], rows), runs)
