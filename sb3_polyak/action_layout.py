"""Any action space as a row of discrete components, followed by continuous ones."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_polyak.spaces import INDEX_SPACES, NESTED_SPACES, get_leaves, get_start, make_action_converter

# Finite, so that a masked action's probability times its log-probability is 0 and not NaN
ILLEGAL_LOGIT = -1e30


def _get_choice_sizes(leaf: Any) -> list[int]:
    """The number of options of each discrete component. A binary one has two, as in sb3-contrib's masks."""
    if isinstance(leaf, INDEX_SPACES):
        return [int(leaf.n)] if isinstance(leaf, spaces.Discrete) else leaf.nvec.tolist()
    return [2] * spaces.flatdim(leaf) if isinstance(leaf, spaces.MultiBinary) else []


def _make_slices(sizes: list[int], start: int = 0) -> list[slice]:
    return list(starmap(slice, pairwise(accumulate(sizes, initial=start))))


def nest_values(space: spaces.Space, values: Iterator) -> Any:
    """Arrange one value per leaf in the dicts and tuples of ``space``."""
    if isinstance(space, spaces.Dict):
        return {key: nest_values(part, values) for key, part in space.items()}
    return tuple(nest_values(part, values) for part in space) if isinstance(space, spaces.Tuple) else next(values)


class ActionLayout:
    """
    SB3 handles only arrays of actions, so a policy for a ``Dict`` or ``Tuple`` space works in the ``Box``
    ``flat_space``: the index of the chosen option of each discrete component, then the values of the ``Box`` leaves.

    :param space: The environment's action space. One that is not nested is its own ``flat_space``.
    """

    def __init__(self, space: spaces.Space):
        self.space, self.leaves, self.is_nested = space, get_leaves(space), isinstance(space, NESTED_SPACES)
        sizes = [_get_choice_sizes(leaf) for leaf in self.leaves.values()]
        boxes = [leaf for leaf in self.leaves.values() if isinstance(leaf, spaces.Box)]
        self.choice_sizes = np.array([size for leaf_sizes in sizes for size in leaf_sizes], np.int64)
        self.n_choices, self.n_logits = len(self.choice_sizes), int(self.choice_sizes.sum())
        self.n_continuous = sum(map(spaces.flatdim, boxes))
        self._logit_slices = _make_slices(self.choice_sizes.tolist())
        box_slices = iter(_make_slices(list(map(spaces.flatdim, boxes)), self.n_choices))
        choice_slices = _make_slices(list(map(len, sizes)))
        self.columns = [columns if columns.stop > columns.start else next(box_slices) for columns in choice_slices]
        """Those of each leaf in a flat action."""
        low = np.concatenate([np.zeros(self.n_choices), *(box.low.ravel() for box in boxes)])
        high = np.concatenate([self.choice_sizes - 1.0, *(box.high.ravel() for box in boxes)])
        self.flat_space = spaces.Box(low, high, dtype=np.float64) if self.is_nested else space
        starts = get_start(space) if isinstance(space, INDEX_SPACES) else np.zeros(self.n_choices, np.int64)
        self._logit_components = np.repeat(np.arange(self.n_choices), self.choice_sizes)
        first_logits = np.cumsum(self.choice_sizes) - self.choice_sizes
        self._logit_actions = np.arange(self.n_logits) + (starts - first_logits)[self._logit_components]

    def unflatten(self, actions: np.ndarray) -> Any:
        """Map an element of ``flat_space`` to one of ``space``. A nested batch becomes an array of dtype object."""
        if not self.is_nested:
            return actions
        if actions.ndim == 1:
            return self.unflatten(actions[None])[0]
        parts = [
            make_action_converter(leaf, squash=False, unscale=False)(actions[:, columns])
            for leaf, columns in zip(self.leaves.values(), self.columns, strict=True)
        ]
        return np.fromiter((nest_values(self.space, iter(row)) for row in zip(*parts, strict=True)), object)

    def encode(self, actions: Any, xp: Any = np) -> Any:
        """
        Return a batch of ``flat_space`` as float32 rows, in which the discrete components are one-hot encoded.

        :param xp: ``numpy`` or ``torch``, as ``actions`` requires
        """
        actions = actions.reshape(-1, self.n_choices + self.n_continuous)
        components, options = (
            xp.asarray(constant, device=actions.device) for constant in (self._logit_components, self._logit_actions)
        )
        one_hot = xp.asarray(actions[:, : self.n_choices], dtype=xp.int64)[:, components] == options
        blocks = one_hot, actions[:, self.n_choices :]
        return xp.concatenate([xp.asarray(block, dtype=xp.float32) for block in blocks], axis=1)

    def mask_logits(self, logits: Any, masks: Any, xp: Any = np) -> Any:
        """Return the logits with ``ILLEGAL_LOGIT`` wherever ``masks`` is 0. ``xp`` is as in :meth:`encode`."""
        if not self.n_logits:
            raise ValueError(
                f"`action_masks` requires Discrete, MultiDiscrete or MultiBinary actions, not {self.space}."
            )
        masks = xp.asarray(masks, dtype=xp.bool, device=logits.device)
        if math.prod(masks.shape) != math.prod(logits.shape):
            raise ValueError(
                f"`action_masks` must have {self.n_logits} entries for each of {len(logits)} observations, not the "
                f"shape {tuple(masks.shape)}."
            )
        return xp.where(masks.reshape(logits.shape), logits, ILLEGAL_LOGIT)

    def get_best_options(self, logits: Any) -> list[Any]:
        """For each discrete component, a column with the index of its largest logit. For arrays or tensors."""
        return [logits[:, columns].argmax(1)[:, None] for columns in self._logit_slices]

    def select_actions(self, params: np.ndarray, deterministic: bool, masks: Any = None) -> np.ndarray:
        """
        Return raw samples, or the modes. Like SB3's ``predict``, it draws from torch's generator.

        :param params: The logits, the means and the logarithms of the stds
        """
        first_std = self.n_logits + self.n_continuous
        logits, values = params[:, : self.n_logits], params[:, self.n_logits : first_std]
        if self.n_logits and not deterministic:
            # The Gumbel-max trick, as in `torch.multinomial`
            logits = logits - np.log(th.empty(logits.shape).exponential_().numpy())
        if self.n_continuous and not deterministic:
            values = values + np.exp(params[:, first_std:]) * th.randn(values.shape).numpy()
        if masks is not None:
            logits = self.mask_logits(logits, masks)
        return np.concatenate([*self.get_best_options(logits), values], axis=1) if self.n_logits else values


def get_action_layout(policy: Any) -> ActionLayout:
    """Return the layout of the environment's actions, also for a policy of SB3's own classes."""
    return getattr(policy, "_action_layout", None) or ActionLayout(policy.action_space)
