"""
The part of ``RayVecEnv`` that runs in a worker.

Requests and responses are pickled, because the arrays that Ray itself delivers are read-only.
"""

import copyreg
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, Self

import gymnasium as gym
from cloudpickle import dumps, loads
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_polyak.vec_env.batches import Info, copy_obs, split_batch


class WorkerContext(NamedTuple):
    """The process state that a subprocess would inherit from the user's program, but a Ray worker does not."""

    working_directory: str
    path: list[str]
    specs: list[bytes]

    @classmethod
    def capture(cls) -> Self:
        specs = []
        for spec in gym.registry.values():
            # An unpicklable spec must not affect the others
            with suppress(Exception):
                specs.append(dumps(spec))
        return cls(os.getcwd(), [os.path.abspath(entry) for entry in sys.path], specs)

    def apply(self) -> None:
        # The directory may not exist on another machine
        with suppress(OSError):
            os.chdir(self.working_directory)
        sys.path += [entry for entry in self.path if entry not in sys.path]

    def create_env(self, env_fn: Callable[[], gym.Env]) -> gym.Env:
        with suppress(gym.error.UnregisteredEnv, gym.error.DeprecatedEnv):
            return env_fn()
        # Only as a fallback, because unpickling imports the module of every task
        for pickled in self.specs:
            with suppress(Exception):
                spec = loads(pickled)
                gym.registry.setdefault(spec.id, spec)
        return env_fn()


class MonitorFile(NamedTuple):
    path: str
    t_start: float


class EnvDescription(NamedTuple):
    observation_space: gym.Space
    action_space: gym.Space
    metadata: dict[str, Any]
    monitor_file: MonitorFile | None


class EnvConfig(NamedTuple):
    """
    The recipe for an environment. The fields other than ``env_fn`` restore it after a worker failure.

    :param env_fn: Pickled separately, so that the environments of a worker share no object that it references
    :param attributes: The pickled values from ``set_attr``
    """

    env_fn: bytes
    attributes: dict[str, bytes]
    monitor_file: MonitorFile | None = None


class WorkerEnv(DummyVecEnv):
    """One environment, with SB3's own rules for resets and attributes."""

    def __init__(self, config: EnvConfig, context: WorkerContext):
        monitor_file = config.monitor_file
        # A new `Monitor` truncates its file
        content = Path(monitor_file.path).read_text() if monitor_file and os.path.isfile(monitor_file.path) else None
        super().__init__([lambda: context.create_env(loads(config.env_fn))])
        if monitor_file and content and (writer := self._get_results_writer()):
            writer.file_handler.seek(0)
            writer.file_handler.write(content)
            writer.file_handler.truncate()
            self.envs[0].set_wrapper_attr("t_start", monitor_file.t_start)
        for name, value in config.attributes.items():
            self.set_attr(name, loads(value))

    def _get_results_writer(self) -> Any:
        return self.get_attr("results_writer")[0] if self.has_attr("results_writer") else None

    def describe(self) -> EnvDescription:
        writer = self._get_results_writer()
        monitor_file = MonitorFile(writer.file_handler.name, *self.get_attr("t_start")) if writer else None
        return EnvDescription(self.observation_space, self.action_space, self.metadata, monitor_file)

    def reset_env(self, seed: int | None, options: dict[str, Any]) -> tuple[Any, Info]:
        """Return the first observation and the reset info."""
        self._seeds, self._options = [seed], [options]
        return split_batch(self.reset())[0], self.reset_infos[0]

    def step_env(self, action: Any) -> tuple[Any, float, bool, Info, Info]:
        """Return the observation, the reward, ``done``, the info and the latest reset info."""
        # Not `self.step`, whose deep copies take longer than a small task's step
        obs, reward, terminated, truncated, info = self.envs[0].step(action)
        info = {**info, "TimeLimit.truncated": truncated and not terminated}
        if done := bool(terminated or truncated):
            # The reset may write to the same arrays.
            info = deepcopy({**info, "terminal_observation": obs})
            obs, self.reset_infos[0] = self.envs[0].reset()
        return copy_obs(self.observation_space, obs), float(reward), done, info, self.reset_infos[0]

    def call(self, name: str, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        return self.env_method(name, *args, **kwargs)


def _is_picklable(value: Any) -> bool:
    """Return True if ``value`` can be both pickled and unpickled."""
    try:
        loads(dumps(value))
    except Exception:
        return False
    return True


def _reduce_exception(error: Exception) -> tuple:
    """Pickle ``error`` without calling its ``__init__``. Unpicklable values are replaced by their ``repr``."""

    def make_picklable(value: Any) -> Any:
        return value if _is_picklable(value) else repr(value)

    args = tuple(map(make_picklable, error.args))
    state = {name: make_picklable(value) for name, value in vars(error).items()}
    return _create_exception, (type(error),), state | {"args": args}


def _create_exception(exception_class: type[Exception]) -> Exception:
    return exception_class.__new__(exception_class)


@contextmanager
def _make_exceptions_picklable() -> Iterator[None]:
    """Preserve the type of an exception that pickle rejects, such as one whose ``__init__`` has two arguments."""
    try:
        yield
    except Exception as error:
        if not _is_picklable(error):
            copyreg.pickle(type(error), _reduce_exception)
        raise


class EnvWorker:
    """The Ray actor. Each environment stays on one thread, as OpenGL requires. A single one uses the main thread."""

    def start(self, context: WorkerContext, request: bytes) -> bytes:
        """
        Build the environments sequentially. Ray would report an error in ``__init__`` as the actor's death.

        :param request: Each environment's ``EnvConfig``, and the seeds of those that must be reset immediately
        :return: Each environment's ``EnvDescription``, and the result of its ``reset_env``, if that was called
        """
        context.apply()
        configs, seeds = loads(request)
        self._threads = {index: ThreadPoolExecutor(1) for index in configs} if len(configs) > 1 else {}
        self._envs: dict[int, WorkerEnv] = {}
        for index, config in configs.items():
            self._envs |= self._run_concurrently({index: (WorkerEnv, config, context)})
        resets = self._run_concurrently(
            {index: (self._envs[index].reset_env, seed, {}) for index, seed in seeds.items()}
        )
        return dumps({index: (env.describe(), resets.get(index)) for index, env in self._envs.items()})

    def run(self, method: str, request: bytes) -> bytes:
        """:param request: The arguments of ``WorkerEnv``'s method, by environment index"""
        calls = {index: (getattr(self._envs[index], method), *args) for index, args in loads(request).items()}
        return dumps(self._run_concurrently(calls))

    @_make_exceptions_picklable()
    def _run_concurrently(self, calls: dict[int, tuple]) -> dict[int, Any]:
        if not self._threads:
            return {index: function(*args) for index, (function, *args) in calls.items()}
        futures = {index: self._threads[index].submit(*call) for index, call in calls.items()}
        wait(futures.values())
        return {index: future.result() for index, future in futures.items()}
