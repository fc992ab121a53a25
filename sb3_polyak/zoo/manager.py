"""The zoo's ``ExperimentManager``, adapted to TwinPolyakPG."""

import argparse
import json
from collections import OrderedDict
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import optuna
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import configure_logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_polyak import TwinPolyakPG
from sb3_polyak.arguments import check_values
from sb3_polyak.errors import UsageError
from sb3_polyak.networks.policy_checks import check_not_recurrent
from sb3_polyak.spaces import get_policy_alias
from sb3_polyak.zoo import ALGO
from sb3_polyak.zoo.base_manager import BaseManager
from sb3_polyak.zoo.config_files import locate_config, read_entry
from sb3_polyak.zoo.entries import check_entry, parse_schedules
from sb3_polyak.zoo.replay import read_saved_yaml
from sb3_polyak.zoo.tuning import raise_unless_trial_completed

Hyperparams = dict[str, Any]

# Without --eval-freq: the zoo's own interval, but no more evaluations than this in a long run
EVAL_FREQ = 25_000
MAX_EVALUATIONS = 100


def create_manager(args: argparse.Namespace, algo: str, *others: Any, **kwargs: Any) -> BaseManager:
    """Create the manager for an algorithm, from the arguments of the zoo's ``ExperimentManager``."""
    return (TwinPolyakManager if algo == ALGO else BaseManager)(args, algo, *others, **kwargs)


class TwinPolyakManager(BaseManager):
    """
    Validates the config, and continues the step count of a resumed run.

    :param config: As ``--conf-file``. If None, that of the resumed run, or else the built-in one.
    """

    def __init__(self, *args: Any, config: str | None = None, **kwargs: Any):
        super().__init__(*args, config=locate_config(config or ALGO), **kwargs)
        self._has_explicit_config = config is not None
        self._resumed_run_directory = (
            Path(self.trained_agent).parent / self.env_name if self.continue_training else None
        )

    def setup_experiment(self) -> tuple[BaseAlgorithm, Hyperparams] | None:
        if self.optimize_hyperparameters and self.continue_training:
            raise UsageError("-optimize trains every trial from scratch. Remove it, or --trained-agent.")
        try:
            check_values({"log_interval": self.log_interval} if self.log_interval > -1 else {})
            return super().setup_experiment()
        except (ValueError, TypeError, AssertionError, AttributeError, ImportError, gym.error.Error) as error:
            if self.verbose >= 2:
                raise
            raise UsageError(f"{error}\n(--verbose 2 shows where this was raised.)") from error

    def read_hyperparameters(self) -> tuple[Hyperparams, Hyperparams]:
        origin, entry = self._read_entry()
        if self.trial_id is not None:
            entry |= self._read_trial()
        entry = check_entry(entry, origin) | check_entry(self.custom_hyperparams or {}, "--hyperparams")
        # The flags go into the saved config too, so that a resumed run keeps them.
        env_kwargs = (entry.get("env_kwargs") or {}) | self.env_kwargs
        flags = {"n_timesteps": max(self.n_timesteps, 0), "vec_env": self.vec_env_type, "env_kwargs": env_kwargs}
        entry |= {key: value for key, value in flags.items() if value}
        if "n_timesteps" not in entry:
            raise UsageError(f"{origin}: `n_timesteps` is missing. Add it, or give --n-timesteps.")
        has_statistics = self._resumed_run_directory and (self._resumed_run_directory / "vecnormalize.pkl").is_file()
        # The zoo would load the statistics regardless, but neither save them again nor replay with them.
        if has_statistics and not entry.setdefault("normalize", True):
            raise UsageError(f"`normalize` cannot be turned off: {self.trained_agent} was trained with it.")

        saved = OrderedDict(sorted(entry.items()))
        if self.verbose >= 1:
            print(f"Config: {origin}", *(f"  {key}: {value}" for key, value in saved.items()), sep="\n")
        self.vec_env_type = entry.pop("vec_env", None)
        self.eval_env_kwargs = env_kwargs | self.eval_env_kwargs
        if self.eval_freq is None:
            self.eval_freq = max(EVAL_FREQ, entry["n_timesteps"] // MAX_EVALUATIONS)
        return entry, saved

    def _read_entry(self) -> tuple[str, Hyperparams]:
        if self._resumed_run_directory and not self._has_explicit_config:
            path = self._resumed_run_directory / "config.yml"
            if path.is_file():
                return str(path), read_saved_yaml(path)
        name, entry = read_entry(self.config, self.env_name.gym_id, self._is_atari)
        return f"{self.config}, entry {name}", entry

    def _read_trial(self) -> Hyperparams:
        if not (self.storage and self.study_name):
            raise UsageError("--trial-id needs --storage and --study-name.")
        try:
            return self.load_trial(self.storage, self.study_name, self.trial_id)
        except (KeyError, IndexError) as error:
            raise UsageError(f"{self.storage} has no trial {self.trial_id} in a study {self.study_name!r}.") from error

    @staticmethod
    def _preprocess_schedules(hyperparams: Hyperparams) -> Hyperparams:
        return parse_schedules(hyperparams)

    def _preprocess_action_noise(self, hyperparams: Hyperparams, saved: Hyperparams, env: VecEnv) -> Hyperparams:
        # This is the zoo's one step that sees both the config and the environment.
        if not self.continue_training:
            hyperparams.setdefault("policy", get_policy_alias(env.observation_space))
        if self.optimize_hyperparameters:
            # Invalid constructor arguments must stop the study before its first trial
            TwinPolyakPG(env=env, device=self.device, **hyperparams)
        return super()._preprocess_action_noise(hyperparams, saved, env)

    def _load_pretrained_agent(self, hyperparams: Hyperparams, env: VecEnv) -> BaseAlgorithm:
        # The zoo drops `policy` and `policy_kwargs` unread, and fails if there is no `policy` to drop.
        model = super()._load_pretrained_agent({"policy": None, **hyperparams}, env)
        policy = hyperparams.get("policy", model.policy_class)
        check_not_recurrent(policy)
        if TwinPolyakPG.policy_aliases.get(policy, policy) is not model.policy_class:
            raise UsageError(f"`policy` cannot change on resuming: the model has {model.policy_class.__name__}.")
        # As JSON, since saving turns tuples into lists
        as_json = partial(json.dumps, default=repr, sort_keys=True)
        for key, value in hyperparams.get("policy_kwargs", {}).items():
            if key not in model.policy_kwargs or as_json(value) != as_json(model.policy_kwargs[key]):
                raise UsageError(
                    f"`{key}` in `policy_kwargs` cannot change on resuming: the model has {model.policy_kwargs}."
                )
        return model

    def learn(self, model: BaseAlgorithm, **learn_kwargs: Any) -> None:
        assert isinstance(model, TwinPolyakPG)
        owns_logger = not model._custom_logger
        if owns_logger:
            # A table per update would scroll the progress bar away
            print_tables = self.verbose >= (2 if self.show_progress else 1)
            # Always a new TensorBoard directory. On resuming, SB3 would write to the latest, even another run's.
            model.set_logger(configure_logger(int(print_tables), model.tensorboard_log, model.algorithm))
        try:
            super().learn(model, reset_num_timesteps=not self.continue_training, **learn_kwargs)
        finally:
            if owns_logger:
                model.logger.close()

    def objective(self, trial: optuna.Trial) -> float:
        try:
            return super().objective(trial)
        except optuna.TrialPruned as pruned:
            raise_unless_trial_completed(trial, pruned)
            raise
