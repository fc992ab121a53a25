"""A record of the returns, for stopping, warnings and logs. It never affects a gradient."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from sb3_polyak.config import LearnerConfig
from sb3_polyak.functional.convergence import has_improved, has_no_trend
from sb3_polyak.functional.returns import compute_typical_value


@dataclass
class EpisodeStatistics:
    """Episodes, of which a long one is counted in segments. Training never sees those boundaries."""

    recent: list[tuple[float, int, bool]] = field(default_factory=list)
    """The return and the length of the latest segments, and whether each was a whole episode."""
    first_outcome: tuple[float, int] | None = None
    has_varied: bool = False
    """Whether two episodes have ever had different discounted returns."""
    n_steps: int = 0
    """In finished segments."""
    partial_returns: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """Of each environment's segment in progress."""

    def record_steps(self, rows: np.ndarray, config: LearnerConfig) -> None:
        """:param rows: Rows of a ``StepTable``, as (time, environment)"""
        lengths, rewards, max_length = rows["episode_steps"] + 1, rows["rewards"], config.max_segment_length
        is_done = rows["terminated"] | rows["truncated"]
        totals = self.partial_returns.copy() if len(self.partial_returns) == rows.shape[1] else np.zeros(rows.shape[1])
        starts = np.zeros(len(totals), np.int64)
        for time, index in np.argwhere(is_done | (lengths % max_length == 0)).tolist():
            total, length = (
                float(totals[index] + rewards[starts[index] : time + 1, index].sum()),
                int(lengths[time, index]),
            )
            is_whole = bool(is_done[time, index]) and length <= max_length
            self._record_segment(total, (length - 1) % max_length + 1, bool(rows["terminated"][time, index]), is_whole)
            totals[index], starts[index] = 0.0, time + 1
        self.recent = self.recent[-config.n_confirmations :]
        self.partial_returns = totals + (rewards * (np.arange(len(rows))[:, None] >= starts)).sum(axis=0)

    def _record_segment(self, total: float, length: int, terminated: bool, is_whole: bool) -> None:
        # A time limit's length says nothing of the policy, while a discount tells terminated episodes apart by theirs
        outcome = (total, length if total else 0) if terminated else (total / length, 0)
        self.first_outcome = self.first_outcome or outcome
        self.has_varied = self.has_varied or not all(map(math.isclose, outcome, self.first_outcome))
        self.n_steps += length
        self.recent.append((total, length, is_whole))

    def get_recent_score(self) -> tuple[float, float]:
        """The latest mean return and the steps that it sums over; for long episodes, the reward per step and 1."""
        if not self.recent:
            return math.nan, 1.0
        total, length, is_whole = np.mean(self.recent, axis=0).tolist()
        return (total, length) if is_whole == 1 else (total / length, 1.0)


@dataclass
class LearningCurve:
    """The rewards and terminations of consecutive blocks of steps. Unlike a return, a block needs no episode to end."""

    sums: np.ndarray = field(default_factory=lambda: np.zeros((2, 1)))
    """The last block is unfinished."""
    n_steps: int = 0
    n_vector_steps: int = 0
    is_in_dip: bool = False
    """Whether the last block was below the recent median. That is no time to stop."""

    def record_steps(self, rows: np.ndarray, block_size: int) -> int:
        """Return the number of blocks that these steps finish."""
        blocks = (self.n_steps % block_size + np.arange(rows.size)) // block_size
        n_finished = (self.n_steps % block_size + rows.size) // block_size
        sums = np.array([np.bincount(blocks, rows[name].ravel(), n_finished + 1) for name in ("rewards", "terminated")])
        sums[:, 0] += self.sums[:, -1]
        self.sums = np.hstack([self.sums[:, :-1], sums])
        self.n_steps, self.n_vector_steps = self.n_steps + rows.size, self.n_vector_steps + len(rows)
        return n_finished

    def compute_values(self, gamma: float, config: LearnerConfig) -> np.ndarray:
        """The typical discounted return in each finished block."""
        # Without a discount, a block in which nothing terminates would have no value
        gamma = min(gamma, 1 - 1 / config.max_segment_length)
        means = self.sums[:, :-1].T / config.block_size
        return np.array([compute_typical_value(reward, rate, gamma) for reward, rate in means])

    def has_plateaued(self, values: np.ndarray, gamma: float, config: LearnerConfig) -> bool:
        """
        Whether the second half of the curve is flat within its own noise, and clearly above the start.

        :param values: The result of :meth:`compute_values`
        """
        # In many environments, the course of one episode would pass for learning
        min_vector_steps = 2 / max(1 - gamma, 2 / config.max_segment_length)
        n_blocks = self.sums.shape[1] - 1
        if n_blocks <= config.min_blocks - config.n_confirmations or self.n_vector_steps < min_vector_steps:
            return False
        # Episodes that end in step make the values periodic, which hides any change. The rewards still show it.
        halves = [np.array_split(curve, 2) for curve in (values, self.sums[0, :-1])]
        is_plateau = all(has_no_trend(late, config.n_curve_groups) for _, late in halves)
        return is_plateau and any(has_improved(early, late, config.gain_margin) for early, late in halves)


class Progress:
    """
    :param stops_on_small_steps: Whether to use the paper's criterion, that the steps have stayed small. Otherwise the
        learning curve must have plateaued.
    """

    def __init__(self, stops_on_small_steps: bool, config: LearnerConfig):
        self._stops_on_small_steps, self._config = stops_on_small_steps, config
        self.clear()

    def clear(self) -> None:
        self.episodes, self._curve = EpisodeStatistics(), LearningCurve()
        self.n_confirmations = self.n_stalled_updates = 0
        self.max_kl, self.has_warned = 0.0, False

    @property
    def converged(self) -> bool:
        return self.n_confirmations >= self._config.n_confirmations and not self._curve.is_in_dip

    def record_rollout(self, rows: np.ndarray, gamma: float) -> None:
        """:param rows: New rows of a ``StepTable``, as (time, environment)"""
        self.episodes.record_steps(rows, self._config)
        if not self._stops_on_small_steps and (n_blocks := self._curve.record_steps(rows, self._config.block_size)):
            values = self._curve.compute_values(gamma, self._config)
            has_plateaued = self._curve.has_plateaued(values, gamma, self._config)
            self._curve.is_in_dip = bool(values[-1] < np.median(values[len(values) // 2 :]))
            self.n_confirmations = self.n_confirmations + n_blocks if has_plateaued else 0

    def record_update(self, gap: float, step_size: float, kl: float) -> None:
        self.n_stalled_updates = self.n_stalled_updates + 1 if gap > 0 and step_size == 0 else 0
        self.max_kl = max(self.max_kl, kl)
        if self._stops_on_small_steps:
            is_small = 0 < self.max_kl >= kl / self._config.small_step_fraction and self.episodes.has_varied
            self.n_confirmations = self.n_confirmations + 1 if is_small else 0

    def pop_warning(self) -> str | None:
        """The likely cause, the first time that there has long been nothing to learn from."""
        if self.has_warned:
            return None
        if not self.episodes.has_varied and self.episodes.n_steps >= self._config.no_signal_steps:
            cause = (
                f"for {self.episodes.n_steps:,} steps every episode has had the same return. Unless the policy had "
                "already solved the task, check that the reward depends on the actions. If it is too sparse to be "
                "found by chance, shape it, or start episodes nearer to the goal"
            )
        elif self.n_stalled_updates >= self._config.n_confirmations:
            cause = (
                f"for {self.n_stalled_updates} updates the scores have differed, but the gradient was 0. Most likely "
                "the policy is deterministic, or has only one legal action: a larger `ent_coef` keeps it exploring"
            )
        else:
            return None
        self.has_warned = True
        return f"No learning signal: {cause}."

    def state_dict(self) -> dict[str, Any]:
        counters = {
            name: getattr(self, name) for name in ("n_confirmations", "n_stalled_updates", "max_kl", "has_warned")
        }
        return {"episodes": asdict(self.episodes), "curve": asdict(self._curve), "counters": counters}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.episodes, self._curve = EpisodeStatistics(**state["episodes"]), LearningCurve(**state["curve"])
        vars(self).update(state["counters"])
