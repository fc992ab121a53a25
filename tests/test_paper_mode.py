import itertools

import numpy as np
import pytest
import torch as th

from sb3_polyak import TwinPolyakPG
from sb3_polyak.data.episode_buffer import EpisodeBuffer
from sb3_polyak.networks.functional_policy import MlpFunctionalPolicy
from tests import naive
from tests.tasks import (
    FunctionCallback,
    LogRecorder,
    Scripted,
    Signs,
    TwoStepTree,
    compute_probabilities,
    get_weights,
    make_envs,
    override_config,
)


def compute_tree_objective(logits, gamma, alpha):
    """Return V + alpha * E[H] under the discounted visitation distribution, in closed form."""
    probs = logits.softmax(dim=1)
    visits = th.cat([th.ones(1), gamma * probs[0]])
    entropies = -(probs * probs.log()).sum(dim=1)
    return visits @ (probs * th.tensor(TwoStepTree.REWARDS)).sum(dim=1) + alpha * (1 - gamma) * visits @ entropies


@pytest.mark.parametrize("has_hook", [False, True], ids=["fast path", "general path"])
@pytest.mark.parametrize(("gamma", "alpha"), [(1.0, 0.0), (0.9, 0.0), (0.5, 3.0)])
def test_estimates_average_to_the_exact_objective_and_gradient_on_the_tree(has_hook, gamma, alpha):
    network = {"net_arch": [], "ortho_init": False}
    model = TwinPolyakPG.paper("MlpPolicy", TwoStepTree(), gamma=gamma, ent_coef=alpha, policy_kwargs=network, seed=0)
    layer, estimator = model.policy.action_net, model._learner.estimator
    if has_hook:
        layer.register_forward_hook(lambda *_: None)
    model._sync_user_edits()
    assert isinstance(estimator.twins.functional_policy, MlpFunctionalPolicy) != has_hook
    logits = layer(th.eye(3)).double()
    objective = compute_tree_objective(logits, gamma, alpha)
    gradient = th.cat([part.ravel() for part in th.autograd.grad(objective, list(layer.parameters()))])

    mean_score, mean_gradient = 0.0, 0.0
    for actions in itertools.product([0, 1], repeat=2):
        states = np.array([0, 1 + actions[0]])
        probability = logits.softmax(dim=1)[states, actions].prod().item()
        rows = np.zeros(2, estimator.scheduler.table.data.dtype)
        rows["observations"], rows["actions"][:, 0], rows["episode_steps"] = states, actions, [0, 1]
        rows["rewards"], rows["terminated"] = TwoStepTree.REWARDS[states, actions], [False, True]
        buffer = estimator.scheduler.buffers[0] = EpisodeBuffer(rows.dtype, policy_index=0, quota=1)
        buffer.add(rows, max_growth=1)
        mean_score += probability * estimator.compute_score(0, buffer).value
        mean_gradient += probability * estimator.compute_gradient(0).vector.numpy()

    assert mean_score == pytest.approx(objective.item())
    assert mean_gradient == pytest.approx(gradient.numpy(), abs=1e-6)


