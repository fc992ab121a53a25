"""
Training runs with default settings on tasks whose optimal policy is known.

Each `run_*` function takes a seed and the parameters of a variant, and measures the model through its public API.
Results are in the units of the unmodified task, so `reward_scale`, `reward_offset` and `reward_noise` do not
change a threshold. `CASES` holds the base cases; `VARIANTS` has keys of the form `"<case>/<variant>"`. Usage:

    case = CASES["short_corridor"]
    assert case.is_correct(case.run(seed=0))
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_polyak import TwinPolyakPG

from . import tasks

N_ENVS = 4
CHECK_INTERVAL = 2000
REWARD_TRANSFORM_KEYS = {"reward_scale", "reward_offset", "reward_noise"}


class Case(NamedTuple):
    """`run(seed)` trains a model and returns the result that `is_correct` accepts or rejects."""

    run: Callable[..., Any]
    is_correct: Callable[[Any], bool]


class Result(NamedTuple):
    value: float
    timesteps: int


class StoppingResult(NamedTuple):
    """`value` is measured when `learn()` returns. `converged` is False if the timestep limit stopped it."""

    value: float
    timesteps: int
    converged: bool


class ScalingResult(NamedTuple):
    result: StoppingResult
    reference: StoppingResult


class ImprovementResult(NamedTuple):
    """`cost_ratio` is the cost at convergence over the optimum; `improvement` is its later relative decrease."""

    improvement: float
    cost_ratio: float
    timesteps: int
    converged: bool


class ExplorationResult(NamedTuple):
    entropy: float
    goal_count: int
    timesteps: int
    converged: bool


class PeriodicCallback(BaseCallback):
    """Calls `function()` at `start` timesteps and then every `interval`. Stops training if it returns False."""

    def __init__(self, function, start, interval=CHECK_INTERVAL):
        super().__init__()
        self.function, self.next_timestep, self.interval = function, start, interval

    def _on_step(self):
        if self.num_timesteps < self.next_timestep:
            return True
        self.next_timestep += self.interval
        return self.function() is not False


class BufferSizeCallback(BaseCallback):
    """Records, before each rollout but the first, the difference of `num_timesteps` and the replay buffer's size."""

    def __init__(self):
        super().__init__()
        self.differences = []

    def _on_rollout_start(self):
        if self.model.num_timesteps:
            self.differences.append(self.model.num_timesteps - self.model.replay_buffer.size())

    def _on_step(self):
        return True


class RecordingWriter(KVWriter):
    def __init__(self):
        self.records = []

    def write(self, key_values, key_excluded, step=0):
        self.records.append(dict(key_values))


def make_vec_env(envs, seed):
    vec_env = DummyVecEnv([partial(Monitor, env) for env in envs])
    vec_env.seed(seed)
    return vec_env


def make_model(task_class, seed, task_kwargs, n_envs=N_ENVS, policy="MlpPolicy", **model_kwargs):
    envs = [task_class(**task_kwargs) for _ in range(n_envs)]
    return TwinPolyakPG(policy, make_vec_env(envs, seed), seed=seed, **model_kwargs)


def remove_reward_transform(task_kwargs):
    return {key: value for key, value in task_kwargs.items() if key not in REWARD_TRANSFORM_KEYS}


def train_until(model, measure, threshold, total_timesteps, start=CHECK_INTERVAL, interval=CHECK_INTERVAL):
    """Train for `total_timesteps` more steps, or until `measure() >= threshold` at two consecutive checks."""
    values = [-math.inf]

    def should_continue():
        values.append(measure())
        return not all(value >= threshold for value in values[-2:])

    callback = PeriodicCallback(should_continue, model.num_timesteps + start, interval)
    model.learn(total_timesteps, callback, reset_num_timesteps=model.num_timesteps == 0)
    return Result(float(measure()), model.num_timesteps)


def train_and_record(model, measure, total_timesteps, start, interval):
    """Train for `total_timesteps`. Return `measure()` at every check and after the last update."""
    values = []
    model.learn(total_timesteps, PeriodicCallback(lambda: values.append(measure()), start, interval))
    return np.array([*values, measure()])


def train_until_converged(model, max_timesteps):
    model.learn(callback=PeriodicCallback(lambda: False, max_timesteps))


