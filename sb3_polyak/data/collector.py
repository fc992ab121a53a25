"""One vector step: from the environments' states to actions, and from their results to the table."""

from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_polyak.callback_locals import Lazy
from sb3_polyak.config import LearnerConfig
from sb3_polyak.data import env_checks
from sb3_polyak.data.action_sampler import ActionSampler
from sb3_polyak.data.lives import GameTracker, find_envs_with_lives
from sb3_polyak.data.scheduler import RolloutScheduler
from sb3_polyak.data.step_scheduler import StepScheduler
from sb3_polyak.history import ObservationAugmenter, get_history
from sb3_polyak.networks.introspection import overrides_method
from sb3_polyak.networks.states import States
from sb3_polyak.networks.twin_policies import TwinPolicies
from sb3_polyak.observations import ObservationFormat
from sb3_polyak.threads import limit_threads


class Collector:
    """Throughout, ``step`` is the count that an error about the environment's values reports."""

    observations: np.ndarray
    """The present observations, packed, as the policy sees them."""
    observation_normalizer: VecNormalize | None = None
    """If set, the table holds raw observations, which this normalizes."""

    def __init__(
        self, twins: TwinPolicies, scheduler: RolloutScheduler, config: LearnerConfig, rng: np.random.Generator
    ):
        self._twins, self._scheduler, self._table = twins, scheduler, scheduler.table
        self._network = twins.functional_policy
        self.sampler = ActionSampler(twins, config, rng)
        history = get_history(twins.policy)
        self._augmenter = ObservationAugmenter(history) if history else None
        self._env_format = ObservationFormat(history.space) if history else self._table.format
        self._reward_totals: np.ndarray | float = 0.0
        self._n_rewarded_steps = 0
        if isinstance(scheduler, StepScheduler):
            scheduler.rollout_buffer.evaluate_rows = partial(self._evaluate_rows, scheduler)

    def connect(self, env: VecEnv, normalizer: VecNormalize | None, has_masks: bool, sde_sample_freq: int) -> None:
        """:param normalizer: The ``VecNormalize`` among the environment's wrappers, if any"""
        self._env, self._normalizer = env, normalizer
        self._has_masks, self._sde_sample_freq = has_masks, sde_sample_freq
        # SB3 itself adds this wrapper around an environment of images
        outermost = env.venv if isinstance(env, VecTransposeImage) else env
        self._reward_normalizer = normalizer if normalizer is outermost else None
        # History features are of what `predict` would be given, so they are stored as they were seen
        stores_raw = normalizer is env and self._scheduler.is_off_policy and not self._augmenter
        self.observation_normalizer = normalizer if stores_raw else None
        self._games = GameTracker(env, [] if self._scheduler.is_off_policy else find_envs_with_lives(env))
        self.pop_mean_reward()

    def _observe(
        self, observations: Any, step: int, last_step: tuple[np.ndarray, np.ndarray] | None = None
    ) -> np.ndarray:
        """
        Set ``observations``, and return them in the form for the table.

        :param last_step: Its flat actions and its ``dones``; None after a reset
        """
        packed = env_checks.read_observations(self._env_format, observations, step, self._normalizer)
        if self._augmenter and last_step is None:
            packed = self._augmenter.augment_initial(packed)
        elif self._augmenter and last_step is not None:
            actions, dones = last_step
            packed = self._augmenter.augment(packed, self.observations, actions, np.logical_not(dones))
        self.observations, normalizer = packed, self.observation_normalizer
        return packed if normalizer is None else self._table.format.pack(normalizer.get_original_obs())

    def restart(self, observations: Any, step: int) -> None:
        """Start an episode in every environment."""
        self._table.restart(self._observe(observations, step), self._has_masks)
        self._scheduler.restart()
        self.sampler.noise.restart(self._table.n_envs)

    def resume(self) -> None:
        """Continue from the table's present states."""
        self.observations = self._normalize(self._table.present["observations"].copy())

    def _normalize(self, observations: np.ndarray) -> np.ndarray:
        """The table's observations as the policy would get them now."""
        observation_format, normalizer = self._table.format, self.observation_normalizer
        if normalizer is None:
            return observations
        return observation_format.pack(normalizer.normalize_obs(observation_format.unpack(observations)))

    def read_masks(self, step: int) -> np.ndarray | None:
        """Get and store the present states' legal actions, if the environment has masks."""
        if not self._has_masks:
            return None
        layout, stored = self._twins.functional_policy.layout, self._table.present["masks"]
        masks = env_checks.read_masks(self._env, layout.choice_sizes, step)
        # The table has a column for each distribution parameter, and those of continuous components are never masked
        stored[:, : layout.n_logits], stored[:, layout.n_logits :] = masks, True
        return masks

    def sample_actions(self, is_first_step: bool) -> np.ndarray:
        """:param is_first_step: Whether the weights may have changed since the last call"""
        scheduler, sampler = self._scheduler, self.sampler
        # A callback may have assigned another policy since the last step
        if is_first_step or self._network is not self._twins.functional_policy:
            self._network = self._twins.functional_policy
            sampler.load_weights()
        if scheduler.assign_policies(self._twins.leader_index) or is_first_step:
            sampler.assign_policies(scheduler.policy_indices)
        masks = self._table.present["masks"] if self._has_masks else None
        actions = sampler.sample(self.observations, masks, self._get_sde_resets)
        self._table.present["is_exploratory"] = sampler.noise.is_exploratory
        return actions

    def _get_sde_resets(self) -> np.ndarray:
        table, frequency = self._table, self._sde_sample_freq
        is_new_rollout = self._scheduler.is_off_policy and table.length == 0
        return (table.present["episode_steps"] == 0) | is_new_rollout | (frequency > 0 and table.time % frequency == 0)

    def get_lazy_tensors(self, actions: np.ndarray) -> dict[str, Lazy]:
        """PPO's ``obs_tensor``, ``values`` and ``log_probs`` for the sampled actions. Only callbacks read them."""
        network, sampler = self._network, self.sampler
        return {
            "obs_tensor": Lazy(network.format.to_tensor, self.observations, network.device),
            "values": Lazy(self.compute_values, self.observations, sampler.states),
            "log_probs": Lazy(self._compute_log_probs, sampler.params, actions),
        }

    @th.no_grad()
    def compute_values(self, observations: np.ndarray, states: States | None = None) -> th.Tensor:
        """:param states: The same observations, if they have been encoded"""
        network, policy = self._network, self._network.policy
        with limit_threads(network.n_weights):
            if states is None or states.features is None or overrides_method(policy, "predict_values"):
                return policy.predict_values(network.format.to_tensor(observations, network.device))
            return policy.value_net(policy.mlp_extractor.forward_critic(states.features))

    def _compute_log_probs(self, params: np.ndarray | th.Tensor, actions: np.ndarray) -> th.Tensor:
        head, device = self._network.head, self._network.device
        return head.compute_log_probs(th.as_tensor(params, device=device).float(), th.as_tensor(actions, device=device))

    def _evaluate_rows(self, scheduler: StepScheduler, rows: np.ndarray, start: int) -> tuple[np.ndarray, np.ndarray]:
        """The values and the acting twins' log-probabilities of the rollout's vector steps from ``start`` on."""
        network, results = self._twins.functional_policy, np.zeros((2, *rows.shape))
        # There are no acting indices once the rollout has been discarded
        for index, (row, acting_indices) in enumerate(zip(rows, scheduler.get_acting_indices()[start:], strict=False)):
            observations, actions = self._normalize(row["observations"]), row["actions"].copy()
            masks = th.as_tensor(row["masks"].copy(), device=network.device) if row["masks"].size else None
            states = network.encode(States(network.format.to_tensor(observations, network.device), masks))
            weights = map(self._twins.get_weights, range(self._twins.n_policies))
            log_probs = [self._compute_log_probs(network.compute_outputs(w, states), actions) for w in weights]
            results[0, index] = self.compute_values(observations, states).float().cpu().numpy().ravel()
            results[1, index] = np.choose(acting_indices, th.stack(log_probs).cpu().numpy())
        return results[0], results[1]

    def record(self, samples: np.ndarray, flat_actions: np.ndarray, results: VecEnvStepReturn, step: int) -> list[int]:
        """
        Store a vector step. Return the indices of the environments whose episodes ended.

        :param flat_actions: The samples as elements of the policy's action space
        """
        new_obs, rewards, dones, infos = results
        previous, done_indices = self.observations, np.asarray(dones).nonzero()[0].tolist()
        observations, terminal = self._observe(new_obs, step, (flat_actions, dones)), {}
        if done_indices:
            arguments = self._env_format, done_indices, infos, step, self.observation_normalizer
            terminal = env_checks.read_terminal_observations(*arguments)
        if self._augmenter:
            augment, is_continuing = self._augmenter.augment, np.ones(1, bool)
            terminal = {
                i: augment(last, previous[[i]], flat_actions[[i]], is_continuing) for i, last in terminal.items()
            }
        rewards = env_checks.read_rewards(rewards, step, self._reward_normalizer)
        self._table.record(samples, rewards, dones, terminal, observations)
        self._scheduler.record_step(self._games.get_finished_games(self._env, done_indices))
        self._reward_totals, self._n_rewarded_steps = self._reward_totals + rewards, self._n_rewarded_steps + 1
        return done_indices

    def pop_mean_reward(self) -> float | None:
        """The mean reward per step since the last call, or None if there has been no step."""
        mean = float(np.mean(self._reward_totals)) / self._n_rewarded_steps if self._n_rewarded_steps else None
        self._reward_totals, self._n_rewarded_steps = 0.0, 0
        return mean

    def state_dict(self) -> dict[str, Any]:
        """The exploration noise of the episodes in progress."""
        sde_noise = self.sampler.sde_noise
        return {"noise": self.sampler.noise.state_dict(), "sde_noise": sde_noise}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sampler.noise.load_state_dict(state["noise"])
        self.sampler.sde_noise = state["sde_noise"]