@pytest.mark.parametrize(("n_envs", "gamma_b"), [(1, 1.0), (3, 2e-3)])
def test_updates_match_a_naive_algorithm_1_in_lock_step(n_envs, gamma_b):
    env = make_envs("CartPole-v1", n_envs, max_episode_steps=25)
    settings = {"c": 2.0, "gamma": 0.9, "ent_coef": 0.5}
    model = TwinPolyakPG.paper("MlpPolicy", env, n_episodes=3, max_step_size=gamma_b, seed=1, **settings)
    log, expected, seen = LogRecorder(model), [], []

    def get_model_thetas():
        layers = [(twin.mlp_extractor.policy_net[0], twin.action_net) for twin in model.twins]
        return [[p.detach().double() for layer in pair for p in layer.parameters()] for pair in layers]

    def step_reference(_):
        nonlocal thetas
        for actual, reference in zip(sum(get_model_thetas(), []), sum(thetas, []), strict=True):  # noqa: RUF017
            assert actual.numpy() == pytest.approx(reference.numpy(), abs=1e-5)
        episodes = [buffer.episodes for buffer in model.rollout_buffers]
        seen.extend(episode.observations.tobytes() for batch in episodes for episode in batch)
        batches = [[list(zip(e.observations, e.actions[:, 0], e.rewards, strict=True)) for e in b] for b in episodes]
        thetas, *outcome = naive.run_iteration(thetas, batches, 2.0, gamma_b, 0.9, 0.5)
        expected.append(outcome)

    thetas = get_model_thetas()
    model.learn(1500, callback=FunctionCallback(on_rollout_end=step_reference))
    gaps, step_sizes = np.transpose(expected)
    assert log["train/gap"] == pytest.approx(gaps, abs=1e-5)
    assert log["train/step_size"] == pytest.approx(step_sizes, rel=1e-3, abs=1e-7)
    assert log["train/bound_met"].tolist() == (step_sizes == gamma_b).tolist()
    assert set(log["train/leader"]) == {0, 1}
    assert len(set(seen)) == len(seen) == 6 * len(gaps) >= 48


def test_paper_uses_the_published_settings_unless_overridden():
    model = TwinPolyakPG.paper("MlpPolicy", "CartPole-v1")
    assert type(model) is TwinPolyakPG
    assert (model.c, model.max_step_size, model.n_episodes, model.max_kl) == (5, 1, 500, None)
    model = TwinPolyakPG.paper("MlpPolicy", "CartPole-v1", c=1.0, policy_kwargs={"activation_fn": th.nn.Tanh})
    hidden, activation = model.policy.mlp_extractor.policy_net
    assert (model.c, hidden.out_features, type(activation)) == (1, 128, th.nn.Tanh)


@pytest.mark.parametrize("make_model", [TwinPolyakPG, TwinPolyakPG.paper], ids=["default", "paper"])
def test_twins_start_close_but_different(make_model):
    model = make_model("MlpPolicy", "CartPole-v1", seed=0)
    first, second = (compute_probabilities(twin, np.eye(4, dtype=np.float32)) for twin in model.twins)
    assert 0 < np.abs(first - second).max() < 0.02


def test_equal_scores_give_a_step_size_of_zero():
    model = TwinPolyakPG.paper("MlpPolicy", Signs(get_reward=lambda *_: 1), n_episodes=3, ent_coef=0.0, seed=0)
    log, before = LogRecorder(model), get_weights(model)
    model.learn(300)
    assert log["train/step_size"].tolist() == [0] * 5
    assert log["train/grad_norm"].min() > 0
    assert np.array_equal(get_weights(model), before)


def test_truncation_ends_the_discounted_sum():
    model = TwinPolyakPG.paper("MlpPolicy", Scripted(truncates=True), n_episodes=2, ent_coef=0.0, gamma=0.9)
    log = LogRecorder(model)
    model.learn(40)
    assert log["train/twin_0_score"] == pytest.approx([(1 - 0.9**10) / (1 - 0.9)])


def test_endless_episode_raises_and_recommends_time_limit(monkeypatch):
    override_config(monkeypatch, max_episode_length=2000)
    with pytest.raises(ValueError, match="TimeLimit"):
        TwinPolyakPG.paper("MlpPolicy", Scripted(lambda rng: None)).learn(5000)


def test_paper_mode_learns_the_tree():
    def compute_optimal_probability(seed):
        model = TwinPolyakPG.paper("MlpPolicy", make_envs(TwoStepTree, 4), n_episodes=10, c=1.0, seed=seed)
        return compute_probabilities(model.learn(4000).policy, [0, 2])[:, 1].min()

    # On some seeds Algorithm 1 has not found the optimum by then
    assert np.median([compute_optimal_probability(seed) for seed in range(5)]) > 0.8
