"""Pictures. They need matplotlib, draw on `ax` or on a new figure, and return the axes."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ._utils.precision import as_float64
from .metrics import Curve, LayerReport, Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["chain", "curve", "information_per_unit", "information_plane", "rate_on_image", "rate_on_text", "sweep"]

_RATE_COLOURS = "inferno"


def chain(report: Report, *, ax: "Axes | None" = None) -> "Axes":
    """A report from left to right: what is charged, what the code carries, and what the prediction keeps of it.

    A solid bar is what is there at least, and a pale one is how much more there may be.

    Examples:
        >>> report = mireg.measure(mireg.attach(nn.Linear(4, 3)), [torch.randn(100, 4)])
        >>> [label.get_text() for label in mireg.plot.chain(report).get_xticklabels()]
        ['charged', 'code', 'prediction']
    """
    ax = _axes(ax)
    floor, ceiling = (end.value for end in report.prediction)
    if not math.isfinite(ceiling):
        ceiling = floor
    bars = {
        "charged": (0.0, report.rate.value),
        "code": (report.lower.value, report.upper.value),
        "prediction": (floor, ceiling),
    }
    if report.label is not None and report.label_entropy is not None:
        bars["label"] = report.label.value, min(report.label_entropy, max(ceiling, report.label.value))
        ax.axhline(report.label_entropy, color="0.3", linestyle=":", linewidth=1, label="H(Y)")
    lows, highs = zip(*bars.values(), strict=True)
    pale = ax.bar(list(bars), highs, color="C0", alpha=0.3, label="at most")
    ax.bar(list(bars), lows, color="C0", label="at least")
    ax.bar_label(pale, [f"{low:.1f} to {high:.1f}" if low else f"{high:.1f}" for low, high in bars.values()], padding=2)
    ax.set(xlabel="from the penalty to the label", ylabel="nats for each example")
    ax.margins(y=0.1)
    ax.legend(frameon=False)
    return ax


def curve(curves: Curve | Mapping[str, Curve], *, ax: "Axes | None" = None) -> "Axes":
    """Accuracy against information, for one result of `mireg.probe` or for several by name.

    Examples:
        >>> result = mireg.probe(nn.Linear(4, 3), [torch.randn(100, 4)], steps=10, progress=False)
        >>> mireg.plot.curve(result).get_ylabel()
        'accuracy with noise'
    """
    ax = _axes(ax)
    named = {curves.site: curves} if isinstance(curves, Curve) else curves
    for name, each in named.items():
        ax.plot(each.information, each.accuracy, marker="o", markersize=4, label=name)
    ax.axhline(each.clean_accuracy, color="0.3", linestyle=":", linewidth=1, label="without noise")
    ax.set(xscale="log", xlabel="upper bound on I(X;U) (nats)", ylabel="accuracy with noise")
    ax.legend(frameon=False)
    return ax


def rate_on_image(rates: Tensor, image: Tensor, *, ax: "Axes | None" = None) -> "Axes":
    """One example's rate at each position of a feature map, stretched over its image.

    Args:
        rates: Of shape (height, width), such as `mireg.rate(output, layer=name, positions=True)[0]`.
        image: Of shape (channels, height, width), at any scale. It is drawn in grey.
        ax: Where to draw.

    Examples:
        >>> len(mireg.plot.rate_on_image(torch.rand(7, 7), torch.randn(3, 28, 28)).images)
        2
    """
    if rates.ndim != 2 or image.ndim != 3:
        raise ValueError(
            f"Expected one example's rates of shape (height, width) and its image of shape (channels, height, width), "
            f"got {tuple(rates.shape)} and {tuple(image.shape)}. Index the batch, and reshape a ViT's patch tokens."
        )
    ax = _axes(ax)
    extent = 0, image.shape[2], image.shape[1], 0
    ax.imshow(as_float64(image).mean(0), cmap="gray", extent=extent)
    overlay = ax.imshow(
        as_float64(rates), cmap=_RATE_COLOURS, alpha=0.55, extent=extent, interpolation="bilinear", vmin=0
    )
    ax.figure.colorbar(overlay, ax=ax, label="rate at each position (nats)")
    ax.set_axis_off()
    return ax


def rate_on_text(rates: Tensor, tokens: Sequence[str], *, ax: "Axes | None" = None) -> "Axes":
    """One example's rate at each token, as a bar over the token. Padding beyond `tokens` is left out.

    Examples:
        >>> len(mireg.plot.rate_on_text(torch.tensor([0.1, 2.0, 0.0]), ["a", "masterpiece"]).patches)
        2
    """
    if rates.ndim != 1 or len(rates) < len(tokens):
        raise ValueError(
            f"Expected one rate for each of {len(tokens)} tokens, got shape {tuple(rates.shape)}. Index the batch."
        )
    ax = _axes(ax)
    ax.bar(range(len(tokens)), as_float64(rates)[: len(tokens)])
    ax.set_xticks(range(len(tokens)), tokens, rotation=45, ha="right")
    ax.set(ylabel="rate at each token (nats)")
    return ax


def information_plane(input_information: Any, label_information: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The path of a run through the information plane, from one I(X;U) and one I(U;Y) for each epoch.

    Examples:
        >>> mireg.plot.information_plane([9, 6, 5], [1.2, 1.9, 2.0]).get_xlabel()
        'upper bound on I(X;U) (nats)'
    """
    x = as_float64(input_information)
    y = as_float64(label_information)
    ax = _axes(ax)
    ax.plot(x, y, color="0.7", linewidth=1, zorder=1)
    points = ax.scatter(x, y, c=range(1, len(x) + 1), cmap="viridis", zorder=2)
    ax.figure.colorbar(points, ax=ax, label="epoch", ticks=range(1, len(x) + 1, 1 + len(x) // 6))
    ax.set(xlabel="upper bound on I(X;U) (nats)", ylabel="lower bound on I(U;Y) (nats)")
    return ax


def information_per_unit(report: Report | LayerReport, *, ax: "Axes | None" = None) -> "Axes":
    """Each unit's information, largest first, for every layer of a report from `mireg.measure`.

    Examples:
        >>> report = mireg.measure(mireg.attach(nn.Linear(4, 3)), [torch.randn(100, 4)])
        >>> mireg.plot.information_per_unit(report).get_xlabel()
        'unit, by rank'
    """
    ax = _axes(ax)
    layers = (
        {f"layer {name}": each for name, each in report.layers.items()}
        if isinstance(report, Report)
        else {"the code": report}
    )
    for name, layer in layers.items():
        if layer.per_unit is not None:
            label = f"{name}\n{layer.active_units} of {len(layer.per_unit)} active"
            ax.stairs(layer.per_unit.sort(descending=True).values, fill=True, alpha=0.7, label=label)
    ax.set(xlabel="unit, by rank", ylabel="upper bound on I(X;Uⱼ) (nats)")
    ax.legend(frameon=False)
    return ax


def sweep(
    x: Any,
    curves: Mapping[str, Any],
    *,
    xlabel: str = "β",
    ylabel: str = "",
    log: bool = True,
    ax: "Axes | None" = None,
) -> "Axes":
    """Curves over a sweep, such as the gap and √I against β.

    A curve has one value for each x, or one row of them for each seed. Rows are drawn as their mean and their range.

    Examples:
        >>> mireg.plot.sweep([1e-3, 1e-2, 1e-1], {"gap": [0.5, 0.4, 0.2]}).get_xscale()
        'log'
    """
    x = as_float64(x)
    ax = _axes(ax)
    for label, values in curves.items():
        rows = torch.atleast_2d(as_float64(values))
        (line,) = ax.plot(x, rows.nanmean(0), marker="o" if len(x) < 20 else None, markersize=4, label=label)
        if len(rows) > 1:
            ax.fill_between(x, rows.amin(0), rows.amax(0), color=line.get_color(), alpha=0.2, linewidth=0)
    if log and x.min() > 0:
        ax.set_xscale("log")
    elif log and x.max() > 0:
        ax.set_xscale("symlog", linthresh=x[x > 0].min().item())
    ax.set(xlabel=xlabel, ylabel=ylabel)
    if len(curves) > 1:
        ax.legend(frameon=False)
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("mireg.plot needs matplotlib. Install it with `pip install matplotlib`.") from error
        ax = pyplot.subplots(figsize=(5, 3.5), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax
