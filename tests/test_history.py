"""`memory=True`."""

import json
import pickle
import warnings

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_polyak import PolicyGradient, TwinPolyakPG
from sb3_polyak.export import GreedyPolicy
from sb3_polyak.history import get_history
from sb3_polyak.networks.functional_policy import MlpFunctionalPolicy
from sb3_polyak.networks.preconditioner import get_input_scale
from sb3_polyak.policies import MlpPolicy, MultiInputPolicy
from tests.cases import CASES, OFFSET_OBSERVATIONS_TASK
from tests.tasks import (
    IMAGE_SPACE,
    ONE_HOT,
    Scripted,
    Signs,
    get_weights,
    make_envs,
    make_image,
    make_pointing_task,
    make_signs_model,
    save_and_load,
    save_and_resume,
)
from tests.test_saving import FIXTURES

MEMORY_FIXTURES = FIXTURES / "memory"
# `Delayed` has masks
pytestmark = pytest.mark.filterwarnings("ignore:The model was trained with action masks")


class Delayed(Signs):
    """Rewards the action that equals the episode's first sign, which is observed only once. Action 3 is illegal."""

    def __init__(self):
        super().__init__(3, action_space=spaces.Discrete(4), get_reward=lambda action, _: action == self.first)

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        self.first = self.sign
        return observation, info

    def action_masks(self):
        return [True, True, True, False]

    def step(self, action):
        observation, *rest = super().step(action)
        return 0 * observation, *rest


@pytest.fixture(scope="module")
def trained():
    return TwinPolyakPG("MlpPolicy", make_envs(Delayed, 4), memory=True, seed=0).learn(2500)


@pytest.mark.filterwarnings("error:The policy has memory=True")
@pytest.mark.parametrize("n_envs", [1, 3])
def test_history_works_under_masked_evaluation_which_drops_the_state(trained, n_envs):
    assert isinstance(trained._learner.twins.functional_policy, MlpFunctionalPolicy)
    assert trained.observation_space == Delayed().observation_space
    assert evaluate_masked(trained, make_envs(Delayed, n_envs), 12) == (3, 0)


@pytest.mark.filterwarnings("error:The policy has memory=True")
def test_history_works_after_each_kind_of_save(trained, tmp_path):
    trained.policy.save(tmp_path / "policy.pt")
    for agent in (
        save_and_load(trained),
        MlpPolicy.load(tmp_path / "policy.pt"),
        pickle.loads(pickle.dumps(trained.policy)),
    ):
        assert evaluate_policy(agent, make_envs(Delayed, 2), 12) == (3, 0)


def test_only_a_caller_that_drops_the_state_is_warned(trained):
    model, zeros = save_and_load(trained), np.zeros(3, np.float32)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The policy has memory=True")
        for sign in range(3):
            _, state = model.predict(ONE_HOT[sign])
            assert model.predict(zeros, state, deterministic=True)[0] == sign
        for _ in range(2):
            model.predict(zeros, episode_start=np.ones(1, bool))
    for arguments in ({}, {"episode_start": np.zeros(1)}, {"episode_start": np.zeros(1), "action_masks": np.ones(4)}):
        with pytest.warns(UserWarning, match="no `state`") as caught:
            model.predict(zeros, **arguments)
        assert caught[-1].filename == __file__


@pytest.mark.filterwarnings("error:The policy has memory=True")
def test_masked_evaluation_and_other_callers_have_separate_states(trained):
    model, legal = save_and_load(trained), np.ones(4, bool)

    def predict_as_opponent(*_):
        _, state = model.predict(ONE_HOT[0], None, np.ones(1, bool), action_masks=legal)
        model.predict(ONE_HOT[0], state, np.zeros(1, bool), action_masks=legal)

    assert evaluate_masked(model, make_envs(Delayed, 2), 12, callback=predict_as_opponent) == (3, 0)
    evaluate_masked(model, make_envs(Delayed, 2), 2)
    # The first call of the user's own loop has no state yet
    model.predict(ONE_HOT[0], action_masks=legal)


