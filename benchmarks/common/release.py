"""The first release, as a rival."""

import importlib.util
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from io import BytesIO
from pathlib import Path
from types import ModuleType

from .flags import ROOT

RELEASE = "9fe86c5"  # Version 0.1.0.


@cache
def released() -> ModuleType:
    """From git's history, under another name."""
    archive = subprocess.run(["git", "archive", RELEASE, "mireg"], cwd=ROOT, capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        spec = importlib.util.spec_from_file_location("mireg_released", Path(folder, "mireg", "__init__.py"))
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module
