"""The Polyak step for any torch model: with twins (section 4.2 of the paper), or with a known optimum (section 3.2)."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import torch as th
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from sb3_polyak.functional.step_size import compute_polyak_step_size
from sb3_polyak.validation import BOUND, FINITE, NONE, POSITIVE, Constraint, require_one_of

Closure = Callable[[], th.Tensor | float]

# The twins' approximate initial distance, as a fraction of the parameters' norm
RELATIVE_DISTANCE = 1e-3
# A tie, or a step that rounds to zero, would repeat indefinitely on a deterministic loss
STALLS_TO_RESTART = 2
# Each restart after a stall multiplies the distance by this, until the gap exceeds the rounding error, as of bfloat16
DISTANCE_GROWTH = 4
# SPS backtracks for at most MAX_ATTEMPTS steps, scaling each by BACKTRACK_FACTOR
MAX_ATTEMPTS, BACKTRACK_FACTOR = 10, 0.25


class Evaluation(NamedTuple):
    """The result of one call of the closure."""

    result: th.Tensor | float
    loss: float
    """The result as a number; infinite if it or the gradient is not finite."""
    gradients: dict[th.Tensor, th.Tensor]
    gradient_norm: float


def _compute_norm(tensors: list[th.Tensor]) -> float:
    dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    return math.hypot(*(th.linalg.vector_norm(x, dtype=th.promote_types(x.dtype, th.float32)) for x in dense))


class _PolyakOptimizer(Optimizer):
    """
    All groups share one gap and one gradient norm. Each has its own ``c`` and ``max_step_size``, and its
    ``"step_size"`` is the size last used. With no finite loss and gradient, ``step`` raises and changes no parameter.
    """

    _constraints: ClassVar[dict[str, Constraint]] = {"c": POSITIVE, "max_step_size": BOUND | NONE}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        settings = self.defaults | param_group
        if "lr" in settings:
            raise ValueError(f"{type(self).__name__} has no learning rate. `max_step_size` bounds the step size.")
        for name, constraint in self._constraints.items():
            # torch's own optimizers accept a tensor as a number
            value = settings[name]
            constraint.check(name, value.item() if isinstance(value, th.Tensor) else value)
        super().add_param_group(param_group)

    def _list_parameters(self) -> list[th.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _evaluate(self, closure: Closure | None) -> Evaluation:
        if closure is None:
            raise TypeError(f"{type(self).__name__}.step needs a closure that calls backward() and returns the loss.")
        self.zero_grad()
        with th.enable_grad():
            result = closure()
        gradients = {parameter: parameter.grad for parameter in self._list_parameters() if parameter.grad is not None}
        if result is None or not gradients:
            raise ValueError("The closure must call backward() on the loss, and return the loss.")
        # Set to None, because the next call of the closure may zero them in place
        self.zero_grad()
        loss, norm = float(result), _compute_norm(list(gradients.values()))
        return Evaluation(result, loss if math.isfinite(loss + norm) else math.inf, gradients, norm)

    def _descend(self, start: Evaluation, gap: float, get_weights: Callable[[th.Tensor], th.Tensor]) -> None:
        directional_derivative = start.gradient_norm * start.gradient_norm
        for group in self.param_groups:
            bound = None if group["max_step_size"] == "auto" else group["max_step_size"]
            group["step_size"] = compute_polyak_step_size(gap, directional_derivative, group["c"], bound)
            for parameter in group["params"]:
                if parameter in start.gradients and group["step_size"] > 0:
                    get_weights(parameter).sub_(start.gradients[parameter] * group["step_size"])

    @staticmethod
    def _restore_gradients(evaluation: Evaluation) -> th.Tensor | float:
        if evaluation.loss == math.inf:
            raise ValueError("The loss or its gradient is NaN or infinite. The parameters are unchanged.")
        for parameter, gradient in evaluation.gradients.items():
            parameter.grad = gradient
        return evaluation.result


class SPS(_PolyakOptimizer):
    """
    The stochastic Polyak step, ``min((f - optimal_loss) / (c * |g|^2), max_step_size)``. With a bound it is SPS_max.

    The plain rule diverges wherever the gradient vanishes before the loss has reached ``optimal_loss``, and no one
    bound suits losses of every scale. So by default a step backtracks until it does not increase the loss.
    It is then at most ``1 / c`` of the parameters' norm (or of 1) long, and costs 2 to 11 calls of the closure.

    :param params: The parameters, or groups of them with their own ``c`` and ``max_step_size``
    :param optimal_loss: The minimum loss of a batch
    :param c: To first order a step lowers the loss by its distance from the optimum, over ``c``
    :param max_step_size: ``"auto"`` for backtracking, the paper's bound gamma_b, or None for the plain rule
    """

    _constraints: ClassVar[dict[str, Constraint]] = {
        "optimal_loss": FINITE,
        "c": POSITIVE,
        "max_step_size": BOUND | require_one_of("auto") | NONE,
    }

    def __init__(
        self,
        params: ParamsT,
        optimal_loss: float = 0.0,
        c: float = 1.0,
        max_step_size: float | Literal["auto"] | None = "auto",
    ):
        super().__init__(params, {"optimal_loss": optimal_loss, "c": c, "max_step_size": max_step_size})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        shared = (self.param_groups or [self.defaults])[0]["optimal_loss"]
        if param_group.setdefault("optimal_loss", shared) != shared:
            raise ValueError("`optimal_loss` must be one number for all groups: pass it to the constructor.")
        super().add_param_group(param_group)

    @th.no_grad()
    def step(self, closure: Closure | None = None) -> th.Tensor | float:  # type: ignore[override]
        """
        :param closure: Computes the loss, calls ``backward`` and returns the loss. It is called once,
            and with ``max_step_size="auto"`` again for each step that is tried.
        :return: The loss before the step
        """
        start = self._evaluate(closure)
        gap = start.loss - self.param_groups[0]["optimal_loss"]
        if 0 < gap < math.inf and any(group["max_step_size"] == "auto" for group in self.param_groups):
            self._descend_with_backtracking(start, gap, closure)
        elif gap < math.inf:
            self._descend(start, gap, lambda parameter: parameter)
        return self._restore_gradients(start)

    def _descend_with_backtracking(self, start: Evaluation, gap: float, closure: Closure | None) -> None:
        before = {parameter: parameter.clone() for parameter in start.gradients}
        # Even a rejected step must be bounded: the closure may update buffers, as batch normalisation does
        gap = min(gap, max(_compute_norm(list(before.values())), 1.0) * start.gradient_norm)
        for attempt in range(MAX_ATTEMPTS):
            loss = math.inf
            try:
                self._descend(start, gap * BACKTRACK_FACTOR**attempt, lambda parameter: parameter)
                loss = self._evaluate(closure).loss
            finally:
                if loss > start.loss:
                    for parameter, weights in before.items():
                        parameter.copy_(weights)
            if loss <= start.loss:
                return
        for group in self.param_groups:
            group["step_size"] = 0.0


class TwinPolyak(_PolyakOptimizer):
    """
    Keeps a twin of the parameters. The one with the lower loss is unchanged, and the other descends its own
    gradient by ``min(gap / (c * |g|^2), max_step_size)``, where the gap is the difference of their losses.

    The twin starts one descent step away, at ``0.001 / c`` of the parameters' norm. It restarts if its loss is not
    finite, and further away if it has stalled, as under bfloat16's rounding. ``state_dict()`` contains it, so
    resuming is exact. Buffers have no twins: both calls of the closure update them.

    A step costs two gradients, and memory for two more copies of the parameters and one of their gradients.

    :param params: The parameters, or groups of them with their own ``c`` and ``max_step_size``
    :param c: To first order a step lowers the loss by ``gap / c``. Below 0.5 the gap grows until curvature stops it.
        At section 4.2's 1 only noise sustains it: the twins stall unless each call of the closure samples a new batch.
    :param max_step_size: The paper's bound gamma_b
    """

    def __init__(self, params: ParamsT, c: float = 1 / 3, max_step_size: float | None = None):
        super().__init__(params, {"c": c, "max_step_size": max_step_size})

    @th.no_grad()
    def step(self, closure: Closure | None = None) -> th.Tensor | float:  # type: ignore[override]
        """
        Compare the twins, move the worse one, and leave the better one in the parameters.

        :param closure: Computes the loss, calls ``backward`` and returns the loss. It is called once for each twin.
        :return: The better twin's loss
        """
        leader = self._evaluate(closure)
        self._initialize_twin(leader)
        self._swap()
        try:
            follower = self._evaluate(closure)
        except BaseException:
            self._swap()
            raise
        if leader_changed := follower.loss < leader.loss:
            leader, follower = follower, leader
        else:
            self._swap()
        result = self._restore_gradients(leader)

        shared_state = self.state[self._list_parameters()[0]]
        if follower.loss == math.inf:
            self._descend(follower, 0.0, self._get_twin)
            self.state.clear()
        elif self._move_twin(follower, follower.loss - leader.loss):
            shared_state.pop("n_stalls", None)
            if leader_changed:
                shared_state.pop("distance", None)
        elif follower.gradient_norm > 0:
            shared_state["n_stalls"] = shared_state.get("n_stalls", 0) + 1
            if shared_state["n_stalls"] >= STALLS_TO_RESTART:
                distance = DISTANCE_GROWTH * shared_state.get("distance", RELATIVE_DISTANCE)
                self.state.clear()
                self.state[self._list_parameters()[0]]["distance"] = distance if distance <= 1 else RELATIVE_DISTANCE
        return result

    def _move_twin(self, start: Evaluation, gap: float) -> bool:
        """:return: Whether any of its weights changed"""
        before = {parameter: self._get_twin(parameter).clone() for parameter in start.gradients}
        self._descend(start, gap, self._get_twin)
        return not all(th.equal(weights, self._get_twin(parameter)) for parameter, weights in before.items())

    def _initialize_twin(self, start: Evaluation) -> None:
        """Copy the parameters that have no twin yet. If all are new, the twin then takes one short descent step."""
        trained = [parameter for parameter in self._list_parameters() if parameter.requires_grad]
        new = [parameter for parameter in trained if "twin" not in self.state[parameter]]
        for parameter in new:
            self.state[parameter]["twin"] = parameter.clone()
        if len(new) == len(trained):
            distance = self.state[self._list_parameters()[0]].get("distance", RELATIVE_DISTANCE) * (
                _compute_norm(new) or 1.0
            )
            self._descend(start, distance * start.gradient_norm, self._get_twin)

    def _get_twin(self, parameter: th.Tensor) -> th.Tensor:
        return self.state[parameter]["twin"]

    def _swap(self) -> None:
        for parameter in self._list_parameters():
            if parameter.requires_grad:
                twin = self._get_twin(parameter)
                self.state[parameter]["twin"] = parameter.clone()
                parameter.copy_(twin)
