import subprocess
import sys

import pytest
import torch

import mireg
from tests.support import attached, batch


def test_the_pictures_show_their_data():
    plane = mireg.plot.information_plane([5, 3], [1, 2])
    assert plane.collections[0].get_offsets().tolist() == [[5, 1], [3, 2]]
    report = mireg.measure(attached(), [batch(50)])
    drawn = mireg.plot.information_per_unit(report).patches[0].get_data().values
    assert drawn.tolist() == sorted(report.layers["fc.bottleneck"].per_unit.tolist(), reverse=True)
    sweep = mireg.plot.sweep([0, 0.1], {"gap": [[1, 2], [3, 6]]})
    assert sweep.lines[0].get_ydata().tolist() == [2, 4] and sweep.get_xscale() == "symlog"


def test_the_chain_the_curve_and_the_maps_show_their_data():
    model = attached()
    report = mireg.measure(model, [batch(50)])
    heights = [bar.get_height() for bar in mireg.plot.chain(report).patches]
    assert heights[:3] == [report.rate.value, report.upper.value, report.prediction.upper.value]
    assert heights[5:] == [report.lower.value, report.prediction.lower.value, report.label.value]
    curve = mireg.probe(model, [batch(50)], steps=2, progress=False)
    assert mireg.plot.curve(curve).lines[0].get_xydata().T.tolist() == [curve.information, curve.accuracy]
    rates = mireg.rate(model(batch(2, 3, 4)[0]), positions=True)
    assert mireg.plot.rate_on_image(rates[0], torch.rand(3, 9, 12)).images[1].get_array().tolist() == rates[0].tolist()
    assert [bar.get_height() for bar in mireg.plot.rate_on_text(rates[0, 0], ["a", "b"]).patches] == rates[
        0, 0, :2
    ].tolist()
    with pytest.raises(ValueError, match="Index the batch"):
        mireg.plot.rate_on_image(rates, torch.rand(3, 9, 12))


def test_importing_mireg_loads_no_extra():
    code = (
        "import sys, torch, torchmetrics; before = set(sys.modules); import mireg;"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "mireg" in loaded and not {"timm", "lightning", "transformers", "matplotlib"} & set(loaded)


@pytest.mark.parametrize("prefix", [0, 1, 5])
def test_a_vits_tokens_are_drawn_as_its_patches(prefix):
    rates = torch.rand(prefix + 4 * 6)
    ax = mireg.plot.rate_on_image(rates, torch.rand(3, 32, 48))
    assert (ax.images[1].get_array() == rates[prefix:].view(4, 6).numpy()).all()


def test_one_rate_for_a_sentence_names_an_inner_site():
    with pytest.raises(ValueError, match="inner site"):
        mireg.plot.rate_on_text(torch.tensor(3.0), ["a", "film"])


def test_the_plane_of_several_layers_has_one_colour_bar():
    ax = mireg.plot.information_plane({"a": [90, 60], "b": [9, 5]}, {"b": [1, 2], "a": [1, 2]})
    assert len(ax.figure.axes) == 2 and len(ax.collections) == 2
