"""What a benchmark compares: labelled algorithms, on tasks, over seeds."""

import json
import math
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from itertools import product
from typing import Any, Self

import gymnasium as gym

from sb3_polyak.experiments.action_repeat import ActionRepeatVecEnv
from sb3_polyak.experiments.algorithms import NORMALIZED, get_import_path, get_single_env_arguments
from sb3_polyak.experiments.benchmark.suites import Suite, Task, find_task
from sb3_polyak.experiments.benchmark.training import N_BINS, Recorder, Run, train
from sb3_polyak.experiments.evaluation import EVAL_SEED, make_single_eval_env
from sb3_polyak.experiments.jobs import Job
from sb3_polyak.experiments.provenance import PACKAGE, describe_code, describe_task_code, get_versions, hash_sources
from sb3_polyak.parsing.key_values import read_value, split_pairs
from sb3_polyak.spaces import get_policy_alias

RANDOM_EPISODES = 20


@dataclass(frozen=True)
class Entry:
    """
    One row of the table and one line in the plots.

    :param arguments: For the algorithm's constructor.
    :param reward_scale: Multiplies the rewards that the algorithm sees. Returns are reported unscaled.
    :param frame_stack: How many observations it sees at once, under ``VecFrameStack``.
    """

    label: str
    algorithm: str
    arguments: dict[str, Any] = field(default_factory=dict)
    reward_scale: float = 1.0
    frame_stack: int | None = None


@dataclass(frozen=True)
class Plan:
    """
    Every entry on every task with every seed.

    :param checkpoints: The number of evenly spaced greedy evaluations, the last at the end of the budget.
    :param timeout_factor: If set, a run ends at this multiple of the seconds that it took to solve its task.
    """

    entries: list[Entry]
    tasks: list[Task]
    seeds: list[int]
    n_envs: int = 4
    checkpoints: int = 0
    timeout_factor: float | None = None

    def create_run(self, entry: Entry, task: Task, seed: int) -> Run:
        # A run takes the fields of the same name, so labels and score scales are no part of its cache key
        values = vars(self) | vars(entry) | vars(task)
        shared = {field.name: values[field.name] for field in fields(Run) if field.name in values}
        derived: dict[str, Any] = {
            "frame_stack": entry.frame_stack or (4 if task.atari else 1),
            "goal": task.solved if self.timeout_factor else None,
            "timeout_factor": self.timeout_factor or 1.0,
        }
        return Run(env_id=task.env_id, seed=seed, **shared | derived)

    def create_jobs(self) -> list[Job]:
        """Create the jobs, ordered by seed, so that an interrupted benchmark still covers every task and entry."""
        task_descriptions = {task.name: _describe_task(task) for task in self.tasks}
        jobs = []
        for seed, task, entry in product(self.seeds, self.tasks, self.entries):
            columns: dict[str, Any] = {"label": entry.label, "task": task.name, "lanes": self.n_envs, "seed": seed}
            columns["max_seconds"] = task.seconds
            code = task_descriptions[task.name] | describe_code(train, algorithm=entry.algorithm)
            jobs.append(
                Job(f"{entry.algorithm}-{task.name}-{seed}", train, self.create_run(entry, task, seed), code, columns)
            )
        return jobs

    def validate(self) -> Self:
        """Build every task and entry once to fail early, and return the plan with its score scales resolved."""
        labels, names = [entry.label for entry in self.entries], [task.name for task in self.tasks]
        for kind, values in {"label": labels, "task": names, "seed": [str(seed) for seed in self.seeds]}.items():
            if repeated := [name for name in values if values.count(name) > 1]:
                raise ValueError(f"The {kind} {repeated[0]} is given more than once.")
        plan = replace(self, tasks=[_resolve_score_scale(task) for task in self.tasks])
        for task, entry in product(plan.tasks, plan.entries):
            if self.timeout_factor and task.solved is None:
                raise ValueError(f"To stop once {task.name} is solved, give the return: {task.name} solved=RETURN.")
            try:
                Recorder(plan.create_run(entry, task, plan.seeds[0])).close()
            except Exception as error:  # SB3 raises many exception types for invalid arguments
                raise ValueError(f"Cannot build {entry.label} on {task.name}: {error}") from error
        return plan


