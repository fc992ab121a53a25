"""The default estimator: scores from real rewards, and a gradient from a trained critic."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import explained_variance

from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.extra_transitions import ExtraTransitions
from sb3_polyak.data.replay_buffer import ReplayBuffer
from sb3_polyak.data.rollout_buffer import make_rollout_buffer
from sb3_polyak.data.scheduler import RolloutConfig
from sb3_polyak.data.step_scheduler import StepScheduler
from sb3_polyak.data.step_table import StepTable, Transitions
from sb3_polyak.functional.scores import Score, compute_paired_scores
from sb3_polyak.functional.statistics import compute_mixture_weights, compute_update_rate
from sb3_polyak.networks.states import States
from sb3_polyak.networks.twin_policies import TwinPolicies
from sb3_polyak.update.bias_correction import BiasModel, compute_credits
from sb3_polyak.update.critic_trainer import CriticTrainer, UpdateSettings
from sb3_polyak.update.env_offsets import EnvOffsets
from sb3_polyak.update.estimator import Estimator, Gradient
from sb3_polyak.update.exploration import compute_entropy_weights, compute_exploration_decay
from sb3_polyak.update.reward_centering import RewardStats
from sb3_polyak.update.rollout_values import RolloutValues, compute_rollout_values
from sb3_polyak.update.td_error_stats import TdErrorStats
from sb3_polyak.update.value_head import ValueHeadTrainer
from sb3_polyak.update.warmup import Warmup


class QEstimator(Estimator):
    """
    A twin's score is the mean of ``r + gamma * V(s') - V(s)`` over its steps, under the leader's values.

    That estimates its advantage over the leader, per step. The gradient is that of the same quantity: the critic's, on
    states from the replay buffer, plus a correction from real returns.
    """

    scheduler: StepScheduler
    replay_buffer: ReplayBuffer
    extra: ExtraTransitions
    _rollout: RolloutValues
    """Set when a rollout is closed."""
    _batch: States
    """The states of the gradient, which ``update_critic`` draws with their ``_noise``."""
    _noise: th.Tensor

    def __init__(
        self, twins: TwinPolicies, rollout_config: RolloutConfig, config: LearnerConfig, rng: np.random.Generator
    ):
        super().__init__(twins, rollout_config, config, rng)
        network, policy = twins.functional_policy, twins.policy
        rollout_buffer = make_rollout_buffer(policy.observation_space, policy.action_space)
        rollout_buffer.update_returns = self._update_returns
        table = StepTable(network.format, network.head)
        self.scheduler = StepScheduler(table, twins.n_policies, rollout_config, config, rollout_buffer)
        self.replay_buffer = ReplayBuffer(network.format, network.device, config)
        self.extra = ExtraTransitions(self.replay_buffer, self.scheduler, config, rng)
        self.initial_std = config.initial_std
        self._value_head, self._warmup = ValueHeadTrainer(network, config), Warmup()
        self.clear()

    def _draw_seed(self) -> int:
        return int(self.rng.integers(np.iinfo(np.int64).max))

    def clear(self) -> None:
        self.scheduler.discard()
        self.replay_buffer.clear()
        self.extra.clear_reward_check()
        self._build_trainer(self._draw_seed(), self.scheduler.rollout_config.replay_ratio)
        self._reward_stats, self._td_error_stats = RewardStats(), TdErrorStats()
        self._env_offsets = EnvOffsets.make_empty(1)
        network = self.twins.functional_policy
        self._bias = BiasModel.make_empty(self.config.n_novelty_features, network.head.n_params, network.device)

    def _build_trainer(self, seed: int, initial_replay_ratio: float | None) -> None:
        ratios = self.scheduler.rollout_config.replay_ratio, initial_replay_ratio
        self.trainer = CriticTrainer(self.twins.functional_policy, self.replay_buffer, self.config, seed, *ratios)
        self.scheduler.growth = self.trainer.critic_config.rollout_growth

    @property
    def is_outdated(self) -> bool:  # type: ignore[override]
        return self.trainer.replay_ratio != self.scheduler.rollout_config.replay_ratio

    def sync_policy(self) -> None:
        network, state = self.twins.functional_policy, self.state_dict()
        self.replay_buffer.to(network.device)
        self._build_trainer(self.scheduler.n_steps, self.trainer.initial_replay_ratio)
        self._value_head = ValueHeadTrainer(network, self.config)
        self.load_state_dict(state)
        if self.scheduler.is_full:
            self._evaluate_rollout()

    def start_warmup(self) -> None:
        self._warmup.begin(self.scheduler.n_steps, self.config.warmup_steps)
        self.trainer.critic.encoder.reload_copies()

    def end_episodes(self) -> None:
        table, n_steps = self.scheduler.table, self.scheduler.n_steps
        if table.length:
            self.replay_buffer.add(table.get_transitions())
            self.scheduler.discard()
        self.replay_buffer.end_sequences(table.n_envs)
        if not self.replay_buffer.size():
            self._warmup.begin(n_steps, min(int(self.config.refill_fraction * n_steps), self.config.warmup_steps))

    @property
    def n_weights(self) -> int:
        return max(super().n_weights, self.trainer.n_weights)

    @property
    def warmup_remaining(self) -> float:  # type: ignore[override]
        return self._warmup.compute_remaining(self.scheduler.n_steps, self.config.frozen_fraction)

    @property
    def exploration_fraction(self) -> float:  # type: ignore[override]
        n_components = self.twins.functional_policy.head.n_components
        return self._exploration_decay * self.config.exploration_fraction / n_components

    @property
    def _exploration_decay(self) -> float:
        n_params = self.twins.functional_policy.head.n_params
        return compute_exploration_decay(self._reward_stats.count, n_params, self.config)

    def _get_seen_transitions(self) -> Transitions:
        transitions, normalize = self.scheduler.table.get_transitions(), self.replay_buffer.normalize
        return transitions._replace(
            observations=normalize(transitions.observations), next_observations=normalize(transitions.next_observations)
        )

    def sample_states(self) -> States:
        network, observations = self.twins.functional_policy, self.scheduler.get_new_rows().ravel()["observations"]
        size = min(network.chunk_size, self.config.max_policy_batch_size)
        sample = observations[self.rng.permutation(len(observations))[:size]]
        return States(network.format.to_tensor(self.replay_buffer.normalize(sample), network.device))

    def get_encoded_states(self) -> States:
        return self._rollout.states.subsample(self.twins.functional_policy.chunk_size)

    def _evaluate_rollout(self) -> Transitions:
        network, transitions = self.twins.functional_policy, self._get_seen_transitions()
        self._rollout = rollout = compute_rollout_values(transitions, network, self.twins.leader_weights, self.trainer)
        weights = map(self.twins.get_weights, range(self.twins.n_policies))
        params = (network.compute_outputs(twin_weights, rollout.states) for twin_weights in weights)
        self._log_probs = th.stack([network.head.compute_log_probs(p, rollout.actions) for p in params]).double()
        acting_indices = self.scheduler.get_acting_indices()
        self._acting_log_probs = np.choose(
            acting_indices, self._log_probs.view(-1, *acting_indices.shape).cpu().numpy()
        )
        return transitions

    def close_rollout(self) -> None:
        buffer, transitions = self.scheduler.rollout_buffer, self._evaluate_rollout()
        buffer.log_probs = self._acting_log_probs.copy()
        buffer.values = self._get_values() + self._reward_stats.compute_potential(self.objective.gamma)
        buffer.gamma, buffer.gae_lambda, _ = self.objective
        buffer.full, buffer.device = True, self.twins.policy.device
        if self.replay_buffer.normalizer is not None:
            buffer.set_observations(transitions.observations)
        self._update_returns()

    def _get_values(self) -> np.ndarray:
        return self._rollout.values.cpu().numpy().reshape(self.scheduler.length, -1)

    def _compute_returns(self, td_lambda: float) -> th.Tensor:
        """From the rollout buffer's rewards, which a callback may have edited or replaced."""
        rewards, gamma = self.scheduler.rollout_buffer.rewards, self.objective.gamma
        centered = self._rollout.center_rewards(rewards, *self._reward_stats.compute_centering(gamma))
        return self._rollout.compute_returns(centered, gamma, td_lambda)

    def _update_returns(self) -> None:
        buffer = self.scheduler.rollout_buffer
        self._advantages = self._compute_returns(self.objective.gae_lambda).cpu().numpy() - self._get_values()
        buffer.returns, buffer.advantages = buffer.values + self._advantages, self._advantages.copy()

    def _get_advantage_edits(self) -> np.ndarray:
        """What callbacks have added to the advantages. It counts in full, in the scores and in the gradient."""
        return self.scheduler.rollout_buffer.advantages - self._advantages

    def accept_buffer_edits(self) -> None:
        buffer, rows = self.scheduler.rollout_buffer, self.scheduler.get_new_rows()
        rewards = np.array(buffer.rewards)
        # The table must stay finite, so that the model can be saved or trained on after the error
        rows["rewards"] = np.where(np.isfinite(rewards), rewards, 0)
        for name, values in (("rewards", rewards), ("advantages", buffer.advantages)):
            if not np.isfinite(values).all():
                raise ValueError(f"The {name} that were written to the rollout buffer hold NaN or infinity.")

    def compute_scores(self) -> list[Score]:
        if self.warmup_remaining == 1:
            return [Score(0.0, 0.0)] * self.twins.n_policies
        samples = self._compute_returns(0.0).cpu().numpy() - self._get_values() + self._get_advantage_edits()
        acting_indices = self.scheduler.get_acting_indices()
        return compute_paired_scores(samples, acting_indices, self.twins.n_policies)

    def update_critic(self) -> dict[str, float]:
        config, rollout, rows = self.config, self._rollout, self.scheduler.get_new_rows()
        returns = self._compute_returns(self.objective.gae_lambda).flatten().cpu().numpy()
        td_errors = self._compute_returns(0.0).flatten() - rollout.action_values
        td_errors += self._compute_bonus_scale() * rollout.bonus
        transitions = self.scheduler.table.get_transitions(self._acting_log_probs.ravel())
        self.replay_buffer.add(transitions)
        self._update_running_stats(rows, td_errors)
        gamma, ratio = self.objective.gamma, self.trainer.critic_config.replay_ratio
        extra_fraction = self.extra.refill(transitions, ratio, gamma, self._reward_stats.compute_potential(gamma))

        batch_size = min(max(rows.size, config.rollout_size), self.twins.functional_policy.chunk_size)
        batch = self._sample_batch(batch_size, extra_fraction)
        value_loss = self._train_critic(rows.size, extra_fraction)
        self._batch = self.twins.functional_policy.encode(batch)
        self.mixed_states = self._batch if extra_fraction else None
        noise = self.rng.standard_normal((batch_size, self.twins.functional_policy.head.n_components), np.float32)
        self._noise = th.as_tensor(noise, device=td_errors.device)
        self._update_bias(td_errors.view(rows.shape))
        n_rollouts, interval = self.scheduler.n_rollouts, config.value_fit_interval
        if n_rollouts % interval == 0 or self._reward_stats.count <= interval * rows.size:
            self._fit_value_head()
        return {
            "explained_variance": explained_variance(self._get_values().ravel(), returns),
            "value_loss": value_loss,
            "td_error_fraction": self._td_error_stats.variance_fraction,
            "bias_correction": self._bias.coefficients.mean().item(),
        }

    def _sample_batch(self, size: int, extra_fraction: float) -> States:
        """The states of the gradient. Extra ones enter the critic's statistics, which ignore a constant input."""
        buffer, scale_recency = self.replay_buffer, self.scheduler.scale_recency
        ages = self.rng.random(size) ** scale_recency(self.config.recency)
        if extra_fraction:
            ages = np.where(self.rng.random(size) < extra_fraction, self.rng.random(size) - 1, ages)
        indices = buffer.get_indices(th.as_tensor(ages, device=buffer.device))
        batch = buffer.get_states(indices)
        if extra_fraction:
            sample = self.twins.functional_policy.encode(batch), buffer.read("actions", indices)
            n_steps = self.scheduler.get_new_rows().size
            self.trainer.critic.update_running_stats(*sample, n_steps, scale_recency(self.config.stats_recency))
        return batch

    def _update_running_stats(self, rows: np.ndarray, td_errors: th.Tensor) -> None:
        config, critic, rollout, stats = self.config, self.trainer.critic, self._rollout, self._reward_stats
        recency = self.scheduler.scale_recency(config.stats_recency)
        stats.update(rows["rewards"], rows["terminated"], recency)
        rate = compute_update_rate(rows.size, stats.count, recency)
        self._td_error_stats.update(td_errors, rollout.action_values, rate, config.noise_window)
        dones = rows["terminated"] | rows["truncated"]
        self._env_offsets = self._env_offsets.add_rollout(rows["rewards"], dones, config)
        offsets = self._env_offsets.compute_offsets(config.significance_margin)
        critic.set_env_offsets(th.as_tensor(offsets / (stats.mean_absolute_deviation or 1.0)))
        sample = th.as_tensor(self.rng.permutation(rows.size)[: self.twins.functional_policy.chunk_size])
        states = rollout.states[sample]
        critic.update_running_stats(states, rollout.actions[sample], rows.size, recency)
        with th.no_grad():
            self.trainer.novelty.update(critic.compute_inputs(states), rows.size, rate)

    def _compute_bonus_scale(self) -> float:
        stats = self._reward_stats
        # A constant reward must leave a gradient, so its rounding error counts as a deviation
        rounding_error = th.finfo(th.float32).eps * abs(stats.mean)
        deviation = self._exploration_decay * stats.mean_absolute_deviation + rounding_error
        # While all rewards have been 0, their units are unknown. Any real reward will outweigh this.
        return self.config.novelty_coef * deviation or th.finfo(th.float32).tiny

    def _get_update_settings(self) -> UpdateSettings[float]:
        config, buffer, noise = self.config, self.replay_buffer, self._td_error_stats.variance_fraction
        reward_offset, termination_offset = self._reward_stats.compute_centering(self.objective.gamma)
        recent_fraction = 1 - (1 - config.recent_fraction) * self.scheduler.forgetting_weight
        recent = th.arange(buffer.end - math.ceil(recent_fraction * buffer.size()), buffer.end, device=buffer.device)
        rewards = buffer.read("rewards", recent) - termination_offset * buffer.read("terminated", recent).double()
        return UpdateSettings(
            self.objective.gamma,
            config.td_lambda * (1 - noise) ** config.noise_exponent,
            reward_offset,
            termination_offset,
            self._compute_bonus_scale(),
            rate_scale=(1 + noise**2 * buffer.size() / config.noise_horizon) ** -0.5,
            recency=self.scheduler.scale_recency(config.recency),
            recent_fraction=recent_fraction,
            reward_extent=(rewards - reward_offset).abs().max().item(),
        )

    def _train_critic(self, n_new_steps: int, extra_fraction: float) -> float:
        twins, network = self.twins, self.twins.functional_policy
        layers = network.input_layers if network.shares_extractor else []
        states = self._rollout.states.subsample(network.chunk_size)
        old_inputs = network.compute_layer_inputs(twins.leader_weights, states, layers) if layers else []
        # While the policy is held back, so is the extractor that it reads
        encoder_rate = 1 - self.warmup_remaining * network.shares_extractor
        settings, seed = self._get_update_settings(), self._draw_seed()
        value_loss = self.trainer.train(n_new_steps, twins.leader_weights, settings, encoder_rate, seed, extra_fraction)
        if network.shares_extractor:
            self._rollout = self._rollout._replace(states=network.encode(self._rollout.states))
            states = self._rollout.states.subsample(network.chunk_size)
            twins.refit_input_layers(old_inputs, network.compute_layer_inputs(twins.leader_weights, states, layers))
        return value_loss

    def _compute_score_gradient(
        self, policy_index: int, states: States, actions: th.Tensor, coefficients: th.Tensor
    ) -> th.Tensor:
        """The gradient of ``sum(coefficients * log pi(actions | states))``."""
        network = self.twins.functional_policy
        # The network runs in single precision, so the reward's units are kept out of it
        scale = coefficients.norm().item() or 1.0
        normalized = (coefficients / scale).float()

        def compute_objective(chunk: slice, params: th.Tensor) -> th.Tensor:
            return normalized[chunk] @ network.head.compute_log_probs(params.float(), actions[chunk])

        return scale * network.compute_gradient(self.twins.get_weights(policy_index), states, compute_objective)[0]

    def _update_bias(self, td_errors: th.Tensor) -> None:
        buffer, config, network = self.replay_buffer, self.config, self.twins.functional_policy
        decay, std = self.objective.gamma * self.objective.gae_lambda, self._td_error_stats.std
        indices, credits = compute_credits(buffer, td_errors, decay, config.bias_trace_length)
        if not (len(indices) and std):
            return
        sample = th.as_tensor(self.rng.permutation(len(indices))[: min(2 * len(self._batch), network.chunk_size)])
        indices, states = indices[sample], network.encode(buffer.get_states(indices[sample]))
        params = network.compute_outputs(self.twins.leader_weights, states).float().requires_grad_()
        with th.enable_grad():
            log_probs = network.head.compute_log_probs(params, buffer.read("actions", indices))
        ratios = (log_probs.detach() - buffer.read("log_probs", indices)).exp().clamp(max=config.max_importance_weight)
        [gradients] = th.autograd.grad(log_probs, params, ratios * (credits[sample] / std).float())
        with th.no_grad():
            features = self.trainer.novelty.compute_features(self.trainer.critic.compute_inputs(states))
        # The model is of advantages. Gradients vanish as a softmax saturates, so one of those would be forgotten.
        scales = network.head.compute_gradient_scales(params.detach())
        self._bias = self._bias.add_samples(features * scales, gradients / scales, config.bias_rate, config.bias_ridge)

    @th.no_grad()
    def _fit_value_head(self) -> None:
        critic, network = self.trainer.critic, self.twins.functional_policy
        params = network.compute_outputs(self.twins.leader_weights, self._batch)
        values = critic.compute_state_values(critic.compute_inputs(self._batch), params)
        self._value_head.fit(self._batch, values + self._reward_stats.compute_potential(self.objective.gamma))

    def compute_gradient(self, policy_index: int) -> Gradient:
        config, critic, network, batch = self.config, self.trainer.critic, self.twins.functional_policy, self._batch
        scale, td_error_std = critic.scale.item(), self._td_error_stats.std
        counts = self._reward_stats.count, network.head.n_params
        weights = compute_entropy_weights(
            self.scheduler.get_new_rows()["rewards"], self._td_error_stats, *counts, config
        )
        entropy_weights = weights._replace(
            relative=weights.relative + self.objective.ent_coef,
            categorical=weights.categorical / scale,
            gaussian=weights.gaussian / scale,
            narrow_gaussian=weights.narrow_gaussian / scale,
        )
        with th.no_grad():
            inputs = critic.compute_inputs(batch)
        bias = self._bias.predict(self.trainer.novelty.compute_features(inputs))
        corrections = td_error_std / scale * bias

        def compute_objective(chunk: slice, params: th.Tensor) -> th.Tensor:
            q_function = critic.make_q_function(inputs[chunk])
            surrogates = network.head.compute_surrogate(q_function, params, self._noise[chunk], entropy_weights)
            scaled = network.head.compute_gradient_scales(params.detach()).square() * corrections[chunk]
            return (surrogates.sum() + network.head.compute_inner_product(params, scaled)) / len(batch)

        vector, frozen_mask = network.compute_gradient(self.twins.get_weights(policy_index), batch, compute_objective)
        vector *= scale
        if self._get_advantage_edits().any():
            vector += self._compute_edit_gradient(policy_index)
        return Gradient(vector * (self.warmup_remaining < 1), frozen_mask, [self._rollout.states, batch])

    def _compute_edit_gradient(self, policy_index: int) -> th.Tensor:
        """The policy gradient of the callbacks' additions to the advantages, on both twins' actions."""
        counts = np.bincount(self.scheduler.get_acting_indices().ravel())
        edits, fractions = (th.as_tensor(a).to(self._log_probs) for a in (self._get_advantage_edits().ravel(), counts))
        weights = compute_mixture_weights(self._log_probs, fractions, policy_index)
        weights /= weights.sum()
        coefficients = weights * (edits - weights @ edits)
        return self._compute_score_gradient(policy_index, self._rollout.states, self._rollout.actions, coefficients)

    def state_dict(self) -> dict[str, Any]:
        return {
            "counters": {name: getattr(self.scheduler, name) for name in ("n_steps", "n_rollouts", "n_episodes")},
            "trainer": self.trainer.state_dict(),
            "value_head": self._value_head.state_dict(),
            "reward_stats": asdict(self._reward_stats),
            "env_offsets": vars(self._env_offsets),
            "td_error_stats": asdict(self._td_error_stats),
            "bias": vars(self._bias),
            "warmup": asdict(self._warmup),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.scheduler).update(state["counters"])
        if (ratio := state["trainer"]["initial_replay_ratio"]) != self.trainer.initial_replay_ratio:
            self._build_trainer(self.scheduler.n_steps, ratio)
        self.trainer.load_state_dict(state["trainer"])
        self._env_offsets = EnvOffsets(**state["env_offsets"])
        self._value_head.load_state_dict(state["value_head"])
        self._reward_stats, self._warmup = RewardStats(**state["reward_stats"]), Warmup(**state["warmup"])
        self._td_error_stats, device = TdErrorStats(**state["td_error_stats"]), self.replay_buffer.device
        self._bias = BiasModel(**{name: tensor.to(device) for name, tensor in state["bias"].items()})
