from copy import deepcopy

import pytest
import torch as th
from torch import nn

from sb3_polyak.update.centered_step import center_step, record_input_means


def apply_step(network, inputs, optimizer, is_centered):
    optimizer.zero_grad()
    with record_input_means(network) as means:
        network(inputs).sin().sum().backward()
    with center_step(means if is_centered else {}):
        optimizer.step()


@pytest.mark.parametrize(
    ("make_layer", "shape", "axes"),
    [
        (lambda: nn.Linear(5, 3), (8, 5), (0,)),
        (lambda: nn.Linear(5, 3), (8, 2, 5), (0, 1)),
        (lambda: nn.Conv2d(3, 4, (2, 3), stride=2), (8, 3, 6, 7), (0, 2, 3)),
    ],
)
def test_centered_step_equals_adam_on_centered_inputs(make_layer, shape, axes):
    th.manual_seed(0)
    layer, inputs = make_layer().double(), 3 * th.rand(shape, dtype=th.float64) + th.arange(shape[-1])
    mean, reference = inputs.mean(dim=axes, keepdim=True), deepcopy(layer)
    reference.bias.data = layer(mean.expand(shape)).detach().mean(dim=axes)
    for network, network_inputs, is_centered in [(layer, inputs, True), (reference, inputs - mean, False)]:
        optimizer = th.optim.Adam(network.parameters(), lr=0.05)
        for _ in range(5):
            apply_step(network, network_inputs, optimizer, is_centered)
    assert th.allclose(layer(inputs), reference(inputs - mean))


def test_grouped_bias_free_frozen_and_normalization_layers_are_not_centered():
    th.manual_seed(0)
    layers = [nn.Conv2d(2, 2, 2, groups=2), nn.Conv2d(2, 2, 2, bias=False), nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2)]
    network, inputs = nn.Sequential(*layers), th.rand(4, 2, 5, 5)
    network[2].bias.requires_grad_(False)
    reference = deepcopy(network)
    for module, is_centered in [(network, True), (reference, False)]:
        apply_step(module, inputs, th.optim.Adam(module.parameters()), is_centered)
    assert all(map(th.equal, network.parameters(), reference.parameters()))
