"""
SB3's actor-critic policies, extended with action masks, observation history, and spaces of any ``start`` and dtype.

They add no weights and no statistics, so their state dicts are interchangeable with PPO's. ``memory=True`` only adds
inputs to the first layers, and a CNN that resizes its images adds the key ``shrinks_images``.
"""

from functools import cache
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.distributions import Distribution, SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BasePolicy,
    MultiInputActorCriticPolicy,
)
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import ConstantSchedule
from torch.distributions import Bernoulli, Categorical, Normal

from sb3_polyak.action_layout import ILLEGAL_LOGIT, ActionLayout, get_action_layout
from sb3_polyak.errors import warn_caller
from sb3_polyak.history import DEFAULT_MEMORY_LENGTH, Observation, ObservationHistory, State, get_history
from sb3_polyak.image_resize import enable_image_resizing
from sb3_polyak.mixed_distribution import MixedDistribution
from sb3_polyak.spaces import (
    NESTED_SPACES,
    cast_actions,
    fits_cnn,
    get_leaves,
    has_offset,
    is_small_image,
    make_action_converter,
    promote_nvec,
    shift_by_start,
)


def get_distribution_params(distribution: Distribution) -> th.Tensor:
    """
    Return the parameters of an SB3 distribution as one tensor of shape (batch, n_params).

    Those of a Gaussian are the means followed by the log standard deviations. Those of a discrete distribution are the
    concatenated logits of its dimensions, two for a binary one. A mixed distribution has the logits first.
    """
    torch_distribution = getattr(distribution, "distributions", None) or distribution.distribution
    if isinstance(torch_distribution, Normal):
        logits = [factor.logits.clamp(min=ILLEGAL_LOGIT) for factor in getattr(distribution, "categoricals", ())]
        return th.cat([*logits, torch_distribution.loc, torch_distribution.scale.log()], dim=1)
    if isinstance(torch_distribution, Bernoulli):
        return th.stack([th.zeros_like(torch_distribution.logits), torch_distribution.logits], dim=2).flatten(1)
    factors: list = torch_distribution if isinstance(torch_distribution, list) else [torch_distribution]
    if not all(isinstance(factor, Categorical) for factor in factors):
        raise ValueError(
            f"The policy's {type(distribution).__name__} is not supported: the Fisher matrix is implemented only "
            "for Gaussian, categorical and Bernoulli actions."
        )
    # A network may mask an action with a logit of -inf
    return th.cat([factor.logits for factor in factors], dim=1).clamp(min=ILLEGAL_LOGIT)


def is_squashed(policy: ActorCriticPolicy) -> bool:
    """Return True if the policy's actions are the tanh of its Gaussian samples."""
    return policy.squash_output or isinstance(policy.action_dist, SquashedDiagGaussianDistribution)


def _predict_masked(
    policy: ActorCriticPolicy, observation: Observation, deterministic: bool, action_masks: np.ndarray
) -> np.ndarray:
    """Return elements of ``policy.action_space`` that ``action_masks`` allows."""
    policy.set_training_mode(False)
    obs_tensor, is_batch = policy.obs_to_tensor(observation)
    with th.no_grad():
        params = get_distribution_params(policy.get_distribution(obs_tensor)).float().cpu().numpy()
    samples = get_action_layout(policy).select_actions(params, deterministic, action_masks)
    actions = make_action_converter(policy.action_space, squash=False, unscale=False)(samples)
    return actions if is_batch else actions.squeeze(axis=0)


def _has_sb3_action_dtype(space: spaces.Space) -> bool:
    """Return True if SB3's own ``predict`` returns actions of ``space.dtype``."""
    return space.dtype in ((np.float32, np.float64) if isinstance(space, spaces.Box) else (np.int64,))


