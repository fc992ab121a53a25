"""SB3's CNN skips the last rows and columns of most sizes. `CnnPolicy` reads them, and still loads PPO's weights."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticCnnPolicy
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_polyak.image_resize import compute_covered_size
from sb3_polyak.policies import CnnPolicy, MultiInputPolicy
from tests.tasks import (
    EDGE_IMAGE_TASK,
    Signs,
    compute_accuracy,
    learn_until_accurate,
    make_signs_model,
    save_and_load,
)


def make_policy(size, policy_class=CnnPolicy, **kwargs):
    return policy_class(spaces.Box(0, 255, (1, *size), np.uint8), spaces.Discrete(3), lambda _: 0.0, **kwargs)


def compute_read_mask(extractor, size):
    """Return the mask of the pixels with a gradient. All weights are made positive, so no ReLU hides one."""
    for parameter in extractor.parameters():
        parameter.data.fill_(0.01)
    image = th.ones(1, 1, *size, requires_grad=True)
    extractor(image).sum().backward()
    return image.grad[0, 0] > 0


@pytest.mark.parametrize("size", [(36, 43), (37, 44), (40, 40), (64, 96), (84, 84), (210, 160)])
def test_every_pixel_is_read_where_sb3_skips_some(size):
    builtin = compute_read_mask(make_policy(size, ActorCriticCnnPolicy).features_extractor, size)
    assert (builtin[:, 0].sum(), builtin[0].sum()) == compute_covered_size((1, *size))
    assert compute_read_mask(make_policy(size).features_extractor, size).all()


def test_every_pixel_is_read_in_a_dict_and_in_a_second_extractor():
    space = spaces.Dict(image=spaces.Box(0, 255, (1, 40, 40), np.uint8), vector=spaces.Box(0, 1, (2,)))
    policy = MultiInputPolicy(space, spaces.Discrete(3), lambda _: 0.0, share_features_extractor=False)
    for extractor in (policy.pi_features_extractor, policy.vf_features_extractor):
        assert compute_read_mask(extractor.extractors["image"], (40, 40)).all()


@pytest.mark.parametrize("shared", [True, False])
def test_signal_in_the_last_rows_is_learned(shared):
    settings = {"share_features_extractor": shared, "features_extractor_kwargs": {"features_dim": 32}}
    model = make_signs_model(8, "CnnPolicy", task=EDGE_IMAGE_TASK, policy_kwargs=settings)
    learn_until_accurate(model, EDGE_IMAGE_TASK)
    assert compute_accuracy(save_and_load(model), Signs(**EDGE_IMAGE_TASK)) == 1


@th.no_grad()
def have_equal_logits(first, second):
    images = th.randint(256, (4, *first.observation_space.shape), generator=th.Generator().manual_seed(0))
    return th.equal(
        *(policy.get_distribution(images.to(policy.device)).distribution.logits for policy in (first, second))
    )


def test_ppo_weights_act_identically_and_load_back_into_ppo():
    ppo = PPO("CnnPolicy", Signs(**EDGE_IMAGE_TASK), seed=1).policy
    model = make_signs_model(8, "CnnPolicy", task=EDGE_IMAGE_TASK)
    model.policy.load_state_dict(ppo.state_dict())
    model = save_and_load(model.learn(256))
    assert have_equal_logits(model.policy, ppo)
    ppo.load_state_dict(model.follower.state_dict())
    assert have_equal_logits(model.follower, ppo)


def test_ppo_rejects_resizing_weights_unless_it_uses_this_cnn_policy():
    policy = make_signs_model(8, "CnnPolicy", task=EDGE_IMAGE_TASK).learn(256).policy
    with pytest.raises(RuntimeError, match="shrinks"):
        PPO("CnnPolicy", Signs(**EDGE_IMAGE_TASK)).policy.load_state_dict(policy.state_dict())
    ppo = PPO(CnnPolicy, Signs(**EDGE_IMAGE_TASK), n_steps=64)
    ppo.policy.load_state_dict(policy.state_dict())
    assert have_equal_logits(ppo.policy, policy)
    assert not have_equal_logits(ppo.learn(64).policy, policy)


def test_state_dict_is_unchanged_if_sb3_reads_every_pixel():
    assert make_policy((44, 84)).state_dict().keys() == make_policy((44, 84), ActorCriticCnnPolicy).state_dict().keys()


def test_resizing_follows_only_the_first_layer_weights():
    policy, builtin = make_policy((40, 40)), make_policy((40, 40), ActorCriticCnnPolicy)
    own = policy.state_dict()
    policy.load_state_dict({"action_net.bias": th.ones(3)}, strict=False)
    assert policy.state_dict().keys() == own.keys()
    policy.features_extractor.cnn.load_state_dict(builtin.features_extractor.cnn.state_dict())
    assert policy.state_dict().keys() == builtin.state_dict().keys()
    policy.load_state_dict(own)
    assert compute_read_mask(policy.features_extractor, (40, 40)).all()


def test_custom_extractor_is_not_modified():
    class Pretrained(NatureCNN):
        def __init__(self, space):
            super().__init__(space)
            self.first = self.cnn[0]

    extractor = make_policy((40, 40), features_extractor_class=Pretrained).features_extractor
    assert extractor.cnn[0] is extractor.first


def test_failed_load_leaves_resizing_enabled():
    policy = make_policy((40, 40))
    other_channels = NatureCNN(spaces.Box(0, 255, (3, 40, 40), np.uint8))
    with pytest.raises(RuntimeError, match="size mismatch"):
        policy.features_extractor.load_state_dict(other_channels.state_dict())
    assert compute_read_mask(policy.features_extractor, (40, 40)).all()
