"""The benchmark's tasks and suites."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from sb3_polyak.experiments import tasks
from sb3_polyak.experiments.action_repeat import META_WORLD_PREFIX

ENV_IDS = {name: f"{tasks.__name__}:sb3_polyak/{name}-v0" for name in tasks.TASKS}
ENV_IDS["Pong"] = "ale_py:PongNoFrameskip-v4"
PUBLISHED_ALGORITHMS = ("TD-MPC2", "DreamerV3", "SAC")
PUBLISHED_STEPS = 200_000
PUBLISHED_SOURCE = (
    f"means of three seeds after {PUBLISHED_STEPS:,} decisions with an action repeat of 2, from the results in "
    "TD-MPC2's repository (Hansen, Su and Wang, <https://github.com/nicklashansen/tdmpc2>). They were measured on "
    "dm_control and Meta-World v2, whereas these runs use EnvPool's implementations and Meta-World v3"
)


@dataclass(frozen=True)
class Task:
    """
    An environment with a budget, and a way to score it.

    :param name: A key of ``ENV_IDS``, or a Gymnasium id; ``module:Env-v0`` imports the module first.
    :param steps: The budget of environment steps.
    :param random: The return that scores 0. By default, that of uniformly random actions.
    :param solved: The return that scores 1. By default, the registered ``reward_threshold``,
        or else the best return of any run in the report.
    :param eval_episodes: The episodes in each greedy evaluation.
    :param measure: The key of ``info`` whose sum is reported as the return. By default, the reward is summed.
    :param in_mean: Whether it counts in the averages over tasks.
    :param seconds: A budget of CPU seconds of training. A run ends with whichever budget is spent first.
    :param atari: Whether to preprocess as the RL Zoo does: SB3's Atari wrappers, and a stack of four frames.
    :param action_repeat: If set, ``name`` is a task of ``ActionRepeatVecEnv``, and ``steps`` counts decisions.
    :param published: Other algorithms' returns from ``PUBLISHED_SOURCE``, by algorithm.
    """

    name: str
    steps: int
    random: float | None = None
    solved: float | None = None
    eval_episodes: int = 20
    measure: str | None = None
    in_mean: bool = True
    seconds: float | None = None
    atari: bool = False
    action_repeat: int | None = None
    published: dict[str, float] = field(default_factory=dict)

    @property
    def env_id(self) -> str:
        return ENV_IDS.get(self.name, self.name)


@dataclass(frozen=True)
class Suite:
    """
    Tasks, with the defaults of the flags.

    :param arguments: For an algorithm's name, the constructor arguments that it has on these tasks.
    :param create_task: Creates a task that no suite lists, from its name.
    """

    tasks: list[Task]
    checkpoints: int = 0
    n_envs: int = 4
    algos: str = "twin_polyak_pg policy_gradient ppo trpo trpo_normalized"
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)
    create_task: Callable[[str], Task] = field(default=partial(Task, steps=0))


def create_wide_task(name: str, *published_returns: float) -> Task:
    """
    Create a DeepMind Control or Meta-World task. Its score is the fraction of TD-MPC2's return, else of the maximum.

    :param published_returns: Those of ``PUBLISHED_ALGORITHMS``, if known
    """
    max_return, eval_episodes = (1, 20) if name.startswith(META_WORLD_PREFIX) else (1000, 10)
    published = dict(zip(PUBLISHED_ALGORITHMS, published_returns, strict=False))
    solved = published.get("TD-MPC2", max_return)
    return Task(name, PUBLISHED_STEPS, 0, solved, eval_episodes, action_repeat=2, published=published)


# In MuJoCo, 1 is the best of the RL Zoo's tuned on-policy records at a million steps.
HOPPER = Task("Hopper-v5", 300_000, 12, 3618)
LOCOMOTION = [
    Task("HalfCheetah-v5", 300_000, -263, 5819),
    HOPPER,
    Task("Walker2d-v5", 300_000, -1, 4933),
    Task("Ant-v5", 300_000, -55, 4982),
]
PENDULUM = Task("Pendulum-v1", 200_000, -1230, -150)
DOUBLE_PENDULUM = Task("InvertedDoublePendulum-v5", 200_000, 50, 9350)
ZOO_ATARI_PPO = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "ent_coef": 0.01} | {
    name: LinearSchedule(start, 0.0, 1.0) for name, start in {"learning_rate": 2.5e-4, "clip_range": 0.1}.items()
}
SUITES = {
    "small": Suite(
        [
            Task("CartPole-v1", 100_000, 22, 500),
            Task("Acrobot-v1", 150_000, -500, -80),
            PENDULUM,
            Task("LunarLander-v3", 400_000, -180, 250),
            DOUBLE_PENDULUM,
            Task("Reacher-v5", 150_000, -43, -5),
        ]
    ),
    "locomotion": Suite(LOCOMOTION),
    "locomotion-long": Suite(
        [
            *(replace(task, steps=1_000_000) for task in LOCOMOTION),
            Task("Humanoid-v5", 1_000_000, 103, 5489, in_mean=False),
            Task("Swimmer-v5", 1_000_000, -5, 366, in_mean=False),
        ],
        checkpoints=10,
    ),
    "hard": Suite(
        [
            Task("BipedalWalker-v3", 300_000, -110, 290),
            Task("MountainCar-v0", 200_000, -200, -110),
            Task("MountainCarContinuous-v0", 100_000, 0, 90),
            Task("Taxi-v4", 200_000, -200, 7.5),
            # Over 20 episodes, noise alone would move this score by 0.02, and FrozenLake's by 0.13.
            Task("Trading", 60_000, -4.1, 19.3, eval_episodes=100, measure="edge"),
            Task("Battery", 200_000, 0, 80, measure="edge"),
            Task("FrozenLake-v1", 100_000, 0, 0.74, eval_episodes=500, in_mean=False),
        ]
    ),
    "staying": Suite(
        [replace(PENDULUM, steps=100_000), replace(DOUBLE_PENDULUM, steps=150_000), replace(HOPPER, steps=1_000_000)],
        checkpoints=20,
    ),
    "memory": Suite(
        [
            Task("BlindCartPole", 50_000, 22, 500),
            Task("BlindPendulum", 60_000, -1230, -200),
            Task("TMaze", 150_000, None, 4),
        ],
        checkpoints=10,
        # Only the longer stack reaches from the end of the maze back to its cue.
        algos="twin_polyak_pg memory=True recurrent_ppo ppo frame_stack=4 ppo frame_stack=24",
    ),
    "pixels": Suite(
        [Task(name, 12_000, -0.4, 0.9, eval_episodes=200) for name in ("Catch", "Catch44")],
        checkpoints=6,
        algos="twin_polyak_pg ppo",
    ),
    # 1 is what MinAtar's own DQN has at a million steps.
    "minatar": Suite(
        [Task("MinBreakout", 500_000, None, 9), Task("MinSpaceInvaders", 500_000, None, 33)],
        checkpoints=5,
        n_envs=8,
        algos="twin_polyak_pg ppo",
    ),
    "atari": Suite(
        [Task("Pong", 10_000_000, -20.7, 21, eval_episodes=3, atari=True)],
        n_envs=8,
        algos="twin_polyak_pg ppo",
        arguments={"ppo": ZOO_ATARI_PPO},
    ),
    "wide": Suite(
        [
            create_wide_task("AcrobotSwingup", 322, 267, 7),
            create_wide_task("CartpoleSwingupSparse", 838, 760, 528),
            create_wide_task("CheetahRun", 758, 493, 652),
            create_wide_task("FingerTurnHard", 800, 792, 257),
            create_wide_task("FishSwim", 601, 529, 58),
            create_wide_task("HopperHop", 285, 134, 16),
            create_wide_task("PendulumSwingup", 801, 709, 298),
            create_wide_task("QuadrupedWalk", 959, 185, 117),
            create_wide_task("ReacherHard", 946, 918, 375),
            create_wide_task("WalkerRun", 818, 492, 525),
            create_wide_task("MetaWorld/DoorOpen", 1, 0.12, 0.17),
            create_wide_task("MetaWorld/Hammer", 1, 0, 0.97),
            create_wide_task("MetaWorld/PegInsertSide", 1, 0.66, 0.57),
            create_wide_task("MetaWorld/Push", 0.73, 0.1, 0.23),
        ],
        algos="twin_polyak_pg",
        create_task=create_wide_task,
    ),
}
# For `sb3-polyak speed`: a task, the baselines' timeout as a multiple of our time, and an unsupported algorithm.
# DQN explores for a tenth of its step budget, so CartPole's is the suite's. On the others `seconds` binds first.
SPEED_TARGETS = [
    (Task("CartPole-v1", 100_000, 22, 475, seconds=60), 4, "sac"),
    (Task("Pendulum-v1", 10_000_000, -1230, -220, seconds=60), 10, "dqn"),
    (Task("HalfCheetah-v5", 100_000_000, -263, 3000, eval_episodes=4, seconds=600), 10, "dqn"),
]


def find_task(name: str, suite: Suite) -> Task:
    """Return the task from ``suite``, else from the first other suite that lists it, else a new one."""
    listed_tasks = (task for candidate in (suite, *SUITES.values()) for task in candidate.tasks)
    return next((task for task in listed_tasks if task.name == name), None) or suite.create_task(name)
