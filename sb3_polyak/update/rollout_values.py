"""The critic's view of a rollout that it has not yet trained on."""

from typing import NamedTuple

import numpy as np
import torch as th

from sb3_polyak.data.replay_buffer import get_next_context
from sb3_polyak.data.step_table import Transitions
from sb3_polyak.functional.returns import compute_lambda_returns
from sb3_polyak.networks.functional_policy import FunctionalPolicy
from sb3_polyak.networks.states import States
from sb3_polyak.update.critic_trainer import CriticTrainer


class RolloutValues(NamedTuple):
    """Tensors with one row per step, in time-major order. Values are the leader's, relative to the potential."""

    states: States
    actions: th.Tensor
    values: th.Tensor
    action_values: th.Tensor
    next_values: th.Tensor
    bonus: th.Tensor
    """The unscaled novelty of the next state."""
    terminated: th.Tensor
    truncated: th.Tensor

    def center_rewards(self, rewards: np.ndarray, reward_offset: float, termination_offset: float) -> th.Tensor:
        """:param rewards: An array of (time, environment), which is also the result's shape"""
        centered = th.as_tensor(rewards - reward_offset, dtype=th.float64, device=self.values.device)
        return centered - termination_offset * self.terminated.view_as(centered).double()

    def compute_returns(self, centered_rewards: th.Tensor, gamma: float, td_lambda: float) -> th.Tensor:
        """The lambda-returns, in the shape of ``centered_rewards``."""
        columns = self.next_values, gamma * (~self.terminated).double(), td_lambda * (~self.truncated).double()
        return compute_lambda_returns(centered_rewards, *(column.view_as(centered_rewards) for column in columns))


def get_states(transitions: Transitions, policy: FunctionalPolicy) -> States:
    """The encoded states of a rollout's transitions, followed by the next states that are not among them."""
    is_last = _is_last(transitions)
    context = th.from_numpy(transitions.context)
    next_context = get_next_context(context, th.from_numpy(transitions.truncated))[is_last]
    observations = np.concatenate([transitions.observations, transitions.next_observations[is_last]])
    masks = th.from_numpy(np.concatenate([transitions.masks, transitions.next_masks[is_last]])).to(policy.device)
    context = th.cat([context, next_context]).to(policy.device)
    tensors = policy.format.to_tensor(observations, policy.device)
    return policy.encode(States(tensors, masks if masks.numel() else None, context))


def _is_last(transitions: Transitions) -> np.ndarray:
    """Whether a step leads to a state that has a value, and that no later step of the rollout starts from."""
    n_steps = len(transitions.strides)
    return transitions.truncated | (np.arange(n_steps) + transitions.strides >= n_steps)


@th.no_grad()
def compute_rollout_values(
    transitions: Transitions, policy: FunctionalPolicy, leader_weights: th.Tensor, trainer: CriticTrainer
) -> RolloutValues:
    """:param transitions: With observations as the policy sees them"""
    critic, states, is_last = trainer.critic, get_states(transitions, policy), _is_last(transitions)
    n_steps = len(is_last)
    next_indices = np.where(is_last, n_steps + np.cumsum(is_last) - 1, np.arange(n_steps) + transitions.strides)
    has_unknown_mask = np.concatenate([np.zeros_like(is_last), transitions.truncated[is_last]])
    arrays = transitions.actions, transitions.terminated, transitions.truncated, next_indices, has_unknown_mask
    actions, terminated, truncated, next_rows, unknown = (th.as_tensor(a, device=policy.device) for a in arrays)
    padded_actions = th.cat([actions, actions[: len(states) - n_steps]])

    def evaluate_chunk(chunk: slice) -> th.Tensor:
        inputs, params = critic.compute_inputs(states[chunk]), policy.compute_outputs(leader_weights, states[chunk])
        values = critic.compute_state_values(inputs, params, None, None if states.masks is None else unknown[chunk])
        action_values = critic.compute_action_values(inputs, padded_actions[chunk])
        return th.stack([values, action_values, trainer.novelty.compute_bonus(inputs).double()])

    values, action_values, bonus = th.cat(list(map(evaluate_chunk, states.get_chunks(policy.chunk_size))), dim=1)
    own = slice(n_steps)
    next_values, bonus = values[next_rows], bonus[next_rows] * ~terminated
    return RolloutValues(
        states[own], actions, values[own], action_values[own], next_values, bonus, terminated, truncated
    )
