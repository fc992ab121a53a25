"""A seed determines the run, however that is split, saved or interrupted."""

import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from threadpoolctl import threadpool_info, threadpool_limits

import sb3_polyak
from sb3_polyak import TwinPolyakPG, threads
from tests.cases import CASES
from tests.tasks import (
    ONE_HOT,
    FunctionCallback,
    Game,
    Signs,
    compute_accuracy,
    get_weights,
    make_envs,
    make_pointing_task,
    make_signs_model,
    save_and_load,
    save_and_resume,
)


def make_case_model(case, **kwargs):
    task, settings = CASES[case]
    return make_signs_model(3, task=task, **settings, **kwargs)


MODELS = {
    "default": lambda: TwinPolyakPG("MlpPolicy", make_vec_env("CartPole-v1", 3), seed=1),
    "paper": lambda: TwinPolyakPG.paper("MlpPolicy", make_vec_env("CartPole-v1", 3), n_episodes=4, seed=1),
    "endless gSDE": lambda: make_signs_model(1, task={**make_pointing_task(), "length": None}, use_sde=True),
    "constant reward": lambda: TwinPolyakPG("MlpPolicy", make_vec_env("MountainCar-v0", 3), seed=1),
    "Box": lambda: TwinPolyakPG("MlpPolicy", make_vec_env("Pendulum-v1", 3), seed=1),
    "VecNormalize": lambda: TwinPolyakPG("MlpPolicy", VecNormalize(make_vec_env("Pendulum-v1", 3)), seed=1),
    "masks": lambda: TwinPolyakPG("MlpPolicy", make_envs(Game, 3), seed=1),
    "Dict": lambda: make_case_model("Dict"),
    "image": lambda: make_case_model("image"),
    "extractor": lambda: make_case_model("extractor"),
    "Dict in paper mode": lambda: make_case_model("Dict", estimator="gpomdp", n_steps=30),
}


@pytest.mark.filterwarnings("ignore:No update took place")
@pytest.mark.parametrize("name", MODELS)
def test_short_calls_equal_one_long_call_even_through_save_and_load(name):
    reference, split, resumed = MODELS[name]().learn(900), MODELS[name](), MODELS[name]()
    for index in range(10):
        split.learn(90, reset_num_timesteps=False)
        resumed.learn(90, reset_num_timesteps=False)
        if index % 3 == 0:
            resumed = save_and_resume(resumed)
    assert reference._n_updates == split._n_updates == resumed._n_updates > 1
    assert np.array_equal(get_weights(split), get_weights(reference))
    assert np.array_equal(get_weights(resumed), get_weights(reference))


@pytest.mark.parametrize("force_reset", [True, False])
def test_training_resumes_with_a_short_warmup_without_the_replay_buffer(force_reset):
    model = make_signs_model().learn(2048)
    loaded = save_and_load(model, env=model.env, force_reset=force_reset)
    assert loaded.replay_buffer.size() == 0
    loaded.learn(256, reset_num_timesteps=False)
    assert 0 < loaded._learner.estimator.warmup_remaining < 1
    loaded.learn(512, reset_num_timesteps=False)
    assert loaded._learner.estimator.warmup_remaining == 0
    assert loaded._n_updates == model._n_updates + 3
    assert compute_accuracy(loaded, Signs()) == 1


def test_paper_mode_resumes_with_new_batches_without_the_replay_buffer():
    model = MODELS["paper"]().learn(600)
    loaded = save_and_load(model, env=model.env, force_reset=False)
    assert [buffer.n_steps for buffer in loaded.rollout_buffers] == [0, 0]
    assert loaded.learn(900, reset_num_timesteps=False)._n_updates > model._n_updates


def test_stop_by_callback_does_not_change_the_run():
    model, reference = MODELS["default"](), MODELS["default"]().learn(900)
    while model.num_timesteps < 900:
        model.learn(
            900 - model.num_timesteps,
            FunctionCallback(lambda callback: callback.n_calls < 77),
            reset_num_timesteps=False,
        )
    assert np.array_equal(get_weights(model), get_weights(reference))


def test_run_is_independent_of_global_generators_and_other_models():
    def interfere(callback):
        if callback.n_calls % 100 == 0:
            callback.model.predict(np.zeros(4, np.float32))
            np.random.seed(callback.n_calls)
            th.manual_seed(callback.n_calls)
        if callback.n_calls == 200:
            other.learn(200)

    reference, disturbed = MODELS["default"]().learn(900), MODELS["default"]()
    other = make_signs_model(n_steps=20)
    assert np.array_equal(
        get_weights(disturbed.learn(900, callback=FunctionCallback(interfere))), get_weights(reference)
    )
    assert not np.array_equal(get_weights(make_signs_model(seed=1)), get_weights(make_signs_model(seed=2)))


