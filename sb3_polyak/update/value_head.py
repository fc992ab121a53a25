"""Keeps the policy's own value network close to the critic, so that ``predict_values`` needs only the policy."""

from typing import Any

import torch as th
from torch import nn

from sb3_polyak.config import LearnerConfig
from sb3_polyak.functional.linear_algebra import solve_ridge
from sb3_polyak.networks.functional_policy import DistributionReader, FunctionalPolicy
from sb3_polyak.networks.initialization import find_untrained_layers, standardize_input_layers
from sb3_polyak.networks.introspection import copy_observations, overrides_method
from sb3_polyak.networks.preconditioner import Preconditioner
from sb3_polyak.networks.states import States
from sb3_polyak.update.adam import AdamDirection


class ValueReader(DistributionReader):
    """The policy's state values."""

    def forward(self, states: States) -> th.Tensor:
        policy = self.policy
        if states.features is None or overrides_method(policy, "predict_values"):
            return policy.predict_values(copy_observations(states.observations)).reshape(-1, 1)
        return policy.value_net(policy.mlp_extractor.forward_critic(states.features.clone()))


class ValueHeadTrainer:
    """
    Each fit takes one Adam step on the hidden layers, and then solves for the output layer.

    It leaves the features extractors alone, and whatever else the actions depend on.
    """

    def __init__(self, functional_policy: FunctionalPolicy, config: LearnerConfig):
        policy, self._config = functional_policy.policy, config
        extractors = policy.pi_features_extractor, policy.vf_features_extractor
        excluded = [*functional_policy.parameters, *(p for extractor in extractors for p in extractor.parameters())]
        self._network = FunctionalPolicy(policy, config, functional_policy.shares_extractor, ValueReader, excluded)
        layer, trained = policy.value_net, self._network.parameter_slices
        self._output_layer = (
            layer if type(layer) is nn.Linear and {layer.weight, layer.bias} <= trained.keys() else None
        )
        self._preconditioner, self._adam = Preconditioner(self._network, True, config), AdamDirection()

    def fit(self, states: States, values: th.Tensor) -> None:
        """:param states: Encoded, at most one chunk"""
        network, layer = self._network, self._output_layer
        states = States(states.observations, features=states.features)
        if layer is None:
            return
        old_weights = weights = network.get_weights()
        if len(network.parameters) > 2:
            weights = self._step_hidden_layers(weights, states, values)
        [latents] = network.compute_layer_inputs(weights, states, [layer])
        weights, solution = weights.clone(), solve_ridge(latents, values[:, None], self._config.value_ridge)
        for view, solved in zip(network.get_layer_views(weights, layer), solution, strict=True):
            view.copy_(solved)
        if network.frozen_mask is not None:
            weights = th.where(network.frozen_mask, old_weights, weights)
        if weights.isfinite().all():
            for parameter, tensor in zip(network.parameters, network.split_weights(weights), strict=True):
                parameter.data.copy_(tensor)

    def _step_hidden_layers(self, weights: th.Tensor, states: States, values: th.Tensor) -> th.Tensor:
        network, preconditioner, config = self._network, self._preconditioner, self._config
        if not any(stats.count for stats in preconditioner.stats.values()):
            weights = standardize_input_layers(network, weights, find_untrained_layers(network), states, config)
        preconditioner.update_running_stats(
            network.compute_layer_inputs(weights, states, preconditioner.layers), len(states)
        )
        scale = values.abs().max().item() or 1.0

        def compute_objective(chunk: slice, outputs: th.Tensor) -> th.Tensor:
            return -((outputs[:, 0] - values[chunk]) / scale).square().sum()

        gradient = preconditioner.transform_gradient(network.compute_gradient(weights, states, compute_objective)[0])
        if not 0 < gradient.norm() < th.inf:
            return weights
        step = preconditioner.transform_step(self._adam.update(gradient / gradient.norm()))
        return weights + (config.learning_rate * step).to(weights)

    def state_dict(self) -> dict[str, Any]:
        return {"adam": self._adam.state_dict(), "input_stats": self._preconditioner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state["adam"])
        self._preconditioner.load_state_dict(state["input_stats"])
