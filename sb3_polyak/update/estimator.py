"""What ``train`` needs of a rollout: each twin's score, and a gradient."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.extra_transitions import ExtraTransitions
from sb3_polyak.data.replay_buffer import ReplayBuffer
from sb3_polyak.data.scheduler import RolloutConfig, RolloutScheduler
from sb3_polyak.functional.scores import Score
from sb3_polyak.networks.states import States
from sb3_polyak.networks.twin_policies import TwinPolicies


class Gradient(NamedTuple):
    """The gradient of a twin's score, in double precision and the reward's units."""

    vector: th.Tensor
    frozen_mask: th.Tensor | None
    """The weights that the user's gradient hooks freeze, if there are any hooks."""
    state_samples: list[States]
    """Encoded samples on each of which a step must obey ``max_kl``. The last is the one for the Fisher matrix."""


class ObjectiveConfig(NamedTuple):
    """The present values of the model's arguments that define the objective and its estimate."""

    gamma: float
    gae_lambda: float
    ent_coef: float


class Estimator(ABC):
    """It lives as long as the model, and owns the scheduler that suits it. No ``compute_*`` method changes state."""

    scheduler: RolloutScheduler
    objective: ObjectiveConfig
    """Set by the learner before each use."""
    replay_buffer: ReplayBuffer | None = None
    extra: ExtraTransitions | None = None
    mixed_states: States | None = None
    """The encoded states of the last gradient, if they include extra transitions."""
    initial_std = 1.0
    """Of ``Box`` actions, in half ranges."""
    exploration_fraction = 0.0
    """The fraction of steps whose action noise should be correlated in time."""
    is_outdated = False
    """Whether an argument has changed since the last :meth:`sync_policy`."""
    warmup_remaining = 0.0
    """From 1 to 0, how much the scores and gradients are still to be distrusted."""

    def __init__(
        self, twins: TwinPolicies, rollout_config: RolloutConfig, config: LearnerConfig, rng: np.random.Generator
    ):
        self.twins, self.config, self.rng = twins, config, rng

    @property
    def n_weights(self) -> int:
        """Of the largest network that an update works on."""
        return self.twins.functional_policy.n_weights

    @abstractmethod
    def sample_states(self) -> States:
        """Some of the full rollout's states, as the policy sees them, not encoded."""

    def get_encoded_states(self) -> States:
        """The same, encoded, once the rollout is closed."""
        return self.sample_states()

    def accept_buffer_edits(self) -> None:  # noqa: B027
        """Check and store what callbacks have written to the rollout buffer."""

    @abstractmethod
    def close_rollout(self) -> None:
        """Finish the rollout buffer, before callbacks see it."""

    @abstractmethod
    def compute_scores(self) -> list[Score]:
        """Each twin's score on the rollout."""

    @abstractmethod
    def update_critic(self) -> dict[str, float]:
        """Learn from the rollout, once the leader is known. Return the values to log under ``train/``."""

    @abstractmethod
    def compute_gradient(self, policy_index: int) -> Gradient:
        """The gradient of a twin's score."""

    @abstractmethod
    def clear(self) -> None:
        """Drop all that was learned about the task, except for the policies."""

    def end_episodes(self) -> None:  # noqa: B027
        """Record that every environment is about to be reset."""

    def sync_policy(self) -> None:  # noqa: B027
        """Adapt to a policy whose modules, hooks or device have changed."""

    def start_warmup(self) -> None:  # noqa: B027
        """Record that the user has put a pretrained policy in the place of the twins'."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All that was learned, without any transitions. Later changes leave it alone."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what ``state_dict`` returned."""
