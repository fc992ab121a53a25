"""A policy as a differentiable function of one weight vector, so that one module serves both twins."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import accumulate, pairwise, starmap
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.func import functional_call

from sb3_polyak.action_layout import get_action_layout
from sb3_polyak.config import LearnerConfig
from sb3_polyak.networks import introspection
from sb3_polyak.networks.gradient_hooks import (
    compute_hooked_gradient,
    get_gradient_hooks,
    suspend_hooks,
    update_frozen_mask,
)
from sb3_polyak.networks.mixed_head import make_head
from sb3_polyak.networks.mlp import MlpJacobian, compute_activations
from sb3_polyak.networks.states import States
from sb3_polyak.observations import ObservationFormat
from sb3_polyak.policies import get_distribution_params

type Objective = Callable[[slice, th.Tensor], th.Tensor]
"""A scalar function of a chunk of the states and of the network's outputs on that chunk."""


class DistributionReader(nn.Module):
    """The parameters of a policy's action distribution."""

    def __init__(self, policy: ActorCriticPolicy):
        super().__init__()
        self.policy = policy

    def forward(self, states: States) -> th.Tensor:
        policy = self.policy
        if states.features is None:
            return get_distribution_params(
                policy.get_distribution(introspection.copy_observations(states.observations))
            )
        latent = policy.mlp_extractor.forward_actor(states.features.clone())
        return get_distribution_params(policy._get_action_dist_from_latent(latent))


def flatten_tensors(tensors: Iterable[th.Tensor], device: th.device) -> th.Tensor:
    """A copy of the tensors' values as one vector."""
    return th.cat([tensor.detach().flatten() for tensor in tensors] or [th.zeros(0, device=device)])


