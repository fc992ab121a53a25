"""The use cases of the table ``width``, each compared with PPO or the variant of PPO that supports it."""

from dataclasses import replace
from typing import Any

from sb3_polyak.experiments.speed.cases import SAVED_AFTER, Case, Extractor

# A higher `rate` is better; for the other metrics, lower is better
UNITS = {"rate": "steps per second", "predict": "µs", "save": "ms", "load": "ms", "size": "kB", "start": "s"}
# PPO's time per step does not depend on `n_steps`, and on images a default rollout takes most of a minute
SHORT_BATCH = {"n_steps": 64}


def _create_row(
    label: str,
    metric: str = "rate",
    baseline: str = "ppo",
    own_kwargs: Any = None,
    baseline_kwargs: Any = None,
    **shared: Any,
) -> tuple[str, str, Case, Case]:
    """Return the label, the metric, the case for TwinPolyakPG and the case for the baseline."""
    case = Case({"rate": "training", "start": "starting"}.get(metric, "using"), **shared)
    own_case = replace(case, arguments=case.arguments | (own_kwargs or {}))
    baseline_case = replace(case, algorithm=baseline, arguments=case.arguments | (baseline_kwargs or {}))
    return label, metric, own_case, baseline_case


ROWS = {
    "extractor": _create_row("Custom extractor", arguments={"policy_kwargs": {"features_extractor_class": Extractor}}),
    "gsde": _create_row("gSDE", arguments={"use_sde": True}),
    "masks": _create_row("Masks on Taxi, against MaskablePPO", baseline="maskable_ppo", env="masked"),
    "dict": _create_row("Dict observations", env="dict"),
    "memory": _create_row("Memory, against RecurrentPPO", baseline="recurrent_ppo", own_kwargs={"memory": True}),
    "images": _create_row("Images of 40x40", env="40x40", baseline_kwargs=SHORT_BATCH),
    "atari": _create_row("Images of 84x84x4", env="84x84", vec_env="stacked", baseline_kwargs=SHORT_BATCH),
    "humanoid": _create_row("Humanoid's 348 inputs", env="Humanoid-v5"),
    "wide": _create_row("`net_arch=[256, 256]`", arguments={"policy_kwargs": {"net_arch": [256, 256]}}),
    **{f"lanes{n}": _create_row(f"{n:,} environment{'s' * (n > 1)}", n_envs=n) for n in (1, 64, 1024)},
    "subproc": _create_row("`SubprocVecEnv`", vec_env="subproc"),
    "envpool": _create_row("EnvPool, 64 environments", vec_env="envpool", n_envs=64),
    "paper": _create_row("Paper mode on CartPole", env="CartPole-v1", algorithm="twin_polyak_pg_paper"),
    "predict": _create_row("`predict` on one observation", "predict"),
    **{
        f"{metric}{suffix}": _create_row(f"{label}, {policy}", metric, env=env, baseline_kwargs=SHORT_BATCH)
        for suffix, policy, env in [("", "MlpPolicy", "Pendulum-v1"), ("-cnn", "CnnPolicy", "40x40")]
        for metric, label in {"save": "`save`", "load": "`load`", "size": f"File after {SAVED_AFTER:,} steps"}.items()
    },
    "import": _create_row(
        "Importing the algorithm",
        "start",
        own_kwargs={"argv": ["-c", "from sb3_polyak import TwinPolyakPG"]},
        baseline_kwargs={"argv": ["-c", "from stable_baselines3 import PPO"]},
    ),
    "start-up": _create_row(
        "`train --help`, against the zoo's",
        "start",
        own_kwargs={"argv": ["-m", "sb3_polyak", "train", "--help"]},
        baseline_kwargs={"argv": ["-m", "rl_zoo3.train", "--help"]},
    ),
}
