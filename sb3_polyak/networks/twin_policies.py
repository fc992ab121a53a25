"""The leader, which is the user's policy, and the follower, which is derived from it."""

from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_polyak.config import LearnerConfig
from sb3_polyak.functional.linear_algebra import compute_refit
from sb3_polyak.networks import initialization
from sb3_polyak.networks.functional_policy import flatten_tensors, make_functional_policy
from sb3_polyak.networks.gradient_hooks import get_hook_tables
from sb3_polyak.networks.preconditioner import get_output_layer
from sb3_polyak.networks.states import States


def _describe_structure(policy: nn.Module) -> tuple[dict[th.Tensor, th.Size], list]:
    """A policy's parameters, and all else but their values that decides what it computes and what is trainable."""
    modules = list(policy.modules())
    parameters = [p for module in modules for p in module._parameters.values() if p is not None]
    settings = [
        [(id(module), *module._forward_hooks, *module._forward_pre_hooks) for module in modules],
        [list(table) for table in get_hook_tables(parameters, modules)],
        [(parameter.requires_grad, parameter.device, parameter.dtype) for parameter in parameters],
    ]
    return {parameter: parameter.shape for parameter in parameters}, settings


def _replace_parameters(module: Any, replacements: Mapping[nn.Parameter, nn.Parameter]) -> Any:
    """A module that shares everything with this one, except for the replaced parameters."""
    clone = copy(module)
    clone._parameters = {name: replacements.get(p, p) for name, p in module._parameters.items()}
    clone._modules = {
        name: None if child is None else _replace_parameters(child, replacements)
        for name, child in module._modules.items()
    }
    return clone


