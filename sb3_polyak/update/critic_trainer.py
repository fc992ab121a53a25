"""How the critic learns from the replay buffer."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch as th

from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.replay_buffer import ReplayBuffer
from sb3_polyak.functional.returns import compute_lambda_returns
from sb3_polyak.functional.statistics import standardize_columns
from sb3_polyak.networks.critic import Critic, compute_critic_config
from sb3_polyak.networks.encoder import Encoder
from sb3_polyak.networks.functional_policy import FunctionalPolicy, MlpFunctionalPolicy
from sb3_polyak.networks.gradient_hooks import get_gradient_hooks
from sb3_polyak.networks.q_network import backpropagate, compute_outputs
from sb3_polyak.networks.states import States
from sb3_polyak.update.adam import Adam
from sb3_polyak.update.centered_step import center_step, record_input_means
from sb3_polyak.update.cuda_graph import GraphRunner
from sb3_polyak.update.novelty import NoveltyBonus


class UpdateSettings[Scalar](NamedTuple):
    """The scalars that change between iterations. An update reads them from a tensor, as a CUDA graph must."""

    gamma: Scalar
    td_lambda: Scalar
    reward_offset: Scalar
    termination_offset: Scalar
    bonus_scale: Scalar
    rate_scale: Scalar
    """Multiplies the learning rate and ``tau``."""
    recency: Scalar
    recent_fraction: Scalar
    """The transitions up to this relative age are recent."""
    reward_extent: Scalar
    """Their largest absolute centered reward."""


class Batch(NamedTuple):
    """Samples with their normalized targets."""

    coefficients: th.Tensor
    """``Q(s, a)`` is the sum of the head's outputs times these."""
    targets: th.Tensor
    weights: th.Tensor
    """Of each sample in its minibatch's loss. A weight of 0 marks padding."""
    auxiliary_targets: th.Tensor
    auxiliary_weights: th.Tensor


