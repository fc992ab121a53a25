"""The critic's network, as a function of one weight vector."""

import math
from itertools import islice, pairwise

import torch as th
from torch import nn

type Activations = list[tuple[th.Tensor, ...]]
"""What each layer's backward pass reads of its forward pass."""

LAYER_NORM_EPS = nn.LayerNorm(1).eps


class QNetwork:
    """
    Two hidden layers with LayerNorm and SiLU.

    With one vector, an optimizer step, a target update and a snapshot are each a single operation.
    """

    def __init__(self, n_inputs: int, width: int, n_outputs: int):
        self._shapes = [[(m, n), (m,), (m,), (m,)] for n, m in pairwise([n_inputs, width, width])]
        self._shapes.append([(n_outputs, width), (n_outputs,)])
        self._sizes = [math.prod(shape) for shapes in self._shapes for shape in shapes]

    def split_weights(self, weights: th.Tensor) -> list[list[th.Tensor]]:
        """Views by layer: each hidden layer's matrix, bias, gain and shift, then the output matrix and bias."""
        parts = iter(weights.split_with_sizes(self._sizes))
        return [[next(parts).view(shapes[0]), *islice(parts, len(shapes) - 1)] for shapes in self._shapes]

    def make_weights(self, generator: th.Generator) -> th.Tensor:
        """torch's default initialization, but an output of 0."""
        weights = th.zeros(sum(self._sizes))
        for matrix, bias, gain, _ in self.split_weights(weights)[:-1]:
            for tensor in (matrix, bias):
                tensor.uniform_(-1, 1, generator=generator).mul_(matrix.shape[1] ** -0.5)
            gain.fill_(1)
        return weights


def compute_outputs(layers: list[list[th.Tensor]], inputs: th.Tensor) -> tuple[th.Tensor, Activations]:
    """The forward pass. Autograd can differentiate it for ``inputs``."""
    activations: Activations = []
    for matrix, bias, gain, shift in layers[:-1]:
        linear = nn.functional.linear(inputs, matrix, bias)
        normalized, mean, inverse_std = th.native_layer_norm(linear, bias.shape, gain, shift, LAYER_NORM_EPS)
        activations.append((inputs, linear, normalized, mean, inverse_std))
        inputs = nn.functional.silu(normalized)
    return nn.functional.linear(inputs, *layers[-1]), [*activations, (inputs,)]


def backpropagate(
    layers: list[list[th.Tensor]], activations: Activations, gradient: th.Tensor
) -> tuple[th.Tensor, th.Tensor]:
    """
    The backward pass, without autograd, whose bookkeeping would take a third of a training step.

    :param gradient: Of a loss, for the outputs
    :return: Its gradient for the weight vector, and for the outputs of the first linear layer
    """
    parts = [(gradient.T @ activations[-1][0]).view(-1), gradient.sum(dim=0)]
    for index in reversed(range(len(layers) - 1)):
        (inputs, linear, normalized, mean, inverse_std), (_, _, gain, shift) = activations[index], layers[index]
        gradient = th.ops.aten.silu_backward.default(gradient @ layers[index + 1][0], normalized)
        gradient, *norm_parts = th.ops.aten.native_layer_norm_backward.default(
            gradient, linear, gain.shape, mean, inverse_std, gain, shift, (True, True, True)
        )
        parts[:0] = (gradient.T @ inputs).view(-1), gradient.sum(dim=0), *norm_parts
    return th.cat(parts), gradient
