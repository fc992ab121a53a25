"""Parameter-free features of an input's history: the differences between its exponential moving averages."""

from itertools import accumulate, pairwise
from typing import Any

# Time constants from one step to about thirty. Saved policies depend on these values.
DECAYS = (0.0, 0.5, 0.9, 0.97)


def compute_history_features(previous_features: Any, input_change: Any, is_continuing: Any) -> list[Any]:
    """
    Return the differences between consecutive elements of ``x[t], a_1[t-1], a_2[t-1], ...``, for arrays or tensors.

    Each average ``a[t] = decay * a[t-1] + (1 - decay) * x[t]`` starts an episode at ``x[0]``. The differences from
    ``x[t]`` itself contain the same information, but all change with ``x[t]``, and together saturate the input layer.

    :param previous_features: The result of the previous step, of shape (n_envs, len(DECAYS), n_inputs)
    :param input_change: ``x[t] - x[t-1]``, of shape (n_envs, n_inputs)
    :param is_continuing: 0 where an episode starts and 1 elsewhere, of shape (n_envs, 1)
    :return: One array of shape (n_envs, n_inputs) for each decay
    """
    # x[t-1] - a[t-1] = decay * (x[t-1] - a[t-2]), where the second factor is a cumulative sum of `previous_features`
    cumulative_sums = accumulate(previous_features[:, index] for index in range(len(DECAYS)))
    lags = [decay * total for decay, total in zip(DECAYS, cumulative_sums, strict=True)]
    features = (input_change + lags[0], *(slow - fast for fast, slow in pairwise(lags)))
    return [is_continuing * feature for feature in features]
