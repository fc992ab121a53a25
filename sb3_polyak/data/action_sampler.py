"""Sampling an action in every environment, each from the twin that is assigned to it."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_polyak.action_layout import ILLEGAL_LOGIT
from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.correlated_noise import CorrelatedNoise
from sb3_polyak.networks.functional_policy import MlpFunctionalPolicy
from sb3_polyak.networks.numpy_policy import NumpyMlpPolicy
from sb3_polyak.networks.states import States
from sb3_polyak.networks.twin_policies import TwinPolicies
from sb3_polyak.threads import MAX_SINGLE_THREAD_PRODUCT, limit_threads


@th.no_grad()
def reset_sde_noise(policy: ActorCriticPolicy) -> None:
    """Fit the noise of ``predict`` to the present stds. SB3's ``reset_noise`` would draw from torch's generator."""
    sde = policy.action_dist
    if not isinstance(sde, StateDependentNoiseDistribution):
        return
    std = sde.get_std(policy.log_std)
    # The noise follows from the weights alone, so that a loaded model explores as the saved one did
    seed = zlib.crc32(std.cpu().numpy().tobytes())
    sde.exploration_mat = std * th.as_tensor(np.random.default_rng(seed).standard_normal(tuple(std.shape))).to(std)
    sde.exploration_matrices = sde.exploration_mat[None]
    # SB3's has a graph, with which the policy could not be copied
    sde.weights_dist = th.distributions.Normal(0 * std, std, validate_args=False)


class ActionSampler:
    """Draws from the model's own generator, so that nothing else in the program can change a run."""

    def __init__(self, twins: TwinPolicies, config: LearnerConfig, rng: np.random.Generator):
        self._twins, self._rng = twins, rng
        self.noise = CorrelatedNoise(config, rng)
        self.sde_noise: np.ndarray | None = None

    def load_weights(self) -> None:
        """Act with the twins' present weights from now on."""
        network, indices = self._twins.functional_policy, range(self._twins.n_policies)
        self._network, self._tensors = network, [self._twins.get_tensors(index) for index in indices]
        self._host_policies = []
        if isinstance(network, MlpFunctionalPolicy):
            host_weights = (self._twins.get_weights(index).cpu() for index in indices)
            self._host_policies = [NumpyMlpPolicy(network, network.split_weights(w)) for w in host_weights]
        self._sde = network.policy.action_dist if getattr(network.policy, "use_sde", False) else None

    def assign_policies(self, policy_indices: np.ndarray) -> None:
        """:param policy_indices: The twin that acts in each environment from now on"""
        groups = [(index, (policy_indices == index).nonzero()[0]) for index in range(self._twins.n_policies)]
        self._groups = [(index, env_indices) for index, env_indices in groups if len(env_indices)]
        self._env_order = np.concatenate([env_indices for _, env_indices in groups]).argsort()

    def _gather(self, compute: Callable[[int, np.ndarray], np.ndarray]) -> np.ndarray:
        """Join ``compute(policy_index, env_indices)`` over the twins, in the order of the environments."""
        if len(self._groups) == 1:
            return compute(*self._groups[0])
        return np.concatenate([compute(*group) for group in self._groups]).take(self._env_order, axis=0)

    def _encode(self, observations: np.ndarray) -> States:
        return self._network.encode(States(self._network.format.to_tensor(observations, self._network.device)))

    @th.no_grad()
    def _run_module(self, states: States, index: int, env_indices: np.ndarray) -> np.ndarray:
        return self._network.forward(self._tensors[index], states[th.from_numpy(env_indices)]).float().cpu().numpy()

    def _compute_params(self, observations: np.ndarray) -> np.ndarray:
        network = self._network
        self.states = self._encode(observations) if network.shares_extractor or not self._host_policies else None
        if self.states is None:
            inputs = network.format.flatten(observations, network.policy.normalize_images)
        elif self._host_policies and self.states.features is not None:
            inputs = self.states.features.float().cpu().numpy()
        else:
            return self._gather(partial(self._run_module, self.states))
        return self._gather(lambda index, envs: self._host_policies[index].compute_params(inputs.take(envs, axis=0)))

    def sample(
        self, observations: np.ndarray, masks: np.ndarray | None, resets_sde: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """
        One raw action per environment. Their distributions' parameters are left in ``params``.

        :param resets_sde: With gSDE, tells whether each environment draws new noise
        """
        if len(observations) * self._network.n_weights < MAX_SINGLE_THREAD_PRODUCT and self._host_policies:
            params = self._compute_params(observations)
        elif self._sde is not None:
            return self._sample_with_sde(observations, resets_sde())
        else:
            with limit_threads(self._network.n_weights):
                params = self._compute_params(observations)
        self.params = params if masks is None else np.where(masks, params, ILLEGAL_LOGIT)
        head = self._network.head
        return head.sample_actions(self.params, self.noise.sample(head), self.noise.scales)

    @th.no_grad()
    def _sample_with_sde(self, observations: np.ndarray, resets: np.ndarray) -> np.ndarray:
        network, states = self._network, self._encode(observations)
        sde: Any = self._sde
        shape = (len(observations), *sde.exploration_mat.shape)
        if self.sde_noise is None or self.sde_noise.shape != shape:
            self.sde_noise = self._rng.standard_normal(shape)
        noise = self.sde_noise
        noise[resets] = self._rng.standard_normal((resets.sum(), *shape[1:]))

        def compute_params_and_offsets(index: int, env_indices: np.ndarray) -> np.ndarray:
            params = self._run_module(states, index, env_indices)
            own_tensors = dict(zip(network.parameters, self._tensors[index], strict=True))
            std = sde.get_std(own_tensors.get(network.policy.log_std, network.policy.log_std)).cpu().numpy()
            return np.hstack([params, np.einsum("ef,efa->ea", sde._latent_sde.cpu().numpy(), noise[env_indices] * std)])

        self.params, offsets = np.hsplit(self._gather(compute_params_and_offsets).astype(np.float32), [-shape[2]])
        self.states = states
        return self.params[:, : shape[2]] + offsets
