import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN

from sb3_polyak.image_resize import ResizingConv2d
from sb3_polyak.networks.policy_checks import check_distribution_consistency, check_memory_setting
from sb3_polyak.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, get_builtin_arguments, make_policy

VECTOR = spaces.Box(-1, 1, (3,))
SMALL_IMAGE = spaces.Box(0, 255, (3, 7, 7), np.uint8)
TWO_ACTIONS = spaces.Discrete(2)
DISCRETE_SPACES = [
    spaces.Discrete(3, dtype=np.int8),
    spaces.Discrete(100, start=-128, dtype=np.int8),
    spaces.Discrete(3, dtype=np.uint64),
    spaces.Discrete(3, start=5, dtype=np.uint64),
    spaces.MultiDiscrete([100, 100], dtype=np.int8),
    spaces.MultiDiscrete([2, 3], dtype=np.uint64, start=[1, 4]),
    spaces.MultiBinary(3),
]
BOX_SPACES = [spaces.Box(0, 2, (2,), dtype) for dtype in (np.float16, np.float32, np.float64, np.uint8, np.int64)]


class CustomPolicy(ActorCriticPolicy):
    pass


def build_policy(policy_class, observation_space=VECTOR, action_space=TWO_ACTIONS, memory=False, **kwargs):
    th.manual_seed(0)
    return make_policy(policy_class, observation_space, action_space, kwargs.pop("use_sde", False), memory, kwargs)


def assert_actions_in_space(policy, space, **kwargs):
    action, _ = policy.predict(np.zeros(3), **kwargs)
    assert (action.dtype, action.shape) == (space.dtype, space.shape)
    assert space.contains(action)
    actions, _ = policy.predict(np.zeros((20, 3)), **kwargs)
    assert actions.dtype == space.dtype
    assert all(map(space.contains, actions))


@pytest.mark.parametrize("policy_class", [MlpPolicy, CustomPolicy])
@pytest.mark.parametrize("space", DISCRETE_SPACES + BOX_SPACES, ids=str)
def test_predict_returns_elements_of_the_action_space(policy_class, space):
    policy = build_policy(policy_class, action_space=space)
    assert policy.action_space == space
    check_distribution_consistency(policy)
    assert_actions_in_space(policy, space)


@pytest.mark.parametrize("policy_class", [CustomPolicy, MaskableActorCriticPolicy])
@pytest.mark.parametrize("space", [spaces.Discrete(3, dtype=np.int8), spaces.MultiBinary(3)], ids=str)
def test_adapted_policy_can_be_pickled(policy_class, space):
    policy = pickle.loads(pickle.dumps(build_policy(policy_class, action_space=space)))
    assert isinstance(policy, policy_class)
    assert_actions_in_space(policy, space)


@pytest.mark.parametrize("space", [TWO_ACTIONS, spaces.MultiDiscrete([2, 3]), VECTOR], ids=str)
def test_custom_policy_class_is_unchanged_for_default_dtypes(space):
    assert type(build_policy(CustomPolicy, action_space=space)) is CustomPolicy


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.Discrete(3, start=-128, dtype=np.int8), [0, 1, 0], -127),
        (spaces.MultiDiscrete([2, 3], dtype=np.uint64, start=[1, 4]), [0, 1, 0, 0, 1], [2, 6]),
        (spaces.MultiBinary(2), [0, 1, 1, 0], [1, 0]),
    ],
)
def test_masked_predict_returns_the_only_legal_action_in_the_space_dtype(space, mask, expected):
    action, _ = build_policy(MlpPolicy, action_space=space).predict(np.zeros(3), action_masks=np.array(mask, bool))
    assert (action.tolist(), action.dtype) == (expected, space.dtype)


@pytest.mark.parametrize(
    ("kwargs", "means", "expected"),
    [
        ({}, [0.9, -1.6, 500], [1, -2, 100]),
        ({"use_sde": True, "squash_output": True}, np.arctanh([0.257, -0.257, 0.9999]), [26, -26, 100]),
    ],
)
def test_integer_box_actions_are_rounded_to_nearest(kwargs, means, expected):
    policy = build_policy(MlpPolicy, action_space=spaces.Box(-100, 100, (3,), np.int8), **kwargs)
    policy.action_net.bias.data = th.tensor(means, dtype=th.float32)
    assert policy.predict(np.zeros(3), deterministic=True)[0].tolist() == expected


