import tracemalloc
import weakref

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sb3_polyak import TwinPolyakPG
from sb3_polyak.data.memory_estimate import BatchTooLargeError, read_cgroup_limit
from tests.tasks import (
    Signs,
    make_envs,
    make_signs_model,
    override_config,
    save_and_load,
)

WIDE = {"observation_space": spaces.Box(0, 2, (5000,)), "get_observation": lambda sign: np.full(5000, sign, np.float32)}
RUNS = {
    "wide Box in paper mode": (WIDE, {"estimator": "gpomdp", "n_episodes": 40, "n_steps": 0}, 1700),
    "large Discrete": ({"observation_space": spaces.Discrete(2000), "get_observation": int}, {"n_steps": 32}, 128),
    "many actions": ({"action_space": spaces.Discrete(500)}, {"n_steps": 64}, 256),
}


class TensorMemoryTracker(TorchDispatchMode):
    """Records the peak bytes of the storages that operators allocate, which `tracemalloc` does not trace."""

    def __init__(self):
        super().__init__()
        self.n_bytes = self.peak = 0

    def _add_bytes(self, n_bytes):
        self.n_bytes += n_bytes
        self.peak = max(self.peak, self.n_bytes)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_alias = any(returned.alias_info for returned in operator._schema.returns)
        for tensor in () if is_alias else filter(th.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            self._add_bytes(storage.nbytes())
            weakref.finalize(storage, self._add_bytes, -storage.nbytes())
        return result


@pytest.mark.parametrize("name", RUNS)
def test_estimate_bounds_the_traced_peak_within_a_factor_of_ten(name, monkeypatch):
    # These runs are too short to fill the replay buffer
    override_config(monkeypatch, buffer_bytes=0)
    task, settings, total_timesteps = RUNS[name]
    plain = {"natural_gradient": False, "standardize": False, "max_kl": None} if "paper" in name else {}
    model = make_signs_model(task=task, policy_kwargs={"net_arch": [8]}, **settings, **plain)
    # The first use of a dispatch mode imports modules
    with TensorMemoryTracker():
        th.zeros(1)
    tracemalloc.start()
    try:
        with TensorMemoryTracker() as tracker:
            model.learn(total_timesteps)
        peak = tracemalloc.get_traced_memory()[1] + tracker.peak
    finally:
        tracemalloc.stop()
    assert model._n_updates
    assert peak < model._learner.estimate_memory() < 10 * peak


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/jobs/a:b\n", {"jobs/a:b/memory.max": "max\n", "jobs/memory.max": "3000\n", "memory.max": "5000"}, 3000),
        ("0::/\n", {"memory.max": "4000\n"}, 4000),
        ("5:cpu,cpuacct:/x\n4:memory:/docker/id\n", {"memory/memory.limit_in_bytes": "2000\n"}, 2000),
        ("0::/\n", {"memory.max": "max\n"}, np.inf),
        (None, {}, np.inf),
    ],
    ids=["ancestor", "container", "version 1", "no limit", "no cgroups"],
)
def test_cgroup_limit_is_the_lowest_of_the_hierarchy(membership, files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_cgroup_limit(tmp_path) == expected


def test_run_that_exceeds_the_cgroup_limit_raises_at_construction(monkeypatch):
    monkeypatch.setattr("sb3_polyak.data.memory_estimate.read_cgroup_limit", lambda: 10**8)
    with pytest.raises(BatchTooLargeError, match=r"cgroup has 0\.1 GB"):
        make_signs_model(n_steps=10**6)


def test_oversized_n_steps_on_load_raises_before_any_step():
    model = save_and_load(TwinPolyakPG("MlpPolicy", Signs()), env=make_envs(Signs, 2), n_steps=10**11)
    with pytest.raises(BatchTooLargeError):
        model.learn(1000)
    assert model.num_timesteps == 0
