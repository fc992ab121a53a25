import torch as th
from torch import nn

from sb3_polyak.networks.q_network import QNetwork, backpropagate, compute_outputs


def test_forward_and_backward_passes_equal_torch_modules():
    th.manual_seed(0)
    hidden = [layer for size in (3, 8) for layer in (nn.Linear(size, 8), nn.LayerNorm(8), nn.SiLU())]
    module, network = nn.Sequential(*hidden, nn.Linear(8, 2)), QNetwork(3, 8, 2)
    inputs, output_gradient = th.randn(5, 3), th.randn(5, 2)
    weights = network.make_weights(th.Generator().manual_seed(0))
    layers = network.split_weights(weights)
    assert not compute_outputs(layers, inputs)[0].any()
    weights += th.randn_like(weights)
    nn.utils.vector_to_parameters(weights.clone(), module.parameters())

    outputs, activations = compute_outputs(layers, inputs)
    weight_gradient, first_layer_gradient = backpropagate(layers, activations, output_gradient)

    expected_outputs = module(inputs.requires_grad_())
    expected_outputs.backward(output_gradient)
    th.testing.assert_close(outputs, expected_outputs)
    th.testing.assert_close(weight_gradient, nn.utils.parameters_to_vector(p.grad for p in module.parameters()))
    th.testing.assert_close(first_layer_gradient @ layers[0][0], inputs.grad)
