import math

import numpy as np
import pytest

from sb3_polyak.functional.step_size import backtrack_step_size, compute_kl_step_size, compute_polyak_step_size


def test_c_of_one_half_minimizes_an_isotropic_quadratic_in_one_step():
    x = np.array([3.0, -4.0])
    value, gradient = x @ x, 2 * x
    assert x - compute_polyak_step_size(value, gradient @ gradient, c=0.5) * gradient == pytest.approx(0)


@pytest.mark.parametrize("c", [0.5, 1, 5])
def test_step_improves_a_linear_objective_by_gap_over_c(c):
    gradient = np.array([0.3, -2.0])
    assert gradient @ (compute_polyak_step_size(7.0, gradient @ gradient, c) * gradient) == pytest.approx(7 / c)


def test_max_step_size_holds_as_the_gradient_vanishes():
    assert compute_polyak_step_size(1.0, 1e-300, 5.0, max_step_size=2.0) == 2.0


@pytest.mark.parametrize(("gap", "derivative"), [(0, 1), (0, 0), (1, 0), (-1, 1), (math.nan, 1), (1, math.nan)])
def test_step_size_is_zero_unless_gap_and_directional_derivative_are_positive(gap, derivative):
    assert compute_polyak_step_size(gap, derivative, 1.0, 1.0) == 0


def test_kl_step_size_is_exact_for_a_shifted_gaussian():
    std = 0.3
    shift = compute_kl_step_size(1 / std**2, max_kl=0.05)
    assert shift**2 / (2 * std**2) == pytest.approx(0.05)


@pytest.mark.parametrize(
    "compute_kl", [lambda x: x**2, lambda x: math.expm1(x**2), lambda x: math.nan if x > 1 else x**4]
)
def test_backtracking_satisfies_max_kl(compute_kl):
    step_size, kl = backtrack_step_size(20.0, compute_kl, 0.05)
    assert step_size > 0.01
    assert kl == compute_kl(step_size) <= 0.05


def test_backtracking_keeps_a_feasible_step_size():
    assert backtrack_step_size(0.1, lambda x: x / 10, 0.05) == (0.1, 0.01)


def test_backtracking_returns_zeros_if_the_kl_is_never_finite():
    assert backtrack_step_size(1.0, lambda x: math.inf, math.inf) == (0, 0)
