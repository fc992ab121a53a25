"""The action-value network, with the normalization of its inputs and of its targets."""

import math
from typing import Any, NamedTuple

import torch as th
from torch import nn

from sb3_polyak.config import LearnerConfig
from sb3_polyak.functional.statistics import merge_moments
from sb3_polyak.networks.action_heads import ActionHead, QFunction
from sb3_polyak.networks.encoder import Encoder
from sb3_polyak.networks.q_network import QNetwork, compute_outputs
from sb3_polyak.networks.running_stats import RunningStats
from sb3_polyak.networks.states import States


class CriticConfig(NamedTuple):
    """The critic's size and training cost."""

    width: int
    replay_ratio: float
    batch_size: int
    learning_rate: float
    rollout_growth: float


def compute_critic_config(task_size: int, replay_ratio: float | None, config: LearnerConfig) -> CriticConfig:
    """
    Smooth functions of the task's size and of the replay ratio, rounded to multiples of ``sequence_length``.

    :param task_size: The values in a flattened observation, plus the action's components or options
    :param replay_ratio: The user's, or None for the default of that size
    """
    smallness = 1 / (1 + (task_size / config.small_task_size) ** 2)
    small = 1 - 0.5 * smallness
    large = config.large_task_factor + (1 - config.large_task_factor) / (1 + (task_size / config.large_task_size) ** 2)
    default_ratio = small**2 * large * config.replay_ratio
    ratio = default_ratio if replay_ratio is None else replay_ratio
    # More samples support a wider network, which needs larger batches and a smaller learning rate
    growth, unit = (ratio / default_ratio) ** config.critic_growth_exponent, config.sequence_length
    return CriticConfig(
        width=unit * round(small * growth * config.critic_width / unit),
        replay_ratio=ratio,
        batch_size=unit * round(math.sqrt(large) * growth * config.batch_size / unit),
        learning_rate=math.sqrt(math.sqrt(large)) / small / growth * config.learning_rate,
        rollout_growth=config.rollout_growth + smallness**2 * config.small_task_growth * min(default_ratio / ratio, 1),
    )


