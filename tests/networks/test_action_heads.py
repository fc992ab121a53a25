import itertools

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats

from sb3_polyak.networks.action_heads import MAX_KL_CHUNK_VALUES, CategoricalHead, EntropyWeights, GaussianHead
from sb3_polyak.policies import ILLEGAL_LOGIT

CPU = th.device("cpu")
NO_ENTROPY = EntropyWeights(0.0, 0.0, 0.0, 0.0)
UNBOUNDED = spaces.Box(-np.inf, np.inf, (2,))
parametrize_sizes = pytest.mark.parametrize("sizes", [[3], [2, 2], [2, 4, 3]], ids=str)


def sample_normal(*shape, seed=0):
    return th.as_tensor(np.random.default_rng(seed).normal(size=shape))


def enumerate_actions(sizes, logits):
    """Return all joint actions and their probabilities under one row of logits."""
    actions = th.tensor(list(itertools.product(*map(range, sizes))))
    probs = [part.softmax(0)[column] for part, column in zip(logits.split(sizes), actions.T, strict=True)]
    return actions, th.stack(probs).prod(dim=0)


def compute_surrogate_gradient(head, q_function, params, noise=None, weights=NO_ENTROPY):
    params = params.detach().requires_grad_()
    return th.autograd.grad(head.compute_surrogate(q_function, params, noise, weights).sum(), params)[0]


@parametrize_sizes
def test_categorical_sample_frequencies_equal_probabilities(sizes):
    head, logits, n_samples = CategoricalHead(sizes, CPU), sample_normal(sum(sizes)), 20_000
    logits[0] = ILLEGAL_LOGIT
    noise = head.sample_noise(n_samples, np.random.default_rng(0))
    samples = head.sample_actions(logits.expand(n_samples, -1).numpy(), noise, np.ones((n_samples, 1)))
    frequencies = np.bincount(np.ravel_multi_index(samples.T, sizes), minlength=np.prod(sizes)) / n_samples
    assert frequencies == pytest.approx(enumerate_actions(sizes, logits)[1].numpy(), abs=0.012)
    assert samples[:, 0].min() == 1


@parametrize_sizes
def test_categorical_log_probs_entropy_and_kl_equal_enumeration(sizes):
    head, (old, new) = CategoricalHead(sizes, CPU), sample_normal(2, 1, sum(sizes))
    (actions, probs), (_, new_probs) = enumerate_actions(sizes, old[0]), enumerate_actions(sizes, new[0])
    th.testing.assert_close(head.compute_log_probs(old.expand(len(actions), -1), actions), probs.log())
    th.testing.assert_close(head.compute_entropies(old)[0], -probs @ probs.log())
    th.testing.assert_close(head.compute_kl(old, new)[0], probs @ (probs / new_probs).log())


