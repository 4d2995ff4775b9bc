"""mireg's estimators on channels of known information, beside MINE, InfoNCE and KSG on samples from them.

The rivals need `pip install torch-mist infomeasure`.
"""

import warnings
from collections.abc import Callable
from itertools import product
from statistics import mean

import torch
from torch import Tensor
from torch.distributions import Distribution
from tqdm import tqdm

import mireg

from .. import common
from ..common import Results, Row
from .channels import CHANNELS

OURS = "marginal", "covariance", "leave_one_out", "contrastive"
RIVALS = "mine", "infonce", "ksg"
EXAMPLES = 20000


def ours(estimator: str, x: Tensor, posterior: Distribution) -> float | None:
    metric = mireg.MutualInformation(estimator)
    try:
        metric.update(posterior)
        return metric.compute().item()
    except ValueError:  # A Bernoulli code has no covariance estimator.
        return None


def rival(estimator: str, x: Tensor, posterior: Distribution) -> float | None:
    u = posterior.sample()
    u = u.log() if isinstance(posterior, torch.distributions.LogNormal) else u  # The same information, and easier.
    if estimator == "ksg":
        import infomeasure

        # A tree search is no faster than brute force in many dimensions, so KSG gets fewer examples there.
        rows = slice(EXAMPLES if x.shape[1] <= 8 else 2000)
        return infomeasure.mutual_information(x[rows].numpy(), u[rows].numpy(), approach="ksg", k=4, noise_level=1e-8)
    from torch_mist import estimate_mi

    value, _ = estimate_mi(
        data=(x.float().numpy(), u.float().numpy()),
        estimator=estimator,
        hidden_dims=[64, 64],
        batch_size=256,
        max_epochs=10,
        verbose=False,
    )
    return value


def run(channel: str, estimator: str, seed: int) -> Row:
    torch.manual_seed(seed)
    known = CHANNELS[channel]()
    x, posterior = known.draw(EXAMPLES)
    estimate: Callable[..., float | None] = ours if estimator in OURS else rival
    value = estimate(estimator, x, posterior)
    return {"truth": known.information, "value": value and float(value)}


def report(results: Results) -> str:
    rows = []
    for channel in CHANNELS:
        runs = {name: results.select(channel=channel, estimator=name) for name in OURS + RIVALS}
        runs = {name: found for name, found in runs.items() if found and found[0]["value"] is not None}
        value = {name: mean(r["value"] for r in found) for name, found in runs.items()}
        error = {name: mean(abs(r["value"] - r["truth"]) for r in found) for name, found in runs.items()}
        # What a user reads without knowing the truth: the tightest upper bound. The best rival is picked knowing it.
        tightest = min((name for name in OURS[:3] if name in runs), key=value.__getitem__)
        best = min((name for name in RIVALS if name in runs), key=error.__getitem__, default=None)
        ratio = "" if best is None else f"{error[tightest] / error[best]:.2g}"
        cells = [f"{value[name]:.3g}" if name in value else "" for name in OURS + RIVALS]
        rows.append([channel, f"{runs['marginal'][0]['truth']:.3g}", *cells, ratio])
    return common.table(["channel", "truth", *OURS, "MINE", "InfoNCE", "KSG", "error ratio"], rows)


if __name__ == "__main__":
    flags = common.parser(__doc__)
    flags.add_argument("--seeds", type=int, default=1)
    flags.add_argument("--no-rivals", action="store_true")
    arguments = common.parse(flags)
    warnings.simplefilter("ignore")
    saved = Results(arguments.results, "estimators")
    names = OURS if arguments.no_rivals else OURS + RIVALS
    for seed, channel, name in tqdm(list(product(range(arguments.seeds), CHANNELS, names))):
        saved.get(run, channel=channel, estimator=name, seed=seed)
    whole = all(saved.select(estimator=name) for name in RIVALS)
    common.publish(arguments, "estimators", report(saved), saved.select(), whole=whole)
