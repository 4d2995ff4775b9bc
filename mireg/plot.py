"""Pictures. They need matplotlib, draw on `ax` or on a new figure, and return the axes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from .metrics import LayerReport, Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["information_per_unit", "information_plane", "sweep"]


def information_plane(input_information: Any, label_information: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The path of a run through the information plane, from one I(X;U) and one I(U;Y) for each epoch."""
    x, y = _numbers(input_information), _numbers(label_information)
    ax = _axes(ax)
    ax.plot(x, y, color="0.7", linewidth=1, zorder=1)
    points = ax.scatter(x, y, c=range(1, len(x) + 1), cmap="viridis", zorder=2)
    ax.figure.colorbar(points, ax=ax, label="epoch", ticks=range(1, len(x) + 1, 1 + len(x) // 6))
    ax.set(xlabel="I(X;U) (nats)", ylabel="I(U;Y) (nats)")
    return ax


def information_per_unit(report: Report | LayerReport, *, ax: "Axes | None" = None) -> "Axes":
    """Each unit's information, largest first, for every layer of a report from `mireg.measure`."""
    ax = _axes(ax)
    for name, layer in report.layers.items() if isinstance(report, Report) else [("code", report)]:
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
    """
    x = _numbers(x)
    ax = _axes(ax)
    for label, values in curves.items():
        rows = torch.atleast_2d(_numbers(values))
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


def _numbers(values: Any) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.float64).detach().cpu()


def _axes(ax: "Axes | None") -> "Axes":
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("mireg.plot needs matplotlib. Install it with `pip install matplotlib`.") from error
        ax = pyplot.subplots(figsize=(5, 3.5), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax
