"""
Support for a user's gradient hooks.

They apply to each gradient, as in PPO. They must not apply to the Fisher matrix, which describes the policy and not
the loss. A natural gradient mixes all entries, so the entries that the hooks set to zero must also be frozen.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch as th
from torch import nn

type HookTable = dict[int, Callable]


def get_gradient_hooks(module: nn.Module) -> list[HookTable]:
    """Return the non-empty gradient hook tables of ``module``, its submodules and its parameters."""
    return get_hook_tables(module.parameters(), module.modules())


def get_hook_tables(tensors: Iterable[th.Tensor], modules: Iterable[nn.Module]) -> list[HookTable]:
    """Return torch's non-empty gradient hook tables of ``tensors`` and ``modules``."""
    pairs = [(tensor._backward_hooks, tensor._post_accumulate_grad_hooks) for tensor in tensors]
    pairs += [(module._backward_hooks, module._backward_pre_hooks) for module in modules]
    return [table for pair in pairs for table in pair if table]


@contextmanager
def suspend_hooks(tables: list[HookTable]) -> Iterator[None]:
    """Disable the hooks in ``tables`` inside the block."""
    backups = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, backup in zip(tables, backups, strict=True):
            table.update(backup)


def compute_hooked_gradient(
    outputs: Sequence[th.Tensor], output_gradients: Sequence[th.Tensor], parameters: Sequence[th.Tensor]
) -> th.Tensor:
    """
    Return the flat gradient of ``sum(output_gradients * outputs)`` with respect to ``parameters``, after all hooks.

    The hooks receive its negative, the gradient of a loss. Each parameter's ``grad`` is restored afterwards.
    """
    saved_gradients = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        th.autograd.backward(outputs, [-gradient for gradient in output_gradients], inputs=parameters)
        gradients = [th.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
        return -th.cat([gradient.reshape(-1) for gradient in gradients])
    finally:
        for parameter, gradient in zip(parameters, saved_gradients, strict=True):
            parameter.grad = gradient


def update_frozen_mask(frozen_mask: th.Tensor, plain: th.Tensor, hooked: th.Tensor) -> th.Tensor:
    """
    Return the new mask of the entries of one parameter that the hooks freeze.

    An entry that is 0 in both gradients is ambiguous. It counts as frozen if it was before, or if the hooks zero any
    other entry of the parameter.

    :param frozen_mask: The previous mask, which is not modified
    :param plain: The parameter's gradient without the hooks
    :param hooked: Its gradient with them
    """
    is_zero = hooked == 0
    return is_zero & (frozen_mask | (is_zero & (plain != 0)).any())
