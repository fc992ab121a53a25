"""
``memory=True``: the policy's input is an augmented observation, the observation followed by its history features.

Those are the differences between its moving averages, the last ``memory_length`` observations, and the policy's last
action. A large image gets its last frames as further channels instead, so that the CNN encodes them together: stored
features would go stale as the CNN trains. All history is 0 at the start of an episode.

Training sees only augmented observations, which :class:`ObservationAugmenter` computes. :class:`ObservationHistory`
computes them for ``predict`` and for export, from a state that the caller keeps.

``model.observation_space`` and a callback's ``new_obs`` are the environment's. The policy's space, its features
extractors, a callback's ``obs_tensor`` and the rollout buffer use the augmented observation, in which a discrete
observation is one-hot encoded. Under ``VecNormalize`` the history features are computed from normalized observations,
and transitions are stored as the policy received them.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_polyak.action_layout import ActionLayout
from sb3_polyak.errors import warn_caller
from sb3_polyak.functional.history_features import DECAYS, compute_history_features
from sb3_polyak.observations import ObservationFormat
from sb3_polyak.spaces import fits_cnn, promote_nvec, shift_by_start
from sb3_polyak.validation import require_integer

HISTORY_KEY = "memory_traces"
# With the present observation, as many as in the usual frame stack
DEFAULT_MEMORY_LENGTH = 3

type Observation = np.ndarray | dict[str, np.ndarray]
type State = tuple[np.ndarray, ...] | None

# sb3-contrib's masked evaluation discards the state, but passes the same `episode_start` array to every call. A masked
# call without a state therefore caches its state here, keyed by the id of that array, for the array's lifetime.
_CACHED_STATES: dict[tuple["ObservationHistory", int], th.Tensor] = {}


class ObservationHistory:
    """
    Computes augmented observations from an explicit state of shape (1, n_envs, ``state_size``).

    An environment's state is all zeros before an episode. Afterwards it is the concatenation of a 1, the last frames
    of each image, the rest of the last observation (flattened), and its history features with the action that followed.

    :param space: The environment's observation space
    :param layout: That of the environment's actions
    :param length: The number of past observations to hold exactly. With 0, the last action is not held either.
    """

    _last_call_had_state = True

    def __init__(self, space: spaces.Space, layout: ActionLayout, length: int):
        require_integer(0).check("memory_length", length)
        self.space, self.layout, self.length = space, layout, length
        parts: dict[str, Any] = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
        self.parts = {key: promote_nvec(part) for key, part in parts.items() if not fits_cnn(part)}
        """The subspaces that have history features. Those of an image would take sixteen times its bytes."""
        self.images = {key: part for key, part in parts.items() if fits_cnn(part) and length}
        """The subspaces whose frames are stacked."""
        if not (self.parts or self.images):
            raise ValueError("`memory_length=0` keeps no memory of images, and the observation contains nothing else.")
        if HISTORY_KEY in parts:
            raise ValueError(f"`memory=True` reserves the observation key {HISTORY_KEY!r}. Rename the environment's.")
        self.n_inputs = sum(map(spaces.flatdim, self.parts.values()))
        # An observation that is only an image has no vector to hold the action
        self.n_action_features = layout.n_logits + layout.n_continuous if length and "" not in self.images else 0
        self.n_history_features = (len(DECAYS) + length) * self.n_inputs + self.n_action_features
        """They are the last columns of a flattened augmented observation."""
        frame_sizes = [length * math.prod(image.shape) for image in self.images.values()]
        self._state_sizes = [1, *frame_sizes, self.n_inputs + self.n_history_features]
        self.state_size = sum(self._state_sizes)
        self.augmented_space = self._make_augmented_space()
        # Provides SB3's handling of the batch axis and the channel order
        self._preprocessor = BaseModel(space, spaces.Discrete(1))

    def _make_augmented_space(self) -> spaces.Space:
        """A ``Dict`` gains ``HISTORY_KEY``. Any other space becomes a ``Box``."""
        stacks = {}
        for key, image in self.images.items():
            low, high = (np.concatenate([bound] * (1 + self.length)) for bound in (image.low, image.high))
            stacks[key] = spaces.Box(low, high, dtype=image.dtype)
        if isinstance(self.space, spaces.Dict):
            feature_space = spaces.Box(-np.inf, np.inf, (self.n_history_features,))
            return spaces.Dict(list({**self.space.spaces, **stacks, HISTORY_KEY: feature_space}.items()))
        if stacks:
            return stacks[""]
        # Without an action, the features are concatenated along the first axis of a `Box`
        other_axes = self.space.shape[1:] if isinstance(self.space, spaces.Box) and not self.length else ()
        size = self.n_inputs + self.n_history_features
        return spaces.Box(-np.inf, np.inf, (size // math.prod(other_axes), *other_axes))

    def compute_features(self, inputs: Any, previous: Any, is_continuing: Any) -> list[Any]:
        """
        Return the blocks of columns of the history features, for arrays or tensors.

        :param inputs: The flattened ``parts`` of the observations
        :param previous: Those of the previous step, followed by its features with the action that was then taken
        :param is_continuing: 0 where an episode starts and 1 elsewhere, of shape (n_envs, 1)
        """
        n_inputs, first_past = self.n_inputs, (1 + len(DECAYS)) * self.n_inputs
        previous_inputs = previous[:, :n_inputs]
        differences = previous[:, n_inputs:first_past].reshape(previous.shape[0], len(DECAYS), n_inputs)
        features = compute_history_features(differences, inputs - previous_inputs, is_continuing)
        if not self.length:
            return features
        # The oldest observation is dropped
        oldest = first_past + (self.length - 1) * n_inputs
        exact = previous_inputs, previous[:, first_past:oldest], previous[:, oldest + n_inputs :]
        return features + [is_continuing * block for block in exact]

    def step(self, observations: PyTorchObs, state: th.Tensor) -> tuple[PyTorchObs, th.Tensor]:
        """Return the augmented observations, and the next state, which has yet to get :meth:`record_actions`."""
        is_continuing, *frames, previous = state[0].split(self._state_sizes, dim=1)
        parts: dict[str, Any] = dict(observations) if isinstance(observations, dict) else {"": observations}
        blocks = [previous[:, :0]]
        for key, part in self.parts.items():
            values: Any = preprocess_obs(shift_by_start(parts[key], part, -1), part)
            blocks.append(values.reshape(-1, spaces.flatdim(part)))
        inputs = th.cat(blocks, dim=1)
        vector = th.cat([inputs, *self.compute_features(inputs, previous, is_continuing)], dim=1)
        next_frames = []
        for (key, image), past in zip(self.images.items(), frames, strict=True):
            stack = th.cat([past, parts[key].flatten(1).float()], dim=1)
            parts[key] = stack.unflatten(1, (-1, *image.shape[1:]))
            next_frames.append(stack[:, math.prod(image.shape) :])
        state = th.cat([th.ones_like(is_continuing), *next_frames, vector], dim=1)[None]
        if isinstance(observations, dict):
            return parts | {HISTORY_KEY: vector[:, self.n_inputs :]}, state
        return parts[""] if self.images else vector.reshape(-1, *self.augmented_space.shape or ()), state

    def record_actions(self, vectors: Any, actions: Any, xp: Any = np) -> None:
        """
        Write actions of the layout's ``flat_space`` to the last columns of a state, or of history features.

        :param xp: ``numpy`` or ``torch``, as the arguments require
        """
        if self.n_action_features:
            vectors[..., -self.n_action_features :] = self.layout.encode(actions, xp)

    def observe(
        self, observation: Observation, state: State, episode_start: np.ndarray | None, masked: bool
    ) -> tuple[Observation, State]:
        """Apply ``step`` to the arguments of ``predict``. The result has a batch axis only if ``observation`` does."""
        tensors, is_batch = self._preprocessor.obs_to_tensor(observation)
        tensors = _map_parts(th.Tensor.cpu, tensors)
        n_envs = len(next(iter(tensors.values())) if isinstance(tensors, dict) else tensors)
        is_start = np.zeros(n_envs, bool) if episode_start is None else np.asarray(episode_start, bool).ravel()
        shape = (1, n_envs, self.state_size)
        if len(is_start) != n_envs:
            raise ValueError(
                f"`episode_start` must have one entry for each of {n_envs} environments, not {len(is_start)}."
            )
        if state is not None and not (len(state) == 1 and np.shape(state[0]) == shape):
            raise ValueError(f"`state` must be what `predict` returned: a tuple of one array of shape {shape}.")
        cache_key = (self, id(episode_start))
        previous = _CACHED_STATES.get(cache_key) if state is None else th.tensor(state[0], dtype=th.float32)
        if previous is None and not self._last_call_had_state and not is_start.all():
            warn_caller(
                "The policy has memory=True, but `predict` got no `state` in two consecutive calls, so it treats each "
                "observation as the start of an episode. "
                "Use `action, state = model.predict(obs, state, episode_start=dones)`."
            )
        self._last_call_had_state = previous is not None
        previous = th.zeros(shape) if previous is None else th.where(th.tensor(is_start)[:, None], 0.0, previous)
        augmented, next_state = self.step(tensors, previous)
        if state is not None:
            _CACHED_STATES.pop(cache_key, None)
        elif masked and isinstance(episode_start, np.ndarray):
            if cache_key not in _CACHED_STATES:
                weakref.finalize(episode_start, _CACHED_STATES.pop, cache_key, None)
            _CACHED_STATES[cache_key] = next_state
        return _map_parts(lambda part: part.numpy() if is_batch else part.numpy()[0], augmented), (next_state.numpy(),)


def _map_parts(function: Callable[[Any], Any], observations: Any) -> Any:
    if isinstance(observations, dict):
        return {key: function(part) for key, part in observations.items()}
    return function(observations)


def get_history(policy: Any) -> ObservationHistory | None:
    """Return the policy's ``ObservationHistory``, or None if it was built without ``memory=True``."""
    return getattr(policy, "_history", None)


