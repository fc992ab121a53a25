"""Storage for observations with large images, which would otherwise fill the replay buffer in a few thousand steps."""

import sys
from functools import cache
from itertools import chain, pairwise
from typing import Any

import numpy as np
from lz4.block import compress, decompress

from sb3_polyak.observations import ObservationFormat
from sb3_polyak.spaces import fits_cnn


def get_frame_offsets(observation_format: ObservationFormat) -> list[int]:
    """Byte offsets that split an observation so that each channel of a large image is a frame of its own."""
    offsets, start = {0, observation_format.nbytes}, 0
    for space in observation_format.parts.values():
        end = start + ObservationFormat(space).nbytes
        if fits_cnn(space):
            offsets.update(range(start, end + 1, (end - start) // space.shape[0]))
        start = end
    return sorted(offsets)


class CompressedFrameBuffer:
    """
    A list of (observation, next observation) pairs on the host, each a tuple of losslessly compressed frames.

    Equal frames within one call of :meth:`extend`, and as many pairs before it, are one object. So a frame is stored
    once, however many stacked observations hold it.
    """

    def __init__(self, observation_format: ObservationFormat):
        self._format, self._offsets = observation_format, get_frame_offsets(observation_format)
        self._pairs: dict[int, tuple[tuple[bytes, ...], ...]] = {}
        self._sizes: dict[int, int] = {}
        self.nbytes = 0

    def extend(self, first_index: int, observations: np.ndarray, next_observations: np.ndarray) -> None:
        """Store pairs under consecutive indices."""
        previous = (self._pairs.get(index) for index in range(first_index - len(observations), first_index))
        known = {decompress(frame): frame for frame in {frame for pair in previous if pair for frame in pair[1]}}
        for index, pair in enumerate(zip(observations[:, None], next_observations[:, None], strict=True), first_index):
            self.nbytes -= self._sizes.get(index, 0)
            frames = [
                [raw[start:end] for start, end in pairwise(self._offsets)] for raw in map(np.ndarray.tobytes, pair)
            ]
            new = {frame: compress(frame) for frame in set(chain(*frames)) if frame not in known}
            known |= new
            self._pairs[index] = tuple(tuple(map(known.__getitem__, part)) for part in frames)
            self._sizes[index] = sum(map(sys.getsizeof, [*new.values(), *self._pairs[index], self._pairs[index]]))
            self.nbytes += self._sizes[index]

    def evict(self, index: int) -> None:
        del self._pairs[index]
        self.nbytes -= self._sizes.pop(index)

    def read(self, indices: list[int], is_next: bool, extra: "CompressedFrameBuffer | None" = None) -> np.ndarray:
        """:param extra: Holds the pairs of negative indices"""
        frames = chain.from_iterable((extra if extra and i < 0 else self)._pairs[i][is_next] for i in indices)
        raw = bytearray().join(map(cache(decompress), frames))
        return np.frombuffer(raw, self._format.dtype).reshape(-1, *self._format.shape)

    def state_dict(self, start: int, end: int) -> dict[str, Any]:
        """The pairs from ``start`` to ``end``, as arrays in which each distinct frame appears once."""
        numbers: dict[bytes, int] = {}
        frames = (frame for index in range(start, end) for frame in chain(*self._pairs[index]))
        references = np.array([numbers.setdefault(frame, len(numbers)) for frame in frames], np.int64)
        return {
            "content": np.frombuffer(b"".join(numbers), np.uint8),
            "offsets": np.cumsum([0, *map(len, numbers)]),
            "references": references.reshape(-1, 2, len(self._offsets) - 1),
            "sizes": np.array([self._sizes[index] for index in range(start, end)], np.int64),
        }

    def load_state_dict(self, state: dict[str, Any], start: int) -> None:
        frames = [state["content"][first:last].tobytes() for first, last in pairwise(state["offsets"])]
        pairs = (tuple(tuple(map(frames.__getitem__, part)) for part in pair) for pair in state["references"].tolist())
        self._pairs, self._sizes = dict(enumerate(pairs, start)), dict(enumerate(state["sizes"].tolist(), start))
        self.nbytes = sum(self._sizes.values())
