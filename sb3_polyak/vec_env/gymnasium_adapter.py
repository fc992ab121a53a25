"""Gymnasium vector environments as a ``VecEnv``, in any autoreset mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from sb3_polyak.vec_env.base import BatchedVecEnv
from sb3_polyak.vec_env.batches import Info, copy_obs, select_envs, split_infos
from sb3_polyak.vec_env.wrappers import check_wrappers, inherits_step_and_reset, list_wrappers, restart_wrappers


class GymnasiumVecEnv(BatchedVecEnv):
    """
    A Gymnasium vector environment as a ``VecEnv``.

    In next-step mode, the step after the end of an episode ignores the action and only resets. A ``VecEnv`` has no
    way to skip that step, so the adapter resets the environment immediately, and the autoreset is never triggered.

    :param env: The vector environment, wrapped or not
    :raises ValueError: If its environments cannot be reset individually
    """

    def __init__(self, env: VectorEnv):
        self.autoreset_mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._wrappers = list_wrappers(env)
        if self.autoreset_mode is AutoresetMode.NEXT_STEP:
            _check_partial_reset_support(env.unwrapped)
        if self.autoreset_mode is not AutoresetMode.SAME_STEP:
            check_wrappers(self._wrappers)
        super().__init__(env)

    def _begin_next_episodes(self, env_indices: np.ndarray, obs: Any, infos: list[Info]) -> None:
        if self.autoreset_mode is not AutoresetMode.SAME_STEP:
            super()._begin_next_episodes(env_indices, obs, infos)
            return
        # The environments are already reset. Gymnasium nests the step's info in the reset's; SB3 separates them.
        for env_index in env_indices.tolist():
            reset_info = self.reset_infos[env_index] = infos[env_index]
            infos[env_index] = dict(reset_info.pop("final_info", {}))
            infos[env_index]["terminal_observation"] = copy_obs(self.observation_space, reset_info.pop("final_obs"))
            if "episode" in reset_info:  # from the vector wrapper `RecordEpisodeStatistics`
                infos[env_index].setdefault("episode", reset_info.pop("episode"))

    def _restart(self, env_indices: np.ndarray) -> tuple[Any, list[Info]]:
        base = self.env.unwrapped
        if isinstance(base, CartPoleVectorEnv) and inherits_step_and_reset(base, CartPoleVectorEnv):
            obs, infos = _restart_cartpole(base, env_indices)
        else:
            obs, infos = _restart_with_mask(base, env_indices)
        return select_envs(restart_wrappers(self._wrappers, env_indices, obs), env_indices), infos


def _restart_with_mask(env: VectorEnv, env_indices: np.ndarray) -> tuple[Any, list[Info]]:
    """Reset ``env_indices`` with ``reset_mask``. Return all observations, and the infos of ``env_indices``."""
    mask = np.zeros(env.num_envs, dtype=bool)
    mask[env_indices] = True
    with _omit_empty_reset_arguments(env):
        obs, batched_infos = env.reset(options={"reset_mask": mask})
    infos = split_infos(batched_infos, env.num_envs)
    return obs, [infos[env_index] for env_index in env_indices]


@contextmanager
def _omit_empty_reset_arguments(env: VectorEnv) -> Iterator[None]:
    """
    Call the environments' plain ``reset()``, as in the autoresets of SB3 and Gymnasium.

    Sync and Async remove the mask from `options` and pass on the empty dict, which an environment may not accept.
    """
    if not isinstance(env, SyncVectorEnv | AsyncVectorEnv):
        yield
        return
    name = "envs" if isinstance(env, SyncVectorEnv) else "parent_pipes"
    targets = getattr(env, name)
    setattr(env, name, [_ResetProxy(target) for target in targets])
    try:
        yield
    finally:
        setattr(env, name, targets)


class _ResetProxy:
    """A proxy for an environment, or for the pipe to its worker, that omits the empty arguments of a reset."""

    def __init__(self, target: Any):
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def reset(self, **kwargs: Any) -> Any:
        return self._target.reset(**self._drop_empty(kwargs))

    def send(self, message: tuple[str, Any]) -> None:
        command, data = message
        self._target.send((command, self._drop_empty(data)) if command == "reset" else message)

    @staticmethod
    def _drop_empty(kwargs: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in kwargs.items() if value not in (None, {})}


def _restart_cartpole(env: Any, env_indices: np.ndarray) -> tuple[Any, list[Info]]:
    """Apply the native CartPole's autoreset immediately. Its ``reset`` ignores the mask."""
    env.state[:, env_indices] = env.np_random.uniform(env.low, env.high, size=(4, len(env_indices)))
    env.steps[env_indices] = 0
    env.prev_done[env_indices] = False
    return env.state.T.astype(np.float32), [{} for _ in range(len(env_indices))]


def _check_partial_reset_support(env: VectorEnv) -> None:
    if isinstance(env, AsyncVectorEnv) and not env.shared_memory:
        raise ValueError(
            "With shared_memory=False, a next-step AsyncVectorEnv spends a step on its autoreset even after a reset. "
            "Build it with shared_memory=True or with autoreset_mode=AutoresetMode.SAME_STEP."
        )
    if not (isinstance(env, SyncVectorEnv | AsyncVectorEnv) or inherits_step_and_reset(env, CartPoleVectorEnv)):
        raise ValueError(
            f"{type(env).__name__} resets on the next step, so its environments cannot be reset individually. "
            "Use vectorization_mode='sync', or an implementation whose metadata['autoreset_mode'] is SAME_STEP, "
            "or DISABLED with support for options['reset_mask']."
        )
