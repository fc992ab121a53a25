"""Edits of the policy, the rollout buffer and the VecEnv have the effect that they have in PPO."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize
from torch import nn

from sb3_polyak import PolicyGradient, TwinPolyakPG
from tests.cases import CASES
from tests.tasks import (
    ONE_HOT,
    FunctionCallback,
    LogRecorder,
    Signs,
    compute_accuracy,
    compute_probabilities,
    get_weights,
    make_envs,
    make_pointing_task,
    make_signs_model,
    save_and_load,
)


def make_step_callback(step, action):
    return FunctionCallback(lambda callback: action() if callback.num_timesteps == step else None)


def predict_greedy(model):
    return model.predict(ONE_HOT, deterministic=True)[0].tolist()


def test_policy_and_its_parameters_persist_across_leader_changes():
    model = make_signs_model()
    log, policy, tensors = LogRecorder(model), model.policy, list(model.policy.parameters())
    model.learn(2000)
    assert set(log["train/leader"]) == {0, 1}
    assert model.policy is policy
    assert all(old is new for old, new in zip(tensors, policy.parameters(), strict=True))


@pytest.mark.parametrize("step", [0, 300])
def test_assigned_policy_is_used_trained_and_saved(step):
    model = make_signs_model()
    other = ActorCriticPolicy(model.observation_space, model.action_space, lambda _: 0, [32], nn.ReLU)
    if not step:
        model.policy = other
    model.learn(6000, make_step_callback(step, lambda: setattr(model, "policy", other)))
    assert model.policy is other
    assert compute_accuracy(other, Signs()) == 1
    assert np.array_equal(
        compute_probabilities(save_and_load(model).policy, ONE_HOT), compute_probabilities(other, ONE_HOT)
    )


def test_replaced_submodule_is_trained():
    model = make_signs_model()
    head = nn.Sequential(nn.Linear(64, 8), nn.ELU(), nn.Linear(8, 3))
    model.learn(4000, make_step_callback(300, lambda: setattr(model.policy, "action_net", head)))
    assert model.policy.action_net is head
    assert compute_accuracy(model, Signs()) == 1


@pytest.mark.parametrize("part", ["mlp_extractor.policy_net.0", "action_net", ""])
def test_frozen_parameters_stay_constant_until_unfrozen(part):
    model, frozen = make_signs_model(task={"reward_noise": 1.0}), []
    module = model.policy.get_submodule(part)

    def get_vector():
        return nn.utils.parameters_to_vector(module.parameters()).detach()

    model.learn(2000, make_step_callback(900, lambda: frozen.extend([get_vector(), module.requires_grad_(False)])))
    assert th.equal(get_vector(), frozen[0])
    module.requires_grad_(True)
    model.learn(1500, reset_num_timesteps=False)
    assert not th.equal(get_vector(), frozen[0])


def test_adam_continues_after_a_layer_is_frozen():
    model = PolicyGradient("MlpPolicy", make_envs(Signs, 4), step_rule="adam", learning_rate=0.01, seed=0).learn(600)
    model.policy.mlp_extractor.policy_net[0].requires_grad_(False)
    assert compute_accuracy(model.learn(1500), Signs()) == 1


def test_repeatedly_replaced_weights_are_still_trained():
    model = make_signs_model()
    log = LogRecorder(model)
    for _ in range(3):
        model.learn(1500, reset_num_timesteps=False)
        model.policy.load_from_vector(0.9 * model.policy.parameters_to_vector())
    assert log["train/kl"][-2:].min() > 0


@pytest.mark.parametrize("method_name", ["_on_rollout_start", "_on_rollout_end"])
def test_callback_can_set_another_env(method_name):
    model, callback, other = (
        make_signs_model(),
        FunctionCallback(),
        make_envs(Signs, 4, get_reward=lambda action, sign: action == 2),
    )
    setattr(callback, method_name, lambda: model.num_timesteps >= 256 and model.set_env(other, force_reset=False))
    assert predict_greedy(model.learn(3000, callback)) == [2, 2, 2]


def test_forward_hook_that_masks_an_action_applies_to_both_twins():
    model, actions = make_signs_model(), set()
    model.policy.action_net.register_forward_hook(lambda _, __, logits: logits + th.tensor([-np.inf, 0, 0]))
    model.learn(2000, FunctionCallback(lambda callback: actions.update(callback.locals["actions"])))
    assert actions == {1, 2}
    assert predict_greedy(model)[1:] == [1, 2]


class SharedModuleExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, network):
        super().__init__(observation_space, 8)
        self.network = network
        self.call = lambda observations: network(observations).tanh()

    def forward(self, observations):
        return self.call(observations)


def test_follower_step_never_changes_a_module_passed_by_the_user():
    network = nn.Linear(3, 8)
    model = make_signs_model(
        policy_kwargs={
            "features_extractor_class": SharedModuleExtractor,
            "features_extractor_kwargs": {"network": network},
        }
    )
    log, seen = LogRecorder(model), []
    model.learn(3000, FunctionCallback(on_rollout_end=lambda _: seen.append(network.weight.detach().clone())))
    moved = np.array([not th.equal(*pair) for pair in itertools.pairwise(seen[1:])])
    assert not moved[np.diff(log["train/leader"])[: len(moved)] == 0].any()
    assert any(moved)
    assert compute_accuracy(model, Signs()) == 1


COPY_FUNCTIONS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("make_copy", COPY_FUNCTIONS)
@pytest.mark.parametrize(
    "case", [CASES["subclass"], (make_pointing_task(), {"use_sde": True})], ids=["subclass", "gSDE"]
)
def test_copied_model_trains_independently_and_identically(case, make_copy):
    task, settings = case
    model = save_and_load(make_signs_model(task=task, n_steps=8, **settings).learn(64))
    copied, before = make_copy(model), get_weights(model)
    for candidate in (copied, model):
        assert np.array_equal(get_weights(candidate), before)
        candidate.set_env(make_vec_env(Signs, 4, seed=0, env_kwargs=task))
        candidate.learn(64)
    assert np.array_equal(get_weights(copied), get_weights(model))


@pytest.mark.parametrize("make_copy", COPY_FUNCTIONS)
def test_policy_can_be_copied_during_training(make_copy):
    model, copies = make_signs_model(policy_kwargs={"activation_fn": nn.ELU}), []
    callback = FunctionCallback(on_rollout_start=lambda _: copies.append(make_copy(model.policy)))
    model.learn(1100, callback)
    assert np.array_equal(compute_probabilities(copies[-1], ONE_HOT), compute_probabilities(model.policy, ONE_HOT))


@pytest.mark.parametrize(
    "case", [CASES["Dict"], CASES["MultiDiscrete"], (make_pointing_task(), {})], ids=["Dict", "MultiDiscrete", "Box"]
)
def test_rollout_buffer_and_locals_have_ppo_shapes(case):
    def get_shapes(model):
        seen = {}

        def record_shapes(source, names):
            for name in names.split():
                value = source(name)
                seen[name] = {k: v.shape for k, v in value.items()} if isinstance(value, dict) else value.shape

        def on_rollout_end(_):
            assert buffer.full and buffer.pos == buffer.buffer_size == 8
            record_shapes(
                lambda name: getattr(buffer, name), "observations actions rewards episode_starts advantages returns"
            )
            seen["batch"] = next(buffer.get(5)).old_log_prob.shape

        buffer = model.rollout_buffer
        model.learn(
            48,
            FunctionCallback(
                lambda callback: record_shapes(callback.locals.get, "obs_tensor new_obs values log_probs dones"),
                on_rollout_end,
            ),
        )
        assert buffer is model.rollout_buffer
        return seen

    task, settings = case
    # SB3's own policies cannot read a space that does not start at 0
    policy = TwinPolyakPG.policy_aliases[settings.get("policy", "MlpPolicy")]
    ppo = PPO(policy, make_envs(Signs, 3, **task), n_steps=8, batch_size=24, n_epochs=1)
    assert get_shapes(make_signs_model(3, task=task, n_steps=8, **settings)) == get_shapes(ppo)


def test_log_probs_are_those_of_the_acting_twin():
    def check(_):
        buffer, acting_indices = model.rollout_buffer, model._learner.scheduler.get_acting_indices()
        assert buffer.log_probs == pytest.approx(np.array(per_step[-len(acting_indices) :]), abs=1e-5)
        for index, twin in enumerate(model.twins):
            probs = compute_probabilities(twin, buffer.observations[acting_indices == index])
            chosen = np.take_along_axis(probs, buffer.actions[acting_indices == index], axis=1)
            assert np.exp(buffer.log_probs[acting_indices == index]) == pytest.approx(chosen.ravel(), abs=1e-5)

    model, per_step = make_signs_model(), []
    model.learn(1024, FunctionCallback(lambda callback: per_step.append(callback.locals["log_probs"].numpy()), check))
    assert model._n_updates == 4


def overwrite_rewards_in_place(buffer):
    buffer.rewards[:] = buffer.actions[..., 0] == 2


def replace_rewards_and_recompute(buffer):
    buffer.rewards = 1.0 * (buffer.actions[..., 0] == 2)
    buffer.compute_returns_and_advantage(th.zeros(4), np.zeros(4))


def overwrite_advantages(buffer):
    buffer.advantages = 5.0 * (buffer.actions[..., 0] == 2)


@pytest.mark.parametrize("edit", [overwrite_rewards_in_place, replace_rewards_and_recompute, overwrite_advantages])
def test_callback_edits_of_the_rollout_buffer_are_trained_on(edit):
    model = make_signs_model()
    assert predict_greedy(model.learn(2500, FunctionCallback(on_rollout_end=lambda _: edit(model.rollout_buffer)))) == [
        2,
        2,
        2,
    ]


def test_max_kl_and_ent_coef_accept_schedules():
    progress_values = []
    model = make_signs_model(
        c=0.01,
        max_kl=lambda remaining: 0.02 * remaining,
        ent_coef=lambda remaining: progress_values.append(remaining) or 0.1,
    )
    log = LogRecorder(model)
    model.learn(2048)
    assert log["train/kl"][2:] == pytest.approx(0.02 * (1 - np.arange(3, 9) / 8), rel=0.25)
    assert progress_values[-1] == 0
    with pytest.raises(ValueError, match="schedule of `max_kl`"):
        make_signs_model(max_kl=lambda remaining: -1.0).learn(300)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_n_steps_times_n_envs_gives_one_update(n_envs):
    """imitation's GAIL trains for `n_envs * n_steps` at a time."""
    model = make_signs_model(n_envs)
    model.set_env(make_envs(Signs, n_envs))
    assert model.learn(n_envs * model.n_steps, reset_num_timesteps=False)._n_updates == 1
    assert model.rollout_buffer.buffer_size * n_envs == model.num_timesteps
    assert save_and_load(model).settings["n_steps"] is None
    model.n_steps = 10
    assert model.learn(20 * n_envs)._n_updates == 3


