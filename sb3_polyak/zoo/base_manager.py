"""The extensions of the zoo's ``ExperimentManager`` that apply to every algorithm."""

import signal
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_polyak.zoo.evaluation import MaskedEvaluationCallback
from sb3_polyak.zoo.signals import handle_sigterm, interrupt_on_sigterm
from sb3_polyak.zoo.vec_envs import AdapterManager


class BaseManager(AdapterManager):
    """Evaluates with action masks, and saves the model on SIGTERM and on an exception in training."""

    specified_callbacks: list

    def create_callbacks(self) -> None:
        super().create_callbacks()
        if self.optimize_hyperparameters:
            # Each trial builds its own callbacks from these names.
            names = self.specified_callbacks or []
            name = f"{MaskedEvaluationCallback.__module__}.{MaskedEvaluationCallback.__name__}"
            self.specified_callbacks = [*names, name] if isinstance(names, list) else [names, name]
        elif self.eval_freq > 0:
            self.callbacks.append(MaskedEvaluationCallback())

    def learn(self, model: BaseAlgorithm, **learn_kwargs: Any) -> None:
        """:param learn_kwargs: Additional arguments for ``model.learn``, which the zoo has no way to pass"""
        env = model.get_env()
        assert env is not None

        def learn_or_save(total_timesteps: int, **kwargs: Any) -> None:
            try:
                model.learn(total_timesteps, **kwargs | learn_kwargs)
            except Exception:
                # `enjoy` would prefer an untrained model to that of the previous run
                if model.num_timesteps > 0:
                    self.save_trained_model(model)
                _terminate_workers(env)
                raise

        # The zoo uses only these attributes. It closes the environment first, which may fail or block after an error.
        model_proxy: Any = SimpleNamespace(
            learn=learn_or_save, policy=model.policy, env=SimpleNamespace(close=partial(_close_env, env))
        )
        with interrupt_on_sigterm():
            super().learn(model_proxy)

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        with handle_sigterm(signal.SIG_IGN):
            super().save_trained_model(model)


def _terminate_workers(env: VecEnv) -> None:
    """After one worker has died, ``SubprocVecEnv.close`` would block on results that it has already received."""
    if isinstance(unwrapped := env.unwrapped, SubprocVecEnv) and unwrapped.waiting:
        for process in unwrapped.processes:
            process.kill()


def _close_env(env: VecEnv) -> None:
    # Ctrl-C also ends the workers of a SubprocVecEnv. Their broken pipes must not prevent saving.
    with suppress(ConnectionError):
        env.close()