class Critic:
    """
    The leader's ``Q(s, a)``, relative to the reward centering's potential.

    The network's outputs are a state value, the head's value outputs, and for ``Box`` actions auxiliary predictions.
    ``mean + scale * output`` has the reward's units. When those statistics change, the output layer is rescaled so that
    predictions do not (PopArt). Predictions come from the target network. Every tensor is updated in place.

    Besides the features it reads the step within the episode and the environment's reward offset. No action changes
    those, so they leave the policy gradient unbiased, and they explain variance that the observation may not.
    """

    def __init__(
        self, encoder: Encoder, head: ActionHead, width: int, config: LearnerConfig, generator: th.Generator
    ) -> None:
        self.encoder, self.head, self._config = encoder, head, config
        device, self.n_features = encoder.learned_mask.device, len(encoder.learned_mask)
        self.feature_stats = RunningStats(nn.functional.pad(encoder.learned_mask, (0, 1)), config)
        self.action_stats = RunningStats(th.zeros(head.n_critic_inputs, dtype=th.bool, device=device), config)
        self.env_offsets = th.zeros(1, device=device)
        self.n_value_outputs = 1 + head.n_critic_outputs
        self.n_auxiliary_outputs = self.n_features + 1 if head.n_critic_inputs else 0
        n_inputs = self.n_features + 2 + head.n_critic_inputs
        self.network = QNetwork(n_inputs, width, self.n_value_outputs + self.n_auxiliary_outputs)
        self.online_weights = self.network.make_weights(generator).to(device)
        self.target_weights = self.online_weights.clone()
        self.mean, self.scale = (th.zeros((), dtype=th.float64, device=device) for _ in range(2))

    def _get_raw_inputs(self, states: States) -> th.Tensor:
        """The features, the step within the episode, and the environment's offset, which is not to be standardized."""
        assert states.context is not None
        env_indices, steps = states.context.chunk(2, dim=1)
        offsets = self.env_offsets[env_indices % len(self.env_offsets)]
        progress = steps / (steps + self._config.episode_step_scale)
        return th.cat([self.encoder.compute_inputs(states), progress, offsets], dim=1)

    def compute_inputs(self, states: States) -> th.Tensor:
        """The standardized inputs for one chunk of states. The first ``n_features`` are the encoder's."""
        inputs = self._get_raw_inputs(states)
        self.feature_stats.standardize_(inputs[:, :-1])
        return inputs

    @th.no_grad()
    def update_running_stats(
        self, states: States, actions: th.Tensor, n_steps: int, recency: float | None = None
    ) -> None:
        """:param n_steps: How many new steps this sample stands for"""
        self.feature_stats.update(self._get_raw_inputs(states)[:, :-1], n_steps, recency)
        if (action_inputs := self.head.get_critic_inputs(actions)) is not None:
            self.action_stats.update(action_inputs, n_steps, recency)

    def set_env_offsets(self, offsets: th.Tensor) -> None:
        """:param offsets: Each environment's mean reward minus that of all, in mean absolute deviations"""
        if offsets.shape != self.env_offsets.shape:
            self.env_offsets = self.env_offsets.new_empty(offsets.shape)
        self.env_offsets.copy_(offsets)

    def append_actions(self, inputs: th.Tensor, action_inputs: th.Tensor | None) -> th.Tensor:
        """The network's full input. ``action_inputs`` may have further leading dimensions."""
        if action_inputs is None:
            return inputs
        standardized = self.action_stats.standardize_(action_inputs.clone())
        return th.cat([inputs.expand(*action_inputs.shape[:-1], -1), standardized], dim=-1)

    def _compute_target_outputs(self, inputs: th.Tensor) -> th.Tensor:
        *hidden, output_layer = self.network.split_weights(self.target_weights)
        return compute_outputs([*hidden, [tensor[: self.n_value_outputs] for tensor in output_layer]], inputs)[0]

    def make_q_function(self, inputs: th.Tensor) -> QFunction:
        """The head's normalized value outputs in these states."""
        return lambda action_inputs: self._compute_target_outputs(self.append_actions(inputs, action_inputs))[..., 1:]

    def compute_action_values(self, inputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        outputs = self.make_q_function(inputs)(self.head.get_critic_inputs(actions))
        return self.mean + self.scale * self.head.compute_action_values(outputs, actions).double()

    def compute_state_values(
        self,
        inputs: th.Tensor,
        params: th.Tensor,
        noise: th.Tensor | None = None,
        has_unknown_mask: th.Tensor | None = None,
    ) -> th.Tensor:
        """
        ``E[Q(s, a)]`` under the distribution ``params``.

        :param noise: For a Gaussian, a standard normal sample. Without it, the mean action is valued.
        :param has_unknown_mask: Where the legal actions are unknown, as after a truncation. These states get the state
            value output, which has only been trained on legal actions.
        """

        def compute_q(action_inputs: th.Tensor | None) -> th.Tensor:
            outputs = self._compute_target_outputs(self.append_actions(inputs, action_inputs))
            if has_unknown_mask is not None:
                outputs[:, 1] = th.where(has_unknown_mask, outputs[:, 0], outputs[:, 1])
                outputs[:, 2:] *= ~has_unknown_mask[:, None]
            return outputs[:, 1:]

        return self.mean + self.scale * self.head.compute_state_values(compute_q, params, noise).double()

    def update_popart(self, target_mean: th.Tensor, target_variance: th.Tensor, min_scale: th.Tensor) -> None:
        """Move ``mean`` and ``scale`` toward a batch's statistics, and keep the predictions as they are."""
        rate = th.where(self.scale > 0, self._config.popart_rate, 1.0).double()
        mean, variance = merge_moments(self.mean, self.scale.square(), target_mean, target_variance, rate)
        scale = th.maximum(variance.sqrt(), min_scale)
        ratio, shift = self.scale / scale, (self.scale > 0) * (self.mean - mean) / scale
        layers = [self.network.split_weights(weights)[-1] for weights in (self.online_weights, self.target_weights)]
        norm = layers[0][0][1 : self.n_value_outputs].norm(dim=1).amax()
        ratio = th.minimum(ratio, (self._config.max_output_norm / norm).clamp(min=1))
        for matrix, bias in layers:
            matrix[: self.n_value_outputs].mul_(ratio)
            bias[: self.n_value_outputs].mul_(ratio)
            bias[:2].add_(shift)
        self.mean.copy_(mean)
        self.scale.copy_(scale)

    def _get_tensors(self) -> dict[str, th.Tensor]:
        tensors = {name: getattr(self, name) for name in ("online_weights", "target_weights", "mean", "scale")}
        return tensors | self.encoder.get_copied_parameters()

    def state_dict(self) -> dict[str, Any]:
        return {
            "tensors": {name: tensor.detach().clone() for name, tensor in self._get_tensors().items()},
            "env_offsets": self.env_offsets.clone(),
            "feature_stats": self.feature_stats.state_dict(),
            "action_stats": self.action_stats.state_dict(),
        }

    def is_compatible(self, state: dict[str, Any]) -> bool:
        """Whether ``state`` is of a critic with these shapes. Newly frozen or unfrozen copies make no difference."""
        saved = state["tensors"]
        return all(saved[name].shape == tensor.shape for name, tensor in self._get_tensors().items() if name in saved)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in self._get_tensors().items():
            tensor.data.copy_(state["tensors"].get(name, tensor))
        self.set_env_offsets(state["env_offsets"])
        self.feature_stats.load_state_dict(state["feature_stats"])
        self.action_stats.load_state_dict(state["action_stats"])
