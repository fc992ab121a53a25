"""Running statistics that free a network of the units of its inputs."""

from typing import Any

import torch as th

from sb3_polyak.config import LearnerConfig
from sb3_polyak.functional.statistics import compute_update_rate, merge_moments, winsorize


class RunningStats:
    """
    The recency-weighted mean and scale of each column, robust to outliers.

    ``center`` and ``inverse_scale`` are updated in place, so that a CUDA graph can read them.

    :param learned_mask: Which columns are outputs of a trained layer. Those share one unit, and one that has hardly
        varied may become active at any update, so none is scaled up more than their median.
    """

    def __init__(self, learned_mask: th.Tensor, config: LearnerConfig):
        self._learned_mask, self._config = learned_mask if learned_mask.any() else None, config
        self.count = 0
        mean = variance = extent = th.zeros_like(learned_mask, dtype=th.float64)
        self._moments = th.stack([mean, variance, extent])
        self.center, self.inverse_scale = (th.zeros_like(learned_mask, dtype=th.float32) for _ in range(2))

    def update(self, samples: th.Tensor, n_steps: int, recency: float | None = None) -> None:
        """
        :param n_steps: How many steps ``samples`` stands for
        :param recency: Replaces ``stats_recency``
        """
        config, (mean, variance, extent) = self._config, self._moments
        self.count += n_steps
        rate = compute_update_rate(n_steps, self.count, recency or config.stats_recency)
        clipped, new_extent = winsorize(samples, config.outlier_quantile, config.max_input)
        clipped = clipped.double()
        new_mean = clipped.mean(dim=0)
        new_variance = clipped.sub_(new_mean).square_().mean(dim=0)
        # The extent of an indicator must not decay while that indicator is absent
        extent = th.where(new_extent > 0, th.maximum((1 - rate) * extent, new_extent), extent)
        self._set_moments(th.stack([*merge_moments(mean, variance, new_mean, new_variance, rate), extent]))

    def _set_moments(self, moments: th.Tensor) -> None:
        self._moments = moments
        mean, variance, extent = moments
        scale = th.maximum(variance.sqrt(), extent / self._config.max_input)
        # A column that never varied beyond rounding is ignored: an epsilon in its place would carry units
        scale = th.where(scale > th.finfo(th.float32).eps * mean.abs(), scale, 0)
        if self._learned_mask is not None:
            median = th.where(self._learned_mask & (scale > 0), scale, th.nan).nanmedian().nan_to_num()
            scale = th.maximum(scale, self._learned_mask * median)
        self.center.copy_(mean)
        self.inverse_scale.copy_(scale.reciprocal()).nan_to_num_(posinf=0)

    def standardize_(self, samples: th.Tensor) -> th.Tensor:
        """Convert the samples in place to standard deviations from the mean, within ``max_input``."""
        bound = self._config.max_input
        return samples.sub_(self.center).mul_(self.inverse_scale).clamp_(-bound, bound)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "moments": self._moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Statistics of another number of columns are ignored."""
        if state["moments"].shape == self._moments.shape:
            self.count = state["count"]
            self._set_moments(state["moments"].to(self._moments))
