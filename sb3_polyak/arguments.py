"""Validation of a model's arguments, which runs at construction, in ``load`` and at the start of ``learn``."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_polyak.validation import (
    BOUND,
    FINITE,
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    NONE,
    POSITIVE,
    SCHEDULE,
    ArgumentError,
    Constraint,
    require_instance,
    require_integer,
    require_number,
    require_one_of,
)

CONSTRAINTS: dict[str, Constraint] = {
    "c": POSITIVE | NONE,
    "step_rule": require_one_of("kl", "sgd", "adam", "sps"),
    "optimal_score": FINITE | NONE,
    "learning_rate": NON_NEGATIVE | SCHEDULE | NONE,
    "max_step_size": BOUND | NONE,
    "max_kl": BOUND | SCHEDULE | NONE,
    "n_episodes": require_integer(1) | NONE,
    "n_steps": require_integer(0) | NONE,
    "replay_ratio": require_number("a number from 1 to 2,048", lambda value: 1 <= value <= 2048) | NONE,
    "gamma": FRACTION | NONE,
    "gae_lambda": FRACTION,
    "ent_coef": NON_NEGATIVE | SCHEDULE,
    "estimator": require_one_of("critic", "gpomdp"),
    "natural_gradient": FLAG,
    "standardize": FLAG,
    "noise_margin": NON_NEGATIVE,
    "renew_after": require_integer(1),
    "catch_up": FLAG,
    "adapt_c": FLAG,
    "memory": FLAG,
    "use_masking": FLAG,
    "relabel_goals": FLAG,
    "use_sde": FLAG,
    "sde_sample_freq": require_integer(-1),
    "stats_window_size": require_integer(1),
    "tensorboard_log": require_instance("a path", str, os.PathLike) | NONE,
    "policy_kwargs": require_instance("a dict", dict) | NONE,
    "verbose": require_integer(0) | FLAG,
    "seed": require_number("an integer in [0, 2**32)", lambda value: 0 <= value < 2**32, Integral) | NONE,
    "total_timesteps": require_number("a number >= 0", lambda value: value >= 0) | NONE,
    "log_interval": require_integer(1) | NONE,
}

# Arguments of PPO, A2C, TRPO and earlier releases, grouped by the reason that they are unused
UNUSED_ARGUMENTS = {
    "the gap between the twins' scores sets the step size": ["learning_rate"],
    "a step is bounded by `max_kl` instead": ["clip_range", "target_kl", "max_grad_norm"],
    "the policy takes one step per rollout of `n_steps`, with no minibatches": ["n_epochs", "batch_size"],
    "the critic is trained separately, on standardized targets": ["vf_coef", "clip_range_vf", "n_critic_updates"],
    "the step size already cancels the scale of the advantages": ["normalize_advantage"],
    "the rollout buffer is a view of the replay buffer": ["rollout_buffer_class", "rollout_buffer_kwargs"],
    "exploration no longer depends on detecting plateaus": ["leave_plateaus"],
}


def check_names(class_name: str, names: Collection[str], known_names: Collection[str]) -> None:
    """Raise one ``ArgumentError`` that lists all ``names`` missing from ``known_names``, with the reason for each."""
    reasons = {name: reason for reason, unused_names in UNUSED_ARGUMENTS.items() for name in unused_names}
    names_by_reason: dict[str, list[str]] = {}
    for name in names:
        if name not in known_names:
            names_by_reason.setdefault(reasons.get(name, "there is no such argument"), []).append(f"`{name}`")
    if names_by_reason:
        lines = [f"\n- remove {', '.join(group)}: {reason}" for reason, group in names_by_reason.items()]
        raise ArgumentError(f"{class_name} got unused arguments:{''.join(lines)}")


def check_values(values: Mapping[str, Any]) -> None:
    """Raise ``ArgumentError`` for the first value that violates its constraint."""
    for name, value in values.items():
        if name in CONSTRAINTS:
            CONSTRAINTS[name].check(name, value)


def extract_settings(class_name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """
    Validate and return the constructor arguments that become attributes, with NumPy scalars converted for JSON.

    :param arguments: The constructor's arguments by name, with its ``**kwargs`` under the key ``"unknown"``
    """
    settings = {name: value for name, value in arguments.items() if name in CONSTRAINTS}
    check_names(class_name, arguments["unknown"], settings)
    check_values(settings)
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in settings.items()}


def get_parent_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that ``OnPolicyAlgorithm`` accepts, with placeholders for its required but unused ones."""
    candidates = {"learning_rate": 0.0, "vf_coef": 0.0, "max_grad_norm": 0.0, **settings}
    parent_parameters = inspect.signature(OnPolicyAlgorithm).parameters
    return {name: value for name, value in candidates.items() if name in parent_parameters}


def check_changes(changes: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Raise ``ArgumentError`` if ``changes`` has an invalid value, or alters a setting that ``load`` cannot change."""
    check_values(changes)
    # Files that predate the `memory` argument do not contain it
    saved = {"memory": False, **saved}
    for name in {"use_sde", "estimator", "memory"} & changes.keys() & saved.keys():
        if changes[name] != saved[name]:
            raise ArgumentError(f"`{name}` cannot change on load: the model was saved with {saved[name]!r}.")


def evaluate_schedule(name: str, setting: Any, progress_remaining: float) -> Any:
    """Return the current value of the argument ``name``, whose ``setting`` is a constant or a schedule."""
    if not callable(setting):
        return setting
    value = setting(progress_remaining)
    if not NON_NEGATIVE.accepts(value):
        raise ArgumentError(f"The schedule of `{name}` must return {NON_NEGATIVE.description}, not {value!r}.")
    return value


class DefaultedArgument[Value]:
    """
    Decorates the method that computes an argument's value while it is None: tools written for PPO expect a number.

    The assigned value stays in the instance's ``__dict__``, which is what SB3 saves and loads.
    """

    def __init__(self, get_default: Callable[[Any], Value]):
        self.name, self.get_default, self.__doc__ = get_default.__name__, get_default, get_default.__doc__

    def __get__(self, model: Any, owner: type | None = None) -> Value:
        if model is None:
            return self  # type: ignore[return-value]
        value = vars(model)[self.name]
        return self.get_default(model) if value is None else value

    def __set__(self, model: Any, value: Value | None) -> None:
        vars(model)[self.name] = value
