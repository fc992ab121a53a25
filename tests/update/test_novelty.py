import pytest
import torch as th

from sb3_polyak.config import LearnerConfig
from sb3_polyak.update.novelty import NoveltyBonus

CONFIG = LearnerConfig()
N_INPUTS = 4


def make_novelty(seed=0):
    return NoveltyBonus(N_INPUTS, th.device("cpu"), CONFIG, th.Generator().manual_seed(seed))


def sample_inputs(*shape):
    return th.randn(*shape, N_INPUTS, generator=th.Generator().manual_seed(1))


def test_bonus_equals_elliptical_norm_minus_mean_over_last_sample():
    novelty, (first, second, queries) = make_novelty(), sample_inputs(3, 20)
    gram = th.eye(CONFIG.n_novelty_features, dtype=th.float64)
    for inputs, n_steps in [(first, 20), (second, 60)]:
        novelty.update(inputs, n_steps, rate=0.5)
        for features in novelty.compute_features(inputs).double():
            gram += n_steps / len(inputs) * features.outer(features)

    def compute_norms(inputs):
        return th.stack([(f @ th.linalg.solve(gram, f)).sqrt() for f in novelty.compute_features(inputs).double()])

    expected = compute_norms(queries) - compute_norms(second).mean()
    th.testing.assert_close(novelty.compute_bonus(queries), expected.float())


def test_features_have_unit_mean_squared_norm_and_ignore_extra_columns():
    novelty, inputs = make_novelty(), 5 * sample_inputs(1000)
    features = novelty.compute_features(inputs)
    assert features.square().sum(dim=1).mean().item() == pytest.approx(1, abs=0.05)
    th.testing.assert_close(novelty.compute_features(th.cat([inputs, inputs], dim=1)), features, rtol=0, atol=1e-5)


def test_bonus_is_proportional_to_inverse_square_root_of_visit_count():
    novelty, states = make_novelty(), 2 * th.eye(N_INPUTS)
    for state, count in zip(states[:3], [100, 400, 10_000], strict=True):
        novelty.update(state[None], count, rate=0.0)
    bonuses = novelty.compute_bonus(states)
    assert bonuses[:3].tolist() == pytest.approx([0.1 - 0.01, 0.05 - 0.01, 0], abs=0.005)
    assert bonuses[3] > 0.5


def test_state_dict_is_snapshot_that_restores_bonus():
    novelty, loaded, (inputs, queries) = make_novelty(), make_novelty(seed=2), sample_inputs(2, 20)
    novelty.update(inputs, 20, rate=1.0)
    state, expected = novelty.state_dict(), novelty.compute_bonus(queries)
    novelty.update(queries, 20, rate=1.0)
    loaded.load_state_dict(state)
    assert th.equal(loaded.compute_bonus(queries), expected)
