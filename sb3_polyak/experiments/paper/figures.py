"""Which trials each figure shows, and how."""

from dataclasses import dataclass, replace
from typing import Any

from sb3_polyak.experiments.paper.trials import TASKS, Scale, Trial

CARTPOLE = "CartPole-v1"
LUNAR_LANDER = "LunarLander-v3"
CLASSIFIER_RATES = (0.01, 0.1, 0.3, 1.0, 10.0, 100.0)
TREE_ALPHAS = (0.0, 1.0, 100.0, 150.0)
VARIANT_NAMES = {"printed": "as printed", "per_episode": "standardised"}


@dataclass(frozen=True)
class Panel:
    """
    :param lines: For each label its trial, with no seed yet. Of several, the one with the best mean return is shown.
    :param y: The measurement to show, against ``x``.
    """

    title: str
    lines: dict[str, list[Trial]]
    y: str = "return"
    x: str = "update"

    @property
    def trials(self) -> list[Trial]:
        return [trial for line in self.lines.values() for trial in line]


@dataclass(frozen=True)
class Figure:
    summary: str
    panels: list[Panel]

    def trials(self, seed: int) -> list[Trial]:
        return [replace(trial, seed=seed) for panel in self.panels for trial in panel.trials]


def all_figures(scale: Scale) -> dict[str, Figure]:
    """Return every figure by name, the cheap ones first."""
    figures = {
        "tree": _create_tree_figure(scale),
        "figure3": _create_classifier_figure(scale),
        "figure1": _create_learning_rate_figure(scale),
        "figure4": _create_best_setting_figure(scale),
        "figure5": _create_step_size_figure(scale),
    }
    for number, task in enumerate(TASKS, start=6):
        figures[f"figure{number}"] = Figure(f"Adam's grid on {task}", _create_adam_panels(scale, task))
    for first, y in {9: "return", 12: "step_size", 15: "gap"}.items():
        for number, task in enumerate(TASKS, start=first):
            summary = f"the twins' grid on {task}: the {y.replace('_', ' ')}"
            figures[f"figure{number}"] = Figure(summary, _create_twin_panels(scale, task, y))
    return figures | {"readings": _create_variant_figure(scale), "batch": _create_batch_figure(scale)}


def _create_trials(scale: Scale, problem: str, method: str, **settings: Any) -> list[Trial]:
    return [Trial(problem, method, *scale.sizes[problem], settings)]


def _create_tree_figure(scale: Scale) -> Figure:
    lines = {
        f"α = {a:g}": _create_trials(scale, "tree", "sps", alpha=a, c=5.0, max_step_size=None) for a in TREE_ALPHAS
    }
    lines["α = 0, γ_b = 1"] = _create_trials(scale, "tree", "sps", alpha=0.0, c=5.0, max_step_size=1.0)
    panels = [Panel("Explosions", lines, "exploded"), Panel("Return, of at most 4", lines, "tree_return")]
    return Figure("section 4.1: the two-step tree, with and without entropy", panels)


def _create_classifier_figure(scale: Scale) -> Figure:
    panels = []
    for problem, title, bound in [("logistic", "Logistic regression", None), ("deep", "Deep network", 1.0)]:
        lines = {
            "Twins, c = 1": _create_trials(scale, problem, "twins", c=1.0),
            "Twins, default c": _create_trials(scale, problem, "twins"),
            "SPS (right: SPS_max)": _create_trials(scale, problem, "sps", max_step_size=bound),
            **{f"SGD {rate:g}": _create_trials(scale, problem, "sgd", lr=rate) for rate in CLASSIFIER_RATES},
        }
        panels.append(Panel(title, lines, "loss"))
    return Figure("twins, SPS and SGD on separable data", panels)


def _sweep_learning_rate(scale: Scale, task: str, method: str, variant: str, alpha: float) -> dict[str, list[Trial]]:
    rates = scale.sgd_rates if method == "sgd" else scale.adam_rates
    return {
        f"Rate {rate:g}": _create_trials(scale, task, method, learning_rate=rate, ent_coef=alpha, reading=variant)
        for rate in rates
    }


