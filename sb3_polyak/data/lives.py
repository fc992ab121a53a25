"""
Games in which each life is an episode, as under SB3's ``EpisodicLifeEnv``.

A life starts in the state where the previous one ended, so lives are not identically distributed. Only complete games
can be assigned to the twins.
"""

import numpy as np
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.vec_env import VecEnv


def find_envs_with_lives(env: VecEnv) -> list[int]:
    """Return the indices of the environments that are wrapped in ``EpisodicLifeEnv``."""
    try:
        return np.flatnonzero(env.env_is_wrapped(EpisodicLifeEnv)).tolist()
    except (AttributeError, NotImplementedError):
        # PPO accepts a VecEnv that does not implement `env_is_wrapped`
        return []


class GameTracker:
    """
    Distinguishes the end of a game from the loss of a life, by the number of lives at the start of the next episode.

    The wrapper's ``was_real_done`` is unusable, because ``FireResetEnv`` overwrites it during the reset.

    :param env_indices: The environments that have lives. Each is assumed to be at the start of a game.
    """

    def __init__(self, env: VecEnv, env_indices: list[int]):
        lives = env.get_attr("lives", env_indices) if env_indices else []
        self._initial_lives = dict(zip(env_indices, lives, strict=True))

    def get_finished_games(self, env: VecEnv, done_indices: list[int]) -> list[int]:
        """Return the ``done_indices`` whose environments start a new game. One without lives always does."""
        if not self._initial_lives:
            return done_indices
        return [index for index in done_indices if self._detect_new_game(env, index)]

    def _detect_new_game(self, env: VecEnv, env_index: int) -> bool:
        if env_index not in self._initial_lives:
            return True
        [lives] = env.get_attr("lives", [env_index])
        is_new_game = lives >= self._initial_lives[env_index]
        if is_new_game:
            self._initial_lives[env_index] = lives
        return is_new_game
