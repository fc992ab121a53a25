from dataclasses import replace

import pytest
import torch as th
from torch import nn

from sb3_polyak.config import LearnerConfig
from sb3_polyak.networks.cnn_initialization import standardize_cnn, whiten_filters

CONFIG = LearnerConfig()


@pytest.fixture(autouse=True)
def seed_torch():
    th.manual_seed(0)


def make_uniform_images(n_channels):
    return th.rand(64, 1, 1, 1).expand(64, n_channels, 12, 12)


@th.no_grad()
def measure_pixel_sensitivity(layer, config=CONFIG):
    """Standardize `layer`, and return the effect of one pixel relative to that of the image's brightness."""
    images = make_uniform_images(layer.in_channels)
    with standardize_cnn(layer, config):
        layer(images)
    perturbed = images.clone()
    perturbed[:, 0, 6, 6] += 0.5
    batch_std = layer(images).var(dim=0, correction=0).mean().sqrt().item()
    assert batch_std == pytest.approx(config.cnn_initial_std, rel=1e-3)
    return (layer(perturbed) - layer(images)).std() / batch_std


def test_whitening_divides_each_direction_by_its_std():
    stds, rotation = th.tensor([10.0, 1, 0, 0]), th.linalg.qr(th.arange(16.0).view(4, 4).cos() + th.eye(4))[0]
    patches = 7 + th.cat([stds.diag(), -stds.diag()]) @ rotation
    gains = (stds**2 / (stds**2).mean() + CONFIG.whitening_floor) ** -0.5
    expected = (2 * gains / gains.norm()).diag() @ rotation
    assert th.allclose(whiten_filters(rotation, patches, CONFIG), expected, atol=1e-4)


def test_whitening_does_not_attenuate_a_signal_near_the_noise_variance():
    patches, filters = th.randn(5000, 1) + th.randn(5000, 16), th.randn(8, 16)
    assert th.allclose(whiten_filters(filters, patches, CONFIG).sum(dim=1), filters.sum(dim=1), rtol=0.1, atol=0.02)


@pytest.mark.parametrize("kwargs", [{}, {"stride": 2, "dilation": 2, "padding": 2, "padding_mode": "reflect"}])
def test_whitening_increases_the_sensitivity_to_a_single_pixel(kwargs):
    sensitivities = []
    for config in (replace(CONFIG, max_whitened_inputs=0), CONFIG):
        th.manual_seed(0)
        sensitivities.append(measure_pixel_sensitivity(nn.Conv2d(4, 16, 4, **kwargs), config))
    assert sensitivities[1] > 10 * sensitivities[0]


@th.no_grad()
def test_first_layer_in_call_order_is_whitened():
    second, first = layers = nn.ModuleList([nn.Conv2d(8, 8, 2), nn.Conv2d(1, 8, 4)])
    initial_weights = [layer.weight.flatten().clone() for layer in layers]
    with standardize_cnn(layers, CONFIG):
        second(first(make_uniform_images(1)))
    is_rotated = [
        th.cosine_similarity(layer.weight.flatten(), initial_weight, dim=0) < 0.999
        for layer, initial_weight in zip(layers, initial_weights, strict=True)
    ]
    assert is_rotated == [False, True]


def test_grouped_convolution_is_only_centered_and_scaled():
    layer = nn.Conv2d(4, 16, 4, groups=2)
    initial_weight = layer.weight.detach().clone()
    measure_pixel_sensitivity(layer)
    assert th.allclose(layer.weight / layer.weight.norm(), initial_weight / initial_weight.norm())


@th.no_grad()
def test_product_of_gains_is_bounded():
    network = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    initial_norms = th.stack([layer.weight.norm() for layer in network])
    with standardize_cnn(network, replace(CONFIG, cnn_max_gain=3)):
        network(1e-3 * th.randn(64, 4))
    assert (th.stack([layer.weight.norm() for layer in network]) / initial_norms).prod().item() == pytest.approx(3)