IMAGE_AND_VECTOR = CASES["image and small-scale vector"]
SPACES = {name: CASES[name] for name in ("subclass", "MultiDiscrete", "Dict")} | {
    "image and vector": (IMAGE_AND_VECTOR[0], IMAGE_AND_VECTOR[1] | {"n_steps": 100}),
    "Box actions, offset observations": (OFFSET_OBSERVATIONS_TASK | make_pointing_task(), {"use_sde": True}),
    "small image": (
        {
            "observation_space": spaces.Box(0, 255, (4, 5, 1), np.uint8),
            "get_observation": lambda sign: np.arange(20, dtype=np.uint8).reshape(4, 5, 1) * sign,
        },
        {},
    ),
    "image": (CASES["image"][0], CASES["image"][1] | {"n_steps": 100}),
    "paper mode": ({}, {"estimator": "gpomdp"}),
    "VecNormalize": (OFFSET_OBSERVATIONS_TASK, {}),
}


@pytest.mark.filterwarnings("ignore:No update")
@pytest.mark.parametrize("case", SPACES)
def test_predict_and_training_compute_the_same_augmented_observations(case):
    (task, settings), seen = SPACES[case], []
    env = make_envs(Signs, 3, length=4, **task)
    env = VecNormalize(env) if case == "VecNormalize" else env
    model = TwinPolyakPG(env=env, memory=True, **{"policy": "MlpPolicy", "n_steps": 10} | settings)

    def record(local, _):
        seen.append((model._last_obs, model._last_episode_starts, local["obs_tensor"], local["clipped_actions"]))
        return True

    model.learn(36, record)
    history, state = get_history(model.policy), None
    for observation, starts, expected, taken_actions in seen:
        augmented, _ = history.observe(observation, state, starts, masked=False)
        th.testing.assert_close(model.policy.obs_to_tensor(augmented)[0], expected, check_dtype=False)
        actions, state = model.predict(observation, state, starts)
        assert len(actions) == 3
        history.record_actions(state[0], taken_actions)


@pytest.mark.parametrize("is_dict", [False, True])
def test_history_features_are_scaled_down_in_the_policy(is_dict):
    task = {
        "observation_space": spaces.Dict(sign=spaces.Box(0, 1, (3,))),
        "get_observation": lambda sign: {"sign": ONE_HOT[sign]},
    }
    policy, task = ("MultiInputPolicy", task) if is_dict else ("MlpPolicy", {})
    model = save_and_resume(make_signs_model(policy=policy, task=task, memory=True).learn(300))
    network, config = model._learner.twins.functional_policy, model.learner_config
    states = model.replay_buffer.get_states(th.arange(256))
    [inputs] = network.compute_layer_inputs(network.get_weights(), states, network.input_layers)
    assert inputs[:, :3].sum(dim=1).numpy() == pytest.approx(1)
    [stats] = model._learner.optimizer.preconditioner.stats.values()
    ratios = get_input_scale(network, stats, config) / stats.inverse_scale
    assert ratios.tolist() == pytest.approx([1] * 3 + [config.history_scale] * 24)


def test_terminal_observation_has_the_episode_history_and_the_next_state_has_none():
    env = make_envs(Scripted, 2, sample_length=lambda rng: 2, truncates=True)
    buffer = PolicyGradient("MlpPolicy", env, memory=True, n_steps=4).learn(8).replay_buffer
    terminal = buffer.get_next_states(th.tensor([3])).observations[0]
    # The observed time was 0, 1, 2. Before the last step its moving averages were 1, 0.5, 0.1 and 0.03.
    assert terminal[1:-2:2].tolist() == pytest.approx([2, 1, 0.5, 0.4, 0.07, 1, 0, 0])
    assert terminal[-2:].tolist() == np.eye(2)[buffer.read("actions", th.tensor([3])).item()].tolist()
    assert buffer.get_states(th.tensor([5])).observations[0, 1:].tolist() == [0] * 17


