import numpy as np
import pytest
import torch as th

from sb3_polyak.functional.linear_algebra import solve_conjugate_gradient, solve_ridge

DAMPING = 0.1


def make_system(size=6):
    factor, target = th.as_tensor(np.random.default_rng(0).normal(size=(size + 1, size))).split(size)
    return factor @ factor.T, target[0]


@pytest.mark.parametrize("scale", [1e-60, 1.0, 1e60])
def test_conjugate_gradient_equals_direct_solution_at_any_scale_with_float32_product(scale):
    matrix, target = make_system()
    solution = solve_conjugate_gradient(matrix.float().mv, scale * target, DAMPING, 30)
    th.testing.assert_close(solution / scale, th.linalg.solve(matrix + DAMPING * th.eye(6), target), rtol=0, atol=5e-3)


@pytest.mark.parametrize("n_iterations", [1, 2, 4])
def test_conjugate_gradient_iterate_is_optimal_in_krylov_subspace(n_iterations):
    matrix, target = make_system()
    damped = matrix + DAMPING * th.eye(6, dtype=th.float64)
    basis = th.stack([damped.matrix_power(power) @ target for power in range(n_iterations)], dim=1)
    solution = solve_conjugate_gradient(matrix.float().mv, target, DAMPING, n_iterations)
    expected = basis @ th.linalg.solve(basis.T @ damped @ basis, basis.T @ target)
    th.testing.assert_close(solution, expected, rtol=1e-4, atol=1e-5)
    th.testing.assert_close(solution @ damped @ solution, target @ solution, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("target_value", "matrix_value"), [(0.0, 1.0), (1.0, -1.0), (1.0, float("nan"))])
def test_conjugate_gradient_returns_zero_for_zero_target_or_invalid_curvature(target_value, matrix_value):
    solution = solve_conjugate_gradient(lambda v: matrix_value * v, th.full((3,), target_value), DAMPING, 5)
    assert solution.tolist() == [0, 0, 0]


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("ridge", [1e-9, 0.5])
def test_ridge_solution_equals_augmented_least_squares_at_any_input_scale(ridge, scale):
    rng = np.random.default_rng(0)
    inputs, targets = rng.normal(5, [1, 2, 3], (40, 3)), rng.normal(2, 1, (40, 2))
    penalty = np.sqrt(40 * ridge * inputs.var(axis=0).mean()) * np.eye(3, 4)
    design = np.vstack([np.column_stack([inputs, np.ones(40)]), penalty])
    expected = np.linalg.lstsq(design, np.vstack([targets, np.zeros((3, 2))]))[0]
    matrix, bias = solve_ridge(th.as_tensor(scale * inputs), th.as_tensor(targets), ridge)
    assert scale * matrix.numpy() == pytest.approx(expected[:3].T)
    assert bias.numpy() == pytest.approx(expected[3])


def test_ridge_solution_for_constant_inputs_is_mean_target():
    matrix, bias = solve_ridge(th.ones(4, 2), th.tensor([[1.0], [2.0], [3.0], [6.0]]), 0.1)
    assert (matrix.tolist(), bias.tolist()) == ([[0, 0]], [3])
