"""The commands' shared flags, error handling and job execution."""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tqdm import tqdm

from sb3_polyak.errors import UsageError, require
from sb3_polyak.experiments.jobs import Job, Rows, load_rows, save_rows
from sb3_polyak.experiments.workers import run_locally, run_on_ray


def make_integer_type(minimum: int) -> Callable[[str], int]:
    """Return an argparse type for integers of at least ``minimum``."""

    def integer(text: str) -> int:
        number = float(text)  # Budgets are often written as 1e6.
        if not number.is_integer() or number < minimum:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {minimum}, not {text}")
        return int(number)

    return integer


def parse_seconds(text: str) -> float:
    """Parse a finite, positive number of seconds for argparse."""
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
    return float(text)


def make_parser(command: str, purpose: str, epilog: str, out: str, jobs: int = -1) -> argparse.ArgumentParser:
    """Return a parser with the flags for job execution and output directories."""
    parser = argparse.ArgumentParser(
        f"sb3-polyak {command}",
        description=f"{purpose} Repeat a command to resume it.",
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--out", type=Path, default=Path(out), help="the report's directory (default: %(default)s)")
    add("--runs", type=Path, help="the directory of finished runs, which reports can share (default: OUT/runs)")
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--jobs",
        type=make_integer_type(1),
        default=jobs,
        help=f"concurrent runs (default: {jobs if jobs > 0 else 'one per core'})",
    )
    add("--ray", nargs="?", const="auto", metavar="ADDRESS", help="train on a running Ray cluster (default: auto)")
    add("--report-only", action="store_true", help="train nothing, and report on the runs that have finished")
    return parser


def run_command(parser: argparse.ArgumentParser, argv: list[str], command: Callable[["Runner"], None]) -> None:
    """
    Parse ``argv`` and call ``command``. Invalid input, Ctrl-C and failed jobs exit with a message.

    :param parser: From :func:`make_parser`
    :param command: May import the ``benchmark`` extra, which ``--help`` does not require
    """
    runner = Runner(parser.parse_args(argv))
    if runner.args.ray:
        require("ray", "ray")
    require("benchmark", "joblib", "matplotlib", "pandas")
    try:
        command(runner)
    except (ValueError, OSError) as error:
        raise UsageError(error) from error
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes after the runs that finished.")
    if runner.failed_jobs:
        heading = "These runs failed and are omitted. The same command retries them."
        sys.exit("\n  ".join([heading, *map(str, runner.failed_jobs.values())]))
    print(f"The report is in {runner.args.out}. To repeat its runs with the same code, delete {runner.directory}.")


class Runner:
    """Runs jobs where the flags in ``args`` specify, and caches their results."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.directory = args, args.runs or args.out / "runs"
        self.failed_jobs: dict[str, Job] = {}

    def run(self, jobs: Sequence[Job], modules: Iterable[Path] = ()) -> Rows:
        """
        Run the jobs with no cached result, and return the rows of all finished jobs. Duplicates run once.

        :param modules: Python files and packages that a Ray cluster's nodes need.
        """
        for directory in (self.args.out, self.directory):
            directory.mkdir(parents=True, exist_ok=True)
        unique_jobs = {job.file_name: job for job in jobs if job.file_name not in self.failed_jobs}
        results = {name: load_rows(self.directory, job) for name, job in unique_jobs.items()}
        missing = [job for name, job in unique_jobs.items() if results[name] is None]
        if missing and not self.args.report_only:
            if self.args.ray:
                completed = run_on_ray(Job.run, missing, self.args.ray, list(modules))
            else:
                completed = run_locally(Job.run, missing, self.args.jobs)
            n_done = len(unique_jobs) - len(missing)
            for job, result in tqdm(completed, total=len(unique_jobs), initial=n_done, unit="run", smoothing=0):
                if isinstance(result, RuntimeError):
                    self.failed_jobs[job.file_name] = job
                    tqdm.write(f"Failed: {job}\n{result}", file=sys.stderr)
                else:
                    save_rows(self.directory, job, result)
                    results[job.file_name] = load_rows(self.directory, job)
        if not (rows := [job.columns | row for job in jobs for row in results.get(job.file_name) or []]):
            raise ValueError(
                f"There is nothing to report: {self.directory} contains no finished run of these settings and code."
            )
        return rows
