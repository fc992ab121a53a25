"""The initial weights: in the units of the task, and close together for the twins."""

import math
from collections.abc import Collection
from contextlib import ExitStack

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor
from torch import nn

from sb3_polyak.config import LearnerConfig
from sb3_polyak.networks.cnn_initialization import standardize_cnn
from sb3_polyak.networks.functional_policy import FunctionalPolicy
from sb3_polyak.networks.introspection import extract_features
from sb3_polyak.networks.mixed_head import get_gaussian_head
from sb3_polyak.networks.preconditioner import get_input_scale, get_output_layer, make_input_stats
from sb3_polyak.networks.states import States


def _is_untrained(layer: nn.Linear) -> bool:
    """SB3's initialization zeroes the bias, and torch's stays within 1 / sqrt(inputs). Any other may be pretrained."""
    largest = max(parameter.abs().max().item() for parameter in layer.parameters())
    return not layer.bias.any() or largest <= layer.in_features**-0.5


def find_untrained_layers(functional_policy: FunctionalPolicy) -> list[str]:
    """The names of the input and output layers that hold random weights, in a policy that was just built."""
    layers = {*functional_policy.input_layers, get_output_layer(functional_policy)}
    modules = functional_policy.policy.named_modules()
    return [name for name, module in modules if module in layers and _is_untrained(module)]


@th.no_grad()
def center_actions(functional_policy: FunctionalPolicy, zero_output_weights: bool, initial_std: float) -> None:
    """
    Start ``Box`` actions in the middle of their range, with stds in proportion to it.

    :param zero_output_weights: Whether to zero the output matrix, so that observations of unknown units have no effect
    :param initial_std: The std at ``log_std_init=0``, in half ranges
    """
    policy, layer = functional_policy.policy, get_output_layer(functional_policy)
    assert layer is not None
    if zero_output_weights:
        layer.weight.zero_()
    if not (head := get_gaussian_head(functional_policy.head)):
        return
    layer.bias[-head.n_components :].mul_(head.half_range).add_(head.center)
    log_std = getattr(policy, "log_std", None)
    if log_std is None:
        return
    if log_std.ndim == 2 and policy.log_std_init == 0:
        # gSDE sums one noise term per feature, which at SB3's default would push nearly every action to a bound
        log_std -= 0.5 * math.log(len(log_std))
    offsets = (initial_std * head.half_range).log()
    # gSDE may share one std among all components
    log_std += offsets if log_std.shape[-1] == len(offsets) else offsets.mean()


def perturb_output_bias(
    functional_policy: FunctionalPolicy, weights: th.Tensor, distance: float, rng: np.random.Generator
) -> th.Tensor:
    """A copy of ``weights`` with noise of std ``distance``, in logits or half ranges, on the output bias."""
    perturbed, layer = weights.clone(), get_output_layer(functional_policy)
    if layer is not None:
        noise = distance * th.as_tensor(rng.standard_normal(layer.out_features)).to(weights)
        _, bias = functional_policy.get_layer_views(perturbed, layer)
        if head := get_gaussian_head(functional_policy.head):
            noise[-head.n_components :] *= head.half_range
        bias += noise
    frozen_mask = functional_policy.frozen_mask
    return perturbed if frozen_mask is None else th.where(frozen_mask, weights, perturbed)


def standardize_input_layers(
    functional_policy: FunctionalPolicy,
    weights: th.Tensor,
    layer_names: Collection[str],
    states: States,
    config: LearnerConfig,
) -> th.Tensor:
    """A copy of ``weights`` in which the named layers' random weights apply to standardized inputs, not raw ones."""
    weights, frozen_mask = weights.clone(), functional_policy.frozen_mask
    layers = {functional_policy.policy.get_submodule(name) for name in layer_names}
    # One layer at a time, because each changes what the next reads
    for layer in (layer for layer in functional_policy.input_layers if layer in layers):
        if frozen_mask is not None and any(m.any() for m in functional_policy.get_layer_views(frozen_mask, layer)):
            continue
        stats = make_input_stats(functional_policy, layer, config)
        [inputs] = functional_policy.compute_layer_inputs(weights, states, [layer])
        stats.update(inputs, len(states))
        matrix, bias = functional_policy.get_layer_views(weights, layer)
        scale = get_input_scale(functional_policy, stats, config)
        # With only zeros here and in the output matrix, neither would ever get a gradient
        matrix *= scale if scale.any() else 1 / (stats.center.abs().max().item() or 1.0)
        bias -= (matrix.double() @ stats.center.double()).to(bias)
    return weights


@th.no_grad()
def standardize_extractor(policy: ActorCriticPolicy, states: States, config: LearnerConfig) -> None:
    """Fit each new CNN that the critic trains to the first images."""
    extractor = policy.vf_features_extractor
    with ExitStack() as stack:
        for part in extractor.extractors.values() if type(extractor) is CombinedExtractor else [extractor]:
            if any(isinstance(module, nn.Conv2d) for module in part.modules()):
                stack.enter_context(standardize_cnn(part, config))
        extract_features(policy, extractor, states.observations)