class FunctionalPolicy:
    """
    Runs the policy's own module on the given weights, so hooks and replaced parts hold for both twins.

    :param shares_extractor: Whether the critic trains the features extractor, so that it is not among the weights
    :param reader: What to compute with the policy
    :param excluded: Further parameters to leave out of the weights
    """

    def __init__(
        self,
        policy: ActorCriticPolicy,
        config: LearnerConfig,
        shares_extractor: bool = False,
        reader: type[DistributionReader] = DistributionReader,
        excluded: Collection[th.Tensor] = (),
    ):
        self.policy, self.shares_extractor, self.device = policy, shares_extractor, policy.device
        self.head, self.format = make_head(policy), ObservationFormat(policy.observation_space)
        self.layout = get_action_layout(policy)
        self.max_batch_size = max(config.max_chunk_values // self.format.size, 1)
        self.chunk_size = min(self.max_batch_size, config.max_policy_batch_size)
        self._encoding_chunk_size = max(self.chunk_size // config.n_encoding_chunks, 1)
        self.reads_features = shares_extractor and not introspection.overrides_method(policy, "get_distribution")
        self._reader, self._hooks = reader(policy), get_gradient_hooks(policy)
        self._excluded = {*excluded, *(policy.pi_features_extractor.parameters() if shares_extractor else ())}
        self._names = introspection.get_parameter_names(self._reader)
        self.examples = self.encode(States(self.format.to_tensor(self.format.make_examples(), self.device)))

        self.parameters, self.input_layers = self._find_weights()
        self._sizes = [parameter.numel() for parameter in self.parameters]
        bounds = pairwise(accumulate(self._sizes, initial=0))
        self.parameter_slices: dict[th.Tensor, slice] = dict(zip(self.parameters, starmap(slice, bounds), strict=True))
        self.n_weights = sum(self._sizes)
        self.frozen_mask: th.Tensor | None = None
        """If there are gradient hooks, the weights whose gradient they zero on example inputs."""
        if self._hooks and self.parameters:
            self._probe_hooks(config.twin_distance)

    def _find_weights(self) -> tuple[list[nn.Parameter], list[nn.Linear]]:
        """The trainable parameters that the outputs depend on, and the linear layers that read inputs or features."""
        policy, calls = self.policy, []
        trainable = [p for p in policy.parameters() if p.requires_grad and p not in self._excluded]
        linear_layers = [module for module in policy.modules() if type(module) is nn.Linear]
        watching = introspection.watch_inputs(linear_layers, lambda layer, x: calls.append((layer, x.requires_grad)))
        with self._enable_derivatives(), suspend_hooks(self._hooks), watching:
            parameters = introspection.find_used_parameters(self._run_module({}, self.examples), trainable)
        self._release_graph()
        extractor_layers = {*policy.pi_features_extractor.modules(), *policy.vf_features_extractor.modules()}
        reading_data = [layer for layer, depends_on_weights in calls if not depends_on_weights]
        reading_features = [layer for layer, _ in calls if layer not in extractor_layers][:1]
        layers, used = dict.fromkeys(reading_data + reading_features), set(parameters)
        return parameters, [layer for layer in layers if layer.weight in used and layer.bias in used]

    def _probe_hooks(self, perturbation: float) -> None:
        """Find what the hooks freeze before anything moves. At first, most real gradients are 0 anyway."""
        generator = th.Generator().manual_seed(0)
        ones = [th.ones_like(parameter) for parameter in self.parameters]
        self.frozen_mask = th.zeros(self.n_weights, dtype=th.bool, device=self.device)
        weights = self.get_weights()
        weights += perturbation * th.randn(weights.shape, generator=generator).to(weights)
        coefficients = th.randn(self.compute_outputs(weights, self.examples).shape, generator=generator).to(weights)
        _, mask = self.compute_gradient(weights, self.examples, lambda _, outputs: (coefficients * outputs).sum())
        assert mask is not None
        self.frozen_mask = mask | (compute_hooked_gradient(self.parameters, ones, self.parameters) == 0)

    def _enable_derivatives(self) -> AbstractContextManager:
        return introspection.enable_derivatives(self.policy)

    def _release_graph(self) -> None:
        """SB3's policies keep their last distribution, and cannot be copied while that has a graph."""
        with th.no_grad():
            self._run_module({}, self.examples)

    def _run_module(self, tensors: dict[th.Tensor, th.Tensor], states: States) -> th.Tensor:
        if th.is_grad_enabled():
            tensors = {parameter: parameter.detach() for parameter in self._excluded} | tensors
        replacements = {name: tensors[parameter] for name, parameter in self._names.items() if parameter in tensors}
        if not replacements:
            return self._reader(states)
        return functional_call(self._reader, replacements, (states,), tie_weights=False)

    def _run(self, tensors: Sequence[th.Tensor], states: States) -> th.Tensor:
        pairs = zip(self.parameters, tensors, strict=True)
        return self._run_module({parameter: tensor for parameter, tensor in pairs if tensor is not parameter}, states)

    def forward(self, tensors: Sequence[th.Tensor], states: States) -> th.Tensor:
        """The outputs on one chunk of states, with illegal logits masked. ``tensors`` stand in for ``parameters``."""
        return states.mask_logits(self._run(tensors, states))

    def get_weights(self) -> th.Tensor:
        """A copy of the policy's own weights."""
        return flatten_tensors(self.parameters, self.device)

    def split_weights(self, weights: th.Tensor) -> list[th.Tensor]:
        """Views of a weight vector in the shapes of ``parameters``."""
        pairs = zip(weights.split_with_sizes(self._sizes), self.parameters, strict=True)
        return [part if parameter.ndim == 1 else part.view_as(parameter) for part, parameter in pairs]

    def get_layer_views(self, vector: th.Tensor, layer: nn.Linear) -> tuple[th.Tensor, th.Tensor]:
        """A layer's matrix and bias, as views of a vector that is laid out like the weights."""
        slices = self.parameter_slices
        return vector[slices[layer.weight]].view_as(layer.weight), vector[slices[layer.bias]]

    @th.no_grad()
    def encode(self, states: States) -> States:
        """The states with fresh ``features``, if the twins are heads on a shared extractor."""
        if not self.reads_features:
            return states
        policy, chunks = self.policy, states.get_chunks(self._encoding_chunk_size)
        features = [
            introspection.extract_features(policy, policy.pi_features_extractor, states[chunk].observations)
            for chunk in chunks
        ]
        return replace(states, features=th.cat(features))

    @th.no_grad()
    def compute_outputs(self, weights: th.Tensor, states: States) -> th.Tensor:
        """The outputs on any number of encoded states."""
        tensors = self.split_weights(weights)
        if len(states) <= self.chunk_size:
            return self.forward(tensors, states)
        return th.cat([self.forward(tensors, states[chunk]) for chunk in states.get_chunks(self.chunk_size)])

    def compute_layer_inputs(self, weights: th.Tensor, states: States, layers: list[nn.Linear]) -> list[th.Tensor]:
        """What each of these layers reads."""
        inputs: dict[nn.Linear, list[th.Tensor]] = {layer: [] for layer in layers}
        with introspection.watch_inputs(layers, lambda layer, x: inputs[layer].append(x.reshape(-1, x.shape[-1]))):
            self.compute_outputs(weights, states)
        return [th.cat(inputs[layer]).float() for layer in layers]

    def compute_gradient(
        self, weights: th.Tensor, states: States, objective: Objective
    ) -> tuple[th.Tensor, th.Tensor | None]:
        """
        The gradient of ``objective``, summed over the chunks, after the user's gradient hooks.

        :return: The gradient in double precision, and the weights that the hooks freeze, if there are any hooks
        """
        plain, hooked = (th.zeros_like(weights, dtype=th.float64) for _ in range(2))
        weights = weights.detach().requires_grad_()
        # The user may freeze the whole policy, to let the critic train first
        for chunk in states.get_chunks(self.chunk_size) if self.n_weights else ():
            with self._enable_derivatives(), suspend_hooks(self._hooks):
                value = objective(chunk, self.forward(self.split_weights(weights), states[chunk]))
                plain += th.autograd.grad(value, weights)[0]
            if self._hooks:
                with self._enable_derivatives():
                    # The values of `weights`, with their gradient routed to the parameters that hold the hooks
                    pairs = zip(self.split_weights(weights.detach()), self.parameters, strict=True)
                    value = objective(chunk, self.forward([w + (p - p.detach()) for w, p in pairs], states[chunk]))
                hooked += compute_hooked_gradient([value], [th.ones_like(value)], self.parameters)
        self._release_graph()
        if self.frozen_mask is None:
            return plain, None
        slices = self.parameter_slices.values()
        return hooked, th.cat([update_frozen_mask(self.frozen_mask[s], plain[s], hooked[s]) for s in slices])

    def make_fisher_product(self, weights: th.Tensor, states: States) -> Callable[[th.Tensor], th.Tensor]:
        """The product with the Fisher matrix ``J^T M J`` of the weights, averaged over one chunk of states."""
        weights = weights.detach().requires_grad_()
        with self._enable_derivatives(), suspend_hooks(self._hooks):
            outputs = self.forward(self.split_weights(weights), states)
            compute_jvp = self._make_jvp(weights, states, outputs)
        self._release_graph()
        multiply_outputs = self.head.make_fisher_product(outputs.detach())

        def multiply(vector: th.Tensor) -> th.Tensor:
            with suspend_hooks(self._hooks):
                output_gradients = multiply_outputs(compute_jvp(vector.to(weights.dtype))) / len(states)
                return th.autograd.grad(outputs, weights, output_gradients, retain_graph=True)[0].to(vector.dtype)

        return multiply

    def _make_jvp(self, weights: th.Tensor, states: States, outputs: th.Tensor) -> Callable[[th.Tensor], th.Tensor]:
        # J^T u is linear in u, so its derivative gives J v from a graph that is built once
        cotangent = th.zeros_like(outputs, requires_grad=True)
        [vjp] = th.autograd.grad(outputs, weights, cotangent, create_graph=True)

        def compute_jvp(vector: th.Tensor) -> th.Tensor:
            try:
                return th.autograd.grad(vjp, cotangent, vector, retain_graph=True)[0]
            except RuntimeError:
                # A layer such as EmbeddingBag has no second derivative. Use a central difference.
                step = th.finfo(vector.dtype).eps ** 0.5 * (weights.norm().item() or 1) / (vector.norm().item() or 1)
                ahead, behind = (self.compute_outputs(weights + sign * step * vector, states) for sign in (1, -1))
                return (ahead - behind) / (2 * step)

        return compute_jvp


class MlpFunctionalPolicy(FunctionalPolicy):
    """SB3's MLP without module calls or distribution objects, which are slow and synchronize with the host."""

    def _find_weights(self) -> tuple[list[nn.Parameter], list[nn.Linear]]:
        layers = introspection.get_mlp_layers(self.policy)
        assert layers is not None
        self.is_gaussian = self.layout.n_continuous > 0
        self.is_binary = isinstance(self.policy.action_space, spaces.MultiBinary)
        self.is_tanh = self.policy.activation_fn is nn.Tanh
        log_std: list[Any] = [self.policy.log_std] if self.is_gaussian else []
        return log_std + [parameter for layer in layers for parameter in layer.parameters()], layers[:1]

    def _enable_derivatives(self) -> AbstractContextManager:
        return nullcontext() if th.is_grad_enabled() else th.enable_grad()

    def _release_graph(self) -> None:
        pass

    def _get_inputs(self, states: States) -> th.Tensor:
        if states.features is not None:
            return states.features
        return self.format.flatten_tensor(states.observations, self.policy.normalize_images)

    def get_layers[Array](self, tensors: Sequence[Array]) -> list[tuple[Array, Array]]:
        """Each layer's matrix and bias, among values that stand in for ``parameters``."""
        return list(zip(tensors[self.is_gaussian :: 2], tensors[self.is_gaussian + 1 :: 2], strict=True))

    def _build_params(self, outputs: th.Tensor, tensors: Sequence[th.Tensor]) -> th.Tensor:
        """The distribution parameters. They are linear in the last layer's ``outputs`` and in ``log_std``."""
        if self.is_gaussian:
            return th.cat([outputs, tensors[0].expand(len(outputs), -1)], dim=1)
        return th.stack([th.zeros_like(outputs), outputs], dim=2).flatten(1) if self.is_binary else outputs

    def _run(self, tensors: Sequence[th.Tensor], states: States) -> th.Tensor:
        outputs = compute_activations(self.get_layers(tensors), self._get_inputs(states), self.is_tanh)[-1]
        return self._build_params(outputs, tensors)

    def make_fisher_product(self, weights: th.Tensor, states: States) -> Callable[[th.Tensor], th.Tensor]:
        tensors = self.split_weights(weights)
        jacobian = MlpJacobian(self.get_layers(tensors), self._get_inputs(states), self.is_tanh)
        # The Fisher matrix is 0 in the rows and columns of illegal logits, so their tangents need no mask
        params = states.mask_logits(self._build_params(jacobian.outputs, tensors))
        multiply_params, n_outputs = self.head.make_fisher_product(params), jacobian.outputs.shape[1]

        def multiply(vector: th.Tensor) -> th.Tensor:
            tangents = self.split_weights(vector.to(weights.dtype))
            gradients = multiply_params(self._build_params(jacobian.compute_jvp(self.get_layers(tangents)), tangents))
            parts = jacobian.compute_vjp(gradients[:, 1::2] if self.is_binary else gradients[:, :n_outputs])
            log_std_parts = [gradients[:, n_outputs:].sum(dim=0)] if self.is_gaussian else []
            return th.cat(log_std_parts + parts).div_(len(params)).to(vector.dtype)

        return multiply

    def compute_layer_inputs(self, weights: th.Tensor, states: States, layers: list[nn.Linear]) -> list[th.Tensor]:
        return [self._get_inputs(states) for _ in layers]


def is_builtin_mlp(policy: ActorCriticPolicy, shares_extractor: bool = False) -> bool:
    """Whether the twins' weights are exactly SB3's MLP."""
    has_no_other_weights = shares_extractor or introspection.is_flattening(policy.pi_features_extractor)
    return has_no_other_weights and introspection.get_mlp_layers(policy) is not None


def make_functional_policy(policy: ActorCriticPolicy, config: LearnerConfig, share_cnn: bool) -> FunctionalPolicy:
    """:param share_cnn: Whether to leave a shared extractor with convolutions to the critic"""
    shares_extractor = share_cnn and introspection.has_shared_cnn(policy)
    policy_class = MlpFunctionalPolicy if is_builtin_mlp(policy, shares_extractor) else FunctionalPolicy
    return policy_class(policy, config, shares_extractor)
