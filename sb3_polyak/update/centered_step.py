"""
Makes an optimizer update a CNN's layers as if their inputs had zero mean.

Pixels and ReLU outputs are non-negative. An ordinary Adam step therefore moves all weights of a unit in the same
direction, which shifts its output on every image by far more than the output varies between images. Units then die,
and the features that the twins' heads were trained on change.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch as th
from torch import nn

from sb3_polyak.networks.cnn_initialization import has_values, is_plain_layer
from sb3_polyak.networks.gradient_hooks import get_gradient_hooks


@contextmanager
def record_input_means(cnn: nn.Module) -> Iterator[dict[Any, th.Tensor]]:
    """Yield a dict that a forward pass fills with each trainable plain layer's mean input, shaped as ``weight[0]``."""
    means = {}

    def record_mean(layer: Any, args: tuple, kwargs: dict[str, Any], outputs: th.Tensor) -> None:
        inputs = [*args, *kwargs.values()][0].detach().to(layer.weight.dtype)
        if not has_values(inputs):
            return
        if isinstance(layer, nn.Conv2d):
            inputs = inputs.mean(dim=(-2, -1), keepdim=True)
        unit_shape = layer.weight.shape[1:]
        means[layer] = inputs.reshape(-1, *inputs.shape[-len(unit_shape) :]).mean(dim=0).expand(unit_shape)

    with ExitStack() as hooks:
        # A gradient hook may freeze some weights or a bias, which centering would modify
        for layer in () if get_gradient_hooks(cnn) else filter(is_plain_layer, cnn.modules()):
            if getattr(layer, "groups", 1) == 1 and all(parameter.requires_grad for parameter in layer.parameters()):
                hooks.enter_context(layer.register_forward_hook(record_mean, with_kwargs=True))
        yield means


@contextmanager
def center_step(means: Mapping[Any, th.Tensor]) -> Iterator[None]:
    """
    Apply an optimizer step inside the block to ``W (x - mean) + b'``, then convert the layer back to ``W x + b``.

    :param means: The result of ``record_input_means``, for layers whose ``grad`` is the ordinary gradient
    """

    def project_mean(layer: Any) -> th.Tensor:
        return layer.weight.data.flatten(1) @ means[layer].flatten()

    old_projections = {layer: project_mean(layer) for layer in means if layer.weight.grad is not None}
    for layer in old_projections:
        layer.weight.grad.addcmul_(layer.bias.grad.view(-1, *[1] * means[layer].ndim), means[layer], value=-1)
    yield
    for layer, old_projection in old_projections.items():
        layer.bias.data += old_projection - project_mean(layer)
