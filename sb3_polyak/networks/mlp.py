"""SB3's MLP and its derivatives for the weights. Through autograd, a Fisher product takes about twice as long."""

from collections.abc import Sequence

import torch as th
from torch import nn

type Layers = Sequence[tuple[th.Tensor, th.Tensor]]
"""The matrix and the bias of each linear layer."""


def compute_activations(layers: Layers, inputs: th.Tensor, is_tanh: bool) -> list[th.Tensor]:
    """
    The inputs of each layer, then the outputs of the last. Autograd can differentiate them.

    :param is_tanh: Whether the activation function is tanh, or ReLU
    """
    activations = [inputs]
    for matrix, bias in layers[:-1]:
        if is_tanh:
            # tanh(x) = 1 - 2 sigmoid(-2x). On some processors, torch's tanh takes four times as long as its sigmoid.
            sigmoid = th.addmm(bias, activations[-1], matrix.T, beta=-2, alpha=-2).sigmoid_()
            activations.append(th.rsub(sigmoid, 1, alpha=2))
        else:
            activations.append(nn.functional.linear(activations[-1], matrix, bias).relu_())
    return [*activations, nn.functional.linear(activations[-1], *layers[-1])]


class MlpJacobian:
    """Products with the Jacobian ``J`` of the outputs for the weights. The arguments are ``compute_activations``'s."""

    def __init__(self, layers: Layers, inputs: th.Tensor, is_tanh: bool):
        *self._inputs, self.outputs = compute_activations(layers, inputs, is_tanh)
        self._matrices = [matrix for matrix, _ in layers]
        self._derivatives = [1 - hidden.square() if is_tanh else hidden.sign() for hidden in self._inputs[1:]]

    def compute_jvp(self, tangents: Layers) -> th.Tensor:
        """``J v``: the change of the outputs for the change ``tangents`` of the layers."""
        change = nn.functional.linear(self._inputs[0], *tangents[0])
        for index, derivative in enumerate(self._derivatives, start=1):
            direct_change = nn.functional.linear(self._inputs[index], *tangents[index])
            change = direct_change.addmm_(change.mul_(derivative), self._matrices[index].T)
        return change

    def compute_vjp(self, gradient: th.Tensor) -> list[th.Tensor]:
        """``J^T u``: the flat gradient for each matrix and bias, from the ``gradient`` for the outputs."""
        parts: list[th.Tensor] = []
        for index in reversed(range(len(self._matrices))):
            parts[:0] = (gradient.T @ self._inputs[index]).view(-1), gradient.sum(dim=0)
            if index:
                gradient = (gradient @ self._matrices[index]).mul_(self._derivatives[index - 1])
        return parts
