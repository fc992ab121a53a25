"""`Dict` and `Tuple` action spaces."""

import itertools
import pickle
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from scipy import stats
from scipy.special import log_softmax
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import SubprocVecEnv
from torch import nn

from sb3_polyak import TwinPolyakPG
from sb3_polyak.networks.action_heads import CategoricalHead, EntropyWeights, GaussianHead
from sb3_polyak.networks.mixed_head import MixedHead
from sb3_polyak.vec_env import as_vec_env
from tests.tasks import ONE_HOT, FunctionCallback, Signs, get_weights, make_envs, save_and_load, save_and_resume


class Tools(gym.Env):
    """Choose the tool that suits the material, and a force that depends on that tool and on the hardness."""

    observation_space = spaces.Box(0, 1, (4,))
    action_space = spaces.Dict(tool=spaces.Discrete(3, start=1), force=spaces.Box(0, 100, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.material, self.hardness = self.np_random.integers(3), self.np_random.random()
        return np.array([*ONE_HOT[self.material], self.hardness], np.float32), {}

    def step(self, action):
        tool = action["tool"] - 1
        best_force = [20 + 60 * self.hardness, 90 - 70 * self.hardness, 10 + 30 * self.hardness][tool]
        reward = (1.0 if tool == self.material else 0.4) * np.exp(-(((action["force"][0] - best_force) / 20) ** 2))
        return np.zeros(4, np.float32), reward, True, False, {}


ACTION_SPACES = {
    "nested": spaces.Dict(
        arm=spaces.Tuple([spaces.Box(-2, 5, (2, 2), np.float64), spaces.Discrete(3, start=-1, dtype=np.int8)]),
        count=spaces.Box(0, 9, (1,), np.int16),
        gears=spaces.MultiDiscrete([2, 4], start=[5, -2]),
        lights=spaces.MultiBinary([2, 2]),
    ),
    "discrete": spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]),
    "continuous": spaces.Dict(a=spaces.Box(0, 1, (1,)), b=spaces.Box(-np.inf, np.inf, (2,))),
}


def make_task(space):
    def get_reward(action, sign):
        assert space.contains(action)
        return sign * spaces.flatten(space, action)[0]

    return {"action_space": space, "get_reward": get_reward}


class MaskedSigns(Signs):
    """The discrete leaf may not equal the sign, and the switch must be on."""

    def __init__(self):
        space = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(3), spaces.MultiBinary(1)])
        super().__init__(action_space=space, get_reward=lambda action, sign: action[1] == (sign + 1) % 3)

    def action_masks(self):
        return np.append(ONE_HOT[self.sign] == 0, [False, True])

    def step(self, action):
        assert action[1] != self.sign and action[2][0] == 1
        return super().step(action)


@pytest.mark.parametrize(("seed", "total_timesteps"), [(0, 10_000), pytest.param(1, 30_000, marks=pytest.mark.slow)])
def test_learns_the_tool_and_its_force(seed, total_timesteps):
    model = TwinPolyakPG("MlpPolicy", make_envs(Tools, 4), seed=seed).learn(total_timesteps)
    assert evaluate_policy(model, make_vec_env(Tools, 10, seed=0), 300)[0] > 0.8


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        *((space, {}) for space in ACTION_SPACES),
        ("nested", {"policy": ActorCriticPolicy, "policy_kwargs": {"activation_fn": nn.ELU}}),
        ("discrete", {"policy_kwargs": {"activation_fn": nn.ELU}}),
        ("nested", {"estimator": "gpomdp", "n_episodes": 2}),
        ("nested", {"memory": True}),
    ],
)
def test_environment_and_caller_get_elements_of_the_space_also_after_saving(space, settings, tmp_path):
    space, settings = ACTION_SPACES[space], {"policy": "MlpPolicy", "n_steps": 20, "seed": 0} | settings
    model = TwinPolyakPG(env=make_envs(Signs, 2, **make_task(space)), **settings)
    before = get_weights(model)
    model.learn(120, FunctionCallback(lambda callback: callback.locals["log_probs"].shape == (2,)))
    assert model.num_timesteps == 120 and not np.array_equal(get_weights(model), before)
    model.policy.save(tmp_path / "policy.pt")
    copies = type(model.policy).load(tmp_path / "policy.pt"), pickle.loads(pickle.dumps(model.policy))
    starts = np.ones(3, bool)
    expected = [spaces.flatten(space, action) for action in model.predict(ONE_HOT, None, starts, True)[0]]
    for agent in (model, save_and_resume(model), *copies):
        assert space.contains(agent.predict(ONE_HOT[0], None, starts[:1])[0])
        actions, _ = agent.predict(ONE_HOT, None, starts, deterministic=True)
        assert all(map(space.contains, actions))
        assert np.allclose([spaces.flatten(space, action) for action in actions], expected, atol=1e-5)


def test_initial_actions_are_centered_in_each_leafs_range():
    model = TwinPolyakPG("MlpPolicy", Tools(), seed=0)
    actions, _ = model.predict(np.zeros((3000, 4), np.float32))
    assert np.mean([action["force"] for action in actions]) == pytest.approx(50, abs=2)
    assert 10 < np.std([action["force"] for action in actions]) < 30
    assert np.bincount([action["tool"] for action in actions]) == pytest.approx([0, 1000, 1000, 1000], abs=120)


def test_masks_apply_to_the_discrete_leaves():
    model = TwinPolyakPG("MlpPolicy", make_envs(MaskedSigns, 4), seed=0).learn(1300)
    assert evaluate_masked(save_and_load(model), make_envs(MaskedSigns, 2), 4)[0] == 10
    assert evaluate_masked(model.policy, make_envs(MaskedSigns, 2), 4, deterministic=False)[0] > 5


