"""Validation of observation and action spaces, and the conversions that SB3's preprocessing lacks."""

from collections.abc import Callable
from copy import copy
from functools import cache
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

# The minimum height and width that the convolutions of SB3's NatureCNN accept
MIN_CNN_IMAGE_SIZE = 36
# SB3 requires finite action bounds, so users write huge ones for an unbounded dimension
MAX_BOUNDED_HALF_RANGE = 1e15

FLAT_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
INDEX_SPACES = (spaces.Discrete, spaces.MultiDiscrete)
NESTED_SPACES = (spaces.Dict, spaces.Tuple)


def get_leaves(space: spaces.Space, path: tuple = ()) -> dict[tuple, spaces.Space]:
    """Return the subspaces that are not nested, in order, by the keys and indices that lead to them."""
    if not isinstance(space, NESTED_SPACES):
        return {path: space}
    parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return {key: leaf for name, part in parts for key, leaf in get_leaves(part, (*path, name)).items()}


def fits_cnn(space: spaces.Space) -> bool:
    """Return True if ``space`` contains channels-first images that are large enough for ``NatureCNN``."""
    return is_image_space(space, normalized_image=True) and min((space.shape or ())[1:]) >= MIN_CNN_IMAGE_SIZE


def is_small_image(space: spaces.Space) -> bool:
    """Return True if ``space`` contains images that are too small for ``NatureCNN`` in either channel order."""
    if not is_image_space(space, normalized_image=True):
        return False
    return not fits_cnn(space) and min((space.shape or ())[:-1]) < MIN_CNN_IMAGE_SIZE


def has_offset(space: spaces.Space) -> bool:
    """Return True if a discrete space, or one inside a ``Dict``, has a nonzero ``start``."""
    if isinstance(space, spaces.Dict):
        return any(has_offset(part) for part in space.values())
    return hasattr(space, "start") and bool(np.count_nonzero(space.start))


def get_start(space: spaces.Discrete | spaces.MultiDiscrete) -> np.ndarray:
    """Return ``space.start`` as an int64 vector. A uint64 value wraps around, as the values in the space do."""
    return np.atleast_1d(space.start).astype(np.int64)


def get_index_tensor(values: tuple[int, ...], device: th.device) -> th.Tensor:
    """Return a shared, read-only int64 tensor. Only the first call copies it to ``device``, as CUDA graphs require."""
    # `torch.export` creates fake tensors, which must not enter the cache
    return (_make_index_tensor if th.compiler.is_compiling() else _get_cached_index_tensor)(values, device)


def _make_index_tensor(values: tuple[int, ...], device: th.device) -> th.Tensor:
    return th.tensor(values, dtype=th.long, device=device)


# Unbounded, because a captured CUDA graph keeps the address of the tensor
_get_cached_index_tensor = cache(_make_index_tensor)


def shift_by_start(values: Any, space: spaces.Space, sign: int) -> Any:
    """Add ``sign * space.start`` to a tensor or a dict of tensors. Shifted integer tensors become int64."""
    if not has_offset(space):
        return values
    if isinstance(space, spaces.Dict):
        return {key: shift_by_start(part, space[key], sign) for key, part in values.items()}
    assert isinstance(space, INDEX_SPACES)
    # torch has no uint64 arithmetic, and a narrow dtype could overflow
    values = values if values.is_floating_point() else values.long()
    offsets = (sign * get_start(space)).tolist()
    if isinstance(space, spaces.Discrete):
        return values + offsets[0]
    return values + get_index_tensor(tuple(offsets), values.device)


def promote_nvec(space: spaces.Space) -> spaces.Space:
    """
    Return an equal space in which every ``MultiDiscrete`` has an int64 ``nvec``, or ``space`` itself if all do.

    SB3 sums ``nvec`` in its own dtype, which overflows for ``MultiDiscrete([100, 100], dtype=np.int8)``.
    """
    if isinstance(space, spaces.Dict):
        parts = [(key, promote_nvec(part)) for key, part in space.items()]
        return space if all(part is space[key] for key, part in parts) else spaces.Dict(parts)
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.dtype != np.int64:
        space = copy(space)
        space.nvec = space.nvec.astype(np.int64)
    return space


