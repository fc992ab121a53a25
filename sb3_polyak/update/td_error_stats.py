"""How noisy the critic's targets are."""

import math
from dataclasses import dataclass

import torch as th


@dataclass
class TdErrorStats:
    """Running statistics of the TD errors on steps that the critic had not trained on."""

    std: float = 0.0
    mean_absolute: float = 0.0
    """About their mean. Unlike ``std``, it is not dominated by rare, large rewards."""
    variance_fraction: float = 0.0
    """Their variance, as a fraction of that of the one-step targets."""

    def update(self, td_errors: th.Tensor, predictions: th.Tensor, rate: float, horizon: float) -> None:
        std, spread = td_errors.std(correction=0).item(), predictions.std(correction=0).item()
        self.std += rate * (std - self.std)
        self.mean_absolute += rate * ((td_errors - td_errors.mean()).abs().mean().item() - self.mean_absolute)
        if spread > 0:
            # To a new critic everything is noise, so this starts at 0 and moves slowly
            weight, fraction = len(td_errors) / (len(td_errors) + horizon), (std / math.hypot(std, spread)) ** 2
            self.variance_fraction += weight * (fraction - self.variance_fraction)
