"""`add_demonstrations`: what it stores, what it rejects, and what is learned from it."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_polyak import TwinPolyakPG
from tests.goal_tasks import Lock, compute_success_rate, get_extra_transitions, record_episode
from tests.tasks import (
    IMAGE_SPACE,
    Game,
    Signs,
    compute_accuracy,
    get_weights,
    learn_until_accurate,
    make_envs,
    make_image,
    make_pointing_task,
    make_signs_model,
    save_and_load,
    save_and_resume,
)


def get_demonstrations(model):
    return model._learner.estimator.extra.demonstrations


def record_signs(shift=0, seed=0):
    return record_episode(Signs(), lambda observation: (observation.argmax() + shift) % 3, seed)


def record_lock():
    return record_episode(Lock(), Lock().code.__getitem__)


MIXED_SPACE = spaces.Dict(
    tool=spaces.Discrete(3, start=-1), rest=spaces.Tuple([spaces.Box(2, 6), spaces.MultiBinary(2)])
)
SETUPS = {
    "memory": ({"action_space": spaces.Discrete(3, start=5)}, {"memory": True}),
    "mixed": ({"action_space": MIXED_SPACE}, {"memory": True}),
    "squashed": (make_pointing_task(2.0, 6.0), {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    "image": ({"observation_space": IMAGE_SPACE, "get_observation": make_image}, {"policy": "CnnPolicy"}),
}


@pytest.mark.parametrize("name", SETUPS)
def test_demonstration_is_stored_like_the_same_episode_from_training(name):
    task, kwargs = SETUPS[name]
    task, actions = task | {"get_reward": lambda action, sign: sign}, []
    env = gym.wrappers.TransformAction(Signs(**task), lambda action: actions.append(action) or action, None)
    model = TwinPolyakPG(env=env, **{"policy": "MlpPolicy", "n_steps": 16, "replay_ratio": 1, "seed": 0} | kwargs)
    model.learn(32)
    # Under gSDE the first rollout is discarded
    first = len(actions) - model.replay_buffer.size()
    start, source, replayed = -first % 10, Signs(**task), iter(actions)
    episodes = [record_episode(source, lambda _: next(replayed), seed) for seed in (0, None, None)]
    model.add_demonstrations([SimpleNamespace(**episodes[(first + start) // 10])])
    steps, expected = get_demonstrations(model), model.replay_buffer.get_transitions(start + np.arange(10))
    for field in ("observations", "context", "rewards", "terminated", "truncated", "strides"):
        assert np.array_equal(getattr(steps, field), getattr(expected, field)), field
    # Training stores a sample before it is clipped or squashed
    project = {"mixed": lambda a: np.clip(a, [0, 0, 0, 2], 6), "squashed": np.tanh}.get(name, np.asarray)
    assert np.allclose(project(steps.actions), project(expected.actions), atol=1e-5)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("observations", [0, np.nan, 0], "not finite"),
        ("observations", [0, 1], r"shape \(3,\), not .* \(2,\)"),
        ("actions", 3, "outside Discrete"),
        ("actions", 0.5, "outside Discrete"),
        ("actions", "left", "must be numbers"),
        ("rewards", np.inf, "not finite"),
        ("terminations", True, "last step"),
        ("truncations", 2, "outside"),
    ],
)
def test_invalid_value_is_located_and_nothing_is_added(field, value, message):
    model, episode = make_signs_model(), record_signs()
    episode[field][4] = value
    with pytest.raises(ValueError, match=f"Episode 1, step 4: `{field}` .*{message}"):
        model.add_demonstrations([record_signs(), episode])
    assert get_demonstrations(model) is None


def test_invalid_structure_and_unsupported_models_are_rejected():
    episode, model = record_signs(), make_signs_model()
    for episodes, message in [
        (episode, "iterable of episodes"),
        ([], "empty"),
        ([episode | {"rewards": None}], "`rewards` is missing"),
        ([episode | {"observations": episode["observations"][1:]}], "10 entries, not 11"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.add_demonstrations(episodes)
    with pytest.raises(ValueError, match=r"step 0: `actions` contains 2\.0, which is outside Box"):
        make_signs_model(task=make_pointing_task()).add_demonstrations([episode | {"actions": np.full((10, 1), 2.0)}])
    with pytest.raises(ValueError, match="paper mode"):
        TwinPolyakPG.paper("MlpPolicy", Signs()).add_demonstrations([episode])
    with pytest.raises(ValueError, match="VecNormalize"):
        TwinPolyakPG("MlpPolicy", VecNormalize(make_envs(Signs, 1)), memory=True).add_demonstrations([episode])


def test_masks_are_required_and_checked():
    model, episode = TwinPolyakPG("MlpPolicy", Game(), seed=0), record_signs()
    with pytest.raises(ValueError, match="`action_masks` is missing"):
        model.add_demonstrations([episode])
    masks = np.pad(episode["observations"], [(0, 0), (0, 1)]) > 0
    with pytest.raises(ValueError, match=r"step 0: `actions` .* forbids"):
        model.add_demonstrations([episode | {"action_masks": ~masks}])
    model.add_demonstrations([episode | {"action_masks": masks}])
    steps = get_extra_transitions(model.learn(256))
    assert np.array_equal(steps.masks[:, :3], steps.observations)


def test_demonstrations_are_saved_with_the_replay_buffer_and_belong_to_one_environment():
    def train(n_steps):
        model = TwinPolyakPG("MlpPolicy", VecNormalize(make_envs(Signs, 4)), seed=0)
        model.add_demonstrations([record_signs()])
        return model.learn(n_steps)

    model = save_and_resume(train(300)).learn(468, reset_num_timesteps=False)
    assert np.array_equal(get_weights(model), get_weights(train(768)))
    assert get_demonstrations(save_and_load(model)) is None
    model.set_env(make_envs(Signs, 4))
    assert get_demonstrations(model) is None
    model.add_demonstrations([record_signs(), record_signs()])
    assert len(get_demonstrations(model.learn(256)).rewards) == 20


@pytest.mark.parametrize(("n_earlier_steps", "n_steps"), [(0, 512), pytest.param(256, 20_000, marks=pytest.mark.slow)])
def test_lock_is_opened_with_and_without_behavior_cloning(n_earlier_steps, n_steps):
    model = TwinPolyakPG("MlpPolicy", make_envs(Lock, 4), seed=0).learn(n_earlier_steps)
    model.add_demonstrations([record_lock()] * 5)
    assert compute_success_rate(model.learn(n_steps), Lock(), 1) == 1


def test_poor_demonstrations_are_outgrown():
    model = make_signs_model()
    model.add_demonstrations([record_signs(shift=1, seed=seed) for seed in range(5)])
    assert compute_accuracy(model.learn(256), Signs()) == 0
    assert learn_until_accurate(model, {}, 8000) == 1


@pytest.mark.filterwarnings("ignore")
def test_minari_dataset_is_accepted(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("Pendulum-v1"))
    episodes = [record_episode(env, lambda _: env.action_space.sample(), seed) for seed in range(2)]
    env.create_dataset("pendulum/random-v0")
    model = TwinPolyakPG("MlpPolicy", "Pendulum-v1")
    model.add_demonstrations(minari.load_dataset("pendulum/random-v0"))
    steps = get_demonstrations(model.learn(256))
    for field in ("actions", "rewards"):
        assert np.array_equal(getattr(steps, field), episodes[0][field] + episodes[1][field])
