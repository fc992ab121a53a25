"""Validate the keys of a config entry that the zoo uses unchecked. The constructor validates all others."""

from typing import Any

from rl_zoo3 import exp_manager
from stable_baselines3.common.utils import LinearSchedule

from sb3_polyak.arguments import CONSTRAINTS
from sb3_polyak.errors import UsageError
from sb3_polyak.parsing.key_values import check_no_xor
from sb3_polyak.validation import POSITIVE, Constraint, parse_number, require_one_of
from sb3_polyak.zoo.vec_envs import VEC_ENVS

COUNT = Constraint("a whole number >= 1, such as 4, 100000 or 1e5", lambda x: type(x) is int and x >= 1)
MAPPING = Constraint("a mapping of arguments", lambda x: isinstance(x, dict))
ZOO_CONSTRAINTS = {
    **dict.fromkeys(("n_timesteps", "n_envs", "frame_stack"), COUNT),
    **dict.fromkeys(("policy_kwargs", "env_kwargs", "monitor_kwargs"), MAPPING),
    "vec_env": require_one_of(*VEC_ENVS),
    "normalize": Constraint("true, false or a mapping of arguments", lambda x: isinstance(x, (bool, dict))),
    "policy": Constraint("the name of a policy, or a dotted class name", lambda x: isinstance(x, str)),
}
# The zoo evaluates these as Python if they are strings
PYTHON_KEYS = ("normalize", "policy_kwargs", "monitor_kwargs")
# The zoo passes these itself
FLAGS = ("seed", "verbose", "device", "tensorboard_log")


def check_entry(entry: dict[str, Any], origin: str) -> dict[str, Any]:
    """
    :param origin: The entry's source, for error messages
    :return: The entry as the zoo needs it, with numbers of the right types
    """
    # Some of the zoo's scripts treat null as unset, and others fail on it
    optional = {*ZOO_CONSTRAINTS, "vec_env_wrapper"} - {"n_timesteps", "n_envs"}
    specified = {key: value for key, value in entry.items() if value is not None or key not in optional}
    return {key: _check_value(key, value, f"{origin}: `{key}`") for key, value in specified.items()}


def parse_schedules(hyperparams: dict[str, Any]) -> dict[str, Any]:
    """Turn the zoo's ``lin_0.05`` into a schedule. It is SB3's, so that the model loads without the zoo."""
    for key in ("max_kl", "ent_coef"):
        if isinstance(text := hyperparams.get(key), str) and text.startswith("lin_"):
            start = parse_number(text.removeprefix("lin_"), POSITIVE)
            if not POSITIVE.accepts(start):
                raise UsageError(
                    f"`{key}`: lin_ must be followed by {POSITIVE.description}, as in lin_0.05, not {text!r}."
                )
            hyperparams[key] = LinearSchedule(start, 0.0, end_fraction=1.0)
    return hyperparams


def _check_value(key: str, value: Any, description: str) -> Any:
    if key in FLAGS:
        raise UsageError(f"{description} cannot be set here. Use --{key.replace('_', '-')}.")
    if key not in ZOO_CONSTRAINTS:
        return parse_number(value, CONSTRAINTS[key]) if key in CONSTRAINTS else value
    constraint = ZOO_CONSTRAINTS[key]
    parsed = parse_number(value, constraint)
    if key in PYTHON_KEYS and isinstance(value, str):
        check_no_xor(description, value)
        try:
            parsed = eval(value, dict(vars(exp_manager)))
        except (SyntaxError, NameError, AttributeError, TypeError) as error:
            raise UsageError(f"{description} is text, which is run as Python, and {value!r} fails: {error}") from None
    if not constraint.accepts(parsed):
        raise UsageError(f"{description} must be {constraint.description}, not {value!r}.")
    # A string is not replaced by its evaluated dict, which the saved config may be unable to represent
    return value if isinstance(parsed, dict) else parsed
