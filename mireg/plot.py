"""Pictures. They need matplotlib, draw on `ax` or on a new figure, and return the axes."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ._utils.precision import as_float64
from .metrics import Curve, LayerReport, Report
from .noisy_labels import LabelErrors, NoisyLabelLoss

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "chain",
    "confusions",
    "curve",
    "information_per_unit",
    "information_plane",
    "rate_on_image",
    "rate_on_text",
    "suspects",
    "sweep",
]

_RATE_COLOURS = "inferno"
_MOST_NAMED_CLASSES = 20
_MOST_PREFIX_TOKENS = 8  # A ViT's class, distillation and register tokens.


def suspects(
    errors: LabelErrors, images: Any, classes: Sequence[str] | None = None, *, count: int = 24, ax: "Axes | None" = None
) -> "Axes":
    """A gallery of the examples whose labels are likeliest to be wrong, each with its given and its suggested label.

    Args:
        errors: From `mireg.label_errors`.
        images: The data set behind its loader, or a tensor of images. They may be at any scale.
        classes: The name of each class.
        count: How many to show.
        ax: Where to draw.

    Examples:
        >>> errors = mireg.LabelErrors(torch.tensor([0.1, 0.9]), torch.tensor([0, 1]), torch.tensor([0, 0]))
        >>> [each.get_title() for each in mireg.plot.suspects(errors, torch.rand(2, 3, 8, 8), count=1).child_axes]
        ['1 → 0 (90%)']
    """
    if errors.given.shape != (len(images),):
        raise ValueError(
            f"Expected one label for each of {len(images)} images, got {tuple(errors.given.shape)}. "
            "Pass the data set that `label_errors` was run on."
        )
    chosen = errors.suspects(threshold=-1)[:count].tolist()
    columns = min(math.ceil(math.sqrt(1.5 * len(chosen))), len(chosen))
    rows = math.ceil(len(chosen) / max(columns, 1))
    ax = _axes(ax, size=(1.3 * max(columns, 1), 1.4 * max(rows, 1)))
    ax.set_axis_off()
    for at, index in enumerate(chosen):
        row, column = divmod(at, columns)
        cell = ax.inset_axes((column / columns, 1 - (row + 1) / rows, 0.95 / columns, 0.78 / rows))
        cell.imshow(_as_picture(images[index]), cmap="gray")
        given, suggested = (
            int(each) if classes is None else classes[int(each)]
            for each in (errors.given[index], errors.suggested[index])
        )
        change = f"{given}" if given == suggested else f"{given} → {suggested}"
        cell.set_title(f"{change} ({errors.probability[index]:.0%})", fontsize="small", pad=2, parse_math=False)
        cell.set_axis_off()
    return ax


def confusions(loss: NoisyLabelLoss, classes: Sequence[str] | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """How often each true class is given each wrong label. Of many classes, the 20 most confused are shown.

    Examples:
        >>> mireg.plot.confusions(mireg.NoisyLabelLoss(3), ["cat", "dog", "fox"]).get_ylabel()
        'true class'
    """
    wrong = as_float64(loss.confusions).fill_diagonal_(0)
    involved = wrong.amax(0).maximum(wrong.amax(1))
    shown = involved.argsort(descending=True, stable=True)[:_MOST_NAMED_CLASSES].sort().values
    names = [str(each) if classes is None else classes[each] for each in shown.tolist()]
    ax = _axes(ax)
    image = ax.imshow(100 * wrong[shown][:, shown].fill_diagonal_(math.nan), cmap="Reds", vmin=0)
    ax.figure.colorbar(image, ax=ax, label="share of the class (%)")
    ax.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 2), parse_math=False)
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set(xlabel="given label", ylabel="true class")
    return ax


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
            Or a ViT's tokens, of which those before the patches are left out.
        image: Of shape (channels, height, width), at any scale. It is drawn in grey.
        ax: Where to draw.

    Examples:
        >>> len(mireg.plot.rate_on_image(torch.rand(7, 7), torch.randn(3, 28, 28)).images)
        2
    """
    if rates.ndim == 1 and image.ndim == 3:
        rates = _as_patches(rates, *image.shape[1:])
    if rates.ndim != 2 or image.ndim != 3:
        raise ValueError(
            f"Expected one example's rates of shape (height, width) and its image of shape (channels, height, width), "
            f"got {tuple(rates.shape)} and {tuple(image.shape)}. Index the batch, and name a site before the pooling."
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
            f"Expected one rate for each of {len(tokens)} tokens, got shape {tuple(rates.shape)}. Index the batch. A "
            "classifier's head sees one vector for each sentence, so attach at an inner site too, with `after=` or "
            "`deep=True`, and name it in `mireg.rate(output, layer=..., positions=True)`."
        )
    ax = _axes(ax)
    ax.bar(range(len(tokens)), as_float64(rates)[: len(tokens)])
    ax.set_xticks(range(len(tokens)), tokens, rotation=45, ha="right")
    ax.set(ylabel="rate at each token (nats)")
    return ax


