"""
One reader for the saved formats 1 to 6.

It restores what does not depend on the learner that wrote the file: both twins, the leader, the counters, the
arguments, the input statistics and the stored transitions. The critic is refitted from those during a warm-up.
"""

import math
import pickle
import zlib
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import get_action_dim

from sb3_polyak.archive import Target, read_state
from sb3_polyak.data.episode_scheduler import EpisodeScheduler
from sb3_polyak.learner import Learner

LAST_VERSION = 6
STALE_ATTRIBUTES = "leave_plateaus", "learning_state", "_lanes_in_sync", "_task_changed", "_heads_only", "_logged_at"
FORMAT_1_DEFAULTS = {"n_episodes": (3, None), "gamma": (0.99, None), "c": (0.75, 1.0), "max_kl": (0.05, 0.1)}
"""Each argument's default then, and now."""

type Episode = tuple[np.ndarray, np.ndarray | None]
"""Consecutive rows of one environment, and the observation that follows them unless they end in a termination."""


def upgrade_attributes(attributes: dict[str, Any], header: dict[str, Any], changed: Collection[str]) -> Any:
    """
    Bring the attributes that SB3 has loaded up to date, in place.

    :param changed: The arguments that the caller gave anew
    :return: Format 1's pickled state, if any
    """
    takes_defaults = header["format_version"] == 1 and attributes["estimator"] == "critic"
    is_twins = header["algorithm"] == "TwinPolyakPG"
    for name, (old, new) in FORMAT_1_DEFAULTS.items() if takes_defaults else ():
        defaults = {old, 1 / math.sqrt(get_action_dim(attributes["action_space"]))} if name == "c" else {old}
        if name not in changed and attributes[name] in defaults and (is_twins or new is None):
            attributes[name] = new
    if is_twins and "adapt_c" not in header and "adapt_c" not in changed:
        attributes["adapt_c"] = takes_defaults
    attributes["_has_new_task"] = header.get("_task_changed", False)
    return {name: attributes.pop(name, None) for name in STALE_ATTRIBUTES}["learning_state"]


def load_legacy_state(learner: Learner, path: Target, pickled_state: bytes | None, header: dict[str, Any]) -> None:
    """Restore a learner whose twins already have their weights."""
    twins, scheduler = learner.twins, learner.scheduler
    state = (
        read_state(path) if pickled_state is None else _convert_format_1(pickle.loads(pickled_state), learner, header)
    )
    saved_twins, saved_estimator, stored = state["players"], state["estimator"], state["store"]
    twins.leader_index, twins.n_consecutive_wins = saved_twins["leader"], saved_twins["streak"]
    twins.untrained_layers = saved_twins["untrained"]
    twins.record_weights()
    learner.rng.bit_generator.state = state["rng"]
    learner.optimizer.load_state_dict({name: _convert_moments(**each) for name, each in state["moments"].items()})
    n_adam_steps, *averages = state["adam"].values()
    learner.adam.load_state_dict({"position": [*map(th.as_tensor, averages), th.tensor(float(n_adam_steps))]})
    learner.damping.multiplier = saved_estimator.get("brake", {}).get("factor", 1.0)
    criterion, progress = saved_estimator["stop_rule"], learner.progress
    progress.max_kl, progress.has_warned = criterion.get("largest_kl", 0.0), criterion["warned"]
    progress.n_confirmations = criterion.get(
        "n_small_steps", learner.config.n_confirmations * criterion.get("converged", 0)
    )
    scheduler.n_steps, scheduler.n_rollouts = stored["n_played"], header["_n_updates"]

    scheduler.table.time = scheduler.n_steps
    scheduler.table.restart(scheduler.table.format.make_examples()[:0], stored["masked"])
    if isinstance(scheduler, EpisodeScheduler):
        _load_batches(scheduler, saved_estimator["schedule"], stored)
    else:
        _load_transitions(learner, stored["episodes"] if "episodes" in stored else _split_episodes(stored, learner))
    checksums = [
        {name: zlib.crc32(tensor.cpu().numpy().tobytes()) for name, tensor in twin.state_dict().items()}
        for twin in twins.modules
    ]
    if saved_twins.get("checksums", checksums) != checksums and not twins.has_zero_output_weights():
        # The user had put weights into the policy, and had not trained since
        twins.adopt_policy()
    if not twins.has_zero_output_weights():
        learner.estimator.start_warmup()


def _convert_moments(size: int, mean: np.ndarray, variance: np.ndarray, low: np.ndarray, high: np.ndarray) -> dict:
    return {"count": size, "moments": th.as_tensor(np.array([mean, variance, high - low]))}


def _make_rows(dtype: np.dtype, columns: dict[str, Any], episode_starts: np.ndarray) -> np.ndarray:
    rows = np.zeros(len(episode_starts), dtype)
    for name in columns.keys() & set(dtype.names or ()):
        if columns[name] is not None:
            rows[name] = columns[name]
    times = np.arange(len(rows))
    rows["episode_steps"] = times - np.maximum.accumulate(times * episode_starts)
    return rows


