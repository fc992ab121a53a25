"""The paper's estimator."""

from typing import Any

import numpy as np
import torch as th

from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.episode_buffer import Episodes
from sb3_polyak.data.episode_scheduler import EpisodeScheduler
from sb3_polyak.data.scheduler import RolloutConfig
from sb3_polyak.data.step_table import StepTable
from sb3_polyak.functional.episodes import compute_episode_sums, compute_gpomdp_weights, compute_objective_terms
from sb3_polyak.functional.scores import Score, compute_mean_score
from sb3_polyak.networks.states import States
from sb3_polyak.networks.twin_policies import TwinPolicies
from sb3_polyak.update.estimator import Estimator, Gradient


class GpomdpEstimator(Estimator):
    """The discounted return with its entropy term, and GPOMDP on each twin's own whole episodes."""

    scheduler: EpisodeScheduler

    def __init__(
        self, twins: TwinPolicies, rollout_config: RolloutConfig, config: LearnerConfig, rng: np.random.Generator
    ):
        super().__init__(twins, rollout_config, config, rng)
        table = StepTable(twins.functional_policy.format, twins.functional_policy.head)
        self.scheduler = EpisodeScheduler(table, twins.n_policies, rollout_config, config)

    def _get_states(self, rows: np.ndarray) -> States:
        network = self.twins.functional_policy
        masks = th.as_tensor(rows["masks"].copy(), device=network.device) if rows["masks"].size else None
        return States(network.format.to_tensor(rows["observations"], network.device), masks)

    def sample_states(self) -> States:
        rows = self.scheduler.get_new_rows()[:, 0]
        return self._get_states(self.rng.permutation(rows)[: self.twins.functional_policy.chunk_size])

    def close_rollout(self) -> None:
        self.scheduler.open()

    def _compute_entropies(self, policy_index: int, episodes: Episodes) -> np.ndarray:
        if not self.objective.ent_coef:
            return np.zeros(episodes.n_steps)
        network = self.twins.functional_policy
        params = network.compute_outputs(self.twins.get_weights(policy_index), self._get_states(episodes.rows))
        return network.head.compute_entropies(params.double()).cpu().numpy()

    def compute_scores(self) -> list[Score]:
        batches = [buffer.get_scored_episodes() for buffer in self.scheduler.buffers]
        return [self.compute_score(index, episodes) for index, episodes in enumerate(batches)]

    def compute_score(self, policy_index: int, episodes: Episodes) -> Score:
        gamma, _, alpha = self.objective
        entropies = self._compute_entropies(policy_index, episodes)
        terms = compute_objective_terms(episodes.rewards, entropies, episodes.lengths, gamma, alpha)
        return compute_mean_score(compute_episode_sums(terms, episodes.lengths))

    def compute_weights(self, policy_index: int, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """The weights of each step's ``grad log pi``, and of its ``grad H``."""
        gamma, _, alpha = self.objective
        entropies = self._compute_entropies(policy_index, episodes)
        return compute_gpomdp_weights(episodes.rewards, entropies, episodes.lengths, gamma, alpha)

    def update_critic(self) -> dict[str, float]:
        scheduler = self.scheduler
        metrics = {"unused_share": 1 - scheduler.count_used_steps() / scheduler.n_steps}
        for index, buffer in enumerate(scheduler.buffers if scheduler.n_policies > 1 else ()):
            metrics[f"twin_{index}_return"] = float(buffer.get_scored_episodes().returns.mean())
        return metrics

    def compute_gradient(self, policy_index: int) -> Gradient:
        network, episodes = self.twins.functional_policy, self.scheduler.buffers[policy_index].get_scored_episodes()
        rows, head = episodes.rows, network.head
        states, actions = self._get_states(rows), th.as_tensor(rows["actions"].copy(), device=network.device)
        coefficients = th.as_tensor(np.array(self.compute_weights(policy_index, episodes)), device=network.device)
        # The network runs in single precision, so the reward's units are kept out of it
        scale = coefficients.abs().max().item() or 1.0
        log_prob_weights, entropy_weights = coefficients / scale

        def compute_surrogate(chunk: slice, params: th.Tensor) -> th.Tensor:
            surrogate = log_prob_weights[chunk] @ head.compute_log_probs(params.double(), actions[chunk])
            return surrogate + entropy_weights[chunk] @ head.compute_entropies(params.double())

        vector, frozen_mask = network.compute_gradient(self.twins.get_weights(policy_index), states, compute_surrogate)
        return Gradient(scale * vector, frozen_mask, [states])

    def clear(self) -> None:
        self.scheduler.discard()

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self.scheduler, name) for name in ("n_steps", "n_rollouts", "n_used_steps")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.scheduler).update(state)
