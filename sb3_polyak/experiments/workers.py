"""Run independent jobs on local cores or a Ray cluster. Results and errors are yielded in completion order."""

import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver
from pathlib import Path
from typing import Any

import psutil

type Results[Job] = Iterator[tuple[Job, Any]]
# torch imports its compiler when the first optimiser is built.
PRELOADED = ["sb3_contrib", "sb3_polyak.policy_gradient", "sb3_polyak.twin_polyak_pg", "torch._dynamo"]


class StopTraining(Exception):
    """Ends ``learn`` from outside. A callback could, but it would add overhead to this package's algorithms."""


def run_locally[Job](function: Callable[[Job], Any], jobs: list[Job], n_workers: int) -> Results[Job]:
    """
    Run each job in a new process, which isolates its peak memory and its crashes.

    :param n_workers: The number of concurrent jobs; -1 for one per core.
    """
    from joblib import Parallel, delayed

    context = _get_preloaded_context()

    def run_in_process(job: Job) -> tuple[Job, Any]:
        with ProcessPoolExecutor(1, context, _exit_with_parent) as pool:
            future = pool.submit(function, job)
            error = future.exception()
        return job, RuntimeError(
            "".join(traceback.format_exception(error.__cause__ or error))
        ) if error else future.result()

    return Parallel(n_workers, backend="threading", return_as="generator_unordered")(map(delayed(run_in_process), jobs))


def _exit_with_parent() -> None:
    """Exit when the command is killed, because no process would store the job's result."""

    def wait_for_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def _get_preloaded_context() -> multiprocessing.context.BaseContext:
    """Return a context whose processes are forked from a server that has imported ``PRELOADED``."""
    if sys.platform == "win32":
        return multiprocessing.get_context("spawn")
    forkserver.set_forkserver_preload(PRELOADED)
    # The server imports from its working directory first, and the user's may contain another copy of this package
    directory = os.getcwd()
    os.chdir(Path(__file__).parents[2])
    forkserver.ensure_running()
    os.chdir(directory)
    return multiprocessing.get_context("forkserver")


def run_on_ray[Job](function: Callable[[Job], Any], jobs: list[Job], address: str, modules: list[Path]) -> Results[Job]:
    """
    Run jobs on a Ray cluster, one CPU each. Its nodes need this package, but no shared file system.

    :param modules: Python files and packages to send to the nodes.
    """
    import ray

    # Ray's workers fail to start on an empty list of modules.
    runtime_env = {"py_modules": [str(module) for module in modules]} if modules else None
    with ray.init(address, runtime_env=runtime_env):
        remote = ray.remote(num_cpus=1)(function)
        pending = {remote.remote(job): job for job in jobs}
        while pending:
            [ready], _ = ray.wait(list(pending))
            try:
                result = ray.get(ready)
            except ray.exceptions.RayError as error:
                result = RuntimeError(str(error))
            yield pending.pop(ready), result


def track_peak_memory() -> Callable[[], float | None]:
    """Return a function that gives the peak RSS in MB above the current RSS, or None if an earlier peak is higher."""

    def get_peak_rss() -> int:
        if sys.platform == "win32":
            return psutil.Process().memory_info().peak_wset
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    initial_rss, earlier_peak = psutil.Process().memory_info().rss, get_peak_rss()
    return lambda: (get_peak_rss() - initial_rss) / 1e6 if get_peak_rss() > earlier_peak else None
