"""Section 5.2: train on a Gymnasium task, and evaluate the greedy policy after each update."""

from contextlib import closing
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_polyak.base_algorithm import PolicyGradientBase
from sb3_polyak.experiments.evaluation import evaluate_greedy
from sb3_polyak.experiments.jobs import Rows
from sb3_polyak.experiments.paper.estimator_variants import ESTIMATOR_VARIANTS
from sb3_polyak.experiments.paper.trials import Trial
from sb3_polyak.policy_gradient import PolicyGradient
from sb3_polyak.twin_polyak_pg import PAPER_NETWORK, PAPER_SETTINGS, TwinPolyakPG
from sb3_polyak.vec_env import make_envpool_vec_env, make_native_vec_env

# Gymnasium vectorises only CartPole natively. It steps these sequentially, which is far slower than EnvPool.
ENVPOOL_TASKS = ("Acrobot-v1", "LunarLander-v3")
EVAL_EPISODES = 3
DEFAULT_N_ENVS = 4
# Environments idle until a batch's last episode ends, which costs least if episodes are cheap and of similar length
EPISODES_PER_ENV = {"Acrobot-v1": 1, "CartPole-v1": 4, "LunarLander-v3": 4}
UNLIMITED_STEPS = 2**62


def make_task_env(env_id: str, n_envs: int) -> VecEnv:
    if env_id in ENVPOOL_TASKS:
        return make_envpool_vec_env(env_id, n_envs, num_threads=1)
    return make_native_vec_env(env_id, n_envs)


def build_model(trial: Trial, env: VecEnv) -> PolicyGradientBase:
    """Build the default model, or the twins or a baseline with the paper's network, batch size and estimator."""
    if trial.method == "default":
        return TwinPolyakPG("MlpPolicy", env, seed=trial.seed)
    settings: dict[str, Any] = trial.settings | {"n_episodes": trial.batch, "seed": trial.seed}
    estimator = ESTIMATOR_VARIANTS[settings.pop("reading", "printed")]
    settings["policy_kwargs"] = PAPER_NETWORK | {"ortho_init": settings.pop("ortho_init", True)}
    base = TwinPolyakPG if trial.method == "twins" else PolicyGradient
    algorithm: Any = type(base.__name__, (base,), {"estimators": {"gpomdp": estimator}})
    if trial.method == "twins":
        return algorithm.paper("MlpPolicy", env, **settings)
    shared = {name: PAPER_SETTINGS[name] for name in ("n_steps", "estimator", "standardize")}
    return algorithm("MlpPolicy", env, step_rule=trial.method, **shared, **settings)


class UpdateRecorder(BaseCallback, KVWriter):
    """Adds a row when the model logs an update, and stops it after the last."""

    model: PolicyGradientBase

    def __init__(self, trial: Trial, eval_env: VecEnv):
        super().__init__()
        self.trial, self.eval_env = trial, eval_env
        self.rows: list[dict[str, float]] = []
        self._batch_steps = 0
        self._evaluated = (np.empty(0), 0.0)

    def _on_step(self) -> bool:
        return len(self.rows) < self.trial.updates

    def _on_rollout_end(self) -> None:
        self._batch_steps += sum(buffer.n_steps for buffer in self.model.rollout_buffers)

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        if "train/step_size" not in key_values or len(self.rows) >= self.trial.updates:
            return
        # If the leader's weights are unchanged, evaluation would repeat the same episodes
        weights = self.model.policy.parameters_to_vector()
        if not np.array_equal(weights, self._evaluated[0]):
            self._evaluated = (weights, evaluate_greedy(self.model, self.eval_env))
        row = {
            "update": len(self.rows) + 1,
            # The paper's methods discard the steps of idle environments, which a single environment would not take
            "steps": self.model.num_timesteps if self.trial.method == "default" else self._batch_steps,
            "return": self._evaluated[1],
            "training_return": key_values["rollout/ep_rew_mean"],
            **{name: key_values[f"train/{name}"] for name in ("step_size", "gap") if f"train/{name}" in key_values},
        }
        self.rows.append({name: float(value) for name, value in row.items()})

    def close(self) -> None:
        pass


def learn_task(trial: Trial) -> Rows:
    n_envs = DEFAULT_N_ENVS
    if trial.method != "default":
        n_envs = max(n_envs, trial.batch // EPISODES_PER_ENV[trial.problem])
    with (
        closing(make_task_env(trial.problem, n_envs)) as env,
        closing(make_task_env(trial.problem, EVAL_EPISODES)) as eval_env,
    ):
        model, recorder = build_model(trial, env), UpdateRecorder(trial, eval_env)
        model.set_logger(Logger(None, [recorder]))
        model.learn(UNLIMITED_STEPS, recorder)
    return recorder.rows