def _describe_task(task: Task) -> dict[str, str]:
    """Return the part of the cache key that is the same for every algorithm on ``task``."""
    if task.action_repeat:
        return {"vec_env": hash_sources(PACKAGE.glob("vec_env/*.py"))} | get_versions("envpool")
    # The baselines' keys omit the package's source, but `get_policy_alias` selects their policy too
    with gym.make(task.env_id) as env:
        policy = {"policy": get_policy_alias(env.observation_space)}
    # AtariWrapper resizes frames with OpenCV
    return describe_task_code(task.env_id) | policy | (get_versions("cv2") if task.atari else {})


def _resolve_score_scale(task: Task) -> Task:
    random, solved = task.random or 0.0, task.solved
    try:
        if task.action_repeat:
            ActionRepeatVecEnv(task.name, 1, task.action_repeat).close()
        else:
            with closing(make_single_eval_env(task.env_id, task.measure, task.atari)) as env:
                random = _measure_random_return(env) if task.random is None else task.random
                solved = env.spec.reward_threshold if task.solved is None and env.spec else task.solved
    except Exception as error:  # A user's environment may raise anything.
        raise ValueError(f"Cannot run the task {task.name}: {type(error).__name__}: {error}") from error
    if solved is not None and solved <= random:
        raise ValueError(f"On {task.name}, solved={solved:g} must be above random={random:g}.")
    return replace(task, random=random, solved=solved)


def _measure_random_return(env: gym.Env) -> float:
    env.action_space.seed(EVAL_SEED)
    total = 0.0
    for episode in range(RANDOM_EPISODES):
        env.reset(seed=EVAL_SEED + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total += float(reward)
    return total / RANDOM_EPISODES


def parse_entries(words: list[str]) -> list[Entry]:
    """Parse tokens such as ``ppo gamma=0.9 label=short trpo``. Options that ``Entry`` lacks go to the constructor."""
    entries = []
    for name, options in _group_options(words):
        get_import_path(name)
        label = options.pop("label", " ".join([name, *(f"{key}={text}" for key, text in options.items())]))
        entry_options = {
            key: _parse_number(key, options.pop(key)) for key in ("reward_scale", "frame_stack") if key in options
        }
        entries.append(
            Entry(label, name, {key: _parse_argument(key, text) for key, text in options.items()}, **entry_options)
        )
    return entries


def add_suite_arguments(entry: Entry, suite: Suite, n_envs: int) -> Entry:
    """Add the constructor arguments by which the suite overrides an algorithm's defaults."""
    tuned = suite.arguments.get(entry.algorithm.removesuffix(NORMALIZED), {})
    return replace(entry, arguments=get_single_env_arguments(entry.algorithm, n_envs) | tuned | entry.arguments)


def parse_tasks(words: list[str], suite: Suite, **flags: Any) -> list[Task]:
    """
    Parse the tasks. Those that a suite lists default to its budget and score scale.

    :param flags: Field values for every task that does not set them itself. None keeps the task's default.
    """
    tasks = []
    for name, options in _group_options(words):
        task = replace(find_task(name, suite), **{key: flag for key, flag in flags.items() if flag})
        keys = ["steps", "seconds", "random", "solved", *["action_repeat"] * bool(task.action_repeat)]
        if unknown := options.keys() - keys:
            raise ValueError(f"The task takes {'=, '.join(keys)}=, but {name} was given {min(unknown)}=.")
        task = replace(task, **{key: _parse_number(key, text) for key, text in options.items()})
        if task.steps < N_BINS:
            raise ValueError(f"{name} needs a budget of at least {N_BINS} steps, such as: {name} steps=100000.")
        tasks.append(task)
    return tasks


def _group_options(words: list[str]) -> list[tuple[str, dict[str, str]]]:
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if "=" not in word:
            groups.append((word, []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise ValueError(f"{word} must follow the name of the algorithm or task that it applies to.")
    return [(name, split_pairs(options, "=", owner=name)) for name, options in groups]


def _parse_number(key: str, text: str) -> Any:
    number = read_value(key, text)
    if type(number) not in (int, float) or not math.isfinite(number):
        raise ValueError(f"{key} must be a number, not {text!r}.")
    number = int(number) if key in ("steps", "frame_stack", "action_repeat") else float(number)
    if number <= 0 and key not in ("random", "solved"):
        raise ValueError(f"{key} must be positive, not {text}.")
    return number


def _parse_argument(key: str, text: str) -> Any:
    value = read_value(key, text)
    try:
        json.dumps(value, sort_keys=True)  # The run's settings are stored as JSON
    except TypeError:
        raise ValueError(f"{key} must be a word, a number, or a list or dictionary of them, not {text}.") from None
    return value
