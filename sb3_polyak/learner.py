"""Everything that learns, apart from SB3's plumbing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.action_sampler import reset_sde_noise
from sb3_polyak.data.collector import Collector
from sb3_polyak.data.demonstrations import convert_episodes
from sb3_polyak.data.hindsight import has_goals
from sb3_polyak.data.memory_estimate import check_memory, estimate_memory
from sb3_polyak.data.scheduler import RolloutConfig
from sb3_polyak.history import get_history
from sb3_polyak.networks.states import States
from sb3_polyak.networks.twin_policies import TwinPolicies
from sb3_polyak.progress import Progress
from sb3_polyak.threads import limit_threads
from sb3_polyak.update.adam import AdamDirection
from sb3_polyak.update.adaptive_damping import AdaptiveDamping
from sb3_polyak.update.behavior_cloning import clone_behavior
from sb3_polyak.update.estimator import Estimator, ObjectiveConfig
from sb3_polyak.update.policy_optimizer import PolicyOptimizer, Step


class Settings(NamedTuple):
    """The present values of the model's arguments, which the user may change at any time."""

    objective: ObjectiveConfig
    natural_gradient: bool
    standardize: bool


class Learner:
    """The parts of a model, and the invariants between them."""

    def __init__(
        self,
        twins: TwinPolicies,
        estimator_class: type[Estimator],
        rollout_config: RolloutConfig,
        config: LearnerConfig,
        rng: np.random.Generator,
    ):
        self.twins, self.config, self.rng = twins, config, rng
        self.estimator = estimator_class(twins, rollout_config, config, rng)
        self.scheduler = self.estimator.scheduler
        self.collector = Collector(twins, self.scheduler, config, rng)
        self.optimizer = PolicyOptimizer(twins, natural_gradient=True, standardize=True, config=config)
        self.progress = Progress(stops_on_small_steps=not self.scheduler.is_off_policy, config=config)
        self.damping, self.adam = AdaptiveDamping(), AdamDirection()

    def sync_user_edits(self, settings: Settings) -> None:
        """Take in what the user has done to the policy and to the arguments."""
        twins, old = self.twins, self.optimizer
        self.estimator.objective = settings.objective
        twins.sync_user_edits()
        is_rebuilt = old.functional_policy is not twins.functional_policy
        if is_rebuilt or (old.natural_gradient, old.standardize) != (settings.natural_gradient, settings.standardize):
            self.optimizer = PolicyOptimizer(twins, settings.natural_gradient, settings.standardize, self.config)
            self.optimizer.load_state_dict(old.state_dict())
        if is_rebuilt or self.estimator.is_outdated:
            self.estimator.sync_policy()
        if twins.is_replaced:
            self.estimator.start_warmup()
            self.damping, twins.is_replaced = AdaptiveDamping(), False

    def connect(self, env: VecEnv, normalizer: VecNormalize | None, has_masks: bool, sde_sample_freq: int) -> None:
        """:param normalizer: The ``VecNormalize`` among the environment's wrappers, if any"""
        self.collector.connect(env, normalizer, has_masks, sde_sample_freq)
        if self.estimator.replay_buffer is not None:
            self.estimator.replay_buffer.normalizer = self.collector.observation_normalizer

    def _find_normalizer_conflict(self, env: VecEnv | None, normalizer: VecNormalize | None) -> str | None:
        """Why the replay buffer would hold normalized observations, which raw ones cannot be mixed with."""
        if normalizer is not None and normalizer.norm_obs and (normalizer is not env or get_history(self.twins.policy)):
            return "`VecNormalize` with `norm_obs=True` must be the outermost wrapper, and requires `memory=False`"
        return None

    def connect_extra(self, env: VecEnv, normalizer: VecNormalize | None, has_masks: bool, relabel_goals: bool) -> None:
        """Start or stop relabeling goals, and check that the demonstrations suit the environment."""
        if (extra := self.estimator.extra) is None:
            return
        conflict = self._find_normalizer_conflict(env, normalizer)
        if extra.demonstrations and (conflict or (has_masks and not extra.demonstrations.masks.size)):
            cause = conflict or "they were added without `action_masks`, which requires `use_masking=False`"
            raise ValueError(f"The demonstrations cannot be used: {cause}.")
        if get_history(self.twins.policy):
            conflict = "the history features of `memory=True` depend on the real goal"
        extra.connect(env if relabel_goals and has_goals(env) else None, conflict)

    def add_demonstrations(
        self, episodes: Iterable[Any], env: VecEnv | None, normalizer: VecNormalize | None, has_masks: bool
    ) -> None:
        if self.estimator.extra is None:
            raise ValueError('Demonstrations train the critic, so they require `estimator="critic"`, not paper mode.')
        if conflict := self._find_normalizer_conflict(env, normalizer):
            raise ValueError(f"No demonstration was added: {conflict}.")
        self.estimator.extra.add_demonstrations(convert_episodes(episodes, self.twins.functional_policy, has_masks))

    def restart(self, observations: Any, step: int) -> None:
        """Continue from freshly reset environments."""
        self.estimator.end_episodes()
        self.progress.episodes.partial_returns = np.zeros(0)
        self.collector.restart(observations, step)

    def clear(self) -> None:
        """Drop all that is known of the task, except for the policies."""
        self.estimator.clear()
        self.progress.clear()
        self.damping = AdaptiveDamping()

    def check_weights(self) -> None:
        tensors = [*self.twins.policy.parameters(), *self.twins.get_tensors(self.twins.follower_index)]
        is_unchecked = self.twins.is_edited or self.twins.functional_policy.shares_extractor
        if is_unchecked and not all(tensor.isfinite().all() for tensor in tensors):
            raise ValueError("The weights that were put into the policy hold NaN or infinity.")

    def estimate_memory(self) -> int:
        return estimate_memory(self.scheduler, self.twins.functional_policy, self.estimator.n_weights)

    def check_memory(self) -> None:
        check_memory(self.estimate_memory(), self.scheduler)

    def open_rollout(self) -> None:
        """Prepare to collect steps."""
        self.check_weights()
        if self.twins.is_edited:
            if not self.scheduler.is_off_policy:
                self.scheduler.discard()
            reset_sde_noise(self.twins.policy)
            self.twins.is_edited = False
        self.check_memory()
        self._clone_demonstrations()
        self.scheduler.open()
        self.collector.sampler.noise.fraction = self.estimator.exploration_fraction

    def _clone_demonstrations(self) -> None:
        """Only before the first step, and not under a ``VecNormalize``, whose statistics are yet to be measured."""
        network, steps = self.twins.functional_policy, self.estimator.extra and self.estimator.extra.demonstrations
        is_untrained = self.twins.untrained_layers and not self.scheduler.n_steps
        if steps and is_untrained and self.collector.observation_normalizer is None:
            rows = self.rng.permutation(len(steps.rewards))[: min(network.chunk_size, self.config.max_extra_size)]
            masks, actions = (
                th.as_tensor(field[rows], device=network.device) for field in (steps.masks, steps.actions)
            )
            observations = network.format.to_tensor(steps.observations[rows], network.device)
            states = States(observations, masks if self.scheduler.table.has_masks else None)
            with self.rollback_on_error():
                clone_behavior(self.twins, self.optimizer, states, actions, self.config)

    def close_rollout(self) -> bool:
        """Finish a full rollout. Return false if it had to be discarded."""
        self.check_weights()
        if self.twins.untrained_layers:
            with self.rollback_on_error():
                if self.twins.calibrate(self.estimator.sample_states()):
                    self.scheduler.discard()
                    return False
        with limit_threads(self.estimator.n_weights):
            self.estimator.close_rollout()
        return True

    def record_rollout(self) -> None:
        """Add the rollout, as callbacks have left it, to the progress record and the policy's input statistics."""
        rows = self.scheduler.get_new_rows()
        self.progress.record_rollout(rows, self.estimator.objective.gamma)
        self._update_input_stats(self.estimator.get_encoded_states)

    def _update_input_stats(self, get_states: Callable[[], States]) -> None:
        if self.optimizer.standardize:
            recency = self.scheduler.scale_recency(self.config.stats_recency)
            self.optimizer.update_running_stats(get_states(), self.scheduler.get_new_rows().size, recency)

    def finish_iteration(self, moved_index: int, gap: float, step: Step) -> None:
        """Go on to the next rollout."""
        if (mixed_states := self.estimator.mixed_states) is not None:
            self._update_input_stats(lambda: mixed_states)
        reset_sde_noise(self.twins.policy)
        self.progress.record_update(gap if self.estimator.warmup_remaining < 1 else 0.0, step.size, step.kl)
        self.scheduler.advance(moved_index, self.twins.leader_index)

    def state_dict(self) -> dict[str, Any]:
        """All that an update can change, except for the policies' weights and any transitions."""
        return {
            "twins": self.twins.state_dict(),
            "estimator": self.estimator.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "damping": asdict(self.damping),
            "adam": self.adam.state_dict(),
            "progress": self.progress.state_dict(),
            "rng": self.rng.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("twins", "estimator", "optimizer", "adam", "progress"):
            getattr(self, name).load_state_dict(state[name])
        self.damping, self.rng.bit_generator.state = AdaptiveDamping(**state["damping"]), state["rng"]

    def get_transitions_state(self) -> dict[str, Any]:
        """The rest of the state: the replay buffer, the demonstrations, the unfinished rollout and its noise."""
        replay_buffer, extra = self.estimator.replay_buffer, self.estimator.extra
        return {
            "replay_buffer": None if replay_buffer is None else replay_buffer.state_dict(),
            "extra": {} if extra is None else extra.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "collector": self.collector.state_dict(),
        }

    def check_transitions_state(self, state: dict[str, Any], source: str) -> None:
        """Raise ``ValueError`` unless ``state`` is of a model with the same spaces and estimator."""
        if "scheduler" not in state:
            raise ValueError(f"{source} is not a file that save_replay_buffer() wrote.")
        saved, own = state["scheduler"]["table"]["data"].dtype, self.scheduler.table.data.dtype
        has_same_spaces = all(saved[name] == own[name] for name in ("observations", "actions"))
        if not has_same_spaces or (state["replay_buffer"] is None) != (self.estimator.replay_buffer is None):
            raise ValueError(f"{source} was saved by a model with other spaces, or another `memory` or `estimator`.")

    def load_transitions_state(self, state: dict[str, Any]) -> None:
        if self.estimator.replay_buffer is not None:
            self.estimator.replay_buffer.load_state_dict(state["replay_buffer"])
        if self.estimator.extra is not None:
            self.estimator.extra.load_state_dict(state.get("extra", {}))
        self.scheduler.load_state_dict(state["scheduler"])
        self.collector.load_state_dict(state["collector"])

    @contextmanager
    def rollback_on_error(self) -> Iterator[None]:
        """Undo the block's changes if anything, Ctrl-C included, interrupts it. Snapshots stay on the device."""
        twins, replay_buffer, extra = self.twins, self.estimator.replay_buffer, self.estimator.extra
        extra_state = {} if extra is None else extra.state_dict()
        replay_end = 0 if replay_buffer is None else replay_buffer.end
        tensors: list[th.Tensor] = [*twins.policy.parameters(), *twins.get_tensors(twins.follower_index)]
        with limit_threads(self.estimator.n_weights):
            state, scheduler_state = self.state_dict(), self.scheduler.state_dict()
            snapshots = [tensor.detach().clone() for tensor in tensors]
            try:
                yield
            except BaseException:
                self.load_state_dict(state)
                self.scheduler.load_state_dict(scheduler_state)
                if replay_buffer is not None:
                    replay_buffer.set_bounds(min(replay_buffer.start, replay_end), replay_end)
                if extra is not None:
                    extra.load_state_dict(extra_state)
                with th.no_grad():
                    th._foreach_copy_(tensors, snapshots)
                twins.record_weights()
                raise
