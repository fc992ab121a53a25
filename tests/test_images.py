"""A built-in policy's CNN is trained by the critic, and the twins are heads on it."""

import io
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticCnnPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN

from sb3_polyak.config import LearnerConfig
from sb3_polyak.functional.linear_algebra import compute_refit
from sb3_polyak.networks.initialization import standardize_extractor
from sb3_polyak.networks.preconditioner import make_input_stats
from sb3_polyak.networks.states import States
from sb3_polyak.policies import get_distribution_params
from tests.tasks import (
    IMAGE_SPACE,
    ONE_HOT,
    FunctionCallback,
    Signs,
    compute_accuracy,
    learn_until_accurate,
    make_envs,
    make_image,
    make_pointing_task,
    make_signs_model,
    override_config,
    save_and_load,
)

IMAGE_TASK = {"observation_space": IMAGE_SPACE, "get_observation": make_image}
DICT_TASK = {
    "observation_space": spaces.Dict(image=IMAGE_SPACE, vector=spaces.Box(0, 1e4, (3,))),
    "get_observation": lambda sign: {"image": make_image(sign == 0), "vector": 1e4 * ONE_HOT[sign // 2]},
}


def make_cnn_model(task=IMAGE_TASK, **kwargs):
    return make_signs_model(8, "MultiInputPolicy" if task is DICT_TASK else "CnnPolicy", task=task, **kwargs)


def standardize_encoder(model, images):
    standardize_extractor(model.policy, States(th.as_tensor(images, device=model.device)), model.learner_config)


def get_encoder_weights(policy):
    return th.nn.utils.parameters_to_vector(policy.features_extractor.parameters()).detach()


@th.no_grad()
def compute_logits(policy, task=IMAGE_TASK):
    tensors = [policy.obs_to_tensor(task["get_observation"](sign))[0] for sign in range(3)]
    return th.cat([get_distribution_params(policy.get_distribution(tensor)) for tensor in tensors])


@pytest.mark.parametrize("task", [IMAGE_TASK, DICT_TASK], ids=["image", "dict"])
def test_heads_on_shared_features_equal_the_whole_policies(task):
    model = make_cnn_model(task).learn(512)
    twins, states = model._learner.twins, model.replay_buffer.get_states(th.arange(8, device=model.device))
    network = twins.functional_policy
    assert network.shares_extractor
    for index, twin in enumerate(model.twins):
        with th.no_grad():
            expected = twin.get_distribution(states.observations).distribution.probs
        logits = network.compute_outputs(twins.get_weights(index), network.encode(states))
        th.testing.assert_close(logits.softmax(dim=1), expected, atol=1e-4, rtol=0)
    assert th.equal(*map(get_encoder_weights, model.twins))


def test_leader_outputs_barely_change_when_the_encoder_is_updated():
    model, seen = make_cnn_model().learn(512), []
    before = get_encoder_weights(model.policy)
    callback = FunctionCallback(on_rollout_end=lambda _: seen.extend(map(compute_logits, model.twins)))
    model.learn(256, callback, reset_num_timesteps=False)
    assert not th.equal(get_encoder_weights(model.policy), before)
    assert compute_logits(model.policy) == pytest.approx(seen[model.twins.index(model.policy)], abs=0.01)


def refit(old_inputs, new_inputs, matrix, ridge=LearnerConfig.refit_ridge):
    """Return the changes of the matrix and of the bias, as arrays."""
    return [
        change.numpy() for change in compute_refit(*map(th.as_tensor, (old_inputs, new_inputs, matrix)), ridge, 100)
    ]


def test_refit_compensates_for_a_linear_change_of_the_inputs():
    rng = np.random.default_rng(0)
    before, matrix = rng.normal(size=(200, 6)), rng.normal(size=(3, 6))
    after = before.copy()
    after[:, :4] = before[:, :4] @ (np.eye(4) + 0.2 * rng.normal(size=(4, 4))) + 5
    matrix_change, bias_change = refit(before, after, matrix, ridge=1e-9)
    assert after @ (matrix + matrix_change).T + bias_change == pytest.approx(before @ matrix.T, abs=1e-6)
    assert not matrix_change[:, 4:].any()


def test_refit_to_noisy_inputs_does_not_grow_the_matrix():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(3, 64))
    norm = np.linalg.norm(matrix)
    for _ in range(300):
        before = rng.normal(size=(64, 64))
        matrix += refit(before, before + 0.1 * rng.normal(size=(64, 64)), matrix)[0]
    assert np.linalg.norm(matrix) == pytest.approx(norm, rel=0.1)


def test_refit_stays_bounded_when_the_input_variance_vanishes_and_returns():
    rng = np.random.default_rng(0)
    before, matrix = 1 + rng.normal(size=(20, 30)), rng.normal(size=(3, 30))
    for std in [1e-6, 1] * 20:
        after = 1 + std * rng.normal(size=(20, 30))
        matrix, before = matrix + refit(before, after, matrix)[0], after
    assert np.abs(matrix).max() < 101


def test_nearly_constant_feature_is_not_scaled_up():
    network = make_cnn_model()._learner.twins.functional_policy
    [layer] = network.input_layers
    features = np.random.default_rng(0).normal(size=(100, layer.in_features))
    features[:, 0] *= 1e-5
    stats = make_input_stats(network, layer, LearnerConfig())
    stats.update(th.as_tensor(features).to(layer.weight), len(features))
    assert stats.inverse_scale.cpu().numpy() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("seed", range(2))
def test_image_and_vector_are_learned_together(seed):
    assert learn_until_accurate(make_cnn_model(DICT_TASK, seed=seed), DICT_TASK) == 1


@pytest.mark.slow
def test_box_actions_are_learned_from_images():
    task = IMAGE_TASK | make_pointing_task()
    assert compute_accuracy(make_cnn_model(task).learn(3000), Signs(**task)) > 0.9


def make_small_object_image(sign):
    """Return an image of a 2x2 object on a bright, static background."""
    image = np.full((36, 36, 1), 120, np.uint8)
    image[:4], image[16:18, 8 + 8 * sign : 10 + 8 * sign] = 240, 150
    return image


def test_small_object_on_a_static_background_is_learned():
    task = IMAGE_TASK | {"get_observation": make_small_object_image}
    assert learn_until_accurate(make_cnn_model(task), task) == 1


@pytest.mark.parametrize("ortho_init", [True, False])
def test_new_cnn_is_centered_and_scaled_on_the_first_images(ortho_init, monkeypatch):
    if not ortho_init:
        # Once whitened, torch's smaller first weights need more gain than the bound gives
        override_config(monkeypatch, cnn_max_gain=np.inf)
    model = make_cnn_model(policy_kwargs={"ortho_init": ortho_init})
    images = np.array([make_image(sign) for sign in range(3)]).reshape(3, 1, 36, 36)
    standardize_encoder(model, images)
    extractor, values = model.policy.features_extractor, th.as_tensor(images / 255).float().to(model.device)
    for layer in [*extractor.cnn, *extractor.linear]:
        values = layer(values).detach()
        if hasattr(layer, "weight"):
            assert values.transpose(0, 1).flatten(1).mean(dim=1).abs().max() < 1e-5
            assert values.var(dim=0, correction=0).mean().sqrt().item() == pytest.approx(
                model.learner_config.cnn_initial_std, rel=1e-3
            )


def test_identical_images_leave_a_new_cnn_unchanged():
    model = make_cnn_model()
    before = get_encoder_weights(model.policy)
    standardize_encoder(model, np.array([make_image(0)] * 9).reshape(9, 1, 36, 36))
    assert th.equal(get_encoder_weights(model.policy), before)


def test_gain_is_bounded_on_nearly_identical_images():
    model, images = make_cnn_model(), np.full((64, 1, 36, 36), 100, np.uint8)
    images[0, 0, 18, 18] += 1
    matrices = [parameter for parameter in model.policy.features_extractor.parameters() if parameter.ndim > 1]
    before = [parameter.norm().item() for parameter in matrices]
    standardize_encoder(model, images)
    assert np.prod([parameter.norm().item() for parameter in matrices]) / np.prod(before) == pytest.approx(
        model.learner_config.cnn_max_gain, rel=1e-3
    )


@pytest.mark.parametrize("edit", ["trained", "one kernel"])
def test_user_cnn_weights_are_not_standardized(edit):
    model, seen = make_cnn_model(), []
    extractor = model.policy.features_extractor
    if edit == "trained":
        extractor.load_state_dict(make_cnn_model().learn(256).policy.features_extractor.state_dict())
    else:
        extractor.cnn[0].weight.data[0] = 1
    before = get_encoder_weights(model.policy)
    model.learn(256, FunctionCallback(on_rollout_end=lambda _: seen.append(get_encoder_weights(model.policy))))
    assert th.equal(seen[0], before)


def test_frozen_encoder_is_unchanged():
    model = make_cnn_model()
    before = get_encoder_weights(model.policy)
    model.policy.features_extractor.requires_grad_(False)
    assert th.equal(get_encoder_weights(model.learn(600).policy), before)
    assert model.policy.action_net.weight.any()


def test_pretrained_encoder_is_frozen_at_the_start_of_the_warmup():
    model, other = make_cnn_model(), PPO("CnnPolicy", make_envs(Signs, 1, **IMAGE_TASK), seed=1).policy
    model.policy.load_state_dict(other.state_dict())
    assert th.equal(get_encoder_weights(model.learn(600).policy), get_encoder_weights(other))


class Subclass(ActorCriticCnnPolicy):
    pass


@pytest.mark.parametrize("when", ["on_step", "on_rollout_end"])
@pytest.mark.parametrize("policy_class", [ActorCriticCnnPolicy, Subclass])
def test_policy_can_be_assigned_during_a_rollout(policy_class, when):
    settings = {"features_extractor_kwargs": {"features_dim": 16}}
    model = make_cnn_model(policy_kwargs=settings if policy_class is Subclass else None)
    policy = policy_class(model.observation_space, model.action_space, lambda _: 0.0, **settings)
    model.learn(256, FunctionCallback(**{when: lambda _: setattr(model, "policy", policy)}))
    model = save_and_load(model, env=make_envs(Signs, 8, **IMAGE_TASK)).learn(256)
    assert compute_logits(model.policy) == pytest.approx(compute_logits(policy), abs=1e-5)


def test_encoder_layers_can_be_replaced(monkeypatch):
    override_config(monkeypatch, warmup_steps=100)
    model = make_cnn_model().learn(256)
    cnn = model.policy.features_extractor.cnn
    cnn[0], cnn[2] = th.nn.Conv2d(1, 40, 8, 4), th.nn.Conv2d(40, 64, 4, 2)
    before = cnn[0].weight.detach().clone()
    model.learn(512)
    assert not th.equal(cnn[0].weight, before)


def test_gradient_hook_freezes_part_of_the_encoder():
    model = make_cnn_model().learn(256)
    first, _, second, *_ = model.policy.features_extractor.cnn
    first.weight.register_hook(th.zeros_like)
    frozen, trainable = first.weight.detach().clone(), second.weight.detach().clone()
    model.learn(256)
    assert th.equal(first.weight, frozen) and not th.equal(second.weight, trainable)


def test_convolution_can_read_a_flat_observation():
    class BoardExtractor(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 8)
            self.layers = th.nn.Sequential(th.nn.Conv2d(1, 8, (1, 3)), th.nn.Flatten())

        def forward(self, observations):
            return self.layers(observations.view(-1, 1, 1, 3))

    assert (
        compute_accuracy(
            make_signs_model(policy_kwargs={"features_extractor_class": BoardExtractor}).learn(2000), Signs()
        )
        == 1
    )


def forward_in_bfloat16(extractor, images):
    with th.autocast(images.device.type, th.bfloat16):
        return NatureCNN.forward(extractor, images).float()


def forward_with_empty_batch(extractor, images):
    return th.cat([NatureCNN.forward(extractor, batch) for batch in (images, images[:0])])


def forward_under_vmap(extractor, images):
    return th.vmap(partial(NatureCNN.forward, extractor))(images[:, None])[:, 0]


@pytest.mark.parametrize(
    "forward", [pytest.param(forward_in_bfloat16, marks=pytest.mark.slow), forward_with_empty_batch, forward_under_vmap]
)
def test_extractor_can_use_autocast_empty_batches_and_vmap(forward):
    settings = {
        "features_extractor_class": type("Extractor", (NatureCNN,), {"forward": forward}),
        "features_extractor_kwargs": {"features_dim": 32},
    }
    assert learn_until_accurate(make_cnn_model(policy_kwargs=settings), IMAGE_TASK) == 1


def test_memory_format_does_not_change_the_encoder_update():
    def compute_update(layout):
        model = save_and_load(trained, env=make_envs(Signs, 8, **IMAGE_TASK))
        model.set_random_seed(0)
        model.policy.features_extractor.to(memory_format=layout)
        return (
            model.learn(256).policy.features_extractor.cnn[2].weight - trained.policy.features_extractor.cnn[2].weight
        )

    trained = make_cnn_model().learn(256)
    assert (
        th.cosine_similarity(
            compute_update(th.contiguous_format).flatten(), compute_update(th.channels_last).flatten(), dim=0
        )
        > 0.99
    )


def test_set_parameters_takes_the_leader_encoder_from_twins_with_separate_cnns():
    model, source = make_cnn_model(), make_cnn_model(estimator="gpomdp", n_episodes=2)
    source.follower.features_extractor.cnn[0].weight.data += 1
    model.set_parameters(source.get_parameters())
    assert th.equal(get_encoder_weights(model.policy), get_encoder_weights(source.policy))


def test_checkpoint_is_at_most_three_times_as_large_as_that_of_ppo():
    files = io.BytesIO(), io.BytesIO()
    make_cnn_model().learn(1500).save(files[0])
    PPO("CnnPolicy", make_envs(Signs, 8, **IMAGE_TASK), n_steps=8, n_epochs=1).learn(64).save(files[1])
    assert files[0].tell() < 3 * files[1].tell()