@pytest.mark.parametrize("space", ACTION_SPACES.values(), ids=ACTION_SPACES)
def test_gymnasium_vector_env_gives_each_environment_its_action(space):
    task, received = make_task(space), []
    recording_task = task | {
        "get_reward": lambda action, sign: received.append(action) or task["get_reward"](action, sign)
    }
    env, sent = gym.vector.SyncVectorEnv([lambda: Signs(**recording_task)] * 3), []
    callback = FunctionCallback(lambda callback: sent.extend(callback.locals["clipped_actions"]) or True)
    TwinPolyakPG("MlpPolicy", env, n_steps=4, seed=0).learn(12, callback)
    assert len(sent) == 12
    assert np.array_equal(*([spaces.flatten(space, action) for action in actions] for actions in (received, sent)))


def test_gymnasium_async_workers_get_their_actions():
    with closing(as_vec_env(gym.vector.AsyncVectorEnv([Tools] * 2, context="fork"))) as env:
        model = TwinPolyakPG.paper("MlpPolicy", env, n_episodes=5, seed=0).learn(60)
        assert model._n_updates and evaluate_policy(model, env, 20)[0] > 0


def test_subprocess_workers_get_their_actions():
    env = make_vec_env(Tools, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    model = TwinPolyakPG.paper("MlpPolicy", env, n_episodes=5, seed=0).learn(60)
    assert model._n_updates and evaluate_policy(model, env, 20)[0] > 0
    env.close()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: TwinPolyakPG("MlpPolicy", Tools(), use_sde=True), "gSDE"),
        (lambda: TwinPolyakPG(MaskableActorCriticPolicy, Tools()), "does not support Dict or Tuple actions"),
        (lambda: TwinPolyakPG("MlpPolicy", Signs(action_space=spaces.Tuple([spaces.Dict()]))), "do not support"),
        (lambda: TwinPolyakPG("MlpPolicy", Tools()).predict(np.zeros(4), action_masks=np.ones(4)), "3 entries"),
    ],
)
def test_invalid_use_raises_with_the_cause(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


CPU = th.device("cpu")
HEAD = MixedHead(CategoricalHead([2, 3], CPU), GaussianHead(spaces.Box(-np.inf, np.inf, (1,)), False, CPU))
PARAMS = th.tensor([[0.3, -0.2, 1.0, 0.0, -1.0, 0.4, -0.5]])
CHOICES = list(itertools.product(range(2), range(3)))


def compute_critic_outputs(force):
    """Each option's advantage depends on the continuous action."""
    return th.cat([-force.square(), th.tensor([1.0, -1, 2, 0, -3]) * force + th.arange(5)], dim=-1)


def compute_expected_value(params):
    """Enumerate the options, and integrate over the Gaussian by quadrature."""
    nodes, weights = (th.tensor(array).float() for array in np.polynomial.hermite_e.hermegauss(5))
    forces, total = (params[0, 5] + params[0, 6].exp() * nodes)[:, None], 0
    for first, second in CHOICES:
        actions = th.cat([th.tensor([first, second]).expand(5, -1), forces], dim=1)
        values = HEAD.compute_action_values(compute_critic_outputs(forces), actions)
        total += params[0, :2].softmax(0)[first] * params[0, 2:5].softmax(0)[second] * (weights @ values)
    return total / weights.sum()


def test_head_and_policy_log_probs_match_scipy():
    action, (first, second, (mean, log_std)) = th.tensor([[1, 2, 0.9]]), np.split(PARAMS[0].numpy(), [2, 5])
    expected = log_softmax(first)[1] + log_softmax(second)[2] + stats.norm.logpdf(0.9, mean, np.exp(log_std))
    entropy = sum(stats.entropy(np.exp(part)) for part in (first, second)) + stats.norm.entropy(scale=np.exp(log_std))
    space = spaces.Tuple([spaces.Box(-5, 5, (1,)), spaces.MultiDiscrete([2, 3])])
    distribution = TwinPolyakPG("MlpPolicy", Signs(action_space=space)).policy.action_dist
    distribution.proba_distribution(PARAMS[:, :6], PARAMS[0, 6:])
    assert [HEAD.compute_log_probs(PARAMS, action), distribution.log_prob(action)] == pytest.approx([expected] * 2)
    assert [HEAD.compute_entropies(PARAMS), distribution.entropy()] == pytest.approx([entropy] * 2)


def test_fisher_product_is_the_hessian_of_the_kl_divergence():
    hessian = th.autograd.functional.hessian(lambda params: HEAD.compute_kl(PARAMS, params).sum(), PARAMS)
    th.testing.assert_close(HEAD.make_fisher_product(PARAMS.expand(7, -1))(th.eye(7)), hessian.view(7, 7))


def test_state_values_and_surrogate_match_the_exact_expectation_and_its_gradient():
    params, noise = PARAMS.clone().requires_grad_(), th.randn(20_000, 3, generator=th.Generator().manual_seed(0))
    expected, batch = compute_expected_value(params), params.expand(len(noise), -1)
    values = HEAD.compute_state_values(compute_critic_outputs, batch, noise[:, 2:])
    assert values.mean().item() == pytest.approx(expected.item(), abs=0.03)
    no_entropy = EntropyWeights(*[0.0] * len(EntropyWeights._fields))
    surrogate = HEAD.compute_surrogate(compute_critic_outputs, batch, noise, no_entropy).mean()
    th.testing.assert_close(*(th.autograd.grad(y, params)[0] for y in (surrogate, expected)), atol=0.04, rtol=0)
