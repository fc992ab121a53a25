"""Returns on tensors of shape (time, environment)."""

import torch as th


def accumulate_backward(values: th.Tensor, decays: th.Tensor) -> th.Tensor:
    """``y[t] = values[t] + decays[t] * y[t + 1]``, with ``y = 0`` past the last step, in ``log2(time)`` passes."""
    values, decays, distance = values.clone(), decays[:-1], 1
    while distance < len(values):
        # `decays[t]` is the product of the decays from `t` to `t + distance`
        values[:-distance].add_(decays * values[distance:])
        decays, distance = decays[:-distance] * decays[distance:], 2 * distance
    return values


def compute_lambda_returns(
    rewards: th.Tensor, next_values: th.Tensor, discounts: th.Tensor, lambdas: th.Tensor
) -> th.Tensor:
    """
    ``G[t] = r[t] + discounts[t] * (V[t + 1] + lambdas[t] * (G[t + 1] - V[t + 1]))``. The last step bootstraps.

    These are the targets of Peng's Q(lambda), and minus ``V[t]`` the advantages of GAE.

    :param next_values: The value of the state that each step led to
    :param discounts: gamma, or 0 where the episode terminated
    :param lambdas: lambda, or 0 where the next step does not continue the episode
    """
    decays = discounts * lambdas
    decays[-1].zero_()
    return accumulate_backward(rewards + (discounts - decays) * next_values, decays)


def compute_typical_value(mean_reward: float, termination_rate: float, gamma: float) -> float:
    """The solution of ``V = mean_reward + gamma * (1 - termination_rate) * V``, or 0 if there is none."""
    decay_rate = 1 - gamma + gamma * termination_rate
    return mean_reward / decay_rate if decay_rate > 0 else 0.0