def test_subclass_can_override_collect_rollouts_with_the_sb3_signature():
    class ShortRollouts(TwinPolyakPG):
        def collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps):
            return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps=10)

    assert ShortRollouts("MlpPolicy", make_envs(Signs, 2)).learn(100)._n_updates == 5


class NoAttributesVecEnv(DummyVecEnv):
    has_attr = VecEnv.has_attr

    def get_attr(self, attr_name, indices=None):
        return [None] * self.num_envs

    def env_method(self, *args, **kwargs):
        pass


class ThirdPartyWrapper(VecEnvWrapper):
    """As SuperSuit's wrapper, whose `venv` is no VecEnv of SB3's, and whose `dones` are bytes."""

    def has_attr(self, attr_name):
        raise AttributeError("has_attr")

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, rewards, dones.astype(np.uint8), infos


class NanTerminalObservation(Signs):
    def step(self, action):
        observation, reward, terminated, *rest = super().step(action)
        return observation * np.nan if terminated else observation, reward, terminated, *rest


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: NoAttributesVecEnv([Signs] * 4),
        lambda: ThirdPartyWrapper(make_envs(Signs, 4)),
        lambda: make_envs(NanTerminalObservation, 4),
    ],
    ids=["no attributes", "no has_attr", "NaN in a terminal state"],
)
def test_model_learns_on_vec_envs_that_ppo_accepts(make_env):
    assert compute_accuracy(TwinPolyakPG("MlpPolicy", make_env(), seed=0).learn(2500), Signs()) == 1


class RewardsActionTwo(ThirdPartyWrapper):
    def step_async(self, actions):
        self.actions = actions
        self.venv.step_async(actions)

    def step_wait(self):
        observations, _, dones, infos = self.venv.step_wait()
        return observations, 100.0 * (self.actions == 2), dones, infos


def test_reward_of_the_outermost_wrapper_is_trained_on():
    model = TwinPolyakPG(
        "MlpPolicy", RewardsActionTwo(VecNormalize(make_envs(Signs, 4), norm_obs=False)), seed=0
    ).learn(2048)
    assert set(model.rollout_buffer.rewards.flat) <= {0, 100}
    assert predict_greedy(model) == [2, 2, 2]
