"""A worker takes seconds to start, so these share one local Ray, and most of them one environment."""

import os
import shlex
import sys
import threading
import time
import traceback
from contextlib import closing
from types import ModuleType
from typing import ClassVar

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results

from sb3_polyak import TwinPolyakPG
from sb3_polyak.cli import main
from sb3_polyak.vec_env import RayVecEnv
from tests.zoo.tasks import MixedActions

ray = pytest.importorskip("ray")

# One for all the environments of a process
BARRIER = threading.Barrier(2, timeout=10)


class SimulatorError(Exception):
    """Unpickling calls `__init__` with one argument, which fails."""

    def __init__(self, code, resource):
        super().__init__(f"simulator error {code}")
        self.code, self.resource = code, resource


def raise_simulator_error(make_resource):
    raise SimulatorError(7, make_resource())


def raise_error_from_worker_only_module():
    module = sys.modules["worker_only"] = ModuleType("worker_only")
    module.LicenseError = type("LicenseError", (Exception,), {"__module__": "worker_only"})
    raise module.LicenseError("license expired")


class Walk(gym.Env):
    """Episodes of at most four steps. Action 0 ends one, if the mask allows it."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 7}
    observation_space = spaces.Dict(noise=spaces.Box(-1, 9, (2,)), time=spaces.Discrete(5))
    action_space = spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode, self.thread, self.behavior = render_mode, threading.get_ident(), None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.offset = 0, (options or {}).get("offset", 0)
        return self._observe(), {"offset": self.offset}

    def step(self, action):
        assert threading.get_ident() == self.thread
        if self.behavior == "wait_at_barrier":
            BARRIER.wait()
        elif self.behavior == "raise":
            raise KeyError("the simulator broke")
        elif self.behavior == "exit":
            os._exit(1)
        self.time += 1
        return self._observe(), 1.0, bool(action == 0 and self.time > 2), False, {"trail": np.arange(self.time)}

    def _observe(self):
        return {"noise": self.np_random.random(2, np.float32) + self.offset, "time": self.time}

    def action_masks(self):
        return np.array([self.time >= 2, True])

    def render(self):
        return np.full((2, 2, 3), self.time, np.uint8)

    def set_behavior(self, behavior):
        self.behavior = behavior

    def call_function(self, function, *args):
        return function(*args)

    def get_pid(self):
        return os.getpid()


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module")
def env(logs):
    """Four environments in two workers, on the local Ray that this starts."""
    # Importing this module does not register it, so the workers have to be told.
    gym.register("RayWalk-v0", f"{__name__}:Walk", max_episode_steps=4)
    options = {"n_workers": 2, "max_restarts": 1}
    env = make_vec_env("RayWalk-v0", 4, monitor_dir=str(logs), vec_env_cls=RayVecEnv, vec_env_kwargs=options)
    yield env
    env.close()
    ray.shutdown()
    del gym.registry["RayWalk-v0"]


def test_local_ray_uses_only_loopback(env):
    assert ray.get_runtime_context().gcs_address.startswith("127.0.0.1:")
    daemons = " ".join(
        word
        for child in psutil.Process().children()
        if child.status() != psutil.STATUS_ZOMBIE
        for word in child.cmdline()
    )
    assert "raylet" in daemons and "UsageStatsHead" not in daemons


def test_responses_match_dummy_vec_env(env):
    def record_responses(env):
        env.seed(3)
        env.set_options([{"offset": env_index} for env_index in range(4)])
        responses = [dict(env.reset()), list(env.reset_infos)]
        for actions in np.random.default_rng(0).integers(2, size=(12, 4)):
            obs, rewards, dones, infos = env.step(actions)
            for info in infos:
                info.get("episode", {}).pop("t", None)
                assert info["trail"].flags.writeable
            responses += [dict(obs), rewards, dones, infos, list(env.reset_infos), get_action_masks(env), env.render()]
        env.set_attr("colour", "red", [3, 0])
        return [
            *responses,
            env.get_attr("colour", [-1, 0]),
            env.get_attr("time", 2),
            env.env_method("get_wrapper_attr", name="time", indices=[2, 1]),
            [env.has_attr(name) for name in ("action_masks", "colour")],
            [env.env_is_wrapped(wrapper, [1, 2]) for wrapper in (Monitor, gym.wrappers.ClipReward)],
            (env.render_mode, env.metadata["render_fps"], dict(env.reset())),
        ]

    for actual, expected in zip(record_responses(env), record_responses(make_vec_env("RayWalk-v0", 4)), strict=True):
        assert data_equivalence(actual, expected, exact=True), (actual, expected)


def test_envs_of_a_worker_step_at_the_same_time(env):
    first, second, third, fourth = env.env_method("get_pid")
    assert first == second != third == fourth
    env.reset()
    env.env_method("set_behavior", "wait_at_barrier")
    assert env.step(np.ones(4, int))[0]["time"].tolist() == [1] * 4
    env.env_method("set_behavior", None)


def test_exception_arrives_with_its_type_and_traceback(env):
    env.reset()
    env.env_method("set_behavior", "raise", indices=3)
    with pytest.raises(KeyError) as caught:
        env.step(np.ones(4, int))
    assert 'raise KeyError("the simulator broke")' in "".join(traceback.format_exception(caught.value))
    env.env_method("set_behavior", None)
    with pytest.raises(AttributeError, match="speed"):
        env.get_attr("speed")


@pytest.mark.parametrize(("env_index", "make_resource"), [(0, str), (3, threading.Lock)])
def test_unpicklable_exception_is_raised_with_its_type(env, env_index, make_resource):
    process_ids = env.env_method("get_pid")
    with pytest.raises(SimulatorError, match="simulator error 7") as caught:
        env.env_method("call_function", raise_simulator_error, make_resource, indices=env_index)
    assert caught.value.code == 7
    assert env.env_method("get_pid") == process_ids


def test_exception_whose_class_cannot_be_imported_is_raised_with_its_traceback(env):
    process_ids = env.env_method("get_pid")
    with pytest.raises(ray.exceptions.UnserializableException, match="LicenseError: license expired"):
        env.env_method("call_function", raise_error_from_worker_only_module, indices=0)
    assert env.env_method("get_pid") == process_ids


@pytest.mark.filterwarnings("ignore:No learning signal")
@pytest.mark.parametrize(
    ("algorithm", "settings"), [(TwinPolyakPG, {"n_steps": 16}), (PPO, {"n_steps": 16, "n_epochs": 1})]
)
def test_training_gives_the_same_weights_as_on_a_dummy_vec_env(env, algorithm, settings):
    def train(env):
        return algorithm("MultiInputPolicy", env, seed=0, **settings).learn(128)

    actual, expected = train(env), train(make_vec_env("RayWalk-v0", 4))
    assert actual._n_updates > 0
    assert np.array_equal(actual.policy.parameters_to_vector(), expected.policy.parameters_to_vector())


@pytest.mark.filterwarnings("ignore:No learning signal")
def test_dead_workers_are_replaced_up_to_max_restarts(env, logs):
    env.set_attr("colour", "blue")
    env.reset()
    for _ in range(6):
        before, *_ = env.step(np.ones(4, int))
    n_episodes = len(load_results(logs))

    # One worker dies between two steps, and the other during one.
    ray.kill(env._workers[0].actor)
    with pytest.warns(UserWarning, match=r"environments \[0, 1\] died"):
        while get_action_masks(env)[0, 0]:
            pass
    env.env_method("set_behavior", "exit", indices=3)
    with pytest.warns(UserWarning, match=r"environments \[2, 3\] died"):
        obs, rewards, dones, infos = env.step(np.ones(4, int))
    assert dones.all() and not rewards.any() and not obs["time"].any()
    for env_index, info in enumerate(infos):
        assert info["TimeLimit.truncated"] and info["worker_died"] and "episode" not in info
        assert np.array_equal(info["terminal_observation"]["noise"], before["noise"][env_index])
    assert env.get_attr("colour") == ["blue"] * 4
    for _ in range(4):
        env.step(np.ones(4, int))
    assert len(load_results(logs)) == n_episodes + 4

    env.env_method("set_behavior", "exit", indices=0)
    with pytest.raises(RuntimeError, match=r"died after 4 steps\. Its 2 consecutive failures exceed"):
        env.step(np.ones(4, int))


def test_blocked_call_raises_timeout_error_and_kills_the_worker(env):
    # This closes the shared environment. The tests below use only its Ray.
    assert env.step_timeout == 600
    worker = psutil.Process(*env.env_method("get_pid", indices=3))
    env.step_timeout = 0.1
    with pytest.raises(TimeoutError, match=r"environments \[2, 3\].*step_timeout=0\.1"):
        env.env_method("call_function", time.sleep, 600, indices=3)
    worker.wait(timeout=60)
    with pytest.raises(RuntimeError, match="has been closed"):
        env.reset()


def test_command_trains_on_the_running_ray(env, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    built = []
    monkeypatch.setattr(RayVecEnv, "close", lambda self, close=RayVecEnv.close: built.append(self) or close(self))
    main(shlex.split("train --env CartPole-v1 --vec-env ray -n 200 --eval-freq -1 --hyperparams n_envs:1 n_steps:20"))
    assert load_results(tmp_path / "logs/twin_polyak_pg/CartPole-v1_1").l.sum() > 100
    with pytest.raises(RuntimeError, match="has been closed"):
        built[0].reset()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No learning signal")
def test_workers_get_elements_of_a_mixed_action_space(env):
    with closing(RayVecEnv([MixedActions] * 2, n_workers=1)) as mixed_env:
        assert TwinPolyakPG("MlpPolicy", mixed_env, n_steps=8, seed=0).learn(32)._n_updates == 2


def test_other_address_and_unavailable_resources_are_rejected(env):
    with pytest.raises(ValueError, match="already uses the Ray at"):
        RayVecEnv([Walk], address="127.0.0.1:1")
    with pytest.raises(TimeoutError, match="`worker_options`"):
        RayVecEnv([Walk], start_timeout=0.1, worker_options={"resources": {"licence": 1}})


@pytest.mark.parametrize(
    "bad", [{"n_workers": 0}, {"n_workers": 1.5}, {"max_restarts": -1}, {"start_timeout": 0}, {"step_timeout": 0}]
)
def test_invalid_argument_is_named(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}` must be"):
        RayVecEnv([Walk], **bad)