def test_training_resumes_exactly_in_the_middle_of_an_episode():
    reference, short = (make_signs_model(3, memory=True, n_steps=8) for _ in range(2))
    short = save_and_resume(short.learn(39)).learn(33, reset_num_timesteps=False)
    assert np.array_equal(get_weights(short), get_weights(reference.learn(72)))
    assert save_and_load(short, env=make_envs(Signs, 1)).learn(8, reset_num_timesteps=False)._n_updates == 4


class Recall(Signs):
    """Rewards the action that equals the sign of `delay` steps ago."""

    def __init__(self, delay=3, **kwargs):
        super().__init__(20, **kwargs)
        self.delay, self.get_reward = delay, lambda action, _: self.signs[-1 - delay :][0] == action

    def reset(self, **kwargs):
        self.signs = []
        return super().reset(**kwargs)

    def _sample_observation(self):
        observation = super()._sample_observation()
        self.signs.append(self.sign)
        return observation


IMAGE_TASK = {"observation_space": IMAGE_SPACE, "get_observation": make_image}
DICT_IMAGE_TASK = {
    "observation_space": spaces.Dict(image=IMAGE_SPACE),
    "get_observation": lambda sign: {"image": make_image(sign)},
}


@pytest.mark.parametrize(
    ("policy", "task", "total_timesteps"),
    [
        ("MlpPolicy", {}, 5000),
        pytest.param("CnnPolicy", IMAGE_TASK, 8000, marks=pytest.mark.slow),
        pytest.param("MultiInputPolicy", DICT_IMAGE_TASK, 8000, marks=pytest.mark.slow),
    ],
    ids=["vector", "image", "image in a Dict"],
)
def test_learns_the_sign_of_three_steps_ago(policy, task, total_timesteps):
    model = TwinPolyakPG(policy, make_envs(Recall, 4, **task), memory=True, seed=0).learn(total_timesteps)
    assert evaluate_policy(model, make_envs(Recall, 5, **task), 10)[0] > 0.95 * 20


def test_policy_reads_the_last_observations_and_its_last_action_exactly():
    space = spaces.Dict(gear=spaces.Discrete(2, start=5), force=spaces.Box(-0.1, 0.1, (1,)))
    model, inputs = make_signs_model(1, task={"action_space": space}, memory=True), []
    model.policy.features_extractor.register_forward_hook(lambda *args: inputs.append(args[2][0].numpy()))
    observations, state, last_action = np.random.default_rng(0).random((7, 3), np.float32), None, np.zeros(3)
    for t, observation in enumerate(observations):
        action, state = model.predict(observation, state, np.array([t == 0]))
        past = [observations[t - lag] if t >= lag else np.zeros(3) for lag in (1, 2, 3)]
        assert inputs[-1][15:].tolist() == np.concatenate([*past, last_action]).tolist()
        last_action = np.append(np.eye(2)[action["gear"] - 5], action["force"])


def test_image_in_a_dict_is_stacked_as_by_vec_frame_stack():
    def compare(local, _):
        assert np.array_equal(local["obs_tensor"]["image"], expected[-1]["image"].transpose(0, 3, 1, 2))
        expected.append(reference.step(local["clipped_actions"])[0])
        return True

    task = DICT_IMAGE_TASK | {"length": 5}
    model, reference = (
        make_signs_model(2, "MultiInputPolicy", 0, task, memory=True),
        VecFrameStack(make_envs(Signs, 2, **task), 4),
    )
    model.env.seed(0), reference.seed(0)
    expected = [reference.reset()]
    with pytest.warns(UserWarning, match="No update"):
        model.learn(16, compare)
    assert len(expected) == 9


@pytest.mark.parametrize("name", ["format_6", "format_7"])
def test_saved_model_with_moving_averages_alone_acts_as_it_did_and_trains_on(name):
    expected, is_dict = json.loads((MEMORY_FIXTURES / f"{name}.json").read_text()), name == "format_7"
    task = make_pointing_task()
    if is_dict:
        task["observation_space"] = spaces.Dict(sign=spaces.Box(0, 1, (3,)))
        task["get_observation"] = lambda sign: {"sign": ONE_HOT[sign]}
    model = TwinPolyakPG.load(MEMORY_FIXTURES / name, Signs(**task))
    policies = [MultiInputPolicy.load(MEMORY_FIXTURES / "format_7_policy.pt")] if is_dict else []
    for agent in (model, save_and_load(model), *policies):
        state = None
        for sign, expected_action in zip(expected["signs"], expected["actions"], strict=True):
            action, state = agent.predict(Signs(**task).get_observation(sign), state, deterministic=True)
            assert action[0] == pytest.approx(expected_action, abs=1e-5)
        assert state[0].shape == (1, 1, 16)
    assert model.learn(100, reset_num_timesteps=False)._n_updates == 7


