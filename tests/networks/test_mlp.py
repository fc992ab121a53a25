import pytest
import torch as th
from torch import nn

from sb3_polyak.networks.mlp import MlpJacobian, compute_activations


def pair_up(tensors):
    return list(zip(tensors[::2], tensors[1::2], strict=True))


@pytest.mark.parametrize("activation_fn", [nn.Tanh, nn.ReLU])
def test_outputs_and_jacobian_products_equal_autograd_on_torch_modules(activation_fn):
    th.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 6), activation_fn(), nn.Linear(6, 4), activation_fn(), nn.Linear(4, 2))
    names, tensors = zip(*module.state_dict().items(), strict=True)
    inputs, gradient, tangents = th.randn(5, 3), th.randn(5, 2), tuple(map(th.randn_like, tensors))

    def run_module(*values):
        return th.func.functional_call(module, dict(zip(names, values, strict=True)), inputs)

    outputs, expected_jvp = th.autograd.functional.jvp(run_module, tensors, tangents)
    _, expected_vjp = th.autograd.functional.vjp(run_module, tensors, gradient)
    jacobian = MlpJacobian(pair_up(tensors), inputs, activation_fn is nn.Tanh)
    th.testing.assert_close(jacobian.outputs, outputs)
    th.testing.assert_close(jacobian.compute_jvp(pair_up(tangents)), expected_jvp)
    th.testing.assert_close(jacobian.compute_vjp(gradient), [part.flatten() for part in expected_vjp])


def test_tanh_is_within_rounding_from_zero_to_saturation():
    magnitudes = th.cat([th.zeros(1), th.logspace(-10, 38, 500)])
    inputs, identity = th.cat([magnitudes, -magnitudes])[:, None], (th.ones(1, 1), th.zeros(1))
    outputs = compute_activations([identity, identity], inputs, is_tanh=True)[-1]
    th.testing.assert_close(outputs, inputs.tanh(), rtol=0, atol=2 * th.finfo(th.float32).eps)
