"""
Sums over complete episodes, and the paper's objective with its GPOMDP gradient (sections 3.1 and 4.1).

Episodes are concatenated in flat arrays with one entry per step, and ``lengths`` contains each episode's step count.

The objective is ``L = V + alpha * E[H]``, where ``H`` is the policy's entropy in a state drawn from the discounted
visitation distribution ``d(s) = (1 - gamma) * sum_t gamma^t * P(s_t = s)``.
"""

import numpy as np
import scipy


def compute_time_steps(lengths: np.ndarray) -> np.ndarray:
    """Return the index ``t`` of each step within its episode."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def compute_episode_sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the sum of ``values`` over each episode."""
    return np.add.reduceat(values, np.cumsum(lengths) - lengths)


def compute_sums_to_go(values: np.ndarray, lengths: np.ndarray, discount: float) -> np.ndarray:
    """Return ``y[t] = values[t] + discount * y[t + 1]``, where ``y`` is 0 after the end of each episode."""
    # Filter across all episodes at once, then subtract the contribution of the later episodes from each
    global_sums = scipy.signal.lfilter([1.0], [1.0, -discount], values[::-1])[::-1]
    next_episode_sums = np.append(global_sums, 0.0)[np.cumsum(lengths)]
    remaining_steps = np.repeat(lengths, lengths) - compute_time_steps(lengths)
    return global_sums - discount**remaining_steps * np.repeat(next_episode_sums, lengths)


def compute_objective_terms(
    rewards: np.ndarray, entropies: np.ndarray, lengths: np.ndarray, gamma: float, alpha: float
) -> np.ndarray:
    """Return ``gamma^t * (r[t] + alpha * (1 - gamma) * H[t])``, whose episode sum is an unbiased estimate of ``L``."""
    return gamma ** compute_time_steps(lengths) * (rewards + alpha * (1 - gamma) * entropies)


def compute_gpomdp_weights(
    rewards: np.ndarray, entropies: np.ndarray, lengths: np.ndarray, gamma: float, alpha: float
) -> tuple[np.ndarray, np.ndarray]:
    """
    Return the weights ``u`` and ``w`` of ``grad L = sum_t u[t] * grad log pi(a_t | s_t) + w[t] * grad H[t]``.

    GPOMDP credits each term of the objective to all the actions up to it. Entropy appears in both weights,
    because the policy determines both the entropy in a state and the probability of visiting that state.
    """
    discounts = gamma ** compute_time_steps(lengths) / len(lengths)
    entropy_coef = alpha * (1 - gamma)
    return discounts * compute_sums_to_go(rewards + entropy_coef * entropies, lengths, gamma), discounts * entropy_coef
