"""Batches of observations of any supported space, packed in one array whose first axis is the batch."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_polyak.spaces import INDEX_SPACES, get_index_tensor, get_start

MAX_PIXEL_VALUE = np.iinfo(np.uint8).max


def _get_storage_dtype(space: spaces.Space) -> np.dtype:
    """Return a dtype that torch can index, gather and one-hot encode. Other dtypes are kept, so images stay uint8."""
    if isinstance(space, INDEX_SPACES) or space.dtype in (np.uint16, np.uint32):
        return np.dtype(np.int64)
    # Policies compute in float32
    return np.dtype(np.float32 if space.dtype in (np.uint64, np.float64, np.longdouble) else space.dtype)


class _OneHotLayout(NamedTuple):
    """The concatenated one-hot encodings of the dimensions of a ``Discrete`` or ``MultiDiscrete`` space."""

    start: np.ndarray
    sizes: np.ndarray
    offsets: tuple[int, ...]
    """For each dimension, the column index of a value minus that value."""
    n_columns: int


def _make_one_hot_layout(space: spaces.Discrete | spaces.MultiDiscrete) -> _OneHotLayout:
    sizes = np.atleast_1d(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
    start = get_start(space)
    return _OneHotLayout(start, sizes, tuple((np.cumsum(sizes) - sizes - start).tolist()), int(sizes.sum()))


class ObservationFormat:
    """
    Packs, validates and unpacks the observations of a space. Those of a ``Dict`` space become a structured array.

    :param space: The observation space
    """

    def __init__(self, space: spaces.Space):
        self.is_dict = isinstance(space, spaces.Dict)
        self.parts: dict[str, Any] = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
        """The subspaces by key. Any space other than a ``Dict`` has the single key ``""``."""
        fields = [(key, _get_storage_dtype(part), part.shape) for key, part in self.parts.items()]
        self.dtype = np.dtype(fields) if self.is_dict else _get_storage_dtype(space)
        self.shape: tuple[int, ...] = space.shape or ()
        self.size = spaces.flatdim(space)
        """The length of a flattened observation, in which discrete values are one-hot encoded."""
        self.nbytes = self.dtype.itemsize * math.prod(self.shape)
        self._image_keys = {key for key, part in self.parts.items() if is_image_space(part)}
        self._one_hot_layouts = {
            key: _make_one_hot_layout(part) for key, part in self.parts.items() if isinstance(part, INDEX_SPACES)
        }
        self._is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1 and self.dtype == np.float32

    def get_part(self, observations: Any, key: str) -> Any:
        """Return the values of the subspace ``key``, from a packed batch or from the result of ``to_tensor``."""
        return observations[key] if self.is_dict else observations

    def pack(self, observations: Any) -> np.ndarray:
        """Copy a batch that is in the format of a ``VecEnv``."""
        if not self.is_dict:
            return np.array(observations, dtype=self.dtype)
        packed = np.empty(len(next(iter(observations.values()))), self.dtype)
        for key in self.parts:
            packed[key] = observations[key]
        return packed

    def unpack(self, observations: np.ndarray) -> Any:
        """Return views of a packed batch, in the format of a ``VecEnv``."""
        return {key: observations[key] for key in self.parts} if self.is_dict else observations

    def pack_list(self, observations: list[Any]) -> np.ndarray:
        """Copy a list of single observations. No ``VecEnv`` has reshaped them, so an element may be a scalar."""
        parts = {
            key: np.reshape([self.get_part(observation, key) for observation in observations], (-1, *space.shape))
            for key, space in self.parts.items()
        }
        return self.pack(parts if self.is_dict else parts[""])

    def pack_input(self, observation: Any) -> tuple[np.ndarray | None, bool]:
        """Pack an argument of ``predict``, and tell whether it is a batch. Other shapes than the space's give None."""
        if self.is_dict and not (isinstance(observation, dict) and observation.keys() == self.parts.keys()):
            return None, False
        parts, batch_shapes = {}, set()
        for key, space in self.parts.items():
            part = self.get_part(observation, key)
            if not isinstance(part, (np.ndarray, np.generic, int)):
                return None, False
            part = np.asarray(part)
            batch_shape = part.shape[: part.ndim > len(space.shape)]
            if part.shape != batch_shape + space.shape or not part.size:
                return None, False
            parts[key] = part if batch_shape else part[None]
            batch_shapes.add(batch_shape)
        return self.pack(parts if self.is_dict else parts[""]) if len(batch_shapes) == 1 else None, bool(batch_shape)

    def make_examples(self) -> np.ndarray:
        """Return two valid observations to test a policy on. They contain ones, since zeros often denote padding."""
        parts = {}
        for key, space in self.parts.items():
            if layout := self._one_hot_layouts.get(key):
                parts[key] = layout.start + layout.sizes - 1
            else:
                parts[key] = np.clip(np.ones(space.shape), getattr(space, "low", 0), getattr(space, "high", 1))
        return self.pack_list([parts if self.is_dict else parts[""]] * 2)

    def find_invalid_value(self, observations: np.ndarray) -> tuple[int, str] | None:
        """Return the batch index and a description of the first non-finite or out-of-range discrete value, if any."""
        # Fast path. If the dot product merely overflows, the search below finds nothing.
        if self._is_vector and math.isfinite(np.vdot(observations, observations)):
            return None
        for key, space in self.parts.items():
            values = self.get_part(observations, key)
            if values.dtype.kind == "f":
                is_valid = np.isfinite(values)
            elif layout := self._one_hot_layouts.get(key):
                indices = values - layout.start
                is_valid = (indices >= 0) & (indices < layout.sizes)
            else:
                continue
            if np.count_nonzero(is_valid) < is_valid.size:
                index = tuple(np.argwhere(~is_valid)[0])
                name = f"observation {key!r}" if key else "observation"
                reason = "not finite in float32" if values.dtype.kind == "f" else f"outside {space}"
                return int(index[0]), f"{name} contains {values[index]}, which is {reason}"
        return None

    def to_tensor(self, observations: np.ndarray, device: th.device) -> PyTorchObs:
        """Convert a packed batch to the input of an SB3 policy."""
        # Copy, because a custom features extractor may modify its input in place
        if self.is_dict:
            return {key: th.from_numpy(observations[key].copy()).to(device) for key in self.parts}
        return th.from_numpy(observations.copy()).to(device)

    def flatten(self, observations: np.ndarray, scale_images: bool = True, skip: Collection[str] = ()) -> np.ndarray:
        """
        Return a float32 array of shape (batch, ``size``), equal to SB3's preprocessing followed by flattening.

        :param observations: A packed batch. That of a float32 vector ``Box`` is returned without a copy.
        :param scale_images: Whether to scale uint8 images to [0, 1]
        :param skip: The keys of the subspaces to omit
        """
        if self._is_vector and not skip:
            return observations
        batch_size, blocks = len(observations), []
        for key, space in self.parts.items():
            if key in skip:
                continue
            values = self.get_part(observations, key).reshape(batch_size, math.prod(space.shape))
            if layout := self._one_hot_layouts.get(key):
                block = np.zeros((batch_size, layout.n_columns), np.float32)
                np.put_along_axis(block, values.astype(np.int64, copy=False) + layout.offsets, 1, axis=1)
            else:
                block = values.astype(np.float32)
                if scale_images and key in self._image_keys:
                    block /= MAX_PIXEL_VALUE
            blocks.append(block)
        # Copying a long one-hot vector costs as much as a linear layer
        return blocks[0] if len(blocks) == 1 else np.hstack([np.empty((batch_size, 0), np.float32), *blocks])

    def flatten_tensor(
        self, observations: PyTorchObs, scale_images: bool = True, skip: Collection[str] = ()
    ) -> th.Tensor:
        """
        The torch counterpart of ``flatten``, for the result of ``to_tensor``.

        After the first call on a device it neither synchronizes with the host nor copies from it, so a CUDA graph can
        replay it.
        """
        if self._is_vector and not skip:
            return self.get_part(observations, "").float()
        blocks = []
        for key, space in self.parts.items():
            values = self.get_part(observations, key)
            batch_size = values.shape[0]
            if key in skip:
                continue
            values = values.reshape(batch_size, math.prod(space.shape))
            if layout := self._one_hot_layouts.get(key):
                # `one_hot` reads its indices on the host to validate them
                columns = values.long() + get_index_tensor(layout.offsets, values.device)
                blocks.append(values.new_zeros(batch_size, layout.n_columns, dtype=th.float32).scatter_(1, columns, 1))
            elif scale_images and key in self._image_keys:
                blocks.append(values.float() / MAX_PIXEL_VALUE)
            else:
                blocks.append(values.float())
        if not blocks:
            return values.new_empty(batch_size, 0, dtype=th.float32)
        return blocks[0] if len(blocks) == 1 else th.cat(blocks, dim=1)
