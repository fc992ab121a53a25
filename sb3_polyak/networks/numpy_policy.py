"""Acting with SB3's MLP in NumPy. On a few observations, torch's overhead is several times the arithmetic."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_polyak.config import LearnerConfig
from sb3_polyak.history import Observation, get_history
from sb3_polyak.networks.functional_policy import MlpFunctionalPolicy, is_builtin_mlp
from sb3_polyak.networks.introspection import overrides_method
from sb3_polyak.policies import is_squashed
from sb3_polyak.spaces import make_action_converter
from sb3_polyak.threads import MAX_SINGLE_THREAD_PRODUCT, limit_threads


class NumpyMlpPolicy:
    """:param tensors: They stand in for the policy's ``parameters``. Those on the CPU are viewed, and others copied."""

    def __init__(self, functional_policy: MlpFunctionalPolicy, tensors: Sequence[th.Tensor]):
        arrays = [tensor.numpy(force=True) for tensor in tensors]
        self._is_tanh, self._is_binary = functional_policy.is_tanh, functional_policy.is_binary
        self._log_std = arrays[0] if functional_policy.is_gaussian else None
        self._layers = [(matrix.T, bias) for matrix, bias in functional_policy.get_layers(arrays)]

    def compute_params(self, inputs: np.ndarray) -> np.ndarray:
        """The unmasked distribution parameters for flattened observations or features."""
        outputs = inputs
        for matrix, bias in self._layers:
            if outputs is not inputs:
                outputs = np.tanh(outputs, out=outputs) if self._is_tanh else np.maximum(outputs, 0, out=outputs)
            outputs = outputs.dot(matrix)
            outputs += bias
        if self._is_binary:
            return np.stack([np.zeros_like(outputs), outputs], axis=2).reshape(len(outputs), -1)
        if self._log_std is None:
            return outputs
        return np.concatenate([outputs, self._log_std[None].repeat(len(outputs), axis=0)], axis=1)


class MlpPredictor:
    """``predict`` on views of a policy's weights. It is rebuilt whenever the policy's modules or storages change."""

    def __init__(self, config: LearnerConfig):
        self._config = config
        self._modules: list[nn.Module] = []
        self._structure: list = []

    def __reduce__(self) -> tuple:
        # Copies of the views would no longer follow the weights
        return MlpPredictor, (self._config,)

    def _describe_structure(self, policy: ActorCriticPolicy) -> list:
        structure: list[Any] = [policy, policy.action_dist]
        for module in self._modules:
            # The number of attributes shows that a method has been replaced on the instance
            structure += (
                len(vars(module)),
                *module._modules.values(),
                *module._forward_hooks,
                *module._forward_pre_hooks,
            )
            for parameter in module._parameters.values():
                structure.append(parameter is not None and parameter.data_ptr())
        return structure

    def _rebuild(self, policy: ActorCriticPolicy) -> None:
        self._host_policy = None
        is_supported = is_builtin_mlp(policy) and policy.device.type == "cpu" and not get_history(policy)
        if is_supported and not overrides_method(policy, "predict", "_predict", "obs_to_tensor"):
            self._network = MlpFunctionalPolicy(policy, self._config)
            self._convert = make_action_converter(policy.action_space, is_squashed(policy), policy.squash_output)
            self._host_policy = NumpyMlpPolicy(self._network, self._network.parameters)
        self._modules = [policy, policy.action_net, *policy.pi_features_extractor.modules()]
        self._modules += policy.mlp_extractor.modules()
        self._structure = self._describe_structure(policy)

    def _compute_params(self, host_policy: NumpyMlpPolicy, observations: np.ndarray) -> np.ndarray:
        network, size = self._network, self._config.batch_size
        if len(observations) <= size:
            return host_policy.compute_params(network.format.flatten(observations, network.policy.normalize_images))
        # The activations of a chunk stay in the processor's cache
        chunks = (observations[start : start + size] for start in range(0, len(observations), size))
        return np.concatenate([self._compute_params(host_policy, chunk) for chunk in chunks])

    def predict(self, policy: ActorCriticPolicy, observation: Observation, deterministic: bool, masks: Any) -> Any:
        """Return the actions, or None unless the policy is SB3's MLP and ``observation`` has its space's shapes."""
        if self._describe_structure(policy) != self._structure:
            self._rebuild(policy)
        if self._host_policy is None:
            return None
        network = self._network
        observations, is_batch = network.format.pack_input(observation)
        if observations is None or network.format.find_invalid_value(observations):
            return None
        is_small = len(observations) * network.n_weights < MAX_SINGLE_THREAD_PRODUCT
        with nullcontext() if is_small else limit_threads(network.n_weights):
            params = self._compute_params(self._host_policy, observations)
            # The policy's own `predict` reports weights that are not finite
            if not math.isfinite(np.vdot(params, params)):
                return None
        actions = self._convert(network.layout.select_actions(params, deterministic, masks))
        return network.layout.unflatten(actions if is_batch else actions[0, ...])
