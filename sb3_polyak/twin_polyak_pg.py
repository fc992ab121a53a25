"""Policy gradient with the twin-model Polyak step."""

from typing import Any, ClassVar, Self

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_polyak.arguments import check_values
from sb3_polyak.base_algorithm import DEFAULT_GAE_LAMBDA, DEFAULT_STATS_WINDOW_SIZE, PolicyGradientBase
from sb3_polyak.functional.scores import compute_gap, rank_twins
from sb3_polyak.functional.step_size import compute_polyak_step_size

DEFAULT_C = 1.0
PAPER_SETTINGS: dict[str, Any] = {
    "c": 5.0,
    "max_step_size": 1.0,
    "max_kl": None,
    "n_episodes": 500,
    "n_steps": 0,
    "ent_coef": 0.01,
    "estimator": "gpomdp",
    "natural_gradient": False,
    "standardize": False,
    "noise_margin": 0.0,
    "renew_after": 1,
    "catch_up": False,
    "adapt_c": False,
}
PAPER_NETWORK: dict[str, Any] = {"net_arch": [128], "activation_fn": th.nn.ReLU}


class TwinPolyakPG(PolicyGradientBase):
    """
    Policy gradient with no learning rate. Of two twin policies the better stays frozen, and the worse takes a Polyak
    step sized by the gap between their scores.

    Paper: Li et al., "Enhancing Policy Gradient with the Polyak Step-Size Adaption", https://arxiv.org/abs/2404.07525.
    The defaults depart from it in order to learn fast; :meth:`paper` gives its Algorithm 1 exactly.

    :param policy: The policy model to use (MlpPolicy, CnnPolicy, MultiInputPolicy or an ActorCriticPolicy subclass)
    :param env: The environment to learn from: an id, a Gymnasium environment or vector environment, or a VecEnv
    :param c: The constant of the Polyak step, which gains ``gap / c`` to first order. None stands for the default.
    :param max_step_size: The paper's bound gamma_b on the step size
    :param max_kl: A bound on the mean KL divergence of one step: a number, or an SB3 schedule
    :param n_episodes: With "gpomdp", the whole episodes in a twin's batch. Otherwise a minimum rollout size.
    :param n_steps: The steps per environment in a rollout. If None, 256 over all environments at first, and more as
        training goes on. With "gpomdp", the minimum steps per environment in a twin's batch.
    :param replay_ratio: The critic's samples per environment step, from 1 to 2,048. Raise it if steps are costly: the
        critic's size and rates follow. If None, up to 32, and less for very small or very large observations.
    :param gamma: Discount factor. If None, 0.99.
    :param gae_lambda: The lambda of the returns that correct the critic's gradient, and of the buffer's advantages
    :param ent_coef: The weight of the entropy, or a schedule: the paper's alpha, or with the critic a fraction of the
        advantages' spread, in addition to the fraction that it always has
    :param estimator: "critic" for a critic that trains on a replay buffer, or "gpomdp" for the paper's batches
    :param natural_gradient: Whether to step along the natural gradient instead of the plain one
    :param standardize: Whether to fit the first layer to the units of observations, and take steps free of all units
    :param noise_margin: How many of its standard errors are added to the gap
    :param renew_after: How many comparisons in a row the leader may win before a losing follower catches up,
        and with "gpomdp" on one batch
    :param catch_up: Whether a twin that loses the lead, or keeps losing, takes its step from the leader's weights
    :param adapt_c: With the critic, whether ``c`` is only the initial constant: it then rises, up to thirtyfold,
        while steps overshoot, and otherwise falls, to 0.7 of it
    :param memory: Whether the policy and the critic also read how the observation has changed in the episode so far.
        ``predict`` then carries a state, as RecurrentPPO's does.
    :param use_masking: Whether to obey the environment's ``action_masks()``, if it has that method
    :param relabel_goals: Whether the critic also learns from achieved goals (hindsight experience replay), if the
        observation has ``achieved_goal`` and ``desired_goal`` and the environment has ``compute_reward``
    :param use_sde: Whether to use generalized State-Dependent Exploration (gSDE)
    :param sde_sample_freq: With gSDE, draw new noise every n steps; -1 for once per episode or rollout
    :param stats_window_size: The number of episodes that the ``rollout/`` logs average over
    :param tensorboard_log: The log location for TensorBoard (if None, no logging)
    :param policy_kwargs: Additional arguments to be passed to the policy on creation
    :param verbose: 0 for no output, 1 for info messages, 2 for debug messages
    :param seed: Seed for the pseudo random generators
    :param device: Device (cpu, cuda, ...). "auto" takes the GPU if there is one, but not for a standard MLP.
    :param _init_setup_model: Whether to build the networks at the creation of the instance
    """

    algorithm = "TwinPolyakPG"
    saved_policies: ClassVar[list[str]] = ["policy", "follower"]
    charts: ClassVar[dict[str, list[str]]] = {
        "Gap": ["train/gap"],
        "Step size": ["train/step_size"],
        "Scores of both twins": ["train/twin_0_score", "train/twin_1_score"],
        "KL divergence of the step": ["train/kl"],
    }

    c: float
    max_step_size: float | None
    noise_margin: float
    renew_after: int
    catch_up: bool
    adapt_c: bool

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        *,
        c: float | None = DEFAULT_C,
        max_step_size: float | None = None,
        max_kl: float | Schedule | None = 0.1,
        n_episodes: int | None = None,
        n_steps: int | None = None,
        replay_ratio: float | None = None,
        gamma: float | None = None,
        gae_lambda: float = DEFAULT_GAE_LAMBDA,
        ent_coef: float | Schedule = 0.0,
        estimator: str = "critic",
        natural_gradient: bool = True,
        standardize: bool = True,
        noise_margin: float = 1.0,
        renew_after: int = 3,
        catch_up: bool = True,
        adapt_c: bool = True,
        memory: bool = False,
        use_masking: bool = True,
        relabel_goals: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        stats_window_size: int = DEFAULT_STATS_WINDOW_SIZE,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Any,
    ):
        super().__init__(locals())

    @classmethod
    def paper(cls, policy: str | type[ActorCriticPolicy], env: GymEnv | str, **kwargs: Any) -> Self:
        """
        Algorithm 1 of the paper, exactly.

        :param kwargs: Constructor arguments, which override the paper's. ``policy_kwargs`` does so key by key.
        """
        check_values(kwargs)
        policy_kwargs = PAPER_NETWORK | (kwargs.pop("policy_kwargs", None) or {})
        return cls(policy, env, policy_kwargs=policy_kwargs, **PAPER_SETTINGS | kwargs)

    def _check_settings(self) -> None:
        self.c = DEFAULT_C if self.c is None else self.c
        super()._check_settings()

    @property
    def twins(self) -> tuple[ActorCriticPolicy, ...]:
        """Both policies, in a fixed order."""
        return tuple(self._learner.twins.modules)

    @property
    def follower(self) -> ActorCriticPolicy:
        """The twin that is not ``policy``. It shares all but the tensors that its actions train."""
        return self.twins[self._learner.twins.follower_index]

    def train(self) -> None:
        """One iteration of Algorithm 1: compare the twins, and move the worse one by the Polyak step."""
        with self._begin_update() as learner:
            twins, estimator, optimizer, damping = learner.twins, learner.estimator, learner.optimizer, learner.damping
            warmup, adapts_c = estimator.warmup_remaining, self.adapt_c and self.estimator == "critic"
            margin, max_kl = learner.config.significance_margin * warmup, self._evaluate_schedule("max_kl")

            scores = estimator.compute_scores()
            leader_index, follower_index = rank_twins(scores, twins.leader_index, margin)
            gap = compute_gap(scores[leader_index], scores[follower_index], self.noise_margin + margin)
            twins.set_leader(leader_index)
            metrics = estimator.update_critic()

            start_index = (
                leader_index if gap > 0 and self._is_catch_up_due(twins.n_consecutive_wins) else follower_index
            )
            gradient = estimator.compute_gradient(start_index)
            direction = optimizer.compute_direction(start_index, gradient)
            if adapts_c:
                damping.record_gradient(start_index, gradient.vector, learner.config)
            c = self.c * damping.multiplier if adapts_c else self.c
            step_size = compute_polyak_step_size(gap, direction.derivative, c, self.max_step_size)
            step = optimizer.apply_step(follower_index, direction, step_size, max_kl and (1 - warmup) * max_kl)
            is_bounded = step.size < step_size or step_size == self.max_step_size
            if adapts_c:
                damping.record_step(follower_index, direction, is_bounded and not warmup, learner.config)

            metrics |= {f"twin_{index}_score": score.value for index, score in enumerate(scores)}
            self._log_update(gradient, step, is_bounded, metrics | {"gap": gap, "c": c, "leader": leader_index})
            learner.finish_iteration(follower_index, gap, step)

    def _is_catch_up_due(self, n_losses: int) -> bool:
        """
        Whether the follower's step starts from the leader's weights: when it has just lost the lead, so that it need
        not relearn what the leader has, and when it keeps losing, so that it cannot stray far.
        """
        return self.catch_up and (n_losses - 1) % (self.renew_after + 1) == 0
