import os
import subprocess
import sys

import numpy as np

from sb3_polyak.experiments.workers import run_locally, track_peak_memory


def test_each_job_has_a_process_that_isolates_errors_and_crashes():
    jobs = ["__import__('os')._exit(1)", "{}['three']", "__import__('os').getpid()", "+__import__('os').getpid()"]
    outcomes = dict(run_locally(eval, jobs, 1))
    crash, error, *pids = map(outcomes.get, jobs)
    assert "terminated abruptly" in str(crash) and "KeyError: 'three'" in str(error)
    assert len({os.getpid(), *map(int, pids)}) == 3


def test_job_ends_when_its_command_is_killed():
    job = "print('started', flush=True), __import__('time').sleep(60), print('left behind', flush=True)"
    # The job needs no torch, which takes seconds to preload
    program = (
        "from sb3_polyak.experiments import workers; workers.PRELOADED.clear();"
        f"list(workers.run_locally(eval, [{job!r}], 1))"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as command:
        assert "started" in command.stdout.readline()
        command.kill()
        # The pipe closes with the last process that holds it
        assert "left behind" not in command.stdout.read()


def measure_peaks(n_bytes):
    first = track_peak_memory()
    np.ones(n_bytes, np.uint8)
    return first(), track_peak_memory()()


def test_peak_memory_excludes_earlier_peaks():
    [(_, (peak, later))] = run_locally(measure_peaks, [100_000_000], 1)
    assert 98 < peak < 120 and later is None
