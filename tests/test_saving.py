"""The contents of saved files, and loading of every released format."""

import base64
import io
import json
import os
import pickle
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.save_util import load_from_zip_file, open_path
from stable_baselines3.common.vec_env import VecNormalize

from sb3_polyak import PolicyGradient, TwinPolyakPG
from sb3_polyak.archive import read_state
from sb3_polyak.policies import get_distribution_params
from tests.cases import CASES
from tests.tasks import (
    EDGE_IMAGE_TASK,
    ONE_HOT,
    Game,
    LogRecorder,
    Signs,
    compute_accuracy,
    compute_probabilities,
    get_acting_weights,
    get_weights,
    learn_until_accurate,
    make_edge_image,
    make_envs,
    make_image,
    make_pointing_task,
    make_signs_model,
    override_config,
    save_and_load,
    save_and_resume,
)

FIXTURES = Path(__file__).parent / "fixtures"
# The environment of each fixture
FIXTURE_ENVS = {
    "default": lambda: make_vec_env("CartPole-v1", 2),
    "solved": lambda: make_vec_env("Pendulum-v1", 4),
    "paper": lambda: make_envs(Signs, 3),
    "gsde": lambda: make_envs(Signs, 2, **make_pointing_task()),
    "forecasts": lambda: make_envs(Signs, 100, **make_pointing_task()),
    "masks": lambda: make_envs(Game, 2),
    "dict": lambda: make_envs(Signs, 2, **CASES["Dict"][0]),
    "image": lambda: make_envs(Signs, 8, **CASES["image"][0]),
    "edge": lambda: make_envs(Signs, 8, **EDGE_IMAGE_TASK),
    "policy_gradient": lambda: make_envs(Signs, 2),
}
FIXTURE_IMAGES = {"image": make_image, "edge": make_edge_image}


FIXTURE_PATHS = sorted(FIXTURES.glob("format_*/*.zip"))


def get_fixture_id(path):
    return f"{path.parent.name}-{path.stem}"


def load_fixture(path, env=None):
    return (PolicyGradient if path.stem == "policy_gradient" else TwinPolyakPG).load(path, env)


def read_arrays(file):
    with zipfile.ZipFile(file) as archive:
        return dict(np.load(io.BytesIO(archive.read("learning_state.npz")), allow_pickle=False))


@pytest.mark.parametrize("path", FIXTURE_PATHS, ids=get_fixture_id)
def test_released_format_loads_acts_identically_and_resumes_training(path, monkeypatch):
    override_config(monkeypatch, warmup_steps=200)
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    loaded = load_fixture(path, FIXTURE_ENVS[path.stem]())
    observations = expected["observations"] or [FIXTURE_IMAGES[path.stem](sign) for sign in range(3)]
    converted = save_and_resume(loaded)

    for model in (loaded, converted):
        twins = getattr(model, "twins", (model.policy,))
        for twin, outputs in zip(twins, expected["outputs"], strict=True):
            with th.no_grad():
                tensors = [twin.obs_to_tensor(observation)[0] for observation in observations]
                params = [get_distribution_params(twin.get_distribution(tensor)) for tensor in tensors]
            assert th.cat(params).numpy() == pytest.approx(np.array(outputs), abs=1e-4)
        assert model.memory is False
        assert twins.index(model.policy) == expected["leader"]
        assert (model.num_timesteps, model._n_updates) == (expected["num_timesteps"], expected["n_updates"])
        if model.estimator == "gpomdp":
            assert [buffer.n_steps for buffer in model.rollout_buffers] == expected["buffer_steps"]
    assert converted._learner.twins.functional_policy.n_weights == loaded._learner.twins.functional_policy.n_weights

    before = get_acting_weights(loaded)
    loaded.learn(loaded.n_steps * loaded.n_envs + 300, reset_num_timesteps=False)
    assert not np.array_equal(get_acting_weights(loaded), before)


