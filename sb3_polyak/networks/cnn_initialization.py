"""
Data-dependent initialization of a new CNN from the first images.

Without it the background and large shapes dominate the features, and a small object takes very long to affect them.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from itertools import count
from typing import Any

import torch as th
from torch import nn

from sb3_polyak.config import LearnerConfig
from sb3_polyak.image_resize import ResizingConv2d
from sb3_polyak.networks.gradient_hooks import get_gradient_hooks

PLAIN_LAYERS = (nn.Conv2d, ResizingConv2d, nn.Linear)
RELATIVE_ROUNDING_ERROR = 2 * th.finfo(th.float32).eps
# The square of the gain in SB3's orthogonal initialization of a features extractor
SB3_SQUARED_GAIN = 2


def is_plain_layer(layer: nn.Module) -> bool:
    """Return True if ``layer`` is known to compute ``W x + b``."""
    return type(layer) in PLAIN_LAYERS and dict(layer.named_parameters()).keys() == {"weight", "bias"}


def has_values(tensor: th.Tensor) -> bool:
    """Return True if statistics of ``tensor`` can be computed: it is neither empty nor batched by ``vmap``."""
    return tensor.numel() > 0 and not th._C._functorch.is_batchedtensor(tensor)


def _is_untrained(layer: Any) -> bool:
    """Return True for a plain layer with SB3's orthogonal weights, or with torch's, bounded by 1 / sqrt(fan_in)."""
    if not is_plain_layer(layer):
        return False
    matrix = layer.weight.flatten(1)
    if not layer.bias.any():
        return math.isclose(matrix.square().sum().item(), SB3_SQUARED_GAIN * min(matrix.shape), rel_tol=1e-4)
    bound = (1 + RELATIVE_ROUNDING_ERROR) * matrix.shape[1] ** -0.5
    return max(parameter.abs().max().item() for parameter in layer.parameters()) <= bound


def _compute_batch_std(outputs: th.Tensor) -> float:
    return outputs.var(dim=0, correction=0).mean().sqrt().item()


def _has_batch_variance(outputs: th.Tensor) -> bool:
    if outputs.ndim <= 1 or not has_values(outputs):
        return False
    return _compute_batch_std(outputs) > RELATIVE_ROUNDING_ERROR * outputs.abs().max().item()


def _can_whiten(layer: Any, outputs: th.Tensor, max_fan_in: int) -> bool:
    # The eigendecomposition is cubic in the fan-in
    return outputs.ndim == 4 and getattr(layer, "groups", 0) == 1 and layer.weight[0].numel() <= max_fan_in


def _extract_patches(layer: Any, images: th.Tensor, max_values: int) -> th.Tensor:
    """Return a convolution's input patches, of shape (n_patches, fan_in), subsampled to about ``max_values`` values."""
    fan_in = layer.weight[0].numel()
    # Identity filters, so that the layer applies its own padding, dilation and resizing
    identity = copy(layer)
    identity._parameters = {"weight": th.eye(fan_in).to(images).view(fan_in, *layer.weight.shape[1:]), "bias": None}
    stride = math.ceil(len(images) * identity.forward(images[:1]).numel() / max_values)
    return identity.forward(images[::stride]).movedim(1, -1).reshape(-1, fan_in)


def whiten_filters(filters: th.Tensor, patches: th.Tensor, config: LearnerConfig) -> th.Tensor:
    """Return filters of the same total norm, attenuated along the highest-variance directions of ``patches``."""
    centered = patches - patches.mean(dim=0)
    variances, directions = th.linalg.eigh((centered.T @ centered).double())
    if not variances.mean() > 0:
        return filters
    # Noise is isotropic and image content has low rank, so the median eigenvalue estimates the noise variance
    noise_variance = variances.median().clamp(min=0)
    floor = config.whitening_floor * variances.mean() + config.whitening_noise_margin * noise_variance
    gains = (floor / (variances + floor)).sqrt()
    whitened = filters.flatten(1) @ (directions * gains @ directions.T).to(filters)
    return (whitened * filters.norm() / whitened.norm()).view_as(filters)


@contextmanager
def standardize_cnn(cnn: nn.Module, config: LearnerConfig) -> Iterator[None]:
    """
    Inside the block, a forward pass under ``no_grad`` modifies each layer's weights to standardize its outputs.

    The outputs get a mean of 0 and a standard deviation over the batch of ``config.cnn_initial_std``, and the first
    convolution is also whitened. The product of all gains is at most ``config.cnn_max_gain``, because the first images
    may vary far less than later ones.

    The CNN is not modified if any parameter is frozen, it has a gradient hook, or any layer is already trained.
    """
    layers = [module for module in cnn.modules() if isinstance(module, (nn.Conv2d, nn.Linear))]
    is_trainable = all(parameter.requires_grad for parameter in cnn.parameters()) and not get_gradient_hooks(cnn)
    remaining_gain, call_counter = float(config.cnn_max_gain), count()

    def standardize_layer(layer: Any, args: tuple, kwargs: dict[str, Any], outputs: th.Tensor) -> th.Tensor:
        nonlocal remaining_gain
        is_first = next(call_counter) == 0
        if _has_batch_variance(outputs):
            if is_first and _can_whiten(layer, outputs, config.max_whitened_inputs):
                patches = _extract_patches(layer, [*args, *kwargs.values()][0], config.max_chunk_values)
                layer.weight.copy_(whiten_filters(layer.weight, patches, config))
                outputs = layer.forward(*args, **kwargs)
            means = outputs.movedim(1 if isinstance(layer, nn.Conv2d) else -1, 0).flatten(1).mean(dim=1)
            gain = min(config.cnn_initial_std / _compute_batch_std(outputs), remaining_gain)
            layer.weight.mul_(gain)
            layer.bias.sub_(means).mul_(gain)
            remaining_gain /= gain
        return layer.forward(*args, **kwargs)

    with ExitStack() as hooks:
        for layer in layers if is_trainable and all(map(_is_untrained, layers)) else ():
            hooks.enter_context(layer.register_forward_hook(standardize_layer, prepend=True, with_kwargs=True))
        yield
