"""Validates recorded episodes, and converts them to the transitions that the replay buffer holds."""

from collections.abc import Iterable, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import maybe_transpose

from sb3_polyak.action_layout import ActionLayout
from sb3_polyak.data.step_table import Transitions, concatenate_transitions
from sb3_polyak.history import ObservationAugmenter, get_history
from sb3_polyak.networks.functional_policy import FunctionalPolicy
from sb3_polyak.observations import ObservationFormat
from sb3_polyak.policies import is_squashed
from sb3_polyak.spaces import INDEX_SPACES, get_box_scale, get_leaves, get_start

REWARD_SPACE, FLAG_SPACE = spaces.Box(-np.inf, np.inf, (), np.float64), spaces.Discrete(2)


def _check_steps(is_valid: np.ndarray, name: str, reason: str, values: np.ndarray) -> None:
    """:param is_valid: Like ``values``, an array whose first axis is the step"""
    if not is_valid.all():
        index = tuple(np.argwhere(~is_valid)[0])
        raise ValueError(f"step {index[0]}: `{name}` contains {values[index]}, which {reason}")


def _check_values(values: np.ndarray, space: Any, name: str, checks_bounds: bool) -> None:
    """:param checks_bounds: Whether a ``Box`` bounds the values. Observations may leave theirs, as in training."""
    _check_steps(np.abs(values) <= np.finfo(np.float32).max, name, "is not finite in float32", values)
    if isinstance(space, INDEX_SPACES):
        is_valid = (values >= space.start) & (values - space.start < getattr(space, "nvec", getattr(space, "n", 0)))
    elif isinstance(space, spaces.MultiBinary):
        is_valid = (values == 0) | (values == 1)
    elif space.dtype.kind != "f":
        is_valid = (values >= space.low) & (values <= space.high)
    else:
        rounded = values.astype(space.dtype)
        is_valid = ((rounded >= space.low) & (rounded <= space.high)) | (not checks_bounds)
    if space.dtype.kind != "f" and values.dtype.kind == "f":
        is_valid &= values == np.rint(values)
    _check_steps(is_valid, name, f"is outside {space}", values)


def _read_field(episode: Any, field: str, space: spaces.Space, length: int | None) -> list[np.ndarray]:
    """One array per leaf of ``space``. A nested field is a dict or tuple of arrays, or a list with a value per step."""
    values: Any = episode.get(field) if isinstance(episode, Mapping) else getattr(episode, field, None)
    arrays = []
    for path, leaf in get_leaves(space).items():
        name, is_by_step = field + "".join(f"[{key!r}]" for key in path), isinstance(values, (list, np.ndarray))
        try:
            steps = [reduce(getitem, path, step) for step in values] if is_by_step else reduce(getitem, path, values)
            steps = [maybe_transpose(np.asarray(step), leaf) if np.ndim(step) == 3 else step for step in steps]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"`{name}` is missing, or is no sequence of arrays") from None
        if len(steps) != (length or max(len(steps), 1)):
            expected = f"{length}" if length else "at least 1"
            raise ValueError(f"step {min(len(steps), length or 0)}: `{name}` has {len(steps)} entries, not {expected}")
        for index, step in enumerate(map(np.asarray, steps)):
            if step.shape != leaf.shape or step.dtype.kind not in "biuf":
                found = f"{step.dtype} of shape {step.shape}"
                raise ValueError(f"step {index}: `{name}` must be numbers of shape {leaf.shape}, not {found}")
        arrays.append(np.array(steps))
        _check_values(arrays[-1], leaf, name, checks_bounds=field == "actions")
    return arrays


def _flatten_actions(leaves: list[np.ndarray], layout: ActionLayout) -> np.ndarray:
    """Rows of the index of each discrete component's option, followed by the continuous components."""
    actions = np.zeros((len(leaves[0]), layout.n_choices + layout.n_continuous))
    for values, leaf, columns in zip(leaves, layout.leaves.values(), layout.columns, strict=True):
        actions[:, columns] = values.reshape(len(values), -1) - (
            get_start(leaf) if isinstance(leaf, INDEX_SPACES) else 0
        )
    return actions


def _convert_episode(episode: Any, network: FunctionalPolicy, has_masks: bool) -> Transitions:
    policy, layout, history = network.policy, network.layout, get_history(network.policy)
    [rewards] = _read_field(episode, "rewards", REWARD_SPACE, None)
    n_steps, space = len(rewards), history.space if history else policy.observation_space
    flags = {name: _read_field(episode, name, FLAG_SPACE, n_steps)[0] > 0 for name in ("terminations", "truncations")}
    for name, values in flags.items():
        _check_steps(~values[:-1], name, "must only occur at the last step", values)
    terminated, is_last = flags["terminations"], np.arange(n_steps) == n_steps - 1

    env_format, parts = ObservationFormat(space), _read_field(episode, "observations", space, n_steps + 1)
    observations = env_format.pack(dict(zip(env_format.parts, parts, strict=True)) if env_format.is_dict else parts[0])
    leaves = _read_field(episode, "actions", layout.space, n_steps)
    actions = _flatten_actions(leaves, layout)
    if history:
        augmenter, flat_actions = ObservationAugmenter(history), actions if layout.is_nested else leaves[0]
        rows = [augmenter.augment_initial(observations[:1])]
        for step in range(n_steps):
            rows.append(augmenter.augment(observations[[step + 1]], rows[-1], flat_actions[[step]], np.ones(1, bool)))
        observations = np.concatenate(rows)
    if is_squashed(policy):
        center, half_range = get_box_scale(policy.action_space) if policy.squash_output else (0.0, 1.0)  # type: ignore[arg-type]
        bound = 1 - np.finfo(np.float32).eps
        actions = np.arctanh(np.clip((actions - center) / half_range, -bound, bound))

    masks = np.ones((n_steps + 1, network.head.n_params if has_masks else 0), bool)
    if has_masks:
        masks[:, : layout.n_logits] = _read_field(
            episode, "action_masks", spaces.MultiBinary(layout.n_logits), len(masks)
        )[0]
        choices = actions[:, : layout.n_choices].astype(np.int64)
        is_legal = np.take_along_axis(masks[:-1], choices + layout.choice_sizes.cumsum() - layout.choice_sizes, axis=1)
        _check_steps(is_legal, "actions", "`action_masks` forbids", choices)
    return Transitions(
        observations=observations[:-1],
        masks=masks[:-1],
        context=np.column_stack([np.zeros(n_steps, np.int64), np.arange(n_steps)]),
        actions=actions.astype(network.head.action_dtype),
        rewards=rewards.astype(np.float64),
        terminated=terminated,
        truncated=is_last & ~terminated,
        log_probs=np.full(n_steps, np.inf, np.float32),
        next_observations=observations[1:],
        next_masks=masks[1:],
        strides=(~is_last).astype(np.int64),
    )


def convert_episodes(episodes: Iterable[Any], network: FunctionalPolicy, has_masks: bool) -> Transitions:
    """Return the steps of all episodes in order, or raise ``ValueError`` naming the episode, the step and the field."""
    if isinstance(episodes, (Mapping, str)) or hasattr(episodes, "rewards"):
        raise ValueError(f"`episodes` must be an iterable of episodes, such as a list, not {type(episodes).__name__}.")
    converted = []
    for index, episode in enumerate(episodes):
        try:
            converted.append(_convert_episode(episode, network, has_masks))
        except ValueError as error:
            raise ValueError(f"No demonstration was added. Episode {index}, {error}.") from None
    if not converted:
        raise ValueError("`episodes` is empty.")
    return concatenate_transitions(converted)
