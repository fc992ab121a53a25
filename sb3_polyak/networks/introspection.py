"""What a user's policy consists of."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sb3_polyak.mixed_distribution import MixedDistribution
from sb3_polyak.networks.gradient_hooks import get_gradient_hooks
from sb3_polyak.policies import BUILTIN_POLICIES
from sb3_polyak.spaces import shift_by_start

BUILTIN_BASES = {base for policy_class in BUILTIN_POLICIES for base in policy_class.__mro__}


def overrides_method(policy: ActorCriticPolicy, *names: str) -> bool:
    """Whether the policy, or a class of the user's, replaces any of these methods."""
    owners = [policy, *(base for base in type(policy).__mro__ if base not in BUILTIN_BASES)]
    return any(name in vars(owner) for owner in owners for name in names)


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether any part has a forward hook, or a ``forward`` that was assigned to the instance."""
    return any(part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part) for part in module.modules())


def is_flattening(extractor: nn.Module) -> bool:
    """Whether an extractor is SB3's, and only flattens the observation."""
    part_types = {type(part) for part in extractor.modules()}
    is_builtin = part_types <= {FlattenExtractor, CombinedExtractor, nn.ModuleDict, nn.Flatten}
    return is_builtin and not has_forward_hooks(extractor)


def has_shared_cnn(policy: ActorCriticPolicy) -> bool:
    """Whether actions and values read one features extractor, which has a convolution."""
    extractor = policy.pi_features_extractor
    return extractor is policy.vf_features_extractor and any(isinstance(m, nn.Conv2d) for m in extractor.modules())


def get_mlp_layers(policy: ActorCriticPolicy) -> list[nn.Linear] | None:
    """The layers from the features to the actions, if they are SB3's trainable MLP with tanh or ReLU and no hooks."""
    mlp = policy.mlp_extractor
    if type(mlp) is not MlpExtractor or type(mlp.policy_net) is not nn.Sequential:
        return None
    network = nn.Sequential(*mlp.policy_net, policy.action_net)
    parameters = [*network.parameters(), *policy.parameters(recurse=False)]
    is_builtin = (
        not overrides_method(policy, "get_distribution", "_get_action_dist_from_latent")
        and type(policy.action_dist).__module__ in (Distribution.__module__, MixedDistribution.__module__)
        and not policy.use_sde
        and policy.activation_fn in (nn.Tanh, nn.ReLU)
        and list(map(type, network)) == [nn.Linear, policy.activation_fn] * (len(network) // 2) + [nn.Linear]
        and all(layer.bias is not None for layer in network[::2])
        and all(parameter.requires_grad and parameter.dtype == th.float32 for parameter in parameters)
        and not (has_forward_hooks(mlp) or has_forward_hooks(network) or get_gradient_hooks(policy))
    )
    return [layer for layer in network if isinstance(layer, nn.Linear)] if is_builtin else None


def extract_features(policy: ActorCriticPolicy, extractor: nn.Module, observations: PyTorchObs) -> th.Tensor:
    """An extractor's output after the policy's preprocessing."""
    space = policy.observation_space
    observations = shift_by_start(copy_observations(observations), space, -1)
    if type(extractor) is NatureCNN and th.is_grad_enabled() and isinstance(observations, th.Tensor):
        # This layout speeds the backward pass up. Another extractor may need the usual one, for `view`.
        observations = observations.contiguous(memory_format=th.channels_last)
    return extractor(preprocess_obs(observations, space, policy.normalize_images))


def copy_observations(observations: PyTorchObs) -> PyTorchObs:
    """A copy for a user's module, which may work in place."""
    if isinstance(observations, dict):
        return {key: part.clone() for key, part in observations.items()}
    return observations.clone()


def get_learned_mask(extractor: nn.Module, n_features: int, device: th.device) -> th.Tensor:
    """Which of an extractor's features come from layers with weights."""
    if type(extractor) is CombinedExtractor:
        parts: Any = extractor._observation_space
        mask = [
            hasattr(module, "features_dim")
            for key, module in extractor.extractors.items()
            for _ in range(getattr(module, "features_dim", spaces.flatdim(parts[key])))
        ]
        if len(mask) == n_features:
            return th.tensor(mask, device=device)
    return th.full((n_features,), any(True for _ in extractor.parameters()), device=device)


@contextmanager
def watch_inputs(layers: Iterable[nn.Module], report: Callable[[Any, th.Tensor], None]) -> Iterator[None]:
    """Call ``report(layer, inputs)`` whenever one of the layers runs."""
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda module, inputs: report(module, inputs[0])))
        yield


@contextmanager
def enable_derivatives(module: nn.Module) -> Iterator[None]:
    """Record a graph, on kernels that have a second derivative. The fused attention kernels have none."""
    with ExitStack() as stack, th.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        if any(isinstance(part, nn.RNNBase) for part in module.modules()):
            # cuDNN's recurrent layers lack even the first derivative in evaluation mode
            stack.callback(setattr, th.backends.cudnn, "enabled", th.backends.cudnn.enabled)
            th.backends.cudnn.enabled = False
        yield


def find_used_parameters(output: th.Tensor, candidates: list[nn.Parameter]) -> list[nn.Parameter]:
    """The candidates that ``output`` depends on."""
    if not (output.requires_grad and candidates):
        return []
    gradients = th.autograd.grad(output.sum(), candidates, allow_unused=True)
    return [parameter for parameter, gradient in zip(candidates, gradients, strict=True) if gradient is not None]


def get_parameter_names(module: nn.Module) -> dict[str, nn.Parameter]:
    """Each module's parameters under one name, as ``functional_call`` needs them without ``tie_weights``."""
    return {
        name: parameter
        for prefix, part in module.named_modules()
        for name, parameter in part.named_parameters(prefix, recurse=False)
    }
