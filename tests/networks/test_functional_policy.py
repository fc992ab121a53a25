import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_polyak.config import LearnerConfig
from sb3_polyak.functional.linear_algebra import solve_conjugate_gradient
from sb3_polyak.networks.functional_policy import FunctionalPolicy, MlpFunctionalPolicy, make_functional_policy
from sb3_polyak.networks.numpy_policy import NumpyMlpPolicy
from sb3_polyak.networks.preconditioner import Preconditioner
from sb3_polyak.networks.states import States
from sb3_polyak.networks.twin_policies import TwinPolicies
from sb3_polyak.policies import MlpPolicy, MultiInputPolicy
from sb3_polyak.update.estimator import Gradient
from sb3_polyak.update.policy_optimizer import PolicyOptimizer
from tests.cases import CASES, BagExtractor
from tests.tasks import make_signs_model

CONFIG = LearnerConfig()
VECTOR = spaces.Box(-2, 2, (3,))
OBSERVATION_SPACES = [
    VECTOR,
    spaces.Box(0, 255, (1, 2, 2), np.uint8),
    spaces.Discrete(4, start=-2),
    spaces.Dict(b=spaces.MultiDiscrete([2, 3], start=[1, -1]), a=spaces.MultiBinary(2), c=spaces.Box(0, 1, (2, 2))),
]
ACTION_SPACES = [spaces.Discrete(3), spaces.Box(-1, 5, (2,)), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]
both_paths = pytest.mark.parametrize("network_class", [MlpFunctionalPolicy, FunctionalPolicy])
each_action_space = pytest.mark.parametrize("action_space", ACTION_SPACES, ids=lambda space: type(space).__name__)


def make_policy(observation_space=VECTOR, action_space=ACTION_SPACES[0], **kwargs):
    th.manual_seed(0)
    policy_class = MultiInputPolicy if isinstance(observation_space, spaces.Dict) else MlpPolicy
    return policy_class(
        observation_space, action_space, lambda _: 0, **{"net_arch": [5, 4], "ortho_init": False} | kwargs
    )


def sample_observations(network, count):
    space = network.policy.observation_space
    space.seed(0)
    return network.format.pack_list([space.sample() for _ in range(count)])


def sample_states(network, count):
    return States(network.format.to_tensor(sample_observations(network, count), network.device))


