"""Export the deterministic policy with ``torch.export``, or as one ONNX file."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import repeat
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from sb3_polyak.action_layout import get_action_layout, nest_values
from sb3_polyak.errors import require, warn_caller
from sb3_polyak.history import get_history
from sb3_polyak.policies import DtypeMixin, get_distribution_params
from sb3_polyak.spaces import cast_actions, get_leaves, shift_by_start

__all__ = ["GreedyPolicy", "export_onnx", "export_program"]

# torch.export specializes a dimension whose example size is 0 or 1
EXAMPLE_BATCH_SIZE = 2


class GreedyPolicy(th.nn.Module):
    """
    Maps a batch of observations to the actions of ``predict(deterministic=True)``.

    ``predict`` clips, rescales, rounds and casts actions in NumPy, which an export of the bare policy would lose.
    ``Dict`` and ``Tuple`` actions are dicts and tuples of batches. ``action_masks`` are as in ``predict``.

    With ``memory=True`` it maps observations and a state to the actions and the next state. Set
    ``state[:, env_index]`` to 0 at the start of that environment's episode.

    :param policy: Usually ``model.policy``. It is copied, so moving or tracing this module does not affect it.
    """

    def __init__(self, policy: BasePolicy):
        super().__init__()
        with _DetachOnDeepcopy():
            self.policy = deepcopy(policy)
        self._layout = layout = get_action_layout(policy)
        # Without the mixin, as in PPO's policy, `predict` ignores the dtype of the space
        self.converter = _ActionConverter(policy.action_space, policy.squash_output, isinstance(policy, DtypeMixin))
        leaves = layout.leaves.values() if layout.is_nested else ()
        self.leaf_converters = th.nn.ModuleList(_ActionConverter(leaf, False, True) for leaf in leaves)
        self.to(policy.device).eval().requires_grad_(False)

    def initial_state(self, n_envs: int) -> th.Tensor:
        """Return the state of a ``memory=True`` policy at the start of an episode, for ``n_envs`` environments."""
        history = get_history(self.policy)
        if history is None:
            raise ValueError("Only a policy with memory=True has a state.")
        return th.zeros(1, n_envs, history.state_size, device=self.policy.device)

    def forward(
        self, observation: PyTorchObs, state: th.Tensor | None = None, action_masks: th.Tensor | None = None
    ) -> Any:
        history = get_history(self.policy)
        if (history is None) != (state is None):
            raise ValueError(
                "`state` is required if the policy has memory=True, and must be None otherwise. "
                "`initial_state(n_envs)` returns the first state."
            )
        if history is None or state is None:
            return self._unflatten(self._predict_actions(observation, action_masks))
        observation, state = history.step(observation, state)
        actions = self._predict_actions(observation, action_masks)
        history.record_actions(state, actions, th)
        return self._unflatten(actions), state

    def _predict_actions(self, observation: PyTorchObs, action_masks: th.Tensor | None) -> th.Tensor:
        """Return elements of ``policy.action_space``."""
        policy, layout = self.policy, self._layout
        with _disable_distribution_validation():
            if action_masks is None:
                return self.converter(policy._predict(observation, deterministic=True))
            params = get_distribution_params(policy.get_distribution(observation))  # type: ignore[operator]
        logits, means, _ = params.split([layout.n_logits, layout.n_continuous, layout.n_continuous], dim=1)
        actions = th.cat(layout.get_best_options(layout.mask_logits(logits, action_masks, th)), dim=1)
        actions = th.cat([actions.to(means.dtype), means], dim=1) if layout.n_continuous else actions
        return self.converter(shift_by_start(actions, policy.action_space, +1))

    def _unflatten(self, actions: th.Tensor) -> Any:
        layout, parts = self._layout, []
        if not layout.is_nested:
            return actions
        for leaf, columns, convert in zip(layout.leaves.values(), layout.columns, self.leaf_converters, strict=True):
            values = actions[:, columns] if isinstance(leaf, spaces.Box) else actions[:, columns].long()
            parts.append(convert(shift_by_start(values, leaf, +1)))
        return nest_values(layout.space, iter(parts))


def export_program(policy: BasePolicy, use_masking: bool = False) -> th.export.ExportedProgram:
    """
    Export a CPU copy of ``policy`` with a dynamic batch size. Save the result with ``torch.export.save``.

    The program takes ``observation``, in the dtype of its space, and returns ``{"action": ...}``. With
    ``memory=True`` it also takes ``state`` and returns ``"next_state"``.

    :param use_masking: Whether the program takes the keyword argument ``action_masks``, a boolean batch
    """
    return _export(policy, use_masking)[0]


def export_onnx(policy: BasePolicy, path: str | os.PathLike, use_masking: bool = False) -> None:
    """
    Write the program of :func:`export_program`, including its weights, to the ONNX file ``path``.

    The inputs and outputs have the same names. A ``Dict`` observation has one input per key, ``observation.KEY``, and
    a ``Dict`` or ``Tuple`` action one output per leaf, ``action.KEY`` or ``action.INDEX``.
    """
    require("onnx", "onnx", "onnxscript")
    program, dynamic_shapes = _export(policy, use_masking)
    _, *other_inputs = dynamic_shapes
    action_names = _get_leaf_names("action", get_action_layout(policy).space)
    with warnings.catch_warnings():
        # torch warns whenever two inputs share a named axis, although it applies the name
        warnings.filterwarnings("ignore", ".*The axis name: batch_size will not be used")
        th.onnx.export(
            program,
            f=path,
            input_names=[*_get_leaf_names("observation", _get_observation_space(policy)), *other_inputs],
            output_names=[*action_names, "next_state"] if get_history(policy) else action_names,
            # The program is already dynamic; this only names the batch axis
            dynamic_shapes=dynamic_shapes,
            external_data=False,
            verbose=False,
        )


def _get_leaf_names(prefix: str, space: spaces.Space) -> list[str]:
    return [".".join(map(str, path)) for path in get_leaves(space, (prefix,))]


def _get_observation_space(policy: BasePolicy) -> spaces.Space:
    return history.space if (history := get_history(policy)) else policy.observation_space


def _export(policy: BasePolicy, use_masking: bool) -> tuple[th.export.ExportedProgram, dict[str, Any]]:
    """Return the program, and the ``dynamic_shapes`` that mark the batch axis of each input."""

    def make_batch(space: spaces.Space) -> th.Tensor:
        return th.as_tensor(np.stack([space.sample() for _ in range(EXAMPLE_BATCH_SIZE)]))

    if getattr(policy, "is_trained_with_masks", False) and not use_masking:
        warn_caller("The policy was trained with masks, but this export takes none. Pass use_masking=True.")
    module, space = _NamedOutputPolicy(policy).cpu(), _get_observation_space(policy)
    batch_size = th.export.Dim("batch_size")
    args = [nest_values(space, map(make_batch, get_leaves(space).values()))]
    kwargs, dynamic_shapes = {}, {"observation": nest_values(space, repeat({0: batch_size}))}
    if get_history(policy):
        args.append(module.initial_state(EXAMPLE_BATCH_SIZE))
        dynamic_shapes["state"] = {1: batch_size}
    if use_masking:
        kwargs["action_masks"] = th.ones(EXAMPLE_BATCH_SIZE, get_action_layout(policy).n_logits, dtype=th.bool)
        dynamic_shapes["action_masks"] = {0: batch_size}
    return th.export.export(module, tuple(args), kwargs, dynamic_shapes=dynamic_shapes), dynamic_shapes


class _ActionConverter(th.nn.Module):
    """
    Reshapes a batch of actions, and projects it to the bounds of ``space``.

    :param unscale: Whether to rescale ``Box`` actions from [-1, 1] first
    :param cast: Whether to cast the result to ``space.dtype``
    """

    def __init__(self, space: spaces.Space, unscale: bool, cast: bool):
        super().__init__()
        self._shape = (-1, *(space.shape or ()))
        self._dtype = th.from_numpy(np.zeros(0, space.dtype)).dtype if cast else None
        self.projection = (
            _BoxProjection(space, unscale, self._dtype) if isinstance(space, spaces.Box) else th.nn.Identity()
        )

    def forward(self, actions: th.Tensor) -> th.Tensor:
        actions = self.projection(actions.reshape(self._shape))
        return actions if self._dtype is None else actions.to(self._dtype)


class _BoxProjection(th.nn.Module):
    """
    Clips actions to ``space``, as :func:`cast_actions` does in NumPy. The caller casts the result to ``dtype``.

    :param unscale: Whether to rescale the actions from [-1, 1] first
    :param dtype: The dtype of the final actions, if any. Unless it is floating-point, they are rounded.
    """

    low: th.Tensor
    high: th.Tensor
    half_range: th.Tensor
    integer_low: th.Tensor
    integer_high: th.Tensor

    def __init__(self, space: spaces.Box, unscale: bool, dtype: th.dtype | None):
        super().__init__()
        self._unscale = unscale
        self._integer_dtype = None if dtype is None or dtype.is_floating_point else dtype
        # Unlike the bounds of a 64-bit integer space, these do not overflow in a cast to float64 and back
        bounds = [cast_actions(np.full(space.shape, value), space) for value in (-np.inf, np.inf)]
        for name, bound in zip(("low", "high"), bounds, strict=True):
            self.register_buffer(name, th.tensor(bound.astype(np.promote_types(bound.dtype, np.float32))))
            if self._integer_dtype is not None:
                # Neither torch nor ONNX Runtime has operators for every integer dtype. A uint64 wraps around.
                self.register_buffer(f"integer_{name}", th.tensor(bound.astype(np.int64)))
        self.register_buffer("half_range", self.high / 2 - self.low / 2)

    def forward(self, actions: th.Tensor) -> th.Tensor:
        dtype = self.low.dtype
        actions = self.low + (actions + 1).to(dtype) * self.half_range if self._unscale else actions.to(dtype)
        actions = th.minimum(th.maximum(actions, self.low), self.high)
        if self._integer_dtype is None:
            return actions
        # float64 does not represent every 64-bit bound
        integers = th.where(actions == self.low, self.integer_low, actions.round().to(self._integer_dtype).long())
        return th.where(actions == self.high, self.integer_high, integers)


class _NamedOutputPolicy(GreedyPolicy):
    """Returns the outputs of ``GreedyPolicy`` in a dict."""

    def forward(
        self, observation: PyTorchObs, state: th.Tensor | None = None, action_masks: th.Tensor | None = None
    ) -> Any:
        outputs = super().forward(observation, state, action_masks)
        return {"action": outputs} if state is None else {"action": outputs[0], "next_state": outputs[1]}


class _DetachOnDeepcopy(TorchFunctionMode):
    """Lets ``deepcopy`` copy non-leaf tensors, which SB3 caches: gSDE's noise and the last action distribution."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is th.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


@contextmanager
def _disable_distribution_validation() -> Iterator[None]:
    # The argument checks of torch's distributions are data-dependent branches, which torch.export cannot trace
    was_enabled = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(was_enabled)
