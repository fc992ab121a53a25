"""
Corrects the critic's gradient where it disagrees with real returns.

A bootstrapped critic is biased wherever the observation hides part of the state. The score-function gradient of its TD
errors measures that bias, with much noise. So a running regression models it as a function of the state, and its
prediction is added only as far as it has held on later rollouts.

The model is over fixed features of the state. An average of gradients for the weights would go stale as those move, and
the natural gradient would amplify the stale part.
"""

from dataclasses import dataclass
from typing import Self

import torch as th

from sb3_polyak.data.replay_buffer import ReplayBuffer
from sb3_polyak.functional.returns import accumulate_backward


def compute_credits(
    replay_buffer: ReplayBuffer, td_errors: th.Tensor, decay: float, trace_length: int
) -> tuple[th.Tensor, th.Tensor]:
    """
    Each recent action's discounted sum of the newest TD errors, as with an eligibility trace.

    :param td_errors: Of the newest transitions of the buffer, as (time, environment)
    :param decay: ``gamma * lambda``
    :param trace_length: How many vector steps before those also receive credit
    :return: The indices of the on-policy transitions that receive any credit, and their credits, which are scaled so
        that their mean stands for the mean over new steps
    """
    n_envs, end = td_errors.shape[1], replay_buffer.end
    n_earlier = min(trace_length, replay_buffer.size() // n_envs - len(td_errors))
    errors = th.nn.functional.pad(td_errors - td_errors.mean(), (0, 0, n_earlier, 0))
    indices = th.arange(end - errors.numel(), end, device=errors.device)
    has_successor = (replay_buffer.read("strides", indices) == n_envs).view_as(errors)
    credits = accumulate_backward(errors, decay * has_successor.to(errors)).flatten()
    is_on_policy = replay_buffer.read("log_probs", indices).isfinite()
    is_used = is_on_policy & (credits != 0)
    return indices[is_used], credits[is_used] * is_used.sum() / is_on_policy[-td_errors.numel() :].sum().clamp(min=1)


@dataclass(frozen=True)
class BiasModel:
    """Moving averages for a ridge regression from features to the bias of each distribution parameter's gradient."""

    feature_moments: th.Tensor
    cross_moments: th.Tensor
    weights: th.Tensor
    covariance: th.Tensor
    """Per parameter, of the predictions and the later samples."""
    variance: th.Tensor
    """Per parameter, of the predictions."""

    @classmethod
    def make_empty(cls, n_features: int, n_params: int, device: th.device) -> Self:
        shapes = (n_features, n_features), (n_features, n_params), (n_features, n_params), (n_params,), (n_params,)
        return cls(*(th.zeros(shape, device=device) for shape in shapes))

    def add_samples(self, features: th.Tensor, gradients: th.Tensor, rate: float, ridge: float) -> Self:
        """The model after these samples, on which it is first tested."""
        predictions = features @ self.weights
        covariance = self.covariance.lerp((predictions * gradients).mean(dim=0), rate / 2)
        variance = self.variance.lerp(predictions.square().mean(dim=0), rate / 2)
        feature_moments = self.feature_moments.lerp(features.T @ features / len(features), rate)
        cross_moments = self.cross_moments.lerp(features.T @ gradients / len(features), rate)
        weights = th.linalg.solve(feature_moments + ridge * th.eye(len(feature_moments)).to(features), cross_moments)
        return type(self)(feature_moments, cross_moments, weights, covariance, variance)

    @property
    def coefficients(self) -> th.Tensor:
        """Per parameter, from 0 to 1, the fraction of a prediction that is expected to recur."""
        return (self.covariance / self.variance).nan_to_num().clamp(0, 1)

    def predict(self, features: th.Tensor) -> th.Tensor:
        return features @ self.weights * self.coefficients