@pytest.mark.parametrize("path", FIXTURE_PATHS, ids=get_fixture_id)
def test_released_format_leaves_no_stale_attribute(path):
    model = load_fixture(path)
    new_model = type(model)("MlpPolicy", Signs()).learn(300)
    assert vars(model).keys() - vars(new_model).keys() <= {"algorithm", "_has_new_task"}


def read_stored_rewards(path):
    """Return the rewards of the transitions in a file of formats 1 to 6, without the package's reader."""
    if path.parent.name != "format_1":
        arrays = read_arrays(path)
        return arrays["store/rows/rewards"][arrays["store/rows/strides"] > 0]
    batches = pickle.loads(load_from_zip_file(path)[0]["learning_state"])["collector"]["batches"]
    episodes = batches["history"] + batches["spare"] + [e for buffer in batches["buffers"] for e in buffer["episodes"]]
    return np.concatenate([rewards for _, _, _, rewards, *_ in episodes])


@pytest.mark.parametrize(
    "path",
    [path for path in FIXTURE_PATHS if path.stem != "paper" and path.parent.name < "format_7"],
    ids=get_fixture_id,
)
def test_legacy_transitions_fill_the_replay_buffer_and_the_critic_warms_up(path):
    model = load_fixture(path)
    buffer = model.replay_buffer
    indices = th.arange(buffer.start, buffer.end)
    assert sorted(buffer.read("rewards", indices).tolist()) == sorted(read_stored_rewards(path).tolist())
    continuing = indices[buffer.read("strides", indices) > 0]
    successors = buffer.get_states(continuing + buffer.read("strides", continuing))
    th.testing.assert_close(buffer.get_next_states(continuing).observations, successors.observations)
    assert model._learner.estimator.warmup_remaining == 1


def test_format_1_defaults_become_the_current_defaults():
    assert (
        TwinPolyakPG.load(FIXTURES / "format_1/solved.zip").settings
        == TwinPolyakPG("MlpPolicy", Signs(), seed=0).settings
    )
    assert TwinPolyakPG.load(FIXTURES / "format_1/solved.zip", c=1.0, n_episodes=3).c == 1
    assert TwinPolyakPG.load(FIXTURES / "format_1/masks.zip").c == 2


def test_file_without_adapt_c_keeps_c_constant_unless_overridden():
    assert not TwinPolyakPG.load(FIXTURES / "format_1/paper.zip").adapt_c
    assert not save_and_load(TwinPolyakPG.load(FIXTURES / "format_4/dict.zip")).adapt_c
    assert TwinPolyakPG.load(FIXTURES / "format_4/dict.zip", adapt_c=True).adapt_c


def test_weights_assigned_to_an_untrained_format_1_model_are_kept():
    model = TwinPolyakPG.load(FIXTURES / "format_1_given_weights.zip", make_envs(Signs, 4))
    given = compute_probabilities(model.policy, ONE_HOT)
    for twin in model.learn(600).twins:
        assert compute_probabilities(twin, ONE_HOT) == pytest.approx(given, abs=0.02)


KNOWN_DIP = pytest.mark.xfail(reason="A step leads to fast spins, which the critic has not seen", raises=AssertionError)


@pytest.mark.parametrize("only_weights", [pytest.param(False, marks=KNOWN_DIP), True])
def test_solved_policy_stays_solved_during_the_warmup(only_weights):
    model = TwinPolyakPG.load(FIXTURES / "format_1/solved.zip", FIXTURE_ENVS["solved"]())
    if only_weights:
        solved, model = model.policy, TwinPolyakPG("MlpPolicy", FIXTURE_ENVS["solved"](), seed=0)
        model.policy.load_state_dict(solved.state_dict())
    log = LogRecorder(model)
    for _ in range(4):
        model.learn(2000, reset_num_timesteps=False)
        assert evaluate_policy(model, make_vec_env("Pendulum-v1", 20, seed=0), 20)[0] > -230
    assert log["train/kl"].max() > 0


