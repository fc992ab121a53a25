"""Checks that reject, at construction, a policy that could not be trained correctly."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_polyak.history import HISTORY_KEY, get_history
from sb3_polyak.observations import ObservationFormat
from sb3_polyak.policies import BUILTIN_POLICIES
from sb3_polyak.spaces import shift_by_start

LSTM_ARGUMENTS = {"lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm", "lstm_kwargs"}


def check_not_recurrent(policy: str | type, *keyword_arguments: Any) -> None:
    """Raise ``ValueError`` if ``policy`` is the name or the class of an LSTM policy, or a dict has its arguments."""
    policy_class = RecurrentPPO.policy_aliases.get(policy) if isinstance(policy, str) else policy
    is_recurrent = isinstance(policy_class, type) and issubclass(policy_class, RecurrentActorCriticPolicy)
    # A user's own policy class may take arguments of these names
    is_builtin = isinstance(policy, str) or policy in BUILTIN_POLICIES
    names = [name for each in keyword_arguments if isinstance(each, dict) for name in each if name in LSTM_ARGUMENTS]
    if is_recurrent or (names and is_builtin):
        removal = f", and remove {', '.join(f'`{name}`' for name in names)}" if names else ""
        raise ValueError(
            'LSTM policies are not supported. For observation history, pass memory=True with "MlpPolicy", "CnnPolicy" '
            f'or "MultiInputPolicy"{removal}.'
        )


def check_policy_class(policy_class: type) -> None:
    """Raise ``ValueError`` unless ``policy_class`` is an actor-critic policy of SB3 or sb3-contrib, or a subclass."""
    base_classes = (ActorCriticPolicy, MaskableActorCriticPolicy)
    if not isinstance(policy_class, type) or not issubclass(policy_class, base_classes):
        raise ValueError(f"`policy` must be a policy's name or a subclass of ActorCriticPolicy, not {policy_class!r}.")


def _make_example_tensors(policy: ActorCriticPolicy) -> PyTorchObs:
    observation_format = ObservationFormat(policy.observation_space)
    return observation_format.to_tensor(observation_format.make_examples(), policy.device)


@th.no_grad()
def check_memory_setting(policy: ActorCriticPolicy, memory: bool, memory_length: int = 0) -> None:
    """Raise ``ValueError`` unless the policy was built with these settings, and uses any history features."""
    history = get_history(policy)
    if bool(history) != memory or (history and history.length != memory_length):
        settings = f"memory=True, memory_length={memory_length}" if memory else "memory=False"
        raise ValueError(f"The model has {settings}, so its policy must also be built with {settings}.")
    space = policy.observation_space
    if not (memory and isinstance(space, spaces.Dict)):
        return
    examples = shift_by_start(_make_example_tensors(policy), space, -1)
    inputs: Any = preprocess_obs(examples, space, policy.normalize_images)
    # A finite perturbation could vanish in a saturated layer
    nan_inputs = inputs | {HISTORY_KEY: th.nan * inputs[HISTORY_KEY]}
    extractor = policy.pi_features_extractor.eval()
    if th.equal(extractor(inputs), extractor(nan_inputs)):
        raise ValueError(
            f"With memory=True the observation has the additional key {HISTORY_KEY!r}, which "
            f"{type(extractor).__name__} does not read."
        )


@th.no_grad()
def check_distribution_consistency(policy: ActorCriticPolicy) -> None:
    """
    Raise ``ValueError`` if ``_predict`` or ``forward`` disagrees with ``get_distribution``, which training uses.

    Leaves the policy in evaluation mode.
    """
    policy.set_training_mode(False)
    observations: Any = _make_example_tensors(policy)
    distribution = policy.get_distribution(observations)
    mode = distribution.mode()
    log_prob = distribution.log_prob(mode)
    for method_name, actual, expected in [
        ("_predict", policy._predict(observations, deterministic=True), shift_by_start(mode, policy.action_space, +1)),
        ("forward", policy(observations, deterministic=True)[2], log_prob),
    ]:
        if not np.allclose(actual.cpu().numpy().ravel(), expected.cpu().numpy().ravel(), atol=1e-5):
            raise ValueError(
                f"{type(policy).__name__}.{method_name} is inconsistent with its get_distribution, which training "
                "uses. Apply the same change in get_distribution."
            )
