import pytest
import torch as th
from torch import nn

from sb3_polyak.networks.gradient_hooks import (
    compute_hooked_gradient,
    get_gradient_hooks,
    suspend_hooks,
    update_frozen_mask,
)


def test_hooks_receive_the_loss_gradient_and_grad_is_restored():
    used, unused = parameters = nn.ParameterList([th.ones(2, dtype=th.float64), th.ones(1, dtype=th.float64)])
    used.register_hook(lambda gradient: gradient.clamp(min=0))
    used.grad = saved_gradient = th.full_like(used, 7)

    def compute_gradient():
        return compute_hooked_gradient([3 * used], [th.tensor([1.0, -2.0]).double()], [used, unused])

    with suspend_hooks(get_gradient_hooks(parameters)):
        assert compute_gradient().tolist() == [3, -6, 0]
    gradient = compute_gradient()
    assert (gradient.tolist(), gradient.dtype) == ([0, -6, 0], th.float64)
    assert used.grad is saved_gradient
    assert unused.grad is None


@pytest.mark.parametrize(
    ("frozen_mask", "hooked", "expected"),
    [
        ([0, 0, 0], [0, 0, 2], [1, 1, 0]),
        ([0, 0, 0], [1, 0, 2], [0, 0, 0]),
        ([1, 1, 1], [1, 0, 2], [0, 1, 0]),
    ],
)
def test_zero_gradient_is_frozen_only_if_it_was_before_or_a_hook_zeroes_another_entry(frozen_mask, hooked, expected):
    assert (
        update_frozen_mask(th.tensor(frozen_mask).bool(), th.tensor([1, 0, 2]), th.tensor(hooked)).tolist() == expected
    )
