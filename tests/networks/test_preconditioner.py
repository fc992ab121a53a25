import pytest
import torch as th
from gymnasium import spaces

from sb3_polyak.config import LearnerConfig
from sb3_polyak.networks.functional_policy import make_functional_policy
from sb3_polyak.networks.preconditioner import Preconditioner
from tests.networks.test_functional_policy import make_policy

CONFIG = LearnerConfig()


def make_preconditioner(standardize=True, has_stats=True):
    network = make_functional_policy(make_policy(action_space=spaces.Box(-1, 5, (2,))), CONFIG, share_cnn=False)
    preconditioner = Preconditioner(network, standardize, CONFIG)
    if standardize and has_stats:
        preconditioner.update_running_stats([th.tensor([0, 100, 7]) + th.tensor([1, 200, 0]) * th.rand(50, 3)], 50)
    return preconditioner


def compute_matrix(preconditioner, method_name="transform_step"):
    identity = th.eye(preconditioner.functional_policy.n_weights, dtype=th.float64)
    return th.stack([getattr(preconditioner, method_name)(column) for column in identity], dim=1)


def test_gradient_transform_is_transpose_of_step_transform():
    preconditioner = make_preconditioner()
    th.testing.assert_close(compute_matrix(preconditioner, "transform_gradient"), compute_matrix(preconditioner).T)


def test_transform_is_identity_without_standardize():
    matrix = compute_matrix(make_preconditioner(standardize=False))
    assert th.equal(matrix, th.eye(len(matrix)))


def test_step_scales_log_std_and_skips_weights_of_constant_input():
    preconditioner = make_preconditioner()
    network = preconditioner.functional_policy
    step = preconditioner.transform_step(th.ones(network.n_weights, dtype=th.float64))
    assert step[network.parameter_slices[network.policy.log_std]].tolist() == pytest.approx([CONFIG.log_std_scale] * 2)
    matrix, _ = network.get_layer_views(step, network.input_layers[0])
    assert matrix.any(dim=0).tolist() == [True, True, False]


def test_loaded_state_restores_transform():
    original, loaded = make_preconditioner(), make_preconditioner(has_stats=False)
    assert not th.equal(compute_matrix(loaded), compute_matrix(original))
    loaded.load_state_dict(original.state_dict())
    assert th.equal(compute_matrix(loaded), compute_matrix(original))
