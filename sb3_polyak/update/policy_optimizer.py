"""Turns a gradient into a direction, and moves a twin along it within the KL bound."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch as th

from sb3_polyak.config import LearnerConfig
from sb3_polyak.functional.linear_algebra import solve_conjugate_gradient
from sb3_polyak.functional.step_size import backtrack_step_size, compute_kl_step_size
from sb3_polyak.networks.preconditioner import Preconditioner
from sb3_polyak.networks.states import States
from sb3_polyak.networks.twin_policies import TwinPolicies
from sb3_polyak.update.estimator import Gradient


class Direction(NamedTuple):
    """Where to move the weights."""

    start: th.Tensor
    """The weights to move from."""
    vector: th.Tensor
    derivative: float
    """``g.s``: the score gained per unit of step size, to first order."""
    compute_curvature: Callable[[], float]
    """``s.Fs``: twice the KL divergence of a unit step, to second order. It may be costly."""
    state_samples: list[States]
    """The samples on each of which the real divergence has to be within the bound, the rollout's first."""


class Step(NamedTuple):
    """A step that was taken."""

    size: float
    kl: float
    entropy: float


class PolicyOptimizer:
    """
    Moves either twin.

    :param natural_gradient: Whether the direction is the natural gradient, or the gradient itself
    :param standardize: Whether to work in coordinates that are free of the task's units
    """

    def __init__(self, twins: TwinPolicies, natural_gradient: bool, standardize: bool, config: LearnerConfig):
        self._twins, self._config = twins, config
        self.natural_gradient, self.standardize = natural_gradient, standardize
        self.functional_policy = twins.functional_policy
        self.preconditioner = Preconditioner(self.functional_policy, standardize, config)

    def update_running_stats(self, states: States, n_steps: int, recency: float) -> None:
        """:param states: An encoded sample of ``n_steps`` new steps"""
        layers = self.preconditioner.layers
        if not layers:
            return
        inputs = self.functional_policy.compute_layer_inputs(self._twins.leader_weights, states, layers)
        stats = self.preconditioner.stats[layers[0]]
        distances = (inputs[0] - stats.center).abs_().mul_(stats.inverse_scale)
        # Weights that suited an input's old size would saturate the layer, and no step could undo that
        out_of_range_mask = distances.gt_(self._config.max_scale_ratio).mean(dim=0) > 1 - self._config.outlier_quantile
        if out_of_range_mask.any() and not self.functional_policy.shares_extractor:
            self._twins.reset_inputs(layers[0], out_of_range_mask, stats.center)
        self.preconditioner.update_running_stats(inputs, n_steps, recency)

    def compute_direction(
        self, policy_index: int, gradient: Gradient, transform: Callable[[th.Tensor], th.Tensor] | None = None
    ) -> Direction:
        """
        :param policy_index: The twin whose gradient it is
        :param transform: Applied to the direction in standardized coordinates, as Adam's averaging is
        """
        network, config, frozen_mask = self.functional_policy, self._config, gradient.frozen_mask
        start = self._twins.get_weights(policy_index)
        samples = [states.subsample(2 * config.max_policy_batch_size) for states in gradient.state_samples]
        get_fisher_product = cache(
            lambda: network.make_fisher_product(start, samples[-1].subsample(network.chunk_size))
        )

        def apply_masked(function: Callable[[th.Tensor], th.Tensor], vector: th.Tensor) -> th.Tensor:
            return function(vector) if frozen_mask is None else function(vector * ~frozen_mask) * ~frozen_mask

        def multiply_fisher(vector: th.Tensor) -> th.Tensor:
            product = get_fisher_product()(apply_masked(self.preconditioner.transform_step, vector))
            return apply_masked(self.preconditioner.transform_gradient, product)

        vector = standardized = apply_masked(self.preconditioner.transform_gradient, gradient.vector)
        if self.natural_gradient:
            vector = solve_conjugate_gradient(multiply_fisher, standardized, config.cg_damping, config.cg_iterations)
        if transform is not None:
            vector = transform(vector)
        derivative, norm = (standardized @ vector).item(), vector.norm().item()

        def compute_curvature() -> float:
            solves_fisher = self.natural_gradient and transform is None
            return derivative if solves_fisher or norm == 0 else norm * (vector @ multiply_fisher(vector / norm)).item()

        if frozen_mask is not None:
            start = th.where(frozen_mask, self._twins.leader_weights, start)
        step = apply_masked(self.preconditioner.transform_step, vector)
        return Direction(start, step, derivative, compute_curvature, samples)

    def apply_step(self, policy_index: int, direction: Direction, step_size: float, max_kl: float | None) -> Step:
        """Take a step of this size, or the largest smaller one that is finite and within ``max_kl``."""
        network, start, samples = self.functional_policy, direction.start, direction.state_samples
        old_params = [network.compute_outputs(start, states) for states in samples]

        def get_weights(size: float) -> th.Tensor:
            return (start + size * direction.vector).to(start) if size else start

        def compute_kl(size: float) -> float:
            weights = get_weights(size)
            if not weights.isfinite().all():
                return math.inf
            try:
                new_params = [network.compute_outputs(weights, states) for states in samples]
            except ValueError:
                # torch's distributions reject parameters that have overflowed
                return math.inf
            kls = [network.head.compute_kl(*pair).mean() for pair in zip(old_params, new_params, strict=True)]
            return th.stack(kls).max().clamp(min=0).item()

        size, kl = step_size, 0.0
        if max_kl is not None:
            size = min(size, compute_kl_step_size(direction.compute_curvature(), max_kl))
        if size > 0:
            size, kl = backtrack_step_size(size, compute_kl, math.inf if max_kl is None else max_kl)
        self._twins.set_weights(policy_index, get_weights(size))
        return Step(size, kl, network.head.compute_entropies(old_params[0]).mean().item())

    def state_dict(self) -> dict[str, Any]:
        return self.preconditioner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.preconditioner.load_state_dict(state)
