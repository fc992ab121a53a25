"""
Coordinates for a policy's weights in which the units of observations and actions do not appear.

A layer that reads standardized inputs, ``W' (x - mean) / scale + b'``, is an ordinary layer with ``W = W' / scale`` and
``b = b' - W mean``. The policy keeps the ordinary weights, and only its steps are computed in the primed ones. So new
statistics never change how a policy acts, and an exported policy needs none.
"""

from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_polyak.config import LearnerConfig
from sb3_polyak.history import get_history
from sb3_polyak.networks.functional_policy import FunctionalPolicy
from sb3_polyak.networks.introspection import get_learned_mask
from sb3_polyak.networks.mixed_head import get_gaussian_head
from sb3_polyak.networks.running_stats import RunningStats


def get_output_layer(functional_policy: FunctionalPolicy) -> nn.Linear | None:
    """The trainable layer that gives the logits or the mean action, if the policy has SB3's usual one."""
    layer, trained = functional_policy.policy.action_net, functional_policy.parameter_slices
    return layer if type(layer) is nn.Linear and layer.weight in trained and layer.bias in trained else None


def make_input_stats(functional_policy: FunctionalPolicy, layer: nn.Linear, config: LearnerConfig) -> RunningStats:
    """Empty statistics for the inputs of one of the policy's input layers."""
    extractor, device = functional_policy.policy.pi_features_extractor, functional_policy.device
    learned_mask = get_learned_mask(extractor, layer.in_features, device) & functional_policy.shares_extractor
    return RunningStats(learned_mask, config)


def get_input_scale(functional_policy: FunctionalPolicy, stats: RunningStats, config: LearnerConfig) -> th.Tensor:
    """The factor that standardizes each centered input of a layer."""
    policy, scale = functional_policy.policy, stats.inverse_scale.clone()
    history, extractor = get_history(policy), policy.pi_features_extractor
    # Another extractor may put the history features anywhere
    if history and type(extractor) in (FlattenExtractor, CombinedExtractor) and len(scale) == extractor.features_dim:
        scale[len(scale) - history.n_history_features :] *= config.history_scale
    return scale


class Preconditioner:
    """
    The linear map ``T`` from standardized coordinates to the weights.

    :param standardize: If false, ``T`` is the identity
    """

    def __init__(self, functional_policy: FunctionalPolicy, standardize: bool, config: LearnerConfig):
        self.functional_policy, self._config = functional_policy, config
        self.layers = functional_policy.input_layers if standardize else []
        self.stats = {layer: make_input_stats(functional_policy, layer, config) for layer in self.layers}
        self._input_maps: dict[nn.Linear, tuple[th.Tensor, th.Tensor]] = {}
        self._diagonal = th.ones(functional_policy.n_weights, device=functional_policy.device)
        head, output_layer = get_gaussian_head(functional_policy.head), get_output_layer(functional_policy)
        if standardize and head:
            if output_layer is not None:
                matrix, bias = functional_policy.get_layer_views(self._diagonal, output_layer)
                matrix[-head.n_components :] *= head.half_range[:, None]
                bias[-head.n_components :] *= head.half_range
            log_std: Any = getattr(functional_policy.policy, "log_std", None)
            if log_std in functional_policy.parameter_slices:
                self._diagonal[functional_policy.parameter_slices[log_std]] = config.log_std_scale

    def update_running_stats(self, layer_inputs: list[th.Tensor], n_steps: int, recency: float | None = None) -> None:
        """:param layer_inputs: What each of ``layers`` read, in a sample of ``n_steps`` new steps"""
        for stats, inputs in zip(self.stats.values(), layer_inputs, strict=True):
            stats.update(inputs, n_steps, recency)
        self._update_input_maps()

    def _update_input_maps(self) -> None:
        self._input_maps = {
            layer: (stats.center.clone(), get_input_scale(self.functional_policy, stats, self._config))
            for layer, stats in self.stats.items()
        }

    def transform_step(self, step: th.Tensor) -> th.Tensor:
        """``T v``: the change of the weights for a change of the coordinates."""
        step = step * self._diagonal
        for layer, (center, scale) in self._input_maps.items():
            matrix, bias = self.functional_policy.get_layer_views(step, layer)
            bias.addmv_(matrix.mul_(scale), center.to(step.dtype), alpha=-1)
        return step

    def transform_gradient(self, gradient: th.Tensor) -> th.Tensor:
        """``T^T g``: the gradient in the standardized coordinates."""
        gradient = gradient * self._diagonal
        for layer, (center, scale) in self._input_maps.items():
            matrix, bias = self.functional_policy.get_layer_views(gradient, layer)
            matrix.addr_(bias, center.to(gradient.dtype), alpha=-1).mul_(scale)
        return gradient

    def _get_named_stats(self) -> dict[str, RunningStats]:
        modules = self.functional_policy.policy.named_modules()
        return {name: self.stats[module] for name, module in modules if module in self.stats}

    def state_dict(self) -> dict[str, Any]:
        return {name: stats.state_dict() for name, stats in self._get_named_stats().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the statistics of the layers that still exist."""
        for name, stats in self._get_named_stats().items():
            if name in state:
                stats.load_state_dict(state[name])
        self._update_input_maps()
