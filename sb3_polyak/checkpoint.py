"""
The saved formats.

A model is SB3's zip archive. ``policy.pth`` and ``follower.pth`` are the twins' state dicts, and ``data`` has SB3's
attributes and the arguments, with ``algorithm`` and ``format_version``. It holds no observations or transitions.
``learning_state.json`` is a tree of all else that was learned, whose arrays and tensors are in ``learning_state.npz``.
Each of its parts is ``{"version": ..., "state": ...}``, so that a later change migrates only that part:

``twins``
    The leader's index and consecutive wins, and which layers have yet to be standardized.
``estimator``
    The step counters. With a critic also: its weights, input statistics, PopArt statistics, Adam moments and novelty
    counts; the value head's fit; the statistics of rewards, of the environments' offsets and of TD errors; the bias
    correction; and the warm-up.
``optimizer``, ``damping``, ``adam``
    The statistics of the policy's inputs, the multiplier of ``c``, and the moments of ``step_rule="adam"``.
``progress``, ``rng``
    The record of returns that stopping reads, and the generator.

Format 7 has version 1 of ``estimator``. Its ``data`` lacks the newer arguments, which take their defaults, and its
memory has no past observations.

A replay buffer file is a zip archive of such a tree alone, with the parts ``replay_buffer``, ``scheduler`` (the
unfinished rollout), ``collector`` (its noise), ``model`` (the last observations) and optionally ``extra`` (the
demonstrations, and the check of ``compute_reward``). Neither tree holds a pickle.
"""

import io
import json
import pathlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sb3_polyak.archive import Target, add_state, open_archive, read_state, write_archive
from sb3_polyak.update.env_offsets import EnvOffsets

FORMAT_VERSION = 8


def _migrate_estimator(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has a running mean of each environment's reward offset, and a critic of the default width."""
    if "trainer" not in state:
        return state
    reward_stats = dict(state["reward_stats"])
    means = reward_stats["mean"] + reward_stats.pop("env_offsets")
    env_offsets = replace(EnvOffsets.make_empty(len(means)), mean=means, n_blocks=np.full(len(means), 2.0))
    trainer = state["trainer"] | {"initial_replay_ratio": None}
    return state | {"reward_stats": reward_stats, "env_offsets": vars(env_offsets), "trainer": trainer}


MIGRATIONS = {"estimator": [_migrate_estimator]}
"""For each part, the functions that take its state from version 1 to the present one."""


def write_parts(path: Target, archive: io.BytesIO, parts: Mapping[str, Any]) -> None:
    """Add the parts to an archive, which may be empty, and write it atomically."""
    versions = {name: 1 + len(MIGRATIONS.get(name, ())) for name in parts}
    add_state(archive, {name: {"version": versions[name], "state": state} for name, state in parts.items()})
    write_archive(path, archive)


def read_parts(path: Target) -> dict[str, Any]:
    """What :func:`write_parts` was given, migrated to the present versions."""
    parts = read_state(path)
    for name, part in parts.items():
        migrations = MIGRATIONS.get(name, [])
        if not isinstance(part, dict) or part.get("version") not in range(1, len(migrations) + 2):
            raise ValueError(f"The part {name!r} of {path} has a version that this sb3-polyak cannot read. Upgrade it.")
        for migrate in migrations[part["version"] - 1 :]:
            part["state"] = migrate(part["state"])
    return {name: part["state"] for name, part in parts.items()}


def get_replay_buffer_path(path: Target) -> Target:
    """The path with SB3's suffix for replay buffers, if it has none."""
    return f"{path}.pkl" if isinstance(path, (str, pathlib.Path)) and not pathlib.Path(path).suffix else path


def read_header(path: Target, algorithm: str) -> dict[str, Any]:
    """The plain entries of a saved model's ``data``, once they show that this version can open it."""
    with open_archive(path) as archive:
        header = json.loads(archive.read("data"))
    if header.get("algorithm") != algorithm:
        raise ValueError(
            f"{path} was not saved by {algorithm}. To start from another algorithm's policy, load it with its own "
            "class, then call model.policy.load_state_dict(other.policy.state_dict())."
        )
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {header['format_version']}, and this sb3-polyak reads up to "
            f"{FORMAT_VERSION}. Upgrade sb3-polyak."
        )
    return header


def derive_seed(seed: int, n_steps: int) -> int:
    """A seed for a run that resumes after ``n_steps``, so that it does not replay its first episodes."""
    return int(np.random.SeedSequence([seed, n_steps]).generate_state(1)[0] // 2) if n_steps else seed
