import inspect
import io
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_polyak import TwinPolyakPG
from sb3_polyak.arguments import CONSTRAINTS
from sb3_polyak.data import memory_estimate
from tests.tasks import (
    FunctionCallback,
    Signs,
    compute_accuracy,
    get_weights,
    make_envs,
    make_signs_model,
)

INVALID_VALUES = {
    "c": [0, -1, np.nan, np.inf, "1e-3", True],
    "max_step_size": [0, np.nan, "None"],
    "max_kl": [-0.1, 0],
    "n_episodes": [0, 2.5, 10.0],
    "n_steps": [-1, "64"],
    "replay_ratio": [0, 2049, "128"],
    "relabel_goals": [None],
    "gamma": [1.01, -0.1],
    "gae_lambda": [2],
    "ent_coef": [-1, "auto"],
    "estimator": ["gae", None],
    "natural_gradient": ["false"],
    "standardize": [1],
    "noise_margin": [-1],
    "renew_after": [0],
    "catch_up": [0],
    "adapt_c": [None],
    "memory": [4],
    "use_masking": ["no"],
    "use_sde": ["True"],
    "sde_sample_freq": [-2],
    "stats_window_size": [0],
    "tensorboard_log": [True],
    "policy_kwargs": ["dict(net_arch=[8])"],
    "verbose": [-1],
    "seed": [-1, 2**32, 0.5],
}


@pytest.fixture(scope="module")
def saved():
    file = io.BytesIO()
    make_signs_model().save(file)
    return file


def test_invalid_values_cover_every_argument():
    arguments = set(inspect.signature(TwinPolyakPG).parameters)
    assert arguments - {"policy", "env", "device", "_init_setup_model", "unknown"} == set(INVALID_VALUES)


@pytest.mark.parametrize("name", INVALID_VALUES)
def test_invalid_value_raises_with_its_name_and_constraint(name, saved):
    for value in INVALID_VALUES[name]:
        for make_model in (
            lambda kwargs: TwinPolyakPG("MlpPolicy", Signs(), **kwargs),
            lambda kwargs: TwinPolyakPG.paper("MlpPolicy", Signs(), **kwargs),
            lambda kwargs: TwinPolyakPG.load(saved, **kwargs),
            lambda kwargs: TwinPolyakPG.load(saved, custom_objects=kwargs),
        ):
            with pytest.raises(ValueError, match=f"`{name}` must be") as error:
                make_model({name: value})
            assert CONSTRAINTS[name].description in str(error.value)


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ({"max_kl": "1e-3"}, "Write 0.001"),
        ({"n_episodes": 1e2}, "Write 100"),
        ({"max_kl": "None"}, "write null"),
        ({"leave_plateaus": False}, "remove `leave_plateaus`"),
        ({"n_episode": 5}, "`n_episode`: there is no such argument"),
    ],
)
def test_error_message_gives_the_fix(arguments, fix, saved):
    with pytest.raises(ValueError, match=fix):
        TwinPolyakPG("MlpPolicy", Signs(), **arguments)
    with pytest.raises(ValueError, match=fix):
        TwinPolyakPG.load(saved, **arguments)


def test_ppo_arguments_raise_one_error_with_a_fix_for_each():
    with pytest.raises(TypeError) as error:
        TwinPolyakPG("MlpPolicy", Signs(), learning_rate=3e-4, clip_range=0.2, n_epochs=10, batch_size=64, gamma=0.9)
    for part in ["remove `learning_rate`: the gap", "remove `clip_range`", "`max_kl`", "`n_epochs`, `batch_size`"]:
        assert part in str(error.value)


def test_load_applies_valid_arguments_and_ignores_the_zoo_learning_rate(saved):
    model = TwinPolyakPG.load(saved, custom_objects={"learning_rate": 0.0}, c=np.float32(2), n_episodes=np.int64(7))
    assert (model.c, model.n_episodes) == (2, 7)
    with pytest.raises(ValueError, match="requires an environment"):
        model.learn(10)
    with pytest.raises(ValueError, match="`estimator` cannot change"):
        TwinPolyakPG.load(saved, estimator="gpomdp")


@pytest.mark.parametrize("arguments", [{"total_timesteps": -1}, {"total_timesteps": "1e5"}, {"log_interval": 0}])
def test_learn_validates_its_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        make_signs_model().learn(**arguments)


def test_non_finite_weights_and_a_missing_env_raise():
    model = make_signs_model()
    model.policy.action_net.bias.data[0] = np.nan
    with pytest.raises(ValueError, match=r"weights .* NaN"):
        model.learn(10)
    with pytest.raises(ValueError, match="`env`"):
        TwinPolyakPG("MlpPolicy", None)


class InvalidValueEnv(Signs):
    invalid_value = None

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.invalid_value is not None:
            (field, value), self.invalid_value = self.invalid_value, None
            if field == "reward":
                return observation, value, *rest
            return np.full(3, value), reward, False, field == "terminal observation", {}
        return observation, reward, *rest


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
@pytest.mark.parametrize("field", ["reward", "observation", "terminal observation"])
def test_non_finite_values_raise_and_never_reach_the_weights(field, value):
    env = make_envs(InvalidValueEnv, 4, observation_space=spaces.Box(-np.inf, np.inf, (3,), np.float64))
    model = TwinPolyakPG("MlpPolicy", env, seed=0).learn(600)
    before = get_weights(model)
    env.envs[2].unwrapped.invalid_value = field, value
    with pytest.raises(ValueError, match=f"environment 2 at step 604: the {field} "):
        model.learn(2000, reset_num_timesteps=False)
    assert np.array_equal(get_weights(model), before)
    assert compute_accuracy(model.learn(2000, reset_num_timesteps=False), Signs()) == 1


@pytest.mark.parametrize("field", ["reward", "observation"])
def test_error_names_the_env_index_under_vec_normalize(field):
    env = VecNormalize(make_envs(InvalidValueEnv, 4))
    env.venv.envs[2].unwrapped.invalid_value = field, np.nan
    with pytest.raises(ValueError, match=f"environment 2 at step 4: the {field} "):
        TwinPolyakPG("MlpPolicy", env).learn(100)


def test_error_names_the_dict_key_of_an_invalid_value():
    space = spaces.Dict(speed=spaces.Box(0, 1, (1,)), cell=spaces.Discrete(3))
    for observation, message in [
        ({"speed": [np.nan], "cell": 0}, "'speed' contains nan"),
        ({"speed": [0], "cell": -1}, "'cell' contains -1"),
    ]:
        with pytest.raises(ValueError, match=message):
            TwinPolyakPG(
                "MultiInputPolicy", Signs(observation_space=space, get_observation=lambda _, o=observation: o)
            ).learn(9)


def test_oversized_rollout_raises_at_construction_with_its_size():
    env = Signs(observation_space=spaces.Box(0, 255, (84, 84, 4), np.uint8))
    with pytest.raises(MemoryError, match=r"1,000,000,000 observations of 28,224 bytes.* GB"):
        TwinPolyakPG("CnnPolicy", env, n_steps=10**9)


def test_oversized_batch_of_long_episodes_raises_early(monkeypatch):
    monkeypatch.setattr(memory_estimate.psutil, "virtual_memory", lambda: SimpleNamespace(total=8e9))
    model, callback = TwinPolyakPG.paper("MlpPolicy", Signs(length=10**4), n_episodes=10**6), FunctionCallback()
    with pytest.raises(memory_estimate.BatchTooLargeError):
        model.learn(10**6, callback)
    assert callback.n_calls < 1000
