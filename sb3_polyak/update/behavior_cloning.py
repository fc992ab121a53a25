"""Starts an untrained policy near the demonstrations, so that a random start does not set the running statistics."""

import torch as th

from sb3_polyak.config import LearnerConfig
from sb3_polyak.networks.states import States
from sb3_polyak.networks.twin_policies import TwinPolicies
from sb3_polyak.update.estimator import Gradient
from sb3_polyak.update.policy_optimizer import PolicyOptimizer


def clone_behavior(
    twins: TwinPolicies, optimizer: PolicyOptimizer, states: States, actions: th.Tensor, config: LearnerConfig
) -> None:
    """Standardize the untrained layers on ``states``, then move both twins toward ``actions``, with the stds fixed."""
    twins.calibrate(states)
    network, index, start = twins.functional_policy, twins.leader_index, twins.leader_weights
    states, head = network.encode(states), network.head
    optimizer.update_running_stats(states, len(states), config.stats_recency)

    def compute_objective(chunk: slice, params: th.Tensor) -> th.Tensor:
        params, log_stds = params.split([head.n_params - head.n_critic_inputs, head.n_critic_inputs], dim=1)
        return head.compute_log_probs(th.cat([params, log_stds.detach()], dim=1), actions[chunk]).sum() / len(states)

    for _ in range(config.n_cloning_steps):
        gradient = Gradient(*network.compute_gradient(twins.leader_weights, states, compute_objective), [states])
        optimizer.apply_step(index, optimizer.compute_direction(index, gradient), 1.0, config.cloning_kl)
    if twins.follower_index != index:
        twins.set_weights(twins.follower_index, twins.get_weights(twins.follower_index) + twins.leader_weights - start)