@pytest.mark.parametrize("policy_class", [MlpPolicy, CustomPolicy])
@pytest.mark.parametrize("space", [*DISCRETE_SPACES, spaces.Box(0, 9, (2,), np.uint64)], ids=str)
def test_predict_on_any_integer_dtype_matches_sb3_on_flattened_observations(policy_class, space):
    policy = build_policy(policy_class, space, VECTOR)
    reference = build_policy(ActorCriticPolicy, spaces.Box(0, 9, (spaces.flatdim(space),)), VECTOR)
    reference.load_state_dict(policy.state_dict())
    space.seed(0)
    observation = space.sample()
    if isinstance(space, spaces.MultiDiscrete):
        flat = np.hstack(
            [np.eye(size)[index] for size, index in zip(space.nvec, observation - space.start, strict=True)]
        )
    else:
        flat = spaces.flatten(space, observation)
    expected, _ = reference.predict(flat.astype(np.float32), deterministic=True)
    assert np.array_equal(policy.predict(observation, deterministic=True)[0], expected)


@pytest.mark.parametrize("memory", [False, True])
@pytest.mark.parametrize("kwargs", [{}, {"normalize_images": False, "share_features_extractor": False}])
@pytest.mark.parametrize(
    ("policy_class", "space", "extractor_class"),
    [
        (CnnPolicy, SMALL_IMAGE, FlattenExtractor),
        (CnnPolicy, spaces.Box(0, 255, (7, 7, 3), np.uint8), FlattenExtractor),
        (MultiInputPolicy, spaces.Dict(image=SMALL_IMAGE, direction=spaces.Discrete(4)), CombinedExtractor),
    ],
)
def test_small_image_is_flattened_and_the_policy_can_be_rebuilt(
    policy_class, space, extractor_class, kwargs, memory, tmp_path
):
    policy = build_policy(policy_class, space, VECTOR, memory, **kwargs)
    assert type(policy.features_extractor) is extractor_class
    assert policy.features_dim == spaces.flatdim(policy.observation_space)
    assert policy.net_arch == build_policy(MlpPolicy).net_arch
    check_memory_setting(policy, memory)

    policy.save(tmp_path / "policy")
    copies = [policy_class.load(tmp_path / "policy", device="cpu")]
    for arguments in (kwargs, get_builtin_arguments(policy)):
        copies.append(build_policy(policy_class, space, VECTOR, memory, **arguments))
        copies[-1].load_state_dict(policy.state_dict())
    observation = space.sample()
    expected, _ = policy.predict(observation, deterministic=True)
    assert all(np.array_equal(copy.predict(observation, deterministic=True)[0], expected) for copy in copies)


def test_small_image_is_scaled_and_a_large_image_keeps_its_cnn():
    space = spaces.Dict(large=spaces.Box(0, 255, (1, 40, 40), np.uint8), small=SMALL_IMAGE)
    policy = build_policy(MultiInputPolicy, space, features_extractor_kwargs={"cnn_output_dim": 5})
    cnn, observation = policy.features_extractor.extractors["large"], space.sample()
    assert (type(cnn), type(cnn.cnn[0])) == (NatureCNN, ResizingConv2d)
    features = policy.extract_features(policy.obs_to_tensor(observation)[0]).detach()
    assert np.allclose(features[0, 5:].numpy(), observation["small"].ravel() / 255)


def test_cnn_arguments_are_ignored_for_a_small_image():
    policy = build_policy(CnnPolicy, SMALL_IMAGE, features_extractor_kwargs={"features_dim": 8}, net_arch=[4])
    assert (policy.features_dim, policy.net_arch) == (3 * 7 * 7, [4])


def test_large_channels_last_image_is_not_silently_flattened():
    with pytest.raises(RuntimeError):
        build_policy(CnnPolicy, spaces.Box(0, 255, (40, 40, 3), np.uint8))
