"""Environments in Ray workers, for simulators that take milliseconds per step. Ray is imported lazily."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from cloudpickle import dumps, loads
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_polyak.errors import require
from sb3_polyak.validation import BOUND, NONE, POSITIVE, require_integer
from sb3_polyak.vec_env.batches import Info
from sb3_polyak.vec_env.env_accessors import resolve_indices
from sb3_polyak.vec_env.ray_worker import EnvConfig, EnvDescription, EnvWorker, WorkerContext

# A worker's count of consecutive failures is reset once it has survived this many steps
RECOVERY_STEPS = 100
CLOSE_TIMEOUT = 10.0


@dataclass(eq=False)
class _Worker:
    env_indices: list[int]
    actor: Any = None
    steps: int = 0
    n_consecutive_failures: int = 0


# Maps each called worker to Ray's reference to its response
Requests = dict[_Worker, Any]


class RayVecEnv(VecEnv):
    """
    Runs environments in Ray workers. Each worker steps several environments concurrently, on one thread each.

    A worker that dies is replaced, with a warning. At the next step its episodes end as if by a time limit, at their
    last observation, with a reward of 0 and ``worker_died`` in the info. An environment's exception is raised here,
    with its type and its traceback.

    :param env_fns: The functions that build the environments
    :param address: The cluster to join, as for ``ray.init``. By default, the Ray that this process already uses, else
        that in ``RAY_ADDRESS``, else a new local one.
    :param n_workers: The number of processes. By default, one per CPU of the cluster. At most one per environment.
    :param max_restarts: The limit on a worker's consecutive restarts. Surviving 100 steps resets the count.
    :param start_timeout: The seconds that a worker may take to get its resources and build its environments
    :param worker_options: Ray's options for each actor, such as ``num_gpus`` or ``runtime_env``
    :param step_timeout: The seconds to wait for a step, a reset or any other call, or None for no limit. When it
        expires, the workers are killed, this environment is closed and ``TimeoutError`` is raised.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gym.Env]],
        address: str | None = None,
        n_workers: int | None = None,
        max_restarts: int = 3,
        start_timeout: float = 300.0,
        worker_options: dict[str, Any] | None = None,
        step_timeout: float | None = 600.0,
    ):
        n_envs = len(env_fns)
        require_integer(1).check("len(env_fns)", n_envs)
        (require_integer(1) | NONE).check("n_workers", n_workers)
        require_integer(0).check("max_restarts", max_restarts)
        BOUND.check("start_timeout", start_timeout)
        (POSITIVE | NONE).check("step_timeout", step_timeout)
        require("ray", "ray")
        import ray

        from sb3_polyak.vec_env.ray_cluster import connect

        self.max_restarts, self.start_timeout, self.closed = max_restarts, start_timeout, False
        self.step_timeout = step_timeout
        self._configs = [EnvConfig(dumps(env_fn), {}) for env_fn in env_fns]
        self._context = WorkerContext.capture()
        connect(address)
        # Workers reserve no CPU, because a second RayVecEnv, as for evaluation, would wait indefinitely for it
        options: Any = {"num_cpus": 0, "scheduling_strategy": "SPREAD"} | (worker_options or {})
        self._actor_class: Any = ray.remote(**options)(EnvWorker)
        n_workers = min(n_workers or max(int(ray.cluster_resources().get("CPU", 0)), 1), n_envs)
        self._workers = [_Worker(env_indices.tolist()) for env_indices in np.array_split(np.arange(n_envs), n_workers)]
        self._step_requests: Requests = {}
        # The last observation of each environment that has been reset
        self._observations: dict[int, Any] = {}
        # For each environment whose worker died: the reset result that the next step will return
        self._pending_resets: dict[int, tuple[Any, Info]] = {}
        self._restart_rngs: dict[int, np.random.Generator] = {}
        try:
            first = self._start_workers(self._workers)[0]
            super().__init__(n_envs, first.observation_space, first.action_space)
        except BaseException:
            self._kill_workers()
            raise
        self.metadata = {**first.metadata, **self.metadata}

    def reset(self) -> VecEnvObs:
        self._observations, self._pending_resets = {}, {}
        resets = self._call("reset_env", dict(enumerate(zip(self._seeds, self._options, strict=True))))
        for index, seed in enumerate(self._seeds):
            self._observations[index], self.reset_infos[index] = resets[index]
            if seed is not None:
                self._restart_rngs[index] = np.random.default_rng(seed)
        self._reset_seeds()
        self._reset_options()
        return self._stack_observations()

    def step_async(self, actions: np.ndarray) -> None:
        if len(actions) != self.num_envs:
            raise ValueError(f"Expected one action for each of {self.num_envs} environments, got {len(actions)}.")
        if not self._observations:
            raise gym.error.ResetNeeded("Call reset() before step().")
        # The action for a restarted environment belongs to the lost episode
        arguments = {index: (action,) for index, action in enumerate(actions) if index not in self._pending_resets}
        self._step_requests = self._send("step_env", arguments)

    def step_wait(self) -> VecEnvStepReturn:
        steps = self._receive(self._step_requests)
        for worker in self._step_requests:
            worker.steps += 1
        while self._pending_resets:
            index, (first_obs, reset_info) = self._pending_resets.popitem()
            info = {"terminal_observation": self._observations[index], "TimeLimit.truncated": True, "worker_died": True}
            steps[index] = first_obs, 0.0, True, info, reset_info
        obs, rewards, dones, infos, reset_infos = zip(*(steps[index] for index in range(self.num_envs)), strict=True)
        self._observations, self.reset_infos = dict(enumerate(obs)), list(reset_infos)
        return self._stack_observations(), np.array(rewards, dtype=np.float32), np.array(dones), list(infos)

    def close(self) -> None:
        import ray

        was_open, self.closed = not self.closed, True
        if not (was_open and ray.is_initialized()):
            return
        requests = [w.actor.run.remote("close", dumps(dict.fromkeys(w.env_indices, ()))) for w in self._workers]
        try:
            for request in ray.wait(requests, num_returns=len(requests), timeout=CLOSE_TIMEOUT)[0]:
                _get_response_or_failure(request)
        finally:
            self._kill_workers()

    def _kill_workers(self) -> None:
        import ray

        for worker in self._workers:
            if worker.actor:
                ray.kill(worker.actor)

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"Images need the render mode `rgb_array`, not {self.render_mode}.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._call_for_indices(None, "has_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [value for [value] in self._call_for_indices(indices, "get_attr", attr_name)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        env_indices, pickled = resolve_indices(self, indices), dumps(value)
        self._call_for_indices(env_indices, "set_attr", attr_name, value)
        for index in env_indices:
            self._configs[index].attributes[attr_name] = pickled

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return [result for [result] in self._call_for_indices(indices, "call", method_name, method_args, method_kwargs)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [response for [response] in self._call_for_indices(indices, "env_is_wrapped", wrapper_class)]

    def _stack_observations(self) -> Any:
        batch: Any = create_empty_array(self.observation_space, self.num_envs)
        return concatenate(self.observation_space, list(self._observations.values()), batch)

    def _call_for_indices(self, indices: VecEnvIndices, method: str, *args: Any) -> list[Any]:
        env_indices = resolve_indices(self, indices)
        responses = self._call(method, dict.fromkeys(env_indices, args))
        return [responses[index] for index in env_indices]

    def _call(self, method: str, arguments: dict[int, tuple]) -> dict[int, Any]:
        """Call a method of ``WorkerEnv`` in some environments, retrying on the replacement of a dead worker."""
        responses: dict[int, Any] = {}
        while pending := {index: args for index, args in arguments.items() if index not in responses}:
            responses |= self._receive(self._send(method, pending))
        return responses

    def _send(self, method: str, arguments: dict[int, tuple]) -> Requests:
        import ray

        if self.closed or not ray.is_initialized():
            raise RuntimeError("This RayVecEnv has been closed, or Ray has been shut down.")
        requests = {}
        for worker in self._workers:
            if partition := {index: arguments[index] for index in worker.env_indices if index in arguments}:
                requests[worker] = worker.actor.run.remote(method, dumps(partition))
        return requests

    def _receive(self, requests: Requests) -> dict[int, Any]:
        """Return the responses by environment index. Dead workers have none, and are replaced."""
        self._wait_for_responses(requests)
        responses, dead_workers = self._gather_responses(requests)
        self._start_workers(dead_workers)
        return responses

    def _wait_for_responses(self, requests: Requests) -> None:
        """Block until every worker has responded or died. After ``step_timeout``, close and raise ``TimeoutError``."""
        import ray

        if not requests:
            return
        _, pending = ray.wait(list(requests.values()), num_returns=len(requests), timeout=self.step_timeout)
        if pending:
            env_indices = [
                index for worker, request in requests.items() if request in pending for index in worker.env_indices
            ]
            self.closed = True
            self._kill_workers()
            raise TimeoutError(
                f"The Ray workers of environments {env_indices} did not respond within "
                f"step_timeout={self.step_timeout} seconds, so this RayVecEnv was closed. "
                "If the simulator is only slow, increase `step_timeout` or set it to None."
            )

    def _gather_responses(self, requests: Requests) -> tuple[dict[int, Any], list[_Worker]]:
        responses: dict[int, Any] = {}
        dead_workers = []
        for worker, request in requests.items():
            result = _get_response_or_failure(request)
            if isinstance(result, Exception):
                self._record_failure(worker, result)
                dead_workers.append(worker)
            else:
                responses |= result
        return responses, dead_workers

    def _record_failure(self, worker: _Worker, cause: Exception) -> None:
        worker.n_consecutive_failures = 1 + (worker.n_consecutive_failures if worker.steps < RECOVERY_STEPS else 0)
        event = f"The Ray worker of environments {worker.env_indices} died after {worker.steps} steps"
        if worker.n_consecutive_failures > self.max_restarts:
            raise RuntimeError(
                f"{event}. Its {worker.n_consecutive_failures} consecutive failures exceed "
                f"max_restarts={self.max_restarts}. Its simulator may crash or lack memory. Ray reports: {cause}"
            ) from None
        warnings.warn(f"{event}. It is replaced, and its episodes are truncated. Ray reports: {cause}", stacklevel=1)

    def _start_workers(self, workers: list[_Worker]) -> dict[int, EnvDescription]:
        """Start a new process for each worker, and retry those that die during startup."""
        import ray

        descriptions = {}
        while workers:
            requests = {worker: self._launch_worker(worker) for worker in workers}
            _, pending = ray.wait(list(requests.values()), num_returns=len(requests), timeout=self.start_timeout)
            if pending:
                raise TimeoutError(
                    f"{len(pending)} Ray workers did not start within start_timeout={self.start_timeout} seconds. "
                    "The cluster may lack the resources in `worker_options`, or an environment's constructor may hang."
                )
            responses, workers = self._gather_responses(requests)
            for index, (description, reset) in responses.items():
                descriptions[index] = description
                self._configs[index] = self._configs[index]._replace(monitor_file=description.monitor_file)
                if reset:
                    self._pending_resets[index] = reset
        return descriptions

    def _launch_worker(self, worker: _Worker) -> Any:
        import ray

        if worker.actor:
            # The actor may be unreachable but still running
            ray.kill(worker.actor)
        worker.actor, worker.steps = self._actor_class.remote(), 0
        configs = {index: self._configs[index] for index in worker.env_indices}
        seeds = {index: self._sample_restart_seed(index) for index in worker.env_indices if index in self._observations}
        return worker.actor.start.remote(self._context, dumps((configs, seeds)))

    def _sample_restart_seed(self, index: int) -> int | None:
        """Derive a new seed from the environment's, which would itself replay the episodes that led to the failure."""
        return int(self._restart_rngs[index].integers(2**31)) if index in self._restart_rngs else None


def _get_response_or_failure(request: Any) -> dict[int, Any] | Exception:
    """Wait for a worker's response. An exception of one of its environments is re-raised."""
    import ray

    try:
        return loads(ray.get(request))
    except (ray.exceptions.RayTaskError, ray.exceptions.UnserializableException):
        # The second contains the traceback of an exception whose class this process cannot import
        raise
    except ray.exceptions.RayError as failure:
        return failure
