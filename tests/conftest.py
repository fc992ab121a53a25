import multiprocessing
import os
import secrets

import pytest
import torch as th

from sb3_polyak.base_algorithm import PolicyGradientBase
from sb3_polyak.experiments.workers import PRELOADED

# The tests run side by side, one to a core
th.set_num_threads(1)
# Subprocess workers import the test modules, and with them torch. Import it once, in the fork server.
multiprocessing.set_forkserver_preload(PRELOADED)

# Ray reads the last two when it is imported, by whichever test comes first. They keep it on this machine.
os.environ.pop("RAY_ADDRESS", None)
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# One token for every cluster of this process, since Ray caches it, and none written to the home directory
os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


def pytest_addoption(parser):
    parser.addoption("--seed-shift", type=int, default=0, help="added to the seed of every model and its environment")


@pytest.fixture(autouse=True)
def shifted_seeds(request, monkeypatch):
    """No claim about learning may rest on the seed that its test happens to name."""
    if shift := request.config.getoption("--seed-shift"):
        set_seed = PolicyGradientBase.set_random_seed
        monkeypatch.setattr(PolicyGradientBase, "set_random_seed", lambda model, seed: set_seed(model, seed + shift))
