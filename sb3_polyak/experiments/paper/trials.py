"""The experiments' runs and their sizes. The paper gives its batch, but not its number of updates or its grids."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

TASKS = ("Acrobot-v1", "CartPole-v1", "LunarLander-v3")  # In the order of the paper's appendix.


@dataclass(frozen=True)
class Trial:
    """
    :param problem: ``tree``, ``logistic``, ``deep``, or a Gymnasium id.
    :param method: The step rule.
    :param updates: The number of updates.
    :param batch: The episodes or examples of each update. On the tree, the number of independent runs.
    :param settings: The method's arguments, as JSON values.
    :param seed: Seeds every random generator.
    """

    problem: str
    method: str
    updates: int
    batch: int
    settings: dict[str, Any] = field(default_factory=dict)
    seed: int = 0

    @property
    def label(self) -> str:
        return " ".join([self.method, *(f"{name}={value}" for name, value in self.settings.items())])

    @property
    def key(self) -> tuple[str, str, int]:
        """The identifier that the trial's runs share across seeds."""
        return self.problem, self.label, self.batch


class Size(NamedTuple):
    updates: int
    batch: int


class Grid(NamedTuple):
    """Adam's entropy weights, and the twins' values of c and gamma_b."""

    alphas: tuple[float, ...]
    constants: tuple[float, ...]
    bounds: tuple[float, ...]


@dataclass(frozen=True)
class Scale:
    """
    :param sizes: For each problem.
    :param grids: For each estimator variant that is run on every task. Their step sizes differ by a factor of 1,000.
    """

    sizes: dict[str, Size]
    grids: dict[str, Grid]
    seeds: tuple[int, ...] = (100, 200, 300)
    adam_rates: tuple[float, ...] = (0.001, 0.003, 0.01, 0.03, 0.1)
    sgd_rates: tuple[float, ...] = (0.001, 0.003, 0.01, 0.03)


DEFAULT = Scale(
    sizes={
        "tree": Size(100, 100),
        "logistic": Size(2000, 16),
        "deep": Size(2000, 16),
        "CartPole-v1": Size(100, 500),
        "Acrobot-v1": Size(100, 50),
        "LunarLander-v3": Size(60, 50),
    },
    grids={
        "printed": Grid(alphas=(0.0, 10.0), constants=(0.25, 0.5, 1.0, 5.0), bounds=(0.001, 1.0)),
        "per_episode": Grid(alphas=(0.0,), constants=(1.0, 5.0, 25.0), bounds=(0.01, 0.1, 1.0)),
    },
)
FULL = replace(DEFAULT, sizes=DEFAULT.sizes | dict.fromkeys(TASKS, Size(500, 500)))
QUICK = Scale(
    sizes={
        "tree": Size(30, 10),
        "logistic": Size(200, 16),
        "deep": Size(200, 16),
        "CartPole-v1": Size(10, 50),
        "Acrobot-v1": Size(4, 8),
        "LunarLander-v3": Size(4, 8),
    },
    grids={
        "printed": Grid(alphas=(0.0, 10.0), constants=(1.0, 5.0), bounds=(1.0,)),
        "per_episode": Grid(alphas=(0.0,), constants=(1.0, 5.0), bounds=(0.1, 1.0)),
    },
    seeds=(100,),
    adam_rates=(0.01, 0.1),
    sgd_rates=(0.001, 0.01),
)
