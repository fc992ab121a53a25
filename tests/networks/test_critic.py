import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_polyak.config import LearnerConfig
from sb3_polyak.networks.critic import Critic, CriticConfig, compute_critic_config
from sb3_polyak.networks.encoder import Encoder
from sb3_polyak.networks.functional_policy import make_functional_policy
from sb3_polyak.networks.states import States
from tests.networks.test_functional_policy import make_policy

CONFIG = LearnerConfig()
N_STATES = 12
parametrize_action_spaces = pytest.mark.parametrize(
    "action_space", [spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 5, (2,))], ids=["MultiDiscrete", "Box"]
)


def update_popart(critic, mean, std):
    critic.update_popart(*th.tensor([mean, std**2, 1e-12], dtype=th.float64))


def make_critic(action_space):
    """Return a critic with random weights, and a function that returns its action values and state values."""
    network = make_functional_policy(make_policy(action_space=action_space), CONFIG, share_cnn=False)
    critic, head = Critic(Encoder(network), network.head, 16, CONFIG, th.Generator().manual_seed(0)), network.head
    states = States(th.randn(N_STATES, 3), context=th.randint(9, (N_STATES, 2)))
    params, noise = th.randn(N_STATES, head.n_params), head.sample_noise(N_STATES, np.random.default_rng(0))
    actions = th.as_tensor(head.sample_actions(params.numpy(), noise, np.float32(1)))
    critic.update_running_stats(states, actions, N_STATES)
    update_popart(critic, 3.0, 2.0)
    for weights in (critic.online_weights, critic.target_weights):
        weights += 0.01 * CONFIG.max_output_norm * th.randn_like(weights)

    def predict_values():
        inputs = critic.compute_inputs(states)
        has_unknown_mask = None if isinstance(action_space, spaces.Box) else th.arange(N_STATES) % 2 == 0
        state_values = critic.compute_state_values(inputs, params, has_unknown_mask=has_unknown_mask)
        return th.stack([critic.compute_action_values(inputs, actions), state_values])

    return critic, predict_values


@parametrize_action_spaces
@pytest.mark.parametrize(("mean", "std"), [(-40.0, 100.0), (3.0, 0.1), (1e3, 1.0)])
def test_popart_preserves_predictions_of_target_and_online_networks(action_space, mean, std):
    (critic, predict_values), (online_critic, predict_online_values) = (make_critic(action_space) for _ in range(2))
    online_critic.target_weights.copy_(online_critic.online_weights)
    assert (critic.mean, critic.scale) == (3, 2)
    expected, expected_online = predict_values(), predict_online_values()
    assert expected.std(dim=1).min() > 0.01
    update_popart(critic, mean, std)
    update_popart(online_critic, mean, std)
    online_critic.target_weights.copy_(online_critic.online_weights)
    assert critic.mean.item() == pytest.approx(3 + CONFIG.popart_rate * (mean - 3))
    assert critic.scale != 2
    th.testing.assert_close(predict_values(), expected, rtol=0, atol=1e-3)
    th.testing.assert_close(predict_online_values(), expected_online, rtol=0, atol=1e-3)


@parametrize_action_spaces
def test_popart_bounds_output_weights_when_target_variance_vanishes(action_space):
    critic, _ = make_critic(action_space)
    for _ in range(int(20 / CONFIG.popart_rate)):
        update_popart(critic, 3.0, 0.0)
    matrix = critic.network.split_weights(critic.online_weights)[-1][0][1 : critic.n_value_outputs]
    assert matrix.norm(dim=1).max().item() == pytest.approx(CONFIG.max_output_norm, rel=1e-4)


def test_critic_config_is_smooth_in_task_size():
    sizes = np.unique(np.geomspace(1, 1e6, 2000).astype(int))
    values = np.array([compute_critic_config(size, None, CONFIG) for size in sizes.tolist()])
    # No field changes faster than the square of the size, apart from rounding
    is_rounded = np.isin(CriticConfig._fields, ["width", "batch_size"])
    max_changes = 2 * values[:-1] * np.diff(np.log(sizes))[:, None] + CONFIG.sequence_length * is_rounded
    assert (np.abs(np.diff(values, axis=0)) <= max_changes).all()
    assert values.min() > 0
    assert not (values[:, is_rounded] % CONFIG.sequence_length).any()


def test_critic_config_of_large_task_approaches_configured_limits():
    critic_config = compute_critic_config(10**9, None, CONFIG)
    assert critic_config.width == pytest.approx(CONFIG.critic_width, abs=CONFIG.sequence_length / 2)
    assert critic_config.replay_ratio == pytest.approx(CONFIG.large_task_factor * CONFIG.replay_ratio)