class DtypeMixin(BasePolicy):
    """Supports spaces of any dtype: ``predict`` returns elements of the action space, in its dtype."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, *args: Any, **kwargs: Any):
        super().__init__(promote_nvec(observation_space), promote_nvec(action_space), *args, **kwargs)

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        if _has_sb3_action_dtype(self.action_space):
            return super().unscale_action(scaled_action)
        # SB3 computes `high - low` in the dtype of the space, which may overflow
        convert = make_action_converter(self.action_space, squash=False, unscale=True)
        return convert(scaled_action).reshape(scaled_action.shape)

    def predict(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, State]:
        actions, state = super().predict(*args, **kwargs)
        return cast_actions(actions, self.action_space), state


class SpacesMixin(DtypeMixin, ActorCriticPolicy):
    """
    Shifts discrete observations and actions by their ``start``, which SB3 ignores, and accepts masks in ``predict``.

    For ``Dict`` or ``Tuple`` actions, ``action_space`` becomes the ``flat_space`` of :class:`ActionLayout`. Every
    method takes and returns flat actions except ``predict``, which returns the environment's.

    :param memory: If True, ``observation_space`` becomes the augmented space of :class:`ObservationHistory`. Every
        method takes augmented observations except ``predict``, which takes the environment's and a state.
    :param memory_length: With ``memory``, the number of past observations that are held exactly. A model passes
        :func:`get_default_memory_length`, unless its ``policy_kwargs`` have this key.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *args: Any,
        memory: bool = False,
        memory_length: int = 0,
        **kwargs: Any,
    ):
        if memory_length and not memory:
            raise ValueError("`memory_length` requires `memory=True`.")
        self._action_layout = layout = ActionLayout(action_space)
        self._history = history = ObservationHistory(observation_space, layout, memory_length) if memory else None
        super().__init__(history.augmented_space if history else observation_space, layout.flat_space, *args, **kwargs)

    def _build(self, lr_schedule: Schedule) -> None:
        if self._action_layout.is_nested:
            self.action_dist = MixedDistribution(self._action_layout)
        super()._build(lr_schedule)

    def set_training_mode(self, mode: bool) -> None:
        # Setting it unconditionally would take a quarter of the time of `predict`
        if any(module.training != mode for module in self.modules()):
            super().set_training_mode(mode)

    def get_distribution(self, obs: PyTorchObs) -> Distribution:
        return super().get_distribution(shift_by_start(obs, self.observation_space, -1))

    def predict_values(self, obs: PyTorchObs) -> th.Tensor:
        return super().predict_values(shift_by_start(obs, self.observation_space, -1))

    def evaluate_actions(self, obs: PyTorchObs, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        obs, actions = shift_by_start(obs, self.observation_space, -1), shift_by_start(actions, self.action_space, -1)
        return super().evaluate_actions(obs, actions)

    def forward(self, obs: th.Tensor, deterministic: bool = False) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        actions, values, log_prob = super().forward(shift_by_start(obs, self.observation_space, -1), deterministic)
        return shift_by_start(actions, self.action_space, +1), values, log_prob

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        return shift_by_start(super()._predict(observation, deterministic), self.action_space, +1)

    def predict(
        self,
        observation: Observation,
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State]:
        """With ``action_masks`` this method also works on a policy that lacks the mixin."""
        if history := get_history(self):
            observation, state = history.observe(observation, state, episode_start, masked=action_masks is not None)
        if action_masks is None:
            actions, state = super().predict(observation, state, episode_start, deterministic)
        else:
            actions = _predict_masked(self, observation, deterministic, action_masks)
        if history and state:
            history.record_actions(state[0], actions)
        return get_action_layout(self).unflatten(actions), state

    def _get_constructor_parameters(self) -> dict[str, Any]:
        # SB3 omits this, so a saved policy with two features extractors would reload with one
        data = {**super()._get_constructor_parameters(), "share_features_extractor": self.share_features_extractor}
        data["action_space"] = get_action_layout(self).space
        if history := get_history(self):
            data.update(observation_space=history.space, memory=True, memory_length=history.length)
        return data


class MlpPolicy(SpacesMixin):
    """The policy for vectors and discrete observations. It takes the arguments of SB3's ``ActorCriticPolicy``."""


class ImageMixin(SpacesMixin):
    """Makes SB3's CNNs read every pixel, and ``CombinedExtractor`` flatten the images that are too small for them."""

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        space = self.observation_space
        extractor: BaseFeaturesExtractor
        if self.features_extractor_class is CombinedExtractor and isinstance(space, spaces.Dict):
            # `CombinedExtractor` flattens every subspace that is not an image
            parts = [(key, spaces.flatten_space(part) if is_small_image(part) else part) for key, part in space.items()]
            extractor = CombinedExtractor(spaces.Dict(parts), **self.features_extractor_kwargs)
            extractor._observation_space = space
        else:
            extractor = super().make_features_extractor()
        enable_image_resizing(extractor)
        return extractor


class CnnPolicy(ImageMixin, ActorCriticCnnPolicy):
    """
    The policy for images. It takes the arguments of SB3's ``ActorCriticCnnPolicy``.

    If the image is too small for ``NatureCNN``, the policy uses ``FlattenExtractor`` and the default ``net_arch`` of
    ``MlpPolicy``, and ignores ``features_extractor_kwargs``.
    """

    def __init__(self, observation_space: spaces.Space, *args: Any, **kwargs: Any):
        if is_small_image(observation_space) and kwargs.get("features_extractor_class", NatureCNN) is NatureCNN:
            kwargs.update(features_extractor_class=FlattenExtractor, features_extractor_kwargs=None)
        super().__init__(observation_space, *args, **kwargs)


class MultiInputPolicy(ImageMixin, MultiInputActorCriticPolicy):
    """The policy for ``Dict`` observations. It takes the arguments of SB3's ``MultiInputActorCriticPolicy``."""


BUILTIN_POLICIES = (
    ActorCriticPolicy,
    ActorCriticCnnPolicy,
    MultiInputActorCriticPolicy,
    MlpPolicy,
    CnnPolicy,
    MultiInputPolicy,
)


@cache
def _add_mixin(policy_class: type[BasePolicy]) -> type[BasePolicy]:
    def reduce(policy: BasePolicy) -> tuple:
        # pickle cannot look up a dynamically created class by its name
        return _allocate_with_mixin, (policy_class,), policy.__getstate__()

    mixin = SpacesMixin if issubclass(policy_class, ActorCriticPolicy) else DtypeMixin
    return type(policy_class.__name__, (mixin, policy_class), {"__reduce__": reduce})


def _allocate_with_mixin(policy_class: type[BasePolicy]) -> BasePolicy:
    return object.__new__(_add_mixin(policy_class))


def adapt_policy_class(
    policy_class: type[BasePolicy], observation_space: spaces.Space, action_space: spaces.Space, memory: bool = False
) -> type[BasePolicy]:
    """Return ``policy_class``, or a subclass with a mixin if the spaces or ``memory`` require one."""
    if issubclass(policy_class, SpacesMixin):
        return policy_class
    features = {
        "`memory=True`": memory,
        "Dict or Tuple actions": isinstance(action_space, NESTED_SPACES),
        "a discrete space whose `start` is not 0": has_offset(observation_space) or has_offset(action_space),
    }
    if feature := next(filter(features.get, features), None):
        if not issubclass(policy_class, ActorCriticPolicy):
            raise ValueError(
                f"{policy_class.__name__} does not support {feature}. "
                'Use "MlpPolicy" or an ActorCriticPolicy subclass: both accept action masks here.'
            )
        return _add_mixin(policy_class)
    has_sb3_dtypes = _has_sb3_action_dtype(action_space) and promote_nvec(observation_space) is observation_space
    return policy_class if has_sb3_dtypes or issubclass(policy_class, DtypeMixin) else _add_mixin(policy_class)


def get_default_memory_length(policy_class: type[BasePolicy], space: spaces.Space, kwargs: dict[str, Any]) -> int:
    """Return 0 for a user's network, which may rely on the documented size of the moving averages alone."""
    extractor_class = kwargs.get("features_extractor_class", FlattenExtractor)
    is_builtin = policy_class in BUILTIN_POLICIES and extractor_class in (
        FlattenExtractor,
        CombinedExtractor,
        NatureCNN,
    )
    is_image = list(map(fits_cnn, get_leaves(space).values()))
    if is_builtin or all(is_image) or "memory_length" in kwargs:
        return kwargs.get("memory_length", DEFAULT_MEMORY_LENGTH)
    if any(is_image):
        warn_caller(
            "With a custom policy or features extractor, `memory=True` keeps no memory of images by default. To stack "
            f"their frames along the channels, add `memory_length={DEFAULT_MEMORY_LENGTH}` to `policy_kwargs`."
        )
    return 0


def make_policy(
    policy_class: type[BasePolicy],
    observation_space: spaces.Space,
    action_space: spaces.Space,
    use_sde: bool,
    memory: bool,
    kwargs: dict[str, Any],
) -> ActorCriticPolicy:
    """Build a policy from ``policy_kwargs``. SB3's policies always create an optimizer, which is never stepped."""
    adapted_class: Any = adapt_policy_class(policy_class, observation_space, action_space, memory)
    sde_kwargs = {} if issubclass(adapted_class, MaskableActorCriticPolicy) else {"use_sde": use_sde}
    memory_kwargs = {"memory": True} if memory else {}
    schedule = ConstantSchedule(0.0)
    return adapted_class(observation_space, action_space, schedule, **sde_kwargs, **memory_kwargs, **kwargs)


def get_builtin_arguments(policy: ActorCriticPolicy) -> dict[str, Any] | None:
    """Return the ``policy_kwargs`` that rebuild a built-in policy, or None for a user's subclass."""
    if type(policy) not in BUILTIN_POLICIES:
        return None
    arguments = policy._get_constructor_parameters() | {"share_features_extractor": policy.share_features_extractor}
    supplied_by_model = ("observation_space", "action_space", "lr_schedule", "use_sde", "memory")
    return {name: value for name, value in arguments.items() if name not in supplied_by_model}
