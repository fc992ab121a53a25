"""Section 5.1: logistic regression on separable data, by a linear model and by a small deep network."""

from collections.abc import Callable

import torch as th
from stable_baselines3.common.torch_layers import create_mlp

from sb3_polyak.experiments.jobs import Rows
from sb3_polyak.experiments.paper.trials import Trial
from sb3_polyak.optim import SPS, TwinPolyak

OPTIMIZERS: dict[str, Callable[..., th.optim.Optimizer]] = {"sgd": th.optim.SGD, "sps": SPS, "twins": TwinPolyak}
HIDDEN_LAYERS = {"logistic": [], "deep": [32, 32]}
N_EXAMPLES, N_FEATURES = 1000, 20
MARGIN = 0.1
N_RECORDS = 100


def make_examples(problem: str) -> tuple[th.Tensor, th.Tensor]:
    """Gaussian inputs, labelled ±1 by a plane or, for ``deep``, by the product of two. None is within the margin."""
    planes = th.nn.functional.normalize(th.randn(N_FEATURES, 2 if problem == "deep" else 1), dim=0)
    inputs = th.randn(2 * N_EXAMPLES, N_FEATURES)
    inputs = inputs[(inputs @ planes).abs().amin(dim=1) > MARGIN][:N_EXAMPLES]
    return inputs.double(), (inputs @ planes).prod(dim=1).sign().double()


def fit_classifier(trial: Trial) -> Rows:
    """Record the loss over all examples. Each call of the closure draws its own batch, as in section 4.2."""
    th.manual_seed(trial.seed)
    inputs, labels = make_examples(trial.problem)
    model = th.nn.Sequential(*create_mlp(N_FEATURES, 1, HIDDEN_LAYERS[trial.problem])).double()
    optimizer = OPTIMIZERS[trial.method](model.parameters(), **trial.settings)

    def compute_loss(indices: th.Tensor | slice) -> th.Tensor:
        return th.nn.functional.softplus(-labels[indices] * model(inputs[indices])[:, 0]).mean()

    def closure() -> float:
        optimizer.zero_grad()
        loss = compute_loss(th.randint(len(labels), (trial.batch,)))
        loss.backward()
        return loss.item()

    rows = []
    for update in range(trial.updates + 1):
        if update > 0:
            optimizer.step(closure)
        if update % max(trial.updates // N_RECORDS, 1) == 0:
            rows.append({"update": update, "loss": compute_loss(slice(None)).item()})
    return rows