class ObservationAugmenter:
    """
    The NumPy counterpart of :meth:`ObservationHistory.step`, on packed batches.

    It is stateless: an augmented observation and an action contain everything required to compute the next one.
    """

    def __init__(self, history: ObservationHistory):
        self._history, self.env_format = history, ObservationFormat(history.space)
        self.augmented_format = ObservationFormat(history.augmented_space)
        self._skipped_keys = self.env_format.parts.keys() - history.parts.keys()

    def _flatten(self, observations: np.ndarray) -> np.ndarray:
        return self.env_format.flatten(observations, skip=self._skipped_keys)

    def augment_initial(self, observations: np.ndarray) -> np.ndarray:
        """Augment the first observations of episodes."""
        n_envs, layout = len(observations), self._history.layout
        placeholders = self.augmented_format.make_examples()[[0] * n_envs]
        actions = np.zeros((n_envs, layout.n_choices + layout.n_continuous))
        return self.augment(observations, placeholders, actions, np.zeros(n_envs, bool))

    def augment(
        self, observations: np.ndarray, previous: np.ndarray, actions: np.ndarray, is_continuing: np.ndarray
    ) -> np.ndarray:
        """
        Return the augmented observations of the current step.

        :param observations: The environment's observations
        :param previous: The augmented observations of the previous step
        :param actions: Those of the previous step, in the layout's ``flat_space``
        :param is_continuing: For each observation, whether it belongs to the same episode as ``previous``
        """
        history, get_part, stacks = self._history, self.env_format.get_part, {}
        for key, image in history.images.items():
            past = get_part(previous, key)[:, image.shape[0] :] * is_continuing[:, None, None, None]
            stacks[key] = np.concatenate([past, get_part(observations, key)], axis=1)
        if "" in stacks:
            return stacks[""]
        inputs, is_dict = self._flatten(observations), self.env_format.is_dict
        blocks = [self._flatten(previous), previous[HISTORY_KEY]] if is_dict else [previous.reshape(len(previous), -1)]
        previous_vectors = np.concatenate(blocks, axis=1)
        history.record_actions(previous_vectors, actions)
        features = np.concatenate(history.compute_features(inputs, previous_vectors, is_continuing[:, None]), axis=1)
        if is_dict:
            return self.augmented_format.pack(self.env_format.unpack(observations) | stacks | {HISTORY_KEY: features})
        return np.concatenate([inputs, features], axis=1).reshape(-1, *self.augmented_format.shape)
