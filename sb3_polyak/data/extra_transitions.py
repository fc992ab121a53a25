"""Off-policy transitions that no twin collected: relabeled goals and demonstrations."""

from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_polyak.config import LearnerConfig
from sb3_polyak.data import hindsight
from sb3_polyak.data.replay_buffer import ReplayBuffer
from sb3_polyak.data.step_scheduler import StepScheduler
from sb3_polyak.data.step_table import Transitions, concatenate_transitions
from sb3_polyak.errors import warn_caller
from sb3_polyak.functional.returns import compute_typical_value


class ExtraTransitions:
    """Draws the replay buffer's extra transitions anew in each iteration, so no relabeled goal is ever stored."""

    def __init__(self, buffer: ReplayBuffer, scheduler: StepScheduler, config: LearnerConfig, rng: np.random.Generator):
        self._buffer, self._scheduler, self._config, self._rng = buffer, scheduler, config, rng
        self.demonstrations: Transitions | None = None
        self._added_at = 0
        """The step count when the last demonstrations were added."""
        self.goal_env: VecEnv | None = None
        """The environment, while its goals are relabeled."""
        self.clear_reward_check()

    def clear_reward_check(self) -> None:
        self._check: hindsight.RewardCheck | None = None
        self._has_failed = False

    def connect(self, goal_env: VecEnv | None, obstacle: str | None) -> None:
        """
        :param goal_env: The environment, if its goals are to be relabeled
        :param obstacle: What prevents that, if anything
        """
        self.goal_env = None if self._has_failed else goal_env
        if self.goal_env is None:
            self._check = None
        elif obstacle:
            self._stop_relabeling(obstacle)

    def _stop_relabeling(self, cause: str) -> None:
        self.goal_env, self._check, self._has_failed = None, None, True
        warn_caller(f"Goals are not relabeled: {cause}. Pass `relabel_goals=False` to train without this check.")

    def record_terminal_observations(self, done_indices: list[int], infos: list[dict]) -> None:
        """Keep the last step's terminal observations after a termination too: they hold the achieved goals."""
        table, normalizer = self._scheduler.table, self._buffer.normalizer
        for index in done_indices if self.goal_env is not None else ():
            if (observation := infos[index].get("terminal_observation")) is not None:
                packed = table.format.pack_list(
                    [normalizer.unnormalize_obs(observation) if normalizer else observation]
                )
                if not table.format.find_invalid_value(packed):
                    table.terminal_observations.setdefault((table.time - 1, index), packed)

    def add_demonstrations(self, transitions: Transitions) -> None:
        earlier = [] if self.demonstrations is None else [self.demonstrations]
        self.demonstrations, self._added_at = concatenate_transitions([*earlier, transitions]), self._scheduler.n_steps

    def refill(self, rollout: Transitions, replay_ratio: float, gamma: float, policy_value: float) -> float:
        """
        Return the fraction of samples that should be extra ones. ``rollout`` has just been added to the buffer.

        :param policy_value: The typical value of the twins' recent steps. Demonstrations of a lower one are left out,
            since their failures would set the scales of the critic's inputs and targets.
        """
        config, parts, fraction = self._config, [], 0.0
        max_size = min(config.max_extra_size, config.max_rollout_values / self._scheduler.table.format.size)
        n_samples = min(replay_ratio * len(rollout.rewards), max_size)
        if self.goal_env is not None:
            try:
                parts.append(self._sample_relabeled(self.goal_env, rollout, config.hindsight_fraction * n_samples))
                fraction = config.hindsight_fraction
            except hindsight.RelabelingError as error:
                self._stop_relabeling(str(error))
        steps = self.demonstrations
        if steps and compute_typical_value(steps.rewards.mean(), steps.terminated.mean(), gamma) >= policy_value:
            weight = len(steps.rewards) + config.demonstration_horizon
            decay = weight / (weight + max(self._scheduler.n_steps - self._added_at, 0))
            demonstration_fraction = (1 - fraction) * config.demonstration_fraction * decay
            # The extra transitions are sampled uniformly, so the parts' sizes must be in proportion to their fractions
            n_samples = len(parts[0].rewards) / fraction if parts else n_samples
            parts.append(self._sample_demonstrations(steps, demonstration_fraction * n_samples))
            fraction += demonstration_fraction
        if parts:
            self._buffer.set_extra(concatenate_transitions(parts))
        return fraction

    def _sample_relabeled(self, env: VecEnv, rollout: Transitions, n_samples: float) -> Transitions:
        buffer, config, compute_rewards = self._buffer, self._config, partial(hindsight.compute_goal_rewards, env)
        check = self._check or hindsight.RewardCheck(buffer.end - len(rollout.rewards))
        self._check = check.add_rewards(rollout.rewards, compute_rewards(rollout), config.reward_tolerance)
        checked = th.arange(max(check.start, buffer.start), buffer.end, device=buffer.device)
        threshold = hindsight.compute_terminal_reward(
            buffer.read("rewards", checked), buffer.read("terminated", checked)
        )
        ages = self._rng.random(1 + int(n_samples / config.hindsight_length))
        positions = (len(checked) * ages ** self._scheduler.scale_recency(config.recency)).astype(np.int64)
        first_indices = checked[th.from_numpy(-1 - positions)]
        transitions, goals = hindsight.sample_future_goals(buffer, first_indices, self._rng, config)
        return hindsight.relabel_transitions(transitions, goals, compute_rewards, threshold)

    def _sample_demonstrations(self, demonstrations: Transitions, n_samples: float) -> Transitions:
        length, size = self._config.sequence_length, len(demonstrations.rewards)
        indices = (self._rng.integers(size, size=(1 + int(n_samples / length), 1)) + np.arange(length)) % size
        sample = Transitions(*(field[indices.ravel()] for field in demonstrations))
        sample.strides[length - 1 :: length] = 0
        n_columns = None if self._buffer.has_masks else 0
        return sample._replace(masks=sample.masks[:, :n_columns], next_masks=sample.next_masks[:, :n_columns])

    def state_dict(self) -> dict[str, Any]:
        return {
            "demonstrations": self.demonstrations and self.demonstrations._asdict(),
            "added_at": self._added_at,
            "reward_check": self._check and asdict(self._check),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Demonstrations are only replaced if ``state``, which may be empty, has some."""
        self._check = hindsight.RewardCheck(**state["reward_check"]) if state.get("reward_check") else None
        if state.get("demonstrations"):
            self.demonstrations, self._added_at = Transitions(**state["demonstrations"]), state["added_at"]