def test_categorical_kl_on_many_masked_logits_equals_scipy():
    logits = sample_normal(2, 7, MAX_KL_CHUNK_VALUES // 3).float()
    logits[..., ::2] = ILLEGAL_LOGIT
    expected = stats.entropy(*np.exp(logits.double().numpy()), axis=1)
    assert CategoricalHead([logits.shape[2]], CPU).compute_kl(*logits).numpy() == pytest.approx(expected)


@parametrize_sizes
@pytest.mark.parametrize("temperature", [0.0, 0.4])
def test_categorical_state_value_and_surrogate_gradient_equal_enumeration(sizes, temperature):
    head, logits = CategoricalHead(sizes, CPU), sample_normal(1, sum(sizes)).requires_grad_()
    outputs = sample_normal(1, head.n_critic_outputs, seed=1)
    actions, probs = enumerate_actions(sizes, logits[0])
    value = probs @ head.compute_action_values(outputs.expand(len(actions), -1), actions)
    th.testing.assert_close(head.compute_state_values(lambda _: outputs, logits, None)[0], value)
    [expected] = th.autograd.grad(value - temperature * probs @ probs.log(), logits)
    weights = NO_ENTROPY._replace(categorical=temperature)
    th.testing.assert_close(compute_surrogate_gradient(head, lambda _: outputs, logits, weights=weights), expected)


def test_categorical_gradient_is_independent_of_illegal_action_value():
    head, logits = CategoricalHead([3], CPU), th.tensor([[0.5, ILLEGAL_LOGIT, -1.0]] * 2, dtype=th.float64)
    outputs = th.tensor([[0.0, 1.0, 0.0, 2.0], [0.0, 1.0, 50.0, 2.0]], dtype=th.float64)
    gradients = compute_surrogate_gradient(head, lambda _: outputs, logits, weights=EntropyWeights(0.3, 0.05, 0.1, 0.0))
    th.testing.assert_close(gradients[0], gradients[1])
    assert gradients[0, 1] == 0


def test_barrier_gradient_does_not_vanish_in_saturated_softmax():
    head, logits, outputs = CategoricalHead([2], CPU), th.tensor([[40.0, -40.0]]), th.tensor([[0.0, -3.0, 3.0]])
    gradient = compute_surrogate_gradient(head, lambda _: outputs, logits, weights=NO_ENTROPY._replace(barrier=0.1))
    # The barrier's weight, times the std of Q, times the uniform distribution minus the policy
    th.testing.assert_close(gradient, 0.1 * 3 * th.tensor([[-0.5, 0.5]]))


@pytest.mark.parametrize(
    "head",
    [CategoricalHead([3], CPU), CategoricalHead([2, 4], CPU), GaussianHead(UNBOUNDED, False, CPU)],
    ids=["Discrete", "MultiDiscrete", "Box"],
)
def test_fisher_product_equals_hessian_of_kl(head):
    params, tangents = sample_normal(2, 4, head.n_params)
    _, expected = th.autograd.functional.vhp(lambda new: head.compute_kl(params, new).sum(), params.clone(), tangents)
    th.testing.assert_close(head.make_fisher_product(params)(tangents), expected)


@pytest.mark.parametrize("noise_scale", [1.0, 0.5])
def test_gaussian_samples_have_given_mean_and_std(noise_scale):
    head, n_samples = GaussianHead(spaces.Box(-1, 1, (2,)), False, CPU), 20_000
    params = np.tile([0.5, -3.0, np.log(2.0), np.log(0.1)], (n_samples, 1))
    noise = head.sample_noise(n_samples, np.random.default_rng(0))
    samples = head.sample_actions(params, noise, np.full((n_samples, 1), noise_scale))
    assert samples.mean(axis=0) == pytest.approx([0.5, -3.0], abs=0.05)
    assert np.cov(samples.T) == pytest.approx(np.diag([4.0, 0.01]) * noise_scale**2, rel=0.04, abs=0.005)


def test_gaussian_surrogate_gradient_equals_closed_form_for_quadratic_q():
    head, optimum, curvature = GaussianHead(UNBOUNDED, False, CPU), th.tensor([0.3, -1.0]), th.tensor([1.0, 4.0])
    mean, std = th.tensor([1.0, 0.5]), th.tensor([0.2, 0.7])
    params, noise = th.cat([mean, std.log()]).repeat(4, 1), th.cartesian_prod(*th.tensor([[-1.0, 1.0]] * 2))

    def compute_q(actions):
        return -(curvature * (actions - optimum).square()).sum(dim=-1, keepdim=True)

    # E[Q] = -sum(curvature * ((mean - optimum)^2 + std^2)), for which the mean over `noise` is exact
    expected = -2 * th.cat([curvature * (mean - optimum), curvature * std.square()])
    th.testing.assert_close(compute_surrogate_gradient(head, compute_q, params, noise).mean(dim=0), expected)
    th.testing.assert_close(head.compute_state_values(compute_q, params[:1], None), compute_q(mean))


@pytest.mark.parametrize("slope", [-1.0, 1.0])
@pytest.mark.parametrize(("mean", "inward_sign"), [(15.0, -1), (-5.0, 1)])
def test_gaussian_gradient_outside_bounds_points_inward_if_q_increases_inward_and_is_never_outward(
    mean, inward_sign, slope
):
    head, params = GaussianHead(spaces.Box(0, 10, (1,)), False, CPU), th.tensor([[mean, -2.0]])
    gradient = compute_surrogate_gradient(head, lambda actions: slope * actions, params, th.ones(1, 1))[0, 0]
    assert inward_sign * gradient >= 0
    assert gradient != 0 or slope != inward_sign


def test_critic_inputs_are_normalized_environment_actions():
    space, actions = spaces.Box(0, 10, (3,)), th.tensor([[-4.0, 7.5, 12.0]])
    assert GaussianHead(space, False, CPU).get_critic_inputs(actions).tolist() == [[-1, 0.5, 1]]
    assert th.equal(GaussianHead(space, True, CPU).get_critic_inputs(actions), actions.tanh())


def test_gradient_scale_of_two_actions_is_the_derivative_of_the_probability():
    head, logits = CategoricalHead([2], th.device("cpu")), th.tensor([[0.0, 0.0], [0.0, 4.0]], requires_grad=True)
    [derivatives] = th.autograd.grad(logits.softmax(dim=1)[:, 1].sum(), logits)
    th.testing.assert_close(head.compute_gradient_scales(logits).square(), 2 * derivatives[:, 1:])


@pytest.mark.parametrize(("std", "expected"), [(0.3, 2 * (1 - 0.25)), (0.6, 0.0), (0.9, 0.0)])
def test_entropy_addition_only_widens_a_narrow_gaussian(std, expected):
    head, params = GaussianHead(spaces.Box(-1, 1, (1,)), False, th.device("cpu")), th.tensor([[0.0, np.log(std)]])
    weights = NO_ENTROPY._replace(narrow_gaussian=2.0, narrow_std=0.6)
    surrogate = head.compute_surrogate(lambda inputs: 0 * inputs, params.requires_grad_(), th.ones(1, 1), weights)
    assert th.autograd.grad(surrogate.sum(), params)[0][0].tolist() == pytest.approx([0, expected], abs=1e-6)
