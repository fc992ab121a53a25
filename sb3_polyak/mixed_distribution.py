"""The action distribution of a policy for a ``Dict`` or ``Tuple`` action space."""

from typing import Self

import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution
from torch import nn
from torch.distributions import Categorical, Normal

from sb3_polyak.action_layout import ActionLayout


class MixedDistribution(DiagGaussianDistribution):
    """
    Independent categorical and Gaussian components, over the layout's ``flat_space``.

    As a ``DiagGaussianDistribution``, it gets an ``action_net`` and a ``log_std`` from SB3's policies. The outputs of
    ``action_net`` are the logits, followed by the means.
    """

    def __init__(self, layout: ActionLayout):
        super().__init__(layout.n_logits + layout.n_continuous)
        self._layout = layout
        self.categoricals: list[Categorical] = []

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> tuple[nn.Module, nn.Parameter]:
        log_std = nn.Parameter(th.full((self._layout.n_continuous,), float(log_std_init)))
        return nn.Linear(latent_dim, self.action_dim), log_std

    def proba_distribution(self, mean_actions: th.Tensor, log_std: th.Tensor) -> Self:
        *logits, means = mean_actions.split([*self._layout.choice_sizes.tolist(), self._layout.n_continuous], dim=1)
        self.categoricals = [Categorical(logits=part) for part in logits]
        self.distribution = Normal(means, log_std.exp())
        return self

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        terms = (factor.log_prob(actions[:, index]) for index, factor in enumerate(self.categoricals))
        return sum(terms, super().log_prob(actions[:, self._layout.n_choices :]))

    def entropy(self) -> th.Tensor:
        return sum((factor.entropy() for factor in self.categoricals), self.distribution.entropy().sum(dim=1))

    def sample(self) -> th.Tensor:
        return self._concatenate([factor.sample() for factor in self.categoricals], super().sample())

    def mode(self) -> th.Tensor:
        return self._concatenate([factor.logits.argmax(dim=1) for factor in self.categoricals], super().mode())

    @staticmethod
    def _concatenate(indices: list[th.Tensor], values: th.Tensor) -> th.Tensor:
        return th.cat([*(column[:, None].to(values.dtype) for column in indices), values], dim=1)
