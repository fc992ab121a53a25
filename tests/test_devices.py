import pytest
import torch as th

from sb3_polyak import TwinPolyakPG
from sb3_polyak.update.critic_trainer import CriticTrainer
from tests.cases import CASES
from tests.tasks import (
    ONE_HOT,
    SIGNS_TIMESTEPS,
    Game,
    Signs,
    compute_accuracy,
    make_envs,
    make_pointing_task,
    make_signs_model,
    save_and_load,
)

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("case", CASES)
def test_model_learns_on_cuda_and_resumes_on_the_cpu(case, tmp_path):
    task, settings = CASES[case]
    model = make_signs_model(task=task, device="cuda", **settings).learn(SIGNS_TIMESTEPS // 2)
    assert {twin.device.type for twin in model.twins} == {"cuda"}
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = TwinPolyakPG.load(tmp_path / "model", make_envs(Signs, 4, **task), device="cpu")
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.learn(2000)
    assert compute_accuracy(model, Signs(**task)) == compute_accuracy(loaded, Signs(**task)) == 1


def test_gsde_masks_and_paper_mode_train_on_cuda():
    model = make_signs_model(task=make_pointing_task(), use_sde=True, device="cuda").learn(2 * SIGNS_TIMESTEPS)
    assert compute_accuracy(model, Signs(**make_pointing_task())) > 0.9
    assert TwinPolyakPG.paper("MlpPolicy", Game(), n_episodes=5, device="cuda").learn(300)._n_updates == 3


def test_gsde_model_loads_on_cuda_without_changing_its_generator():
    model = make_signs_model(task=make_pointing_task(), use_sde=True, device="cuda").learn(600)
    before = th.cuda.get_rng_state()
    loaded = save_and_load(model, env=make_envs(Signs, 4, **make_pointing_task()), device="cuda")
    assert (loaded.predict(ONE_HOT)[0] == model.predict(ONE_HOT)[0]).all()
    assert loaded.learn(600)._n_updates > model._n_updates
    assert th.equal(th.cuda.get_rng_state(), before)


def test_auto_keeps_a_standard_mlp_on_the_cpu():
    assert make_signs_model().device.type == "cpu"
    assert make_signs_model(task=CASES["image"][0], policy="CnnPolicy").device.type == "cuda"


@pytest.mark.parametrize("task", [{}, make_pointing_task(), CASES["Dict"][0]], ids=["Discrete", "Box", "Dict"])
def test_captured_update_equals_the_eager_update(task, monkeypatch):
    def train_critic():
        policy = "MultiInputPolicy" if task is CASES["Dict"][0] else "MlpPolicy"
        # The replay buffer grows twice, so the graph is captured again
        return make_signs_model(policy=policy, task=task, device="cuda").learn(2048)._learner.estimator.trainer

    captured = train_critic()
    monkeypatch.setattr(CriticTrainer, "is_capturable", False)
    eager = train_critic()
    assert captured._graph_runner._graph is not None and eager._graph_runner._graph is None
    assert th.allclose(captured.critic.online_weights, eager.critic.online_weights, atol=1e-4)


@pytest.mark.parametrize(("source", "destination"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_training_and_saving_follow_a_policy_that_is_moved(source, destination):
    model = make_signs_model(device=source).learn(600)
    model.policy.to(destination)
    model.learn(2000, reset_num_timesteps=False)
    assert model.replay_buffer.device.type == model.follower.device.type == destination
    assert compute_accuracy(save_and_load(model), Signs()) == 1
