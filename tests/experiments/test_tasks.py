import gymnasium as gym
import numpy as np
import pytest

from sb3_polyak.experiments.benchmark.suites import ENV_IDS, SUITES, find_task


def arbitrage(observation):
    return np.array([1 if observation[1] < 0.14 else -1 if observation[1] > 0.26 else 0], np.float32)


def follow_indicator(observation):
    return 2 if observation[0] > 0.2 else 0 if observation[0] < -0.2 else int(observation[-1]) + 1


@pytest.mark.parametrize("name, policy", [("Battery", arbitrage), ("Trading", follow_indicator)])
def test_reference_policy_scores_1_and_edge_has_less_variance_than_return(name, policy):
    task = find_task(name, SUITES["hard"])
    env, totals = gym.make(task.env_id), np.zeros((20, 2))
    for seed, total in enumerate(totals):
        observation, truncated = env.reset(seed=seed)[0], False
        while not truncated:
            observation, reward, _, truncated, info = env.step(policy(observation))
            total += reward, info[task.measure]
    returns, edges = totals.T
    assert edges.mean() == pytest.approx(task.solved, abs=3 * edges.std() / np.sqrt(len(edges)))
    assert returns.std() > 3 * edges.std()


def run_episode(name, policy, seed):
    env = gym.make(ENV_IDS[name])
    observations, total, ended = [env.reset(seed=seed)[0]], 0.0, False
    while not ended:
        observation, reward, terminated, truncated, _ = env.step(policy(observations))
        observations.append(observation)
        total, ended = total + reward, terminated or truncated
    return total, observations


def test_maze_rewards_a_cue_that_only_the_first_observation_shows():
    def turning(sign):
        return lambda observed: 0 if not observed[-1][2] else 1 if observed[0][0] == sign else 2

    episodes = [run_episode("TMaze", turning(1), seed) for seed in range(8)]
    assert {(total, len(observed)) for total, observed in episodes} == {(4, 22)}
    assert {observed[0][0] for _, observed in episodes} == {-1, 1}
    assert len({np.stack(observed[1:]).tobytes() for _, observed in episodes}) == 1
    assert run_episode("TMaze", turning(-1), 0)[0] == -0.1
    assert run_episode("TMaze", lambda _: 1, 0)[0] == pytest.approx(-0.1 * 200)


def test_catch_is_solvable_from_the_image_and_an_idle_paddle_catches_three_tenths():
    def track_ball(observed):
        ball, paddle = (np.flatnonzero(rows.any(axis=(0, 2))).mean() for rows in np.split(observed[-1], [36]))
        return 1 + int(np.sign(ball - paddle))

    assert {run_episode("Catch", track_ball, seed)[0] for seed in range(50)} == {1}
    assert np.mean([run_episode("Catch", lambda _: 1, seed)[0] for seed in range(400)]) == pytest.approx(-0.4, abs=0.14)


@pytest.mark.parametrize("task, observed", [("CartPole", [0, 2]), ("Pendulum", [0, 1])])
def test_partially_observed_task_omits_only_the_velocities(task, observed):
    partial_env, full_env = gym.make(ENV_IDS[f"Blind{task}"]), gym.make(f"{task}-v1")
    partial_env.reset(seed=0), full_env.reset(seed=0)
    action = full_env.action_space.sample()
    assert partial_env.step(action)[0].tolist() == full_env.step(action)[0][observed].tolist()
    assert partial_env.spec.max_episode_steps == full_env.spec.max_episode_steps
