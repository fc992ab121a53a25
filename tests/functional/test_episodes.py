import numpy as np
import pytest
import torch as th

from sb3_polyak.functional.episodes import (
    compute_episode_sums,
    compute_gpomdp_weights,
    compute_objective_terms,
    compute_sums_to_go,
    compute_time_steps,
)


@pytest.mark.parametrize("discount", [0, 0.5, 0.99, 1])
@pytest.mark.parametrize("seed", range(3))
def test_sums_match_explicit_loops(discount, seed):
    rng = np.random.default_rng(seed)
    episodes = [rng.normal(size=length) for length in rng.choice([1, 2, 40], size=9)]
    values, lengths = np.concatenate(episodes), np.array([len(episode) for episode in episodes])
    expected = [np.polyval(episode[t:][::-1], discount) for episode in episodes for t in range(len(episode))]
    assert compute_sums_to_go(values, lengths, discount) == pytest.approx(expected)
    assert compute_episode_sums(values, lengths) == pytest.approx([sum(episode) for episode in episodes])
    assert compute_time_steps(lengths).tolist() == [t for episode in episodes for t in range(len(episode))]


def test_gpomdp_weights_are_the_gradient_of_the_surrogate_objective():
    lengths, gamma, alpha = np.array([3, 1, 4]), 0.9, 0.3
    rewards, entropies, _log_probs = values = np.random.default_rng(0).normal(size=(3, lengths.sum()))
    tensor = th.tensor(values, requires_grad=True)
    expected_terms, surrogate = [], 0.0
    for episode in tensor.T.split(lengths.tolist()):
        for t, (reward, entropy, _) in enumerate(episode):
            term = gamma**t * (reward + alpha * (1 - gamma) * entropy)
            expected_terms.append(term.item())
            surrogate += (episode[: t + 1, 2].sum() * term.detach() + term) / len(lengths)
    surrogate.backward()

    log_prob_weights, entropy_weights = compute_gpomdp_weights(rewards, entropies, lengths, gamma, alpha)
    assert compute_objective_terms(rewards, entropies, lengths, gamma, alpha) == pytest.approx(expected_terms)
    assert entropy_weights == pytest.approx(tensor.grad[1].numpy())
    assert log_prob_weights == pytest.approx(tensor.grad[2].numpy())
