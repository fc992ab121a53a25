"""The transitions that the critic trains on, on its device."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecNormalize

from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.frame_buffer import CompressedFrameBuffer
from sb3_polyak.data.step_table import Transitions
from sb3_polyak.networks.states import States
from sb3_polyak.observations import ObservationFormat
from sb3_polyak.spaces import fits_cnn

OBSERVATION_FIELDS = "observations", "next_observations"


def get_next_context(context: th.Tensor, truncated: th.Tensor) -> th.Tensor:
    """The context of next states. After a truncation the step is not advanced: the critic never trains on that one."""
    return th.stack([context[:, 0], context[:, 1] + ~truncated], dim=1)


class ReplayBuffer:
    """
    A ring buffer with one tensor per field of ``Transitions``. Large images are kept compressed on the host.

    Transition ``i`` has been the ``i``-th since the buffer was cleared, and those from ``start`` to ``end`` are held.
    Negative indices address the extra transitions, which follow the ring in the same tensors and are never saved.
    Without images or a ``VecNormalize``, sampling and reading have fixed shapes and never synchronize with the host.
    """

    def __init__(self, observation_format: ObservationFormat, device: th.device, config: LearnerConfig):
        self._format, self._config, self.device = observation_format, config, device
        self.normalizer: VecNormalize | None = None
        """If set, the buffer holds raw observations, and normalizes them when they are read."""
        self.clear()

    def clear(self) -> None:
        has_images = any(map(fits_cnn, self._format.parts.values()))
        self._frames = CompressedFrameBuffer(self._format) if has_images else None
        self._columns: dict[str, th.Tensor] = {}
        self.bounds = th.zeros(2, dtype=th.long, device=self.device)
        """``start`` and ``end`` on the device."""
        self.capacity = self.start = self.end = self._extra_capacity = 0
        self._extra_size = th.zeros((), dtype=th.long, device=self.device)
        self._extra_frames: CompressedFrameBuffer | None = None

    def size(self) -> int:
        """The number of transitions that the buffer holds."""
        return self.end - self.start

    @property
    def has_masks(self) -> bool:
        return bool(self._columns) and self._columns["masks"].shape[1] > 0

    @property
    def is_on_device(self) -> bool:
        """Whether reading involves no work on the host."""
        return self._frames is None and self.normalizer is None

    def get_addresses(self) -> tuple[int, ...]:
        """The capacity and the address of each tensor. A CUDA graph is only valid while these stay the same."""
        tensors = self.bounds, self._extra_size, *self._columns.values()
        return self.capacity, self._extra_capacity, *(tensor.data_ptr() for tensor in tensors)

    def set_bounds(self, start: int, end: int) -> None:
        self.bounds.copy_(th.tensor([start, end]))
        self.start, self.end = start, end

    def _get_arrays(self, transitions: Transitions) -> dict[str, np.ndarray]:
        arrays = transitions._asdict()
        for field in OBSERVATION_FIELDS:
            packed = arrays.pop(field)
            if self._frames is None:
                arrays |= {f"{field}/{key}": self._format.get_part(packed, key) for key in self._format.parts}
        return arrays

    def add(self, transitions: Transitions) -> None:
        """Append transitions, and evict the oldest beyond ``buffer_size`` or ``buffer_bytes``."""
        config, n_new, arrays = self._config, len(transitions.rewards), self._get_arrays(transitions)
        tensors = {name: th.from_numpy(array.copy()) for name, array in arrays.items()}
        start, end = self.start, self.end + n_new
        row_bytes = sum(tensor.nbytes for tensor in tensors.values()) // n_new
        max_size = max(min(config.buffer_size, config.buffer_bytes // row_bytes), n_new)
        if self.capacity < min(end - start, max_size):
            self._resize(min(2 * (end - start), max_size), tensors)
        start = max(start, end - self.capacity)
        if self._frames is not None:
            self._frames.extend(self.end, transitions.observations, transitions.next_observations)
            while self.start < start or (self._frames.nbytes > config.buffer_bytes and self.start < self.end):
                self.start += 1
                self._frames.evict(self.start - 1)
        self.set_bounds(max(start, self.start), self.end)
        slots = th.arange(self.end, end, device=self.device) % self.capacity
        for name, tensor in tensors.items():
            self._columns[name].index_copy_(0, slots, tensor.to(self.device))
        self.set_bounds(self.start, end)

    def _resize(self, capacity: int, examples: dict[str, th.Tensor]) -> None:
        indices, columns = th.arange(self.start, self.end, device=self.device), {}
        for name, example in examples.items():
            columns[name] = example.new_empty((capacity, *example.shape[1:]), device=self.device)
            if self.size():
                columns[name][indices % capacity] = self.read(name, indices)
        self._columns, self.capacity, self._extra_capacity = columns, capacity, 0

    def set_extra(self, transitions: Transitions) -> None:
        """Replace the extra transitions, whose ``strides`` must be 0 or 1. They are valid until the next ``add``."""
        size = len(transitions.rewards)
        if size > self._extra_capacity:
            self._columns, self._extra_capacity = (
                {
                    name: th.cat([column[: self.capacity], column.new_zeros((2 * size, *column.shape[1:]))])
                    for name, column in self._columns.items()
                },
                2 * size,
            )
        for name, array in self._get_arrays(transitions).items():
            self._columns[name][-size:] = th.from_numpy(array.copy())
        if self._frames is not None:
            self._extra_frames = CompressedFrameBuffer(self._format)
            self._extra_frames.extend(-size, transitions.observations, transitions.next_observations)
        self._extra_size.fill_(size)

    def to(self, device: th.device) -> None:
        self._columns = {name: column.to(device) for name, column in self._columns.items()}
        self.bounds, self._extra_size, self.device = self.bounds.to(device), self._extra_size.to(device), device

    def end_sequences(self, n_envs: int) -> None:
        """Record that nothing will continue the episodes of the last vector step."""
        if self.size():
            indices = th.arange(max(self.end - n_envs, self.start), self.end, device=self.device)
            self._columns["strides"][indices % self.capacity] = 0

    def get_indices(self, ages: th.Tensor) -> th.Tensor:
        """:param ages: From 0 for the newest transition to 1 for the oldest. Those in [-1, 0) select extra ones."""
        start, end = self.bounds.unbind()
        indices = th.maximum(end - 1 - (ages * (end - start)).long(), start)
        return (
            th.where(ages < 0, (ages * self._extra_size).floor().long(), indices) if self._extra_capacity else indices
        )

    def read(self, name: str, indices: th.Tensor) -> th.Tensor:
        """A field other than the observations, for a flat tensor of indices."""
        slots = indices % self.capacity
        if self._extra_capacity:
            slots = th.where(indices < 0, indices + (self.capacity + self._extra_capacity), slots)
        return self._columns[name].index_select(0, slots)

    def _read_packed(self, field: str, indices: th.Tensor) -> np.ndarray:
        """Observations on the host, as they are stored."""
        if self._frames is not None:
            return self._frames.read(indices.tolist(), field != "observations", self._extra_frames)
        arrays = {key: self.read(f"{field}/{key}", indices).cpu().numpy() for key in self._format.parts}
        return self._format.pack(arrays if self._format.is_dict else arrays[""])

    def get_transitions(self, indices: np.ndarray) -> Transitions:
        """A copy on the host."""
        rows, names = th.as_tensor(indices, device=self.device), set(Transitions._fields) - set(OBSERVATION_FIELDS)
        fields = {name: self.read(name, rows).cpu().numpy() for name in names}
        return Transitions(**fields, **{name: self._read_packed(name, rows) for name in OBSERVATION_FIELDS})

    def _read_observations(self, field: str, indices: th.Tensor) -> PyTorchObs:
        if not self.is_on_device:
            return self._format.to_tensor(self.normalize(self._read_packed(field, indices)), self.device)
        parts = {key: self.read(f"{field}/{key}", indices) for key in self._format.parts}
        return parts if self._format.is_dict else parts[""]

    def normalize(self, observations: np.ndarray) -> np.ndarray:
        """Packed observations as the policy would get them now."""
        if self.normalizer is None:
            return observations
        return self._format.pack(self.normalizer.normalize_obs(self._format.unpack(observations)))

    def get_states(self, indices: th.Tensor) -> States:
        masks = self.read("masks", indices) if self.has_masks else None
        return States(self._read_observations("observations", indices), masks, self.read("context", indices))

    def get_next_states(self, indices: th.Tensor) -> States:
        masks = self.read("next_masks", indices) if self.has_masks else None
        context = get_next_context(self.read("context", indices), self.read("truncated", indices))
        return States(self._read_observations("next_observations", indices), masks, context)

    def state_dict(self) -> dict[str, Any]:
        indices = th.arange(self.start, self.end, device=self.device)
        return {
            "start": self.start,
            "end": self.end,
            "columns": {name: self.read(name, indices) for name in self._columns},
            "frames": None if self._frames is None else self._frames.state_dict(self.start, self.end),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clear()
        self.capacity = state["end"] - state["start"]
        # Transition `i` lies in slot `i % capacity`
        shift = state["start"] % max(self.capacity, 1)
        self._columns = {name: column.roll(shift, 0).to(self.device) for name, column in state["columns"].items()}
        if self._frames is not None:
            self._frames.load_state_dict(state["frames"], state["start"])
        self.set_bounds(state["start"], state["end"])
