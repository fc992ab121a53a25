"""Action masks and a default time limit for the zoo's evaluation and replay."""

import inspect
import warnings
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from rl_zoo3.exp_manager import ExperimentManager
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_polyak import TwinPolyakPG

EVAL_TIME_LIMIT = 10_000


def get_default_time_limit(spec: EnvSpec, env_kwargs: dict[str, Any], native: bool) -> int | None:
    """
    Return a ``max_episode_steps`` that guarantees that a greedy episode ends, or None if the task has a limit.

    :param native: Whether the task's vectorized implementation is used, if it has one
    """
    # An Atari game registers no limit, but its emulator has one.
    if spec.max_episode_steps or env_kwargs.get("max_episode_steps") or ExperimentManager.is_atari(spec.id):
        return None
    if native and (entry_point := spec.vector_entry_point):
        # No wrapper can truncate a native vector environment, so its constructor must accept the limit
        creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        if "max_episode_steps" not in inspect.signature(creator).parameters:
            return None
    return EVAL_TIME_LIMIT


class MaskedPredictor:
    """A model proxy that applies the action masks of ``env``, and warns at its ``added_time_limit``."""

    def __init__(self, model: BaseAlgorithm, env: VecEnv):
        self._model, self._env, self._lengths = model, env, np.zeros(env.num_envs)
        self._masked = isinstance(model, TwinPolyakPG) and model.uses_masks(env)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def predict(self, observation: Any, episode_start: np.ndarray, **kwargs: Any) -> Any:
        self._lengths = np.where(episode_start, 1, self._lengths + 1)
        if (limit := vars(self._env).get("added_time_limit")) and limit in self._lengths:
            warnings.warn(
                f"Evaluation episodes were truncated at {limit:,} steps, because the task registers no time limit. "
                "To set your own, give --env-kwargs or --eval-env-kwargs max_episode_steps:N.",
                stacklevel=1,
            )
        if self._masked:
            kwargs["action_masks"] = get_action_masks(self._env)
        return self._model.predict(observation, episode_start=episode_start, **kwargs)


class MaskedEvaluationCallback(BaseCallback):
    """Gives a ``MaskedPredictor`` to the ``EvalCallback``, which the zoo places last in training and in tuning."""

    def _on_training_start(self) -> None:
        *_, evaluation = (
            callback for callback in self.locals["callback"].callbacks if isinstance(callback, EvalCallback)
        )
        evaluation.model = MaskedPredictor(self.model, evaluation.eval_env)  # type: ignore[assignment]

    def _on_step(self) -> bool:
        return True