def compute_probabilities(model, observations):
    with th.no_grad():
        tensor, _ = model.policy.obs_to_tensor(np.array(observations, np.float32))
        return model.policy.get_distribution(tensor).distribution.probs.double().cpu().numpy()


def compute_initial_probabilities(model, env):
    return compute_probabilities(model, [env.reset(seed=0)[0]])[0]


def compute_greedy_return(model, env):
    """Return the return of one episode of the deterministic policy."""
    observation, _ = env.reset(seed=0)
    episode_return, done = 0.0, False
    while not done:
        observation, reward, terminated, truncated, _ = env.step(model.predict(observation, deterministic=True)[0])
        episode_return, done = episode_return + reward, terminated or truncated
    return episode_return


def compute_greedy_cost(model, task_class, episode_count=64):
    """Return the deterministic policy's mean cost per step. Every call uses the same environment seeds."""
    envs = [task_class() for _ in range(episode_count)]
    observations = [env.reset(seed=10_000 + index)[0] for index, env in enumerate(envs)]
    total_reward = 0.0
    for _ in range(task_class.time_limit):
        actions, _ = model.predict(np.array(observations), deterministic=True)
        observations, rewards, *_ = zip(*map(task_class.step, envs, actions), strict=True)
        total_reward += sum(rewards)
    return -total_reward / (episode_count * task_class.time_limit)


def compute_classification_reward(model, env):
    """Return the deterministic policy's mean reward over the classes: the accuracy, for Discrete actions."""
    env.reset(seed=0)
    class_indices = [index % env.class_count for index in range(240)]
    observations = np.array([env.encode_class(index) for index in class_indices], np.float32)
    actions, _ = model.predict(observations, deterministic=True)
    return float(np.mean(list(map(env.compute_reward, class_indices, actions.tolist()))))


def train_classifier(model, env, threshold, total_timesteps, **kwargs):
    return train_until(model, partial(compute_classification_reward, model, env), threshold, total_timesteps, **kwargs)


# Thresholds shared by the early stop in `train_until` and by `is_correct`
MIN_ACCURACY = 0.901
MIN_PROBABILITY = 0.8
# Early in a run, the log barrier alone gives the worse of two actions a probability of about 0.15
MIN_EARLY_PROBABILITY = 0.7
MIN_GOAL_RETURN = 10.0
MIN_GOAL_STEP_COUNT = 30
MIN_WALK_RETURN = -110.0
MIN_WIDE_RANGE_REWARD = 0.95
MAX_INVENTORY_COST = 7.5


