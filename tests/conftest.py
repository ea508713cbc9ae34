import os

import hypothesis
import pytest
import torch
from testbed.ranks import Ranks

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="without a GPU, run the GPU tests that a CPU can run")
    parser.addoption("--patience", type=float, default=300, help="seconds after which ranks are taken to hang")


def pytest_runtest_setup(item):
    gpu = item.get_closest_marker("gpu")
    if gpu and not torch.cuda.is_available() and not (gpu.kwargs.get("rehearses") and item.config.option.rehearse):
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def ranks(pytestconfig):
    pool = Ranks(pytestconfig.option.patience)
    yield pool
    pool.close()
