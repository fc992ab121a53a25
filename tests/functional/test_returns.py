import pytest
import torch as th

from sb3_polyak.functional.returns import accumulate_backward, compute_lambda_returns, compute_typical_value


def sample_uniform(*shape):
    return th.rand(shape, dtype=th.float64, generator=th.Generator().manual_seed(0))


@pytest.mark.parametrize("length", [1, 2, 3, 8, 9, 37])
def test_accumulate_backward_equals_sequential_loop_and_keeps_its_arguments(length):
    values, decays = sample_uniform(2, length, 3)
    expected = th.zeros(length + 1, 3, dtype=th.float64)
    for time in reversed(range(length)):
        expected[time] = values[time] + decays[time] * expected[time + 1]
    th.testing.assert_close(accumulate_backward(values, decays), expected[:-1])
    assert th.equal(th.stack([values, decays]), sample_uniform(2, length, 3))


@pytest.mark.parametrize("td_lambda", [0.0, 0.7, 1.0])
def test_lambda_return_is_weighted_mean_of_n_step_returns(td_lambda):
    gamma, length, termination_time, truncation_time = 0.9, 11, 3, 6
    rewards, next_values = sample_uniform(2, length, 1)
    discounts, lambdas = th.full_like(rewards, gamma), th.full_like(rewards, td_lambda)
    discounts[termination_time], lambdas[truncation_time] = 0, 0

    def compute_n_step_return(start, n):
        bootstrap = 0 if start + n - 1 == termination_time else gamma**n * next_values[start + n - 1]
        return sum(gamma**k * rewards[start + k] for k in range(n)) + bootstrap

    expected = []
    for start in range(length):
        max_n = min(end for end in (termination_time, truncation_time, length - 1) if end >= start) - start + 1
        weights = [(1 - td_lambda) * td_lambda ** (n - 1) for n in range(1, max_n)] + [td_lambda ** (max_n - 1)]
        expected.append(sum(weight * compute_n_step_return(start, n) for n, weight in enumerate(weights, 1)))
    th.testing.assert_close(compute_lambda_returns(rewards, next_values, discounts, lambdas), th.stack(expected))


@pytest.mark.parametrize(("termination_rate", "gamma"), [(0, 0.9), (0.1, 0.99), (0.2, 1), (1, 0.9), (0.3, 0)])
def test_typical_value_equals_geometric_series(termination_rate, gamma):
    expected = sum(-3 * (gamma * (1 - termination_rate)) ** time for time in range(500))
    assert compute_typical_value(-3, termination_rate, gamma) == pytest.approx(expected)


def test_typical_value_is_zero_if_series_diverges():
    assert compute_typical_value(5, termination_rate=0, gamma=1) == 0
