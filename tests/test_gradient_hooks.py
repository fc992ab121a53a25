"""Hooks on gradients have the effect that they have in PPO, whichever twin leads."""

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_polyak import TwinPolyakPG
from sb3_polyak.config import LearnerConfig
from sb3_polyak.networks.functional_policy import make_functional_policy
from sb3_polyak.networks.states import States
from tests.cases import OFFSET_OBSERVATIONS_TASK
from tests.tasks import (
    ONE_HOT,
    Signs,
    compute_accuracy,
    get_weights,
    make_signs_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")
SMALL = {"policy_kwargs": {"net_arch": [8, 8]}, "n_steps": 16}


def learn_and_swap_leader(model, n_iterations, check=lambda: None):
    """Swap the leader after each iteration, so that each step of the follower reaches `model.policy`."""
    twins = model._learner.twins
    for _ in range(n_iterations):
        model.learn(model.n_steps * model.n_envs, reset_num_timesteps=False)
        check()
        twins.set_leader(twins.follower_index)
        check()


def mask_every_other_entry(policy):
    frozen = {parameter: th.arange(parameter.numel()).view_as(parameter) % 2 == 0 for parameter in policy.parameters()}
    for parameter, mask in frozen.items():
        parameter.register_hook(lambda grad, mask=mask: grad * ~mask)
    return frozen


def zero_after_accumulation(policy):
    bias = policy.mlp_extractor.policy_net[0].bias
    bias.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", 0 * parameter.grad))
    return {bias: ...}


def zero_head_input_gradient(policy):
    policy.action_net.register_full_backward_hook(lambda _, inputs, __: (th.zeros_like(inputs[0]),))
    return dict.fromkeys(policy.mlp_extractor.policy_net.parameters(), ...)


def zero_one_unit_gradient(policy):
    layer = policy.mlp_extractor.policy_net[0]
    layer.register_full_backward_pre_hook(lambda _, outputs: (outputs[0] * (th.arange(8) != 3),))
    return dict.fromkeys(layer.parameters(), 3)


@pytest.mark.parametrize(
    ("register_hooks", "step"),
    [
        (mask_every_other_entry, 0),
        (mask_every_other_entry, 128),
        (zero_after_accumulation, 0),
        (zero_head_input_gradient, 128),
        (zero_one_unit_gradient, 0),
    ],
)
def test_only_entries_with_a_zeroed_gradient_stay_constant(register_hooks, step):
    model = make_signs_model(task={"reward_noise": 1.0}, **SMALL)
    if step:
        model.learn(step)
    frozen = register_hooks(model.policy)
    before = {parameter: parameter.detach().clone() for parameter in model.policy.parameters()}

    def check():
        assert all(th.equal(parameter[index], before[parameter][index]) for parameter, index in frozen.items())

    learn_and_swap_leader(model, 3, check)
    trainable = [parameter for parameter in before if frozen.get(parameter) is not ... and parameter.numel() > 1]
    assert all(not th.equal(parameter, before[parameter]) for parameter in trainable)


def test_model_learns_with_half_the_weights_masked_and_all_move_once_unmasked():
    model, mask = (
        make_signs_model(task=OFFSET_OBSERVATIONS_TASK | {"reward_noise": 0.1}, n_steps=32),
        th.arange(64) < 32,
    )
    matrix = model.policy.action_net.weight
    matrix.register_hook(lambda grad: grad * mask)
    assert compute_accuracy(model.learn(1280), Signs(**OFFSET_OBSERVATIONS_TASK)) == 1
    assert not matrix[:, 32:].any()
    mask[:] = True
    learn_and_swap_leader(model, 1)
    assert matrix.all()


def test_read_only_hook_changes_nothing():
    plain, hooked = (make_signs_model(policy_kwargs={"activation_fn": nn.ELU}, n_steps=16) for _ in range(2))
    seen = []
    hooked.policy.action_net.weight.register_hook(seen.append)
    hooked.policy.action_net.register_full_backward_hook(lambda *_: None)
    assert np.array_equal(get_weights(hooked.learn(192)), get_weights(plain.learn(192)))
    assert len(seen) > hooked._n_updates
    assert all(parameter.grad is None for parameter in hooked.policy.parameters())


def test_either_twin_gets_the_hooked_gradient_and_the_unhooked_fisher_matrix():
    policy = TwinPolyakPG("MlpPolicy", Signs(), standardize=False, seed=0, **SMALL).policy
    plain = make_functional_policy(policy, LearnerConfig(), share_cnn=False)
    weights, states, actions = plain.get_weights(), States(th.tensor(ONE_HOT)), th.tensor([[0], [2], [1]])
    vector = th.randn(plain.n_weights, generator=th.Generator().manual_seed(0))
    expected_product = plain.make_fisher_product(weights, states)(vector)
    policy.action_net.weight.register_hook(lambda grad: grad.clamp(min=0.01))
    policy.action_net.register_full_backward_hook(lambda _, inputs, __: (-3 * inputs[0],))
    hooked = make_functional_policy(policy, LearnerConfig(), share_cnn=False)
    (-policy.evaluate_actions(states.observations, actions[:, 0])[1].sum()).backward()
    expected_gradient = -th.cat([parameter.grad.ravel() for parameter in hooked.parameters])

    def compute_objective(chunk, params):
        return hooked.head.compute_log_probs(params, actions[chunk]).sum()

    # First `weights` are the leader's, then the follower's
    for leader_weights in (weights, vector):
        nn.utils.vector_to_parameters(leader_weights.clone(), hooked.parameters)
        gradient, _ = hooked.compute_gradient(weights, states, compute_objective)
        assert gradient.numpy() == pytest.approx(expected_gradient.numpy(), abs=1e-6)
        assert hooked.make_fisher_product(weights, states)(vector).numpy() == pytest.approx(
            expected_product.numpy(), abs=1e-5
        )
