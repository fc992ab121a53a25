import tracemalloc

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_polyak import TwinPolyakPG
from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.replay_buffer import ReplayBuffer
from sb3_polyak.data.step_table import StepTable
from sb3_polyak.networks.action_heads import CategoricalHead
from sb3_polyak.observations import ObservationFormat
from tests.tasks import (
    EDGE_IMAGE_TASK,
    IMAGE_SPACE,
    FunctionCallback,
    Signs,
    get_weights,
    make_envs,
    make_image,
    make_signs_model,
    override_config,
    save_and_load,
    save_and_resume,
)

STACK = spaces.Box(0, 255, (4, 84, 84), np.uint8)
FRAME_BYTES = 84 * 84


def store_frames(frames, buffer_bytes):
    """Store stacks of four frames. Return the number of transitions that remain, and their traced bytes."""
    observation_format, device = ObservationFormat(STACK), th.device("cpu")
    table = StepTable(observation_format, CategoricalHead([2], device))
    tracemalloc.start()
    try:
        buffer = ReplayBuffer(observation_format, device, LearnerConfig(buffer_bytes=buffer_bytes))
        for time in range(len(frames) - 4):
            table.restart(frames[None, time : time + 4], has_masks=False)
            table.reserve(1)
            table.record(0, 0, np.zeros(1, bool), {}, frames[None, time + 1 : time + 5])
            buffer.add(table.get_transitions())
        del table
        return buffer.size(), tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_stacked_frame_is_stored_once():
    n_transitions, n_bytes = store_frames(
        np.random.default_rng(0).integers(256, size=(300, 84, 84), dtype=np.uint8), 10**9
    )
    assert n_bytes / n_transitions == pytest.approx(FRAME_BYTES, rel=0.15)


def test_buffer_bytes_holds_when_frames_become_incompressible():
    frames = np.zeros((1500, 84, 84), np.uint8)
    frames[1000:] = np.random.default_rng(0).integers(256, size=frames[1000:].shape)
    assert store_frames(frames[:1000], 10**6)[0] == 996
    n_transitions, n_bytes = store_frames(frames, 10**6)
    assert n_bytes == pytest.approx(10**6, rel=0.15)
    assert n_transitions == pytest.approx(10**6 / FRAME_BYTES, rel=0.1)


def test_rollout_buffer_holds_the_images_that_callbacks_saw_even_after_a_load():
    def make_env():
        return VecFrameStack(make_envs(Signs, 4, observation_space=IMAGE_SPACE, get_observation=make_image), 3)

    def check(callback):
        buffer = callback.model.rollout_buffer
        seen.append(callback.locals["obs_tensor"].cpu().numpy())
        assert np.array_equal(buffer.observations[: buffer.pos + 1], seen[len(seen) - buffer.pos - 1 :])

    seen, model = [], TwinPolyakPG("CnnPolicy", make_env(), n_steps=16, seed=0)
    model.learn(100, FunctionCallback(check))
    save_and_load(model.learn(60, FunctionCallback(check), reset_num_timesteps=False), env=make_env()).learn(
        64, FunctionCallback(check)
    )
    assert len(seen) == 56


def test_split_and_resumed_run_equals_one_call_while_frames_are_evicted(monkeypatch):
    override_config(monkeypatch, buffer_bytes=20_000)
    reference = make_signs_model(4, "CnnPolicy", task=EDGE_IMAGE_TASK, n_steps=16).learn(320)
    split = make_signs_model(4, "CnnPolicy", task=EDGE_IMAGE_TASK, n_steps=16)
    for n_steps in (100, 120, 100):
        split = save_and_resume(split.learn(n_steps, reset_num_timesteps=False))
    assert reference.replay_buffer.start == split.replay_buffer.start > 0
    assert np.array_equal(get_weights(reference), get_weights(split))
