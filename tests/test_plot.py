import subprocess
import sys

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


def test_importing_mireg_loads_no_extra():
    code = (
        "import sys, torch, torchmetrics; before = set(sys.modules); import mireg;"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "mireg" in loaded and not {"timm", "lightning", "transformers", "matplotlib"} & set(loaded)
