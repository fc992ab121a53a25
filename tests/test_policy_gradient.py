import numpy as np
import pytest
import torch as th

from sb3_polyak import PolicyGradient
from sb3_polyak.update.adam import AdamDirection
from tests import naive
from tests.tasks import (
    FunctionCallback,
    LogRecorder,
    Signs,
    compute_accuracy,
    get_weights,
    make_envs,
    save_and_resume,
)

TOTAL_TIMESTEPS = 4500
REINFORCE = {"estimator": "gpomdp", "standardize": False, "n_steps": 0}
RULES = {
    "fixed KL": {},
    "actor-critic by SGD": {"step_rule": "sgd", "learning_rate": 0.05},
    "actor-critic by Adam": {"step_rule": "adam", "learning_rate": lambda remaining: 0.01},
    "REINFORCE": {"step_rule": "sgd", "learning_rate": 0.02, "n_episodes": 20, **REINFORCE},
    "SPS_max": {"step_rule": "sps", "optimal_score": 10, "max_step_size": 0.05},
}


def get_episodes(model):
    return [list(zip(e.observations, e.actions[:, 0], e.rewards, strict=True)) for e in model.rollout_buffer.episodes]


@pytest.mark.parametrize("rule", RULES)
def test_each_step_rule_learns_and_resumes_exactly(rule):
    whole, split = (PolicyGradient("MlpPolicy", make_envs(Signs, 3), seed=0, **RULES[rule]) for _ in range(2))
    split = save_and_resume(split.learn(1500))
    split.learn(TOTAL_TIMESTEPS - 1500, reset_num_timesteps=False)
    assert compute_accuracy(whole.learn(TOTAL_TIMESTEPS), Signs()) == 1
    assert np.array_equal(get_weights(split), get_weights(whole))


def test_kl_step_rule_takes_steps_of_max_kl():
    model = PolicyGradient("MlpPolicy", make_envs(Signs, 4), max_kl=0.01, seed=0)
    log = LogRecorder(model)
    model.learn(2000)
    assert log["train/kl"] == pytest.approx(0.009, abs=0.001)


@pytest.mark.parametrize(("rule", "optimizer_class"), [("sgd", th.optim.SGD), ("adam", th.optim.Adam)])
def test_updates_match_torch_optimizers_on_a_naive_gradient(rule, optimizer_class):
    network = {"net_arch": [8], "activation_fn": th.nn.ReLU}
    env = make_envs("CartPole-v1", 2, max_episode_steps=15)
    model = PolicyGradient(
        "MlpPolicy", env, step_rule=rule, learning_rate=0.01, policy_kwargs=network, seed=0, **REINFORCE
    )
    parameters = [*model.policy.mlp_extractor.policy_net.parameters(), *model.policy.action_net.parameters()]
    theta = [tensor.detach().double() for tensor in parameters]
    optimizer = optimizer_class(theta, lr=0.01, maximize=True)

    def step_reference(_):
        batch = get_episodes(model)
        for tensor, gradient in zip(
            theta, naive.compute_objective_and_gradient(theta, batch, 0.99, 0.0)[1], strict=True
        ):
            tensor.grad = gradient
        optimizer.step()

    model.learn(400, FunctionCallback(on_rollout_end=step_reference))
    assert model._n_updates >= 5
    for tensor, expected in zip(parameters, theta, strict=True):
        assert tensor.detach().numpy() == pytest.approx(expected.numpy(), abs=1e-4)


def test_adam_resumes_from_saved_moments_and_restarts_if_the_size_changes():
    saved, adam = {"position": [th.tensor([0.2]), th.tensor([0.004]), th.tensor(1.0)]}, AdamDirection()
    adam.load_state_dict(saved)
    direction = adam.update(th.tensor([-1.0]))
    mean, square = 0.9 * 0.2 - 0.1, 0.999 * 0.004 + 0.001
    assert th.hstack(adam.state_dict()["position"]).tolist() == pytest.approx([mean, square, 2])
    assert direction.item() == pytest.approx(mean / (1 - 0.9**2) / np.sqrt(square / (1 - 0.999**2)))
    # An interrupted update restores this state
    assert th.hstack(saved["position"]).tolist() == pytest.approx([0.2, 0.004, 1])
    assert adam.update(th.tensor([-3.0, 5.0])).tolist() == pytest.approx([-1, 1])


@pytest.mark.parametrize(
    "arguments", [{"step_rule": "adam"}, {"learning_rate": 0.1}, {"step_rule": "sgd", "learning_rate": -1}]
)
def test_learning_rate_is_required_exactly_where_it_is_used(arguments):
    with pytest.raises(ValueError, match="learning_rate"):
        PolicyGradient("MlpPolicy", Signs(), **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step_rule": "sps"}, "optimal_score"),
        ({"step_rule": "sps", "optimal_score": np.inf}, "optimal_score"),
        ({"step_rule": "sps", "optimal_score": 1, "learning_rate": 0.1}, "learning_rate"),
        ({"optimal_score": 1}, "optimal_score"),
        ({"c": 2}, "`c`"),
    ],
)
def test_optimal_score_is_required_exactly_where_it_is_used(arguments, message):
    with pytest.raises(ValueError, match=message):
        PolicyGradient("MlpPolicy", Signs(), **arguments)


@pytest.mark.parametrize(("optimum", "bound"), [(14.0, None), (14.0, 0.01), (-1.0, None)])
def test_sps_matches_the_published_step_on_a_naive_gradient(optimum, bound):
    network = {"net_arch": [8], "activation_fn": th.nn.ReLU}
    settings = {"step_rule": "sps", "optimal_score": optimum, "c": 2, "max_step_size": bound, **REINFORCE}
    model = PolicyGradient(
        "MlpPolicy", make_envs("CartPole-v1", 2, max_episode_steps=15), policy_kwargs=network, seed=0, **settings
    )
    parameters = [*model.policy.mlp_extractor.policy_net.parameters(), *model.policy.action_net.parameters()]
    theta = [tensor.detach().double() for tensor in parameters]

    def step_reference(_):
        score, gradient = naive.compute_objective_and_gradient(theta, get_episodes(model), 0.99, 0.0)
        size = np.clip(float((optimum - score) / (2 * sum(g.square().sum() for g in gradient))), 0, bound)
        theta[:] = [tensor.detach() + size * g for tensor, g in zip(theta, gradient, strict=True)]

    model.learn(300, FunctionCallback(on_rollout_end=step_reference))
    assert model._n_updates >= 4
    for tensor, expected in zip(parameters, theta, strict=True):
        assert tensor.detach().numpy() == pytest.approx(expected.numpy(), abs=1e-4)