def _select_rows(stored: dict[str, Any], indices: np.ndarray, dtype: np.dtype) -> np.ndarray:
    columns = {name: column[indices - stored["first"]] for name, column in stored["rows"].items()}
    return _make_rows(dtype, columns, columns["episode_starts"])


def _split_episodes(stored: dict[str, Any], learner: Learner) -> Iterable[Episode]:
    """Follow each environment's rows through the flat table of formats 2 to 6."""
    columns, first, dtype = stored["rows"], stored["first"], learner.scheduler.table.data.dtype
    terminal_observations = dict(zip(stored["final_rows"].tolist(), stored["final_observations"][:, None], strict=True))
    is_unread, is_done = columns["strides"] > 0, columns["terminated"] | columns["truncated"]
    for index in np.flatnonzero(is_unread).tolist():
        indices: list[int] = []
        while is_unread[index] and not (indices and is_done[indices[-1]]):
            indices.append(index)
            is_unread[index], index = False, index + columns["strides"][index]
        if indices:
            last = terminal_observations.get(first + indices[-1], columns["observations"][index : index + 1])
            yield _select_rows(stored, first + np.array(indices), dtype), last


def _load_transitions(learner: Learner, episodes: Iterable[Episode]) -> None:
    """Replay the episodes in one environment. One that did not end is truncated."""
    table, replay_buffer = learner.scheduler.table, learner.estimator.replay_buffer
    episodes = list(episodes)
    if replay_buffer is None or not episodes:
        return
    table.data = np.concatenate([*(rows for rows, _ in episodes), episodes[0][0][:1]])[:, None]
    for rows, last_observation in episodes:
        table.time += len(rows)
        if last_observation is not None and not rows["terminated"][-1]:
            table.data["truncated"][table.length - 1] = True
            table.terminal_observations[table.time - 1, 0] = last_observation
    replay_buffer.add(table.get_transitions())
    learner.scheduler.discard()


def _load_batches(scheduler: EpisodeScheduler, saved: dict[str, Any], stored: dict[str, Any]) -> None:
    buffers, dtype = [], scheduler.table.data.dtype
    for batch in saved["batches"].values():
        spans = (start + stride * np.arange(length) for start, length, stride in batch.get("spans", ()))
        episode_rows = [rows for rows, _ in batch.get("episodes", ())] + [_select_rows(stored, s, dtype) for s in spans]
        counters = {name: batch[name] for name in ("quota", "n_scored", "min_steps", "n_started", "n_wins")}
        buffers.append(counters | {"policy_index": batch["player"], "episode_rows": episode_rows})
    scheduler.load_state_dict(scheduler.state_dict() | {"buffers": buffers, "moved_index": saved["moved"]})
    scheduler.n_used_steps = saved["n_used"]


def _convert_format_1(old: dict[str, Any], learner: Learner, header: dict[str, Any]) -> dict[str, Any]:
    """Format 1 keeps whole episodes as tuples, and its other state under other keys."""
    collector, batches, leader_index = old["collector"], old["collector"]["batches"], old["players"]["leader"]
    dtype = learner.scheduler.table.get_row_dtype(collector["masked"])

    def convert_episode(episode: tuple) -> Episode:
        observations, masks, actions, rewards, last_observation, terminated, *_ = episode
        columns = {"observations": observations, "masks": masks, "actions": actions, "rewards": rewards}
        rows = _make_rows(dtype, columns, np.arange(len(rewards)) == 0)
        rows["terminated" if terminated else "truncated"][-1] = True
        return rows, last_observation

    buffers = [buffer | {"episodes": list(map(convert_episode, buffer["episodes"]))} for buffer in batches["buffers"]]
    episodes = list(map(convert_episode, batches["history"] + batches["spare"]))
    episodes += [episode for buffer in buffers for episode in buffer["episodes"]]
    moment_names = "size", "mean", "variance", "low", "high"
    moments = old["players"]["moments"][leader_index]
    schedule = {
        "batches": dict(enumerate(buffers)),
        "moved": (leader_index - 1) % learner.twins.n_policies,
        "n_used": collector["n_steps"] - batches["n_unused"] - sum(len(e[0]) for b in buffers for e in b["episodes"]),
    }
    return old | {
        "moments": {name: dict(zip(moment_names, values, strict=True)) for name, values in moments.items()},
        "adam": dict(enumerate(old.get("adam", (0, 0.0, 0.0)))),
        "estimator": {"schedule": schedule, "stop_rule": old["progress"]},
        # Under VecNormalize the episodes hold normalized observations, where the replay buffer needs raw ones
        "store": {
            "n_played": collector["n_steps"],
            "masked": collector["masked"],
            "episodes": [] if header["_last_original_obs"] else episodes,
        },
    }