def run_stay_or_exit(seed, step_rewards=(1.0, -3.0), **task_kwargs):
    """Return minus the total regret of the two kinds of environment: 0 for returns of 50 and -15."""
    envs = [tasks.StayOrExit(step_rewards[2 * index // N_ENVS], **task_kwargs) for index in range(N_ENVS)]
    model = TwinPolyakPG("MlpPolicy", make_vec_env(envs, seed), seed=seed)

    def compute_negative_regret():
        return sum(
            compute_greedy_return(model, tasks.StayOrExit(reward)) - max(50 * reward, 5 * reward)
            for reward in step_rewards
        )

    return train_until(model, compute_negative_regret, 0.0, 20_000, start=4000)


def run_delayed_reward(seed, **task_kwargs):
    """Return the minimum probability of the optimal first action from 20,000 to 24,000 steps."""
    model, env = make_model(tasks.DelayedReward, seed, task_kwargs), tasks.DelayedReward(**task_kwargs)
    optimal_action = int(env.final_reward > env.cost)
    probabilities = train_and_record(model, partial(compute_initial_probabilities, model, env), 24_000, 20_000, 1000)
    return Result(float(probabilities[:, optimal_action].min()), model.num_timesteps)


def run_short_corridor(seed, **task_kwargs):
    """Return the stochastic policy's exact value. The initial policy has -12, so there is no early stop."""
    model = make_model(tasks.ShortCorridor, seed, task_kwargs).learn(30_000)
    right_probability = float(compute_initial_probabilities(model, tasks.ShortCorridor())[1])
    return Result(tasks.ShortCorridor.compute_expected_return(right_probability), model.num_timesteps)


def run_distractor_reward(seed, **task_kwargs):
    """Return the deterministic policy's return."""
    model = make_model(tasks.DistractorLine, seed, task_kwargs)
    env = tasks.DistractorLine(**remove_reward_transform(task_kwargs))
    return train_until(model, partial(compute_greedy_return, model, env), MIN_GOAL_RETURN, 30_000, start=4000)


def run_moved_goal(seed, direction=1, reward_offset=1.0, **task_kwargs):
    """Return the number of steps per episode in the goal region, after `set_env` has reversed `direction`."""
    task_kwargs["reward_offset"] = reward_offset
    model = make_model(tasks.GoalRegionLine, seed, {"direction": direction, **task_kwargs}).learn(10_000)
    model.set_env(make_vec_env([tasks.GoalRegionLine(-direction, **task_kwargs) for _ in range(N_ENVS)], seed))
    measure = partial(compute_greedy_return, model, tasks.GoalRegionLine(-direction))
    return train_until(model, measure, MIN_GOAL_STEP_COUNT, 30_000)


def run_costly_walk(seed, **task_kwargs):
    """Return the deterministic policy's return."""
    model = make_model(tasks.CostlyWalk, seed, task_kwargs)
    env = tasks.CostlyWalk(**remove_reward_transform(task_kwargs))
    return train_until(model, partial(compute_greedy_return, model, env), MIN_WALK_RETURN, 10_000, start=4000)


def run_large_penalty(seed, max_timesteps=300_000, **task_kwargs):
    """Return the deterministic policy's mean reward when `learn()` stops. Tiny gains may go on until the limit."""
    model = make_model(tasks.PenalizedRegression, seed, task_kwargs)
    train_until_converged(model, max_timesteps)
    env = tasks.PenalizedRegression(**remove_reward_transform(task_kwargs))
    inputs = np.linspace(-1, 1, 101, dtype=np.float32)
    actions, _ = model.predict(inputs[:, None], deterministic=True)
    mean_reward = float(np.mean(list(map(env.compute_reward, inputs, actions))))
    return StoppingResult(mean_reward, model.num_timesteps, bool(model.converged))


def run_custom_features(seed, policy="MlpPolicy", policy_kwargs=None, **task_kwargs):
    """Return the accuracy on 40 ids, which only the custom features separate."""
    model = make_model(tasks.IdClassification, seed, task_kwargs, policy=policy, policy_kwargs=policy_kwargs)
    return train_classifier(model, tasks.IdClassification(), MIN_ACCURACY, 16_000)


def run_rare_reward_choice(seed, total_timesteps=12_000, **task_kwargs):
    """Return the mean probability of the action with the higher mean reward, over the last third of training."""
    model, env = make_model(tasks.RareReward, seed, task_kwargs), tasks.RareReward(**task_kwargs)
    measure = partial(compute_initial_probabilities, model, env)
    probabilities = train_and_record(model, measure, total_timesteps, 2 * total_timesteps // 3, 250)
    return Result(float(probabilities[:, int(env.mean_reward > 0)].mean()), model.num_timesteps)


def run_rare_reward_value(seed, total_timesteps=20_000, **task_kwargs):
    """Return the mean of `predict_values` over the second half of training, divided by the true mean reward."""
    model = make_model(tasks.RareReward, seed, {"has_safe_action": False, **task_kwargs})
    env = tasks.RareReward(**task_kwargs)

    def predict_value():
        with th.no_grad():
            return model.policy.predict_values(model.policy.obs_to_tensor(env.reset(seed=0)[0])[0]).item()

    values = train_and_record(model, predict_value, total_timesteps, total_timesteps // 2, 250)
    expected_value = env.reward_scale * (env.mean_reward + env.reward_offset)
    return Result(float(values.mean() / expected_value), model.num_timesteps)


def run_buffer_retention(seed, **task_kwargs):
    """Return the largest difference between the steps of all finished rollouts and `replay_buffer.size()`."""
    model, callback = make_model(tasks.DecayingRegulator, seed, task_kwargs), BufferSizeCallback()
    model.learn(9500, callback)
    return Result(max(map(abs, callback.differences)), model.num_timesteps)


def run_sensor_outlier(seed, **task_kwargs):
    """Return the accuracy on readings in [0, 1]."""
    model = make_model(tasks.SensorOutlier, seed, task_kwargs)
    return train_classifier(model, tasks.SensorOutlier(), MIN_ACCURACY, 12_000)


@cache
def measure_convergence(seed, n_envs, max_timesteps):
    model = make_model(tasks.Classification, seed, {"length": 1000, "reward_noise": 0.5}, n_envs)
    train_until_converged(model, max_timesteps)
    accuracy = compute_classification_reward(model, tasks.Classification())
    return StoppingResult(accuracy, model.num_timesteps, bool(model.converged))


def run_long_episode_convergence(seed, n_envs=32):
    """
    Run `learn()` on 1,000-step episodes, first on 4 environments as the reference, then on `n_envs`.

    The second run is limited to three times the reference's timesteps, and at least 64,000: two episodes on each
    of 32 environments.
    """
    reference = measure_convergence(seed, N_ENVS, 300_000)
    max_timesteps = max(3 * reference.timesteps if reference.converged else 0, 64_000)
    return ScalingResult(measure_convergence(seed, n_envs, max_timesteps), reference)


def run_lost_sales(seed, **task_kwargs):
    """Return the deterministic policy's mean daily cost."""
    model = make_model(tasks.LostSales, seed, task_kwargs)

    def compute_mean_reward():
        return -compute_greedy_cost(model, tasks.LostSales)

    result = train_until(model, compute_mean_reward, -MAX_INVENTORY_COST, 60_000, start=20_000, interval=5000)
    return Result(-result.value, result.timesteps)


def run_high_initial_cost(seed, task_class=tasks.DriftingRegulator, max_timesteps=300_000, **task_kwargs):
    """Run `learn()` until it converges, then train for as many steps again and compare the costs."""
    model = make_model(task_class, seed, task_kwargs)
    train_until_converged(model, max_timesteps)
    timesteps, converged = model.num_timesteps, bool(model.converged)
    cost, improvement = compute_greedy_cost(model, task_class), math.nan
    if converged:
        model.learn(timesteps, reset_num_timesteps=False)
        improvement = 1 - compute_greedy_cost(model, task_class) / cost
    return ImprovementResult(improvement, cost / task_class.optimal_cost, timesteps, converged)


def run_masked_truncation(seed, **task_kwargs):
    """Return the probability of room 0 among the legal first actions."""
    model, env = make_model(tasks.MaskedRooms, seed, task_kwargs), tasks.MaskedRooms()

    def compute_room_probability():
        probabilities = compute_initial_probabilities(model, env)
        return probabilities[0] / probabilities[:2].sum()

    # Room 0 is also preferred before the critic has fitted the bonus, so the checks start late
    return train_until(model, compute_room_probability, MIN_PROBABILITY, 10_000, start=6000)


def make_random_termination_model(seed, reward_offset, task_kwargs):
    task_kwargs = {"length": None, "termination_probability": 0.1, "reward_offset": reward_offset, **task_kwargs}
    return make_model(tasks.Classification, seed, task_kwargs)


def run_noisy_advantage(seed, reward_offset=100.0, total_timesteps=16_000, **task_kwargs):
    """Return the maximum probability of a wrong action, over all classes and all checks."""
    model = make_random_termination_model(seed, reward_offset, task_kwargs)
    probabilities = train_and_record(model, partial(compute_probabilities, model, np.eye(3)), total_timesteps, 500, 500)
    return Result(float((probabilities * (1 - np.eye(3))).max()), model.num_timesteps)


def run_noisy_advantage_accuracy(seed, reward_offset=3.0, **task_kwargs):
    """Return the accuracy, with a `reward_offset` small enough for 60,000 steps to identify the right actions."""
    model = make_random_termination_model(seed, reward_offset, task_kwargs)
    return train_classifier(model, tasks.Classification(), MIN_ACCURACY, 60_000)


def run_perturbed_mountain_car(seed, max_timesteps=16_000, **task_kwargs):
    """Run `learn()`. The entropy, in nats, is the mean over the states of the last quarter of the run."""
    envs = [tasks.PerturbedMountainCar(**task_kwargs) for _ in range(N_ENVS)]
    model, observations = TwinPolyakPG("MlpPolicy", make_vec_env(envs, seed), seed=seed), []

    def record_observations():
        observations.extend(env.get_observation() for env in envs)
        return model.num_timesteps < max_timesteps

    model.learn(callback=PeriodicCallback(record_observations, 0, 7 * N_ENVS))
    probabilities = compute_probabilities(model, observations[3 * len(observations) // 4 :])
    entropy = float(-(probabilities * np.log(probabilities + 1e-30)).sum(axis=1).mean())
    return ExplorationResult(entropy, sum(env.goal_count for env in envs), model.num_timesteps, bool(model.converged))


def run_growing_feature(seed, **task_kwargs):
    """Return the accuracy with the feature at its final std, which it has from 6,000 steps on."""
    model = make_model(tasks.GrowingFeature, seed, {"growth_step": 6000 // N_ENVS, **task_kwargs})
    return train_classifier(model, tasks.GrowingFeature(0, **task_kwargs), MIN_ACCURACY, 16_000, start=8000)


def run_hidden_env_offsets(seed, offset_increment=20.0, **task_kwargs):
    """Return the accuracy when environment `k` adds `k * offset_increment` to every reward."""
    envs = [tasks.Classification(reward_offset=index * offset_increment, **task_kwargs) for index in range(N_ENVS)]
    model = TwinPolyakPG("MlpPolicy", make_vec_env(envs, seed), seed=seed)
    return train_classifier(model, tasks.Classification(), MIN_ACCURACY, 60_000)


def run_nominal_bounds(seed, **task_kwargs):
    """Return the deterministic policy's mean reward. The best constant action has 0.68."""
    model = make_model(tasks.NominalBounds, seed, task_kwargs)
    return train_classifier(model, tasks.NominalBounds(**task_kwargs), MIN_ACCURACY, 100_000)


def run_wide_range(seed, **task_kwargs):
    """Return the deterministic policy's mean reward, within the budget that `Box(-1, 1)` has too."""
    model = make_model(tasks.WideRange, seed, task_kwargs)
    return train_classifier(model, tasks.WideRange(**task_kwargs), MIN_WIDE_RANGE_REWARD, 12_000)


def run_discounted_route(seed, **task_kwargs):
    """Return the probability of the route with the higher discounted return."""
    model, env = make_model(tasks.TwoRoutes, seed, task_kwargs), tasks.TwoRoutes(**task_kwargs)
    optimal_route = int(np.argmin(env.reward_scale * np.array(env.lengths)))
    return train_until(model, lambda: compute_initial_probabilities(model, env)[optimal_route], MIN_PROBABILITY, 30_000)


def run_reward_logging(seed, reward_scale=1.0):
    """Return the largest relative error of `rollout/reward_per_step`, with no Monitor and no episode end."""
    offsets = [1.0, 2.0, 3.0, 10.0]
    env = DummyVecEnv([partial(tasks.AlternatingReward, reward_scale, offset) for offset in offsets])
    model, writer = TwinPolyakPG("MlpPolicy", env, seed=seed), RecordingWriter()
    model.set_logger(Logger(None, [writer]))
    model.learn(1024)
    values = np.array([record.get("rollout/reward_per_step", math.inf) for record in writer.records])
    return Result(float(np.abs(values / (reward_scale * np.mean(offsets)) - 1).max()), model.num_timesteps)


def require_at_least(threshold):
    return lambda result: result.value >= threshold


def require_at_most(threshold):
    return lambda result: result.value <= threshold


def is_converged_and_accurate(result):
    return result.converged and result.value > 0.9


def is_converged_without_later_improvement(result):
    return result.converged and result.improvement <= 0.05 and result.cost_ratio <= 2


def is_exploring_or_solved(result):
    return result.goal_count > 0 or (not result.converged and result.entropy > 0.3)


def make_extractor_case(extractor_class, **policy_kwargs):
    run = partial(run_custom_features, policy_kwargs={"features_extractor_class": extractor_class, **policy_kwargs})
    return Case(run, require_at_least(MIN_ACCURACY))


CASES: dict[str, Case] = {
    "stay_or_exit": Case(run_stay_or_exit, require_at_least(0.0)),
    "delayed_reward": Case(run_delayed_reward, require_at_least(MIN_PROBABILITY)),
    "short_corridor": Case(run_short_corridor, require_at_least(-16.0)),
    "distractor_reward": Case(run_distractor_reward, require_at_least(MIN_GOAL_RETURN)),
    "moved_goal": Case(run_moved_goal, require_at_least(MIN_GOAL_STEP_COUNT)),
    "costly_walk": Case(run_costly_walk, require_at_least(MIN_WALK_RETURN)),
    "large_penalty": Case(run_large_penalty, require_at_least(MIN_ACCURACY)),
    "embedding": make_extractor_case(tasks.EmbeddingExtractor),
    "rare_reward_choice": Case(run_rare_reward_choice, require_at_least(MIN_EARLY_PROBABILITY)),
    "rare_reward_value": Case(run_rare_reward_value, lambda result: 0.5 <= result.value <= 1.5),
    "buffer_retention": Case(run_buffer_retention, require_at_most(0)),
    "sensor_outlier": Case(run_sensor_outlier, require_at_least(MIN_ACCURACY)),
    "long_episode_convergence": Case(
        run_long_episode_convergence, lambda results: all(map(is_converged_and_accurate, results))
    ),
    "lost_sales": Case(run_lost_sales, require_at_most(MAX_INVENTORY_COST)),
    "high_initial_cost": Case(run_high_initial_cost, is_converged_without_later_improvement),
    "masked_truncation": Case(run_masked_truncation, require_at_least(MIN_PROBABILITY)),
    "noisy_advantage": Case(run_noisy_advantage, require_at_most(0.9)),
    "perturbed_mountain_car": Case(run_perturbed_mountain_car, is_exploring_or_solved),
    "growing_feature": Case(run_growing_feature, require_at_least(MIN_ACCURACY)),
    "hidden_env_offsets": Case(run_hidden_env_offsets, require_at_least(MIN_ACCURACY)),
    "nominal_bounds": Case(run_nominal_bounds, require_at_least(MIN_ACCURACY)),
    "wide_range": Case(run_wide_range, require_at_least(MIN_WIDE_RANGE_REWARD)),
    "discounted_route": Case(run_discounted_route, require_at_least(MIN_PROBABILITY)),
    "one_hot_extractor": make_extractor_case(tasks.OneHotExtractor),
    "separate_extractors": make_extractor_case(tasks.EmbeddingExtractor, share_features_extractor=False),
    "policy_subclass": Case(
        partial(run_custom_features, policy=tasks.EmbeddingExtractorPolicy), require_at_least(MIN_ACCURACY)
    ),
    "embedding_bag": make_extractor_case(tasks.EmbeddingBagExtractor),
    "reward_logging": Case(run_reward_logging, require_at_most(0.02)),
}

# Keyword arguments of the base case's `run`. A variant has the base case's `is_correct`.
VARIANT_KWARGS: dict[str, dict[str, Any]] = {
    "stay_or_exit/swapped": {"step_rewards": (-1.0, 3.0)},
    "stay_or_exit/small_scale": {"reward_scale": 1e-3},
    "stay_or_exit/noisy": {"reward_noise": 1.0},
    "delayed_reward/long_delay": {"length": 10},
    "delayed_reward/delayed_penalty": {"cost": -0.2, "final_reward": -1.0},
    "delayed_reward/noisy_with_offset": {"reward_noise": 0.5, "reward_offset": -2.0},
    "short_corridor/large_scale": {"reward_scale": 100.0},
    "short_corridor/noisy": {"reward_noise": 1.0},
    "distractor_reward/mirrored": {"direction": -1},
    "distractor_reward/small_scale": {"reward_scale": 1e-3},
    "distractor_reward/noisy": {"reward_noise": 0.01},
    "moved_goal/no_offset": {"reward_offset": 0.0, "direction": -1},
    "moved_goal/negative_offset": {"reward_offset": -5.0},
    "moved_goal/noisy": {"reward_noise": 0.1},
    "costly_walk/mirrored": {"costs": (1.0, 2.0, 3.0)},
    "costly_walk/stationary_optimum": {"costs": (3.0, 1.0, 2.0)},
    "costly_walk/positive_rewards": {"reward_offset": 4.0, "reward_scale": 100.0},
    "large_penalty/smaller": {"penalty": 30.0},
    "large_penalty/larger": {"penalty": 1e5},
    "large_penalty/noisy": {"reward_noise": 0.3},
    "embedding/noisy": {"reward_noise": 0.5},
    "embedding/one_step": {"length": 1, "reward_offset": -1.0},
    "rare_reward_choice/rare_gain": {"common_reward": -1.0, "rare_reward": 2000.0},
    "rare_reward_choice/small_scale": {"reward_scale": 1e-3},
    "rare_reward_value/rare_gain": {"common_reward": -1.0, "rare_reward": 2000.0},
    "rare_reward_value/eight_events": {"period": 1250, "rare_reward": -12_500.0},
    "rare_reward_value/full_size": {"period": 11_111, "rare_reward": -100_000.0, "total_timesteps": 100_000},
    "buffer_retention/longer_episodes": {"time_limit": 1000},
    "buffer_retention/positive_rewards": {"reward_scale": -1.0},
    "sensor_outlier/negative": {"outlier": -1e6},
    "sensor_outlier/first_reading": {"outlier_index": 1},
    "sensor_outlier/late": {"outlier_index": 300},
    "long_episode_convergence/1_env": {"n_envs": 1},
    "long_episode_convergence/256_envs": {"n_envs": 256},
    "lost_sales/small_scale": {"reward_scale": 0.01},
    "lost_sales/revenue_offset": {"reward_offset": 45.0},
    "high_initial_cost/large_scale": {"reward_scale": 1000.0},
    "high_initial_cost/lost_sales": {"task_class": tasks.LostSales, "max_timesteps": 300_000},
    "masked_truncation/larger_bonus": {"bonus": 25.0, "legal_probability": 0.02},
    "masked_truncation/short_limit": {"time_limit": 3},
    "masked_truncation/negative_offset": {"reward_offset": -2.0},
    "noisy_advantage/negative_offset": {"reward_offset": -100.0},
    "noisy_advantage/long_run": {"reward_offset": 1000.0, "total_timesteps": 60_000},
    "perturbed_mountain_car/extra_gain": {"extra_reward": 0.5, "extra_step": 120},
    "perturbed_mountain_car/long_run": {"max_timesteps": 80_000},
    "growing_feature/from_zero": {"initial_std": 0.0},
    "growing_feature/to_hundred": {"initial_std": 1e-3, "final_std": 100.0},
    "hidden_env_offsets/negative": {"offset_increment": -20.0},
    "hidden_env_offsets/noisy": {"offset_increment": 5.0, "reward_noise": 0.5},
    "nominal_bounds/smaller": {"bound": 10.0},
    "nominal_bounds/two_dimensions": {"action_dim": 2},
    "wide_range/symmetric": {"low": -1000.0, "high": 1000.0},
    "wide_range/unit": {"low": -1.0, "high": 1.0},
    "discounted_route/small_difference": {"lengths": (4, 6)},
    "discounted_route/negative_reward": {"reward_scale": -1.0},
    "one_hot_extractor/noisy": {"reward_noise": 0.5},
    "separate_extractors/one_hot": {
        "policy_kwargs": {"features_extractor_class": tasks.OneHotExtractor, "share_features_extractor": False}
    },
    "policy_subclass/mlp_extractor": {"policy": tasks.EmbeddingMlpPolicy},
    "embedding_bag/max_mode": {
        "policy_kwargs": {
            "features_extractor_class": tasks.EmbeddingBagExtractor,
            "features_extractor_kwargs": {"mode": "max"},
        }
    },
    "reward_logging/negative_scale": {"reward_scale": -1e-4},
}


def make_variant(name, kwargs):
    base_case = CASES[name.partition("/")[0]]
    return Case(partial(base_case.run, **kwargs), base_case.is_correct)


VARIANTS: dict[str, Case] = {name: make_variant(name, kwargs) for name, kwargs in VARIANT_KWARGS.items()} | {
    "noisy_advantage/learnable": Case(run_noisy_advantage_accuracy, require_at_least(MIN_ACCURACY))
}