class FiveBlocksExtractor(BaseFeaturesExtractor):
    """Relies on an observation that is five times as long."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 3)

    def forward(self, observations):
        return observations.view(len(observations), 5, 3).sum(dim=1)


def test_custom_extractor_gets_exact_memory_only_on_request():
    model = make_signs_model(memory=True, policy_kwargs={"features_extractor_class": FiveBlocksExtractor}).learn(300)
    assert (model.policy.observation_space.shape, model._n_updates) == ((15,), 1)
    extractor_class = type("CustomExtractor", (FlattenExtractor,), {})
    kwargs = {"features_extractor_class": extractor_class, "memory_length": 2}
    assert save_and_load(make_signs_model(memory=True, policy_kwargs=kwargs)).policy.features_dim == 3 * (5 + 2) + 3


def test_custom_extractor_is_warned_that_its_image_has_no_memory():
    kwargs = {"features_extractor_class": type("CustomExtractor", (CombinedExtractor,), {})}
    with pytest.warns(UserWarning, match="no memory of images.*memory_length=3"):
        make_history_model("image and small-scale vector", policy_kwargs=kwargs)


class PartialExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 2)

    def forward(self, observations):
        return observations["still"]


def make_history_model(case, **settings):
    task, arguments = CASES[case]
    return make_signs_model(1, task=task, memory=True, **arguments | settings)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda _: TwinPolyakPG("MlpLstmPolicy", Signs(), learning_rate=1e-3), "memory=True"),
        (lambda _: TwinPolyakPG("CnnLstmPolicy", Signs()), "memory=True"),
        (lambda _: PolicyGradient("MultiInputLstmPolicy", Signs()), "memory=True"),
        (lambda _: TwinPolyakPG(MaskableActorCriticPolicy, Signs(), memory=True), "MlpPolicy"),
        (lambda _: make_history_model("image", policy_kwargs={"memory_length": 0}), "no memory of images"),
        (lambda _: make_signs_model(1, memory=True, policy_kwargs={"memory_length": -1}), "memory_length"),
        (lambda _: make_signs_model(1, policy_kwargs={"memory_length": 2}), "requires `memory=True`"),
        (lambda _: make_signs_model(1, policy_kwargs={"lstm_hidden_size": 8}), "memory=True.*`lstm_hidden_size`"),
        (lambda _: make_signs_model(1, n_lstm_layers=2), "memory=True.*`n_lstm_layers`"),
        (lambda model: setattr(model, "policy", TwinPolyakPG.load(MEMORY_FIXTURES / "format_6").policy), "length=3"),
        (
            lambda _: make_history_model("Dict", policy_kwargs={"features_extractor_class": PartialExtractor}),
            "PartialExtractor does not read",
        ),
        (lambda _: TwinPolyakPG.load(FIXTURES / "format_2/paper.zip", memory=True), "cannot change on load"),
        (lambda model: save_and_load(model, memory=False), "cannot change on load"),
        (lambda model: setattr(model, "policy", make_signs_model(1).policy), "memory=True"),
        (lambda model: model.predict(ONE_HOT, model.predict(ONE_HOT[0], None, [True])[1]), r"shape \(1, 3, 29\)"),
        (lambda model: model.predict(ONE_HOT, episode_start=np.ones(2)), "each of 3 environments"),
        (lambda model: GreedyPolicy(model.policy)(th.zeros(1, 3)), "initial_state"),
    ],
)
def test_invalid_use_raises_with_the_cause(trained, attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt(trained)
