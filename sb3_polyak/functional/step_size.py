"""The Polyak step size and the KL trust region that bounds it."""

import math
from collections.abc import Callable

MAX_BACKTRACKS = 12


def compute_polyak_step_size(
    gap: float, directional_derivative: float, c: float = 1.0, max_step_size: float | None = None
) -> float:
    """
    Return the bounded stochastic Polyak step size, ``min(gap / (c * directional_derivative), max_step_size)``.

    To first order the step improves the objective by ``gap / c``. Without ``max_step_size`` it diverges as
    ``directional_derivative`` approaches 0.

    :param gap: The target value of the objective minus its current value
    :param directional_derivative: ``|g|^2`` along the gradient ``g``, or ``g.s`` along a direction ``s``
    :param c: The constant of the rule
    :param max_step_size: The paper's bound gamma_b, if any
    :return: The step size, which is 0 unless ``gap`` and ``directional_derivative`` are both positive
    """
    if not (gap > 0 and directional_derivative > 0):
        return 0.0
    step_size = gap / (c * directional_derivative)
    return step_size if max_step_size is None else min(step_size, max_step_size)


def compute_kl_step_size(curvature: float, max_kl: float) -> float:
    """
    Return the step size at which the quadratic model of the KL divergence, ``step_size^2 * curvature / 2``, is max_kl.

    :param curvature: ``s.Fs``, for the direction ``s`` and the Fisher matrix ``F``
    :param max_kl: The target divergence
    """
    return math.sqrt(2 * max_kl / curvature) if curvature > 0 else 0.0


def backtrack_step_size(step_size: float, compute_kl: Callable[[float], float], max_kl: float) -> tuple[float, float]:
    """
    Reduce ``step_size`` until the exact KL divergence is finite and at most ``max_kl``.

    :param step_size: The initial step size
    :param compute_kl: Returns the exact divergence for a step size
    :param max_kl: The bound, which may be infinite
    :return: The accepted step size and its divergence, or zeros after ``MAX_BACKTRACKS`` rejections
    """
    for _ in range(MAX_BACKTRACKS):
        kl = compute_kl(step_size)
        if math.isfinite(kl) and kl <= max_kl:
            return step_size, kl
        # The factor is clipped below at 0.1, because the quadratic KL model fails when `kl >> max_kl`
        step_size *= max(0.95 * math.sqrt(max_kl / kl) if math.isfinite(kl) else 0, 0.1)
    return 0.0, 0.0
