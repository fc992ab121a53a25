"""`StepTable` and `ReplayBuffer` against a list of transitions."""

import io
from dataclasses import dataclass

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_polyak.checkpoint import read_parts, write_parts
from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.replay_buffer import ReplayBuffer
from sb3_polyak.data.step_table import StepTable
from sb3_polyak.networks.action_heads import CategoricalHead
from sb3_polyak.observations import ObservationFormat

CPU = th.device("cpu")
SPACES = {
    "scalar": spaces.Box(0, 1, ()),
    "Dict": spaces.Dict(cell=spaces.Discrete(50, start=-3), vector=spaces.Box(0, 1, (2,))),
    "image": spaces.Box(0, 3, (3, 36, 36), np.uint8),
    "Dict with images": spaces.Dict(
        a=spaces.MultiBinary(3),
        b=spaces.Box(0, 1, (2, 36, 37)),
        c=spaces.Discrete(5),
        d=spaces.Box(0, 9, (1, 40, 36), np.uint8),
    ),
}


@dataclass
class Transition:
    observation: np.ndarray
    next_observation: np.ndarray
    context: list[int]
    action: int
    reward: float
    terminated: bool
    truncated: bool
    stride: int


def reload(part):
    """Write the state of `part` to an archive, and load it back."""
    file = io.BytesIO()
    write_parts(file, io.BytesIO(), {"part": part.state_dict()})
    part.load_state_dict(read_parts(file)["part"])


def check_contents(buffer, observation_format, transitions):
    indices, expected = th.arange(buffer.start, buffer.end), transitions[buffer.start :]
    assert buffer.bounds.tolist() == [buffer.start, len(transitions)]
    states = buffer.get_states(indices)
    for actual, name in [(states, "observation"), (buffer.get_next_states(indices), "next_observation")]:
        packed = np.array([getattr(transition, name) for transition in expected])
        th.testing.assert_close(actual.observations, observation_format.to_tensor(packed, CPU), rtol=0, atol=0)
    assert states.context.tolist() == [transition.context for transition in expected]
    fields = (
        buffer.read(name, indices).flatten().tolist()
        for name in ("actions", "rewards", "terminated", "truncated", "strides")
    )
    assert list(zip(*fields, strict=True)) == [
        (t.action, t.reward, t.terminated, t.truncated, t.stride) for t in expected
    ]


@pytest.mark.parametrize("name", SPACES)
def test_transitions_are_correct_after_truncation_reset_new_n_envs_wraparound_and_reload(name):
    rng, space, observation_format = np.random.default_rng(0), SPACES[name], ObservationFormat(SPACES[name])
    space.seed(0)
    pool = observation_format.pack_list([space.sample() for _ in range(20)])
    table = StepTable(observation_format, CategoricalHead([5], CPU))
    buffer, transitions = ReplayBuffer(observation_format, CPU, LearnerConfig(buffer_size=50)), []

    for _ in range(12):
        n_envs = int(rng.integers(1, 5))
        observations, episode_steps = rng.choice(pool, n_envs), np.zeros(n_envs, int)
        table.restart(observations, has_masks=False)
        for length in rng.integers(1, 6, size=4):
            for _ in range(length):
                table.reserve(1)
                actions, rewards = rng.integers(5, size=(n_envs, 1)), rng.normal(size=n_envs)
                new_observations, terminal_observations = rng.choice(pool, (2, n_envs))
                dones = rng.random(n_envs) < 0.3
                truncated = dones & (rng.random(n_envs) < 0.5)
                by_index = {int(index): terminal_observations[[index]] for index in np.flatnonzero(truncated)}
                table.record(actions, rewards, dones, by_index, new_observations)
                for i in range(n_envs):
                    next_observation = (terminal_observations if truncated[i] else new_observations)[i]
                    outcome = actions[i, 0], rewards[i], dones[i] and not truncated[i], truncated[i]
                    stride = 0 if dones[i] else n_envs
                    transitions.append(
                        Transition(observations[i], next_observation, [i, episode_steps[i]], *outcome, stride)
                    )
                observations, episode_steps = new_observations, np.where(dones, 0, episode_steps + 1)
                if rng.random() < 0.1:
                    reload(table)
            buffer.add(table.get_transitions())
            table.drop_before(table.time)
            if rng.random() < 0.2:
                reload(buffer)
            assert buffer.size() == min(len(transitions), 50)
            check_contents(buffer, observation_format, transitions)
        buffer.end_sequences(n_envs)
        for transition in transitions[-n_envs:]:
            transition.stride = 0
        check_contents(buffer, observation_format, transitions)
    assert buffer.start > 3 * buffer.capacity


@pytest.mark.parametrize("recency", [1.0, 2.0])
def test_sampled_ages_follow_the_power_law_and_stay_within_the_bounds(recency):
    buffer = ReplayBuffer(ObservationFormat(SPACES["scalar"]), CPU, LearnerConfig())
    buffer.set_bounds(300, 400)
    indices = buffer.get_indices(th.linspace(0, 1, 10_001) ** recency)
    assert set(indices.tolist()) == set(range(300, 400))
    assert (indices >= 375).float().mean().item() == pytest.approx(0.25 ** (1 / recency), abs=1e-3)