@pytest.mark.parametrize("case", ["Dict", "start -1"])
def test_saved_files_hold_plain_arrays_and_no_pickled_internals(case):
    task, settings = CASES[case]
    model, model_file, buffer_file = make_signs_model(task=task, **settings).learn(300), io.BytesIO(), io.BytesIO()
    model.save(model_file)
    model.save_replay_buffer(buffer_file)
    assert read_arrays(model_file)["estimator/state/trainer/critic/tensors/target_weights"].any()
    assert len(read_arrays(buffer_file)["replay_buffer/state/columns/rewards"]) == model.replay_buffer.size() == 256
    data = json.loads(zipfile.ZipFile(model_file).read("data"))
    pickled = {name for name, entry in data.items() if isinstance(entry, dict) and ":type:" in entry}
    assert pickled <= {"policy_class", "observation_space", "action_space", "ep_info_buffer", "ep_success_buffer"}


def read_decoded_bytes(file):
    """Return all members of an archive, followed by the pickles that its `data` holds in base64."""
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    entries = json.loads(members.get("data", "{}")).values()
    pickles = [
        base64.b64decode(entry[":serialized:"]) for entry in entries if isinstance(entry, dict) and ":type:" in entry
    ]
    return b"".join([*members.values(), *pickles])


@pytest.mark.parametrize(
    ("wrap", "settings"),
    [(lambda env: env, {}), (lambda env: env, {"estimator": "gpomdp", "n_steps": 20}), (VecNormalize, {})],
    ids=["critic", "gpomdp", "VecNormalize"],
)
def test_model_file_holds_no_observation_bytes(wrap, settings):
    rng, observations = np.random.default_rng(0), []

    def sample_observation(sign):
        observations.append(rng.random(3, np.float32))
        return observations[-1]

    model = TwinPolyakPG("MlpPolicy", wrap(make_envs(Signs, 4, get_observation=sample_observation)), seed=0, **settings)
    model_file, buffer_file = io.BytesIO(), io.BytesIO()
    model.learn(300).save(model_file)
    model.save_replay_buffer(buffer_file)
    model_bytes = read_decoded_bytes(model_file)
    for observation in [*observations, *model._last_obs]:
        assert observation.tobytes() not in model_bytes
        assert observation.astype(np.float64).tobytes() not in model_bytes
    assert observations[-1].tobytes() in read_decoded_bytes(buffer_file)


def test_checkpoint_callback_saves_the_replay_buffer(tmp_path):
    model = make_signs_model().learn(600, CheckpointCallback(150, tmp_path, save_replay_buffer=True))
    loaded = TwinPolyakPG.load(tmp_path / "rl_model_600_steps", make_envs(Signs, 4))
    assert loaded.replay_buffer.size() == 0
    loaded.load_replay_buffer(tmp_path / "rl_model_replay_buffer_600_steps")
    assert loaded.replay_buffer.size() == model.replay_buffer.size() == 512
    assert loaded.learn(256, reset_num_timesteps=False)._n_updates == 3
    assert loaded._learner.estimator.warmup_remaining == 0


@pytest.mark.parametrize("name", ["buffer", "buffer.pkl", "buffer.v2"])
def test_replay_buffer_path_matches_dqn(name, tmp_path):
    model = make_signs_model().learn(300)
    for directory, algorithm in [("twins", model), ("dqn", DQN("MlpPolicy", Signs(), buffer_size=1))]:
        (tmp_path / directory).mkdir()
        algorithm.save_replay_buffer(tmp_path / directory / name)
    assert os.listdir(tmp_path / "twins") == os.listdir(tmp_path / "dqn")
    model.replay_buffer.clear()
    model.load_replay_buffer(str(tmp_path / "twins" / name))
    assert model.replay_buffer.size() == 256


