"""torch's fused Adam without an optimizer object, whose bookkeeping costs more than a small network's step."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch as th

TORCH_DEFAULTS = inspect.signature(th.optim.Adam).parameters


class Adam:
    """
    Moments for named tensors. They are updated in place, on the tensors' device.

    :param betas: As in ``torch.optim.Adam``
    """

    def __init__(self, tensors: Mapping[str, th.Tensor], betas: tuple[float, float]):
        self._tensors, self._betas, self._eps = dict(tensors), betas, TORCH_DEFAULTS["eps"].default
        self.moments = {
            name: [th.zeros_like(tensor), th.zeros_like(tensor), th.zeros((), device=tensor.device)]
            for name, tensor in tensors.items()
        }
        """For each tensor, the averages of the gradient and of its square, and the step count."""

    def step(self, gradients: Mapping[str, th.Tensor], learning_rate: th.Tensor | float) -> None:
        """Descend along the gradients, which may be those of only some tensors."""
        tensors = [self._tensors[name].data for name in gradients]
        for tensor, name in zip(tensors, gradients, strict=True):
            # The fused kernel pairs entries by their position in memory, and the user may change a tensor's layout
            if self.moments[name][0].stride() != tensor.stride():
                self.moments[name][:2] = [th.empty_like(tensor).copy_(moment) for moment in self.moments[name][:2]]
        aligned = [
            gradient if gradient.stride() == tensor.stride() else th.empty_like(tensor).copy_(gradient)
            for gradient, tensor in zip(gradients.values(), tensors, strict=True)
        ]
        means, squares, counts = map(list, zip(*(self.moments[name] for name in gradients), strict=True))
        th._foreach_add_(counts, 1)
        options: dict[str, Any] = {"eps": self._eps, "weight_decay": 0, "amsgrad": False, "maximize": False}
        options["beta1"], options["beta2"] = self._betas
        th._fused_adam_(tensors, aligned, means, squares, [], counts, lr=learning_rate, **options)

    def state_dict(self) -> dict[str, Any]:
        return {name: [moment.clone() for moment in moments] for name, moments in self.moments.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The moments of a tensor whose shape has changed stay as they are."""
        for name, moments in self.moments.items():
            if name in state and state[name][0].shape == moments[0].shape:
                for moment, saved in zip(moments, state[name], strict=True):
                    moment.copy_(saved)


class AdamDirection:
    """Adam's step of ascent at a learning rate of 1, for a vector whose size may change."""

    def __init__(self) -> None:
        self._state: dict[str, Any] = {}

    def update(self, gradient: th.Tensor) -> th.Tensor:
        """Add a gradient to the moments, and return the step."""
        position = th.zeros_like(gradient)
        optimizer = Adam({"position": position}, TORCH_DEFAULTS["betas"].default)
        optimizer.load_state_dict(self._state)
        optimizer.step({"position": gradient}, 1.0)
        self._state = optimizer.moments
        return -position

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state
