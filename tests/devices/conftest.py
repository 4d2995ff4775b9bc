"""The device that `--device` names. Without that option, a subprocess runs these tests on a simulated one."""

from contextlib import nullcontext

import pytest
import torch

collect_ignore = ["simulated.py"]  # Looking for doctests would import it.


@pytest.fixture
def device(request):
    name = request.config.getoption("--device")
    if name is None:
        pytest.skip("test_simulated.py runs this in a process of its own")
    rules = nullcontext()
    if name.startswith("simulated"):
        from . import simulated  # The import changes torch for the whole process.

        simulated.NO_FLOAT64 = name == "simulated-mps"
        name, rules = simulated.DEVICE, simulated.simulated()
    with rules:
        yield torch.empty(0, device=name).device