def information_plane(input_information: Any, label_information: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The path of a run through the information plane, from one I(X;U) and one I(U;Y) for each epoch.

    For several layers, give two dicts of such lists by the layers' names. They share one colour bar.

    Examples:
        >>> mireg.plot.information_plane([9, 6, 5], [1.2, 1.9, 2.0]).get_xlabel()
        'upper bound on I(X;U) (nats)'
        >>> ax = mireg.plot.information_plane({"0": [90, 60], "fc": [9, 5]}, {"0": [1, 2], "fc": [1, 2]})
        >>> [text.get_text() for text in ax.texts]
        ['0', 'fc']
    """
    xs, ys = (each if isinstance(each, Mapping) else {"": each} for each in (input_information, label_information))
    paths = {name: (as_float64(xs[name]), as_float64(ys.get(name, []))) for name in xs}
    if any(x.ndim != 1 or x.shape != y.shape or not len(x) for x, y in paths.values()):
        raise ValueError("Expected one I(X;U) and one I(U;Y) for each epoch, under the same names in both arguments.")
    epochs = max(len(x) for x, _ in paths.values())
    ax = _axes(ax)
    for name, (x, y) in paths.items():
        ax.plot(x, y, color="0.7", linewidth=1, zorder=1)
        points = ax.scatter(x, y, c=range(1, len(x) + 1), cmap="viridis", vmin=1, vmax=max(epochs, 2), zorder=2)
        if name:
            ax.annotate(name, (x[-1].item(), y[-1].item()), (0, 6), textcoords="offset points", ha="center")
    ax.figure.colorbar(points, ax=ax, label="epoch", ticks=range(1, epochs + 1, 1 + epochs // 6))
    if len(paths) > 1 and all(x.min() > 0 for x, _ in paths.values()):
        ax.set_xscale("log")
    ax.margins(0.1)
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


def _as_patches(rates: Tensor, height: int, width: int) -> Tensor:
    """The last tokens, on the largest grid of the image's proportions. The rates as they are if there is none."""
    for patches in range(len(rates), max(len(rates) - _MOST_PREFIX_TOKENS, 2) - 1, -1):
        rows = round(math.sqrt(patches * height / width))
        if rows and rows * round(rows * width / height) == patches:
            return rates[-patches:].reshape(rows, -1)
    return rates


def _as_picture(example: Any) -> Any:
    """The image of a data set's item, with its channels last and its values from 0 to 1."""
    image = example[0] if isinstance(example, (tuple, list)) else example
    if not isinstance(image, Tensor):
        return image
    if image.ndim not in (2, 3):
        raise ValueError(f"Expected images of shape (channels, height, width), got {tuple(image.shape)}.")
    image = as_float64(image)
    if image.ndim == 3:
        image = image.movedim(0, -1) if len(image) == 3 else image.mean(0)
    return (image - image.min()) / (image.max() - image.min()).clamp_min(1e-12)


def _axes(ax: "Axes | None", size: tuple[float, float] = (5, 3.5)) -> "Axes":
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("mireg.plot needs matplotlib. Install it with `pip install matplotlib`.") from error
        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax
