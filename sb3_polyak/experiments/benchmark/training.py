"""Train one run. It is measured by an environment wrapper, so that every algorithm is measured identically."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from math import inf
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_polyak.experiments.action_repeat import ActionRepeatVecEnv
from sb3_polyak.experiments.algorithms import build_model
from sb3_polyak.experiments.evaluation import evaluate_greedy, make_eval_env
from sb3_polyak.experiments.jobs import Rows
from sb3_polyak.experiments.workers import StopTraining, track_peak_memory

N_BINS = 50
# Checks for the goal are spaced geometrically: equal relative resolution, and a count logarithmic in the steps
FIRST_CHECK, CHECK_GROWTH = 500, 1.1


@dataclass(frozen=True)
class Run:
    """
    Everything that defines a run. ``Task``, ``Entry`` and ``Plan`` describe most of it.

    :param seed: Seeds the algorithm. Environment ``i`` gets ``seed + i``.
    :param goal: A greedy return to check for: at the start, then after an update once the steps have grown by a tenth.
    :param timeout_factor: The run ends at this multiple of the seconds that it took to reach the goal.
    """

    algorithm: str
    env_id: str
    steps: int
    seed: int
    n_envs: int = 4
    arguments: dict[str, Any] = field(default_factory=dict)
    reward_scale: float = 1.0
    checkpoints: int = 0
    eval_episodes: int = 20
    measure: str | None = None
    frame_stack: int = 1
    atari: bool = False
    seconds: float | None = None
    goal: float | None = None
    timeout_factor: float = 1.0
    action_repeat: int | None = None

    def stack_frames(self, env: VecEnv) -> VecEnv:
        return VecFrameStack(env, self.frame_stack) if self.frame_stack > 1 else env

    def make_train_env(self) -> VecEnv:
        if self.action_repeat:
            return ActionRepeatVecEnv(self.env_id, self.n_envs, self.action_repeat)
        return make_vec_env(
            lambda: gym.make(self.env_id), self.n_envs, wrapper_class=AtariWrapper if self.atari else None
        )

    def make_eval_env(self) -> VecEnv:
        if self.action_repeat:
            return ActionRepeatVecEnv(self.env_id, self.eval_episodes, self.action_repeat)
        return make_eval_env(self.env_id, self.eval_episodes, self.measure, self.atari)


class Recorder(VecEnvWrapper):
    """Owns a run's environments and model. Records the training curve and the evaluations, and enforces the budgets."""

    def __init__(self, run: Run) -> None:
        self._returns: list[float] = []
        self._measure_sums = np.zeros(run.n_envs)
        super().__init__(run.make_train_env())
        self.run = run
        self.rows: Rows = []
        self.model: BaseAlgorithm = build_model(run.algorithm, run.stack_frames(self), run.seed, run.arguments)
        self._steps, self._n_bins, self._checked_updates = 0, 0, -1
        self._checkpoints = [run.steps * part // run.checkpoints for part in range(1, run.checkpoints)]
        self._next_check = inf if run.goal is None else 0.0
        self._deadline = run.seconds or inf

    def train(self, evaluate: Callable[[], float]) -> None:
        """:param evaluate: Returns the model's greedy return."""
        # CPU time, so that other work on the machine does not count against the run.
        self._evaluate, self._clock_start = evaluate, time.process_time()
        with suppress(StopTraining):
            self.model.learn(self.run.steps, log_interval=1)
        self._record_evaluation("final", min(self._steps, self.run.steps))
        if self.run.checkpoints and self._steps >= self.run.steps:
            self.rows.insert(-1, self.rows[-1] | {"kind": "checkpoint"})

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        (observations, rewards, dones, infos), run = self.venv.step_wait(), self.run
        self._record_returns(dones, infos)
        self._steps += self.num_envs
        seconds = time.process_time() - self._clock_start
        # A bin ends after 1 / N_BINS of either budget, steps or seconds
        while self._n_bins < N_BINS:
            end = run.steps * (self._n_bins + 1) // N_BINS
            if self._steps < end and seconds < (run.seconds or inf) * (self._n_bins + 1) / N_BINS:
                break
            mean = fmean(self._returns) if self._returns else None
            self.rows.append({"kind": "training", "step": min(end, self._steps), "seconds": seconds, "return": mean})
            self._n_bins += 1
            self._returns.clear()
        while self._checkpoints and self._steps >= self._checkpoints[0]:
            self._record_evaluation("checkpoint", self._checkpoints.pop(0))
        if self._steps >= self._next_check and self.model._n_updates > self._checked_updates:
            self._next_check, self._checked_updates = (
                max(FIRST_CHECK, CHECK_GROWTH * self._steps),
                self.model._n_updates,
            )
            if self._record_evaluation("check", self._steps) >= (run.goal or 0):
                self._deadline = min(self._deadline, run.timeout_factor * seconds)
        # Otherwise an algorithm would finish its rollout, which gives large batches extra data
        if self._steps > run.steps or seconds >= self._deadline:
            raise StopTraining
        return observations, rewards * run.reward_scale, dones, infos

    def _record_returns(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        if measure := self.run.measure:
            self._measure_sums += [info[measure] for info in infos]
            self._returns += self._measure_sums[dones].tolist()
            self._measure_sums[dones] = 0
        else:
            # An Atari environment is done after every life, but reports an episode only after the last
            self._returns += [float(info["episode"]["r"]) for info in infos if "episode" in info]

    def _record_evaluation(self, kind: str, step: int) -> float:
        """Evaluate the model, excluding the time that this takes from the training time."""
        seconds = time.process_time() - self._clock_start
        self.rows.append({"kind": kind, "step": step, "seconds": seconds, "return": self._evaluate()})
        self._clock_start = time.process_time() - seconds
        return self.rows[-1]["return"]


class BoundMetWriter(list[float], KVWriter):
    """A logger output that keeps each update's ``train/bound_met``."""

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        if "train/bound_met" in key_values:
            self.append(float(key_values["train/bound_met"]))


def train(run: Run) -> Rows:
    """:return: A row of the ``kind`` training for each bin, one for each checkpoint or check, and a final one."""
    bounds_met = BoundMetWriter()
    with closing(run.stack_frames(run.make_eval_env())) as eval_env:
        peak_memory = track_peak_memory()
        with closing(Recorder(run)) as recorder:
            recorder.model.set_logger(Logger(None, [bounds_met]))
            recorder.train(lambda: evaluate_greedy(recorder.model, eval_env))
    recorder.model.logger.dump()  # SB3 writes an update's values only after the next batch.
    recorder.rows[-1].update(bound_share=fmean(bounds_met) if bounds_met else None, megabytes=peak_memory())
    return recorder.rows
