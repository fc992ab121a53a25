"""The command ``sb3-polyak reproduce``."""

import argparse
from collections.abc import Iterable

from sb3_polyak.errors import require
from sb3_polyak.experiments.jobs import Job
from sb3_polyak.experiments.paper.control import ENVPOOL_TASKS, learn_task
from sb3_polyak.experiments.paper.figures import all_figures
from sb3_polyak.experiments.paper.supervised import fit_classifier
from sb3_polyak.experiments.paper.tree import train_on_tree
from sb3_polyak.experiments.paper.trials import DEFAULT, FULL, QUICK, Trial
from sb3_polyak.experiments.provenance import describe_code, get_versions
from sb3_polyak.experiments.runner import Runner, make_parser, run_command

SIMULATORS = {"tree": train_on_tree, "logistic": fit_classifier, "deep": fit_classifier}


def main(argv: list[str]) -> None:
    """Run the trials that have no cached result, then plot the figures."""
    run_command(_parser(), argv, _reproduce_figures)


def _reproduce_figures(runner: Runner) -> None:
    from sb3_polyak.experiments.paper.report import write_report

    args, figures = runner.args, all_figures(runner.args.scale)
    if unknown := [name for name in args.experiments if name not in figures]:
        raise ValueError(f"There is no experiment {unknown[0]!r}. Choose from {', '.join(figures)}.")
    selected = {name: figures[name] for name in args.experiments or figures}
    # Ordered by seed, so that an interrupted command still covers every setting
    trials = [trial for seed in args.scale.seeds for figure in selected.values() for trial in figure.trials(seed)]
    if any(trial.problem in ENVPOOL_TASKS for trial in trials) and not args.report_only:
        require("envpool", "envpool")
    print("Figures:", *write_report(selected, runner.run(create_jobs(trials)), args.out))


def create_jobs(trials: Iterable[Trial]) -> list[Job]:
    """Create one job per distinct trial, which several figures may share."""
    code, jobs = describe_code(learn_task, *SIMULATORS.values()) | get_versions("envpool"), {}
    for trial in trials:
        name, simulate = f"{trial.method}-{trial.problem}-{trial.seed}", SIMULATORS.get(trial.problem, learn_task)
        columns = {"problem": trial.problem, "setting": trial.label, "batch": trial.batch, "seed": trial.seed}
        jobs[repr(columns)] = Job(name, simulate, trial, code, columns)
    return list(jobs.values())


def _parser() -> argparse.ArgumentParser:
    experiments = "".join(f"\n  {name:<10}{figure.summary}" for name, figure in all_figures(DEFAULT).items())
    parser = make_parser("reproduce", "Draw the paper's figures anew.", f"experiments:{experiments}", "reproduction")
    parser.add_argument("experiments", nargs="*", metavar="EXPERIMENT", help="(default: all)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--quick", dest="scale", action="store_const", const=QUICK, help="tiny runs, which show only that it works")
    add("--full", dest="scale", action="store_const", const=FULL, help="the paper's 500 episodes on every task")
    parser.set_defaults(scale=DEFAULT)
    return parser