@pytest.mark.parametrize("kwargs", [{}, {"net_arch": []}, {"activation_fn": nn.ReLU}], ids=["tanh", "linear", "relu"])
@each_action_space
@pytest.mark.parametrize("observation_space", OBSERVATION_SPACES, ids=["vector", "image", "discrete", "dict"])
def test_fast_general_and_numpy_paths_are_equal(observation_space, action_space, kwargs):
    policy = make_policy(observation_space, action_space, **kwargs)
    fast, general = make_functional_policy(policy, CONFIG, share_cnn=False), FunctionalPolicy(policy, CONFIG)
    assert isinstance(fast, MlpFunctionalPolicy)
    assert th.equal(fast.get_weights(), general.get_weights())
    fast.chunk_size = 7
    # These differ from the policy's own weights, as the follower's do
    weights = fast.get_weights() + 0.1 * th.randn(fast.n_weights)
    head, states, vector, coefficients = fast.head, sample_states(fast, 20), th.randn(fast.n_weights), th.randn(2, 20)
    params = NumpyMlpPolicy(fast, fast.split_weights(weights)).compute_params(
        fast.format.flatten(sample_observations(fast, 20))
    )
    actions = th.as_tensor(
        head.sample_actions(params, head.sample_noise(20, np.random.default_rng(0)), np.ones((20, 1), np.float32))
    )
    assert params == pytest.approx(fast.compute_outputs(weights, states).numpy(), abs=1e-5)

    def compute_objective(chunk, outputs):
        log_probs, entropies = head.compute_log_probs(outputs, actions[chunk]), head.compute_entropies(outputs)
        return coefficients[0, chunk] @ log_probs + coefficients[1, chunk] @ entropies

    for compute in [
        lambda network: head.compute_log_probs(network.compute_outputs(weights, states), actions),
        lambda network: network.compute_gradient(weights, states, compute_objective)[0],
        lambda network: network.make_fisher_product(weights, states)(vector),
        lambda network: network.compute_layer_inputs(weights, states, network.input_layers),
    ]:
        th.testing.assert_close(compute(fast), compute(general), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("activation_fn", [nn.Tanh, nn.ReLU])
def test_fast_fisher_product_with_masks_equals_that_of_autograd(activation_fn):
    policy = make_policy(action_space=spaces.MultiDiscrete([2, 3]), activation_fn=activation_fn)
    fast, general = MlpFunctionalPolicy(policy, CONFIG), FunctionalPolicy(policy, CONFIG)
    masks = th.tensor([[1, 0, 1, 1, 0], [1, 1, 0, 1, 1], [1, 1, 1, 1, 1]]).bool()
    states, (weights, vector) = States(sample_states(fast, 3).observations, masks), th.randn(2, fast.n_weights)
    th.testing.assert_close(*(network.make_fisher_product(weights, states)(vector) for network in (fast, general)))


def replace_data(policy):
    policy.load_from_vector(1.01 * policy.parameters_to_vector())


def change_in_place(policy):
    policy.action_net.weight.data.mul_(3)


@pytest.mark.parametrize("change", [replace_data, change_in_place])
def test_fast_path_follows_edits_of_the_policy(change):
    twins = TwinPolicies(make_policy(action_space=ACTION_SPACES[1]), 2, False, CONFIG, np.random.default_rng(0))
    states = sample_states(twins.functional_policy, 5)
    before = twins.functional_policy.compute_outputs(twins.leader_weights, states)
    change(twins.policy)
    twins.sync_user_edits()
    after = twins.functional_policy.compute_outputs(twins.leader_weights, states)
    th.testing.assert_close(after[:, :2], twins.policy.get_distribution(states.observations).distribution.loc)
    assert not th.allclose(after, before)


@both_paths
def test_other_weights_give_the_outputs_of_a_policy_that_holds_them(network_class):
    network, other = (network_class(make_policy(), CONFIG) for _ in range(2))
    states, own_weights, weights = sample_states(network, 5), network.get_weights(), th.randn(network.n_weights)
    nn.utils.vector_to_parameters(weights.clone(), other.parameters)
    assert th.equal(network.compute_outputs(weights, states), other.forward(other.parameters, states))
    assert th.equal(*(policy.make_fisher_product(weights, states)(weights) for policy in (network, other)))
    assert th.equal(network.get_weights(), own_weights)


def test_hooks_frozen_layers_gsde_and_other_activations_take_the_general_path():
    hooked, frozen = make_policy(), make_policy()
    hooked.action_net.register_forward_hook(lambda _, __, output: 2 * output)
    frozen.action_net.bias.requires_grad_(False)
    with_sde = make_policy(action_space=ACTION_SPACES[1], use_sde=True)
    for policy in [hooked, frozen, with_sde, make_policy(activation_fn=nn.ELU)]:
        assert type(make_functional_policy(policy, CONFIG, share_cnn=False)) is FunctionalPolicy


def enumerate_actions(policy, observation):
    """Return actions and weights that give exact expectations. A Gaussian's are those of Gauss-Hermite quadrature."""
    space, distribution = policy.action_space, policy.get_distribution(observation)
    if isinstance(space, spaces.Box):
        nodes, weights = (th.tensor(array).float() for array in np.polynomial.hermite_e.hermegauss(3))
        actions = distribution.distribution.loc + distribution.distribution.scale * th.cartesian_prod(nodes, nodes)
        return actions.detach(), th.outer(weights, weights).flatten() / weights.sum() ** 2
    sizes = (
        [2] * space.n
        if isinstance(space, spaces.MultiBinary)
        else np.atleast_1d(getattr(space, "nvec", None) if space.shape else space.n)
    )
    actions = th.cartesian_prod(*map(th.arange, sizes)).float()
    return actions, distribution.log_prob(actions).exp().detach()


def compute_explicit_fisher(network, states):
    """Return E[grad log pi grad log pi^T], from SB3's `evaluate_actions` and first derivatives only."""
    fisher = th.zeros(network.n_weights, network.n_weights, dtype=th.float64)
    for observation in states.observations[:, None]:
        for action, weight in zip(*enumerate_actions(network.policy, observation), strict=True):
            _, log_prob, _ = network.policy.evaluate_actions(observation, action[None])
            score = th.cat([part.ravel() for part in th.autograd.grad(log_prob, network.parameters)]).double()
            fisher += weight * th.outer(score, score) / len(states)
    return fisher


@both_paths
@each_action_space
def test_fisher_product_equals_the_explicit_matrix(action_space, network_class):
    network = network_class(make_policy(action_space=action_space, log_std_init=-0.5), CONFIG)
    states, vector = sample_states(network, 6), th.randn(network.n_weights, dtype=th.float64)
    product = network.make_fisher_product(network.get_weights(), states)(vector)
    th.testing.assert_close(product, compute_explicit_fisher(network, states) @ vector, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("kwargs", [{"activation_fn": nn.Hardsigmoid}, {"features_extractor_class": BagExtractor}])
def test_fisher_product_without_a_second_derivative_equals_the_explicit_matrix(kwargs, scale):
    network = FunctionalPolicy(make_policy(spaces.Box(0, 2, (2,), np.int64), **kwargs), CONFIG)
    states, vector = sample_states(network, 6), th.randn(network.n_weights, dtype=th.float64)
    multiply = network.make_fisher_product(network.get_weights(), states)
    expected = compute_explicit_fisher(network, states) @ vector
    assert (multiply(scale * vector) / scale - expected).norm() < 0.01 * expected.norm()
    assert not multiply(0 * vector).any()


@pytest.mark.parametrize("activation_fn", [nn.Tanh, nn.ELU], ids=["fast path", "general path"])
def test_natural_gradient_solves_the_explicit_fisher_system(activation_fn):
    twins = TwinPolicies(make_policy(activation_fn=activation_fn), 1, False, CONFIG, np.random.default_rng(0))
    network, weights = twins.functional_policy, twins.leader_weights
    states, actions = sample_states(network, 30), th.arange(30)[:, None] % 3
    damped = compute_explicit_fisher(network, states) + CONFIG.cg_damping * th.eye(network.n_weights)
    gradient, _ = network.compute_gradient(
        weights, states, lambda _, params: th.linspace(-1, 1, 30) @ network.head.compute_log_probs(params, actions)
    )
    expected = th.linalg.solve(damped, gradient)
    solution = solve_conjugate_gradient(network.make_fisher_product(weights, states), gradient, CONFIG.cg_damping, 200)
    # The solver stops at a squared relative residual of single precision
    assert (damped @ solution - gradient).norm() < th.finfo(th.float32).eps ** 0.5 * gradient.norm()

    # An update runs only `cg_iterations` iterations
    optimizer = PolicyOptimizer(twins, natural_gradient=True, standardize=False, config=CONFIG)
    direction = optimizer.compute_direction(0, Gradient(gradient, None, [states]))
    assert direction.derivative == pytest.approx((gradient @ expected).item(), rel=0.01)
    assert direction.compute_curvature() == pytest.approx(
        (direction.vector @ damped @ direction.vector).item(), rel=1e-3
    )


def test_preconditioner_gives_the_coordinates_of_a_layer_on_standardized_inputs():
    network = MlpFunctionalPolicy(make_policy(action_space=ACTION_SPACES[1], net_arch=[]), CONFIG)
    observations = th.tensor([0, 100, -1e-3]) + th.tensor([1, 200, 2e-3]) * th.rand(50, 3)
    preconditioner = Preconditioner(network, standardize=True, config=CONFIG)
    preconditioner.update_running_stats([observations], len(observations))
    step, gradient = th.randn(2, network.n_weights, dtype=th.float64)

    # The weights are two log stds, a matrix and a bias. The half range of the actions is 3.
    standardized = (observations - observations.mean(dim=0)) / observations.std(dim=0, correction=0)
    expected = 3 * (standardized.double() @ step[2:8].view(2, 3).T + step[8:])
    # The network is linear in its weights, so its outputs for a step are the change that the step causes
    actual = network.compute_outputs(preconditioner.transform_step(step).float(), States(observations))[:, :2]
    assert actual.numpy() == pytest.approx(expected.numpy(), abs=1e-4)
    th.testing.assert_close(
        gradient @ preconditioner.transform_step(step), preconditioner.transform_gradient(gradient) @ step
    )


def test_cudnn_is_disabled_only_while_a_recurrent_layer_is_differentiated():
    task, settings = CASES["attention and LSTM"]
    policy, modes = make_signs_model(1, task=task, **settings).policy, set()
    policy.features_extractor.lstm.register_forward_hook(
        lambda *_: modes.add((th.is_grad_enabled(), th.backends.cudnn.enabled))
    )
    network = make_functional_policy(policy, CONFIG, share_cnn=False)
    network.make_fisher_product(network.get_weights(), network.examples)
    assert modes == {(True, False), (False, True)}
    assert th.backends.cudnn.enabled