class CriticTrainer:
    """
    Fits a critic to the leader's action values by Peng's Q(lambda), whichever twin collected the steps.

    :meth:`update` has fixed shapes, reads and writes only persistent tensors, and never synchronizes with the host.
    With SB3's MLP on a GPU, a CUDA graph replays it. A user's extractor or hook runs eagerly.
    """

    def __init__(
        self,
        policy: FunctionalPolicy,
        replay_buffer: ReplayBuffer,
        config: LearnerConfig,
        seed: int,
        replay_ratio: float | None,
        initial_replay_ratio: float | None,
    ):
        """:param initial_replay_ratio: Sets the width, which a trained critic keeps when ``replay_ratio`` changes"""
        self._policy, self._buffer, self._config = policy, replay_buffer, config
        self.replay_ratio, self.initial_replay_ratio = replay_ratio, initial_replay_ratio
        head, device, generator = policy.head, policy.device, th.Generator().manual_seed(seed)
        task_size = policy.format.size + max(head.n_critic_inputs, head.n_critic_outputs - 1)
        self.critic_config = compute_critic_config(task_size, replay_ratio, config)
        width = compute_critic_config(task_size, initial_replay_ratio, config).width
        self.critic = Critic(Encoder(policy), head, width, config, generator)
        self.novelty = NoveltyBonus(self.critic.n_features, device, config, generator)
        self._optimizer = Adam({"network": self.critic.online_weights}, config.adam_betas)
        self._encoder_optimizer = Adam(self.critic.encoder.parameters, config.adam_betas)
        self._encoder_rate = 0.0

        self.n_samples = config.n_minibatches * self.critic_config.batch_size
        """Per update."""
        self._pending_samples = 0.0
        self._policy_weights = th.zeros(policy.n_weights, device=device)
        self._settings = th.zeros(len(UpdateSettings._fields), dtype=th.float64, device=device)
        self._ages = th.zeros(self.n_samples // config.sequence_length, device=device)
        self._noise = th.zeros(self.n_samples, head.n_critic_inputs, device=device)
        self._times = th.arange(config.sequence_length, device=device)[:, None]
        self._errors = th.zeros(self.critic_config.batch_size, 1, device=device)
        self._graph_runner = GraphRunner()

    @property
    def n_weights(self) -> int:
        return sum(tensor.numel() for tensor in [self.critic.online_weights, *self.critic.encoder.parameters.values()])

    @property
    def is_capturable(self) -> bool:
        """Whether an update runs no user code and no code on the host."""
        is_builtin = isinstance(self._policy, MlpFunctionalPolicy) and self.critic.encoder.is_identity
        return is_builtin and self._buffer.is_on_device

    def train(
        self,
        n_new_steps: int,
        policy_weights: th.Tensor,
        settings: UpdateSettings[float],
        encoder_rate: float,
        seed: int,
        extra_fraction: float = 0.0,
    ) -> float:
        """
        Train on ``replay_ratio`` samples per new step. Return the last mean squared error, in the reward's units.

        :param policy_weights: The leader's
        :param encoder_rate: From 0 to 1, a further factor on the encoder's learning rate
        :param extra_fraction: Of the samples, those from the buffer's extra transitions
        """
        device, self._encoder_rate = self._policy.device, encoder_rate
        self._policy_weights.copy_(policy_weights)
        self._settings.copy_(th.tensor(settings, dtype=th.float64))
        generator = th.Generator(device).manual_seed(seed)
        update: Callable[[], None] = self.update
        if device.type == "cuda" and self.is_capturable:
            # A graph holds the addresses of the tensors that it reads
            key = self._buffer.get_addresses(), self.critic.env_offsets.data_ptr(), len(self.critic.env_offsets)
            update = self._graph_runner.bind(self.update, key)
        self._pending_samples += self.critic_config.replay_ratio * n_new_steps
        while self._pending_samples > 0:
            self._ages.uniform_(generator=generator).pow_(settings.recency)
            if extra_fraction:
                self._ages[: math.ceil(extra_fraction * len(self._ages))].uniform_(-1, 0, generator=generator)
            self._noise.normal_(std=self._config.target_noise, generator=generator)
            update()
            self._pending_samples -= self.n_samples
        return (self._errors.square().mean() * self.critic.scale.square()).item()

    @th.no_grad()
    def update(self) -> None:
        """Compute the targets of one batch of sequences, then take one Adam step per minibatch of it."""
        critic, buffer, size = self.critic, self._buffer, self.critic_config.batch_size
        settings = UpdateSettings(*self._settings.unbind())
        indices, is_valid, has_successor = self._sample_sequences()
        states, next_states = buffer.get_states(indices), self._policy.encode(buffer.get_next_states(indices))
        next_inputs = critic.compute_inputs(next_states)
        returns = self._compute_returns(indices, has_successor, next_states, next_inputs, settings)
        targets = self._normalize_targets(returns, is_valid, settings)

        actions, weights = buffer.read("actions", indices), is_valid / size
        # A trained encoder runs again on each minibatch. Only the auxiliary targets need its outputs before that.
        is_fixed = not critic.encoder.parameters
        inputs = critic.compute_inputs(states) if is_fixed or critic.n_auxiliary_outputs else next_inputs
        auxiliary = self._compute_auxiliary_targets(indices, inputs, next_inputs, weights)
        batch = Batch(self._compute_coefficients(actions), targets[:, None], weights[:, None], *auxiliary)
        learning_rate = (self.critic_config.learning_rate * settings.rate_scale).float()
        tau = (self._config.tau * settings.rate_scale).float()
        layers = critic.network.split_weights(critic.online_weights)
        network_inputs = critic.append_actions(inputs, critic.head.get_critic_inputs(actions)).split(size)
        for index, fields in enumerate(zip(*(field.split(size) for field in batch), strict=True)):
            if is_fixed:
                self._step(layers, network_inputs[index], Batch(*fields), learning_rate)
            else:
                rows = slice(index * size, (index + 1) * size)
                self._step_with_encoder(layers, states[rows], actions[rows], Batch(*fields), learning_rate)
            critic.target_weights.lerp_(critic.online_weights, tau)

    def _normalize_targets(
        self, returns: th.Tensor, is_valid: th.Tensor, settings: UpdateSettings[th.Tensor]
    ) -> th.Tensor:
        """
        Update PopArt on the recent transitions' returns, and bound the older ones by what a recent step could give.

        The critic then still knows where the policy used to fail, but a terrible start does not limit its precision.
        A large reward counts in full as long as it occurs at all among the recent transitions.
        """
        critic, is_recent = self.critic, (self._ages <= settings.recent_fraction).repeat(len(self._times))
        probs = (is_valid & is_recent).double()
        probs /= probs.sum()
        mean = probs @ returns
        # Centering leaves rounding errors, which must not be scaled up to unit variance
        critic.update_popart(mean, probs @ (returns - mean).square(), th.finfo(th.float32).eps * settings.bonus_scale)
        targets = (returns - critic.mean) / critic.scale
        bound = self._config.max_input + settings.reward_extent / critic.scale
        return th.where(is_recent, targets, targets.clamp(-bound, bound)).float()

    @th.enable_grad()
    def _compute_coefficients(self, actions: th.Tensor) -> th.Tensor:
        """The gradient of ``Q(s, a)`` for the head's outputs, in which it is linear."""
        head = self.critic.head
        outputs = th.zeros(len(actions), head.n_critic_outputs, device=actions.device, requires_grad=True)
        return th.autograd.grad(head.compute_action_values(outputs, actions).sum(), outputs)[0]

    def _sample_sequences(self) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Indices in time-major order, whether each is in the buffer, and whether the next continues its episode."""
        buffer = self._buffer
        first_indices = buffer.get_indices(self._ages)
        stride = buffer.read("strides", first_indices).amax().clamp(min=1)
        # Extra transitions are consecutive, and end at index 0
        stride, end = th.where(first_indices < 0, 1, stride), buffer.bounds[1] * (first_indices >= 0)
        indices = first_indices + stride * self._times
        is_valid, indices = indices < end, th.minimum(indices, end - 1)
        has_successor = (buffer.read("strides", indices.flatten()).view_as(indices) == stride) & (
            indices + stride < end
        )
        return indices.flatten(), is_valid.flatten(), has_successor.flatten()

    def _compute_returns(
        self,
        indices: th.Tensor,
        has_successor: th.Tensor,
        next_states: States,
        next_inputs: th.Tensor,
        settings: UpdateSettings[th.Tensor],
    ) -> th.Tensor:
        buffer, params = self._buffer, self._policy.compute_outputs(self._policy_weights, next_states)
        has_unknown_mask = buffer.read("truncated", indices) if buffer.has_masks else None
        next_values = self.critic.compute_state_values(next_inputs, params, self._noise, has_unknown_mask)
        terminated, bonus = buffer.read("terminated", indices), self.novelty.compute_bonus(next_inputs).double()
        rewards = buffer.read("rewards", indices) - settings.reward_offset
        rewards += th.where(terminated, -settings.termination_offset, settings.bonus_scale * bonus)
        columns = rewards, next_values, settings.gamma * ~terminated, settings.td_lambda * has_successor
        return compute_lambda_returns(*(column.view(len(self._times), -1) for column in columns)).flatten()

    def _compute_auxiliary_targets(
        self, indices: th.Tensor, inputs: th.Tensor, next_inputs: th.Tensor, weights: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        """The change of the features and the reward, standardized, and their weights. A termination shows neither."""
        n_outputs = self.critic.n_auxiliary_outputs
        if not n_outputs:
            return weights, weights
        weights = weights * ~self._buffer.read("terminated", indices)
        changes = (next_inputs - inputs)[:, : self.critic.n_features]
        rewards = standardize_columns(self._buffer.read("rewards", indices)[:, None], weights.double())
        targets = th.cat([standardize_columns(changes, weights), rewards.float()], dim=1)
        return targets, weights[:, None] * (self._config.auxiliary_coef / n_outputs)

    def _step(
        self, layers: list[list[th.Tensor]], inputs: th.Tensor, batch: Batch, learning_rate: th.Tensor
    ) -> th.Tensor:
        """
        One Adam step on half the squared error of the values, plus the Huber loss of the auxiliary predictions.

        :return: The gradient for ``inputs``, if they require one
        """
        critic = self.critic
        outputs, activations = compute_outputs(layers, inputs.detach())
        sizes = [1, critic.head.n_critic_outputs, critic.n_auxiliary_outputs]
        state_values, head_outputs, predictions = outputs.split_with_sizes(sizes, dim=1)
        errors = (head_outputs * batch.coefficients).sum(dim=1, keepdim=True) - batch.targets
        self._errors.copy_(errors)
        # Each output is replaced by the gradient of the loss for it
        if self._buffer.has_masks:
            state_values.sub_(batch.targets).mul_(batch.weights)
        else:
            state_values.zero_()
        th.mul(errors.mul_(batch.weights), batch.coefficients, out=head_outputs)
        if critic.n_auxiliary_outputs:
            predictions.sub_(batch.auxiliary_targets).clamp_(-1, 1).mul_(batch.auxiliary_weights)
        weight_gradient, gradient = backpropagate(layers, activations, outputs)
        input_gradient = gradient @ layers[0][0] if inputs.requires_grad else gradient
        self._optimizer.step({"network": weight_gradient}, learning_rate)
        return input_gradient

    def _step_with_encoder(
        self, layers: list[list[th.Tensor]], states: States, actions: th.Tensor, batch: Batch, learning_rate: th.Tensor
    ) -> None:
        critic, encoder = self.critic, self.critic.encoder
        recording: Any = record_input_means(encoder.extractor) if encoder.trains_in_place else nullcontext({})
        try:
            with encoder.enable_derivatives(), recording as input_means:
                inputs = critic.append_actions(critic.compute_inputs(states), critic.head.get_critic_inputs(actions))
            gradient = self._step(layers, inputs, batch, learning_rate)
            if not (self._encoder_rate and inputs.requires_grad):
                return
            inputs.backward(gradient, inputs=list(encoder.parameters.values()))
            with center_step(input_means):
                gradients = {name: p.grad.to_dense() for name, p in encoder.parameters.items() if p.grad is not None}
                for name, gradient in gradients.items() if get_gradient_hooks(encoder.extractor) else ():
                    # Momentum must not move what a hook freezes
                    self._encoder_optimizer.moments[name][0] *= gradient != 0
                rate = self._config.encoder_rate_scale * self._encoder_rate * learning_rate
                self._encoder_optimizer.step(gradients, rate)
        finally:
            for parameter in encoder.parameters.values():
                parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "critic": self.critic.state_dict(),
            "novelty": self.novelty.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "encoder_optimizer": self._encoder_optimizer.state_dict(),
            "pending_samples": self._pending_samples,
            "initial_replay_ratio": self.initial_replay_ratio,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the policy's features have changed size since ``state`` was saved, the critic stays as it is."""
        if self.critic.is_compatible(state["critic"]):
            self.critic.load_state_dict(state["critic"])
            self.novelty.load_state_dict(state["novelty"])
            self._optimizer.load_state_dict(state["optimizer"])
            self._encoder_optimizer.load_state_dict(state["encoder_optimizer"])
            self._pending_samples = state["pending_samples"]
