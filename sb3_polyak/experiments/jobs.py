"""Jobs and their cached results. A file name hashes the settings and the code, so resuming never mixes versions."""

import hashlib
import json
import re
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch as th
from threadpoolctl import threadpool_limits

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Job:
    """
    One call of a function that measures something.

    :param name: The prefix of its file name.
    :param function: Takes the settings, and returns rows of JSON values.
    :param settings: A dataclass of JSON values, or of objects whose ``repr`` identifies them.
    :param code: The digests and versions from :mod:`sb3_polyak.experiments.provenance`.
    :param columns: Its labels in a report. They are not in the cache key, so relabelling repeats no run.
    """

    name: str
    function: Callable[[Any], Rows]
    settings: Any
    code: dict[str, str]
    columns: dict[str, Any]

    def __str__(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.columns.items() if value is not None)

    @property
    def definition(self) -> dict[str, Any]:
        return {"settings": asdict(self.settings), "code": self.code}

    @cached_property
    def file_name(self) -> str:
        digest = hashlib.sha256(json.dumps(self.definition, sort_keys=True, default=repr).encode()).hexdigest()[:12]
        return re.sub(r"[^\w.-]", "_", f"{self.name}-{digest}.json")

    def run(self) -> Rows:
        th.set_num_threads(1)
        with threadpool_limits(1):
            return self.function(self.settings)


def save_rows(directory: Path, job: Job, rows: Rows) -> None:
    """Write a job's file atomically, so that an interrupted write does not count as a finished job."""
    path = directory / job.file_name
    partial_path = path.with_suffix(".partial")
    partial_path.write_text(json.dumps(job.definition | {"rows": rows}, default=repr))
    partial_path.replace(path)


def load_rows(directory: Path, job: Job) -> Rows | None:
    """Return the stored rows of ``job``, or None if its file is missing or corrupt."""
    path = directory / job.file_name
    try:
        return [dict(row) for row in json.loads(path.read_bytes())["rows"]]
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        warnings.warn(f"{path} is truncated or corrupt, so its run counts as unfinished: {error}", stacklevel=1)
        return None
