"""All that depends on the kind of action space: sampling, the distribution, and how a critic values a policy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch.distributions import Categorical, Distribution, Normal, kl_divergence, register_kl

from sb3_polyak.policies import ILLEGAL_LOGIT, is_squashed
from sb3_polyak.spaces import get_box_scale

# The temporaries of a chunk, in double precision, stay in the processor's cache
MAX_KL_CHUNK_VALUES = 2**16

type QFunction = Callable[[th.Tensor | None], th.Tensor]
"""A critic's value outputs in fixed states, as a function of its action inputs, if it has any."""


class EntropyWeights(NamedTuple):
    """The entropy's weight in a state is ``relative`` times the spread of Q there, plus a term in the units of Q."""

    relative: float
    barrier: float
    """For categorical actions, the relative weight of ``-KL(uniform || policy)``."""
    categorical: float
    """That term for each categorical component."""
    gaussian: float
    """That term for all Gaussian components together."""
    narrow_gaussian: float = 0.0
    """An addition to it that vanishes as the std approaches ``narrow_std`` half ranges."""
    narrow_std: float = 1.0


class ActionHead(ABC):
    """
    An action has independent components. ``params`` has one row of distribution parameters per state.

    Actions are raw samples, before any clipping, squashing or shift by the space's ``start``.
    """

    n_components: int
    n_params: int
    action_dtype: type
    n_critic_inputs: int
    n_critic_outputs: int

    @abstractmethod
    def sample_noise(self, n_envs: int, rng: np.random.Generator) -> np.ndarray:
        """The randomness of one action per environment."""

    @abstractmethod
    def sample_actions(self, params: np.ndarray, noise: np.ndarray, noise_scales: np.ndarray) -> np.ndarray:
        """Actions on the host. With fresh ``noise`` and ``noise_scales`` of 1 they follow the distribution."""

    @abstractmethod
    def get_distribution(self, params: th.Tensor) -> Distribution:
        """A distribution with the batch shape (state, component)."""

    @abstractmethod
    def make_fisher_product(self, params: th.Tensor) -> Callable[[th.Tensor], th.Tensor]:
        """Row by row, the product with the Fisher matrix of ``params``."""

    @abstractmethod
    def compute_action_values(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """``Q(s, a)``, from the critic's outputs for ``get_critic_inputs(actions)``."""

    @abstractmethod
    def get_critic_inputs(self, actions: th.Tensor) -> th.Tensor | None:
        """What the critic reads of these actions."""

    @abstractmethod
    def compute_state_values(self, q_function: QFunction, params: th.Tensor, noise: th.Tensor | None) -> th.Tensor:
        """``E[Q(s, a)]``. A Gaussian uses one standard normal ``noise`` sample, or without it the mean action."""

    @abstractmethod
    def compute_surrogate(
        self, q_function: QFunction, params: th.Tensor, noise: th.Tensor, weights: EntropyWeights
    ) -> th.Tensor:
        """Per state, a value whose gradient for ``params`` is that of ``E[Q(s, a)]`` plus the entropy bonus."""

    def compute_inner_product(self, params: th.Tensor, gradients: th.Tensor) -> th.Tensor:
        """A scalar whose gradient for ``params`` is ``gradients``, less any part that changes no probability."""
        return (params * gradients).sum()

    def compute_gradient_scales(self, params: th.Tensor) -> th.Tensor:
        """A column whose square is proportional to the gradient for ``params`` that a fixed advantage causes."""
        return th.ones_like(params[:, :1])

    def compute_log_probs(self, params: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return self.get_distribution(params).log_prob(actions).sum(dim=1)

    def compute_entropies(self, params: th.Tensor) -> th.Tensor:
        return self.get_distribution(params).entropy().sum(dim=1)

    def compute_kl(self, old_params: th.Tensor, new_params: th.Tensor) -> th.Tensor:
        """``KL(old || new)`` per state, in double precision, where small probabilities do not underflow."""
        n_chunks = math.ceil(old_params.numel() / MAX_KL_CHUNK_VALUES)
        pairs = zip(old_params.chunk(n_chunks), new_params.chunk(n_chunks), strict=True)
        return th.cat([kl_divergence(*(self.get_distribution(p.double()) for p in pair)).sum(1) for pair in pairs])


class LogSoftmaxCategorical(Categorical):
    """torch's, but normalized by ``log_softmax``: its ``logsumexp`` is up to ten times as slow on masked logits."""

    def __init__(self, logits: th.Tensor):
        self.logits = self._param = logits.log_softmax(dim=-1)
        self._num_events = logits.shape[-1]
        Distribution.__init__(self, logits.shape[:-1], validate_args=False)


@register_kl(LogSoftmaxCategorical, LogSoftmaxCategorical)
def _compute_categorical_kl(old: Categorical, new: Categorical) -> th.Tensor:
    """The logits are finite, so torch's passes for probabilities of 0 are not needed."""
    return (old.probs * (old.logits - new.logits)).sum(dim=-1)


class CategoricalHead(ActionHead):
    """
    ``params`` holds each component's logits, side by side. The critic gives a base value, and an advantage per logit.

    :param sizes: The number of options of each component
    """

    action_dtype, n_critic_inputs = np.int64, 0

    def __init__(self, sizes: list[int], device: th.device):
        self.sizes = np.array(sizes)
        self.n_components, self.n_params = len(sizes), sum(sizes)
        self.n_critic_outputs = 1 + self.n_params
        options = np.arange(max(sizes))
        self._is_option = options < self.sizes[:, None]
        self._columns = (np.cumsum(sizes) - sizes)[:, None] + options * self._is_option
        self._is_padded = not self._is_option.all()
        self._device_is_option = th.as_tensor(self._is_option, device=device)
        self._device_columns = th.as_tensor(self._columns, device=device)
        self._device_sizes = th.as_tensor(self.sizes, device=device)

    def _split(self, values: th.Tensor, padding: float) -> th.Tensor:
        """Reshape rows that are laid out like the logits to (state, component, option)."""
        if self._is_padded:
            return th.where(self._device_is_option, values[:, self._device_columns], padding)
        return values.unflatten(1, (self.n_components, -1))

    def sample_noise(self, n_envs: int, rng: np.random.Generator) -> np.ndarray:
        return rng.random((n_envs, self.n_components))

    def sample_actions(self, params: np.ndarray, noise: np.ndarray, noise_scales: np.ndarray) -> np.ndarray:
        if self._is_padded:
            params = np.where(self._is_option, params[:, self._columns], ILLEGAL_LOGIT)
        logits = params.reshape(len(params), self.n_components, -1)
        cumulative = np.exp(logits - logits.max(axis=2, keepdims=True), dtype=np.float64).cumsum(axis=2)
        return (cumulative > cumulative[..., -1:] * noise[..., None]).argmax(axis=2)

    def get_distribution(self, params: th.Tensor) -> Categorical:
        return LogSoftmaxCategorical(self._split(params, ILLEGAL_LOGIT))

    def make_fisher_product(self, params: th.Tensor) -> Callable[[th.Tensor], th.Tensor]:
        probs = self._split(params, ILLEGAL_LOGIT).softmax(dim=2)

        def multiply(tangents: th.Tensor) -> th.Tensor:
            weighted = probs * self._split(tangents, 0)
            product = weighted.addcmul_(probs, weighted.sum(dim=2, keepdim=True), value=-1)
            return product[:, self._device_is_option] if self._is_padded else product.flatten(1)

        return multiply

    def compute_inner_product(self, params: th.Tensor, gradients: th.Tensor) -> th.Tensor:
        logits = self.get_distribution(params).logits
        return (th.where(logits > ILLEGAL_LOGIT / 2, logits, 0) * self._split(gradients, 0)).sum()

    def compute_gradient_scales(self, params: th.Tensor) -> th.Tensor:
        probs = self.get_distribution(params).probs
        return (probs * (1 - probs)).sum(dim=2).mean(dim=1, keepdim=True).clamp(min=th.finfo(probs.dtype).eps).sqrt()

    def get_critic_inputs(self, actions: th.Tensor) -> None:
        return None

    def _get_advantages(self, outputs: th.Tensor) -> th.Tensor:
        advantages = self._split(outputs[:, 1:], 0)
        return advantages - advantages.sum(dim=2, keepdim=True) / self._device_sizes[:, None]

    def compute_action_values(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return outputs[:, 0] + self._get_advantages(outputs).gather(2, actions[..., None]).sum(dim=(1, 2))

    def compute_state_values(self, q_function: QFunction, params: th.Tensor, noise: th.Tensor | None) -> th.Tensor:
        outputs, probs = q_function(None), self._split(params, ILLEGAL_LOGIT).softmax(dim=2)
        return outputs[:, 0] + (probs * self._get_advantages(outputs)).sum(dim=(1, 2))

    def compute_surrogate(
        self, q_function: QFunction, params: th.Tensor, noise: th.Tensor, weights: EntropyWeights
    ) -> th.Tensor:
        distribution, advantages = self.get_distribution(params), self._get_advantages(q_function(None))
        is_legal = distribution.logits > ILLEGAL_LOGIT / 2
        uniform = is_legal / is_legal.sum(dim=2, keepdim=True)

        def compute_spread(probs: th.Tensor) -> th.Tensor:
            centered = advantages - (probs * advantages).sum(dim=2, keepdim=True)
            return (probs * centered.square()).sum(dim=2).sqrt()

        temperature = weights.relative * compute_spread(distribution.probs.detach()) + weights.categorical
        barrier = weights.barrier * compute_spread(uniform) * (uniform * distribution.logits).sum(dim=2)
        return ((distribution.probs * advantages).sum(dim=2) + temperature * distribution.entropy() + barrier).sum(1)


class GaussianHead(ActionHead):
    """
    ``params`` holds the means, then the logarithms of the stds. The critic reads the action that the environment gets.

    :param squashed: Whether that action is the tanh of the sample. Otherwise it is the clipped sample.
    """

    action_dtype, n_critic_outputs = np.float32, 1

    def __init__(self, space: spaces.Box, squashed: bool, device: th.device):
        self.n_components = self.n_critic_inputs = spaces.flatdim(space)
        self.n_params, self._squashed = 2 * self.n_components, squashed
        space = spaces.Box(-np.inf, np.inf, space.shape) if squashed else space
        bounds = np.array([space.low.ravel(), space.high.ravel(), *get_box_scale(space)])
        self._low, self._high, self.center, self.half_range = th.as_tensor(bounds, dtype=th.float32, device=device)

    def sample_noise(self, n_envs: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((n_envs, self.n_components), dtype=np.float32)

    def sample_actions(self, params: np.ndarray, noise: np.ndarray, noise_scales: np.ndarray) -> np.ndarray:
        return params[:, : self.n_components] + np.exp(params[:, self.n_components :]) * noise * noise_scales

    def get_distribution(self, params: th.Tensor) -> Normal:
        mean, log_std = params.chunk(2, dim=1)
        return Normal(mean, log_std.exp(), validate_args=False)

    def make_fisher_product(self, params: th.Tensor) -> Callable[[th.Tensor], th.Tensor]:
        precision = self.get_distribution(params).scale ** -2
        return th.cat([precision, th.full_like(precision, 2)], dim=1).mul

    def get_critic_inputs(self, actions: th.Tensor) -> th.Tensor:
        if self._squashed:
            return actions.tanh()
        clipped = actions.clamp(self._low, self._high)
        # At a bound, the derivative of `clamp` is only a half
        return (
            (th.where(clipped == actions, actions, clipped) if actions.requires_grad else clipped) - self.center
        ) / self.half_range

    def compute_action_values(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return outputs[:, 0]

    def compute_state_values(self, q_function: QFunction, params: th.Tensor, noise: th.Tensor | None) -> th.Tensor:
        mean, log_std = params.chunk(2, dim=1)
        return q_function(self.get_critic_inputs(mean if noise is None else mean + log_std.exp() * noise))[:, 0]

    def compute_surrogate(
        self, q_function: QFunction, params: th.Tensor, noise: th.Tensor, weights: EntropyWeights
    ) -> th.Tensor:
        mean, log_std = params.chunk(2, dim=1)
        std = log_std.detach().exp()
        # Antithetic samples cancel the linear part of Q in the gradient of the std
        offsets = std * th.stack([noise, -noise])
        samples = mean.detach() + offsets
        clipped = samples.clamp(self._low, self._high).requires_grad_()
        values = q_function(self.get_critic_inputs(clipped))
        [derivatives] = th.autograd.grad(values.sum(), clipped)
        # Past a bound the true derivative is 0, from which a mean would never return. Drop only its outward part.
        derivatives = th.where((samples - clipped) * derivatives > 0, 0, derivatives)
        excess = (mean - mean.detach().clamp(self._low, self._high)) / self.half_range
        penalty = 0.5 * (derivatives * self.half_range).abs().mean() * excess.square()

        # Where Q has a peak much narrower than the std, differences of Q estimate the gradient with far less noise
        pathwise, differences = derivatives.mean(dim=0), (values[0] - values[1]).detach() / 2 * noise / std
        ratio = (pathwise * std).square().sum(dim=0) / (differences * std).square().sum(dim=0)
        weight = 1 / (1 + ratio.square().nan_to_num(posinf=0))
        mean_gradients = differences.lerp(pathwise, weight)
        # On a parabola the std settles in proportion to the mean's distance from the peak
        spread = differences.abs().lerp(derivatives.abs().mean(dim=0), weight) * std
        variance = (std / self.half_range).square()
        addition = weights.narrow_gaussian * (1 - variance / weights.narrow_std**2).clamp(min=0)
        absolute = (weights.gaussian * (1 - variance) + addition) / self.n_components
        log_std_gradients = (derivatives * offsets).mean(dim=0) + weights.relative * spread + absolute
        return (mean_gradients * mean + log_std_gradients * log_std - penalty).sum(dim=1)


def make_action_head(policy: ActorCriticPolicy) -> ActionHead:
    """The head for a policy's action space. A binary action is a choice of two, as in sb3-contrib's masks."""
    space = policy.action_space
    if isinstance(space, spaces.Box):
        return GaussianHead(space, is_squashed(policy), policy.device)
    if isinstance(space, spaces.MultiBinary):
        return CategoricalHead([2] * space.shape[0], policy.device)
    assert isinstance(space, (spaces.Discrete, spaces.MultiDiscrete))
    return CategoricalHead([int(space.n)] if isinstance(space, spaces.Discrete) else space.nvec.tolist(), policy.device)
