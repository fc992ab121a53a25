import warnings

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.envs import InvalidActionEnvDiscrete, InvalidActionEnvMultiBinary, InvalidActionEnvMultiDiscrete
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_polyak import TwinPolyakPG
from tests.tasks import (
    ONE_HOT,
    Game,
    LogRecorder,
    Signs,
    make_envs,
    save_and_load,
)
from tests.test_saving import FIXTURES


@pytest.mark.parametrize("policy", ["MlpPolicy", ActorCriticPolicy, MaskableActorCriticPolicy])
def test_masks_apply_to_sampling_gradient_entropy_and_evaluation(policy):
    model = TwinPolyakPG(policy, make_envs(Game, 4), ent_coef=0.01, catch_up=False, seed=0)
    log, evaluation = LogRecorder(model), MaskableEvalCallback(make_envs(Game, 2), eval_freq=500, verbose=0)
    before = [twin.action_net.bias[3].item() for twin in model.twins]
    model.learn(2000, callback=evaluation)
    assert log["train/entropy"][0] == pytest.approx(np.log(2), abs=1e-3)
    assert [twin.action_net.bias[3].item() for twin in model.twins] == pytest.approx(before, abs=1e-6)
    assert evaluation.last_mean_reward == 10


def test_paper_mode_learns_with_masks():
    model = TwinPolyakPG.paper("MlpPolicy", make_envs(Game, 4, length=1), n_episodes=20, c=1.0, seed=0).learn(2000)
    assert evaluate_policy(model, make_envs(Game, 2), 20)[0] == 10


@pytest.mark.parametrize(
    ("task", "size", "offsets"),
    [
        (InvalidActionEnvDiscrete, {"dim": 3}, 0),
        (InvalidActionEnvMultiDiscrete, {"dims": [3, 2]}, [0, 3]),
        (InvalidActionEnvMultiBinary, {"dims": 2}, [0, 2]),
    ],
)
def test_actions_are_legal_in_sb3_contrib_masked_envs(task, size, offsets):
    model = TwinPolyakPG("MlpPolicy", make_envs(task, 2, n_invalid_actions=1, **size), n_steps=100, seed=0)
    env = model.env.envs[0].unwrapped

    def is_legal(masks, actions):
        return np.asarray(masks)[np.asarray(actions, int) + offsets].all()

    def check(local, _):
        assert all(is_legal(*pair) for pair in zip(local["action_masks"], local["clipped_actions"], strict=True))
        return True

    model.learn(1000, callback=check)
    masks = env.action_masks()
    for agent in (model, model.policy):
        assert all(is_legal(masks, agent.predict(env.state, action_masks=masks)[0]) for _ in range(30))


@pytest.mark.parametrize(("mask", "message"), [([False] * 3, "no legal action"), ([True] * 2, "2 entries")])
def test_invalid_mask_raises_with_the_cause(mask, message):
    env = ActionMasker(Signs(), lambda _: mask)
    with pytest.raises(ValueError, match=message):
        TwinPolyakPG("MlpPolicy", env).learn(100)
    assert TwinPolyakPG("MlpPolicy", env, use_masking=False).learn(300)._n_updates == 1


def test_set_env_can_switch_to_an_env_with_masks():
    model = TwinPolyakPG("MlpPolicy", Signs(action_space=spaces.Discrete(4)), seed=0).learn(300)
    model.set_env(Game())
    assert model.learn(300, reset_num_timesteps=False)._n_updates == 2


def test_predict_without_masks_warns_once_also_after_loading():
    model = TwinPolyakPG("MlpPolicy", Game()).learn(300)
    for agent in (model, save_and_load(model), TwinPolyakPG.load(FIXTURES / "format_1/masks.zip")):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            agent.predict(ONE_HOT[0], action_masks=np.ones(4))
            assert not caught
            for _ in range(2):
                agent.predict(ONE_HOT[0])
        assert [("no `action_masks`" in str(warning.message), warning.filename) for warning in caught] == [
            (True, __file__)
        ]


@pytest.mark.filterwarnings("error")
def test_predict_does_not_warn_if_training_ignored_the_masks():
    model = TwinPolyakPG("MlpPolicy", ActionMasker(Signs(), lambda _: [True] * 3), use_masking=False).learn(300)
    assert model.predict(ONE_HOT)[0].shape == (3,)
