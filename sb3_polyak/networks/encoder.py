"""The features that the critic reads: whatever the user's network makes of an observation."""

from contextlib import AbstractContextManager

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, MlpExtractor
from torch import nn
from torch.func import functional_call

from sb3_polyak.networks import introspection
from sb3_polyak.networks.functional_policy import FunctionalPolicy
from sb3_polyak.networks.gradient_hooks import get_gradient_hooks, suspend_hooks
from sb3_polyak.networks.states import States
from sb3_polyak.spaces import fits_cnn


class FeatureReader(nn.Module):
    """The output of the value extractor or, if the user has replaced what follows it, the input of ``value_net``."""

    def __init__(self, policy: ActorCriticPolicy):
        super().__init__()
        self.policy = policy
        has_own_values = introspection.overrides_method(policy, "predict_values")
        self.reads_extractor = type(policy.mlp_extractor) is MlpExtractor and not has_own_values

    def forward(self, states: States) -> th.Tensor:
        policy, latents = self.policy, []
        if self.reads_extractor:
            return introspection.extract_features(policy, policy.vf_features_extractor, states.observations)
        with introspection.watch_inputs([policy.value_net], lambda _, inputs: latents.append(inputs)):
            values = policy.predict_values(introspection.copy_observations(states.observations))
        return (latents[-1] if latents else values).reshape(len(states), -1)


class Encoder:
    """
    Maps states to the user's features, followed by the flattened observation where those may have lost its precision.

    The critic trains the value extractor in place unless the twins train it. Of every other parameter it trains a
    copy, so that its updates never move the leader.
    """

    def __init__(self, functional_policy: FunctionalPolicy):
        policy, self._format = functional_policy.policy, functional_policy.format
        extractor, reader = policy.vf_features_extractor, FeatureReader(policy)
        self.extractor, self._scale_images = extractor, policy.normalize_images
        is_identity = reader.reads_extractor and introspection.is_flattening(extractor)
        self._reader = None if is_identity else reader
        # SB3's CombinedExtractor passes all but the images through
        passes_vectors = type(extractor) is CombinedExtractor and reader.reads_extractor
        parts = {} if is_identity else self._format.parts
        self._skipped_keys = [key for key, space in parts.items() if passes_vectors or fits_cnn(space)]

        self.parameters: dict[str, th.Tensor] = {}
        """What the critic trains, by the name in the policy."""
        self._copies: dict[str, th.Tensor] = {}
        self.trains_in_place = False
        learned_mask = th.zeros(0, dtype=th.bool, device=policy.device)
        if self._reader is not None:
            n_features = self._find_parameters(self._reader, functional_policy)
            learned_mask = introspection.get_learned_mask(extractor, n_features, policy.device)
        size = self.compute_inputs(functional_policy.examples).shape[1]
        self.learned_mask = nn.functional.pad(learned_mask, (0, size - len(learned_mask)))
        """For each output, whether it comes from a layer with weights."""

    @property
    def is_identity(self) -> bool:
        """Whether the output is the flattened observation, so that no user code runs."""
        return self._reader is None

    def _find_parameters(self, reader: FeatureReader, functional_policy: FunctionalPolicy) -> int:
        """Fill ``parameters``, and return the number of the user's features."""
        names = introspection.get_parameter_names(reader)
        trainable = [parameter for parameter in reader.parameters() if parameter.requires_grad]
        with self.enable_derivatives(), suspend_hooks(get_gradient_hooks(reader)):
            features = reader(functional_policy.examples)
            used = introspection.find_used_parameters(features, trainable)
        in_place = set(self.extractor.parameters()) - set(functional_policy.parameters)
        tensors = {p: p if p in in_place else p.detach().clone().requires_grad_() for p in used}
        self.trains_in_place = any(parameter in in_place for parameter in used)
        self.parameters = {name: tensors[p] for name, p in reader.named_parameters() if p in tensors}
        self._copies = {name: tensors[p] for name, p in names.items() if p in tensors and p not in in_place}
        return features.shape[1]

    def enable_derivatives(self) -> AbstractContextManager:
        return th.enable_grad() if self._reader is None else introspection.enable_derivatives(self._reader)

    def get_copied_parameters(self) -> dict[str, th.Tensor]:
        """The trained tensors that are not part of the policy."""
        return {name: tensor for name, tensor in self.parameters.items() if name in self._copies}

    def reload_copies(self) -> None:
        """Restart the copies from the policy's present values."""
        for name, tensor in self._copies.items() if self._reader else ():
            tensor.data.copy_(self._reader.get_parameter(name))  # type: ignore[union-attr]

    def compute_inputs(self, states: States) -> th.Tensor:
        """The critic's inputs for one chunk of states. ``states.features`` is reused if it is set."""
        if self._reader is None:
            return self._format.flatten_tensor(states.observations, self._scale_images)
        if states.features is not None and self._reader.reads_extractor:
            features = states.features
        elif self._copies:
            features = functional_call(self._reader, self._copies, (states,), tie_weights=False)
        else:
            features = self._reader(states)
        if len(self._skipped_keys) == len(self._format.parts):
            return features.float()
        vectors = self._format.flatten_tensor(states.observations, self._scale_images, self._skipped_keys)
        return th.cat([features.float(), vectors], dim=1)
