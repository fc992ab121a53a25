import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_polyak.spaces import get_box_scale, make_action_converter, shift_by_start

pytestmark = pytest.mark.filterwarnings("error")

INTEGER_DTYPES = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


def convert_and_validate(space, samples, squash=False, unscale=False):
    original = samples.copy()
    actions = make_action_converter(space, squash, unscale)(samples)
    assert (actions.dtype, actions.shape) == (space.dtype, (len(samples), *space.shape))
    assert all(space.contains(action) for action in actions)
    assert np.array_equal(samples, original)
    return actions


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_discrete_actions_are_exact_near_the_dtype_maximum(dtype):
    start = int(np.iinfo(dtype).max) - 3
    actions = convert_and_validate(spaces.Discrete(3, start=start, dtype=dtype), np.array([[0], [2]]))
    assert actions.tolist() == [start, start + 2]
    space = spaces.MultiDiscrete([3, 2], dtype=dtype, start=np.array([start, 0], dtype))
    assert convert_and_validate(space, np.array([[2, 1]])).tolist() == [[start + 2, 1]]


def test_multi_binary_actions_have_the_space_dtype():
    assert convert_and_validate(spaces.MultiBinary(2), np.array([[0, 1]])).tolist() == [[0, 1]]


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_integer_box_is_rounded_to_nearest_and_clipped(dtype):
    samples = np.array([[0.9, -0.9, 1.4, -1.6, 300, -1e30]], np.float32)
    assert convert_and_validate(spaces.Box(-5, 5, (6,), dtype), samples).tolist() == [[1, -1, 1, -2, 5, -5]]


def test_boolean_box_is_thresholded_at_one_half():
    actions = convert_and_validate(spaces.Box(0, 1, (4,), np.bool_), np.array([[-3, 0.4, 0.6, 3]]))
    assert actions.tolist() == [[False, False, True, True]]


@pytest.mark.parametrize("sample_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_integer_box_over_the_full_dtype_range_does_not_overflow(dtype, unscale, sample_dtype):
    limits = np.iinfo(dtype)
    space = spaces.Box(np.array([limits.min], dtype), np.array([limits.max], dtype), dtype=dtype)
    actions = convert_and_validate(space, np.array([[-1e30], [1e30]], sample_dtype), unscale, unscale)
    assert actions.ravel().tolist() == pytest.approx([limits.min, limits.max], rel=1e-15)


@pytest.mark.parametrize("sample_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("low", "high"), [(0.1, 0.7), (-60000, 60000)])
def test_float_box_matches_the_float64_formula(low, high, dtype, sample_dtype):
    space = spaces.Box(np.full((2, 2), low, dtype), np.full((2, 2), high, dtype), dtype=dtype)
    samples = (np.random.default_rng(0).normal(size=(50, 4)) * [0.5, 2, 20, 1e6]).astype(sample_dtype)
    tolerance = (high - low) * (1e-3 if dtype == np.float16 else 1e-6)
    clipped = convert_and_validate(space, samples)
    assert np.allclose(clipped.reshape(50, 4), samples.clip(low, high), rtol=0, atol=tolerance)
    unscaled = convert_and_validate(space, samples, squash=True, unscale=True)
    assert np.allclose(unscaled.reshape(50, 4), np.interp(np.tanh(samples), [-1, 1], [low, high]), 0, tolerance)


@pytest.mark.parametrize(("dtype", "start"), [(np.int8, -128), (np.uint8, 3), (np.uint64, 3), (np.uint64, 2**63 + 1)])
def test_shift_by_start_maps_any_integer_dtype_to_indices_and_back(dtype, start):
    values = np.array([[start], [start + 99]], dtype)
    multi_discrete = spaces.MultiDiscrete([100], dtype=dtype, start=np.array([start], dtype))
    for space in (spaces.Discrete(100, start=start, dtype=dtype), multi_discrete):
        indices = shift_by_start(th.from_numpy(values), space, -1)
        assert (indices.tolist(), indices.dtype) == ([[0], [99]], th.int64)
        assert np.array_equal(shift_by_start(indices, space, +1).numpy().astype(dtype), values)


def test_box_scale_is_the_identity_for_unbounded_dimensions():
    space = spaces.Box(np.array([1, -np.inf, 0, -1e30, 4]), np.array([5, np.inf, np.inf, 1e30, 4]), dtype=np.float64)
    center, half_range = get_box_scale(space)
    assert (center.tolist(), half_range.tolist()) == ([3, 0, 0, 0, 4], [2, 1, 1, 1, 1])
