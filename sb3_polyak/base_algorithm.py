"""SB3's contract: construction, the loop of ``learn``, callbacks and saving. Nothing below receives the model."""

import inspect
import io
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule, TensorDict
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecEnv

from sb3_polyak import arguments, checkpoint, legacy_formats, policies
from sb3_polyak.archive import Target, open_archive, read_archive
from sb3_polyak.callback_locals import CallbackLocals, Lazy, update_locals
from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.action_sampler import reset_sde_noise
from sb3_polyak.data.env_checks import has_masks
from sb3_polyak.data.replay_buffer import ReplayBuffer
from sb3_polyak.data.scheduler import RolloutConfig
from sb3_polyak.data.step_table import TransitionView
from sb3_polyak.errors import NoSignalWarning, warn_caller
from sb3_polyak.history import Observation, State
from sb3_polyak.learner import Learner, Settings
from sb3_polyak.logging_utils import write_run_description
from sb3_polyak.networks import policy_checks
from sb3_polyak.networks.functional_policy import is_builtin_mlp
from sb3_polyak.networks.numpy_policy import MlpPredictor
from sb3_polyak.networks.twin_policies import TwinPolicies
from sb3_polyak.pickle_compatibility import resolve_custom_objects
from sb3_polyak.spaces import check_spaces, make_action_converter
from sb3_polyak.threads import limit_threads
from sb3_polyak.update.estimator import Estimator, Gradient, ObjectiveConfig
from sb3_polyak.update.gpomdp_estimator import GpomdpEstimator
from sb3_polyak.update.policy_optimizer import Step
from sb3_polyak.update.q_estimator import QEstimator
from sb3_polyak.validation import ArgumentError
from sb3_polyak.vec_env import as_vec_env

# PPO's
DEFAULT_GAE_LAMBDA, DEFAULT_STATS_WINDOW_SIZE = 0.95, 100
# Saved with the replay buffer, since they hold observations
EPISODE_ATTRIBUTES = "_last_obs", "_last_original_obs", "_last_episode_starts", "_is_env_synchronized"


