"""An intrinsic reward that is added to the real one, and vanishes as states become familiar."""

from typing import Any

import torch as th

from sb3_polyak.config import LearnerConfig


class NoveltyBonus:
    """
    The elliptical bonus ``sqrt(f.(I + sum f f^T)^-1 f)`` on random Fourier features ``f`` of unit norm.

    It is 1 in an unseen state and about ``1 / sqrt(n)`` in one that resembles ``n`` earlier ones. Its recent mean is
    subtracted, so it does not favor long or short episodes. Tensors are updated in place.
    """

    def __init__(self, n_inputs: int, device: th.device, config: LearnerConfig, generator: th.Generator):
        n_features = config.n_novelty_features
        frequencies = th.logspace(-1, 2, n_features, base=2)
        self._projection = (th.randn(n_inputs, n_features, generator=generator) * frequencies).to(device)
        self._phases = (2 * th.pi * th.rand(n_features, generator=generator)).to(device)
        self._gram = th.eye(n_features, dtype=th.float64, device=device)
        self._whitener, self._mean = self._gram.float(), th.ones((), device=device)
        self._squared_norm = th.full((), float(n_inputs), device=device)

    def compute_features(self, inputs: th.Tensor) -> th.Tensor:
        projected = inputs[:, : len(self._projection)] @ self._projection
        features = th.addcmul(self._phases, projected, self._squared_norm.clamp(min=1).rsqrt()).sin_()
        return features.mul_((2 / len(self._phases)) ** 0.5)

    def compute_bonus(self, inputs: th.Tensor) -> th.Tensor:
        """:param inputs: The critic's standardized inputs, which start with the features"""
        return self._compute_novelty(self.compute_features(inputs)) - self._mean

    def _compute_novelty(self, features: th.Tensor) -> th.Tensor:
        return th.linalg.vector_norm(features @ self._whitener, dim=1)

    def update(self, inputs: th.Tensor, n_steps: int, rate: float) -> None:
        """
        Count a sample of ``n_steps`` new states.

        :param rate: Of the inputs' mean squared norm, which is far below their number if they are sparse
        """
        self._squared_norm.lerp_(inputs[:, : len(self._projection)].square().sum(dim=1).mean(), rate)
        features = self.compute_features(inputs)
        self._gram.addmm_(features.double().T, features.double(), alpha=n_steps / len(inputs))
        identity = th.eye(len(self._gram)).to(self._gram)
        self._whitener.copy_(th.linalg.solve_triangular(th.linalg.cholesky(self._gram).T, identity, upper=True))
        self._mean.copy_(self._compute_novelty(features).mean())

    def state_dict(self) -> dict[str, Any]:
        return {name.lstrip("_"): tensor.clone() for name, tensor in vars(self).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in vars(self).items():
            tensor.copy_(state[name.lstrip("_")])
