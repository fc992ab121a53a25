"""
Resizes images so that every pixel is in the receptive field of SB3's ``NatureCNN``.

Its strides cover heights and widths of 36, 44, 52 and so on. For any other size it ignores up to seven of the last
rows and columns, which is where many games draw the player.
"""

from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from torch import nn

from sb3_polyak.spaces import MIN_CNN_IMAGE_SIZE

# The product of the strides of NatureCNN's layers
CNN_STRIDE = 8


def compute_covered_size(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the height and width of the region that ``NatureCNN`` reads in a channels-first image of ``shape``."""
    return tuple(length - (length - MIN_CNN_IMAGE_SIZE) % CNN_STRIDE for length in shape[1:])


class ResizingConv2d(nn.Conv2d):
    """
    A first layer that resizes images to the region that the CNN reads, so that all weights keep SB3's shapes.

    Weights are only valid for the preprocessing that they were trained with. The state dict therefore has the extra
    key ``shrinks_images``, which makes SB3's own CNN reject it. After loading a state dict without that key, such as
    PPO's or an older file's, the layer does not resize.

    :param layer: The convolution whose hyperparameters to copy
    :param size: The height and width to resize to
    """

    shrinks_images: th.Tensor | None

    def __init__(self, layer: Any, size: tuple[int, ...]):
        super().__init__(layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride)
        self.size = size
        self.register_buffer("shrinks_images", th.ones(()))

    def forward(self, images: th.Tensor) -> th.Tensor:
        if self.shrinks_images is not None:
            images = nn.functional.interpolate(images, self.size, mode="bilinear")
        return super().forward(images)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if getattr(state_dict.get(f"{prefix}weight"), "shape", None) == self.weight.shape:
            self.shrinks_images = self.weight.new_ones(()) if f"{prefix}shrinks_images" in state_dict else None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def enable_image_resizing(extractor: nn.Module) -> None:
    """Add resizing to a new features extractor of SB3's. A user's class, which may be pretrained, is not modified."""
    if type(extractor) is CombinedExtractor:
        for part_extractor in extractor.extractors.values():
            enable_image_resizing(part_extractor)
    elif type(extractor) is NatureCNN:
        shape = extractor._observation_space.shape or ()
        if (size := compute_covered_size(shape)) != shape[1:]:
            extractor.cnn[0] = ResizingConv2d(extractor.cnn[0], size)
