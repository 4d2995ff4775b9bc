import pytest
import torch
from hypothesis import HealthCheck, settings

torch.set_num_threads(1)
settings.register_profile(
    "quick", max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", help="run tests/devices on this one, such as cuda or mps")


@pytest.fixture(params=["gaussian", "lognormal", "rbm"])
def kind(request):
    return request.param


@pytest.fixture(params=["standard", "learned", "marginal"])
def prior(request):
    return request.param
