import numpy as np
import pytest
from scipy.signal import lfilter

from sb3_polyak.functional.history_features import DECAYS, compute_history_features


def test_features_are_the_differences_between_moving_averages_of_the_episode():
    inputs = 5 + np.random.default_rng(0).standard_normal((40, 2))
    averages = [inputs[0] + lfilter([0, 1 - decay], [1, -decay], inputs - inputs[0], axis=0) for decay in DECAYS]
    expected = -np.diff([inputs, *averages], axis=0)

    # The previous episode's values must have no effect
    features, previous = np.full((1, len(DECAYS), 2), 9.0), np.array([7.0, 7.0])
    for t, current in enumerate(inputs):
        features = np.stack(compute_history_features(features, (current - previous)[None], np.array([[t > 0]])), axis=1)
        previous = current
        assert features[0] == pytest.approx(expected[:, t], abs=1e-12)
