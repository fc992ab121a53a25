import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.preprocessing import is_image_space
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_polyak.action_layout import ActionLayout
from sb3_polyak.history import ObservationAugmenter, ObservationHistory
from sb3_polyak.observations import ObservationFormat
from sb3_polyak.spaces import check_spaces

CPU = th.device("cpu")
# Each space with its expected storage dtype
SPACES = {
    "vector": (spaces.Box(-1, 1, (3,)), np.float32),
    "scalar": (spaces.Box(-1, 1, ()), np.float32),
    "float64_matrix": (spaces.Box(-1, 1, (2, 3), np.float64), np.float32),
    "float16": (spaces.Box(-1, 1, (2,), np.float16), np.float16),
    "uint16": (spaces.Box(0, 60000, (2,), np.uint16), np.int64),
    "uint32": (spaces.Box(0, 2**32 - 1, (2,), np.uint32), np.int64),
    "uint64": (spaces.Box(0, 2**40, (2,), np.uint64), np.float32),
    "image": (spaces.Box(0, 255, (3, 7, 7), np.uint8), np.uint8),
    "discrete": (spaces.Discrete(4), np.int64),
    "int8_discrete": (spaces.Discrete(100, start=-128, dtype=np.int8), np.int64),
    "uint64_discrete": (spaces.Discrete(4, start=2**63 - 2, dtype=np.uint64), np.int64),
    "int8_multi_discrete": (spaces.MultiDiscrete([100, 100], dtype=np.int8, start=[-5, 2]), np.int64),
    "uint64_multi_discrete": (spaces.MultiDiscrete([2, 3], dtype=np.uint64, start=[1, 0]), np.int64),
    "multi_binary": (spaces.MultiBinary([2, 3]), np.int8),
}
DICT_SPACE = spaces.Dict({name: space for name, (space, _) in SPACES.items()})
parametrize_spaces = pytest.mark.parametrize("space", [*DICT_SPACE.values(), DICT_SPACE], ids=[*DICT_SPACE, "dict"])


def sample_observations(space, n_observations=5):
    space.seed(0)
    return [space.sample() for _ in range(n_observations)]


def flatten_reference(space, observation, scale_images):
    if isinstance(space, spaces.Dict):
        return np.hstack([flatten_reference(part, observation[key], scale_images) for key, part in space.items()])
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        dimensions = zip(*(np.ravel(array).tolist() for array in (observation, space.start, sizes)), strict=True)
        return np.hstack([np.eye(size)[value - start] for value, start, size in dimensions])
    return np.ravel(observation).astype(float) / (255 if scale_images and is_image_space(space) else 1)


@pytest.mark.parametrize(("space", "expected_dtype"), SPACES.values(), ids=SPACES)
def test_storage_dtype_supports_torch_indexing(space, expected_dtype):
    observation_format = ObservationFormat(space)
    packed = observation_format.pack_list(sample_observations(space))
    assert (packed.dtype, packed[0].nbytes) == (expected_dtype, observation_format.nbytes)
    tensor = observation_format.to_tensor(packed, CPU)
    tensor[th.tensor([0, 1])] = tensor[th.tensor([3, 2])]
    assert np.array_equal(tensor.numpy(), packed[[3, 2, 2, 3, 4]])


@parametrize_spaces
@pytest.mark.parametrize("scale_images", [False, True])
def test_flatten_and_flatten_tensor_match_the_reference(space, scale_images):
    observation_format, observations = ObservationFormat(space), sample_observations(space)
    packed = observation_format.pack_list(observations)
    flat = observation_format.flatten(packed, scale_images)
    assert (flat.dtype, flat.shape) == (np.float32, (5, observation_format.size))
    assert np.allclose(flat, [flatten_reference(space, observation, scale_images) for observation in observations])
    flat_tensor = observation_format.flatten_tensor(observation_format.to_tensor(packed, CPU), scale_images)
    assert flat_tensor.dtype == th.float32
    assert np.array_equal(flat_tensor.numpy(), flat)
    assert observation_format.find_invalid_value(packed) is None
    assert observation_format.find_invalid_value(observation_format.make_examples()) is None


@pytest.mark.parametrize("kept_keys", [[], ["vector"]])
def test_skipped_keys_are_omitted(kept_keys):
    observation_format, skip = ObservationFormat(DICT_SPACE), SPACES.keys() - kept_keys
    packed = observation_format.pack_list(sample_observations(DICT_SPACE))
    expected = packed["vector"] if kept_keys else np.empty((5, 0))
    assert np.array_equal(observation_format.flatten(packed, skip=skip), expected)
    tensors = observation_format.to_tensor(packed, CPU)
    assert np.array_equal(observation_format.flatten_tensor(tensors, skip=skip).numpy(), expected)