def get_box_scale(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the center and the half-range of each dimension, or 0 and 1 where the bounds do not define a scale."""
    half_low, half_high = space.low.ravel().astype(np.float64) / 2, space.high.ravel().astype(np.float64) / 2
    half_range = half_high - half_low
    is_bounded = half_range < MAX_BOUNDED_HALF_RANGE
    center = np.add(half_low, half_high, out=np.zeros_like(half_low), where=is_bounded)
    return center, np.where(is_bounded & (half_range > 0), half_range, 1.0)


def _make_box_projection(space: spaces.Box) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function that maps real values to the nearest element of ``space``, in its dtype."""
    low, high, dtype = space.low, space.high, space.low.dtype
    if dtype.kind == "f":
        return lambda values: np.minimum(np.maximum(values, low), high).astype(dtype, copy=False)
    float_low, float_high = low.astype(np.float64), high.astype(np.float64)
    if dtype.itemsize == float_high.itemsize:
        # The maximum of a 64-bit integer dtype rounds up in float64, and would overflow in the cast back
        float_high = np.minimum(float_high, np.nextafter(float(np.iinfo(dtype.name).max), 0))

    def project(values: np.ndarray) -> np.ndarray:
        integers = np.rint(np.minimum(np.maximum(values, float_low), float_high)).astype(dtype)
        # Clip again, because float64 does not represent every 64-bit bound
        return np.minimum(np.maximum(integers, low), high)

    return project


def cast_actions(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Convert actions to ``space.dtype``. ``Box`` actions are clipped, and rounded to nearest for an integer dtype."""
    return np.asarray(_make_box_projection(space)(actions) if isinstance(space, spaces.Box) else actions, space.dtype)


def make_action_converter(space: spaces.Space, squash: bool, unscale: bool) -> Callable[[np.ndarray], np.ndarray]:
    """
    Return the function that maps raw samples of shape (batch, dimensions) to elements of ``space``, in its dtype.

    It does not modify the samples, from which log-probabilities are computed.

    :param squash: Whether a ``Box`` action is the tanh of its sample
    :param unscale: Whether it is then rescaled from [-1, 1] to [``space.low``, ``space.high``]
    """
    dtype, shape = space.dtype, (-1, *(space.shape or ()))
    if isinstance(space, spaces.Discrete):
        return lambda samples: samples[:, 0].astype(dtype, copy=False) + space.start
    if isinstance(space, spaces.MultiDiscrete):
        return lambda samples: samples.astype(dtype, copy=False) + space.start
    if not isinstance(space, spaces.Box):
        return lambda samples: samples.astype(dtype).reshape(shape)
    project = _make_box_projection(space)
    float_dtype = np.promote_types(space.low.dtype, np.float32)
    low = space.low.astype(float_dtype)
    half_range = space.high.astype(float_dtype) / 2 - low / 2

    def convert(samples: np.ndarray) -> np.ndarray:
        actions = (np.tanh(samples) if squash else samples).reshape(shape)
        return project(low + (actions + 1) * half_range if unscale else actions)

    return convert


def get_policy_alias(space: spaces.Space) -> str:
    """Return the name of the policy for the observation space. Images may be channels-first or channels-last."""
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    if space.shape and is_image_space(space) and sorted(space.shape)[1] >= MIN_CNN_IMAGE_SIZE:
        return "CnnPolicy"
    return "MlpPolicy"


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Raise ``ValueError``, naming a wrapper that fixes it, for a space on which SB3 fails without explanation."""
    for part in observation_space.values() if isinstance(observation_space, spaces.Dict) else [observation_space]:
        if not isinstance(part, FLAT_SPACES) or _has_multidimensional_nvec(part):
            advice = (
                "gymnasium.wrappers.FlattenObservation."
                if _flattens_to_box(observation_space)
                else "gymnasium.wrappers.TransformObservation(env, func, observation_space), where `observation_space` "
                "is a Box and `func` encodes each observation in its fixed shape, for example by padding."
            )
            raise ValueError(f"SB3's policies do not support observations of {part}. Wrap the environment in {advice}")
    for part in get_leaves(action_space).values() or [action_space]:
        if not isinstance(part, FLAT_SPACES) or _has_multidimensional_nvec(part):
            raise ValueError(
                f"SB3's policies do not support actions of {part}. Wrap the environment in "
                "gymnasium.wrappers.TransformAction, with a Box, a Discrete, a MultiBinary or a one-dimensional "
                "MultiDiscrete, or a Dict or Tuple of those, as its action space."
            )


def _has_multidimensional_nvec(space: spaces.Space) -> bool:
    return isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim != 1


def _flattens_to_box(space: spaces.Space) -> bool:
    """Return False if ``space`` is or contains a ``Graph``, a ``Sequence`` or a custom space without ``flatten``."""
    try:
        return space.is_np_flattenable and isinstance(spaces.flatten_space(space), spaces.Box)
    except NotImplementedError:
        return False
