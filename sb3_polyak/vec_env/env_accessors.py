"""Access to the attributes and methods of individual environments, for each kind of vector environment."""

from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices

from sb3_polyak.async_worker import mark_wrapper_classes
from sb3_polyak.vec_env.wrappers import list_wrappers

# Each implements what `VecEnv.has_attr`, `get_attr`, `set_attr`, `env_method` and `env_is_wrapped` require
type EnvAccessor = SyncEnvAccessor | AsyncEnvAccessor | NativeEnvAccessor


def resolve_indices(venv: VecEnv, indices: VecEnvIndices) -> list[int]:
    """Resolve None, a single index and negative indices. An index out of bounds raises ``IndexError``."""
    return [range(venv.num_envs)[index] for index in venv._get_indices(indices)]


def create_accessor(env: VectorEnv) -> EnvAccessor:
    """
    Return the accessor for the kind of ``env``.

    :param env: A vector environment, wrapped or not
    """
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv):
        return SyncEnvAccessor(base)
    if isinstance(base, AsyncVectorEnv):
        return AsyncEnvAccessor(base)
    return NativeEnvAccessor(env)


class SyncEnvAccessor:
    """For environments in this process."""

    def __init__(self, env: SyncVectorEnv):
        self.envs = env.envs

    def has(self, name: str) -> bool:
        return all(env.has_wrapper_attr(name) for env in self.envs)

    def get(self, name: str, env_indices: list[int]) -> list[Any]:
        return [self.envs[env_index].get_wrapper_attr(name) for env_index in env_indices]

    def set(self, name: str, value: Any, env_indices: list[int]) -> None:
        for env_index in env_indices:
            self.envs[env_index].set_wrapper_attr(name, value)

    def call(self, name: str, args: tuple, kwargs: dict[str, Any], env_indices: list[int]) -> list[Any]:
        return [method(*args, **kwargs) for method in self.get(name, env_indices)]

    def is_wrapped(self, classes: tuple[type, ...], env_indices: list[int]) -> list[bool]:
        return [any(is_wrapped(self.envs[env_index], cls) for cls in classes) for env_index in env_indices]


class AsyncEnvAccessor:
    """For environments in worker processes. Every request goes to all workers."""

    def __init__(self, env: AsyncVectorEnv):
        self.env = env

    def has(self, name: str) -> bool:
        return all(self.env.call("has_wrapper_attr", name))

    def get(self, name: str, env_indices: list[int]) -> list[Any]:
        self._require_attribute(name)
        # `AsyncVectorEnv.get_attr` would call the attribute if it could.
        values = self.env.call("get_wrapper_attr", name)
        return [values[env_index] for env_index in env_indices]

    def set(self, name: str, value: Any, env_indices: list[int]) -> None:
        _require_all_envs(self.env, name, env_indices)
        self.env.set_attr(name, [value] * self.env.num_envs)

    def call(self, name: str, args: tuple, kwargs: dict[str, Any], env_indices: list[int]) -> list[Any]:
        _require_all_envs(self.env, name, env_indices)
        if name in ("reset", "step", "close"):
            raise ValueError(f"AsyncVectorEnv does not allow {name!r} through env_method; call {name}() instead.")
        self._require_attribute(name)
        results = self.env.call(name, *args, **kwargs)
        return [results[env_index] for env_index in env_indices]

    def is_wrapped(self, classes: tuple[type, ...], env_indices: list[int]) -> list[bool]:
        # Workers can only call attributes of their environment: mark the classes there, then query the mark
        mark = "_is_one_of_" + "_".join(str(id(cls)) for cls in classes)
        self.env.set_attr("_mark_wrappers", mark_wrapper_classes)
        self.env.call("_mark_wrappers", [(cls.__module__, cls.__qualname__) for cls in classes], mark)
        found = self.env.call("has_wrapper_attr", mark)
        return [found[env_index] for env_index in env_indices]

    def _require_attribute(self, name: str) -> None:
        # Check first, because any exception in a worker terminates it
        if not self.has(name):
            raise AttributeError(f"Not every environment of {self.env} has an attribute {name!r}.")


class NativeEnvAccessor:
    """For a natively vectorized environment, which is one object with shared attributes."""

    def __init__(self, env: VectorEnv):
        self.env = env
        self.layers = [*list_wrappers(env), env.unwrapped]

    def has(self, name: str) -> bool:
        return hasattr(self._find_owner(name), name)

    def get(self, name: str, env_indices: list[int]) -> list[Any]:
        return [getattr(self._find_owner(name), name)] * len(env_indices)

    def set(self, name: str, value: Any, env_indices: list[int]) -> None:
        _require_all_envs(self.env, name, env_indices)
        setattr(self._find_owner(name), name, value)

    def call(self, name: str, args: tuple, kwargs: dict[str, Any], env_indices: list[int]) -> list[Any]:
        _require_all_envs(self.env, name, env_indices)
        result = getattr(self._find_owner(name), name)(*args, **kwargs)
        if isinstance(result, np.ndarray) and result.shape[:1] == (self.env.num_envs,):
            return list(result[env_indices])
        return [result] * len(env_indices)

    def is_wrapped(self, classes: tuple[type, ...], env_indices: list[int]) -> list[bool]:
        return [False] * len(env_indices)

    def _find_owner(self, name: str) -> VectorEnv:
        return next((layer for layer in self.layers if hasattr(layer, name)), self.layers[-1])


def _require_all_envs(env: VectorEnv, name: str, env_indices: list[int]) -> None:
    if sorted(env_indices) != list(range(env.num_envs)):
        raise ValueError(
            f"{type(env.unwrapped).__name__} cannot set or call {name!r} in some environments only. "
            "Omit `indices`, or use a SyncVectorEnv."
        )
