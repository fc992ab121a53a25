"""Algorithm 1 of the paper, in plain loops and double precision. It shares no code with the package."""

import torch as th


def compute_log_probs(theta, observation):
    hidden_matrix, hidden_bias, output_matrix, output_bias = theta
    hidden = th.relu(hidden_matrix @ th.tensor(observation, dtype=th.float64) + hidden_bias)
    return th.log_softmax(output_matrix @ hidden + output_bias, dim=0)


def compute_objective_and_gradient(theta, episodes, gamma, alpha):
    """Return the objective and its gradient. Each episode is a list of (observation, action, reward)."""
    theta = [tensor.clone().requires_grad_() for tensor in theta]
    objective, surrogate = 0.0, 0.0
    for episode in episodes:
        cumulative_log_prob = 0.0
        for t, (observation, action, reward) in enumerate(episode):
            log_probs = compute_log_probs(theta, observation)
            entropy = -(log_probs.exp() * log_probs).sum()
            term = gamma**t * (reward + alpha * (1 - gamma) * entropy) / len(episodes)
            cumulative_log_prob = cumulative_log_prob + log_probs[action]
            objective += term.item()
            surrogate = surrogate + cumulative_log_prob * term.detach() + term
    return objective, th.autograd.grad(surrogate, theta)


def run_iteration(thetas, batches, c, gamma_b, gamma, alpha):
    """Return the new weights of both twins, the gap and the step size."""
    (first, first_gradient), (second, second_gradient) = (
        compute_objective_and_gradient(theta, batch, gamma, alpha) for theta, batch in zip(thetas, batches, strict=True)
    )
    worse, gradient = (1, second_gradient) if first > second else (0, first_gradient)
    gap = abs(first - second)
    step_size = min(gap / (c * sum((part**2).sum().item() for part in gradient)), gamma_b)
    thetas = list(thetas)
    thetas[worse] = [tensor + step_size * part for tensor, part in zip(thetas[worse], gradient, strict=True)]
    return thetas, gap, step_size
