"""The action head of a ``Dict`` or ``Tuple`` action space."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch.distributions import Distribution, kl_divergence, register_kl

from sb3_polyak.action_layout import get_action_layout
from sb3_polyak.networks.action_heads import (
    ActionHead,
    CategoricalHead,
    EntropyWeights,
    GaussianHead,
    QFunction,
    make_action_head,
)


class ProductDistribution(Distribution):
    """Distributions with the batch shape (state, component), concatenated along the components."""

    def __init__(self, factors: list[Distribution]):
        self.factors, self._sizes = factors, [factor.batch_shape[1] for factor in factors]
        super().__init__(th.Size([factors[0].batch_shape[0], sum(self._sizes)]), validate_args=False)

    def log_prob(self, value: th.Tensor) -> th.Tensor:
        pairs = zip(self.factors, value.split(self._sizes, dim=1), strict=True)
        return th.cat([factor.log_prob(part) for factor, part in pairs], dim=1)

    def entropy(self) -> th.Tensor:
        return th.cat([factor.entropy() for factor in self.factors], dim=1)


@register_kl(ProductDistribution, ProductDistribution)
def _compute_product_kl(old: ProductDistribution, new: ProductDistribution) -> th.Tensor:
    return th.cat(list(map(kl_divergence, old.factors, new.factors)), dim=1)


class MixedHead(ActionHead):
    """
    Parameters, actions and noise hold the columns of ``categorical``, then those of ``gaussian``.

    The critic reads the continuous components and has outputs for the discrete ones, so the value of a continuous
    action can depend on the chosen options. Given the state, the policy samples the two parts independently.
    """

    action_dtype = np.float32

    def __init__(self, categorical: CategoricalHead, gaussian: GaussianHead):
        self.categorical, self.gaussian = categorical, gaussian
        self.n_components = categorical.n_components + gaussian.n_components
        self.n_params = categorical.n_params + gaussian.n_params
        self.n_critic_inputs, self.n_critic_outputs = gaussian.n_critic_inputs, categorical.n_critic_outputs

    def _split_params(self, params: Any) -> tuple[Any, Any]:
        return params[:, : self.categorical.n_params], params[:, self.categorical.n_params :]

    def _split_components(self, values: Any) -> tuple[Any, Any]:
        # From the end, since the critic's noise has only the continuous columns
        return values[..., : -self.gaussian.n_components], values[..., -self.gaussian.n_components :]

    def sample_noise(self, n_envs: int, rng: np.random.Generator) -> np.ndarray:
        return np.concatenate([head.sample_noise(n_envs, rng) for head in (self.categorical, self.gaussian)], axis=1)

    def sample_actions(self, params: np.ndarray, noise: np.ndarray, noise_scales: np.ndarray) -> np.ndarray:
        (logits, gaussian_params), (uniform, normal) = self._split_params(params), self._split_components(noise)
        indices = self.categorical.sample_actions(logits, uniform, noise_scales)
        values = self.gaussian.sample_actions(gaussian_params, normal, noise_scales)
        return np.concatenate([indices, values], axis=1, dtype=self.action_dtype)

    def get_distribution(self, params: th.Tensor) -> ProductDistribution:
        logits, gaussian_params = self._split_params(params)
        factors = self.categorical.get_distribution(logits), self.gaussian.get_distribution(gaussian_params)
        return ProductDistribution(list(factors))

    def make_fisher_product(self, params: th.Tensor) -> Callable[[th.Tensor], th.Tensor]:
        logits, gaussian_params = self._split_params(params)
        blocks = self.categorical.make_fisher_product(logits), self.gaussian.make_fisher_product(gaussian_params)

        def multiply(tangents: th.Tensor) -> th.Tensor:
            return th.cat([block(part) for block, part in zip(blocks, self._split_params(tangents), strict=True)], 1)

        return multiply

    def compute_inner_product(self, params: th.Tensor, gradients: th.Tensor) -> th.Tensor:
        discrete, continuous = zip(self._split_params(params), self._split_params(gradients), strict=True)
        return self.categorical.compute_inner_product(*discrete) + self.gaussian.compute_inner_product(*continuous)

    def get_critic_inputs(self, actions: th.Tensor) -> th.Tensor:
        return self.gaussian.get_critic_inputs(self._split_components(actions)[1])

    def compute_action_values(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return self.categorical.compute_action_values(outputs, self._split_components(actions)[0].long())

    def _marginalize(self, q_function: QFunction, logits: th.Tensor) -> QFunction:
        """Q as a function of the continuous components alone: its expectation over the discrete ones."""

        def compute_expectation(action_inputs: th.Tensor | None) -> th.Tensor:
            outputs = q_function(action_inputs)
            sample_shape = outputs.shape[:-1]
            repeated_logits = logits.expand(*sample_shape, -1).flatten(0, -2)
            values = self.categorical.compute_state_values(lambda _: outputs.flatten(0, -2), repeated_logits, None)
            return values.view(*sample_shape, 1)

        return compute_expectation

    def compute_state_values(self, q_function: QFunction, params: th.Tensor, noise: th.Tensor | None) -> th.Tensor:
        logits, gaussian_params = self._split_params(params)
        noise = None if noise is None else self._split_components(noise)[1]
        return self.gaussian.compute_state_values(self._marginalize(q_function, logits), gaussian_params, noise)

    def compute_surrogate(
        self, q_function: QFunction, params: th.Tensor, noise: th.Tensor, weights: EntropyWeights
    ) -> th.Tensor:
        """The sum of each part's surrogate, on the expectation of Q over the other part."""
        (logits, gaussian_params), (choice_noise, normal) = self._split_params(params), self._split_components(noise)
        with th.no_grad():
            distribution = self.gaussian.get_distribution(gaussian_params)
            samples = distribution.loc + distribution.scale * th.stack([normal, -normal])
            outputs = q_function(self.gaussian.get_critic_inputs(samples)).mean(dim=0)
        discrete = self.categorical.compute_surrogate(lambda _: outputs, logits, choice_noise, weights)
        marginal = self._marginalize(q_function, logits.detach())
        return discrete + self.gaussian.compute_surrogate(marginal, gaussian_params, normal, weights)


def make_head(policy: ActorCriticPolicy) -> ActionHead:
    """The head for any action space. A nested one whose leaves are all discrete, or all continuous, needs no mix."""
    layout, space = get_action_layout(policy), policy.action_space
    if not (layout.is_nested and layout.n_choices):
        return make_action_head(policy)
    categorical = CategoricalHead(layout.choice_sizes.tolist(), policy.device)
    if not layout.n_continuous:
        return categorical
    assert isinstance(space, spaces.Box)
    box = spaces.Box(space.low[layout.n_choices :], space.high[layout.n_choices :], dtype=np.float64)
    return MixedHead(categorical, GaussianHead(box, False, policy.device))


def get_gaussian_head(head: ActionHead) -> GaussianHead | None:
    """The head of the continuous components, if any. Their means are the last outputs of ``action_net``."""
    head = head.gaussian if isinstance(head, MixedHead) else head
    return head if isinstance(head, GaussianHead) else None