@contextmanager
def _disable_autocast() -> Iterator[None]:
    """The learner needs single precision, whatever context the caller is in. A module may enable autocast itself."""
    with ExitStack() as stack:
        for device_type in filter(th.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(th.autocast(device_type, enabled=False))
        yield


class PolicyGradientBase(OnPolicyAlgorithm):
    """
    Collects rollouts, and calls a subclass's ``train`` after each. :class:`TwinPolyakPG` documents the arguments.

    :param given: The arguments of a subclass's constructor, by name. They are checked, and become attributes.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.MlpPolicy,
        "CnnPolicy": policies.CnnPolicy,
        "MultiInputPolicy": policies.MultiInputPolicy,
    }
    algorithm: ClassVar[str]
    saved_policies: ClassVar[list[str]]
    """The attributes that hold the policies."""
    charts: ClassVar[dict[str, list[str]]]
    """The tags that TensorBoard's Custom Scalars tab draws together."""
    estimators: ClassVar[Mapping[str, type[Estimator]]] = {"critic": QEstimator, "gpomdp": GpomdpEstimator}
    """What the argument ``estimator`` names. The paper's experiments put other interpretations of its text here."""
    learner_config: ClassVar[LearnerConfig] = LearnerConfig()
    """The learning constants. For an ablation, a subclass replaces one field."""

    n_episodes: int | None
    max_kl: float | Schedule | None
    estimator: str
    natural_gradient: bool
    standardize: bool
    memory: bool
    use_masking: bool
    relabel_goals: bool
    stats_window_size: int
    renew_after = 1
    replay_ratio: float | None

    _learner: Learner
    _rng: np.random.Generator
    _log_interval: int | None = None
    _last_logged_step = 0
    _is_env_synchronized = False
    """Whether ``_last_obs`` follows the last stored step."""
    _has_new_task = False
    _may_resume_episodes = False
    """Whether ``load`` was told that the environment is where the saved model left it, and nothing has reset it."""
    _shares_cnn = False
    """Whether the twins leave a CNN to the critic. It is saved: those of formats 1 to 3 each have their own."""
    _memory_length = 0
    """It is saved. A file without it has moving averages alone."""
    _is_trained_with_masks = _has_warned_of_masks = False

    def __init__(self, given: dict[str, Any]):
        policy, env, device = given["policy"], given["env"], given["device"]
        policy_checks.check_not_recurrent(policy, given["policy_kwargs"], given["unknown"])
        settings = arguments.extract_settings(self.algorithm, given)
        env = as_vec_env(maybe_make_env(env, settings["verbose"]))
        if isinstance(env, (gym.Env, VecEnv)):
            check_spaces(env.observation_space, env.action_space)
        elif env is None and given["_init_setup_model"]:
            raise ArgumentError("`env` must be an environment or its id, not None: its spaces shape the policy.")
        inherited = arguments.get_parent_arguments(settings)
        super().__init__(policy, env, device=device, _init_setup_model=False, **inherited)
        vars(self).update(settings, policy_kwargs=self.policy_kwargs)
        self._is_device_auto, self._predictor = device == "auto", MlpPredictor(self.learner_config)
        if given["_init_setup_model"]:
            self._setup_model()

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return BaseAlgorithm._wrap_env(as_vec_env(env), verbose, monitor_wrapper)

    @classmethod
    def get_setting_names(cls) -> list[str]:
        """The arguments that are kept as attributes, and that ``load`` can change."""
        signatures = [inspect.signature(base.__init__) for base in cls.__mro__ if issubclass(base, PolicyGradientBase)]
        names = [name for signature in signatures for name in signature.parameters]
        return [name for name in arguments.CONSTRAINTS if name in names]

    @property
    def settings(self) -> dict[str, Any]:
        """The present value of each argument."""
        return {name: vars(self)[name] for name in self.get_setting_names()}

    @arguments.DefaultedArgument
    def n_steps(self) -> int:
        """About the present rollout's steps per environment."""
        scheduler = self._learner.scheduler
        return math.ceil(scheduler.get_expected_steps() / scheduler.rollout_config.n_envs)

    @arguments.DefaultedArgument
    def gamma(self) -> float:
        """The discount in use."""
        return self.learner_config.gamma

    @property  # type: ignore[override]
    def policy(self) -> ActorCriticPolicy:
        """
        One persistent module that always holds the leader: it predicts, is evaluated and is exported.

        Its value network is fitted to the critic, so ``predict_values`` is in the reward's units. What you assign,
        replace, freeze or hook holds for both twins, from the next rollout at the latest. Any hook leaves the fast
        path. A shared extractor with convolutions is trained by the critic, and both twins read its features.

        A gradient hook sees and changes the gradient of the loss, whichever twin's it is, and is first called on
        synthetic gradients, to find what it zeroes. Those entries keep their values. Scaling a whole gradient changes
        nothing, and scaling a part only turns the step, since the gap sets its length. The value network's output layer
        is solved for, so only zeros count there.
        """
        return self._learner.twins.policy

    @policy.setter
    def policy(self, policy: ActorCriticPolicy) -> None:
        # `torch.compile` wraps the policy that it is given
        policy = getattr(policy, "_orig_mod", policy)
        policy_checks.check_memory_setting(policy, self.memory, self._memory_length)
        if policy is not self.policy and (policy_kwargs := policies.get_builtin_arguments(policy)):
            # So that `load` builds this network, and not the one that it replaced
            self.policy_class, self.policy_kwargs, self.use_sde = type(policy), policy_kwargs, policy.use_sde
        self._learner.twins.policy = policy
        self._sync_user_edits()

    @property
    def rollout_buffer(self) -> RolloutBuffer:  # type: ignore[override]
        """
        One persistent object: the rollout, in PPO's shapes. What is added to its advantages counts in that rollout's
        scores and gradient. With ``estimator="gpomdp"`` it is the one of ``rollout_buffers`` whose twin moved last.
        """
        return self._learner.scheduler.rollout_buffer

    @property
    def rollout_buffers(self) -> Sequence[TransitionView]:
        """Each twin's own steps in this rollout: read-only observations, actions and rewards, one row per step."""
        return tuple(self._learner.scheduler.buffers)

    @property
    def replay_buffer(self) -> ReplayBuffer | None:
        """The transitions that the critic trains on. With ``estimator="gpomdp"`` there is none."""
        return self._learner.estimator.replay_buffer

    @property
    def converged(self) -> bool:
        """Whether the stopping criterion holds."""
        return self._learner.progress.converged

    def _check_settings(self) -> None:
        arguments.check_values(self.settings)
        if self.replay_ratio is not None and self.estimator != "critic":
            raise ArgumentError(f"`estimator={self.estimator!r}` trains no critic, and has no use for `replay_ratio`.")

    def _evaluate_schedule(self, name: str) -> Any:
        return arguments.evaluate_schedule(name, getattr(self, name), self._current_progress_remaining)

    def _get_rollout_config(self, n_steps: int | None = None) -> RolloutConfig:
        n_steps = vars(self)["n_steps"] if n_steps is None else n_steps
        return RolloutConfig(self.n_envs, self.n_episodes, n_steps, self.renew_after, self.replay_ratio)

    def _sync_user_edits(self) -> None:
        objective = ObjectiveConfig(self.gamma, self.gae_lambda, self._evaluate_schedule("ent_coef"))
        with _disable_autocast():
            self._learner.sync_user_edits(Settings(objective, self.natural_gradient, self.standardize))

    @_disable_autocast()
    def _setup_model(self) -> None:
        self._check_settings()
        policy_checks.check_policy_class(self.policy_class)
        self._rng, is_new = np.random.default_rng(0), vars(self).pop("format_version", None) is None
        if is_new and self.seed is None:
            # Like PPO, follow torch's generator, which the user may have seeded
            self._seed_generator(int(th.randint(th.iinfo(th.int64).max, ())))
        elif is_new:
            self.set_random_seed(self.seed)
        self._shares_cnn = self.estimator == "critic" if is_new else vars(self).get("_heads_only", self._shares_cnn)
        spaces, config = (self.observation_space, self.action_space), self.learner_config
        if is_new and self.memory:
            self._memory_length = policies.get_default_memory_length(self.policy_class, spaces[0], self.policy_kwargs)
        kwargs = ({"memory_length": self._memory_length} if self.memory else {}) | self.policy_kwargs
        with limit_threads(0):
            policy = policies.make_policy(self.policy_class, *spaces, self.use_sde, self.memory, kwargs)
        if self._is_device_auto and is_builtin_mlp(policy):
            self.device = th.device("cpu")
        policy_checks.check_memory_setting(policy.to(self.device), self.memory, self._memory_length)
        twins = TwinPolicies(policy, len(self.saved_policies), self._shares_cnn, config, self._rng)
        self._learner = Learner(twins, self.estimators[self.estimator], self._get_rollout_config(), config, self._rng)
        if is_new:
            policy_checks.check_distribution_consistency(policy)
            self._learner.check_memory()
            twins.initialize(self.standardize, self._learner.estimator.initial_std)
            reset_sde_noise(policy)

    def _seed_generator(self, seed: int) -> None:
        # The key keeps this stream apart from that of an environment with the same seed
        self._rng.bit_generator.state = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(1,))).state

    def set_random_seed(self, seed: int | None = None) -> None:
        if seed is not None:
            super().set_random_seed(int(seed))
            self._seed_generator(int(seed))

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. Another environment may be another task, so the critic and all its data start again."""
        old_env, extra = self.env, self._learner.estimator.extra
        super().set_env(env, force_reset)
        self._may_resume_episodes &= not force_reset
        # A callback may call this during a rollout, so the rest is left to the next one
        if old_env is not None and env is not old_env:
            self._has_new_task = True
            if extra is not None:
                extra.demonstrations = None

    def add_demonstrations(self, episodes: Iterable[Any]) -> None:
        """
        Let the critic learn from recorded episodes too. If one is invalid, none is added.

        :param episodes: Mappings or objects, such as Minari's, with ``observations`` (one more than the steps),
            ``actions``, ``rewards``, ``terminations`` and ``truncations``, none of them normalized. If the environment
            has masks, they also need ``action_masks``, one per observation.
        """
        has_masks = self._is_trained_with_masks if self.env is None else self.uses_masks(self.env)
        self._learner.add_demonstrations(episodes, self.env, self._vec_normalize_env, has_masks)

    def predict(
        self,
        observation: Observation,
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State]:
        """
        Get the leader's action, as in SB3. With ``memory=True``, pass the returned state on to the next call.

        :param action_masks: Which actions are legal, as in sb3-contrib
        """
        if action_masks is None and self._is_trained_with_masks and not self._has_warned_of_masks:
            self._has_warned_of_masks = True
            warn_caller(
                "The model was trained with action masks, but `predict` got no `action_masks`, so its actions may be "
                "illegal. Pass them, and evaluate with sb3-contrib's `evaluate_policy` or `MaskableEvalCallback`."
            )
        policy, inputs = self.policy, (observation, state, episode_start, deterministic)
        if (actions := self._predictor.predict(policy, observation, deterministic, action_masks)) is not None:
            return actions, state
        with _disable_autocast(), limit_threads(self._learner.twins.functional_policy.n_weights):
            if action_masks is None:
                return policy.predict(*inputs)
            return policies.SpacesMixin.predict(policy, *inputs, action_masks)  # type: ignore[arg-type]

    def uses_masks(self, env: VecEnv) -> bool:
        """Whether ``env`` has action masks that training obeys, and that evaluation must therefore pass on."""
        return self.use_masking and self._learner.twins.functional_policy.layout.n_logits > 0 and has_masks(env)

    def _set_trained_with_masks(self, has_masks: bool) -> None:
        # The model's attribute is saved. The policy's is for the export, which does not get the model.
        self._is_trained_with_masks = vars(self.policy)["is_trained_with_masks"] = has_masks

    def learn(  # type: ignore[override]
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """
        Train, as in SB3.

        Training draws from a generator of its own, and leaves the global ones alone. An update that is interrupted is
        undone, and a step that is interrupted makes the next call reset the environment.

        :param total_timesteps: The steps to take, those of both twins together. If left out, train until the run has
            converged, for at most a million steps, or 100,000 times ``n_episodes`` if that is more.
        :param tb_log_name: The name of the run in TensorBoard; by default, that of the algorithm
        """
        arguments.check_values({"total_timesteps": total_timesteps, "log_interval": log_interval})
        self._check_settings()
        config, progress, until_converged = self.learner_config, self._learner.progress, total_timesteps is None
        if total_timesteps is None:
            total_timesteps = max(config.max_timesteps, config.max_episode_length * (self.n_episodes or 0))
            progress.n_confirmations = 0
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name or self.algorithm, progress_bar
        )
        self._log_interval, self._last_logged_step = log_interval, self.num_timesteps
        iteration = 0
        callback.on_training_start(CallbackLocals(locals()), globals())  # type: ignore[arg-type]
        hyperparameters = {"policy": self.policy_class.__name__, "n_envs": self.n_envs} | self.settings
        del hyperparameters["verbose"], hyperparameters["tensorboard_log"]
        write_run_description(self.logger, self.algorithm, hyperparameters, self.charts)
        assert self.env is not None

        while self.num_timesteps < total_timesteps and not (until_converged and self.converged):
            if not self.collect_rollouts(self.env, callback, self.rollout_buffer, self._get_rollout_config().n_steps):
                break
            iteration += 1
            update_locals(callback, {"iteration": iteration})
            self._update_current_progress_remaining(min(self.num_timesteps, total_timesteps), total_timesteps)
            self.train()
            if message := progress.pop_warning():
                warnings.warn(message, NoSignalWarning, stacklevel=2)
            if log_interval is not None and iteration % log_interval == 0:
                self.dump_logs(iteration)

        if log_interval is not None and self.num_timesteps > self._last_logged_step:
            self.dump_logs(iteration)
        callback.on_training_end()
        has_updated = iteration > 0 or (self._n_updates > 0 and not reset_num_timesteps)
        if message := self._describe_outcome(until_converged, has_updated):
            warnings.warn(message, stacklevel=2)
        return self

    def _describe_outcome(self, until_converged: bool, has_updated: bool) -> str | None:
        """A warning, if ``learn`` ended otherwise than asked."""
        if until_converged and self.converged:
            self.logger.info("Stopped: converged.")
        elif until_converged and self.num_timesteps >= self._total_timesteps:
            return (
                f"`learn` stopped at its maximum of {self.num_timesteps:,} steps without having converged. To "
                "continue, call it again with reset_num_timesteps=False."
            )
        elif self.num_timesteps >= self._total_timesteps > 0 and not has_updated:
            return (
                "No update took place: `learn` reached `total_timesteps` before the rollout was full. Give it more "
                "steps. Short calls add up if each has reset_num_timesteps=False."
            )
        return None

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError(
                "learn() requires an environment, but `model.env` is None. Pass `env` to load(), or call set_env(env)."
            )
        self._stats_window_size = self.stats_window_size
        has_same_envs = self._learner.scheduler.table.n_envs == self.n_envs and not self._has_new_task
        if reset_num_timesteps or not (self._is_env_synchronized and has_same_envs) or self._last_obs is None:
            self._is_env_synchronized, self._last_obs = False, None
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        self._connect(self.env)
        return result

    def _connect(self, env: VecEnv) -> None:
        """Continue from ``_last_obs`` in this environment."""
        learner, uses_masks, table = self._learner, self.uses_masks(env), self._learner.scheduler.table
        learner.connect(env, self._vec_normalize_env, uses_masks, self.sde_sample_freq)
        self._may_resume_episodes = False
        self._set_trained_with_masks(uses_masks)
        if self._has_new_task or (table.time > 0 and uses_masks != table.has_masks):
            self._is_env_synchronized = False
            learner.clear()
            self._has_new_task = False
        learner.connect_extra(env, self._vec_normalize_env, uses_masks, self.relabel_goals)
        if self._is_env_synchronized:
            learner.collector.resume()
        else:
            learner.scheduler.rollout_config = self._get_rollout_config()
            learner.restart(self._last_obs, self.num_timesteps)
            self._is_env_synchronized = True

    @_disable_autocast()
    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer | None = None,
        n_rollout_steps: int | None = None,
    ) -> bool:
        """
        Collect steps until an update is due. A rollout that was left unfinished continues in the next call.

        :param rollout_buffer: For SB3's signature. The steps always go to the model's own.
        :param n_rollout_steps: Replaces ``n_steps``, for a rollout that starts now
        :return: Whether an update is due; false if ``total_timesteps`` was reached or a callback asked to stop
        """
        learner = self._learner
        callback.on_rollout_start()
        if self._has_new_task and self.env is not None:
            env, self._last_obs = self.env, self.env.reset()  # type: ignore[assignment]
            self._connect(env)
        learner.scheduler.rollout_config = self._get_rollout_config(n_rollout_steps)
        while True:
            self._sync_user_edits()
            learner.open_rollout()
            if not self._collect_steps(env, callback, n_rollout_steps):
                return False
            self._sync_user_edits()
            if learner.close_rollout():
                last_values = Lazy(learner.collector.compute_values, learner.collector.observations)
                update_locals(callback, {"values": last_values})
                callback.on_rollout_end()
                return True

    def _collect_steps(self, env: VecEnv, callback: BaseCallback, n_rollout_steps: int | None) -> bool:
        """The loop over vector steps, with PPO's cadence of callbacks and its names in their ``locals``."""
        learner, config = self._learner, self.learner_config
        collector, scheduler = learner.collector, learner.scheduler
        policy, layout = self.policy, learner.twins.functional_policy.layout
        convert_actions = make_action_converter(policy.action_space, policies.is_squashed(policy), policy.squash_output)
        log_period = max(config.max_log_interval, config.min_log_length * env.num_envs) * (
            self._log_interval or math.inf
        )
        n_steps = 0
        rollout_locals = {
            "self": self,
            "env": env,
            "callback": callback,
            "rollout_buffer": self.rollout_buffer,
            "n_rollout_steps": n_rollout_steps or self.n_steps,
        }

        while not scheduler.is_full:
            if self.num_timesteps >= self._total_timesteps:
                return False
            # Until this step is recorded, an exception leaves the environment ahead of the table and forces a reset
            self._is_env_synchronized = False
            action_masks = collector.read_masks(self.num_timesteps)
            samples = collector.sample_actions(is_first_step=n_steps == 0)
            flat_actions = convert_actions(samples)
            clipped_actions = layout.unflatten(flat_actions)
            new_obs, rewards, dones, infos = results = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            step_locals = rollout_locals | {
                "n_steps": n_steps,
                "action_masks": action_masks,
                "actions": samples.reshape(flat_actions.shape),
                "clipped_actions": clipped_actions,
                "new_obs": new_obs,
                "rewards": rewards,
                "dones": dones,
                "infos": infos,
                # PPO's loop over the previous step's `dones` leaves these two
                "idx": env.num_envs - 1,
                "done": self._last_episode_starts[-1],  # type: ignore[index]
                **collector.get_lazy_tensors(samples),
            }
            update_locals(callback, step_locals)
            should_continue = callback.on_step()

            if done_indices := collector.record(samples, flat_actions, results, self.num_timesteps):
                self._update_info_buffer([infos[index] for index in done_indices], np.ones(len(done_indices), bool))
                if (extra := learner.estimator.extra) is not None:
                    extra.record_terminal_observations(done_indices, infos)
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]
            self._is_env_synchronized = True
            if not should_continue:
                return False
            n_steps += 1
            if n_steps % config.rollout_size == 0:
                learner.check_memory()
            if self.num_timesteps - self._last_logged_step >= log_period and not scheduler.is_full:
                self.dump_logs()
        # The values of the last states depend on their masks
        collector.read_masks(self.num_timesteps)
        return True

    @contextmanager
    def _begin_update(self) -> Iterator[Learner]:
        """The context of ``train``, in which the rollout has been recorded. An interrupted update is undone."""
        learner, n_updates = self._learner, self._n_updates
        self._sync_user_edits()
        learner.check_weights()
        learner.estimator.accept_buffer_edits()
        with _disable_autocast(), learner.rollback_on_error():
            learner.record_rollout()
            yield learner
        self._n_updates = n_updates + 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _log_update(self, gradient: Gradient, step: Step, is_bounded: bool, metrics: Mapping[str, float]) -> None:
        common = {
            "step_size": step.size,
            "grad_norm": gradient.vector.norm().item(),
            "kl": step.kl,
            "entropy": step.entropy,
            "bound_met": int(is_bounded),
            "batch_steps": len(gradient.state_samples[0]),
        }
        for name, value in (common | dict(metrics)).items():
            self.logger.record(f"train/{name}", value)

    def dump_logs(self, iteration: int = 0) -> None:
        self._last_logged_step = self.num_timesteps
        if (mean_reward := self._learner.collector.pop_mean_reward()) is not None:
            self.logger.record("rollout/reward_per_step", mean_reward)
        super().dump_logs(iteration)

    def _excluded_save_params(self) -> list[str]:
        transient = "_rng", "_learner", "_predictor", "_is_device_auto", "_may_resume_episodes", "_has_warned_of_masks"
        return [*super()._excluded_save_params(), *transient, *EPISODE_ATTRIBUTES]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return self.saved_policies, []

    def get_parameters(self) -> dict[str, dict]:
        """As in SB3, with the keys of ``saved_policies``."""
        self._sync_user_edits()
        parameters, is_being_saved = super().get_parameters(), "format_version" in vars(self)
        # Copies: once the leader has changed, setting live tensors would overwrite one twin before it was read
        return parameters if is_being_saved else deepcopy(parameters)

    def set_parameters(
        self, load_path_or_dict: str | TensorDict, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        given: Any = load_path_or_dict
        given = given if isinstance(given, dict) else load_from_zip_file(given, load_data=False, device=device)[1]
        # The leader's are loaded last, since they may come from twins that shared fewer tensors than these do
        super().set_parameters(dict(sorted(given.items(), key=lambda item: item[0] == "policy")), exact_match, device)

    def save(self, path: Target, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save all but the transitions, as in SB3. An earlier file is replaced only once the new one is complete."""
        # On a copy, since `format_version` is what marks a model as being loaded
        snapshot, archive = copy(self), io.BytesIO()
        vars(snapshot).update(algorithm=self.algorithm, format_version=checkpoint.FORMAT_VERSION)
        BaseAlgorithm.save(snapshot, archive, exclude, include)
        checkpoint.write_parts(path, archive, self._learner.state_dict())

    def save_replay_buffer(self, path: Target) -> None:
        """Save the transitions, as SB3's off-policy algorithms do. With the model's file, they resume a run exactly."""
        episodes = {name: getattr(self, name) for name in EPISODE_ATTRIBUTES}
        parts = self._learner.get_transitions_state() | {"model": episodes}
        checkpoint.write_parts(checkpoint.get_replay_buffer_path(path), io.BytesIO(), parts)

    def load_replay_buffer(self, path: Target, truncate_last_traj: bool = True) -> None:
        """
        Replace the transitions by those that :meth:`save_replay_buffer` wrote.

        :param truncate_last_traj: For SB3's signature. The episodes in progress end, unless the model was loaded with
            ``force_reset=False``.
        """
        parts = checkpoint.read_parts(checkpoint.get_replay_buffer_path(path))
        self._learner.check_transitions_state(parts, str(path))
        if self._has_new_task:
            self._learner.clear()
        self._learner.load_transitions_state(parts)
        can_resume = self._may_resume_episodes and not self._has_new_task
        vars(self).update(parts["model"] if can_resume else {"_is_env_synchronized": False}, _has_new_task=False)

    @classmethod
    def load(
        cls,
        path: Target,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """
        Load a model, as in SB3.

        :param env: It may have another number of environments. New episodes and a new rollout start in it, and a seeded
            model seeds it anew, so that it does not replay its first episodes.
        :param kwargs: Constructor arguments to change, which are checked as at construction. A new ``step_rule`` keeps
            the saved ``max_kl`` and ``natural_gradient``.
        """
        with read_archive(path, ["data", *(f"{name}.pth" for name in cls.saved_policies)]) as file:
            header, names = checkpoint.read_header(file, cls.algorithm), cls.get_setting_names()
            arguments.check_names(cls.algorithm, kwargs, names)
            changes = {name: value for name, value in (custom_objects or {}).items() if name in names} | kwargs
            arguments.check_changes(changes, header)
            with open_archive(file) as archive:
                custom_objects = resolve_custom_objects(archive, custom_objects or {}, kwargs)
            # SB3 draws initial weights and gSDE noise from torch's generator, which belongs to the user's program
            target = get_device(device)
            with th.random.fork_rng(devices=[target] if target.type == "cuda" else []):
                model = super().load(file, env, device, custom_objects, print_system_info, force_reset, **kwargs)
            model._restore_learner(file, header, changes)
        model._may_resume_episodes = not force_reset
        return model

    def _restore_learner(self, path: Target, header: dict[str, Any], changes: Mapping[str, Any]) -> None:
        learner = self._learner
        learner.twins.record_weights()
        reset_sde_noise(self.policy)
        self._sync_user_edits()
        if header["format_version"] > legacy_formats.LAST_VERSION:
            learner.load_state_dict(checkpoint.read_parts(path))
            self._set_trained_with_masks(self._is_trained_with_masks)
        else:
            pickled_state = legacy_formats.upgrade_attributes(vars(self), header, changes)
            legacy_formats.load_legacy_state(learner, path, pickled_state, header)
            self._set_trained_with_masks(learner.scheduler.table.has_masks)
        learner.scheduler.rollout_config = self._get_rollout_config()
        if any(changes.get(n, header.get(n)) != header.get(n) for n in ("n_episodes", "n_steps")):
            learner.scheduler.discard()
        if self.seed is not None:
            seed = checkpoint.derive_seed(self.seed, learner.scheduler.n_steps)
            if self.seed != header.get("seed"):
                self._seed_generator(seed)
            if self.env is not None:
                self.env.seed(seed)
