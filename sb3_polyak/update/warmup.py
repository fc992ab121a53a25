"""Short steps while the critic has seen only the good side of a policy, and would lead it over the nearest edge."""

from dataclasses import dataclass


@dataclass
class Warmup:
    """An interval of the step count."""

    start: int = 0
    duration: int = 0

    def begin(self, n_steps: int, duration: int) -> None:
        """Start a warm-up, unless one is running: weights that are replaced repeatedly must still be trained."""
        if n_steps >= self.start + self.duration:
            self.start, self.duration = n_steps, duration

    def compute_remaining(self, n_steps: int, frozen_fraction: float) -> float:
        """1 during the first ``frozen_fraction`` of the interval, then falling linearly to 0 at its end."""
        if n_steps >= self.start + self.duration:
            return 0.0
        return min((1 - (n_steps - self.start) / self.duration) / (1 - frozen_fraction), 1.0)