def _sweep_c(scale: Scale, task: str, variant: str, bound: float) -> dict[str, list[Trial]]:
    return {
        f"c = {c:g}": _create_trials(scale, task, "twins", c=c, max_step_size=bound, reading=variant)
        for c in scale.grids[variant].constants
    }


def _create_learning_rate_figure(scale: Scale) -> Figure:
    panels = [
        Panel(title, _sweep_learning_rate(scale, CARTPOLE, title.lower(), "printed", 0.0)) for title in ("Adam", "SGD")
    ]
    return Figure("Adam and SGD across step sizes on CartPole", panels)


def _create_step_size_figure(scale: Scale) -> Figure:
    panels = [
        Panel(f"{name.capitalize()}, γ_b = 1", _sweep_c(scale, CARTPOLE, variant, 1.0), "step_size")
        for variant, name in VARIANT_NAMES.items()
    ]
    return Figure("the twins' step size on CartPole", panels)


def _create_adam_panels(scale: Scale, task: str) -> list[Panel]:
    return [
        Panel(f"{task} {name}, α = {alpha:g}", _sweep_learning_rate(scale, task, "adam", variant, alpha))
        for variant, name in VARIANT_NAMES.items()
        for alpha in scale.grids[variant].alphas
    ]


def _create_twin_panels(scale: Scale, task: str, y: str) -> list[Panel]:
    return [
        Panel(f"{task} {name}, γ_b = {bound:g}", _sweep_c(scale, task, variant, bound), y)
        for variant, name in VARIANT_NAMES.items()
        for bound in scale.grids[variant].bounds
    ]


def _create_best_setting_figure(scale: Scale) -> Figure:
    def lines(task: str) -> dict[str, list[Trial]]:
        grids = {"Twins": _create_twin_panels(scale, task, "return"), "Adam": _create_adam_panels(scale, task)}
        best = {
            f"{method}, {name}": [
                trial for panel in grid for trial in panel.trials if trial.settings["reading"] == variant
            ]
            for variant, name in VARIANT_NAMES.items()
            for method, grid in grids.items()
        }
        return best | {"Our default setting": _create_trials(scale, task, "default")}

    panels = [Panel(task, lines(task), x=x) for x in ("update", "steps") for task in TASKS]
    return Figure("twins against Adam, each at the best of its grid, and our default", panels)


def _create_variant_figure(scale: Scale) -> Figure:
    variants: dict[str, dict[str, Any]] = {
        "As printed": {"reading": "printed"},
        "No discount": {"reading": "printed", "gamma": 1.0},
        "Undiscounted score": {"reading": "raw_score"},
        "Torch's initialisation": {"reading": "printed", "ortho_init": False},
        "Standardised over the batch": {"reading": "per_batch"},
        "Standardised in each episode": {"reading": "per_episode"},
        "The same, torch's initialisation": {"reading": "per_episode", "ortho_init": False},
    }
    twins = {
        name: _create_trials(scale, CARTPOLE, "twins", c=5.0, max_step_size=1.0, **settings)
        for name, settings in variants.items()
    }
    panels = [Panel("CartPole, c = 5, γ_b = 1", twins, y) for y in ("return", "step_size")]
    return Figure("other readings of the paper, on CartPole", panels)


def _create_batch_figure(scale: Scale) -> Figure:
    [trial] = _create_trials(scale, LUNAR_LANDER, "twins", c=5.0, max_step_size=1.0, reading="per_episode")
    batches = [scale.sizes[task].batch for task in (LUNAR_LANDER, CARTPOLE)]
    lines = {f"{batch} episodes": [replace(trial, batch=batch)] for batch in batches}
    panels = [Panel("LunarLander standardised, c = 5, γ_b = 1", lines, y) for y in ("return", "gap")]
    return Figure("the twins on LunarLander, at its own batch and at CartPole's", panels)
