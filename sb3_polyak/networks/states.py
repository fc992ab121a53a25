"""The batch that every network reads."""

import math
from dataclasses import dataclass
from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_polyak.action_layout import ILLEGAL_LOGIT


def _select(value: Any, index: slice | th.Tensor) -> Any:
    if isinstance(value, dict):
        return {key: part[index] for key, part in value.items()}
    return None if value is None else value[index]


@dataclass(frozen=True)
class States:
    """Tensors on one device, with one row per state."""

    observations: PyTorchObs
    masks: th.Tensor | None = None
    """The legal actions, if the environment has ``action_masks``."""
    context: th.Tensor | None = None
    """The environment's index and the step within the episode. Only the critic reads them."""
    features: th.Tensor | None = None
    """The output of the extractor that the twins share with the critic. It is valid until that is trained again."""

    def __len__(self) -> int:
        return len(next(iter(self.observations.values())) if isinstance(self.observations, dict) else self.observations)

    def __getitem__(self, index: slice | th.Tensor) -> "States":
        return States(*(_select(value, index) for value in vars(self).values()))

    def mask_logits(self, params: th.Tensor) -> th.Tensor:
        """The distribution parameters in these states, with ``ILLEGAL_LOGIT`` for each illegal action."""
        return params if self.masks is None else th.where(self.masks, params, ILLEGAL_LOGIT)

    def subsample(self, max_size: int) -> "States":
        """At most ``max_size`` of the states. The stride is odd, so it does not skip every other environment."""
        return self if len(self) <= max_size else self[:: math.ceil(len(self) / max_size) | 1]

    def get_chunks(self, chunk_size: int) -> list[slice]:
        """Consecutive slices of at most ``chunk_size`` states."""
        return [slice(start, start + chunk_size) for start in range(0, len(self), chunk_size)]
