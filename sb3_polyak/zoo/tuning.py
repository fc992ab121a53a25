"""The search space of ``-optimize``."""

from typing import Any

import optuna


def sample(trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    """
    Sample the constructor arguments of a trial. The other parameters belong to the zoo's signature for samplers.

    :param trial: The trial, which records the sampled values
    """
    # The zoo keeps the config in the study's attributes.
    if trial.study.user_attrs.get("estimator") == "gpomdp":
        # The three inputs of the paper's Algorithm 1
        trial.suggest_float("c", 0.5, 50.0, log=True)
        trial.suggest_float("max_step_size", 0.01, 10.0, log=True)
        trial.suggest_float("ent_coef", 1e-4, 0.1, log=True)
    else:
        trial.suggest_float("c", 0.2, 5.0, log=True)
        trial.suggest_float("max_kl", 0.005, 0.2, log=True)
        trial.suggest_float("one_minus_gamma", 0.001, 0.1, log=True)
        trial.suggest_float("one_minus_gae_lambda", 0.01, 0.2, log=True)
    return convert(trial.params)


def convert(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """Convert a trial's recorded parameters to constructor arguments, as ``--trial-id`` requires."""
    return {
        name.removeprefix("one_minus_"): 1 - value if name.startswith("one_minus_") else value
        for name, value in sampled_params.items()
    }


def raise_unless_trial_completed(trial: optuna.Trial, pruned: optuna.TrialPruned) -> None:
    """
    Raise the error that the zoo turned into ``pruned``, unless another trial has shown that the config can run.

    The zoo attributes every ``ValueError`` to the sampled values, and would prune every trial of an invalid config.
    """
    completed = trial.study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
    if pruned.__cause__ is not None and not completed:
        raise pruned.__cause__ from None
