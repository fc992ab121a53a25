import numpy as np
import pytest

from sb3_polyak.functional.convergence import estimate_noise, has_improved, has_no_trend, is_flat


@pytest.mark.parametrize("slope", [0, 10])
def test_noise_estimate_ignores_linear_trend(slope):
    curve = slope * np.arange(10_000) + np.random.default_rng(0).normal(0, 3, 10_000)
    assert estimate_noise(curve) == pytest.approx(3, rel=0.03)


def test_is_flat_accepts_white_noise_at_two_sigma_rate():
    curves = np.random.default_rng(0).normal(100, 1, (1000, 200))
    assert np.mean([is_flat(curve) for curve in curves]) == pytest.approx(0.954, abs=0.025)


@pytest.mark.parametrize("scale", [1e-9, 1.0, -1e9])
def test_is_flat_rejects_trend_and_accepts_constant_at_any_scale(scale):
    assert not is_flat(scale * (0.3 * np.arange(20) + np.random.default_rng(0).normal(size=20)))
    assert is_flat(np.full(21, 0.1 * scale))


@pytest.mark.parametrize(("factor", "expected"), [(0.99, False), (1.01, True)])
def test_has_improved_requires_margin_standard_errors(factor, expected):
    late, standard_error = np.tile([-1.0, 1.0], 8), np.sqrt(1 / 4 + 1 / 16)
    assert has_improved(np.full(4, -5 * factor * standard_error), late, margin=5) == expected


def test_has_improved_detects_gain_within_first_point():
    late = np.tile([-1.0, 1.0], 10)
    assert has_improved(np.array([-6.0, *late[1:]]), late, margin=5)
    assert not has_improved(np.array([6.0, *late[1:]]), late, margin=5)


def test_has_improved_ignores_rounding_error():
    assert not has_improved(np.full(20, 1 - 1e-9), np.ones(20), margin=5)


def test_trend_is_detected_among_frequent_huge_outliers():
    rng = np.random.default_rng(0)
    outliers = -1000.0 * (np.arange(100) % 3 == 0) * rng.integers(1, 4, 100)
    assert has_no_trend(outliers + rng.normal(0, 0.01, 100), n_groups=20)
    assert not has_no_trend(outliers + np.linspace(0.5, 0.9, 100), n_groups=20)