class TwinPolicies:
    """
    One persistent policy, and for twins a second set of values for its trainable parameters.

    The policy always holds the leader's values: a change of leader swaps the two sets. So whatever a user does to it
    holds for both twins. A twin's index is fixed, and is the one in the logs.

    :param n_policies: 2 for twins, or 1
    :param share_cnn: Whether the twins leave a shared extractor with convolutions to the critic
    """

    def __init__(
        self,
        policy: ActorCriticPolicy,
        n_policies: int,
        share_cnn: bool,
        config: LearnerConfig,
        rng: np.random.Generator,
    ):
        self.policy, self.n_policies, self._share_cnn = policy, n_policies, share_cnn
        self._config, self._rng = config, rng
        self.leader_index = self.n_consecutive_wins = 0
        self.is_edited = self.is_replaced = False
        """Whether the user has changed the weights since these were cleared, and whether by a large distance."""
        self.untrained_layers: list[str] = []
        """The layers that :meth:`calibrate` has yet to standardize."""
        self._rebuild({})

    def _rebuild(self, follower_values: Mapping[th.Tensor, th.Tensor]) -> None:
        self.policy.set_training_mode(False)
        self.functional_policy = make_functional_policy(self.policy, self._config, self._share_cnn)
        parameters, frozen_mask = self.functional_policy.parameters, self.functional_policy.frozen_mask
        self._tensors, self._modules = [parameters], [self.policy]
        if self.n_policies > 1:
            own = {p: nn.Parameter(follower_values.get(p, p).detach().to(p).clone()) for p in parameters}
            self._tensors.append(list(own.values()))
            self._modules.append(_replace_parameters(self.policy, own))
        self._shapes, self._settings = _describe_structure(self.policy)
        self.record_weights()
        if frozen_mask is not None:
            self.set_weights(self.follower_index, th.where(frozen_mask, self.leader_weights, self._weights[-1]))

    @property
    def follower_index(self) -> int:
        """With one policy, the index of that policy."""
        return self.n_policies - 1 - self.leader_index

    @property
    def modules(self) -> list[ActorCriticPolicy]:
        """The twins as torch modules, by index."""
        return self._modules[:: -1 if self.leader_index else 1]

    @property
    def leader_weights(self) -> th.Tensor:
        return self._weights[0]

    def get_tensors(self, index: int) -> list[nn.Parameter]:
        """A twin's trainable parameters."""
        return self._tensors[index != self.leader_index]

    def get_weights(self, index: int) -> th.Tensor:
        """A twin's weight vector, as of the last synchronization. It is never changed in place."""
        return self._weights[index != self.leader_index]

    def set_weights(self, index: int, weights: th.Tensor) -> None:
        for tensor, values in zip(self.get_tensors(index), self.functional_policy.split_weights(weights), strict=True):
            tensor.data.copy_(values)
        self._weights[index != self.leader_index] = weights

    def record_weights(self) -> None:
        """Accept the parameters' present values as the algorithm's own, not as an edit by the user."""
        self._weights = [flatten_tensors(tensors, self.policy.device) for tensors in self._tensors]

    def set_leader(self, index: int) -> None:
        """Record the winner of a comparison."""
        if index != self.leader_index:
            weights = [self.get_weights(twin_index) for twin_index in range(self.n_policies)]
            self.leader_index, self.n_consecutive_wins = index, 0
            for twin_index, vector in enumerate(weights):
                self.set_weights(twin_index, vector)
        self.n_consecutive_wins += 1

    def initialize(self, standardize: bool, initial_std: float) -> None:
        """Set the weights of a policy that was just built."""
        untrained_layers = initialization.find_untrained_layers(self.functional_policy)
        if "action_net" in untrained_layers:
            initialization.center_actions(self.functional_policy, standardize, initial_std)
            self.untrained_layers = untrained_layers if standardize else []
        self._reset_follower()

    def _reset_follower(self) -> None:
        self.record_weights()
        if self.n_policies > 1:
            arguments = self.leader_weights, self._config.twin_distance, self._rng
            self.set_weights(
                self.follower_index, initialization.perturb_output_bias(self.functional_policy, *arguments)
            )

    def calibrate(self, states: States) -> bool:
        """
        Standardize the untrained layers on the first states.

        :return: Whether that changed how the policies act. With an output matrix of 0 it does so only under gSDE.
        """
        network, policy = self.functional_policy, self.policy
        before = network.compute_outputs(self.leader_weights, network.encode(states))
        if network.shares_extractor or policy.vf_features_extractor is not policy.pi_features_extractor:
            initialization.standardize_extractor(policy, states, self._config)
        states = network.encode(states)
        for index in range(self.n_policies):
            arguments = self.get_weights(index), self.untrained_layers, states, self._config
            self.set_weights(index, initialization.standardize_input_layers(network, *arguments))
        self.untrained_layers = []
        return not th.equal(before, network.compute_outputs(self.leader_weights, states))

    def refit_input_layers(self, old_inputs: list[th.Tensor], new_inputs: list[th.Tensor]) -> None:
        """Make both twins act as they did before the shared extractor changed what their input layers read."""
        for index in range(self.n_policies):
            weights = self.get_weights(index).clone()
            for layer, old, new in zip(self.functional_policy.input_layers, old_inputs, new_inputs, strict=True):
                matrix, bias = self.functional_policy.get_layer_views(weights, layer)
                matrix_change, bias_change = compute_refit(
                    old, new, matrix, self._config.refit_ridge, self._config.max_scale_ratio
                )
                matrix += matrix_change
                bias += bias_change
            self.set_weights(index, weights)

    def reset_inputs(self, layer: nn.Linear, input_mask: th.Tensor, center: th.Tensor) -> None:
        """Make both twins ignore the masked inputs of a layer, as if those were at ``center``."""
        for index in range(self.n_policies):
            weights = self.get_weights(index).clone()
            matrix, bias = self.functional_policy.get_layer_views(weights, layer)
            bias += matrix[:, input_mask] @ center[input_mask]
            matrix[:, input_mask] = 0
            self.set_weights(index, weights)

    def adopt_policy(self) -> None:
        """Treat the policy as pretrained, and start the follower beside it."""
        self._rebuild({})
        self.untrained_layers, self.is_edited, self.is_replaced = [], True, True
        self._reset_follower()

    def sync_user_edits(self) -> None:
        """Apply to the follower whatever has been done to the policy since the last synchronization."""
        shapes, settings = _describe_structure(self.policy)
        if shapes != self._shapes:
            self.adopt_policy()
            return
        self._sync_values()
        if settings != self._settings:
            self._rebuild(dict(zip(self._tensors[0], self._tensors[-1], strict=True)))

    def _sync_values(self) -> None:
        known = self._weights
        present = [flatten_tensors(tensors, self.policy.device).to(known[0]) for tensors in self._tensors]
        if all(map(th.equal, present, known)):
            return
        edits = th.stack(present) - th.stack(known)
        self._weights = present
        self._exclude_from_calibration((edits != 0).any(dim=0))
        # Written so that weights which were not finite count as replaced
        is_large = not edits[0].norm() <= self._config.replacement_distance * known[0].norm()
        self.is_edited = True
        self.is_replaced |= is_large and not self.has_zero_output_weights()
        if self.n_policies > 1 and not edits[1].any():
            if is_large:
                self._reset_follower()
            else:
                # A callback that anneals or decays weights before each rollout must not erase the follower's step
                self.set_weights(self.follower_index, present[1] + edits[0])

    def has_zero_output_weights(self) -> bool:
        layer = get_output_layer(self.functional_policy)
        return layer is not None and not any(
            self.functional_policy.get_layer_views(w, layer)[0].any() for w in self._weights
        )

    def _exclude_from_calibration(self, edited_mask: th.Tensor) -> None:
        """Leave the edited layers as they are, and all layers if the actions now depend on them."""
        slices = self.functional_policy.parameter_slices
        edited_layers = {
            name.rpartition(".")[0]
            for name, parameter in self.policy.named_parameters()
            if parameter in slices and edited_mask[slices[parameter]].any()
        }
        remaining = self.untrained_layers if self.has_zero_output_weights() else []
        self.untrained_layers = [name for name in remaining if name not in edited_layers]

    def state_dict(self) -> dict[str, Any]:
        """All but the weights."""
        names = "leader_index", "n_consecutive_wins", "untrained_layers", "is_edited", "is_replaced"
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self.state_dict()})
