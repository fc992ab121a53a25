"""Conversions between Gymnasium's batches (an array per key) and SB3's lists (a dict per environment)."""

from collections.abc import Callable
from copy import deepcopy
from operator import setitem
from typing import Any

import numpy as np
from gymnasium import spaces

Info = dict[str, Any]


def copy_obs(space: spaces.Space, obs: Any) -> Any:
    """
    Copy an observation, or a batch of them, out of memory that the environment may write to again.

    :param space: The observation space of one environment, which gives the structure and the dtypes
    :param obs: The observation or the batch
    """
    if isinstance(space, spaces.Dict):
        return {key: copy_obs(subspace, obs[key]) for key, subspace in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(copy_obs(subspace, part) for subspace, part in zip(space, obs, strict=True))
    return np.array(obs, dtype=space.dtype, order="C")


def map_arrays(function: Callable[..., Any], batch: Any, *other_batches: Any) -> Any:
    """
    Apply ``function`` to each array of a batch, keeping the batch's structure.

    :param batch: An array, or a dict or tuple of batches
    :param other_batches: Batches of the same structure, whose arrays are the function's other arguments
    """
    if isinstance(batch, dict):
        return {key: map_arrays(function, batch[key], *(other[key] for other in other_batches)) for key in batch}
    if isinstance(batch, tuple):
        return tuple(map_arrays(function, *parts) for parts in zip(batch, *other_batches, strict=True))
    return function(batch, *other_batches)


def select_envs(batch: Any, env_indices: np.ndarray) -> Any:
    """Copy the entries ``env_indices`` of a batch into a smaller batch."""
    return map_arrays(lambda array: array.take(env_indices, axis=0), batch)


def assign_envs(batch: Any, env_indices: np.ndarray, values: Any) -> None:
    """Overwrite the entries ``env_indices`` of a batch with the smaller batch ``values``."""
    map_arrays(lambda array, new_array: setitem(array, env_indices, new_array), batch, values)


def split_batch(batch: Any) -> list[Any]:
    """
    List the observations of a batch, as views of it.

    :param batch: An array, or a dict or tuple of batches
    """
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in split_batch(tuple(batch.values()))]
    if isinstance(batch, tuple):
        return list(zip(*map(split_batch, batch), strict=True))
    return list(batch)


def split_infos(infos: Info | list[Info], n_envs: int) -> list[Info]:
    """
    Turn batched infos into one dict per environment.

    :param infos: Maps ``key`` to an array or to nested infos, and optionally ``_key`` to a mask of environments.
        Any other value goes to every environment. A list, as from ``DictInfoToList``, is already split.
    :param n_envs: The size of the batch
    """
    if isinstance(infos, list):
        return infos
    env_infos: list[Info] = [{} for _ in range(n_envs)]
    mask_keys = {f"_{key}" for key in infos}
    for key, values in infos.items():
        if key in mask_keys:
            continue
        if isinstance(values, dict):
            values = split_infos(values, n_envs)
        elif isinstance(values, np.ndarray) and values.shape[:1] == (n_envs,):
            # The environment may write to the array again, or to the objects in it.
            values = deepcopy(values) if values.dtype == object else values.copy()
            if values.ndim == 1:
                values = values.tolist()  # Python scalars, as a single environment reports them
        else:
            values = [deepcopy(values)] * n_envs
        mask = infos.get(f"_{key}")
        for env_index in range(n_envs) if mask is None else np.flatnonzero(mask).tolist():
            env_infos[env_index][key] = values[env_index]
    return env_infos