def test_incompatible_replay_buffer_raises_and_changes_nothing(tmp_path):
    model = make_signs_model().learn(300)
    model.save(tmp_path / "model.zip")
    make_signs_model(task=make_pointing_task()).save_replay_buffer(tmp_path / "box.pkl")
    make_signs_model(estimator="gpomdp").save_replay_buffer(tmp_path / "gpomdp.pkl")
    for name, message in [
        ("model.zip", "save_replay_buffer"),
        ("box.pkl", "other spaces"),
        ("gpomdp.pkl", "estimator"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.load_replay_buffer(tmp_path / name)
    assert model.replay_buffer.size() == 256


def test_loaded_model_can_be_pickled_and_trains_identically():
    model = save_and_load(make_signs_model().learn(600))
    copied = pickle.loads(pickle.dumps(model))
    for candidate in (model, copied):
        candidate.set_env(make_vec_env(Signs, 4, seed=0))
        candidate.learn(1200)
    assert np.array_equal(get_weights(copied), get_weights(model))


@contextmanager
def drop_root_privileges():
    """Run the block as an unprivileged user, since root can write to any file."""
    if not hasattr(os, "geteuid") or os.geteuid():
        yield
        return
    os.seteuid(65534)
    try:
        yield
    finally:
        os.seteuid(0)


def test_saving_over_a_read_only_file_raises_and_leaves_no_temporary_file():
    model = make_signs_model()
    # Only root may be able to read the modules that `save` imports, and `tmp_path`
    model.save(io.BytesIO())
    with drop_root_privileges(), tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.zip")
        model.save(path)
        path.write_bytes(b"earlier")
        path.chmod(0o444)
        with pytest.raises(PermissionError, match=r"model\.zip"):
            model.save(path)
        assert [(entry, entry.read_bytes()) for entry in path.parent.iterdir()] == [(path, b"earlier")]


def test_load_errors_name_the_cause(tmp_path):
    PPO("MlpPolicy", "CartPole-v1").save(tmp_path / "ppo")
    (tmp_path / "truncated.zip").write_bytes((tmp_path / "ppo.zip").read_bytes()[:500])
    with zipfile.ZipFile(tmp_path / "future.zip", "w") as archive:
        archive.writestr("data", json.dumps({"algorithm": "TwinPolyakPG", "format_version": 99}))
    for name, message in [("ppo", "not saved by TwinPolyakPG"), ("truncated", "corrupted"), ("future", "Upgrade")]:
        with pytest.raises(ValueError, match=message):
            TwinPolyakPG.load(tmp_path / name)


@pytest.mark.parametrize("damage", ["flipped bit", "truncated", "missing"])
@pytest.mark.parametrize("member", ["follower.pth", "data", "learning_state.npz"])
def test_corrupt_member_raises_with_its_name_and_the_path(member, damage, tmp_path):
    path = tmp_path / "model.zip"
    make_signs_model(1).save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    if damage == "flipped bit":
        contents = bytearray(path.read_bytes())
        contents[contents.index(members[member]) + len(members[member]) // 2] ^= 1
        path.write_bytes(contents)
    else:
        data = members.pop(member)
        with zipfile.ZipFile(path, "w") as archive:
            for name, contents in (members | ({member: data[:200]} if damage == "truncated" else {})).items():
                archive.writestr(name, contents)
    with pytest.raises(ValueError, match=rf"model\.zip is .*corrupted.*{member}"):
        TwinPolyakPG.load(path)


def test_threads_can_save_and_load_one_path(tmp_path):
    models = [make_signs_model(1, seed=seed) for seed in range(2)]

    def save_and_reload(model):
        model.save(tmp_path / "model")
        return get_weights(TwinPolyakPG.load(tmp_path / "model")).tobytes()

    with ThreadPoolExecutor(3) as executor:
        assert set(executor.map(save_and_reload, models * 3)) <= {get_weights(model).tobytes() for model in models}
    assert os.listdir(tmp_path) == ["model.zip"]


@pytest.mark.parametrize("uses_set_env", [False, True])
def test_loaded_model_learns_another_task(uses_set_env):
    task = {"get_reward": lambda action, sign: action == (sign + 1) % 3}
    model, env = make_signs_model().learn(1500), make_envs(Signs, 4, **task)
    assert compute_accuracy(model, Signs()) == 1
    loaded = save_and_load(model, env=None if uses_set_env else env)
    if uses_set_env:
        loaded.set_env(env)
    assert loaded.replay_buffer.size() == 0
    assert learn_until_accurate(loaded, task, 6000) == 1


def test_failed_serialization_preserves_the_existing_file(tmp_path):
    model = make_signs_model()
    model.save(tmp_path / "model")
    model.unsaveable = (x for x in [])
    with pytest.raises(TypeError):
        model.save(tmp_path / "model")
    assert np.array_equal(get_weights(TwinPolyakPG.load(tmp_path / "model")), get_weights(model))


def test_full_disk_preserves_the_existing_file_and_leaves_no_other(tmp_path, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        open_path(*args, **kwargs).close()
        raise OSError("No space left on device")

    model = make_signs_model()
    model.save(tmp_path / "model")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("sb3_polyak.archive.open_path", raise_disk_full)
        model.save(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model.zip"]
    assert np.array_equal(get_weights(TwinPolyakPG.load(tmp_path / "model")), get_weights(model))


@pytest.mark.filterwarnings("ignore:Path")
@pytest.mark.parametrize("name", ["model", "model.zip", "model.v2", "new/model", "directory.zip", "link.zip"])
def test_save_path_matches_ppo(name, tmp_path):
    def save_and_list_files(model, root):
        (root / "directory.zip").mkdir(parents=True)
        (root / "link.zip").symlink_to(root / "linked.zip")
        model.save(str(root / name))
        return {path.relative_to(root): path.is_symlink() for path in root.rglob("*")}

    assert save_and_list_files(make_signs_model(), tmp_path / "twins") == save_and_list_files(
        PPO("MlpPolicy", Signs()), tmp_path / "ppo"
    )


def test_excluded_arguments_load_with_their_defaults(tmp_path):
    make_signs_model(n_steps=20).save(tmp_path / "model", exclude=["n_steps", "use_sde", "estimator", "seed"])
    model = TwinPolyakPG.load(tmp_path / "model", seed=3)
    assert (model.settings["n_steps"], model.estimator, model.seed) == (None, "critic", 3)


@pytest.mark.parametrize("change", [{"estimator": "gpomdp"}, {"use_sde": True}])
def test_custom_objects_cannot_change_immutable_arguments(change):
    with pytest.raises(ValueError, match="cannot change on load"):
        save_and_load(make_signs_model(), custom_objects=change)


def test_n_steps_passed_to_load_applies_to_the_first_rollout():
    model = save_and_load(make_signs_model(n_steps=2048), env=make_envs(Signs, 4), n_steps=20)
    assert model.learn(1000)._n_updates > 5


def test_part_from_a_later_release_raises_with_its_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sb3_polyak.checkpoint.MIGRATIONS", {"twins": [dict]})
        make_signs_model().save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"'twins' .* Upgrade"):
        TwinPolyakPG.load(tmp_path / "model")


def test_format_7_keeps_its_critic_and_the_environments_offsets():
    path = FIXTURES / "format_7/gsde.zip"
    saved, estimator = read_state(path)["estimator"]["state"], load_fixture(path)._learner.estimator
    assert th.equal(estimator.trainer.critic.online_weights, saved["trainer"]["critic"]["tensors"]["online_weights"])
    offsets = saved["reward_stats"]["env_offsets"]
    assert offsets.any()
    assert estimator._env_offsets.compute_offsets(margin=3) == pytest.approx(offsets)


@pytest.mark.parametrize("directory", ["format_7", "format_8"])
def test_released_replay_buffer_file_loads(directory):
    model = load_fixture(FIXTURES / directory / "dict.zip", FIXTURE_ENVS["dict"]())
    model.load_replay_buffer(FIXTURES / directory / "dict_replay_buffer.pkl")
    assert model.replay_buffer.size() == 512
    # The unfinished rollout joins the buffer when the environments are reset
    assert model.learn(256, reset_num_timesteps=False).replay_buffer.size() == 750 + 256