def test_flatten_tensor_does_not_copy_a_float32_vector():
    tensor = th.zeros(2, 3)
    assert ObservationFormat(DICT_SPACE["vector"]).flatten_tensor(tensor) is tensor


def test_flatten_tensor_neither_reads_values_nor_creates_tensors_from_host_data():
    operators = set()

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    observation_format = ObservationFormat(DICT_SPACE)
    tensors = observation_format.to_tensor(observation_format.make_examples(), CPU)
    observation_format.flatten_tensor(tensors)
    with OperatorRecorder():
        observation_format.flatten_tensor(tensors)
    assert "scatter_" in operators
    assert not operators & {"_local_scalar_dense", "lift_fresh"}


@pytest.mark.parametrize(
    ("key", "value"), [("vector", np.nan), ("float16", np.inf), ("discrete", 4), ("int8_multi_discrete", 1)]
)
def test_invalid_value_is_reported_with_its_batch_index_and_key(key, value):
    observation_format = ObservationFormat(DICT_SPACE)
    packed = observation_format.make_examples()
    packed[key][1] = value
    index, description = observation_format.find_invalid_value(packed)
    assert index == 1
    assert f"{key!r} contains {value}" in description


@parametrize_spaces
@pytest.mark.parametrize("length", [0, 1, 3])
def test_augmenter_matches_the_history_used_by_predict(space, length):
    history = ObservationHistory(space, ActionLayout(spaces.Discrete(6)), length)
    augmenter, state, augmented = ObservationAugmenter(history), None, None
    for t, observation in enumerate(sample_observations(space, 6)):
        packed, is_start = augmenter.env_format.pack_list([observation]), np.array([t in (0, 4)])
        last_actions = np.array([t - 1])
        augmented = (
            augmenter.augment(packed, augmented, last_actions, ~is_start) if t else augmenter.augment_initial(packed)
        )
        expected, state = history.observe(observation, state, is_start, masked=False)
        history.record_actions(state[0], np.array([t]))
        flatten = augmenter.augmented_format.flatten
        assert np.allclose(flatten(augmented), flatten(augmenter.augmented_format.pack_list([expected])), atol=1e-6)


class RandomObservationEnv(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, observation_space):
        self.observation_space = observation_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def assert_ppo_collects_observations(env):
    check_spaces(env.observation_space, env.action_space)
    PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, device="cpu").learn(8)


VECTOR = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Tuple([VECTOR, spaces.Discrete(2)]),
        spaces.Text(5),
        spaces.OneOf([VECTOR, spaces.Discrete(3)]),
        spaces.MultiDiscrete([[2, 3], [2, 2]]),
        spaces.Dict(outer=spaces.Dict(inner=spaces.Text(3)), vector=VECTOR),
    ],
    ids=lambda space: type(space).__name__,
)
def test_advice_to_flatten_observations_works(space):
    env = RandomObservationEnv(space)
    with pytest.raises(ValueError, match="FlattenObservation"):
        check_spaces(env.observation_space, env.action_space)
    assert_ppo_collects_observations(gym.wrappers.FlattenObservation(env))


@pytest.mark.parametrize(
    ("space", "get_vectors"),
    [
        (spaces.Sequence(VECTOR), lambda observation: observation),
        (spaces.Sequence(VECTOR, stack=True), lambda observation: observation),
        (spaces.Graph(VECTOR, None), lambda observation: observation.nodes),
        (spaces.Tuple([VECTOR, spaces.Sequence(VECTOR)]), lambda observation: observation[1]),
        (spaces.OneOf([spaces.Sequence(VECTOR)]), lambda observation: observation[1]),
        # The first unsupported subspace can be flattened, but the whole space cannot
        (spaces.Dict(a=spaces.Text(3), b=spaces.Sequence(VECTOR)), lambda observation: observation["b"]),
    ],
)
def test_advice_to_transform_variable_size_observations_works(space, get_vectors):
    def pad_vectors(observation):
        return np.vstack([*get_vectors(observation), np.zeros((4, 2))], dtype=np.float32)[:4]

    env = RandomObservationEnv(space)
    with pytest.raises(ValueError, match=r"TransformObservation\(env, func, observation_space\)") as error:
        check_spaces(env.observation_space, env.action_space)
    assert "FlattenObservation" not in str(error.value)
    assert_ppo_collects_observations(gym.wrappers.TransformObservation(env, pad_vectors, spaces.Box(-1, 1, (4, 2))))


def test_custom_space_gets_the_advice_to_transform_observations():
    with pytest.raises(ValueError, match="TransformObservation"):
        check_spaces(spaces.Space(), spaces.Discrete(2))
