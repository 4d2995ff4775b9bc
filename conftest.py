"""The names that docstring examples may use without importing them."""

import math
import os

import pytest
import torch

import mireg

os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _names_for_doctests(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        folder = request.getfixturevalue("tmp_path")
        doctest_namespace.update(torch=torch, nn=torch.nn, math=math, mireg=mireg, bounds=mireg.bounds, folder=folder)
