"""
Raises the Polyak constant while steps overshoot.

The gap is partly noise, so where little is left to learn it asks for steps that only shake the policy. The next
gradient then points back along the last step, as in Kesten's rule (1958). A step that has to be cut to its bound was
too long as well, as in the Levenberg-Marquardt method.
"""

import math
from dataclasses import dataclass

import torch as th

from sb3_polyak.config import LearnerConfig
from sb3_polyak.update.policy_optimizer import Direction


@dataclass
class AdaptiveDamping:
    """The multiplier of ``c``, and what is kept of the last step."""

    multiplier: float = 1.0
    moved_index: int | None = None
    previous_direction: th.Tensor | None = None
    """Divided by the directional derivative at its start."""

    def record_gradient(self, policy_index: int, gradient: th.Tensor, config: LearnerConfig) -> None:
        """If this is the gradient at the end of the last step, adapt so that its derivative along that step is 0."""
        direction = self.previous_direction
        # The user may have frozen or replaced layers since
        if policy_index == self.moved_index and direction is not None and direction.shape == gradient.shape:
            self._adapt(-(gradient @ direction.to(gradient)).nan_to_num().clamp(-1, 1).item(), config)

    def record_step(self, policy_index: int, direction: Direction, is_bounded: bool, config: LearnerConfig) -> None:
        """:param is_bounded: Whether the step was shorter than the Polyak rule asked for"""
        self.moved_index = policy_index
        self.previous_direction = direction.vector / direction.derivative if direction.derivative > 0 else None
        self._adapt(float(is_bounded), config)

    def _adapt(self, overshoot: float, config: LearnerConfig) -> None:
        low, high = config.c_multiplier_range
        self.multiplier = min(max(self.multiplier * math.exp(config.c_adaptation_rate * overshoot), low), high)