@pytest.mark.parametrize("use_sde", [False, True])
def test_training_and_loading_change_no_global_state(use_sde):
    def get_global_state():
        generators = random.getstate(), np.random.get_state(), th.get_rng_state().numpy()
        return pickle.dumps(generators), threadpool_info(), th.get_num_threads(), np.geterr(), th.is_grad_enabled()

    model, env = (
        make_signs_model(task=make_pointing_task(), use_sde=use_sde),
        make_envs(Signs, 2, **make_pointing_task()),
    )
    before = get_global_state()
    save_and_load(model.learn(800), env=env).learn(800)
    assert get_global_state() == before


def test_loaded_gsde_model_has_the_same_exploration_noise():
    model = make_signs_model(task=make_pointing_task(), use_sde=True, n_steps=20).learn(500)
    assert np.array_equal(save_and_load(model).predict(ONE_HOT)[0], model.predict(ONE_HOT)[0])


def test_small_network_is_updated_on_one_thread(monkeypatch):
    # Earlier tests may have loaded further thread pools since the controller was cached
    threads._get_controller.cache_clear()
    model, thread_counts = make_signs_model(), set()
    compute_scores = model._learner.estimator.compute_scores

    def record_thread_counts():
        thread_counts.update(pool["num_threads"] for pool in threadpool_info())
        return compute_scores()

    monkeypatch.setattr(model._learner.estimator, "compute_scores", record_thread_counts)
    with threadpool_limits(2):
        model.learn(300)
        assert {pool["num_threads"] for pool in threadpool_info()} == {2}
    assert thread_counts == {1}


def test_loaded_model_does_not_replay_its_first_episodes():
    def get_first_observations(model):
        seen = []
        model.learn(
            3,
            FunctionCallback(lambda callback: seen.append(callback.locals["obs_tensor"]) or False),
            reset_num_timesteps=False,
        )
        return seen[0]

    model = MODELS["default"]()
    early = get_first_observations(model)
    model.learn(300, reset_num_timesteps=False)
    first, second = (get_first_observations(save_and_load(model, env=make_vec_env("CartPole-v1", 3))) for _ in range(2))
    assert not np.isin(first, early).any()
    assert th.equal(first, second)


@pytest.mark.parametrize("force_reset", [True, False])
def test_unfinished_rollout_is_kept_when_n_envs_changes_on_load(force_reset, tmp_path):
    model = make_signs_model(n_envs=1).learn(605)
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = save_and_load(model, env=make_envs(Signs, 3), force_reset=force_reset)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert loaded.learn(3, reset_num_timesteps=False).replay_buffer.size() == 605
    assert compute_accuracy(loaded.learn(2000, reset_num_timesteps=False), Signs()) == 1


def interrupt_at(line_number, action):
    """Raise KeyboardInterrupt at the package's nth executed line. Return how many were executed."""
    count, root = 0, str(Path(sb3_polyak.__file__).parent)

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_code.co_filename.startswith(root):
            return None
        count += event == "line"
        if count == line_number:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        assert count == line_number
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("settings", [{"n_steps": 5}, {"estimator": "gpomdp", "n_episodes": 2, "n_steps": 0}])
def test_keyboard_interrupt_at_any_line_leaves_a_consistent_model(settings):
    def make_small_model():
        return make_signs_model(2, task={"length": 3}, policy_kwargs={"net_arch": [4]}, **settings)

    whole = [get_weights(make_small_model())]
    model = make_small_model()
    model.learn(
        30, FunctionCallback(lambda _: whole.append(get_weights(model)), lambda _: whole.append(get_weights(model)))
    )
    whole.append(get_weights(model))
    model = make_small_model()
    n_lines = interrupt_at(-1, lambda: model.learn(30))

    for line in np.random.default_rng(0).integers(1, n_lines, size=20):
        model = make_small_model()
        interrupt_at(line, lambda: model.learn(30))  # noqa: B023
        assert any(np.array_equal(get_weights(model), snapshot) for snapshot in whole)
        for resumed in (save_and_load(model, env=make_envs(Signs, 3, length=3)), model):
            n_updates = resumed._n_updates
            assert resumed.learn(30, reset_num_timesteps=False)._n_updates > n_updates


@pytest.mark.parametrize("name", ["default", "paper", "image", "extractor"])
def test_interrupted_update_is_repeated_exactly(name, monkeypatch):
    reference, model = MODELS[name]().learn(1080), MODELS[name]().learn(540)
    finish_iteration = model._learner.finish_iteration
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model._learner, "finish_iteration", lambda *args: finish_iteration(*args) or 1 / 0)
        model.learn(3000, reset_num_timesteps=False)
    model.learn(1080 - model.num_timesteps, reset_num_timesteps=False)
    assert np.array_equal(get_weights(model), get_weights(reference))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_replay_buffer_does_not_resume_episodes_in_an_env_that_needs_a_reset(is_loaded, tmp_path):
    source, model = make_signs_model().learn(300), make_signs_model()
    source.save_replay_buffer(tmp_path / "buffer")
    if is_loaded:
        model = save_and_load(source, force_reset=False)
        model.set_env(make_envs(Signs, 4))
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(256, reset_num_timesteps=False).replay_buffer.size() == 300 + 256
    assert model.rollout_buffer.episode_starts[0].all()
