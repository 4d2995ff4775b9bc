import subprocess
import sys
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parent


@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot simulate a device",
)
@pytest.mark.parametrize("name", ["simulated-cuda", "simulated-mps"])
def test_on_a_simulated_device(name, request):
    if request.config.getoption("--device"):
        pytest.skip("a device was given")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", FOLDER / "test_devices.py", "--device", name]
    result = subprocess.run(command, cwd=FOLDER.parents[1], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout
