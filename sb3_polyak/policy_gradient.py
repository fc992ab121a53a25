"""Policy gradient with one policy: the control that shows what the twins add, and the paper's baseline."""

import math
from copy import copy
from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_polyak.base_algorithm import DEFAULT_GAE_LAMBDA, DEFAULT_STATS_WINDOW_SIZE, PolicyGradientBase
from sb3_polyak.functional.step_size import compute_polyak_step_size
from sb3_polyak.validation import ArgumentError

DEFAULT_KL = 0.02


class PolicyGradient(PolicyGradientBase):
    """
    One policy, on the collector and the estimators of :class:`TwinPolyakPG`, which documents the other arguments.

    The textbook's actor-critic is ``step_rule="sgd"``. REINFORCE adds ``estimator="gpomdp", standardize=False``, which
    scores the start value. The weights of a compatible critic are the natural gradient. On an endless task ``gamma=1``
    maximises the average reward, which ranks policies as the average value does.

    :param step_rule: "kl" for steps of a fixed KL divergence, "sgd" or "adam" for steps by a learning rate,
        or "sps" for the stochastic Polyak step towards a known optimum
    :param learning_rate: For "sgd" and "adam": a number, or a function of the remaining progress (from 1 to 0)
    :param optimal_score: For "sps": the best score that a policy can have, the paper's V*
    :param c: For "sps": the constant of the Polyak step, 1 if left out
    :param max_step_size: A bound on the step size, which makes "sps" SPS_max
    :param max_kl: For "kl", the divergence of each step, 0.02 if left out. For the other rules, an optional bound.
    :param natural_gradient: Whether to step along the natural gradient. If left out, only "kl" does.
    """

    algorithm = "PolicyGradient"
    saved_policies: ClassVar[list[str]] = ["policy"]
    charts: ClassVar[dict[str, list[str]]] = {
        "Step size": ["train/step_size"],
        "KL divergence of the step": ["train/kl"],
    }

    step_rule: str
    optimal_score: float | None
    c: float | None
    max_step_size: float | None

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        *,
        step_rule: str = "kl",
        learning_rate: float | Schedule | None = None,
        optimal_score: float | None = None,
        c: float | None = None,
        max_step_size: float | None = None,
        max_kl: float | Schedule | None = None,
        n_episodes: int | None = None,
        n_steps: int | None = None,
        replay_ratio: float | None = None,
        gamma: float | None = None,
        gae_lambda: float = DEFAULT_GAE_LAMBDA,
        ent_coef: float | Schedule = 0.0,
        estimator: str = "critic",
        natural_gradient: bool | None = None,
        standardize: bool = True,
        memory: bool = False,
        use_masking: bool = True,
        relabel_goals: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        stats_window_size: int = DEFAULT_STATS_WINDOW_SIZE,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Any,
    ):
        if natural_gradient is None:
            natural_gradient = step_rule == "kl"
        if max_kl is None and step_rule == "kl":
            max_kl = DEFAULT_KL
        super().__init__(locals())

    def _check_settings(self) -> None:
        super()._check_settings()
        rule = f"`step_rule={self.step_rule!r}`"
        if self.step_rule in ("sgd", "adam"):
            if self.learning_rate is None:
                raise ArgumentError(f"{rule} needs a `learning_rate`.")
        elif self.learning_rate:
            raise ArgumentError(f"{rule} has no use for a `learning_rate`.")
        if self.step_rule == "sps":
            if self.optimal_score is None:
                raise ArgumentError(f"{rule} needs the `optimal_score`. If that is unknown, use TwinPolyakPG.")
        elif self.optimal_score is not None or self.c is not None:
            raise ArgumentError(f"{rule} has no use for an `optimal_score` or a `c`.")
        if self.step_rule == "kl" and self.max_kl in (None, math.inf):
            raise ArgumentError(f"{rule} needs a finite `max_kl`.")

    def train(self) -> None:
        """Take one step along the gradient."""
        with self._begin_update() as learner:
            estimator, optimizer = learner.estimator, learner.optimizer
            # With a critic the gradient is per step, so it is scaled to the steps that the score sums over
            has_critic = self.estimator == "critic"
            score, n_steps = (
                learner.progress.episodes.get_recent_score()
                if has_critic
                else (estimator.compute_scores()[0].value, 1.0)
            )
            metrics = estimator.update_critic()

            gradient = estimator.compute_gradient(0)
            gradient = gradient._replace(vector=n_steps * gradient.vector)
            # Adam advances on a copy, so that `compute_direction` changes none of the learner's state
            adam = copy(learner.adam)
            direction = optimizer.compute_direction(0, gradient, adam.update if self.step_rule == "adam" else None)
            learner.adam = adam
            step_size = self._compute_step_size(score, direction.derivative) if gradient.vector.any() else 0.0
            # With no leader to fall back on, a warm-up can only shorten the step
            factor, max_kl = 1 - estimator.warmup_remaining, self._evaluate_schedule("max_kl")
            bounded_size = factor * min(step_size, self.max_step_size or math.inf)
            step = optimizer.apply_step(0, direction, bounded_size, max_kl and factor**2 * max_kl)

            self._log_update(gradient, step, step.size < step_size, metrics | {"score": score})
            learner.finish_iteration(0, 0.0, step)

    def _compute_step_size(self, score: float, directional_derivative: float) -> float:
        """The step size before any bound."""
        if self.step_rule == "kl":
            return math.inf
        if self.optimal_score is not None:
            return compute_polyak_step_size(self.optimal_score - score, directional_derivative, self.c or 1.0)
        return FloatSchedule(self.learning_rate)(self._current_progress_remaining)
