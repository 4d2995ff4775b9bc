"""The quickstart with five seeds. The picture in the manual is that of the seed with the median gain."""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path

from integrations import quickstart

from .. import common
from .report import Difference, average

SEEDS = 5


def run(args: argparse.Namespace, pictures: Path, seed: int) -> common.Row:
    flags = "--seed", seed, "--device", args.device, "--plot", pictures / f"{seed}.png"
    return quickstart.main(quickstart.parser().parse_args(map(str, flags)))


if __name__ == "__main__":
    arguments = common.parse(common.parser(__doc__))
    results = common.Results(arguments.results, "quickstart")
    with tempfile.TemporaryDirectory() as folder:
        runs = [results.get(partial(run, arguments, Path(folder)), seed=seed) for seed in range(SEEDS)]
        typical = sorted(runs, key=lambda each: each["with mireg"]["accuracy"] - each["plain"]["accuracy"])[SEEDS // 2]
        if (picture := Path(folder, f"{typical['seed']}.png")).exists():
            shutil.copy(picture, arguments.figures / "quickstart.png")
    rows = []
    for name in runs[0]["plain"]:
        means = (f"{average([each[side] for each in runs], name):.3f}" for side in ("plain", "with mireg"))
        difference = Difference.of(each["with mireg"][name] - each["plain"][name] for each in runs)
        rows.append([name, *means, "{:+.3f} ± {:.3f}".format(*difference)])
    header = ["test set", "plain, best epoch with a temperature", "with mireg, last epoch", "difference"]
    common.publish(arguments, "quickstart", common.table(header, rows), runs)
