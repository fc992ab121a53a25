"""Rejects a run that cannot fit in memory, before its steps are collected. The constants were fitted to peak RSS."""

import math
from functools import cache
from pathlib import Path

import psutil

from sb3_polyak.data.scheduler import RolloutScheduler
from sb3_polyak.networks.functional_policy import FunctionalPolicy

# Both twins, the vectors of conjugate gradients, the critic with Adam's moments, and a snapshot of them all
BYTES_PER_WEIGHT = 160
# An update's returns, weights and distributions in double precision, and a chunk's activations
BYTES_PER_VALUE = 40
# The table, the transitions with their next observations, and the same as tensors
COPIES_PER_STEP = 5


class BatchTooLargeError(MemoryError, ValueError):
    """The batch that the arguments ask for cannot fit in this machine's memory."""


def estimate_memory(scheduler: RolloutScheduler, functional_policy: FunctionalPolicy, n_weights: int) -> int:
    """
    About how many bytes training adds to the process at its peak, once the replay buffer is full.

    :param n_weights: Of the largest network
    """
    n_steps, observation_format = scheduler.get_expected_steps(), functional_policy.format
    step_bytes = COPIES_PER_STEP * scheduler.table.data.itemsize + BYTES_PER_VALUE * functional_policy.head.n_params
    chunk_bytes = min(n_steps, functional_policy.chunk_size) * observation_format.size * BYTES_PER_VALUE
    # While the replay buffer grows, the old and the new tensors both exist
    replay_bytes = 2 * scheduler.config.buffer_bytes * scheduler.is_off_policy
    return n_steps * step_bytes + chunk_bytes + replay_bytes + BYTES_PER_WEIGHT * n_weights


@cache
def read_cgroup_limit(root: Path = Path("/")) -> float:
    """The lowest memory limit in bytes of this process's cgroup and its ancestors, or infinity if there is none."""
    limits = [math.inf]
    for line in _read_optional_file(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        # Version 2 has a single hierarchy, and names no controllers
        if not controllers or "memory" in controllers.split(","):
            filename = "memory.limit_in_bytes" if controllers else "memory.max"
            relative_path = Path(group.lstrip("/"))
            # A container mounts its own cgroup as the root, which is the last of the parents
            for directory in (relative_path, *relative_path.parents):
                text = _read_optional_file(root / "sys/fs/cgroup" / controllers / directory / filename)
                limits.append(int(text) if text.isdigit() else math.inf)
    return min(limits)


def _read_optional_file(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def check_memory(n_bytes: int, scheduler: RolloutScheduler) -> None:
    """Raise ``BatchTooLargeError`` if ``n_bytes`` exceeds the machine's memory, or the limit of the cgroup."""
    available = min(psutil.virtual_memory().total, read_cgroup_limit())
    if n_bytes > available:
        gigabyte, owner = 1e9, "this process's cgroup" if available == read_cgroup_limit() else "this machine"
        raise BatchTooLargeError(
            f"One update would hold about {scheduler.get_expected_steps():,} observations of "
            f"{scheduler.table.format.nbytes:,} bytes. With the replay buffer and the networks, that needs "
            f"{n_bytes / gigabyte:,.1f} GB of memory; {owner} has {available / gigabyte:,.1f} GB. "
            "Lower `n_episodes`, `n_steps` or the number of environments, or shrink the observations or the network."
        )
