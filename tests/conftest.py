import os

import hypothesis
import pytest
import torch
from simulated_gpu import plugin
from testbed.ranks import Ranks

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    plugin.add_options(parser)
    parser.addoption("--patience", type=float, default=300, help="seconds after which ranks are taken to hang")


def pytest_configure(config):
    config.pluginmanager.register(plugin.for_this_process(config))


@pytest.fixture(scope="session")
def ranks(pytestconfig):
    pool = Ranks(pytestconfig.option.patience)
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def fresh_enough_ranks(ranks):
    ranks.close_if_worn()
