"""Section 4.1: two binary choices, one episode an update, and the Polyak step towards the known best value."""

import numpy as np
from scipy.special import entr, expit

from sb3_polyak.experiments.jobs import Rows
from sb3_polyak.experiments.paper.trials import Trial
from sb3_polyak.functional.episodes import compute_gpomdp_weights, compute_objective_terms
from sb3_polyak.functional.step_size import compute_polyak_step_size

# For the first choice, then the second. Like the paper's, they are distinct and positive.
LEAF_REWARDS = np.array([[1.0, 2.0], [3.0, 4.0]])
GAMMA = 0.99
BEST_VALUE = GAMMA * LEAF_REWARDS.max()
EXPLODED_STEP_SIZE = 1e6


def estimate_objective(logits: np.ndarray, choices: np.ndarray, alpha: float) -> tuple[float, np.ndarray]:
    """
    Return one episode's estimates of the objective and of its gradient.

    :param logits: The paper's x, y and z: the log-odds of choosing 1 at the root, and after a first choice of 0 or 1.
    :param choices: The episode's two choices.
    """
    visited = np.array([0, 1 + choices[0]])
    ones, zeros = expit(logits[visited]), expit(-logits[visited])
    episode = (np.array([0.0, LEAF_REWARDS[choices[0], choices[1]]]), entr(ones) + entr(zeros), np.array([2]))
    log_prob_weights, entropy_weights = compute_gpomdp_weights(*episode, GAMMA, alpha)
    gradient = np.zeros(3)
    gradient[visited] = log_prob_weights * np.where(choices, zeros, -ones)
    gradient[visited] -= entropy_weights * logits[visited] * ones * zeros
    return float(compute_objective_terms(*episode, GAMMA, alpha).sum()), gradient


def compute_expected_return(logits: np.ndarray) -> float:
    """Return the exact undiscounted return."""
    probabilities = expit(np.stack([-logits, logits], axis=1))
    return float(probabilities[0] @ (probabilities[1:] * LEAF_REWARDS).sum(axis=1))


def train_on_tree(trial: Trial) -> Rows:
    """Train ``trial.batch`` runs from the uniform policy. A run stops updating once its step size has exploded."""
    rng, settings = np.random.default_rng(trial.seed), trial.settings
    all_logits, exploded, rows = np.zeros((trial.batch, 3)), np.zeros(trial.batch, bool), []
    for update in range(1, trial.updates + 1):
        for run in np.flatnonzero(~exploded):
            logits = all_logits[run]
            first = int(rng.random() < expit(logits[0]))
            choices = np.array([first, rng.random() < expit(logits[1 + first])])
            objective, gradient = estimate_objective(logits, choices, settings["alpha"])
            # A gradient that has underflowed to 0 is an explosion too
            derivative = max(float(gradient @ gradient), 1e-300)
            step_size = compute_polyak_step_size(
                BEST_VALUE - objective, derivative, settings["c"], settings["max_step_size"]
            )
            exploded[run] = step_size > EXPLODED_STEP_SIZE
            logits += min(step_size, EXPLODED_STEP_SIZE) * gradient
        returns = [compute_expected_return(logits) for logits in all_logits]
        rows.append({"update": update, "exploded": float(exploded.mean()), "tree_return": float(np.mean(returns))})
    return rows
