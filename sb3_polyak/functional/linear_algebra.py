"""Linear solvers."""

from collections.abc import Callable

import torch as th


def solve_conjugate_gradient(
    multiply: Callable[[th.Tensor], th.Tensor], target: th.Tensor, damping: float, n_iterations: int
) -> th.Tensor:
    """
    Approximate ``x = (A + damping * I)^-1 target``, where ``multiply(v)`` is ``A v``.

    Every iterate has ``x.(A + damping * I)x = target.x``. The iterations run in single precision on vectors of about
    unit norm, so they are independent of the units of ``target``. The result has the dtype of ``target``.
    """
    norm = target.norm().item()
    if norm == 0:
        return target
    residual = (target / norm).float()
    solution, direction, squared_norm = th.zeros_like(residual), residual, 1.0
    for _ in range(n_iterations):
        product = multiply(direction).add(direction, alpha=damping)
        curvature = (direction @ product).item()
        if not curvature > 0:
            break
        solution.add_(direction, alpha=squared_norm / curvature)
        residual = residual.sub(product, alpha=squared_norm / curvature)
        squared_norm, previous = (residual @ residual).item(), squared_norm
        if squared_norm < th.finfo(th.float32).eps:
            break
        direction = residual.add(direction, alpha=squared_norm / previous)
    return norm * solution.to(target)


def solve_ridge(inputs: th.Tensor, targets: th.Tensor, ridge: float) -> tuple[th.Tensor, th.Tensor]:
    """
    The ``W`` and ``b`` that minimize ``E|W x + b - y|^2 + ridge * variance * |W|^2``, in double precision.

    ``variance`` is the mean variance of the inputs, so ``ridge`` has no units.

    :param inputs: ``x``, one row per sample
    :param targets: ``y``, one row per sample
    """
    inputs, targets = inputs.double(), targets.double()
    mean = inputs.mean(dim=0)
    centered = inputs - mean
    covariance = centered.T @ centered
    covariance.diagonal().add_(ridge * covariance.diagonal().mean().item() or 1.0)
    matrix = th.linalg.solve(covariance, centered.T @ (targets - targets.mean(dim=0))).T
    return matrix, targets.mean(dim=0) - matrix @ mean


def compute_refit(
    old_inputs: th.Tensor, new_inputs: th.Tensor, matrix: th.Tensor, ridge: float, max_gain: float
) -> tuple[th.Tensor, th.Tensor]:
    """
    The changes of a linear layer's matrix and bias that keep its outputs after its inputs have changed.

    :param max_gain: No weight grows beyond this over the largest input. Inputs whose variance vanishes and returns
        would otherwise multiply the weights again and again.
    """
    # Unchanged inputs may be in other units than the rest, and would dominate the penalty
    inputs, errors = new_inputs * (old_inputs != new_inputs).any(dim=0), (old_inputs - new_inputs) @ matrix.T
    change, _ = solve_ridge(inputs, errors, ridge)
    limit = matrix.abs().clamp(min=max_gain / (inputs.abs().max().item() or th.inf))
    change = (matrix + change).clamp(-limit, limit) - matrix
    return change, errors.double().mean(dim=0) - change @ inputs.double().mean(dim=0)
