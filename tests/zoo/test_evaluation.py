"""Evaluation on tasks that have no time limit."""

from importlib.util import find_spec

import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from sb3_polyak.zoo.evaluation import get_default_time_limit
from tests.zoo.helpers import get_run_directory

pytestmark = pytest.mark.filterwarnings("ignore:No update took place", "ignore:.*precision lowered")

EVALUATE = "train -n 4 --seed 0 --eval-freq 4 --eval-episodes 1 --gym-packages tests.zoo.tasks"
TRUNCATION_WARNING = "Evaluation episodes were truncated at 3 steps"
ENVPOOL = pytest.param("envpool", marks=pytest.mark.skipif(find_spec("envpool") is None, reason="needs EnvPool"))


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    monkeypatch.setattr("sb3_polyak.zoo.evaluation.EVAL_TIME_LIMIT", 3)


def read_episode_lengths(env):
    return np.load(get_run_directory(env=env) / "evaluations.npz")["ep_lengths"].tolist()


@pytest.mark.parametrize("vec_env", ["dummy", "native", ENVPOOL])
def test_endless_episodes_are_truncated(run, vec_env):
    with pytest.warns(UserWarning, match=TRUNCATION_WARNING):
        run(f"{EVALUATE} --env CliffWalking-v1 --vec-env {vec_env}")
    assert read_episode_lengths("CliffWalking-v1") == [[3]]


def test_endless_episodes_are_truncated_in_tuning(run):
    with pytest.warns(UserWarning, match=TRUNCATION_WARNING):
        run(f"{EVALUATE} --env CliffWalking-v1 -optimize --n-trials 1 --no-optim-plots")


@pytest.mark.parametrize(
    ("env", "flags", "length"),
    [
        ("ZooConstant-v0", "", 5),
        ("ZooSelfTruncatingAtari-v0", "--hyperparams policy:MlpPolicy env_wrapper:null", 5),
        ("ZooSelfTruncating-v0", "--eval-env-kwargs max_episode_steps:-1", 5),
        ("CliffWalking-v1", "--env-kwargs max_episode_steps:3", 3),
    ],
)
def test_time_limit_of_the_task_or_the_user_is_kept(run, recwarn, env, flags, length):
    run(f"{EVALUATE} --env {env} {flags}")
    assert read_episode_lengths(env) == [[length]]
    assert not [warning for warning in recwarn if TRUNCATION_WARNING in str(warning.message)]


@pytest.mark.parametrize(
    ("creator", "expected"), [(lambda num_envs: None, None), (lambda num_envs, max_episode_steps: None, 3)]
)
def test_native_task_gets_the_limit_only_if_it_takes_one(creator, expected):
    spec = EnvSpec("CliffWalking-v1", vector_entry_point=creator)
    assert get_default_time_limit(spec, {}, native=True) == expected
