"""The measurements of ``sb3-polyak speed``."""

import io
import os
import subprocess
import sys
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack

from sb3_polyak.experiments.algorithms import build_model, get_single_env_arguments, is_package_algorithm
from sb3_polyak.experiments.jobs import Rows
from sb3_polyak.experiments.tasks import Catch
from sb3_polyak.experiments.workers import StopTraining, track_peak_memory
from sb3_polyak.twin_polyak_pg import PAPER_NETWORK, TwinPolyakPG
from sb3_polyak.update.q_estimator import QEstimator
from sb3_polyak.vec_env import make_envpool_vec_env, make_native_vec_env

PARTS = ("environment", "sampling", "critic", "update")
SAVED_AFTER = 8192
# "cpu" includes finished subprocesses, but not the workers of a SubprocVecEnv
CLOCKS = {"wall": time.perf_counter, "cpu": lambda: time.process_time() + sum(os.times()[2:4])}
VEC_ENVS: dict[str, Callable[..., VecEnv]] = {
    "dummy": make_vec_env,
    "subproc": partial(make_vec_env, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}),
    "stacked": lambda env, n_envs: VecFrameStack(make_vec_env(env, n_envs), 4),
    "native": make_native_vec_env,
    "envpool": make_envpool_vec_env,
}
ENVS: dict[str, Callable[[], gym.Env]] = {
    "masked": lambda: ActionMasker(gym.make("Taxi-v4"), lambda env: env.unwrapped.action_mask(env.unwrapped.s) > 0),  # type: ignore[attr-defined]
    "dict": lambda: gym.wrappers.TimeAwareObservation(gym.make("Pendulum-v1"), flatten=False),
    "40x40": Catch,
    "84x84": partial(Catch, 84),
}


@dataclass(frozen=True)
class Case:
    """
    :param measure: A key of ``MEASURES``.
    :param env: A Gymnasium id, or a key of ``ENVS``.
    :param arguments: For the algorithm's constructor.
    :param seconds: The minimum training time.
    """

    measure: str = "training"
    algorithm: str = "twin_polyak_pg"
    env: str = "Pendulum-v1"
    n_envs: int = 4
    vec_env: str = "dummy"
    arguments: dict[str, Any] = field(default_factory=dict)
    seconds: float = 2.0
    clock: str = "wall"

    def create_model(self, env: VecEnv) -> BaseAlgorithm:
        return build_model(
            self.algorithm, env, 0, get_single_env_arguments(self.algorithm, self.n_envs) | self.arguments
        )

    def time_call(self, function: Callable[[], Any], n_calls: int) -> float:
        return min(timeit.repeat(function, timer=CLOCKS[self.clock], repeat=2, number=n_calls)) / n_calls


class Extractor(BaseFeaturesExtractor):
    """A custom features extractor, which the NumPy fast path does not support."""

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__(space, 64)
        self.layers = th.nn.Sequential(th.nn.Linear(space.shape[0], 64), th.nn.LayerNorm(64), th.nn.GELU())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.layers(observations)


def measure_case(case: Case) -> Rows:
    peak_memory = track_peak_memory()
    with closing(VEC_ENVS[case.vec_env](ENVS.get(case.env, case.env), case.n_envs)) as env:
        return [MEASURES[case.measure](case, env) | {"megabytes": peak_memory()}]


def measure_training(case: Case, env: VecEnv, weights: dict[str, th.Tensor] | None = None) -> dict[str, float]:
    """Measure steps per second and each part's fraction of the time, over whole updates after a warm-up update."""
    model, clock = case.create_model(env), CLOCKS[case.clock]
    if weights:
        model.policy.load_state_dict(weights)
    durations: dict[str, float] = defaultdict(float)
    updates: list[tuple[int, float, float]] = []

    def add_timer(part: str, function: Callable) -> Callable:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start, inner = time.perf_counter(), sum(durations.values())
            result = function(*args, **kwargs)
            durations[part] += time.perf_counter() - start - (sum(durations.values()) - inner)
            if part == "update":
                if not updates:
                    durations.clear()
                updates.append((model.num_timesteps, clock(), time.perf_counter()))
                if updates[-1][1] - updates[0][1] >= case.seconds:
                    raise StopTraining
            return result

        return wrapper

    methods = [
        (model.env, "step", "environment"),
        (QEstimator, "_train_critic", "critic"),
        (model, "train", "update"),
    ]
    with ExitStack() as patches, suppress(StopTraining):
        for owner, name, part in methods:
            patches.enter_context(patch.object(owner, name, add_timer(part, getattr(owner, name))))
        model.learn(10**12)
    steps, seconds, wall = np.subtract(updates[-1], updates[0]).tolist()
    durations["sampling"] = wall - sum(durations.values())
    lengths = [episode["l"] for episode in model.ep_info_buffer or []]
    return {"rate": steps / seconds, "length": fmean(lengths or [np.nan])} | {
        part: durations[part] / wall for part in durations
    }


def measure_balancing(case: Case, env: VecEnv) -> dict[str, float]:
    """Measure paper mode on CartPole, from a policy that lasts all 500 steps, so that an update has 500,000."""
    solved_model = TwinPolyakPG("MlpPolicy", "CartPole-v1", policy_kwargs=PAPER_NETWORK, seed=0, device="cpu").learn()
    return measure_training(case, env, solved_model.policy.state_dict())


def measure_stepping(case: Case, env: VecEnv) -> dict[str, float]:
    """Measure the environment alone, with presampled random actions."""
    env.reset()
    actions = [np.array([env.action_space.sample() for _ in range(case.n_envs)]) for _ in range(500)]
    return {"rate": len(actions) * case.n_envs / case.time_call(lambda: list(map(env.step, actions)), 4)}


def measure_model_use(case: Case, env: VecEnv) -> dict[str, float]:
    """Measure ``predict``, ``save``, ``load`` and the file size. A baseline's file does not grow after one update."""
    model, file = case.create_model(env).learn(SAVED_AFTER if is_package_algorithm(case.algorithm) else 1), io.BytesIO()
    model.save(file)
    observation = env.observation_space.sample()
    return {
        "predict": 1e6 * case.time_call(lambda: model.predict(observation, deterministic=True), 500),
        "save": 1e3 * case.time_call(lambda: model.save(io.BytesIO()), 3),
        "load": 1e3 * case.time_call(lambda: model.load(io.BytesIO(file.getvalue()), device="cpu"), 3),
        "size": len(file.getvalue()) / 1e3,
    }


def measure_startup(case: Case, env: VecEnv) -> dict[str, float]:
    """Measure the run time of a new Python process with the arguments ``argv``."""
    command = [sys.executable, *case.arguments["argv"]]
    return {"start": case.time_call(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL), 1)}


MEASURES: dict[str, Callable] = {
    "training": measure_training,
    "balancing": measure_balancing,
    "stepping": measure_stepping,
    "using": measure_model_use,
    "starting": measure_startup,
}
